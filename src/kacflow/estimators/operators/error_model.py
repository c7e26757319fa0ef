"""An operator's stated error, for each input and time."""

import math
from dataclasses import dataclass

import numpy as np

from kacflow.data.generate import SolvedBatch
from kacflow.estimators.operators.amplification import ErrorAmplification
from kacflow.estimators.operators.conformal import ConformalBound
from kacflow.estimators.operators.features import (
    error_features,
    field_features,
    stack_features,
    time_groups,
)
from kacflow.estimators.operators.metrics import ErrorMetrics, predict_latent
from kacflow.estimators.operators.ood import EncodedInputs, OODDetector
from kacflow.estimators.operators.reference import MIN_SAMPLES, ReferenceSet
from kacflow.inputs.batch import Inputs
from kacflow.inputs.user_arrays import INTERPOLATION_SAFETY_FACTOR, ResampledInputs
from kacflow.models.operator import Operator
from kacflow.models.readout import LatentDecoder
from kacflow.outputs.compute import evaluate_outputs
from kacflow.outputs.thresholds import output_level_sets, threshold_errors
from kacflow.spaces.field import Field
from kacflow.spaces.norms import interpolate_profile

_ROUNDING = 2e-7  # of float32, as a share of a field's size
_CLOSE_SPACINGS = 4
# Only part of an error in short waves folds into those that last, and the sensitivity is already
# that of the worst member, with a margin.
_ALIASED_FRACTION = 0.33
_TAIL_QUANTILE = 0.9  # the share of the calibration draws that are not rare
_TAIL_GROWTH_RATE = 1.2  # e-foldings of the error, for each standard deviation beyond those


@dataclass(frozen=True, eq=False)
class ErrorModel:
    """Estimates an operator's error for each input and time, with no solve."""

    detector: OODDetector
    amplification: ErrorAmplification
    bounds: tuple[ConformalBound, ...]  # for each field, and then each output
    reference_error: np.ndarray  # (times, fields), at the amplification's times
    covered_projection_error: float  # the bounds cover inputs with this much outside the basis
    covered_tail_scores: np.ndarray | None  # and those with up to these `OODDetector.tail_scores`
    level_set_bounds: tuple[ConformalBound, ...]  # for each level set that an output tests
    feature_names: tuple[str, ...]  # of the bounds' weights

    def estimate(
        self,
        readout: LatentDecoder,
        seen: EncodedInputs,
        given: ResampledInputs,
        times: np.ndarray,
        latent: np.ndarray,
        outside: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        """(N, times, fields + outputs), for the network's answer `latent`.

        `outside` (N,) is each input's distance from its family, as a share of how that varies.
        """
        named = error_features(readout, self.detector, seen, given.inputs, times, latent)
        features = stack_features(named, self.feature_names)
        groups = time_groups(given.inputs, times)
        fields = features.shape[2]
        own = _evaluate_bounds(self.bounds, features, groups, 0)
        whole = self._total_error(own[..., :fields], readout, seen, given, times, latent, outside)
        # An output is off by as many times more than usual as the worst field is.
        more = (whole / own[..., :fields]).max(axis=-1, keepdims=True)
        of_outputs = more * own[..., fields:]
        if self.level_set_bounds:
            levels = more * _evaluate_bounds(self.level_set_bounds, features, groups, fields)
            of_outputs += threshold_errors(given.inputs, readout.field(latent), times, levels)
        return np.concatenate([whole, of_outputs], axis=-1)

    def _total_error(
        self,
        own: np.ndarray,
        readout: LatentDecoder,
        seen: EncodedInputs,
        given: ResampledInputs,
        times: np.ndarray,
        latent: np.ndarray,
        outside: np.ndarray | float,
    ) -> np.ndarray:
        """The network's own error in the fields, with what the input and the references add."""
        if self.covered_tail_scores is not None:
            beyond = np.maximum(self.detector.tail_scores(seen) - self.covered_tail_scores, 0).max(
                axis=1
            )
            own = own * np.exp(_TAIL_GROWTH_RATE * beyond)[:, None, None]
        amplitude = np.linalg.norm(seen.amplitudes, axis=1)
        doubt = given.interpolation_error * amplitude
        excess = np.sqrt(np.maximum(seen.projection_error**2 - self.covered_projection_error**2, 0))
        excess = np.maximum(excess, outside * amplitude)
        # Between points that are close together, resampling can only get short waves wrong.
        along_an_axis = math.prod(readout.operator.shape) ** (
            1 / len(seen.discretisation.domain.axes)
        )
        close = given.max_gap * along_an_axis <= _CLOSE_SPACINGS
        inherited = self.amplification.propagate(
            times,
            np.hypot(excess, INTERPOLATION_SAFETY_FACTOR * doubt * (not close)),
            _ALIASED_FRACTION * doubt * close,
            seen.truncation_error,
        )
        unmeasured = interpolate_profile(times, self.amplification.times, self.reference_error)
        if given.inputs.histories:
            to_history = interpolate_profile(
                times, self.amplification.times, self.amplification.history_gain
            )
            between = _history_interpolation_error(readout, seen, given.inputs, times, latent)
            inherited = np.hypot(inherited, seen.history_error[:, None, None] * to_history)
            inherited = np.hypot(inherited, INTERPOLATION_SAFETY_FACTOR * between)
        return np.asarray(np.sqrt(own**2 + inherited**2 + unmeasured**2))


def _evaluate_bounds(
    bounds: tuple[ConformalBound, ...], features: np.ndarray, groups: np.ndarray, first: int
) -> np.ndarray:
    """(N, times, bounds), where the first is for the field or the output of this number."""
    each = [bound(field_features(features, i), groups) for i, bound in enumerate(bounds, first)]
    return np.stack(each, axis=-1)


def _history_interpolation_error(
    readout: LatentDecoder,
    seen: EncodedInputs,
    inputs: Inputs,
    times: np.ndarray,
    latent: np.ndarray,
) -> np.ndarray:
    """(N, times, fields): how the answer moves if the histories are interpolated another way."""
    operator = readout.operator
    others = [
        history.at_other_degree(operator.scales.knot_times) for history in inputs.histories.values()
    ]
    moved = operator.predict_latent(seen.channels, np.hstack([inputs.numbers(), *others]), times)
    return readout.field(moved).distance(readout.field(latent))


def fit_error_model(
    operator: Operator,
    reference: ReferenceSet,
    novelty: OODDetector,
    sensitivity: ErrorAmplification,
) -> tuple[ErrorModel, ErrorMetrics]:
    """Fit the bounds to the network's errors on the reference draws."""
    batches, fields = reference.batches, operator.scales.num_fields
    readout = LatentDecoder(operator, batches[0].inputs.discretisation)
    seen = [EncodedInputs.from_inputs(operator, batch.inputs) for batch in batches]
    latents = [predict_latent(operator, batch) for batch in batches]
    answers = list(zip(batches, latents, strict=True))
    comparison = ErrorMetrics.concatenate(
        [ErrorMetrics.from_prediction(b, readout.field(z)) for b, z in answers]
    )
    named = [
        error_features(readout, novelty, own, batch.inputs, batch.times, latent)
        for own, (batch, latent) in zip(seen, answers, strict=True)
    ]
    names = tuple(named[0])
    each_features = [stack_features(features, names) for features in named]
    each_groups = [time_groups(batch.inputs, batch.times) for batch in batches]
    features, groups = np.concatenate(each_features), np.concatenate(each_groups)

    def fitted(errors: np.ndarray, least: np.ndarray, first: int) -> tuple[ConformalBound, ...]:
        if reference.count < MIN_SAMPLES:
            return (ConformalBound.unverified(features.shape[-1]),) * errors.shape[-1]
        errors = np.nan_to_num(errors, nan=1e30, posinf=1e30) + np.nan_to_num(least) + 1e-200
        columns = enumerate(np.moveaxis(errors, -1, 0), first)
        return tuple(
            ConformalBound.fit(field_features(features, i), own, groups) for i, own in columns
        )

    errors = comparison.error.copy()
    sizes = np.append(operator.scales.magnitudes[:fields], comparison.typical_variation()[fields:])
    least = 1e-2 * _ROUNDING * sizes
    level_bounds: tuple[ConformalBound, ...] = ()
    if output_level_sets(batches[0].inputs.problem):
        of_levels = np.concatenate([_level_set_errors(b, readout.field(z)) for b, z in answers])
        level_bounds = fitted(of_levels, 1e-4 * of_levels.mean(axis=(0, 1)), fields)
        parts = zip(answers, each_features, each_groups, strict=True)
        explained = np.concatenate(
            [
                threshold_errors(
                    b.inputs,
                    readout.field(z),
                    b.times,
                    _evaluate_bounds(level_bounds, f, g, fields),
                )
                for (b, z), f, g in parts
            ]
        )
        errors[..., fields:] = np.maximum(errors[..., fields:] - explained, 0)
        # What is left is mostly zero, which has no logarithm.
        least[fields:] += 0.03 * errors[..., fields:].mean(axis=(0, 1)) * explained.any(axis=(0, 1))
    calibration = ErrorModel(
        novelty,
        sensitivity,
        fitted(errors, least, 0),
        np.vstack([reference.discretisation_error[:1], reference.discretisation_error]),
        max(float(own.projection_error.max()) for own in seen),
        np.quantile(np.concatenate(list(map(novelty.tail_scores, seen))), _TAIL_QUANTILE, axis=0),
        level_bounds,
        names,
    )
    return calibration, comparison


def _level_set_errors(solved: SolvedBatch, answer: Field) -> np.ndarray:
    """(N, times, levels)."""
    inputs, levels = solved.inputs, output_level_sets(solved.inputs.problem)
    ours, truth = (
        evaluate_outputs(inputs, v, solved.times, levels) for v in (answer, solved.solution)
    )
    with np.errstate(all="ignore"):
        return ours.distance(truth)
