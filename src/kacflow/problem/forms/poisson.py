"""The equations that can be solved in many dimensions: diffusivity·Δu + source(x, u) = 0."""

from dataclasses import dataclass
from functools import lru_cache

from sympy import Derivative, Expr

from kacflow.errors import InputError
from kacflow.problem.forms.strong import residual
from kacflow.problem.language.symbolic import ONE, ZERO, FracLaplace, affine_parts, level_sets_in
from kacflow.problem.problem import Problem


@dataclass(frozen=True)
class PoissonForm:
    """The problem Δu + source = 0, with u = `dirichlet_value` on the whole boundary."""

    source: Expr
    dirichlet_value: Expr


def reject_hypercube(problem: Problem) -> None:
    """Raise `InputError` if the domain is given by `domain.dimensions`."""
    if problem.domain.is_hypercube:
        raise InputError("With domain.dimensions, only the method sampled-dimensions applies.")


@lru_cache(maxsize=8)
def poisson_form(problem: Problem) -> PoissonForm:
    """Return a hypercube problem's Poisson form. Raise `InputError` if it has none."""
    if not problem.domain.is_hypercube:
        raise InputError("It is for a domain with dimensions.")
    extras = problem.random or problem.unknowns or problem.observations or problem.outputs
    if len(problem.fields) > 1 or extras:
        raise InputError(
            "With domain.dimensions, there is one field, with nothing random or unknown, and no "
            "outputs."
        )
    unknown = problem.field_function(problem.fields[0])
    return PoissonForm(_source(problem, unknown), _dirichlet_value(problem, unknown))


def _source(problem: Problem, unknown: Expr) -> Expr:
    """Return the equation's other terms, over the constant on its Laplacian."""
    total = residual(problem.equations[0])
    parts = affine_parts(total, lambda part: isinstance(part, Derivative | FracLaplace)) or {}
    rest, weights = parts.pop(ONE, ZERO), set(parts.values())
    diffusing_axes = {
        q.variables[0]
        for q in parts
        if q.is_Derivative and q.expr == unknown and q.variables == q.variables[:1] * 2
    }
    if (
        not len(parts) == len(diffusing_axes) == len(problem.domain.axes)
        or len(weights) > 1
        or not min(weights).is_Number
        or level_sets_in(rest)
    ):
        raise InputError(
            f"With domain.dimensions, the equation must be k*laplace({problem.fields[0]}) = f, "
            "with a constant k, and an f that has no derivative of the field and no jump."
        )
    return rest / min(weights)


def _dirichlet_value(problem: Problem, unknown: Expr) -> Expr:
    conditions = [equation for equations in problem.boundary.values() for equation in equations]
    parts = affine_parts(residual(conditions[0]), lambda _: True) if len(conditions) == 1 else None
    if parts is None or set(parts) - {ONE} != {unknown}:
        raise InputError(
            "With domain.dimensions, [boundary] must prescribe one value on the whole outline."
        )
    return -parts.get(ONE, ZERO) / parts[unknown]
