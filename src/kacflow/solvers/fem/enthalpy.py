"""A capacity that depends on its own field, stepped as the rate of its integral over that field.

A point may cross a band of latent heat within one step. The capacity at the step's stages would
miss that heat, and the enthalpy does not.
"""

import numpy as np
from sympy import Expr

from kacflow.problem.forms.breakpoints import break_points
from kacflow.problem.forms.flux import FluxForm
from kacflow.problem.language.symbolic import names_in, quantities, uses_time
from kacflow.problem.problem import Problem
from kacflow.spaces.evaluate import Evaluator, key_of

# Halving a step does not shorten the pieces between breaks, so their rule must be all but exact.
_SMOOTH_RULE, _PIECEWISE_RULE = map(np.polynomial.legendre.leggauss, (3, 8))


def has_enthalpy(form: FluxForm, problem: Problem) -> bool:
    changing = names_in(form.capacity) & set(problem.fields)
    return changing == {form.field} and not uses_time(form.capacity)


def integral_over_field(
    capacity: Expr, unknown: Expr, before: np.ndarray, evaluate: Evaluator
) -> np.ndarray:
    """(points, N): the capacity's integral, from `before` to the field that `evaluate` holds."""
    after = evaluate(unknown)
    others = (quantities(capacity) | capacity.free_symbols) - {unknown}
    known = {key_of(part): np.broadcast_to(evaluate(part), after.shape) for part in others}

    def integral(
        ends: np.ndarray, known: dict[str | Expr, np.ndarray], rule: tuple[np.ndarray, ...]
    ) -> np.ndarray:
        """By Gauss's rule between each two ends (ends, ...)."""
        halves, total = np.diff(ends, axis=0) / 2, np.zeros(ends.shape[1:])
        for node, weight in zip(*rule, strict=True):
            values = Evaluator(known | {unknown.name: ends[:-1] + halves * (1 + node)})(capacity)
            total += weight * np.sum(values * halves, axis=0)
        return total

    result = integral(np.array([before, after]), known, _SMOOTH_RULE)
    breaks = [np.broadcast_to(evaluate(b), after.shape) for b in break_points(capacity, unknown)]
    crossing = np.zeros(after.shape, bool)
    for value in breaks:
        crossing |= (before < value) != (after < value)
    if crossing.any():
        first, last = before[crossing], after[crossing]
        low, high = np.minimum(first, last), np.maximum(first, last)
        ends = np.sort([low, *(np.clip(b[crossing], low, high) for b in breaks), high], axis=0)
        own = {name: values[crossing] for name, values in known.items()}
        result[crossing] = np.sign(last - first) * integral(ends, own, _PIECEWISE_RULE)
    return result
