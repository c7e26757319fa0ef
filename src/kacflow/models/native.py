"""Running a network on a user's own points, and not on those that it was trained on.

An FNO's pointwise layers take the values at the points as they are, and its Fourier layers take
their integrals by a rule for those points. A DeepONet's branch keeps its sensors, and its trunk is
evaluated at the points. The other networks' weights belong to their grid.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.resampling import axis_matrix
from kacflow.inputs.traced import TracedInputs
from kacflow.models.decoder import LatentDecoder
from kacflow.models.deeponet import DeepOnetBackbone
from kacflow.models.operator import Operator, OperatorBackbone
from kacflow.models.reflection import Parities
from kacflow.models.rollout import (
    AutoregressiveRollout,
    Backbone,
    UnsharedRollout,
    advect_and_damp,
    unit_grid,
)
from kacflow.networks.fno import Fno
from kacflow.networks.layers import Weights
from kacflow.networks.spectral import (
    analysis_matrix,
    apply_per_axis,
    count_modes,
    fourier_basis_at,
)
from kacflow.spaces.backends import ArrayBackend
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.fourier.interpolation import interpolation_matrix, uniform_shift
from kacflow.spaces.grid import max_shape
from kacflow.spaces.lagrange.tensor_product import IntervalMesh, TensorProductDiscretisation
from kacflow.spaces.points import Points


class _Axis(eqx.Module):
    """The matrices between a user's points along one axis, and what a rollout needs.

    Attributes:
        analysis: To the coefficients of an FNO's modes. `synthesis` is the way back.
        to_nodes: To the nodes of training. `from_nodes` is the way back.
        to_even: To the even grid on which a field is carried, with `from_even`. They are None if
            the points are that grid.
        refinement: That grid's size over the number of nodes.
    """

    analysis: Weights
    synthesis: Weights
    to_nodes: Weights
    from_nodes: Weights
    to_even: Weights | None
    from_even: Weights | None
    refinement: float = eqx.field(static=True)


def _fourier_axis(name: str, fractions: np.ndarray, size: int, modes: int) -> _Axis:
    count, to_even, from_even = max(size, len(fractions)), None, None
    held = (size + 1) // 2  # the modes that the nodes hold whole
    analysis, to_held = analysis_matrix(count, modes), analysis_matrix(count, held)
    to_nodes = fourier_basis_at(np.arange(size) / size, held) @ to_held
    if len(fractions) < size or uniform_shift(fractions) != 0:
        to_even = axis_matrix(fractions, np.arange(count) / count, True, size // 2, name)
        from_even = interpolation_matrix(count, fractions)
        analysis, to_nodes = analysis @ to_even, to_nodes @ to_even
    synthesis, from_nodes = (
        fourier_basis_at(fractions, modes),
        interpolation_matrix(size, fractions),
    )
    return _Axis(analysis, synthesis, to_nodes, from_nodes, to_even, from_even, count / size)


def _element_axis(
    name: str, fractions: np.ndarray, size: int, modes: int, line: IntervalMesh
) -> _Axis:
    """Return an axis of a mesh, whose nodes the network takes to be evenly spaced.

    Its integrals are still taken at the nodes. The sine series of a channel that does not vanish
    at the boundary converges slowly, so the weights hold only with the rule that trained them.
    """
    nodes, bounded = line.nodes(size), not line.periodic
    to_nodes = axis_matrix(fractions, nodes, line.periodic, 0, name)
    from_nodes = line.interpolation_matrix(size, fractions).toarray()
    ends = np.append(nodes, [1.0] * line.periodic)
    positions = np.interp(fractions, ends, np.linspace(0, 1, len(ends)))
    analysis = analysis_matrix(size, modes, bounded) @ to_nodes
    synthesis = fourier_basis_at(positions, modes, bounded)
    return _Axis(analysis, synthesis, to_nodes, from_nodes, to_nodes, from_nodes, 1.0)


def _transfer(matrices: Sequence[Weights | None], values: Any) -> Array:
    """Apply a matrix along each of the last axes."""
    return apply_per_axis([*[None] * (values.ndim - len(matrices)), *matrices], values)


class _RolloutAtPoints(AutoregressiveRollout):
    """A rollout of an FNO, whose channels and fields are on a user's grid."""

    axes: tuple[_Axis, ...]

    def _run_network(
        self, network: Backbone, channels: Array, fraction: Array, conditions: Array
    ) -> tuple[Array, Array]:
        assert isinstance(network, Fno)
        # The auxiliary channels' filters and static fields are stored at the nodes.
        nodal = _transfer([axis.to_nodes for axis in self.axes], channels)
        extra = self.auxiliary.input_channels(nodal, unit_grid(nodal.shape[2:]))
        if extra.shape != nodal.shape:
            extra = _transfer([axis.from_nodes for axis in self.axes], extra[:, nodal.shape[1] :])
            channels = jnp.concatenate([channels, extra], axis=1)
        transforms = tuple((axis.analysis, axis.synthesis) for axis in self.axes)
        return network(jnp.moveaxis(channels, (0, 1), (-2, -1)), fraction, conditions, transforms)

    def _carry(
        self,
        field: Array,
        displacements: list[Array | None],
        exponents: Array,
        parities: Parities,
        exact_gradient: bool,
    ) -> Array:
        to_even, refinement = [a.to_even for a in self.axes], [a.refinement for a in self.axes]
        moves = [None if each is None else _transfer(to_even, each) for each in displacements]
        even = _transfer(to_even, field)
        carried = advect_and_damp(even, moves, exponents, parities, exact_gradient, refinement)
        # What the even grid cannot hold stays in place, and is damped like its shortest wave.
        from_even, ratio = [axis.from_even for axis in self.axes], min(refinement)
        rate = ratio**2 * exponents[:, :-1].min(axis=1) + ratio**8 * exponents[:, -1]
        kept = jnp.exp(-2 * rate).reshape(-1, *[1] * len(self.axes))
        return _transfer(from_even, carried - kept * even) + kept * field


class _UnsharedRolloutAtPoints(_RolloutAtPoints, UnsharedRollout):
    """The same, with a network for each step."""


class _TrunkAtPoints(DeepOnetBackbone):
    """A DeepONet whose `points` are a user's. Its channels are still on the nodes."""

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        """Return the encoded fields (B, T, fields, points), one time after another."""
        coefficients = self.coefficients(channels, numbers)

        def at_time(time: Array) -> Array:
            basis = self.trunk(self.space_time_points(time[None])[0])
            return jnp.einsum("br,pfr->bfp", coefficients, basis)

        return jnp.asarray(jax.lax.map(at_time, times)).swapaxes(0, 1)


def reads_any_grid(operator: Operator) -> bool:
    """Return whether the network takes its inputs on any grid, as an FNO does."""
    return isinstance(operator.backbone.network, Fno)


@dataclass(frozen=True, eq=False)
class NativeOperator:
    """An operator whose network runs at some points. `at` makes one.

    Attributes:
        operator: Its `shape` is that on which it takes channels.
        discretisation: The problem's.
        points: Where it gives the fields.
    """

    operator: Operator
    discretisation: Discretisation
    points: Points

    @classmethod
    def at(cls, decoder: LatentDecoder, points: Points) -> "NativeOperator":
        """Move an operator to these points. Raise `InputError` if its network cannot run there."""
        if points.domain.deformation:
            raise InputError("The network knows only the reference shape. Leave out `native`.")
        operator, backbone = decoder.operator, decoder.operator.backbone
        dtype = np.float64 if operator.is_float64 else np.float32
        state = {each.name: getattr(backbone, each.name) for each in fields(backbone)}
        moved: OperatorBackbone
        if reads_any_grid(operator):
            axes = jax.tree.map(lambda matrix: matrix.astype(dtype), _axes(decoder, points))
            unshared = isinstance(backbone, UnsharedRollout)
            moved = (_UnsharedRolloutAtPoints if unshared else _RolloutAtPoints)(**state, axes=axes)
            operator = Operator(moved, operator.scales, points.shape)
        elif isinstance(backbone, DeepOnetBackbone) and backbone.modes is None:
            unit = (points.to_array() - points.domain.origins) / points.domain.lengths
            moved = _TrunkAtPoints(**state | {"points": unit.astype(dtype)})
            operator = Operator(moved, operator.scales, operator.shape)
        else:
            raise InputError(
                "This run's network holds only on the nodes that it was trained on. Leave out "
                "`native` to resample, or train with --network fno, or with --network deeponet and "
                "a trunk that is not `pod`."
            )
        return cls(operator, decoder.discretisation, points)

    def channels(self, inputs: Inputs, given: Mapping[str, Any], backend: ArrayBackend) -> Any:
        """Return the channels as the network takes them, (N, channels, *operator.shape).

        Args:
            inputs: The inputs, in the problem's discretisation.
            given: Those of them that the user gave at these very points, each (N, *points.shape).
            backend: The one whose arrays they are.
        """
        if not reads_any_grid(self.operator):
            return inputs.channels(self.operator.shape)
        discretisation, problem = self.discretisation, inputs.problem
        shapes = [array.shape[1:] for array in inputs.values.values() if array.ndim > 1]
        resolving = discretisation.shape_for_counts(self.points.shape)
        fine = discretisation.fit_shape(max_shape(resolving, *shapes))
        each = [
            given[name]
            if name in given
            else backend.interpolate(discretisation, inputs.channel(name, fine), self.points)
            for name in (*problem.fields, *problem.coefficients)
        ]
        return backend.xp.stack(each, axis=1)

    def decode(self, latent: Any) -> Any:
        """Return the fields (N, times, fields, *points.shape), in physical units."""
        encoded = latent.reshape(*latent.shape[:3], *self.points.shape)
        return self.operator.scales.decode(encoded, len(self.points.shape))

    def at_nodes(self, inputs: TracedInputs) -> TracedInputs:
        """Transfer an input from where the network takes it to the nodes of training."""
        backbone = self.operator.backbone
        if not isinstance(backbone, _RolloutAtPoints):
            return inputs
        matrices = [axis.to_nodes for axis in backbone.axes]
        values: Any = {
            n: _transfer(matrices, v) if v.ndim > 1 else v for n, v in inputs.values.items()
        }
        return replace(inputs, values=values)


def _axes(decoder: LatentDecoder, points: Points) -> tuple[_Axis, ...]:
    """Return the matrices of each axis of a grid, for an operator whose network is an FNO."""
    network, discretisation = decoder.operator.backbone.network, decoder.discretisation
    if points.scattered and len(points.coordinates) > 1:
        raise InputError(
            "An FNO runs on a grid, and these points are scattered. Leave out `native` to "
            "resample, or train with --network deeponet."
        )
    modes = count_modes(network.blocks[0].kernels, network.nonperiodic)
    lines = points.domain.axes, points.unit_coordinates(), decoder.operator.shape, modes
    if isinstance(discretisation, TensorProductDiscretisation):
        return tuple(map(_element_axis, *lines, discretisation.lines))
    return tuple(map(_fourier_axis, *lines))
