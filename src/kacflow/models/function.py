"""The model function: from an operator's inputs to its fields and outputs at chosen points.

`model(inputs, t, at=...)` and `export` run it in JAX. `predict` needs the latent for its error
estimate, so it runs the network itself, and then the same `decode` in NumPy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.inputs.traced import TracedInputs
from kacflow.models.decoder import LatentDecoder
from kacflow.outputs.compute import InputBatch, with_outputs
from kacflow.problem.problem import Problem
from kacflow.spaces.backends import JAX, NUMPY, ArrayBackend, quotient_limits
from kacflow.spaces.boundary import DirichletNodes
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
    """

    problem: Problem
    decoder: LatentDecoder
    points: Points
    snapshots: int = 1

    def __call__(self, inputs: TracedInputs, times: Array) -> Array:
        """Return (times, fields + outputs, *points.shape) for one input, as a pure function.

        Outside the problem's span of time, it is NaN.
        """
        operator = self.decoder.operator
        with jax.default_matmul_precision("highest"):  # a GPU would round products to ten bits
            latent = operator(inputs.channels(operator.shape), inputs.parameter_matrix(), times)
            return self._compiled_decode(latent, inputs.values, inputs.histories, times)

    def decode(
        self, latent: Any, inputs: InputBatch, times: Any, backend: ArrayBackend = NUMPY
    ) -> Any:
        """Return (N, times, fields + outputs, *points.shape), from the latent of these inputs.

        The outputs come from the fields on the operator's own nodes, so they do not depend on the
        points. An output that is one number has that value at every point.
        """
        if backend is NUMPY and not self.problem.outputs:  # the nodes are not needed
            values = np.empty((*latent.shape[:2], len(self.problem.fields), *self.points.shape))
            self._write_fields(latent, values)
        else:
            nodal = with_outputs(inputs, self.decoder.field(latent, backend.xp), times, backend)
            values = backend.interpolate(nodal.discretisation, nodal.coefficients, self.points)
        return self._impose_dirichlet(values, inputs, times, backend)

    def _impose_dirichlet(
        self, values: Any, inputs: InputBatch, times: Any, backend: ArrayBackend
    ) -> Any:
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
        return self.decoder.point_writer(self.points, self.snapshots)

    @cached_property
    def _compiled_decode(self) -> Callable[..., Array]:
        """`decode` in JAX. It is compiled apart from the network, which other points can share."""
        scales = self.decoder.operator.scales

        def decode(latent: Array, values: Any, histories: Any, times: Array) -> Array:
            inputs = TracedInputs(self.problem, values, histories, scales.knot_times)
            results = self.decode(latent, inputs, times, JAX)[0]
            within = jnp.abs(scales.encode_times(times) - 0.5) <= 0.5 + HORIZON_RTOL
            return jnp.where(within.reshape(-1, *[1] * (results.ndim - 1)), results, jnp.nan)

        return jax.jit(decode)
