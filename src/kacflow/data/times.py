"""The times at which a family's solutions are kept."""

import numpy as np

from kacflow.inputs.events import fixed_events
from kacflow.problem.domain import Interval
from kacflow.problem.problem import Problem

MAX_SWITCHES = 12  # with more, each is left to the frames that happen to fall near it
_MIN_PER_SEGMENT = 7
_SWITCH_OFFSET = 1e-6  # of a stretch


def switch_times_of(problem: Problem) -> tuple[float, ...]:
    """The few times at which something jumps for every input, so that a new transient starts."""
    times = fixed_events(problem, problem.domain.time, kinks=False)
    return tuple(times.tolist()) if len(times) <= MAX_SWITCHES else ()


def graded_times(problem: Problem, count: int, phase: float) -> np.ndarray:
    """Times that crowd the start and each switch, after which solutions change fastest.

    They end on the horizon, and one lies just before each switch. There are `count` of them, or
    more where switches need that. `phase`, from 0 to 1, shifts all the others.
    """
    span = problem.domain.time
    if problem.domain.steady:
        return np.array([span.high])
    starts = np.array([span.low, *switch_times_of(problem)])
    each = count if len(starts) == 1 else max(_MIN_PER_SEGMENT, -(-count // len(starts)))
    shares = np.append(((np.arange(each - 1) + phase) / (each - 1)) ** 2, 1 - _SWITCH_OFFSET)
    times = starts[:, None] + np.diff(starts, append=span.high)[:, None] * shares
    return np.append(times.ravel()[:-1], span.high)


def time_weights(span: Interval, times: np.ndarray) -> np.ndarray:
    """The share of the span that each of the increasing times stands for."""
    return np.diff([span.low, *(times[1:] + times[:-1]) / 2, span.high]) / span.length
