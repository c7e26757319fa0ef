"""Fitting an operator's error model to its true errors on the calibration set."""

import numpy as np

from kacflow.data.dataset import SolvedBatch
from kacflow.defaults import estimators as defaults
from kacflow.estimators.operators.amplification import ErrorAmplification
from kacflow.estimators.operators.conformal import ConformalBound
from kacflow.estimators.operators.error_model import (
    ErrorModel,
    evaluate_bounds,
    tail_scores_of,
    tail_size_of,
)
from kacflow.estimators.operators.features import (
    error_features,
    field_features,
    stack_features,
    time_groups,
)
from kacflow.estimators.operators.metrics import ErrorMetrics, predict_latent
from kacflow.estimators.operators.ood import EncodedInputs, OODDetector
from kacflow.estimators.operators.reference import ReferenceSet
from kacflow.models.decoder import LatentDecoder
from kacflow.models.limited import OperatorLimits
from kacflow.models.operator import Operator
from kacflow.outputs.compute import evaluate_outputs
from kacflow.outputs.thresholds import output_level_sets, threshold_errors
from kacflow.spaces.field import Field


def fit_error_model(
    operator: Operator,
    reference: ReferenceSet,
    detector: OODDetector,
    amplification: ErrorAmplification,
    is_verified: bool,
) -> tuple[ErrorModel, ErrorMetrics]:
    """Fit the error model on the calibration samples, and return it with their true errors.

    Unless there are enough of them for `is_verified`, the model states NaN.
    """
    batches, fields = reference.batches, operator.scales.num_fields
    decoder = LatentDecoder(operator, batches[0].inputs.discretisation)
    encoded = [EncodedInputs.from_inputs(operator, batch.inputs) for batch in batches]
    latents = [predict_latent(operator, batch) for batch in batches]
    answers = list(zip(batches, latents, strict=True))
    limits = OperatorLimits.of(batches[0].inputs.problem, decoder)
    metrics = ErrorMetrics.concatenate(
        [ErrorMetrics.from_latent(batch, limits, latent) for batch, latent in answers]
    )
    named = [
        error_features(decoder, detector, part, batch.inputs, batch.times, latent)
        for part, (batch, latent) in zip(encoded, answers, strict=True)
    ]
    names = tuple(named[0])
    features = [stack_features(part, names) for part in named]
    groups = [
        part.for_each(time_groups(batch.inputs, batch.times))
        for part, batch in zip(encoded, batches, strict=True)
    ]

    errors = metrics.error.copy()
    sizes = np.append(operator.scales.magnitudes[:fields], metrics.typical_variation()[fields:])
    floors = defaults.ERROR_FLOOR * sizes
    level_set_bounds: tuple[ConformalBound, ...] = ()
    if output_level_sets(batches[0].inputs.problem):
        level_set_bounds, explained = _fit_level_sets(
            decoder, answers, features, groups, is_verified
        )
        unexplained = np.maximum(errors[..., fields:] - explained, 0)
        errors[..., fields:] = unexplained
        # What is left is mostly zero, which has no logarithm.
        floor = defaults.UNEXPLAINED_ERROR_FLOOR * unexplained.mean(axis=(0, 1))
        floors[fields:] += floor * explained.any(axis=(0, 1))

    problem = batches[0].inputs.problem
    tail_scores = np.concatenate([tail_scores_of(detector, operator, problem, e) for e in encoded])
    tail_sizes = np.concatenate([tail_size_of(operator, part) for part in encoded])
    known = np.vstack([reference.discretisation_error[:1], reference.discretisation_error])
    typical = reference.typical_variation
    error_model = ErrorModel(
        detector=detector,
        amplification=amplification,
        bounds=_fit_bounds(is_verified, features, groups, errors, floors, 0),
        reference_error=known[:, :fields],
        covered_projection_error=max(float(part.projection_error.max()) for part in encoded),
        covered_tail_scores=np.quantile(tail_scores, defaults.TAIL_QUANTILE, axis=0),
        level_set_bounds=level_set_bounds,
        feature_names=names,
        output_reference_error=known[:, fields:] if known.shape[1] > fields else None,
        typical_variation=None if typical is None else np.vstack([typical[:1], typical]),
        covered_tail_size=float(np.quantile(tail_sizes, defaults.TAIL_QUANTILE)) or None,
    )
    return error_model, metrics


def _fit_bounds(
    is_verified: bool,
    features: list[np.ndarray],
    groups: list[np.ndarray],
    errors: np.ndarray,
    floors: np.ndarray,
    first: int,
) -> tuple[ConformalBound, ...]:
    """Fit a bound to each column of the errors (N, times, columns), raised by its floor.

    The features and groups are listed by batch. The columns start at quantity number `first`.
    """
    if not is_verified:
        return (ConformalBound.unverified(features[0].shape[-1]),) * errors.shape[-1]
    all_features, all_groups = np.concatenate(features), np.concatenate(groups)
    errors = np.nan_to_num(errors, nan=1e30, posinf=1e30) + np.nan_to_num(floors) + 1e-200
    return tuple(
        ConformalBound.fit(field_features(all_features, index), column, all_groups)
        for index, column in enumerate(np.moveaxis(errors, -1, 0), first)
    )


def _fit_level_sets(
    decoder: LatentDecoder,
    answers: list[tuple[SolvedBatch, np.ndarray]],
    features: list[np.ndarray],
    groups: list[np.ndarray],
    is_verified: bool,
) -> tuple[tuple[ConformalBound, ...], np.ndarray]:
    """Fit bounds on the level sets that outputs test, such as u − 1 in `where(u > 1, …)`.

    Such an output's error jumps, and is no smooth function of the features; a level set's is.
    Also returns the error (N, times, outputs) that these bounds explain.
    """
    fields = decoder.operator.scales.num_fields
    errors = np.concatenate(
        [_level_set_errors(batch, decoder.field(latent)) for batch, latent in answers]
    )
    floors = defaults.LEVEL_SET_ERROR_FLOOR * errors.mean(axis=(0, 1))
    bounds = _fit_bounds(is_verified, features, groups, errors, floors, fields)
    explained = []
    for index, (batch, latent) in enumerate(answers):
        levels = evaluate_bounds(bounds, np.moveaxis(features[index], -1, 0), groups[index], fields)
        explained.append(threshold_errors(batch.inputs, decoder.field(latent), batch.times, levels))
    return bounds, np.concatenate(explained)


def _level_set_errors(solved: SolvedBatch, answer: Field) -> np.ndarray:
    """Return the root mean square error in each level set, (N, times, level sets)."""
    inputs, levels = solved.inputs, output_level_sets(solved.inputs.problem)
    predicted = evaluate_outputs(inputs, answer, solved.times, levels)
    truth = evaluate_outputs(inputs, solved.solution, solved.times, levels)
    with np.errstate(all="ignore"):
        return predicted.distance(truth)
