"""What a classical solver that steps through time is."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kacflow.cores import is_cancelled
from kacflow.errors import SolveError
from kacflow.inputs.batch import Inputs
from kacflow.problem.problem import Problem
from kacflow.spaces.grid import Shape


@dataclass(frozen=True)
class TimeSegment:
    """Equal steps between two times."""

    start: float
    stop: float
    steps: int


def clip_to_segment(when: Any, start: Any, stop: Any, xp: Any = np) -> Any:
    """The time, moved just off either end, so that a switch there is read from the inside."""
    rounding = 2e-15 * xp.maximum(xp.abs(start), xp.abs(stop))
    margin = xp.minimum(1e-9 * (stop - start) + rounding, (stop - start) / 2)
    return xp.clip(when, start + margin, stop - margin)


@dataclass(frozen=True)
class StepControl:
    """When a scheme that adapts its step takes shorter ones than a leg asks for."""

    rtol: float  # the error of one step, as a share of how the field varies
    max_growth: float  # the most e-foldings of any perturbation in one step
    max_steps: float  # beyond those that the legs ask for
    deadline: float  # on the monotonic clock


class SegmentResult(NamedTuple):
    """The end of a leg."""

    values: np.ndarray  # (N, fields, *shape)
    lost_at: np.ndarray  # (N,): when each input stopped being finite, or infinity
    steps: float  # the work that it took, in steps of the usual cost
    response: np.ndarray | None = None  # (N,): a steady state's, to a fixed load of unit size


class WorkLimitError(SolveError):
    """A solve would take more work, or more time, than is allowed."""


class OutOfTimeError(WorkLimitError):
    """The clock has passed a solver's deadline."""


class NoSteadyStateError(SolveError):
    """On one mesh. A finer one may have such a state."""

    def __str__(self) -> str:
        return (
            "Newton's method finds no steady state, and there may be none. Give the problem a span "
            "of time, to see where it leads."
        )


def check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline or is_cancelled():
        raise OutOfTimeError("The solver ran out of time.")


class Scheme(ABC):
    """A time step, with what the shared marching and refining need to know of it."""

    name: str
    order: int
    compiles: bool  # anew for each size of batch

    @abstractmethod
    def check(self, problem: Problem) -> None:
        """Refuse what it cannot solve, with the reason."""

    @abstractmethod
    def check_inputs(self, inputs: Inputs, shape: Shape) -> None:
        """Refuse inputs for which there is no stable solution, which no refining could mend."""

    @abstractmethod
    def cost(self, problem: Problem, shape: Shape, legs: list[TimeSegment], sharing: int) -> float:
        """Nominal seconds for each of so many inputs with the same numbers. Counted, not timed."""

    @abstractmethod
    def batch_size(self, problem: Problem, shape: Shape) -> int: ...

    @abstractmethod
    def advance(
        self,
        inputs: Inputs,
        initial: np.ndarray,
        legs: list[TimeSegment],
        control: StepControl | None,
    ) -> Iterator[SegmentResult]:
        """From (N, fields, *shape), over each leg in turn. With no `control`, steps are even."""

    def overhead(self, problem: Problem) -> float:
        """Nominal seconds that a step takes beyond its `cost`, for a whole batch."""
        return 0.0

    def fastest_rate(self, inputs: Inputs, shape: Shape) -> float:
        """Per unit of time: one that steps must resolve, and that comparing solves would miss."""
        return 0.0

    def check_solution(self, inputs: Inputs, values: np.ndarray, times: np.ndarray) -> None:  # noqa: B027
        """Refuse a solution (N, times, fields, *shape) that has left the range of its equation."""

    def unresolved_error(self, inputs: Inputs, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """(N or 1,): an error that comparing solves would miss, as a share of the variation."""
        return np.zeros(1)

    def safety_factor(self, problem: Problem) -> float:
        """From the change on a finer grid, to a bound on the finer one's error."""
        return 1.0

    def group_size(self, problem: Problem) -> int:
        """How many training draws it pays to give the same numbers."""
        return 1
