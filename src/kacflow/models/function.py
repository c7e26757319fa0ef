"""The model function: from an operator's inputs to its fields and outputs at chosen points.

`model(inputs, t, at=...)` and `export` run it in JAX. `predict` needs the latent for its error
estimate, so it runs the network itself, and then takes the same steps in NumPy.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.traced import TracedInputs
from kacflow.models.decoder import LatentDecoder
from kacflow.models.galerkin.knots import for_call
from kacflow.models.limited import OperatorLimits
from kacflow.models.native import NativeOperator
from kacflow.outputs.compute import fields_at, split_results
from kacflow.outputs.snapshots import InputBatch
from kacflow.outputs.unbounded import UnboundedNotes, stated_limits
from kacflow.problem.physical_limits import LimitNotes
from kacflow.problem.problem import Problem
from kacflow.spaces.backends import JAX, NUMPY, ArrayBackend, quotient_limits
from kacflow.spaces.boundary import DirichletNodes
from kacflow.spaces.grid import Shape
from kacflow.spaces.points import Points

# Times that pass the span by this fraction of it are put down to rounding.
HORIZON_RTOL = 1e-6


@dataclass(frozen=True, eq=False)
class ModelFunction:
    """An operator's fields and outputs at fixed points, with the Dirichlet values imposed.

    Attributes:
        problem: The problem that the operator solves.
        decoder: The operator, and the way from its latent to fields.
        points: Where the results are wanted.
        snapshots: About how many will be decoded in NumPy, which decides the quickest way.
        native: Whether the network itself runs at the points. The outputs are still computed from
            its answer at the nodes.
        unbounded: The outputs that have no finite value. Each is given as its limit.
        limit_notes: The physical limits that the answers keep.
    """

    problem: Problem
    decoder: LatentDecoder
    points: Points
    snapshots: float = 1
    native: bool = False
    unbounded: UnboundedNotes = field(default_factory=dict)
    limit_notes: LimitNotes = field(default_factory=dict)

    @cached_property
    def limits(self) -> OperatorLimits:
        """What keeps the answers within those limits, and the decoder that then serves."""
        return OperatorLimits(self.problem, self.decoder, self.limit_notes)

    @cached_property
    def native_operator(self) -> NativeOperator:
        """The operator, moved to the points. It raises `InputError` if it cannot run there."""
        return NativeOperator.at(self.decoder, self.points)

    @property
    def input_shape(self) -> Shape:
        """The shape on which a call takes functions of place."""
        return (self.native_operator if self.native else self.decoder).operator.shape

    def __call__(self, inputs: TracedInputs, times: Array, outputs: bool = True) -> list[Array]:
        """Return each field, and then any `outputs`, as (times, *points.shape), for one input.

        An output that is one number is (times,). It is a pure function. Outside the problem's span
        of time, it is NaN. The results are separate arrays, so one that is not used costs nothing
        under `jit`, and an infinite derivative of it does not spoil the others'.
        """
        operator, last = for_call(self.decoder.operator, self.problem, inputs.knot_times)
        with jax.default_matmul_precision("highest"):  # a GPU would round products to ten bits
            numbers, fields = inputs.parameter_matrix(), None
            if self.native:
                native = self.native_operator
                given = {name: each for name, each in inputs.values.items() if each.ndim > 1}
                inputs = native.at_nodes(inputs)
                channels = native.channels(inputs, given, JAX)
                fields = native.decode(native.operator(channels, numbers, times))
            latent = operator(inputs.channels(operator.shape), numbers, times)
            return self.traced_results(latent, inputs, times, last, outputs, fields)

    def traced_results(
        self,
        latent: Any,
        inputs: Inputs,
        times: Any,
        last: float = 1.0,
        outputs: bool = True,
        fields: Array | None = None,
    ) -> list[Array]:
        """Return what a call does, from one input's latent and any `fields` of a native network.

        The results are NaN past the `last` time, which is in spans.
        """
        histories = {name: (each.times, each.values) for name, each in inputs.histories.items()}
        arrays = inputs.values, (histories, last), times
        return self._compiled_decode(latent, *arrays, outputs, fields)

    def native_fields(
        self, inputs: Inputs, given: Mapping[str, np.ndarray], times: np.ndarray
    ) -> np.ndarray:
        """Run the network at the points, and return (N, times, fields, *points.shape) in NumPy.

        `given` holds the inputs that the user gave at these very points, each (N, *points.shape).
        """
        native = self.native_operator
        numbers = native.operator.scales.parameter_matrix(inputs)
        latent = native.operator.predict_latent(
            native.channels(inputs, given, NUMPY), numbers, times
        )
        values = np.array(native.decode(latent), float)
        values = self.limits.clip_fields(values, self.limits.ranges(inputs, times))
        return np.asarray(self._impose_dirichlet(values, inputs, times, NUMPY))

    def decode(
        self, latent: np.ndarray, inputs: InputBatch, times: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the results in NumPy, from these inputs' latent.

        Returns:
            The fields and then the outputs that vary in space, (N, times, those, *points.shape);
            and the outputs that are one number, (N, times, those).
        """
        problem, points, limits = self.problem, self.points, self.limits
        ranges = limits.ranges(inputs, times)
        latent = limits.conserve(latent, inputs, ranges)
        if points.fixed:
            values = fields_at(inputs, limits.decoder.field(latent), times, points)
        else:
            values = np.empty((*latent.shape[:2], len(problem.fields), *points.shape))
            self._write_fields(latent, values)
        values = self._impose_dirichlet(limits.clip_fields(values, ranges), inputs, times, NUMPY)
        outputs = problem.outputs.values()
        each = limits.decoder.outputs(latent, inputs, times, outputs, points, self.snapshots)
        each = limits.clip_outputs(each, ranges)
        return split_results(values, self._with_unbounded(each, np))

    def _with_unbounded(self, outputs: list[Any], xp: Any) -> list[Any]:
        limits = stated_limits(self.unbounded)
        return [
            xp.full_like(values, limits[name]) if name in limits else values
            for name, values in zip(self.problem.outputs, outputs, strict=False)
        ]

    def _impose_dirichlet(
        self, values: Any, inputs: InputBatch, times: Any, backend: ArrayBackend
    ) -> Any:
        if self.problem.deformation:  # which points are on the boundary depends on the input
            return values
        known: dict[Any, Any] = {} if backend is NUMPY else dict(self._dirichlet_limits)
        for name in self._dirichlet_nodes.names & set(inputs.values):
            known[name] = array = inputs.values[name]
            if array.ndim > 1:
                known[name] = backend.interpolate(self.decoder.discretisation, array, self.points)
        histories = dict(inputs.at_times(times))
        return self._dirichlet_nodes.apply(values, known, times, histories, backend.xp)

    @cached_property
    def _dirichlet_nodes(self) -> DirichletNodes:
        return DirichletNodes.from_points(self.points, self.problem)

    @cached_property
    def _dirichlet_limits(self) -> dict[Any, np.ndarray]:
        """The quotients in the prescribed values that may be 0/0, each (1, *points.shape)."""
        return {
            quotient: np.broadcast_to(values, (1, *self.points.shape))
            for _, _, prescribed in self._dirichlet_nodes.constraints
            for quotient, values in quotient_limits(prescribed, self.points.meshgrid()).items()
        }

    @cached_property
    def _write_fields(self) -> Callable[[np.ndarray, np.ndarray], object]:
        return self.limits.decoder.point_writer(self.points, self.snapshots)

    @cached_property
    def _compiled_decode(self) -> Callable[..., list[Array]]:
        """`decode` in JAX. It is compiled apart from the network, which other points can share."""
        scales, limits = self.decoder.operator.scales, self.limits

        def decode(
            latent: Array, values: Any, histories: Any, times: Array, outputs: bool, fields: Any
        ) -> list[Array]:
            at_knots, last = histories
            series = {name: TimeSeries(*each) for name, each in at_knots.items()}
            inputs = TracedInputs(self.problem, 1, values, series)
            ranges = limits.ranges(inputs, times, jnp)
            latent = limits.conserve(latent, inputs, ranges, jnp)
            if fields is None:
                fields = self._traced_fields(latent, inputs, times)
            fields = self._impose_dirichlet(
                limits.clip_fields(fields, ranges, jnp), inputs, times, JAX
            )
            expressions = self.problem.outputs.values() if outputs else ()
            each = limits.decoder.outputs(
                latent, inputs, times, expressions, self.points, backend=JAX
            )
            each = self._with_unbounded(limits.clip_outputs(each, ranges, jnp), jnp)
            within = jnp.abs(scales.encode_times(times) / last - 0.5) <= 0.5 + HORIZON_RTOL
            return [
                jnp.where(within.reshape(-1, *[1] * (result.ndim - 1)), result, jnp.nan)
                for result in (*fields[0].swapaxes(0, 1), *(output[0] for output in each))
            ]

        return jax.jit(decode, static_argnums=4)

    def _traced_fields(self, latent: Array, inputs: TracedInputs, times: Array) -> Array:
        """Return (N, times, fields, *points.shape), by whichever way has the smaller constants."""
        decoder = self.limits.decoder
        basis, space = decoder.basis, decoder.space
        if (
            basis
            and math.prod(self.points.shape) < math.prod(space.shape)
            and not self.points.fixed
        ):
            table = basis.fields_at(self.points)
            return jnp.tensordot(latent, table[:-1], 1) + table[-1]
        return jnp.asarray(fields_at(inputs, decoder.field(latent, jnp), times, self.points, JAX))
