"""An operator's true error, on solved samples."""

from dataclasses import dataclass

import numpy as np

from kacflow.data.generate import SolvedBatch
from kacflow.data.times import time_weights
from kacflow.models.operator import Operator
from kacflow.models.readout import LatentDecoder
from kacflow.outputs.compute import with_outputs
from kacflow.spaces.field import Field
from kacflow.spaces.norms import to_relative_errors, variation

_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class ErrorMetrics:
    """A network's answers beside the truth.

    Arrays are (N, times, fields) unless noted, and the outputs count as further fields.
    """

    times: np.ndarray  # (N, times)
    error: np.ndarray
    max_error: np.ndarray
    magnitude: np.ndarray  # the truth's root mean square
    variation: np.ndarray  # (N, fields)
    mean_value: np.ndarray  # (N, fields): the truth's mean over space and time
    weights: np.ndarray  # (N, times): the share of the time span that each frame stands for

    @classmethod
    def from_prediction(cls, solved: SolvedBatch, prediction: Field) -> "ErrorMetrics":
        inputs, count = solved.inputs, solved.inputs.count
        truth, answer = (
            with_outputs(inputs, field, solved.times) for field in (solved.solution, prediction)
        )
        shape, span = answer.shape, inputs.problem.domain.time
        with np.errstate(all="ignore"):  # a network that diverged is measured too
            gap = answer.resize(truth.shape).coefficients - truth.coefficients
            difference = truth.with_coefficients(gap)
            # Users ask for the model's own points and for others. The error must hold at both.
            error = np.maximum(difference.rms(), difference.sample(shape).rms())
        largest = np.abs(gap).reshape(*error.shape, -1).max(axis=-1)
        weights = np.tile(time_weights(span, solved.times), (count, 1))
        start = with_outputs(inputs, inputs.initial_field(shape)[:, None], np.array([span.low]))
        initial = start.with_coefficients(np.nan_to_num(start.coefficients[:, 0]))
        varies = variation(truth, initial, weights)
        level = np.sum(truth.mean() * weights[..., None], axis=1)
        times = np.tile(solved.times, (count, 1))
        return cls(times, error, largest, truth.rms(), varies, level, weights)

    @classmethod
    def concatenate(cls, parts: list["ErrorMetrics"]) -> "ErrorMetrics":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.sum(values * self.weights[..., None], axis=1).mean(axis=0))

    def rms(self) -> np.ndarray:
        """(fields,): over inputs, time and space, in each field's units."""
        return np.sqrt(self._mean(self.error**2))

    def typical_variation(self) -> np.ndarray:
        """Within one solution; or between solutions, for what is one number in each."""
        within = np.sqrt(np.mean(self.variation**2, axis=0))
        size = np.sqrt(self._mean(self.magnitude**2))
        between = np.maximum(within, self.mean_value.std(axis=0))
        return np.asarray(np.where(within > _ROUNDING * size, within, between) + 1e-300)

    def relative_error(self, zero: np.ndarray) -> np.ndarray:
        """The error over the variation. `zero` (fields,) marks the fields that are rightly zero."""
        size = np.sqrt(self._mean(self.magnitude**2))
        return to_relative_errors(self.rms(), self.typical_variation(), size, zero)

    def relative_l2(self, zero: np.ndarray) -> np.ndarray:
        """For a field, the mean over inputs and times that papers report.

        An output may pass through zero, so it has the ratio of the root mean squares.
        """
        size = np.sqrt(self._mean(self.magnitude**2))
        seen = self.magnitude > _ROUNDING * size
        ratios = np.divide(self.error, self.magnitude, out=np.zeros_like(self.error), where=seen)
        whole = to_relative_errors(self.rms(), size, size, zero)
        means = self._mean(ratios) / (self._mean(seen) + 1e-300)
        return np.where((np.arange(len(size)) < len(zero)) & np.isfinite(whole), means, whole)


def predict_latent(operator: Operator, solved: SolvedBatch) -> np.ndarray:
    inputs = solved.inputs
    return operator.predict_latent(
        inputs.channels(operator.shape), operator.scales.parameter_matrix(inputs), solved.times
    )


def measure_errors(operator: Operator, batches: list[SolvedBatch]) -> ErrorMetrics:
    readout = LatentDecoder(operator, batches[0].inputs.discretisation)
    return ErrorMetrics.concatenate(
        [
            ErrorMetrics.from_prediction(b, readout.field(predict_latent(operator, b)))
            for b in batches
        ]
    )
