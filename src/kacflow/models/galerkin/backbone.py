"""The `galerkin` backbone: solve the projected equations, and expand the result."""

from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import reduced_basis as defaults
from kacflow.models.galerkin.formulas import InputValues
from kacflow.models.galerkin.modal import DecayingModes
from kacflow.models.galerkin.propagator import Propagator
from kacflow.models.galerkin.steady import SteadyState
from kacflow.models.galerkin.stepping import ImplicitSteps
from kacflow.models.galerkin.system import GalerkinSystem, stacked, weights_of
from kacflow.models.operator import OperatorBackbone
from kacflow.models.scales import Scales
from kacflow.networks.layers import Weights
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.spaces.grid import Shape

Integrator = SteadyState | DecayingModes | ImplicitSteps | Propagator


class GalerkinModel(eqx.Module):
    """A reduced basis, with its equations and the way to solve them.

    Attributes:
        shapes: The modes, the lifts and the initial shapes, encoded, as (R, fields, nodes).
            If some fields are algebraic, their part of each lift comes before all these.
    """

    system: GalerkinSystem
    integrator: Integrator
    shapes: Weights


def solve_states(
    system: GalerkinSystem, integrator: Integrator, inputs: InputValues, start: Any, times: Any
) -> Any:
    """Return the coefficients (shapes, times, B) of a model's shapes."""
    states = integrator(system, inputs, start, times)
    return shape_coefficients(system, integrator, states, start, times, inputs.xp)


def shape_coefficients(
    system: GalerkinSystem, integrator: Integrator, states: Any, start: Any, times: Any, xp: Any
) -> Any:
    """Return the coefficients (shapes, times, B), from an integrator's states (R, times, B).

    At the initial time they give the initial values exactly, and any algebraic fields as solved.
    """
    if isinstance(integrator, SteadyState):
        return states
    initial = stacked([xp.zeros((system.size - len(start), 1), states.dtype), start], xp)
    is_start, initial = times[:, None] == 0, initial[:, None]
    if isinstance(integrator, DecayingModes) or not integrator.algebraic:
        return xp.where(is_start, initial, states)
    mask = np.zeros((system.size, 1, 1), bool)
    mask[system.rank - integrator.algebraic : system.rank] = True
    lifts = states[system.rank : system.size - len(start)]
    return xp.concatenate([lifts * is_start, xp.where(is_start, initial + mask * states, states)])


class GalerkinBackbone(OperatorBackbone):
    """A `GalerkinModel` as an operator's backbone. It holds no matrix of the mesh's size.

    Attributes:
        node_weights: Where the initial fields are inputs, the weights (nodes,) under which their
            shapes are orthonormal. Otherwise None.
        initial_count: The number of initial shapes.
        names: Those of the scalar inputs, and then of the functions of time.
        scales: The operator's, by which the numbers are decoded again.
        reach: The spans of time that it answers on a history's own knots, or 0 if it takes none.
        knots: As in `InputValues`. `on_knots` sets them, and a run stores none.
    """

    network: GalerkinModel
    node_weights: Weights | None
    initial_count: int = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    scales: Scales = eqx.field(static=True)
    reach: float = eqx.field(static=True, default=0.0)
    knots: tuple[Any, Any] | None = None
    takes_shared_channels: ClassVar[bool] = True

    @property
    def reads_channels(self) -> bool:
        """Whether the initial fields are inputs."""
        return self.node_weights is not None

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        """Return the coefficients (B, T, R) of `output_modes`."""
        model, inputs = self.network, InputValues.decode(numbers, self.names, self.scales, jnp)
        inputs = replace(inputs, knots=self.knots)
        start = self.start(channels, inputs)
        return jnp.transpose(solve_states(model.system, model.integrator, inputs, start, times))

    def start(self, channels: Array, inputs: InputValues) -> Array:
        """Return the coefficients (initial shapes, B or 1) of the initial values."""
        if self.reads_channels:
            return self._initial_coefficients(channels).T
        return weights_of(self.network.system.initial, inputs.at_start(), None, jnp)

    @property
    def _initial_shapes(self) -> Any:
        return self.network.shapes[len(self.network.shapes) - self.initial_count :]

    def _initial_coefficients(self, channels: Any) -> Any:
        duals = self._initial_shapes * self.node_weights
        return channels.reshape(len(channels), -1) @ duals.reshape(len(duals), -1).T

    def output_modes(self, shape: Shape) -> Any:
        """Return the modes, the lifts and the initial shapes, (R, fields, *shape)."""
        return self.network.shapes.reshape(*self.network.shapes.shape[:2], *shape)

    def projection_error(self, channels: np.ndarray) -> np.ndarray:
        """Return (B,): the RMS norm of the part of the initial fields that its shapes miss."""
        if not self.reads_channels:
            return np.zeros(len(channels))
        coefficients = self._initial_coefficients(channels)
        xp = namespace_of(coefficients)
        held = xp.tensordot(coefficients, self._initial_shapes, 1)
        outside = channels.reshape(held.shape) - held
        return as_array(xp.sqrt(xp.sum(outside**2 * np.asarray(self.node_weights), axis=(1, 2))))

    def batch_size(self, shape: Shape) -> int:
        """Return the inputs whose matrices, or whose histories of states, stay in the cache."""
        model = self.network
        rows = model.system.rank
        if not isinstance(model.integrator, SteadyState):
            rows += len(model.integrator.intervals.ends)
        values = rows * model.system.size + self.reads_channels * model.shapes[0].size
        size = 2 ** np.clip(np.floor(np.log2(defaults.BATCH_VALUES / values)), 4, 11)
        return int(max(1, min(size, defaults.MAX_BATCH_VALUES // values)))
