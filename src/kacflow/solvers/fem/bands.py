"""Narrow bands of a field's values, in which a coefficient or a source differs.

A step may pass over such a band, and a mesh may have no point in it. Solves at two resolutions then
agree, and are both wrong.
"""

from functools import lru_cache
from itertools import pairwise

import numpy as np
from sympy import Expr

from kacflow.defaults import fem as defaults
from kacflow.problem.evaluate import Evaluator, key_of
from kacflow.problem.forms.breakpoints import transition_breakpoints
from kacflow.problem.forms.flux import flux_forms, without_gradients
from kacflow.problem.language.symbolic import quantities
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.enthalpy import has_enthalpy, integral_over_field


def rate_terms(problem: Problem) -> list[Expr]:
    """Return the sources and capacities that a step samples. An enthalpy is integrated instead."""
    forms = flux_forms(problem)
    capacities = [form.capacity for form in forms if not has_enthalpy(form, problem)]
    return [form.source for form in forms] + capacities


@lru_cache(maxsize=32)
def temporal_bands(problem: Problem) -> list[tuple[Expr, list[Expr]]]:
    """Return each field that has bands in which a rate differs, with the ends of those bands."""
    rates = rate_terms(problem)
    unknowns = map(problem.field_function, problem.fields)
    return [(u, ends) for u in unknowns if (ends := transition_breakpoints(rates, u))]


def skips_a_band(problem: Problem, old: Evaluator, new: Evaluator, fraction: float) -> np.ndarray:
    """Return whether a step moves a field through a band by over `fraction` of its width, (N,).

    That does no harm, and does not count, while enough points lie in the band, as they do along a
    front. `old` and `new` evaluate the states before and after the step.
    """
    skips = np.zeros(1, bool)
    for unknown, breaks in temporal_bands(problem):
        before, after = old(unknown), new(unknown)
        low, high = np.minimum(before, after), np.maximum(before, after)
        ends = np.sort(np.broadcast_arrays(*(np.atleast_2d(old(b)) for b in breaks)), axis=0)
        for first, last in pairwise(ends):
            width = last - first
            meets_band = (low < last) & (high > first) & (width > 1e-9 * np.abs(last))
            too_fast = np.sum(meets_band & (high - low > fraction * width), axis=0)
            within = [np.sum((first <= v) & (v <= last), axis=0) for v in (before, after)]
            skips = skips | (too_fast > defaults.MAX_CROSSING_RATIO * np.minimum(*within))
    return skips


@lru_cache(maxsize=32)
def spatial_bands(problem: Problem) -> list[tuple[Expr, Expr]]:
    """Return each conductivity or source that has bands, with the field that they are bands of."""
    terms = dict.fromkeys(
        without_gradients(term, problem)
        for form in flux_forms(problem)
        for term in (form.source, *(row[i] for i, row in enumerate(form.conductivity)))
    )
    unknowns = list(map(problem.field_function, problem.fields))
    return [(term, u) for term in terms for u in unknowns if transition_breakpoints([term], u)]


def unresolved_fraction(problem: Problem, evaluate: Evaluator) -> np.ndarray:
    """Return the largest fraction of a term that lies in peaks that the points miss, (N or 1,).

    The field's values at the points are sorted. Between two neighbours, whatever of the term's
    integral over the field lies outside the bounds that its two end values give is unresolved.
    """
    worst = np.zeros(1)
    for term, unknown in spatial_bands(problem):
        order = np.argsort(evaluate(unknown), axis=0)
        others = (quantities(term) | term.free_symbols) - {unknown}
        known = {
            key_of(each): np.take_along_axis(np.broadcast_to(evaluate(each), order.shape), order, 0)
            for each in (unknown, *others)
        }
        values = known.pop(unknown.name)
        known = {key: each[1:] for key, each in known.items()}
        lower, upper = (Evaluator(known | {unknown.name: v}) for v in (values[:-1], values[1:]))
        exact = integral_over_field(term, unknown, values[:-1], upper)
        bounds = np.sort([lower(term), upper(term)], axis=0) * np.diff(values, axis=0)
        unresolved = np.nansum(np.abs(exact - np.clip(exact, bounds[0], bounds[1])), axis=0)
        worst = np.fmax(worst, unresolved / (np.nansum(np.abs(exact), axis=0) + 1e-300))
    return np.minimum(worst, 1)
