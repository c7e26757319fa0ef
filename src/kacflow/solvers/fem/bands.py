"""Narrow bands of a field's values, in which a coefficient or a source differs.

A step may pass over such a band, and a mesh may have no point in it. Solves at two resolutions then
agree, and are both wrong.
"""

from functools import lru_cache
from itertools import pairwise

import numpy as np
from sympy import Expr

from kacflow.problem.forms.breakpoints import transition_breakpoints
from kacflow.problem.forms.flux import flux_forms, without_gradients
from kacflow.problem.language.symbolic import quantities
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.enthalpy import has_enthalpy, integral_over_field
from kacflow.spaces.evaluate import Evaluator, key_of

_MAX_CROSSING_RATIO = 8  # times as many points may pass through a band in a step as lie in it


def rate_terms(problem: Problem) -> list[Expr]:
    """The sources and capacities that a step samples. An enthalpy is integrated exactly."""
    forms = flux_forms(problem)
    capacities = [form.capacity for form in forms if not has_enthalpy(form, problem)]
    return [form.source for form in forms] + capacities


@lru_cache(maxsize=32)
def temporal_bands(problem: Problem) -> list[tuple[Expr, list[Expr]]]:
    """Each field that has bands in which a rate differs, and the ends of those bands."""
    rates = rate_terms(problem)
    found = [
        (u, transition_breakpoints(rates, u)) for u in map(problem.field_function, problem.fields)
    ]
    return [(unknown, ends) for unknown, ends in found if ends]


def skips_a_band(problem: Problem, old: Evaluator, new: Evaluator, share: float) -> np.ndarray:
    """(N,): whether a step hurries a field across more than this share of a band.

    That does no harm while enough points lie in the band, as they do along a front.
    """
    skips = np.zeros(1, bool)
    for unknown, breaks in temporal_bands(problem):
        before, after = old(unknown), new(unknown)
        low, high = np.minimum(before, after), np.maximum(before, after)
        ends = np.sort(np.broadcast_arrays(*(np.atleast_2d(old(b)) for b in breaks)), axis=0)
        for first, last in pairwise(ends):
            hurried = (low < last) & (high > first) & (last - first > 1e-9 * np.abs(last))
            hurried &= high - low > share * (last - first)
            within = [np.sum((first <= v) & (v <= last), axis=0) for v in (before, after)]
            skips = skips | (hurried.sum(axis=0) > _MAX_CROSSING_RATIO * np.minimum(*within))
    return skips


@lru_cache(maxsize=32)
def spatial_bands(problem: Problem) -> list[tuple[Expr, Expr]]:
    """Each conductivity or source that has bands, with the field whose values they are of."""
    parts = dict.fromkeys(
        without_gradients(part, problem)
        for form in flux_forms(problem)
        for part in (form.source, *(row[i] for i, row in enumerate(form.conductivity)))
    )
    unknowns = list(map(problem.field_function, problem.fields))
    return [(part, u) for part in parts for u in unknowns if transition_breakpoints([part], u)]


def unresolved_fraction(problem: Problem, evaluate: Evaluator) -> np.ndarray:
    """(N or 1,): how much of a term lies in peaks that fall between the field's values at points.

    It is a share of that term's integral over the range of the field.
    """
    worst = np.zeros(1)
    for part, unknown in spatial_bands(problem):
        order = np.argsort(evaluate(unknown), axis=0)
        others = (quantities(part) | part.free_symbols) - {unknown}
        known = {
            key_of(each): np.take_along_axis(np.broadcast_to(evaluate(each), order.shape), order, 0)
            for each in (unknown, *others)
        }
        values = known.pop(unknown.name)
        known = {key: each[1:] for key, each in known.items()}
        lower, upper = (Evaluator(known | {unknown.name: v}) for v in (values[:-1], values[1:]))
        exact = integral_over_field(part, unknown, values[:-1], upper)
        least, most = np.sort([lower(part), upper(part)], axis=0) * np.diff(values, axis=0)
        unseen = np.nansum(np.abs(exact - np.clip(exact, least, most)), axis=0)
        worst = np.fmax(worst, unseen / (np.nansum(np.abs(exact), axis=0) + 1e-300))
    return np.minimum(worst, 1)
