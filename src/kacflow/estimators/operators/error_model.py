"""An operator's stated error, for each input and time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from kacflow.defaults import estimators as defaults
from kacflow.defaults.inputs import INTERPOLATION_SAFETY_FACTOR
from kacflow.defaults.solvers import SHAPE_ERROR_FACTOR
from kacflow.estimators.operators.amplification import ErrorAmplification
from kacflow.estimators.operators.conformal import ConformalBound
from kacflow.estimators.operators.features import (
    error_features,
    field_features,
    time_groups,
)
from kacflow.estimators.operators.ood import EncodedInputs, OODDetector
from kacflow.estimators.operators.other_histories import HistoryBound
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.user_arrays import ResampledInputs
from kacflow.models.chaos import ChaosBackbone
from kacflow.models.decoder import LatentDecoder
from kacflow.models.neural_field import NeuralFieldBackbone
from kacflow.models.operator import Operator
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.outputs.boundary_terms import has_boundary_terms
from kacflow.outputs.thresholds import threshold_errors
from kacflow.problem.families import Normal
from kacflow.problem.problem import Problem
from kacflow.spaces.norms import interpolate_profile, variation_factor


@dataclass(frozen=True, eq=False)
class ErrorModel:
    """Estimates an operator's error for each input and time, with no solve.

    A field's stated error is √(network² + inherited² + reference²). The first is a conformal bound
    on the network's own error, widened for a rare input. The second is what the error in the input
    grows to. The third is the error of the solves that the bound was calibrated on. A linear
    reduced basis adds the error of whatever its histories have beyond the family's.
    """

    detector: OODDetector
    amplification: ErrorAmplification
    bounds: tuple[ConformalBound, ...]  # for each field, and then each output
    reference_error: np.ndarray  # (times, fields), at the amplification's times
    covered_projection_error: float  # the bounds cover inputs with this much outside the basis
    covered_tail_scores: np.ndarray | None  # and with these tail scores; None for any scores
    level_set_bounds: tuple[ConformalBound, ...]  # for each level set that an output tests
    feature_names: tuple[str, ...]  # of the bounds' weights
    output_reference_error: np.ndarray | None  # as `reference_error`; None if not measured
    # (times, fields). If it is given, those two errors are of a solution that varies by so much.
    typical_variation: np.ndarray | None = None
    has_consistent_fluxes: bool = True  # if not, it was fitted to derivatives at the wall
    history_bound: HistoryBound | None = None  # if histories unlike the family's may be trusted
    covered_tail_size: float | None = None  # of a polynomial expansion. Past it, the bounds grow.

    def estimate(
        self,
        decoder: LatentDecoder,
        encoded: EncodedInputs,
        resampled: ResampledInputs,
        times: np.ndarray,
        latent: np.ndarray,
        outside: np.ndarray | float = 0.0,
        between: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the stated root mean square errors, (N, times, fields + outputs), in their units.

        Args:
            decoder: The operator's decoder.
            encoded: The inputs as the network took them.
            resampled: The same inputs, with the error of resampling them.
            times: The times of the answer.
            latent: The network's answer.
            outside: Each input's distance from its family, relative to how that varies, (N,).
            between: If the answer is on the histories' own knots, the error that they leave
                between them, (N, times, fields + outputs).

        An input whose histories add more than a small error has the error NaN. One input and its
        times may be traced.
        """
        inputs, xp = resampled.inputs, namespace_of(latent)
        named = error_features(decoder, self.detector, encoded, inputs, times, latent)
        features = [named[name] for name in self.feature_names]
        groups, fields = time_groups(inputs, times), decoder.operator.scales.num_fields
        # The history bound covers what lies beyond the calibration samples.
        bounds = evaluate_bounds(self.bounds, features, groups, 0, not self.history_bound)

        network = bounds[..., :fields] * self._tail_factor(
            decoder.operator, inputs.problem, encoded
        )
        inherited = self._channel_error(decoder.operator, encoded, resampled, times, outside)
        if between is not None:
            inherited = xp.hypot(inherited, between[..., :fields])
        elif inputs.histories:
            from_histories = self._history_error(decoder, encoded, inputs, times, latent)
            inherited = xp.hypot(inherited, from_histories)
        load = self._load_factor(decoder, times, latent)
        reference = load * interpolate_profile(
            times, self.amplification.times, self.reference_error
        )
        if self.typical_variation is not None and (shape := inputs.problem.domain.shape_error):
            # The shape's error moves the solution as a whole, however little that varies in space.
            magnitudes = np.array(decoder.operator.scales.magnitudes[:fields])
            rise = decoder.rms_norms(latent)[0] * magnitudes
            reference = xp.maximum(reference, SHAPE_ERROR_FACTOR * shape * rise)
        of_fields = xp.sqrt(network**2 + inherited**2 + reference**2)

        # An output is off by as many times more than its bound as the worst field is.
        counted = xp.where(self._is_zero, xp.hypot(network, inherited), of_fields)
        widening = (counted / bounds[..., :fields]).max(axis=-1, keepdims=True)
        of_outputs = widening * bounds[..., fields:]
        if self.output_reference_error is not None:
            if any(is_apart := _has_own_mesh_error(decoder, inputs.problem)):
                own = (xp.hypot(network, inherited) / bounds[..., :fields]).max(-1, keepdims=True)
                of_outputs = xp.where(np.array(is_apart), own, widening) * bounds[..., fields:]
            known = self.amplification.times, self.output_reference_error
            of_outputs += load * interpolate_profile(times, *known)  # numbers' errors may well add
        if between is not None:
            of_outputs = xp.hypot(of_outputs, between[..., fields:])
        if self.history_bound:
            added = self.history_bound.added_error(decoder, inputs, times, latent)
            of_fields = xp.hypot(of_fields, added[..., :fields])
            of_outputs = xp.hypot(of_outputs, added[..., fields:])
            widening = xp.hypot(widening, (added / bounds)[..., :fields].max(-1, keepdims=True))
        if self.level_set_bounds:
            levels = widening * evaluate_bounds(self.level_set_bounds, features, groups, fields)
            of_outputs += threshold_errors(inputs, decoder.field(latent, xp), times, levels)
        return as_array(xp.concatenate([of_fields, of_outputs], axis=-1))

    def violations(self, encoded: EncodedInputs, errors: np.ndarray) -> dict[str, np.ndarray]:
        """Return the detector's. With a history bound, `errors` decide on a history's detail."""
        found = self.detector.violations(encoded)
        if self.history_bound and np.isfinite(self.bounds[0].weights).all():
            fields = self.reference_error.shape[1]
            found["detail in time"] = (
                namespace_of(errors).isnan(errors[..., :fields]).any(axis=(1, 2))
            )
        return found

    @property
    def _is_zero(self) -> np.ndarray | bool:
        """Which fields are rightly zero. Their mesh's error is no measure of any output's."""
        return self.typical_variation is not None and np.isinf(self.typical_variation).all(axis=0)

    def _load_factor(
        self, decoder: LatentDecoder, times: np.ndarray, latent: np.ndarray
    ) -> np.ndarray | float:
        """Return (N, times, 1): how many times the reference's stored error each answer has."""
        if self.typical_variation is None:
            return 1.0
        typical = interpolate_profile(times, self.amplification.times, self.typical_variation)
        return variation_factor(decoder.std(latent), typical)

    def _tail_factor(
        self, operator: Operator, problem: Problem, encoded: EncodedInputs
    ) -> np.ndarray | float:
        """Return how much wider the bound is for inputs near the family's edge, (N, 1, 1)."""
        if (covered := self.covered_tail_scores) is None:
            return 1.0
        if self.history_bound:
            encoded = replace(encoded, histories=encoded.histories[:, :0])
        # A saved run may have only the first few scores.
        scores = tail_scores_of(self.detector, operator, problem, encoded)[:, : len(covered)]
        xp = namespace_of(scores, encoded.numbers)
        factor = xp.exp(defaults.TAIL_GROWTH_RATE * (scores - covered).max(1, initial=0))
        if self.covered_tail_size:
            factor = xp.maximum(factor, tail_size_of(operator, encoded) / self.covered_tail_size)
        return as_array(factor[:, None, None])

    def _channel_error(
        self,
        operator: Operator,
        encoded: EncodedInputs,
        resampled: ResampledInputs,
        times: np.ndarray,
        outside: np.ndarray | float,
    ) -> np.ndarray:
        """Return the error (N, times, fields) from what the network misses of the input fields."""
        amplitude, xp = encoded.amplitude, namespace_of(encoded.amplitude, outside)
        interpolation = resampled.interpolation_error * amplitude
        uncovered = xp.maximum(encoded.projection_error**2 - self.covered_projection_error**2, 0)
        unmodelled = xp.maximum(xp.sqrt(uncovered), outside * amplitude)
        # Between points that are close together, resampling can only get short waves wrong.
        nodes_per_axis = math.prod(operator.shape) ** (
            1 / len(resampled.inputs.problem.domain.axes)
        )
        is_close = resampled.max_gap * nodes_per_axis <= defaults.CLOSE_SPACINGS
        return self.amplification.propagate(
            times,
            xp.hypot(unmodelled, INTERPOLATION_SAFETY_FACTOR * interpolation * (not is_close)),
            defaults.ALIASED_FRACTION * interpolation * is_close,
            encoded.truncation_error,
        )

    def _history_error(
        self,
        decoder: LatentDecoder,
        encoded: EncodedInputs,
        inputs: Inputs,
        times: np.ndarray,
        latent: np.ndarray,
    ) -> np.ndarray:
        """Return the error (N, times, fields) from interpolating the functions of time.

        One part is what the model's knots cannot hold. The other is how far the answer moves if
        the user's values are interpolated at another degree.
        """
        operator, amplification = decoder.operator, self.amplification
        gain = interpolate_profile(times, amplification.times, amplification.history_gain)
        knots, xp = operator.scales.knot_times, namespace_of(latent)
        others = [history.at_other_degree(knots) for history in inputs.histories.values()]
        numbers = xp.hstack([inputs.scalar_parameters(), *others])
        other_latent = operator.predict_latent(encoded.channels, numbers, times)
        moved = decoder.distance(other_latent, latent)
        missed = encoded.history_error
        if self.typical_variation is not None:
            # Values that are given at the knots themselves move under no degree, and yet the curve
            # between them is in doubt. A network's own error hides that, and a reduced basis's not.
            for values in encoded.histories.swapaxes(0, 1):
                between = TimeSeries(knots, values).interpolation_error(inputs.problem.domain.time)
                missed = xp.hypot(missed, between)
        truncated = missed[:, None, None] * gain
        return as_array(xp.hypot(truncated, INTERPOLATION_SAFETY_FACTOR * moved))


def tail_scores_of(
    detector: OODDetector, operator: Operator, problem: Problem, encoded: EncodedInputs
) -> np.ndarray:
    """Return the detector's scores, and then any normal numbers' distance from their means."""
    scores = detector.tail_scores(encoded)
    families = (problem.random[name].family for name in problem.scalar_inputs)
    if not (normal := [i for i, family in enumerate(families) if isinstance(family, Normal)]):
        return scores
    xp, scales = namespace_of(encoded.numbers), operator.scales.parameters
    distance = xp.sqrt(sum(scales[i].encode(encoded.numbers[:, i], xp) ** 2 for i in normal))
    scores = xp.broadcast_to(scores, (encoded.count, scores.shape[1]))
    return as_array(xp.concatenate([scores, distance[:, None]], axis=1))


def tail_size_of(operator: Operator, encoded: EncodedInputs) -> np.ndarray:
    """Return (N,): the size of a polynomial expansion's least terms, or zeros for another model."""
    if not isinstance(operator.backbone, ChaosBackbone):
        return np.zeros(encoded.count)
    xp = namespace_of(encoded.numbers)
    numbers = operator.scales.encode_parameters(encoded.numbers, xp)
    return as_array(operator.backbone.network.tail_size(numbers, xp))


def _has_own_mesh_error(decoder: LatentDecoder, problem: Problem) -> list[bool]:
    """Return the outputs whose bounds the mesh's error in the fields does not widen.

    In a consistent flux that error is far below the fields'. A neural field's own error is so far
    below its mesh's that widening by their ratio would count the mesh several times.
    """
    is_field = isinstance(decoder.operator.backbone, NeuralFieldBackbone)
    is_all = is_field and not decoder.discretisation.is_nested
    return [is_all or has_boundary_terms(output, problem) for output in problem.outputs.values()]


def evaluate_bounds(
    bounds: tuple[ConformalBound, ...],
    features: Iterable[np.ndarray],
    groups: np.ndarray,
    first: int,
    extrapolates: bool = True,
) -> np.ndarray:
    """Return (N, times, bounds), for bounds that start at quantity number `first`.

    Each feature broadcasts to (N, times, fields).
    """
    features = [each.reshape((1,) * (3 - each.ndim) + each.shape) for each in features]
    each = [
        bound.evaluate(
            (field_features(feature, index) for feature in features), groups, extrapolates
        )
        for index, bound in enumerate(bounds, first)
    ]
    return as_array(namespace_of(*each).stack(each, axis=-1))
