"""A problem's physical limits: the bounds that its fields keep, and their conserved integrals."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from kacflow.defaults.physical_limits import PROBES
from kacflow.problem.families import EmpiricalFamily, Normal, Uniform
from kacflow.problem.forms.comparison import FieldBounds, comparisons
from kacflow.problem.forms.conservation import conserved_fields
from kacflow.problem.forms.ranges import ANY, Range, Ranges, is_finite
from kacflow.problem.language.vectors import FIELD
from kacflow.problem.problem import Problem

# For each field that has any, plain data for JSON. `low` and `high` are a number that holds for the
# whole family, or "input" where it is proved for each input. `conserved` is of its integral.
LimitNotes = dict[str, dict[str, Any]]


@lru_cache(maxsize=32)
def limit_notes(problem: Problem) -> LimitNotes:
    """Return the limits that can be proved from the equations, the conditions and the family."""
    numbers = {
        name: declared.family.bounds
        for name, declared in problem.random.items()
        if isinstance(declared.family, Uniform | Normal)
    }
    rng = np.random.default_rng(0)
    probes = {n: Range(*np.sort(rng.uniform(-1, 1, (2, PROBES)), axis=0)) for n in problem.random}
    probes |= {n: Range(*[rng.uniform(*ends, PROBES)] * 2) for n, ends in numbers.items()}
    family = FieldBounds(problem, {name: Range(*ends) for name, ends in numbers.items()})
    some, notes = FieldBounds(problem, probes), LimitNotes()
    has_examples = any(isinstance(e.family, EmpiricalFamily) for e in problem.random.values())
    for name in problem.fields:
        is_conserved = name in conserved_fields(problem)
        note: dict[str, Any] = {"conserved": True} if is_conserved else {}
        for key, shared, own in zip(("low", "high"), family(name), some(name), strict=True):
            if is_finite(shared):
                is_tail = key == "low" and 0 < shared < 1e-12  # of a pulse, which reads better as 0
                note[key] = 0.0 if is_tail else float(shared) + 0.0
            # Keeping both takes every node, and a Gaussian field's range is too wide to be met.
            elif np.any(is_finite(own)) and (has_examples or not is_conserved):
                note[key] = "input"
        notes |= {name: note} if note else {}
    return notes


def is_bounded(note: Mapping[str, Any]) -> bool:
    """Return whether one field's entry of `LimitNotes` has a bound."""
    return "low" in note or "high" in note


def result_ranges(
    problem: Problem, notes: LimitNotes, given: Mapping[str, Range], xp: Any = np
) -> dict[str, Range]:
    """Return the range of each field that `notes` bounds, and of the outputs that those limit.

    `given` has the inputs' ranges, as `FieldBounds` takes them.
    """
    bounds, ranges = FieldBounds(problem, given, xp), {}
    for name in notes.keys() & comparisons(problem).keys():
        if is_bounded(notes[name]):
            ends = zip(("low", "high"), bounds(name), ANY, strict=True)
            ranges[name] = Range(*(end if key in notes[name] else no for key, end, no in ends))
    if not ranges:
        return {}
    fields = {FIELD.name: ranges[problem.fields[0]]} if problem.domain.is_hypercube else ranges
    of_outputs = Ranges(bounds.known | fields, xp)
    return ranges | {name: of_outputs(output) for name, output in problem.outputs.items()}


def clipped(values: Any, limits: Range | None, xp: Any = np, in_place: bool = False) -> Any:
    """Return the values within a range, whose ends go with their leading axes. NaN is kept."""
    for end, sign in zip(limits or (), (-1, 1), strict=False):
        if isinstance(end, float | np.ndarray) and not np.any(is_finite(end)):
            continue
        end = xp.reshape(end, np.shape(end) + (1,) * (values.ndim - np.ndim(end)))
        limit = xp.where(is_finite(end), end + 0.0, sign * np.inf)
        if in_place:
            (np.maximum if sign < 0 else np.minimum)(values, limit, out=values)
        else:  # a value that is at the bound keeps its own derivative
            values = xp.where(values < limit if sign < 0 else values > limit, limit, values)
    return values
