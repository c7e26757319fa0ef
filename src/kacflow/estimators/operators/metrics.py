"""An operator's true error, on solved samples."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from kacflow.data.dataset import SolvedBatch
from kacflow.data.times import time_weights
from kacflow.estimators.operators.ood import channels_of
from kacflow.inputs.batch import Inputs
from kacflow.models.decoder import LatentDecoder
from kacflow.models.limited import OperatorLimits
from kacflow.models.operator import Operator
from kacflow.outputs.compute import evaluate_outputs, output_at
from kacflow.spaces import norms
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape
from kacflow.spaces.points import Points

_CHUNK_VALUES = 2**20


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
    def from_latent(
        cls, solved: SolvedBatch, limits: OperatorLimits, latent: np.ndarray
    ) -> "ErrorMetrics":
        """Measure an operator's latent answer within its limits, a few samples at a time."""
        decoder = limits.decoder
        space, outputs = solved.solution.space, solved.inputs.problem.outputs.values()
        basis, parts = decoder.basis_for(solved.inputs.count * len(solved.times)), []
        size = max(1, _CHUNK_VALUES // solved.solution.coefficients[0].size)
        for first in range(0, solved.inputs.count, size):
            part, weights = solved[first : first + size], latent[first : first + size]
            with np.errstate(all="ignore"):
                ranges = limits.ranges(part.inputs, part.times)
                weights = limits.conserve(weights, part.inputs, ranges)
                if basis:
                    fields = Field(space, basis.expand(weights, space.shape))
                    each = decoder.outputs(weights, part.inputs, part.times, outputs, _nodes(space))
                else:
                    fields, each = _at_solutions_nodes(part, decoder.field(weights))
                if ranges:
                    fields = Field(space, limits.clip_fields(fields.coefficients.copy(), ranges))
                    each = limits.clip_outputs(each, ranges)
            parts.append(cls._measure(part, fields, each, decoder.operator.shape))
        return cls.concatenate(parts)

    @classmethod
    def _measure(
        cls, solved: SolvedBatch, fields: Field, outputs: list[np.ndarray], shape: Shape
    ) -> "ErrorMetrics":
        """Measure fields and outputs at the solutions' nodes, from a model on the level `shape`."""
        inputs, times, problem = solved.inputs, solved.times, solved.inputs.problem
        span, space = problem.domain.time, solved.solution.space
        weights = np.tile(time_weights(span, times), (inputs.count, 1))
        start = inputs.initial_field(shape)
        initial = [start]
        for each in problem.outputs.values():
            initial.append(
                evaluate_outputs(inputs, start[:, None], np.array([span.low]), [each])[:, 0]
            )
        truths = _outputs(inputs, solved.solution, times, _nodes(space))
        answers = [fields, *(_as_field(space, each) for each in outputs)]
        solutions = [solved.solution, *(_as_field(space, each) for each in truths)]
        figures = [
            _figures(*each, weights, shape)
            for each in zip(answers, solutions, initial, strict=True)
        ]
        joined = (np.concatenate(each, axis=-1) for each in zip(*figures, strict=True))
        error, max_error, magnitude, variation, mean = joined
        tiled = np.tile(times, (inputs.count, 1))
        return cls(tiled, error, max_error, magnitude, variation, mean, weights)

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


@lru_cache(maxsize=2)
def _nodes(space: Space) -> Points:
    """Return the same object each time, for which tables and matrices are kept."""
    return space.points


def _at_solutions_nodes(solved: SolvedBatch, prediction: Field) -> tuple[Field, list[np.ndarray]]:
    """Return a prediction's fields and outputs, on the level of the batch's solutions."""
    with np.errstate(all="ignore"):  # a network that diverged is measured too
        fields = prediction.resize(solved.solution.shape)
        return fields, _outputs(solved.inputs, prediction, solved.times, _nodes(fields.space))


def _outputs(inputs: Inputs, solution: Field, times: np.ndarray, nodes: Points) -> list[np.ndarray]:
    outputs = inputs.problem.outputs.values()
    return [output_at(inputs, solution, times, output, nodes) for output in outputs]


def _as_field(space: Space, output: np.ndarray) -> Field:
    """Return an output as a field (N, times, 1): in this space, or a constant if it is a number."""
    shape = space.shape if output.ndim > 2 else (1,) * len(space.shape)
    return Field(Space(space.discretisation, shape), output.reshape(*output.shape[:2], 1, *shape))


def _figures(
    answer: Field, truth: Field, initial: Field, weights: np.ndarray, shape: Shape
) -> list[np.ndarray]:
    """Return the error, the largest error, the magnitude, the variation and the mean value."""
    with np.errstate(all="ignore"):
        gap = truth.with_coefficients(answer.coefficients - truth.coefficients)
        error, flat = gap.rms(), gap.coefficients.reshape(*weights.shape, -1, math.prod(gap.shape))
        # Users ask for the model's own points and for others. The error must hold at both. Nested
        # levels have the same cells, so there the two norms agree.
        if flat.shape[-1] > 1 and gap.shape != shape and not gap.discretisation.is_nested:
            error = np.maximum(error, gap.sample(shape).rms())
        largest = np.maximum(flat.max(axis=-1), -flat.min(axis=-1))
    initial = initial.with_coefficients(np.nan_to_num(initial.coefficients, posinf=0, neginf=0))
    mean = norms.mean(truth.mean(), weights[..., None], axis=1)
    return [error, largest, truth.rms(), norms.variation(truth, initial, weights), mean]


def predict_latent(operator: Operator, solved: SolvedBatch) -> np.ndarray:
    """Return the operator's latent answer for the batch's inputs and times."""
    inputs = solved.inputs
    return operator.predict_latent(
        channels_of(operator, inputs), operator.scales.parameter_matrix(inputs), solved.times
    )


def measure_errors(operator: Operator, batches: list[SolvedBatch]) -> ErrorMetrics:
    """Predict each of the solved batches, and measure the errors."""
    decoder = LatentDecoder(operator, batches[0].inputs.discretisation)
    limits = OperatorLimits.of(batches[0].inputs.problem, decoder)
    parts = [
        ErrorMetrics.from_latent(batch, limits, predict_latent(operator, batch))
        for batch in batches
    ]
    return ErrorMetrics.concatenate(parts)
