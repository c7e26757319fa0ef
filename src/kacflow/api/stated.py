"""A model with its stated error and `trusted`, as a pure JAX function of one input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.api.arguments import ArraySource, as_points
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.errors import InputError
from kacflow.files.naming import Hints
from kacflow.inputs.traced import input_shapes
from kacflow.problem.forms.lowering import lowered

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class StatedFunction:
    """What `predict(..., times=[t], fallback=False)` gives for one input, as a pure JAX function.

    It works in float32, or in float64 under `jax.enable_x64(True)`. Use `jax.vmap` for a batch.
    Everything has the user's names, units and clock.

    Attributes:
        arguments: The shape of each argument. An operator takes its random inputs, and one
            solution takes coordinates. Both take the number `t`, unless the problem is steady.
        coordinates: Where the arguments that are functions are given: a vector for each axis, and
            the knots `t` of any history.
        points: Where the fields are given, as a vector for each axis. Where the shape is an input,
            these are on the reference shape. One solution has none.
    """

    arguments: Shapes
    coordinates: dict[str, np.ndarray]
    points: dict[str, np.ndarray]
    _answer: Callable[[dict[str, Array]], dict[str, Array]]

    def __call__(self, arguments: Mapping[str, Any]) -> dict[str, Array]:
        """Return each field and output, a number `NAME_error` for each, and the boolean `trusted`.

        The errors are NaN unless it is trusted. Where the points move with the shape, their
        coordinates are among the results.

        Raises:
            InputError: If an argument is missing, unknown or of the wrong shape.
        """
        arrays = {name: jnp.asarray(value, float) for name, value in arguments.items()}
        if {name: array.shape for name, array in arrays.items()} != self.arguments:
            wanted = ", ".join(f"{name} {shape}" for name, shape in self.arguments.items())
            raise InputError(f"Give these arrays, by name: {wanted}. Use jax.vmap for a batch.")
        with jax.default_matmul_precision("highest"):  # a GPU would round products to ten bits
            return self._answer(arrays)


def stated_function(model: Model | OneSolution, at: ArraySource | None = None) -> StatedFunction:
    """Return the model, with its stated error and `trusted`, as a pure JAX function of one input.

    Args:
        model: A trained operator, or one solution.
        at: Scattered points at which an operator answers, as for `model(inputs, t, at=...)`.
    """
    problem, domain = model.problem, model.problem.domain
    time: Shapes = {} if domain.steady else {"t": ()}

    def unverified(results: dict[str, Array]) -> dict[str, Array]:
        errors = {f"{name}_error": jnp.full((), jnp.nan) for name in problem.result_names}
        return results | errors | {"trusted": jnp.asarray(False)}

    if isinstance(model, OneSolution):
        shapes: Shapes = domain.names.by_name(dict.fromkeys(domain.coordinates, ()))
        return StatedFunction(shapes, {}, {}, lambda arrays: unverified(model(arrays)))
    shapes = dict.fromkeys(problem.random, ())
    if not domain.is_hypercube:
        operator = model.operator
        knots = operator.scales.num_knots
        shapes = input_shapes(lowered(problem), set(problem.random), operator.shape, knots)
    points = as_points(at, domain, Hints())
    lines = domain.names.by_name(points.coordinates) if points else model.result_coordinates

    def answer(arrays: dict[str, Array]) -> dict[str, Array]:
        inputs = {name: array for name, array in arrays.items() if name != "t"}
        return unverified(model(inputs, arrays.get("t"), at=at))

    return StatedFunction(shapes | time, model.coordinates, lines, answer)
