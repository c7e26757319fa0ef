"""A reduced basis that learns its histories a step at a time. Times are in spans."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import streams as defaults
from kacflow.inputs.streams import Piece
from kacflow.inputs.traced import TracedInputs
from kacflow.models.galerkin.backbone import GalerkinBackbone, shape_coefficients
from kacflow.models.galerkin.formulas import InputValues
from kacflow.models.galerkin.knots import longest_interval, on_knots, reach_of
from kacflow.models.galerkin.stepping import ImplicitSteps
from kacflow.models.operator import Operator
from kacflow.problem.problem import Problem


@dataclass(frozen=True, eq=False, kw_only=True)
class _PieceValues(InputValues):
    """One input, whose histories are those of a `Piece`."""

    piece: Piece
    names: tuple[str, ...]

    def at(self, times: Any) -> dict[str, Any]:
        return super().at(times) | dict(zip(self.names, self.piece.at(times), strict=True))


class BasisState(NamedTuple):
    """What one step of a `StreamedBasis` hands to the next."""

    carried: Any  # the integrator's own
    latent: Array  # (R,)
    halvings: Array  # of the longest step, since one did not converge


@dataclass(frozen=True, eq=False)
class StreamedBasis:
    """The steps of an operator with a `GalerkinBackbone`, in float64, for one input."""

    problem: Problem
    operator: Operator

    def begin(self, inputs: TracedInputs, piece: Piece) -> tuple[Any, BasisState]:
        """Return what every step shares, which only the numbers decide, and the first state."""
        operator, network = self.operator, self._backbone.network
        values, zero = self._values(inputs, piece), jnp.zeros((2, 1))
        channels = operator.scales.encode(inputs.channels(operator.shape), len(operator.shape))
        start = self._backbone.start(channels, values)
        fixed, carried = self._integrator.begin(network.system, values, start)
        if isinstance(self._integrator, ImplicitSteps):  # it can take no step of no length
            states = self._integrator.states(network.system, values, carried, zero[0])
        else:
            _, states = self._integrator.advance(network.system, values, fixed, carried, zero)
        ends = self._integrator.intervals(values)[:, 0]
        return (fixed, start, ends), BasisState(carried, self._latent(states, start, 0), zero[0, 0])

    def advance(
        self, inputs: TracedInputs, shared: Any, state: BasisState, piece: Piece, span: Any
    ) -> tuple[BasisState, Array]:
        """Take one step towards the end of a `span`, and return the state and the time reached.

        That time is the step's start if it must be tried again, and NaN if that is in vain.
        """
        (fixed, start, ends), (begin, end), tolerance = shared, span, defaults.TIME_TOLERANCE
        following = ends[jnp.minimum(jnp.searchsorted(ends, begin + tolerance), len(ends) - 1)]
        stop = jnp.where(following > begin + tolerance / 2, following, jnp.inf)
        stop = jnp.minimum(stop, begin + self._longest * 0.5**state.halvings)
        stop = jnp.where(stop < end - tolerance, stop, end)
        system, values = self._backbone.network.system, self._values(inputs, piece)
        carried, states = self._integrator.advance(
            system, values, fixed, state.carried, jnp.stack([begin, stop])[:, None]
        )
        halvings = jnp.maximum(state.halvings - 0.5, 0)
        after = BasisState(carried, self._latent(states, start, 1), halvings)
        if system.is_linear:
            return after, stop
        has_failed = jnp.isnan(after.latent.sum())
        again = state._replace(halvings=jnp.log2(2 * self._longest / (stop - begin)))
        stop = jnp.where(has_failed, begin, stop)
        after = jax.tree.map(lambda *pair: jnp.where(has_failed, *pair), again, after)
        return after, jnp.where(after.halvings > defaults.MAX_HALVINGS, jnp.nan, stop)

    def _values(self, inputs: TracedInputs, piece: Piece) -> InputValues:
        scalars = {name: inputs.values[name] for name in self.problem.scalar_inputs}
        scales, names = self.operator.scales, self.problem.time_inputs
        return _PieceValues(scalars, {}, scales, 1, np.dtype(float), jnp, piece=piece, names=names)

    def _latent(self, states: Array, start: Array, time: float) -> Array:
        system, times = self._backbone.network.system, np.array([time])
        return shape_coefficients(system, self._integrator, states, start, times, jnp)[:, 0, 0]

    @cached_property
    def _backbone(self) -> GalerkinBackbone:
        """The operator's, with intervals that end at every switch as far as it reaches."""
        scales = self.operator.scales
        last = scales.start_time + scales.duration * max(1, reach_of(self.operator))
        knots = np.array([scales.start_time, last])
        backbone = on_knots(self.operator, self.problem, knots, last).backbone
        assert isinstance(backbone, GalerkinBackbone)
        return backbone

    @property
    def _integrator(self) -> Any:
        return self._backbone.network.integrator

    @cached_property
    def _longest(self) -> float:
        assert isinstance(self.operator.backbone, GalerkinBackbone)
        return longest_interval(self.operator.backbone, self.problem)
