"""A reduced basis on a history's own knots, however many they are and however far they go.

A network takes a history at the knots of its training, which alias a rough one. The projected
equations need no such knots: they only need an interval to end at each of the history's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import equinox as eqx
import jax
import numpy as np

from kacflow.defaults import histories as defaults
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import fixed_events
from kacflow.inputs.history import CAUSAL, TimeSeries, history_clock, subdivided
from kacflow.models.galerkin.backbone import GalerkinBackbone
from kacflow.models.galerkin.intervals import TimeIntervals
from kacflow.models.galerkin.modal import DecayingModes
from kacflow.models.galerkin.steady import SteadyState
from kacflow.models.operator import Operator
from kacflow.numerics.namespace import is_traced, namespace_of
from kacflow.problem.domain import Interval
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.superposable import formulas_of_time
from kacflow.spaces.points import read_coordinate

_EVEN_RTOL = 1e-6


def reach_of(operator: Operator) -> float:
    """Return the spans of time that it answers on any knots, or 0 if it takes only its own."""
    return operator.backbone.reach if isinstance(operator.backbone, GalerkinBackbone) else 0.0


def longest_interval(backbone: GalerkinBackbone, problem: Problem) -> float:
    """Return the longest accurate interval, in spans. Decaying modes are exact for a history."""
    integrator = backbone.network.integrator
    assert not isinstance(integrator, SteadyState)
    if isinstance(integrator, DecayingModes) and not formulas_of_time(problem):
        return np.inf
    return float(np.diff(np.asarray(integrator.intervals.ends)).max())


def on_knots(operator: Operator, problem: Problem, knots: np.ndarray, last: float) -> Operator:
    """Return the operator that takes histories at these rising times, and answers to `last`."""
    backbone, scales = operator.backbone, replace(operator.scales, num_knots=len(knots))
    assert isinstance(backbone, GalerkinBackbone)
    integrator = backbone.network.integrator
    assert not isinstance(integrator, SteadyState)
    encoded, end = scales.encode_times(knots), scales.encode_times(last)
    trained = np.asarray(integrator.intervals.ends, float)
    ends = np.unique(np.append([0, end], encoded.clip(0, end)))
    longest = longest_interval(backbone, problem)
    # Short intervals follow a jump. Float32 has rounded their ends, so the events are found anew.
    is_short = np.diff(trained) < (1 - 1e-3) * longest
    graded = trained[1:][is_short & (not isinstance(integrator, DecayingModes))]
    events = scales.encode_times(fixed_events(problem, Interval(scales.start_time, last)))
    ends = subdivided(ends, longest)
    ends = np.unique(np.concatenate([ends, graded, events]).clip(0, end))
    ends = ends[np.append(True, np.diff(ends) > 1e-12 * end)]
    lengths, dtype = np.diff(ends), backbone.network.shapes.dtype
    old = integrator.intervals
    is_even = not old.switches and bool(np.ptp(lengths) <= _EVEN_RTOL * lengths[0])
    intervals = TimeIntervals(ends.astype(dtype), old.switches, old.delays, is_even)
    network = replace(backbone.network, integrator=replace(integrator, intervals=intervals))
    own = encoded.astype(dtype), np.array(CAUSAL, np.int32)
    return Operator(
        replace(backbone, network=network, scales=scales, knots=own), scales, operator.shape
    )


def given_knots(operator: Operator, problem: Problem, inputs: Mapping[str, Any]) -> np.ndarray:
    """Return the times of the histories in a call of the model function.

    They are its `t`, or else the knots of training, continued for as long as the histories are.

    Raises:
        InputError: `t` is not a constant, increasing vector that the operator can take.
    """
    scales = operator.scales
    if not reach_of(operator):
        return scales.knot_times
    if "t" not in inputs:
        sizes = (np.shape(inputs[name])[-1:] for name in problem.time_inputs if name in inputs)
        (count,) = max([(scales.num_knots,), *sizes])
        if count == scales.num_knots or reach_of(operator) == 1:
            return scales.knot_times
        return scales.start_time + scales.duration * np.arange(count) / (scales.num_knots - 1)
    if isinstance(inputs["t"], jax.core.Tracer):
        raise InputError("The histories' times 't' are constants, so they cannot be traced.")
    knots = read_coordinate(inputs["t"], "t")
    series = TimeSeries.read(knots, knots[None], problem.time_inputs[0], problem.domain.time)
    if not np.array_equal(series.times, knots):
        raise InputError("The histories' times 't' must increase.")
    return np.sort(history_clock(knots, problem))


def for_call(operator: Operator, problem: Problem, knots: np.ndarray) -> tuple[Operator, float]:
    """Return the operator for some `given_knots`, and the last time that it answers, in spans."""
    scales = operator.scales
    if np.array_equal(knots, scales.knot_times):
        return operator, 1.0
    last = min(knots[-1], scales.start_time + scales.duration * reach_of(operator))
    return on_knots(operator, problem, knots, last), float(scales.encode_times(last))


@dataclass(frozen=True, eq=False)
class KnottedInputs:
    """A batch, and a reduced basis that answers it at some times on knots that suit its histories.

    Attributes:
        trained: The operator, whose `reach_of` is not zero.
        inputs: Their histories all have the same times.
        times: Those of the answer. Past the operator's reach, it is a mere extrapolation.
            Traced times are taken to lie in the span.
    """

    trained: Operator
    inputs: Inputs
    times: np.ndarray

    @cached_property
    def knots(self) -> np.ndarray:
        """The histories' own times, as far as needed, or finer ones for a smooth history."""
        scales, own = self.trained.scales, next(iter(self.inputs.histories.values())).times
        own = own[: max(np.searchsorted(own, self._last) + 2, TimeSeries.STENCIL + 1)]
        spacings, trained = np.diff(own), scales.duration / (scales.num_knots - 1)
        is_coarse = spacings.min() > (1 - _EVEN_RTOL) * trained
        if scales.history_degree <= TimeSeries.STENCIL - 1 or not is_coarse:
            return own
        return subdivided(own, np.maximum(trained, spacings / defaults.MAX_SMOOTH_PARTS))

    @property
    def _last(self) -> float:
        """The time to answer to. All times in the span share one, so that it compiles once."""
        scales = self.trained.scales
        if is_traced(self.times):
            return scales.start_time + scales.duration
        furthest = scales.start_time + reach_of(self.trained) * scales.duration
        return float(np.clip(self.times.max(), scales.start_time + scales.duration, furthest))

    @cached_property
    def operator(self) -> Operator:
        """The operator on the `knots`, in float64 if they are many or go past the span."""
        trained = self.trained
        is_long = trained.scales.encode_times(self._last) > 1 + _EVEN_RTOL
        is_uneven = np.diff(self.knots).min() * defaults.MAX_FLOAT32_KNOTS < trained.scales.duration
        if is_long or is_uneven:
            trained = trained.in_float64()
        return on_knots(trained, self.inputs.problem, self.knots, self._last)

    def latent(self, channels: np.ndarray, reading: int = CAUSAL) -> np.ndarray:
        """Return the latent (N, times, R), under this reading between the knots."""
        degree = self.trained.scales.history_degree
        values = [
            history.on(self.knots, degree, reading) for history in self.inputs.histories.values()
        ]
        operator = eqx.tree_at(
            lambda each: each.backbone.knots[1], self.operator, np.array(reading, np.int32)
        )
        numbers = namespace_of(*values).hstack([self.inputs.scalar_parameters(), *values])
        return operator.predict_latent(channels, numbers, self.times)
