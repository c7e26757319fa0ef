"""A model whose histories arrive a step at a time, as pure JAX functions in float64."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.api.model import Model
from kacflow.defaults.streams import TIME_TOLERANCE
from kacflow.estimators.operators.error_model import ErrorModel
from kacflow.estimators.operators.streamed import BandWatch, KnotWatch
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.streams import Piece
from kacflow.inputs.traced import TracedInputs
from kacflow.models.function import HORIZON_RTOL, ModelFunction
from kacflow.models.galerkin.backbone import GalerkinBackbone
from kacflow.models.galerkin.knots import reach_of
from kacflow.models.galerkin.streamed import StreamedBasis
from kacflow.models.scales import Scales
from kacflow.problem.families import SineSeries
from kacflow.problem.problem import Problem
from kacflow.spaces.points import Points


class _State(NamedTuple):
    time: Array  # in spans
    seen: Array  # (3, H): each history's lowest value so far, its highest, and its present one
    record: Any  # the watch's
    basis: Any  # the `StreamedBasis`'s, if there is one


@dataclass(frozen=True, eq=False)
class StreamedModel:
    """An operator whose inputs are numbers and H histories. Times count from its initial values.

    A reduced basis steps its equations. A network is causal, so it reads a record of the past.
    """

    function: ModelFunction
    error_model: ErrorModel

    @classmethod
    def of(cls, model: Model, points: Points | None) -> "StreamedModel":
        """Return a model's, which gives its fields at these points, or else at its own."""
        function = model._function_at(points or model._default_points, True, False, math.inf)
        return cls(function, model._run.components["error_model"])

    @property
    def parameters(self) -> list[str]:
        """The names of the random numbers."""
        return [name for name, declared in self._problem.random.items() if not declared.axes]

    @property
    def doubts(self) -> list[str]:
        """What each of the doubts of `read` means."""
        last = self._horizon * self._scales.duration
        return [
            f"the model was checked only for a time of {last:g} from the start.",
            "an input is far larger than in training. Are its units the problem's?",
            "an input changes more sharply than the model can follow. If it is smooth and is held "
            "over each step, take shorter steps.",
            "the model has no verified error for these inputs.",
        ]

    @property
    def failure(self) -> str:
        """What it means when `step` gives NaN."""
        if self._basis:
            return "the equations did not converge. An input may be far larger than in training."
        return (
            f"the network answers only for a time of {self._scales.duration:g} from the start. "
            "Train with a longer span, or with --method reduced-basis."
        )

    @property
    def is_testable(self) -> bool:
        """Whether `trusted` can be told from the past. A sum of sines shows itself only whole."""
        families = (self._problem.random[name].family for name in self._problem.time_inputs)
        has_sines = any(isinstance(family, SineSeries) for family in families)
        return bool(self.error_model.history_bound) or not has_sines

    def begin(self, parameters: Array, values: Array) -> tuple[Any, _State]:
        """Return what the numbers fix, and the state at which the histories have these values."""
        piece, seen = Piece.held(values), jnp.tile(values, (3, 1))
        record, shared, basis = self._watch.begin(self._deviations(values)), None, None
        if self._basis:
            shared, basis = self._basis.begin(self._inputs(parameters, seen), piece)
        return (parameters, shared), _State(jnp.zeros(()), seen, record, basis)

    def step(self, fixed: Any, state: _State, rates: Array, times: Array) -> tuple[_State, Array]:
        """Step as far as is accurate. Return the state and the time reached, or NaN for a failure.

        Args:
            fixed: From `begin`.
            state: The last one.
            rates: The histories and their first three derivatives, (4, H).
            times: That of the `rates`, that of the state, and the one to reach.
        """
        (parameters, shared), duration = fixed, self._scales.duration
        origin, begin, end = times / duration
        factors = np.array([duration**order / math.factorial(order) for order in range(4)])
        piece = Piece(rates * factors[:, None], origin)
        stop, basis = self._watch.next_stop(begin, end), None
        if self._basis:
            inputs = self._inputs(parameters, state.seen)
            basis, stop = self._basis.advance(inputs, shared, state.basis, piece, (begin, stop))
        else:
            stop = jnp.where(stop > 1 + HORIZON_RTOL + TIME_TOLERANCE, jnp.nan, stop)
        low, high = piece.extremes(begin, stop)
        seen = jnp.minimum(state.seen[0], low), jnp.maximum(state.seen[1], high), piece.at(stop)
        scaled = (piece.coefficients / self._stds).at[0].set(self._deviations(rates[0]))
        record = self._watch.advance(state.record, Piece(scaled, origin), begin, stop)
        reached = jnp.where(stop == end, times[2], stop * duration)
        return _State(stop, jnp.stack(seen), record, basis), reached

    def read(self, fixed: Any, state: _State) -> tuple[dict[str, Array], Array]:
        """Return each result and its `NAME_error`, and which of the `doubts` apply.

        The errors are NaN if any does. Where a history jumps, the results are those just before.
        """
        scales, inputs = self._scales, self._inputs(fixed[0], state.seen)
        times = scales.start_time + scales.duration * state.time[None]
        present = self._deviations(state.seen[2])
        if self._basis:
            latent = state.basis.latent[None, None]
        else:
            knots = state.record.continued(present, state.time).T * self._stds + self._means
            numbers = jnp.hstack([inputs.scalar_parameters(), knots.T.reshape(1, -1)])
            operator = self.function.decoder.operator
            latent = operator(jnp.asarray(inputs.channels(operator.shape)), numbers, times)
        results = self.function.traced_results(latent, inputs, times, np.inf)
        errors, violations = self._watch.judge(state.record, inputs, present, (state.time, latent))
        of_histories = [violations.pop(name)[0] for name in ("size in time", "detail in time")]
        is_unverified = jnp.stack(list(violations.values())).any() | (not self.is_testable)
        is_unverified |= jnp.isnan(errors[0]) & ~of_histories[1] | ~jnp.isfinite(latent.sum())
        is_late = state.time > self._horizon + HORIZON_RTOL
        doubts = jnp.stack([is_late, *of_histories, is_unverified])
        names = self._problem.result_names
        has_none = doubts.any() | np.isin(names, list(self.function.unbounded))
        errors = jnp.where(has_none, jnp.nan, errors)
        stated = {f"{name}_error": error for name, error in zip(names, errors, strict=True)}
        return {name: each[0] for name, each in zip(names, results, strict=True)} | stated, doubts

    def _inputs(self, parameters: Array, seen: Array) -> TracedInputs:
        """Return the input with a stand-in for each history, which is all that outputs need.

        It has been through the history's range before the start, and keeps its present value.
        """
        problem, rows = self._problem, np.array([0, 1, *[2] * TimeSeries.STENCIL])
        knots = self._scales.start_time + self._scales.duration * np.arange(-len(rows), 0)
        numbers: Any = {name: parameters[i, None] for i, name in enumerate(self.parameters)}
        values: Any = seen[rows].T
        histories = {
            n: TimeSeries(knots, values[i, None]) for i, n in enumerate(problem.time_inputs)
        }
        return TracedInputs(problem, 1, numbers, histories)

    def _deviations(self, values: Array) -> Array:
        return (values - self._means) / self._stds

    @property
    def _means(self) -> np.ndarray:
        return np.array([each.centre for each in self._scales.histories])

    @property
    def _stds(self) -> np.ndarray:
        return np.array([each.scale for each in self._scales.histories])

    @property
    def _problem(self) -> Problem:
        return self.function.problem

    @property
    def _scales(self) -> Scales:
        return self.function.decoder.operator.scales

    @property
    def _horizon(self) -> float:
        return max(1, reach_of(self.function.decoder.operator))

    @cached_property
    def _basis(self) -> StreamedBasis | None:
        operator = self.function.decoder.operator
        is_basis = isinstance(operator.backbone, GalerkinBackbone)
        return StreamedBasis(self._problem, operator) if is_basis else None

    @cached_property
    def _watch(self) -> BandWatch | KnotWatch:
        kind = BandWatch if self.error_model.history_bound else KnotWatch
        return kind(self.error_model, self.function.decoder)
