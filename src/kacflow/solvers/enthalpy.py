"""A capacity that depends on its own field, stepped as the rate of its integral over that field.

A point may cross a band of latent heat within one step. The capacity at the step's stages would
miss that heat, and the enthalpy does not.
"""

from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.problem.flux import FluxForm
from kacflow.problem.functions import SATURATING
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import (
    ONE,
    TIME,
    ZERO,
    affine_parts,
    names_in,
    partial,
    quantities,
    uses_time,
)
from kacflow.problem.tabulated import Tabulated
from kacflow.space.evaluate import Evaluator

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(3)
_MOST_KNOTS = 64
_ACROSS = np.array([1.0, 2.2, 3.6, 6.0])  # widths of a peak, from its middle


def has_enthalpy(form: FluxForm, problem: Problem) -> bool:
    changing = names_in(form.capacity) & set(problem.fields)
    return changing == {form.field} and not uses_time(form.capacity)


@lru_cache(maxsize=32)
def _breaks(capacity: Expr, unknown: Expr) -> list[Expr]:
    """The field's values at which the capacity may jump, have a kink or peak."""
    found = set()
    for part in sympy.preorder_traversal(capacity):
        arguments = [part] if isinstance(part, sympy.Add) else []
        if isinstance(part, sympy.Function) and part != unknown:
            arguments = [*part.args[:1], part.args[0] - part.args[-1]]
        if isinstance(part, Tabulated) and unknown in part.args:
            knots = part.lookup.starts[part.args.index(unknown)]
            arguments += [unknown - float(k) for k in knots[:: 1 + len(knots) // _MOST_KNOTS]]
        if isinstance(part, SATURATING):  # across a smooth peak or step
            slope, sizes = partial(part.args[0], unknown), [*-_ACROSS, *_ACROSS]
            if (curvature := partial(slope, unknown)) == 0:
                arguments += [part.args[0] - size for size in sizes]
            elif unknown not in quantities(curvature):
                arguments += [slope - size * (curvature**2) ** 0.25 for size in sizes]
        for argument in arguments:
            parts = affine_parts(argument, unknown.__eq__)
            if parts and unknown in parts and unknown not in quantities(parts.get(ONE, ZERO)):
                found.add(-parts.get(ONE, ZERO) / parts[unknown])
    return sorted(found, key=sympy.default_sort_key)


def enthalpy_change(
    capacity: Expr, unknown: Expr, before: np.ndarray, evaluate: Evaluator
) -> np.ndarray:
    """(points, N): the capacity's integral, from `before` to the field that `evaluate` holds."""
    after = evaluate(unknown)
    others = (quantities(capacity) | capacity.free_symbols) - {unknown, TIME}
    known = {part.name: np.broadcast_to(evaluate(part), after.shape) for part in others}

    def integral(ends: np.ndarray, known: dict[str, np.ndarray]) -> np.ndarray:
        """By Gauss's rule between each two ends (ends, ...)."""
        halves, total = np.diff(ends, axis=0) / 2, np.zeros(ends.shape[1:])
        for node, weight in zip(_NODES, _WEIGHTS, strict=True):
            values = Evaluator(known | {unknown.name: ends[:-1] + halves * (1 + node)})(capacity)
            total += weight * np.sum(values * halves, axis=0)
        return total

    result = integral(np.array([before, after]), known)
    breaks = [np.broadcast_to(evaluate(b), after.shape) for b in _breaks(capacity, unknown)]
    crossing = np.zeros(after.shape, bool)
    for value in breaks:
        crossing |= (before < value) != (after < value)
    if crossing.any():
        first, last = before[crossing], after[crossing]
        low, high = np.minimum(first, last), np.maximum(first, last)
        ends = np.sort([low, *(np.clip(b[crossing], low, high) for b in breaks), high], axis=0)
        own = {name: values[crossing] for name, values in known.items()}
        result[crossing] = np.sign(last - first) * integral(ends, own)
    return result
