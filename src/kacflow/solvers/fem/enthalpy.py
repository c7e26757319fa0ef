"""The enthalpy method, for a capacity c(u) that depends on its own field.

The term c(u)·u_t is stepped as the time derivative of the enthalpy H = ∫ c du. A point may cross a
band of latent heat within one step. The capacity at the step's stages would miss that heat, and
the enthalpy does not.
"""

import numpy as np
from sympy import Expr

from kacflow.defaults import fem as defaults
from kacflow.problem.evaluate import Evaluator, key_of
from kacflow.problem.forms.breakpoints import break_points
from kacflow.problem.forms.flux import FluxForm
from kacflow.problem.language.symbolic import names_in, quantities, uses_time
from kacflow.problem.problem import Problem
from kacflow.problem.regions import InRegion

_SMOOTH_RULE = np.polynomial.legendre.leggauss(defaults.ENTHALPY_POINTS)
_PIECEWISE_RULE = np.polynomial.legendre.leggauss(defaults.PIECEWISE_ENTHALPY_POINTS)


def has_enthalpy(form: FluxForm, problem: Problem) -> bool:
    """Return whether the capacity depends on its own field, and on no other field nor on time."""
    fields_used = names_in(form.capacity) & set(problem.fields)
    return fields_used == {form.field} and not uses_time(form.capacity)


def integral_over_field(
    integrand: Expr, unknown: Expr, before: np.ndarray, evaluate: Evaluator
) -> np.ndarray:
    """Return ∫ integrand d(unknown) at each point, (points, N).

    It runs from the values `before` to those in `evaluate`, which also fixes everything else in
    the integrand. An interval that holds breakpoints is integrated piece by piece.
    """
    after = evaluate(unknown)
    regions = integrand.atoms(InRegion)  # or each evaluation would locate every point again
    others = (quantities(integrand) | integrand.free_symbols | regions) - {unknown}
    known = {key_of(part): np.broadcast_to(evaluate(part), after.shape) for part in others}

    def integral(
        ends: np.ndarray, known: dict[str | Expr, np.ndarray], rule: tuple[np.ndarray, ...]
    ) -> np.ndarray:
        """Sum a Gauss rule over the intervals between successive `ends`, (ends, ...)."""
        half_widths, total = np.diff(ends, axis=0) / 2, np.zeros(ends.shape[1:])
        for node, weight in zip(*rule, strict=True):
            at_node = Evaluator(known | {unknown.name: ends[:-1] + half_widths * (1 + node)})
            total += weight * np.sum(at_node(integrand) * half_widths, axis=0)
        return total

    result = integral(np.array([before, after]), known, _SMOOTH_RULE)
    breaks = [np.broadcast_to(evaluate(b), after.shape) for b in break_points(integrand, unknown)]
    crossing = np.zeros(after.shape, bool)
    for value in breaks:
        crossing |= (before < value) != (after < value)
    if crossing.any():
        first, last = before[crossing], after[crossing]
        low, high = np.minimum(first, last), np.maximum(first, last)
        ends = np.sort([low, *(np.clip(b[crossing], low, high) for b in breaks), high], axis=0)
        known_there = {name: values[crossing] for name, values in known.items()}
        result[crossing] = np.sign(last - first) * integral(ends, known_there, _PIECEWISE_RULE)
    return result
