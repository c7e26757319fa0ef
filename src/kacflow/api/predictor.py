"""Answering a batch of inputs: by the surrogate with its error, or by the classical solver."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kacflow.api.solution import SolutionBatch, is_number
from kacflow.cores import serial_blas
from kacflow.defaults import prediction as defaults
from kacflow.defaults.moving import BATCH_DIVISOR
from kacflow.estimators.operators.assessment import assess
from kacflow.estimators.operators.error_model import ErrorModel
from kacflow.estimators.operators.ood import shares_channels
from kacflow.inputs.batch import Inputs
from kacflow.inputs.user_arrays import ResampledInputs, required_inputs, resample_inputs
from kacflow.models.decoder import LatentDecoder
from kacflow.models.function import ModelFunction
from kacflow.models.operator import Operator
from kacflow.outputs.compute import fields_at, with_outputs
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance
from kacflow.solvers import default_scheme
from kacflow.solvers.shapes import moves_to, solve_on_shapes
from kacflow.solvers.solve import SolveResult
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.moving.nodes import moved_points
from kacflow.spaces.points import Points

_CHUNK_VALUES = 2**21
# Where nothing lies at the nodes, the results are nearly all the memory that a batch takes.
_MODAL_CHUNK_VALUES = 2**24
_MIN_SNAPSHOT_VALUES = 256  # for the latent and the error's features


@dataclass(frozen=True, eq=False)
class Predictor:
    """The model function at fixed times and points, with its stated error and its fallback.

    Attributes:
        function: The operator, in the precision that it is to run in, and the points.
        error_model: What states the error, and detects inputs that are out of distribution.
        relative_error: The surrogate's, which sets the classical solver's tolerance.
        times: The times of the snapshots.
        fallback: Whether the classical solver answers the inputs that are not trusted.
    """

    function: ModelFunction
    error_model: ErrorModel
    relative_error: float
    times: np.ndarray
    fallback: bool

    def __post_init__(self) -> None:
        if self.function.native:  # refuse now, and not at the first batch
            _ = self.function.native_operator

    @property
    def problem(self) -> Problem:
        """The problem that the operator solves."""
        return self.function.problem

    @property
    def points(self) -> Points:
        """Where the results are wanted."""
        return self.function.points

    @property
    def decoder(self) -> LatentDecoder:
        """The way from the operator's latent to fields."""
        return self.function.decoder

    @property
    def operator(self) -> Operator:
        """The trained operator."""
        return self.decoder.operator

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input's results: (times, fields + outputs, *points.shape)."""
        return (len(self.times), len(self.problem.result_names), *self.points.shape)

    def batches(self, arrays: dict[str, np.ndarray]) -> Iterator[SolutionBatch]:
        """Answer a user's arrays, in order, in batches that bound the memory."""
        resampled = resample_inputs(self.problem, arrays, fine_enough=self.operator.shape)
        for name, history in resampled.inputs.histories.items():
            history.check_covers(self.times.max(), name, self.problem.domain)
        size = self._batch_size(resampled.inputs)
        given = self._given_at_points(arrays, resampled) if self.function.native else {}
        for first in range(0, resampled.inputs.count, size):
            part = slice(first, first + size)
            # Products of a few modes gain less from BLAS's threads than their spinning costs.
            with serial_blas() if self._avoids_nodes else nullcontext():
                batch = self._predict_batch(resampled[part], {n: v[part] for n, v in given.items()})
            if self.fallback and not batch.trusted.all():
                rows = np.flatnonzero(~batch.trusted)
                solved = self.solve_classically(
                    arrays, first + rows, defaults.FALLBACK_ACCURACY_RATIO
                )
                batch.set_results(rows, solved.values)
                batch.errors[rows] = solved.errors
                batch.unbounded.update(solved.unbounded | batch.unbounded)
                batch.notes["unmet"] = int(not solved.converged)
            yield batch

    def initial_values(self, arrays: dict[str, np.ndarray]) -> np.ndarray | None:
        """Return the initial values (N, 1, fields + outputs, *points.shape), or None if steady."""
        if self.problem.domain.steady:
            return None
        shape, time = self.operator.shape, np.array([self.problem.domain.time.low])
        inputs = resample_inputs(self.problem, arrays, fine_enough=shape).inputs
        fields = inputs.initial_field(max_shape(shape, inputs.shape))[:, None]
        if self.points.fixed:  # only `evaluate` asks there, and it needs no outputs
            return np.asarray(fields_at(inputs, fields, time, self.points))
        results = with_outputs(inputs, fields, time)
        return results.with_coefficients(np.nan_to_num(results.coefficients)).at(self.points)

    def solve_classically(
        self, arrays: dict[str, np.ndarray], rows: np.ndarray, accuracy_ratio: float
    ) -> SolveResult:
        """Solve these rows classically, `accuracy_ratio` times as accurately as the surrogate."""
        # The family says nothing of an input that is out of distribution, so no detail is filled
        # in from its covariance.
        resampled = resample_inputs(self.problem, arrays, rows=rows)
        rtol = min(defaults.MAX_FALLBACK_RTOL, self.relative_error) / accuracy_ratio
        tolerance = Tolerance(max(defaults.MIN_FALLBACK_RTOL, rtol), {})
        scheme = default_scheme(self.problem)
        solved = solve_on_shapes(scheme, resampled, self.times, self.points, tolerance)
        self.function.limits.clip_results(solved.values, resampled.inputs, self.times)
        return solved

    def solve_to(self, arrays: dict[str, np.ndarray], rtol: float) -> SolveResult:
        """Solve inputs like the family's classically, to this relative error."""
        resampled = resample_inputs(self.problem, arrays, self.operator.shape)
        scheme, tolerance = default_scheme(self.problem), Tolerance(rtol, {})
        return solve_on_shapes(scheme, resampled, self.times, self.points, tolerance)

    def at_verified_points(self) -> tuple["Predictor", np.ndarray]:
        """Return a predictor at the model's own nodes, and their quadrature weights."""
        if self.function.native:  # at other points, it would be another answer
            return self, np.full(self.points.shape, 1 / math.prod(self.points.shape))
        function = replace(self.function, points=self.decoder.space.points)
        return replace(self, function=function), self.decoder.space.weights

    @cached_property
    def _avoids_nodes(self) -> bool:
        """Whether an input costs no pass over the operator's nodes."""
        function, problem = self.function, self.problem
        decoder = function.limits.decoder
        needs_nodes = function.native or decoder.needs_nodes(problem, function.snapshots)
        needs_nodes |= bool(self.error_model.level_set_bounds)  # for the errors of thresholds
        return shares_channels(self.operator, problem) and not needs_nodes

    def _batch_size(self, inputs: Inputs) -> int:
        """Return a number of inputs whose results, and whatever lies at the nodes, fit a chunk."""
        if self._avoids_nodes:
            scales, varying = self.operator.scales, np.sum(~is_number(self.problem))
            each = max(varying * math.prod(self.points.shape), _MIN_SNAPSHOT_VALUES)
            knots = sum(max(len(h.times), scales.num_knots) for h in inputs.histories.values())
            return max(1, int(_MODAL_CHUNK_VALUES // (each * len(self.times) + 32 * knots)))
        nodes = math.prod(max_shape(self.operator.shape, inputs.shape))
        values = max(nodes, math.prod(self.points.shape)) * math.prod(self.shape[:2])
        if (
            self.problem.deformation
            and not is_number(self.problem)[len(self.problem.fields) :].all()
        ):
            values *= BATCH_DIVISOR // 2
        return 2 ** int(np.log2(max(1, _CHUNK_VALUES // values)))

    def _given_at_points(
        self, arrays: dict[str, np.ndarray], resampled: ResampledInputs
    ) -> dict[str, np.ndarray]:
        """Return the user's functions that lie at the very points of the answer, (N, *shape)."""
        theirs, ours = resampled.points, self.points
        if theirs is None or not np.array_equal(theirs.to_array(), ours.to_array()):
            return {}
        return {
            name: np.broadcast_to(arrays[name], (resampled.inputs.count, *theirs.shape))
            for name, axes in required_inputs(self.problem, set(arrays)).items()
            if axes == self.problem.domain.axes
        }

    def _predict_batch(
        self, resampled: ResampledInputs, given: dict[str, np.ndarray]
    ) -> SolutionBatch:
        """Answer by the surrogate alone. An input that is not trusted has the error NaN."""
        inputs, times = resampled.inputs, self.times
        with np.errstate(all="ignore"):  # an input that overflows is not trusted
            answer = assess(self.function, self.error_model, resampled, times)
            values, numbers = self.function.decode(answer.latent, inputs, times)
            if self.function.native:
                fields = self.function.native_fields(inputs, given, times)
                answer.violations["finite answer"] |= ~_replace_fields(
                    values, answer.errors, fields
                )
        trusted, errors, violations = answer.trusted, answer.stated_errors, answer.violations
        if not trusted.all():  # refuse what no answer is right for, such as a negative permeability
            suspect = inputs[~trusted]
            default_scheme(self.problem).check_inputs(
                suspect[moves_to(suspect)], self._checked_shape
            )
        notes = {name: int(violated.sum()) for name, violated in violations.items()} | {"unmet": 0}
        positions = moved_points(self.problem, self.points, inputs.values, np)
        answers = values, errors, trusted, notes, numbers, positions, dict(self.function.unbounded)
        return SolutionBatch(self.problem, self.points, times, *answers)

    @property
    def _checked_shape(self) -> Shape:
        """The level on which coefficients are checked. Numbers by region need no fine one."""
        if self.decoder.discretisation.is_nested and shares_channels(self.operator, self.problem):
            return self.decoder.discretisation.any_shape
        return self.operator.shape


def _replace_fields(values: np.ndarray, errors: np.ndarray, fields: np.ndarray) -> np.ndarray:
    """Put other fields into an answer, in place, and return (N,): whether they are finite.

    The errors were calibrated for the fields that were there. They grow by the distance between
    the two, so by the triangle inequality they hold whenever they did before.
    """
    count = fields.shape[2]
    gaps = (fields - values[:, :, :count]).reshape(*fields.shape[:3], -1)
    distances = np.sqrt(np.mean(gaps**2, axis=-1))
    values[:, :, :count] = fields
    errors[:, :, :count] += distances
    return np.asarray(np.isfinite(distances).all(axis=(1, 2)))
