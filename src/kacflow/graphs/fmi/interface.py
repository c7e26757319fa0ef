"""What an FMU is made from."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

from jax import Array

ORDERS = 4  # an input's value, and its first three derivatives


class Stepper(Protocol):
    """Pure JAX functions, in float64. Times count from the start. `fixed` and `state` are trees."""

    def begin(self, parameters: Array, inputs: Array) -> tuple[Any, Any]:
        """Return `fixed`, which depends on the parameters alone, and the first `state`."""

    def step(self, fixed: Any, state: Any, inputs: Array, times: Array) -> tuple[Any, Array]:
        """Step as far as is accurate, and return the state and the time reached, or else NaN.

        `inputs` is (`ORDERS`, inputs). `times` has when they were given, the state's time, and the
        time to reach. The wrapper calls it again until that is reached.
        """

    def read(self, fixed: Any, state: Any) -> tuple[Array, Array]:
        """Return the outputs, and whether each of the doubts applies."""


@dataclass(frozen=True)
class Variable:
    """A real number. A parameter has a start and a range, and an input has a start."""

    name: str
    description: str
    start: float = 0.0
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class CoSimulation:
    """A `Stepper` and its names. The FMU adds the output `trusted`, which any doubt makes false.

    Attributes:
        doubts: The warning for each, which is logged when it first applies.
        failure: The error that is logged when a step gives NaN for its time.
        start: With `stop` and `step_size`, the experiment that an importer starts from.
    """

    stepper: Stepper
    description: str
    parameters: list[Variable]
    inputs: list[Variable]
    outputs: list[Variable]
    doubts: list[str]
    failure: str
    start: float
    stop: float
    step_size: float
