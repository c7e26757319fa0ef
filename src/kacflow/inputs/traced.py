"""One input of an operator as JAX arrays, which may be traced, on the operator's own nodes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from sympy import Expr

from kacflow.defaults import prediction as defaults
from kacflow.defaults.spaces import MAX_JUMP_OVERSAMPLING
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.user_arrays import required_inputs
from kacflow.numerics.jax_sparse import constant
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import Called, function, level_sets_in, names_in
from kacflow.problem.problem import Problem
from kacflow.spaces.backends import JAX
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.grid import Shape
from kacflow.spaces.moving.nodes import on_moved_nodes
from kacflow.spaces.points import Points


def input_shapes(
    problem: Problem, names: set[str], shape: Shape, knots: int
) -> dict[str, tuple[int, ...]]:
    """Return the shape in which an operator takes each input.

    Args:
        problem: The operator's problem.
        names: The inputs that are given. An initial field may replace the numbers that shape it.
        shape: That of the operator's nodes. On a mesh, every function of place has it.
        knots: The number of times at which a function of time is given.

    Raises:
        InputError: If a name is unknown, or an input is missing.
    """
    axes = problem.domain.axes
    sizes = dict(zip(axes, shape, strict=False)) | {"t": knots}
    on_a_mesh = len(shape) < len(axes)
    return {
        name: shape if on_a_mesh and set(of) & set(axes) else tuple(sizes[axis] for axis in of)
        for name, of in required_inputs(problem, names).items()
    }


@dataclass(frozen=True, eq=False)
class TracedInputs(Inputs):
    """A batch of one, whose values are JAX arrays. Its histories all have the same knots."""

    @classmethod
    def from_arrays(
        cls, problem: Problem, arrays: Mapping[str, Any], shape: Shape, knot_times: np.ndarray
    ) -> "TracedInputs":
        """Check one input's names and shapes, and convert it to JAX's current precision."""
        values: dict[str, Any] = {}
        histories = {}
        for name, expected in input_shapes(problem, set(arrays), shape, len(knot_times)).items():
            array: Any = jnp.asarray(arrays[name], float)
            if array.shape != expected:
                raise InputError(
                    f"'{name}' has shape {array.shape}, and the model takes {expected}. Use "
                    "jax.vmap for a batch, or model.predict for another grid."
                )
            if name in problem.time_inputs:
                histories[name] = TimeSeries(knot_times, array[None])
                continue
            if 0 < array.ndim < len(shape):
                of = problem.random[name].axes
                ignored = [i for i, axis in enumerate(problem.domain.axes) if axis not in of]
                array = jnp.broadcast_to(jnp.expand_dims(array, ignored), shape)
            values[name] = array[None]
        return cls(problem, 1, values, histories)

    @property
    def knot_times(self) -> np.ndarray:
        """The times at which the histories are given. There are none if there is no history."""
        return next((history.times for history in self.histories.values()), np.zeros(0))

    def parameter_matrix(self) -> Array:
        """Return (1, numbers + histories·knots), in the order that the operator takes them."""
        histories = [self.histories[name].values for name in self.problem.time_inputs]
        return jnp.hstack([self.scalar_parameters(), *histories], dtype=float)

    def channels(self, shape: Shape) -> Any:
        """Return (1, channels, *shape): the initial fields, then the equations' functions."""
        return jnp.asarray(super().channels(shape))

    def channel(self, name: str, shape: Shape) -> Any:
        """Return (1, *shape): an input, or the initial field that the problem makes of them."""
        if name in self.values:
            array = self.values[name]
            resized = self.discretisation.resize(array, shape) if array.ndim > 1 else array
            return jnp.broadcast_to(resized, (1, *shape))
        axes = self.problem.domain.axes if self.problem.deformation else ()
        if not names_in(self.problem.initial[name]) & {*self.values, *axes}:
            return jnp.asarray(constant(_fixed_initial_field(self.problem, name, shape)), float)
        return self._project(self.problem.initial[name], shape)

    def _project(self, expression: Expr, shape: Shape) -> Array:
        """Put an initial value on the nodes, as `Discretisation.project` does, on fewer points."""
        discretisation = self.discretisation
        jumps = bool(level_sets_in(expression))
        fine = _dealiasing_shape(discretisation, shape, jumps)
        used = {name: self.values[name] for name in names_in(expression) & set(self.values)}
        numbers: dict[str, Any] = {name: v for name, v in used.items() if v.ndim == 1}
        numbers["t"] = np.float64(self.problem.domain.time.low)
        functions = {n: JAX.sample(discretisation, v, fine) for n, v in used.items() if v.ndim > 1}
        for index, call in enumerate(sorted(expression.atoms(Called), key=str)):
            name = f"call {index}"
            functions[name] = self._evaluate_call(call, fine)
            expression = expression.xreplace({call: function(name, self.problem.domain.axes)})
        if self.problem.deformation:
            expression, nodes = on_moved_nodes(expression, self.problem, shape, self.values, jnp)
            functions |= nodes
        if jumps and not discretisation.is_spectral:
            elements = discretisation.elements(shape)
            columns = {name: values.reshape(-1, 1) for name, values in functions.items()}
            in_cells = JAX.evaluate_at_quadrature(
                elements, elements.interior, numbers, columns, expression
            )
            return JAX.project(elements, in_cells).reshape(1, *shape)
        values = JAX.evaluate_at_nodes(discretisation, fine, numbers | functions, expression)
        on_fine: Any = jnp.broadcast_to(values, (1, *fine))
        return jnp.asarray(discretisation.resize(on_fine, shape))

    def _evaluate_call(self, call: Expr, shape: Shape) -> Any:
        """Evaluate a random function of one axis where its argument maps the nodes to."""
        (called, argument), domain = call.args, self.problem.domain
        nodes = self.discretisation.points(shape).meshgrid()
        along = np.broadcast_to(Evaluator(nodes)(argument), shape).ravel()
        coordinates = {a: np.full(along.shape, span.low) for a, span in domain.intervals.items()}
        points = Points(domain, coordinates | {called.args[0].name: along}, scattered=True)
        values = JAX.interpolate(self.discretisation, self.values[called.name], points)
        return values.reshape(1, *shape)


@lru_cache(maxsize=16)
def _fixed_initial_field(problem: Problem, name: str, shape: Shape) -> np.ndarray:
    return Inputs(problem, 1, {}).channel(name, shape)


def _dealiasing_shape(discretisation: Discretisation, shape: Shape, jumps: bool) -> Shape:
    """Return the level on which to evaluate an expression, so that little aliases onto `shape`."""
    if not discretisation.is_spectral:
        return shape
    fine = discretisation.oversampled_shape(shape)
    if not jumps:
        return fine
    room = (defaults.MAX_JUMP_POINTS / math.prod(fine)) ** (1 / len(fine))
    return tuple(int(size * np.clip(room, 1, MAX_JUMP_OVERSAMPLING)) for size in fine)
