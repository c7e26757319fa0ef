"""What a classical solver that steps through time is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kacflow.problem.problem import Problem
from kacflow.space.grid import Shape
from kacflow.space.inputs import Inputs


@dataclass(frozen=True)
class Leg:
    """Equal steps between two times."""

    start: float
    stop: float
    steps: int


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
    def cost(self, problem: Problem, shape: Shape, legs: list[Leg], sharing: int) -> float:
        """Nominal seconds for each of so many inputs with the same numbers. Counted, not timed."""

    @abstractmethod
    def batch_size(self, problem: Problem, shape: Shape) -> int: ...

    @abstractmethod
    def advance(
        self, inputs: Inputs, initial: np.ndarray, legs: list[Leg]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """After each leg: the fields, and when each input stopped being finite, or infinity."""

    def caution(self, problem: Problem) -> float:
        """From the change on a finer grid, to a bound on the finer one's error."""
        return 1.0

    def sharing(self, problem: Problem) -> int:
        """How many training draws it pays to give the same numbers."""
        return 1
