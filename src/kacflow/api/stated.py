"""A model with its stated error and `trusted`, as a pure JAX function of one input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from kacflow.api.arguments import ArraySource, as_points
from kacflow.api.experiments import JointFit
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.api.trained import StatedAnswer
from kacflow.errors import InputError
from kacflow.files.naming import Hints
from kacflow.spaces.inside import is_inside
from kacflow.spaces.points import Points

Shapes = dict[str, tuple[int, ...]]
Answer = Callable[[dict[str, Array]], StatedAnswer]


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
    _answer: Answer
    _by_precision: dict[Any, Callable[..., dict[str, Array]]] = field(default_factory=dict)

    def __call__(self, arguments: Mapping[str, Any]) -> dict[str, Array]:
        """Return each field and output, a number `NAME_error` for each, and the boolean `trusted`.

        The errors are NaN unless it is trusted, and leave out the rounding of float32. Where the
        points move with the shape, their coordinates are among the results. Outside the span of
        time nothing is trusted, and an operator's results are NaN. One solution is trusted within
        its domain, unless the fit failed or is unverified.

        Raises:
            InputError: If an argument is missing, unknown or of the wrong shape.
        """
        arrays = {name: jnp.asarray(value, float) for name, value in arguments.items()}
        if {name: array.shape for name, array in arrays.items()} != self.arguments:
            wanted = ", ".join(f"{name} {shape}" for name, shape in self.arguments.items())
            raise InputError(f"Give these arrays, by name: {wanted}. Use jax.vmap for a batch.")
        if (dtype := jnp.result_type(float)) not in self._by_precision:
            self._by_precision[dtype] = _trace(self._answer, arrays)
        return self._by_precision[dtype](arrays)


def stated_function(
    model: Model | OneSolution,
    at: ArraySource | Points | None = None,
    float32_network: bool = False,
) -> StatedFunction:
    """Return the model, with its stated error and `trusted`, as a pure JAX function of one input.

    Args:
        model: A trained operator, or one solution. Of a joint fit, give one `experiment`.
        at: Scattered points at which an operator answers, as for `model(inputs, t, at=...)`.
        float32_network: Whether a network on a grid or a mesh keeps its float32 weights when the
            rest is in float64, as in `predict` for a large batch. That is quicker.

    Raises:
        InputError: If the points are invalid, or a joint fit has several experiments.
    """
    if isinstance(model, JointFit):
        model = model.experiment()
    if not isinstance(model, OneSolution):
        return _of_operator(model, at, float32_network)
    if at is not None:
        raise InputError("One solution takes its points as arguments, so it has no use for `at`.")
    return _of_solution(model)


def _of_operator(
    model: Model, at: ArraySource | Points | None, float32_network: bool
) -> StatedFunction:
    domain, shapes = model.problem.domain, model._input_shapes
    points = as_points(at, domain, Hints()) or model._default_points

    def answer(arrays: dict[str, Array]) -> StatedAnswer:
        inputs = {name: arrays[name] for name in shapes}
        time = arrays.get("t", jnp.asarray(domain.time.high, float))
        return model._with_errors(inputs, time, points, float32_network)

    arguments = shapes | ({} if domain.steady else {"t": ()})
    lines = domain.names.by_name(points.coordinates)
    return StatedFunction(arguments, model.coordinates, lines, answer)


def _of_solution(model: OneSolution) -> StatedFunction:
    domain = model.problem.domain

    def answer(arrays: dict[str, Array]) -> StatedAnswer:
        point = domain.names.by_own_axis(arrays) if domain.names else arrays
        results, errors = model._with_errors(point)
        known = jnp.stack([results[name] + errors[name] for name in model.problem.fields])
        is_sound = jnp.isfinite(known).all() & ("failure" not in model.result)
        return results, errors, is_sound & is_inside(domain, point)

    arguments: Shapes = domain.names.by_name(dict.fromkeys(domain.coordinates, ()))
    return StatedFunction(arguments, {}, {}, answer)


def _trace(answer: Answer, arrays: dict[str, Array]) -> Callable[..., dict[str, Array]]:
    """Trace an answer in the precision of these arrays, and return it as a jitted function."""

    def joined(arrays: dict[str, Array]) -> dict[str, Array]:
        # A GPU would round products to ten bits.
        with jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
            results, errors, trusted = answer(arrays)
        stated = {
            f"{name}_error": jnp.where(trusted, error, jnp.nan).astype(float)
            for name, error in errors.items()
            if name in results
        }
        return results | stated | {"trusted": jnp.asarray(trusted)}

    shapes = {name: jax.ShapeDtypeStruct(each.shape, each.dtype) for name, each in arrays.items()}
    traced, results = jax.make_jaxpr(joined, return_shape=True)(shapes)
    # While JAX holds its conversion of a NumPy array, it uses that in either precision. Keeping
    # copies releases those of the model's own arrays.
    constants = [np.array(c) if isinstance(c, np.ndarray) else c for c in traced.consts]
    flat, layout = jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, constants)), jax.tree.structure(results)
    return jax.jit(lambda arrays: jax.tree.unflatten(layout, flat(*jax.tree.leaves(arrays))))
