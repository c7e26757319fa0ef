"""Telling from a problem's text, with no solve, that its solutions move and so have a high rank."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import inputs as defaults
from kacflow.errors import InputError
from kacflow.inputs.length_scales import closed_forms
from kacflow.inputs.random_fields import sample_input
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.flux import flux_forms
from kacflow.problem.forms.properties import needs_flux_form, transport_terms
from kacflow.problem.language.symbolic import names_in, quantities
from kacflow.problem.problem import Problem
from kacflow.problem.regions import InRegion


def has_few_inputs(problem: Problem) -> bool:
    """Return whether the family is made of a few numbers, with no random function."""
    are_numbers = not any(each.axes for each in problem.random.values())
    return are_numbers and 0 < len(problem.random) <= defaults.MAX_FEW_INPUTS


@lru_cache(maxsize=32)
def what_moves(problem: Problem) -> str | None:
    """Say what moves so far that no small basis holds the solutions, or return None.

    It looks only at families of a few numbers. On Fourier modes and on a line it looks only at the
    terms: an FNO carries an initial value along, and on a line solves are cheap enough to tell.
    """
    if problem.domain.is_hypercube or not has_few_inputs(problem):
        return None
    for source in problem.sources:
        if names_in(sympy.Tuple(*source.levels)) - {*problem.domain.axes}:
            return f"the source {source} moves"
    evaluate = _at_random_points(problem)
    has_mesh = len(problem.domain.axes) > 1 and needs_flux_form(problem)
    initial = problem.initial.values() if has_mesh else ()
    for what, stated in (("a term", problem.terms), ("an initial value", initial)):
        rank = max((_rank(evaluate, part) for part in _moving_parts(stated, problem)), default=0)
        if rank > defaults.HIGH_RANK[len(problem.domain.axes)]:
            return f"{what} moves, and takes {rank} modes or more"
    if not has_mesh or problem.domain.steady:
        return None
    if (widths := _widths_travelled(problem, evaluate)) == math.inf:
        return "the flow carries a field that does not diffuse"
    if widths > defaults.MAX_WIDTHS_TRAVELLED:
        return f"the flow carries a field {widths:.0f} times as far as it diffuses"
    return None


def _moving_parts(stated: Iterable[Expr], problem: Problem) -> set[Expr]:
    """Return the known functions of position that also depend on time or on an input."""
    axes = set(problem.domain.axes)
    parts = {part for each in stated for part in closed_forms(each, problem)}
    return {part for part in parts if names_in(part) & axes and names_in(part) - axes}


def _at_random_points(problem: Problem) -> Evaluator:
    """Return an evaluator whose values broadcast to (inputs and times, points)."""
    rng, (count, points) = np.random.default_rng(0), defaults.RANK_PROBE_SIZE
    span, intervals = problem.domain.time, problem.domain.intervals
    values: dict[str, Any] = {
        name: sample_input(problem, name, (), count, rng)[:, None] for name in problem.random
    }
    values["t"] = rng.uniform(span.low, span.high, (count, 1))
    values |= {axis: rng.uniform(each.low, each.high, points) for axis, each in intervals.items()}
    return Evaluator(values)


def _values(evaluate: Evaluator, part: Expr) -> np.ndarray:
    """Return the values, which are zero wherever there are none, as outside a table."""
    try:
        return np.atleast_2d(np.nan_to_num(evaluate(part), posinf=0, neginf=0))
    except InputError:
        return np.zeros((1, 1))


def _rank(evaluate: Evaluator, part: Expr) -> int:
    """Return how many modes hold a known function to `RANK_RTOL`."""
    values = _values(evaluate, part)
    values = values / (np.abs(values).max() or 1)
    left_out = np.cumsum(np.linalg.eigvalsh(values @ values.T))
    return int(np.sum(left_out > defaults.RANK_RTOL**2 * left_out[-1]))


def _widths_travelled(problem: Problem, evaluate: Evaluator) -> float:
    """Return the root of the Péclet number over the distance that a known flow covers in time.

    A front or a puff is as wide as it has diffused, and needs a mode for each width on its way.
    """
    most = 0.0
    for form, motion in zip(flux_forms(problem), transport_terms(problem), strict=True):
        unknown, capacity = problem.field_function(form.field), form.capacity
        drift = [
            a + b.diff(unknown) / capacity
            for a, b in zip(motion.drift, form.advective_flux, strict=True)
        ]
        diffusivity = sum(row[i] for i, row in enumerate(form.conductivity)) / capacity / len(drift)
        if capacity == 0 or any(quantities(p) or p.has(InRegion) for p in (*drift, diffusivity)):
            continue
        speed = math.hypot(*(np.sqrt(np.mean(_values(evaluate, part) ** 2)) for part in drift))
        distance = min(speed * problem.domain.time.length, max(problem.domain.lengths))
        spread = float(np.abs(_values(evaluate, diffusivity)).mean())
        if speed:
            most = max(most, math.sqrt(distance * speed / spread) if spread else math.inf)
    return most
