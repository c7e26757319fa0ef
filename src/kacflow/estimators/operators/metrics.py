"""An operator's true error, on solved samples."""

from dataclasses import dataclass

import numpy as np

from kacflow.data.dataset import SolvedBatch
from kacflow.data.times import time_weights
from kacflow.models.decoder import LatentDecoder
from kacflow.models.operator import Operator
from kacflow.outputs.compute import with_outputs, with_outputs_on
from kacflow.spaces import norms
from kacflow.spaces.field import Field


@dataclass(frozen=True, eq=False)
class ErrorMetrics:
    """The norms of a surrogate's error and of the truth, snapshot by snapshot.

    Arrays are (N, times, fields) in the fields' units unless noted. The outputs count as further
    fields.
    """

    times: np.ndarray  # (N, times)
    error: np.ndarray  # the root mean square over space
    max_error: np.ndarray
    magnitude: np.ndarray  # the truth's root mean square
    variation: np.ndarray  # (N, fields)
    mean_value: np.ndarray  # (N, fields): the truth's mean over space and time
    weights: np.ndarray  # (N, times): the fraction of the time span that each snapshot stands for

    @classmethod
    def from_prediction(cls, solved: SolvedBatch, prediction: Field) -> "ErrorMetrics":
        """Measure a prediction (N, times, fields) against the batch's solutions."""
        inputs, span = solved.inputs, solved.inputs.problem.domain.time
        truth = with_outputs_on(inputs, solved.solution, solved.times, solved.solution.shape)
        with np.errstate(all="ignore"):  # a network that diverged is measured too
            answer = with_outputs_on(inputs, prediction, solved.times, truth.shape)
            gap = answer.coefficients - truth.coefficients
            difference = truth.with_coefficients(gap)
            # Users ask for the model's own points and for others. The error must hold at both.
            error = np.maximum(difference.rms(), difference.sample(prediction.shape).rms())
        weights = np.tile(time_weights(span, solved.times), (inputs.count, 1))
        start = inputs.initial_field(prediction.shape)[:, None]
        start = with_outputs(inputs, start, np.array([span.low]))
        initial = start.with_coefficients(np.nan_to_num(start.coefficients[:, 0]))
        return cls(
            times=np.tile(solved.times, (inputs.count, 1)),
            error=error,
            max_error=np.abs(gap).reshape(*error.shape, -1).max(axis=-1),
            magnitude=truth.rms(),
            variation=norms.variation(truth, initial, weights),
            mean_value=norms.mean(truth.mean(), weights[..., None], axis=1),
            weights=weights,
        )

    @classmethod
    def concatenate(cls, parts: list["ErrorMetrics"]) -> "ErrorMetrics":
        """Join the metrics of several batches, which have the same number of times."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def _pooled(self, snapshot_norms: np.ndarray) -> np.ndarray:
        return norms.rms(snapshot_norms, self.weights[..., None], axis=(0, 1))

    def rms(self) -> np.ndarray:
        """Return the root mean square error over samples, time and space, (fields,)."""
        return self._pooled(self.error)

    def typical_variation(self) -> np.ndarray:
        """Return the truth's variation over all the samples, (fields,)."""
        sizes = self._pooled(self.magnitude)
        return norms.ensemble_variation(self.variation, self.mean_value, sizes)

    def relative_error(self, zero: np.ndarray) -> np.ndarray:
        """Return the error over the variation. `zero` marks the fields that are rightly zero."""
        sizes = self._pooled(self.magnitude)
        return norms.to_relative_errors(self.rms(), self.typical_variation(), sizes, zero)

    def relative_l2(self, zero: np.ndarray) -> np.ndarray:
        """Return the relative L² error that papers report, as `norms.relative_l2` defines it."""
        return norms.relative_l2(self.error, self.magnitude, zero, self.weights[..., None])


def predict_latent(operator: Operator, solved: SolvedBatch) -> np.ndarray:
    """Return the operator's latent answer for the batch's inputs and times."""
    inputs = solved.inputs
    return operator.predict_latent(
        inputs.channels(operator.shape), operator.scales.parameter_matrix(inputs), solved.times
    )


def measure_errors(operator: Operator, batches: list[SolvedBatch]) -> ErrorMetrics:
    """Predict each of the solved batches, and measure the errors."""
    decoder = LatentDecoder(operator, batches[0].inputs.discretisation)
    parts = [
        ErrorMetrics.from_prediction(batch, decoder.field(predict_latent(operator, batch)))
        for batch in batches
    ]
    return ErrorMetrics.concatenate(parts)
