"""The times at which a family's solutions are kept."""

import numpy as np

from kacflow.data.sizing import uses_neural_field
from kacflow.defaults import pilot as defaults
from kacflow.inputs.events import fixed_events
from kacflow.problem.domain import Interval
from kacflow.problem.problem import Problem

_SWITCH_OFFSET = 1e-6  # of a segment: how long before a switch the last snapshot is


def switch_times_of(problem: Problem) -> tuple[float, ...]:
    """Return the times at which something jumps for every input, if they are few, or else none."""
    times = fixed_events(problem, problem.domain.time, kinks=False)
    return tuple(times.tolist()) if len(times) <= defaults.MAX_SWITCHES else ()


def graded_times(problem: Problem, count: int, phase: float) -> np.ndarray:
    """Return times that crowd the start and each switch, after which solutions change fastest.

    They end on the horizon, and one lies just before each switch. There are `count` of them, or
    more where switches need that. `phase`, from 0 to 1, shifts all the others. A steady problem
    has one time, and one whose solutions move has even times after the first.
    """
    span = problem.domain.time
    if problem.domain.steady:
        return np.array([span.high])
    starts = np.array([span.low, *switch_times_of(problem)])
    if len(starts) == 1 and uses_neural_field(problem):
        # What moves is new at every time, and even steps share one factorisation.
        even = (np.arange(count - 2) + phase) / (count - 2)
        return span.low + span.length * np.array([even[0] / count, *even, 1])
    if len(starts) > 1:
        count = max(defaults.MIN_SNAPSHOTS_PER_SEGMENT, -(-count // len(starts)))
    fractions = np.append(((np.arange(count - 1) + phase) / (count - 1)) ** 2, 1 - _SWITCH_OFFSET)
    times = starts[:, None] + np.diff(starts, append=span.high)[:, None] * fractions
    return np.append(times.ravel()[:-1], span.high)


def time_weights(span: Interval, times: np.ndarray) -> np.ndarray:
    """Return the fraction of the span that is nearest to each of the increasing times."""
    return np.diff([span.low, *(times[1:] + times[:-1]) / 2, span.high]) / span.length
