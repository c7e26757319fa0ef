"""Coefficients that vanish with a field, as in a porous medium or a dead core.

Elements undershoot beside a front. There a conductivity, or the base of a root, that is rightly
zero comes out slightly negative. It is taken as zero, and a solution in which it is negative by
more than such an undershoot is refused.
"""

from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError, SolveError
from kacflow.problem.forms.flux import FluxForm, Vector, flux_forms
from kacflow.problem.language.symbolic import ZERO, Larger, Step, Where, format_expr, names_in
from kacflow.problem.problem import Problem
from kacflow.spaces.evaluate import Evaluator

# The root mean square of the negative part over that of the whole: at the start, and later.
_UNDERSHOOT = {True: 0.1, False: 0.01}


def _uses_fields(expression: Expr, problem: Problem) -> bool:
    return bool(names_in(expression) & set(problem.fields))


def _may_vanish(conductivity: Expr, problem: Problem) -> bool:
    return _uses_fields(conductivity, problem) and not problem.domain.steady


def _is_root(part: Expr, problem: Problem) -> bool:
    if not isinstance(part, sympy.Pow) or part.exp.is_negative:
        return False
    whole = part.exp.is_Number and float(part.exp).is_integer()
    return not whole and _uses_fields(part.base, problem)


def with_real_roots(expression: Expr, problem: Problem) -> Expr:
    return expression.replace(
        lambda part: _is_root(part, problem), lambda root: Larger(root.base, ZERO) ** root.exp
    )


def nonnegative_conductivity(form: FluxForm, problem: Problem) -> tuple[Vector, ...]:
    def clipped(k: Expr) -> Expr:
        real = with_real_roots(k, problem)
        return Where(Step(real * form.capacity), real, ZERO) if _may_vanish(k, problem) else real

    return tuple(
        tuple(clipped(k) if i == j else k for j, k in enumerate(row))
        for i, row in enumerate(form.conductivity)
    )


@lru_cache(maxsize=32)
def _nonnegative_terms(problem: Problem) -> dict[Expr, str]:
    """Each with what is wrong if it is."""
    result = {}
    for form in flux_forms(problem):
        diagonal = [row[i] for i, row in enumerate(form.conductivity)]
        parts = (form.capacity, form.source, *diagonal, *form.advective_flux)
        for root in (p for part in parts for p in part.atoms(sympy.Pow) if _is_root(p, problem)):
            result[root.base] = f"{form.location}: '{format_expr(root)}' is not a real number"
        for k in (k for k in diagonal if _may_vanish(k, problem)):
            fault = f"{form.location} has negative diffusivity, since its conductivity is {format_expr(k)},"
            result[k * form.capacity] = fault
    return {with_real_roots(value, problem): fault for value, fault in result.items()}


def is_degenerate(problem: Problem, evaluate: Evaluator) -> bool:
    """Whether any such coefficient is all but zero somewhere."""
    sizes = map(evaluate, _nonnegative_terms(problem))
    return any(np.any(np.min(v, axis=0) <= 1e-3 * np.max(v, axis=0)) for v in sizes)


def check_signs(problem: Problem, frames: list[Evaluator], weights: np.ndarray) -> None:
    """At quadrature points with these weights: at the start, and in any later frames."""
    start = len(frames) == 1 and not problem.domain.steady
    for expression, fault in _nonnegative_terms(problem).items():
        values = [np.nan_to_num(np.atleast_2d(evaluate(expression))) for evaluate in frames]
        negative, whole = (
            np.sqrt([np.sum(weights.reshape(-1, 1) * part(v) ** 2, axis=0) for v in values])
            for part in (lambda v: np.minimum(v, 0), np.abs)
        )
        if np.any(negative[-max(1, len(frames) - 1) :] > _UNDERSHOOT[start] * whole.max(axis=0)):
            if start:
                raise InputError(f"{fault} at the start. So there is no stable solution.")
            raise SolveError(f"{fault} where the solution leads. So it has no stable continuation.")
