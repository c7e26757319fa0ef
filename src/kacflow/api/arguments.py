"""The arguments that several verbs share, checked and made uniform."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.files.arrays import real_array
from kacflow.files.formats import read_columns
from kacflow.problem.problem import Problem
from kacflow.space.members import Arrays
from kacflow.space.points import Points, read_points

ProblemLike = Problem | str | Path
Times = Sequence[float] | np.ndarray | float | None

_DEFAULT_TIMES = 11


def as_problem(problem: ProblemLike) -> Problem:
    return problem if isinstance(problem, Problem) else Problem.load(problem)


def as_times(times: Times, problem: Problem) -> np.ndarray:
    span = problem.domain.time
    if problem.domain.steady:
        if times is not None:
            raise InputError("The problem is steady, so it has no times to ask for.")
        return np.array([span.high])
    if times is None:
        return np.linspace(span.low, span.high, _DEFAULT_TIMES)
    array = np.atleast_1d(real_array(times, "The list of times"))
    if array.ndim > 1 or len(array) > limits.TIMES:
        raise InputError(f"Give the times as one list, within the limit of {limits.TIMES}.")
    if array.min() < span.low:
        raise InputError(f"The time {array.min():g} is before the start, t = {span.low:g}.")
    if array.max() > span.low + limits.HORIZONS * span.length:
        raise InputError(
            f"The time {array.max():g} is past the limit of {limits.HORIZONS} times the problem's "
            "span."
        )
    return array


def as_points(
    at: Arrays | None, given: Points | None, problem: Problem, natural: Callable[[], Points]
) -> Points:
    """The scattered points asked for, or else the input's own, or else natural ones."""
    domain = problem.domain
    if at is None:
        return given or natural()
    if isinstance(at, str | Path):
        columns = read_columns(Path(at), domain.axes)
        if "t" in columns.arrays and not domain.steady:
            raise InputError(f"{at} has times, which would be ignored. Ask for times with --times.")
        at = {axis: columns.whole(columns.find(axis, domain.axes)) for axis in domain.axes}
    for name in at:
        if name not in domain.axes:
            raise InputError(f"The points have '{name}', not an axis. {suggest(name, domain.axes)}")
    return read_points(at, domain, scattered=True)


def check_output_size(*sizes: int) -> None:
    if (size := 8 * math.prod(sizes)) > limits.OUTPUT_BYTES:
        raise InputError(
            f"The result would take {size / 2**30:.1f} GiB, past the limit of "
            f"{limits.OUTPUT_BYTES // 2**30} GiB in memory. Ask for fewer inputs, times or points."
        )
