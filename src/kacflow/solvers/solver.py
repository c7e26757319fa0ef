"""Marching a scheme through time, at one resolution."""

import math
from dataclasses import dataclass

import numpy as np

from kacflow.cores import thread_map
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import input_events
from kacflow.inputs.length_scales import FeatureScales
from kacflow.problem.domain import Interval
from kacflow.problem.problem import Problem
from kacflow.solvers.scheme import Scheme, StepControl, TimeSegment, check_deadline
from kacflow.spaces.choice import discretise
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape

_MIN_DIVISIONS = 8
# A step's error estimate is of a lower order than the step, and so far above its true error.
_STEP_RTOL_FACTOR, _MAX_STEP_RTOL, _MIN_STEP_RTOL = 30.0, 3e-2, 1e-10
_MAX_STEPS, _MAX_SECONDS = 20_000, 60.0  # that the step control may add to one solve; nominal


@dataclass(frozen=True)
class Resolution:
    """A shape, and about how many steps to take up to the last time."""

    shape: Shape
    steps: int


@dataclass(frozen=True, eq=False)
class MarchResult:
    solution: Field  # (N, times, fields); NaN once any of a batch is lost
    lost_at: np.ndarray  # (N,): when each stopped being finite, or infinity
    work_ratio: float  # the work that it took, over that of `Solver.cost`
    response: np.ndarray | None  # (N,): a steady state's, to a fixed load


@dataclass(frozen=True, eq=False)
class Solver:
    """A scheme, for one problem's features.

    `rtol` is the error that is aimed at, as a share of how the fields vary. With it, a scheme may
    shorten its steps where the solution is fast. Without it, steps are even.
    """

    scheme: Scheme
    problem: Problem
    features: FeatureScales
    rtol: float | None = None
    deadline: float = math.inf  # on the monotonic clock; past it, solving raises OutOfTimeError

    @property
    def discretisation(self) -> Discretisation:
        return discretise(self.problem)

    def cost(self, resolution: Resolution, times: np.ndarray, sharing: int = 1) -> float:
        """Nominal seconds for one input."""
        legs = self._segments(times, resolution.steps)
        return self.scheme.cost(self.problem, resolution.shape, legs, sharing)

    def batch_size(self, shape: Shape) -> int:
        return self.scheme.batch_size(self.problem, shape)

    def march(self, inputs: Inputs, times: np.ndarray, resolution: Resolution) -> MarchResult:
        """Solve to each of the increasing `times`."""
        alike = (inputs.numbers() == inputs.numbers()[:1]).all()
        most = max(self.batch_size(resolution.shape), alike * self.scheme.group_size(self.problem))
        size = min(most, 2 ** math.ceil(math.log2(inputs.count)))
        padded = size * math.ceil(inputs.count / size) if self.scheme.compiles else inputs.count
        rows = np.minimum(np.arange(padded), inputs.count - 1)
        batches = [inputs[rows[first : first + size]] for first in range(0, padded, size)]
        parts = list(thread_map(lambda batch: self._march_batch(batch, times, resolution), batches))

        def joined(arrays: list[np.ndarray]) -> np.ndarray:
            return np.concatenate(arrays)[: inputs.count]

        responses = [part.response for part in parts if part.response is not None]

        return MarchResult(
            parts[0].solution.with_coefficients(joined([p.solution.coefficients for p in parts])),
            joined([part.lost_at for part in parts]),
            float(np.mean([part.work_ratio for part in parts])),
            joined(responses) if responses else None,
        )

    def _march_batch(
        self, inputs: Inputs, times: np.ndarray, resolution: Resolution
    ) -> MarchResult:
        check_deadline(self.deadline)
        initial, start = inputs.initial(resolution.shape), self.problem.domain.time.low
        values = np.full((inputs.count, len(times), *initial.shape[1:]), np.nan)
        values[:, times == start] = initial[:, None]
        shared = self._segments(times, resolution.steps)
        refinement = resolution.steps / self.min_steps(times)
        events = np.unique(np.concatenate(input_events(inputs, Interval(start, times[-1]))))
        legs = [
            part for leg in shared for part in _split_segment(leg, events, math.ceil(refinement))
        ]
        planned = max(1, sum(leg.steps for leg in shared))
        control = self._step_control(refinement, planned / max(self.cost(resolution, times), 1e-9))
        lost_at, steps, response = np.full(inputs.count, np.inf), 0.0, None
        ends = self.scheme.advance(inputs, initial, legs, control) if legs else ()
        for leg, end in zip(legs, ends, strict=True):
            check_deadline(self.deadline)
            lost_at, steps, response = end.lost_at, steps + end.steps, end.response
            if np.isfinite(lost_at).any():
                break
            values[:, times == leg.stop] = end.values[:, None]
        solution = Field(Space(self.discretisation, resolution.shape), values)
        return MarchResult(solution, lost_at, max(1, steps / planned), response)

    def _step_control(self, refinement: float, steps_a_second: float) -> StepControl | None:
        """It tightens with the number of steps, so that twice as many halve the short ones too."""
        if self.rtol is None:
            return None
        rtol = min(_MAX_STEP_RTOL, _STEP_RTOL_FACTOR * self.rtol) / refinement**self.scheme.order
        most = min(_MAX_STEPS, _MAX_SECONDS * steps_a_second)
        return StepControl(max(rtol, _MIN_STEP_RTOL), 1 / refinement, most, self.deadline)

    def min_steps(self, times: np.ndarray) -> int:
        """Enough to notice each feature in time, and for doubling to refine every leg."""
        span = self.problem.domain.time
        noticing = self.features.time_divisions * (times[-1] - span.low) / span.length
        return 2 * max(_MIN_DIVISIONS, len(self._segments(times, 1)), math.ceil(noticing))

    def _segments(self, times: np.ndarray, steps: int) -> list[TimeSegment]:
        start = self.problem.domain.time.low
        switches = [t for t in self.features.switching_times if start < t < times[-1]]
        ends = np.unique([start, *times])
        ends = np.union1d(ends, _distinct_events(np.array(switches), ends))
        shares = np.diff(ends) / (ends[-1] - start)
        # Short legs get more than their share, so times that crowd the start grade the steps.
        shares = np.maximum(shares, 0.5 / max(1, len(shares)))
        counts = np.maximum(1, np.rint(steps * shares)).astype(int)
        return list(map(TimeSegment, ends[:-1].tolist(), ends[1:].tolist(), counts.tolist()))


def _distinct_events(events: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Those of the increasing events that differ from the ends, and one another, past rounding."""
    rounding = 1e-14 * np.abs(ends).max()
    events = events[np.diff(events, prepend=-np.inf) > rounding]
    return events[
        np.searchsorted(ends, events - rounding) == np.searchsorted(ends, events + rounding)
    ]


def _split_segment(leg: TimeSegment, events: np.ndarray, fewest: int) -> list[TimeSegment]:
    """At the events within it. Each part has its share of the steps, and at least the `fewest`."""
    inside = events[slice(*np.searchsorted(events, [leg.start, leg.stop]))]
    if not len(inside):
        return [leg]
    ends = [
        leg.start,
        *_distinct_events(inside, np.array([leg.start, leg.stop])).tolist(),
        leg.stop,
    ]
    counts = np.maximum(fewest, np.rint(leg.steps * np.diff(ends) / (leg.stop - leg.start)))
    return list(map(TimeSegment, ends[:-1], ends[1:], counts.astype(int).tolist()))
