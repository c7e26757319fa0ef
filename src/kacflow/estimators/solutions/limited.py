"""One solution within its problem's physical limits."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import jax
import numpy as np
from numpy.polynomial import chebyshev

from kacflow.defaults import physical_limits as defaults
from kacflow.defaults.estimators import OUTPUT_NODES
from kacflow.methods.collocation.quadrature import reduction_rule
from kacflow.models.solution import TimeWindowedSolution
from kacflow.networks.jets import MultiIndexSet
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.ranges import Range
from kacflow.problem.language.symbolic import Mean
from kacflow.problem.physical_limits import LimitNotes, clipped, result_ranges
from kacflow.problem.problem import Problem
from kacflow.spaces.sampling import PointSet


@dataclass(frozen=True, eq=False)
class LimitedSolution(TimeWindowedSolution):
    """A network whose values are shifted, to conserve integrals, and clipped to their bounds.

    Its derivatives in space stay the network's. A value that is clipped by rounding, on a wall
    where the field is at its bound, must not lose its flux.

    Attributes:
        ranges: Each field's bounds, or None.
        ends: Times that divide the span into pieces.
        shifts: The shifts' Chebyshev coefficients in each, (pieces, terms, fields), or None.
    """

    ranges: tuple[Range | None, ...]
    ends: np.ndarray
    shifts: np.ndarray | None

    def __call__(self, coordinates: Mapping[str, Any], xp: Any = np) -> Any:
        """Return the fields (*points, fields), as `TimeWindowedSolution` does."""
        return self._limited(super().__call__(coordinates, xp), coordinates.get("t"), xp)

    def jets(self, points: PointSet, orders: MultiIndexSet) -> np.ndarray:
        """Return the fields' derivatives (points, orders, fields), less any singular parts."""
        jets, parts = super().jets(points, orders), self.trial_functions[0].singular
        singular = self.closed_forms(parts, points) if parts else 0  # the limits are the whole's
        jets[:, 0] = self._limited(jets[:, 0] + singular, points.get("t"), np) - singular
        return jets

    def _limited(self, values: Any, times: Any, xp: Any) -> Any:
        if self.shifts is not None:
            values = values + self._shift(xp.asarray(times), xp)
        each = [clipped(values[..., i], limits, xp) for i, limits in enumerate(self.ranges)]
        if xp is np:
            return np.stack(each, axis=-1)
        constant = jax.lax.stop_gradient
        return constant(xp.stack(each, axis=-1)) + (values - constant(values))

    def _shift(self, times: Any, xp: Any) -> Any:
        assert self.shifts is not None
        ends = xp.asarray(self.ends)
        piece = xp.searchsorted(ends[1:-1], times)
        fraction = (times - ends[piece]) / (ends[piece + 1] - ends[piece])
        phase, terms = xp.clip(2 * fraction - 1, -1, 1)[..., None], xp.asarray(self.shifts)[piece]
        later = last = 0.0
        for degree in range(terms.shape[-2] - 1, 0, -1):  # Clenshaw's recurrence
            later, last = terms[..., degree, :] + 2 * phase * later - last, later
        return terms[..., 0, :] + phase * later - last


def within_limits(
    solution: TimeWindowedSolution, problem: Problem, notes: LimitNotes, shifts: np.ndarray | None
) -> TimeWindowedSolution:
    """Return a solution that keeps these limits. `shifts` are from `conserving_shifts`."""
    if not notes:
        return solution
    parts = (getattr(solution, part.name) for part in fields(TimeWindowedSolution))
    ranges = tuple(map(result_ranges(problem, notes, {}).get, problem.fields))
    return LimitedSolution(*parts, ranges, _piece_ends(solution, problem), shifts)  # type: ignore[call-arg]


def conserving_shifts(
    solution: TimeWindowedSolution, problem: Problem, notes: LimitNotes
) -> np.ndarray | None:
    """Return the `shifts` that keep each conserved integral at its initial value, or None."""
    conserved = [name for name, note in notes.items() if note.get("conserved")]
    if not conserved:
        return None
    operand = sum(problem.field_function(name) + problem.initial[name] for name in conserved)
    points, weights = reduction_rule(problem, OUTPUT_NODES)(Mean(operand))
    weights, ranges = weights / weights.sum(), result_ranges(problem, notes, {})
    initial = Evaluator(points | {"t": np.float64(problem.domain.time.low)})

    def shifts_at(time: float) -> np.ndarray:
        values, shifts = solution(points | {"t": time}), np.zeros(len(problem.fields))
        for name in conserved:
            index, target = (
                problem.fields.index(name),
                np.sum(weights * initial(problem.initial[name])),
            )
            shifts[index] = _shift_to(values[:, index], weights, target, ranges.get(name))
        return shifts

    ends, phases = _piece_ends(solution, problem), chebyshev.chebpts2(defaults.SHIFT_DEGREE + 1)
    pieces = (
        start + length * (phases + 1) / 2
        for start, length in zip(ends, np.diff(ends), strict=False)
    )
    tables = (np.nan_to_num([*map(shifts_at, times)], posinf=0, neginf=0) for times in pieces)
    return np.array([chebyshev.chebfit(phases, table, defaults.SHIFT_DEGREE) for table in tables])


def _shift_to(
    values: np.ndarray, weights: np.ndarray, target: float, limits: Range | None
) -> float:
    """Return the constant that gives the values this mean, once they are clipped."""
    shift = target - weights @ values
    for _ in range(defaults.SHIFT_ITERATIONS if limits else 0):
        kept = clipped(values + shift, limits)
        if (free := weights @ (kept == values + shift)) > 0:
            shift += (target - weights @ kept) / free
    return float(shift)


def _piece_ends(solution: TimeWindowedSolution, problem: Problem) -> np.ndarray:
    """Return times that halve each window, and crowd towards the start, where change is fastest."""
    span = problem.domain.time
    ends = np.array([span.low, *(t.end_time for t in solution.trial_functions[:-1]), span.high])
    early = span.low + (ends[1] - span.low) * np.array(defaults.EARLY_SHIFT_PIECES)
    return np.sort(np.concatenate([ends, (ends[1:] + ends[:-1]) / 2, early]))
