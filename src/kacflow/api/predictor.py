"""Answering a batch of inputs: by the network with its error, or by the solver for an outsider."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kacflow.api.solution import SolutionBatch
from kacflow.estimators.operators.error_model import ErrorModel
from kacflow.estimators.operators.membership import distance_to_family, out_of_range
from kacflow.estimators.operators.ood import EncodedInputs
from kacflow.inputs.user_arrays import ResampledInputs, resample_inputs
from kacflow.models.operator import Operator
from kacflow.models.readout import LatentDecoder
from kacflow.outputs.compute import with_outputs
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance
from kacflow.solvers import default_scheme
from kacflow.solvers.solve import SolveResult, solve
from kacflow.solvers.well_posed import has_positive_diffusivity
from kacflow.spaces.boundary import DirichletNodes
from kacflow.spaces.choice import discretise
from kacflow.spaces.grid import max_shape
from kacflow.spaces.points import Points

_CHUNK_VALUES = 2**21
# Distances from a family, as shares of how it varies: what resampling and a table's digits explain,
# and beyond that, what the stated error covers.
_INTERPOLATION_FACTOR, _ROUNDING_RTOL, _OOD_THRESHOLD = 3.0, 1e-4, 2e-3


@dataclass(frozen=True, eq=False)
class Predictor:
    problem: Problem
    operator: Operator
    error_model: ErrorModel
    relative_error: float
    times: np.ndarray
    points: Points
    fallback: bool
    count: int  # of the inputs in all

    @cached_property
    def _readout(self) -> LatentDecoder:
        return LatentDecoder(self.operator, discretise(self.problem))

    @cached_property
    def _decode_into(self) -> Callable[[np.ndarray, np.ndarray], object]:
        return self._readout.point_writer(self.points, frames=self.count * len(self.times))

    @cached_property
    def _dirichlet_nodes(self) -> DirichletNodes:
        return DirichletNodes.from_points(self.points, self.problem)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one input's values."""
        return (len(self.times), len(self.problem.result_names), *self.points.shape)

    def batches(self, arrays: dict[str, np.ndarray]) -> Iterator[SolutionBatch]:
        given = resample_inputs(self.problem, arrays, fine_enough=self.operator.shape)
        for name, history in given.inputs.histories.items():
            history.check_covers(self.times.max(), name)
        widest = max(
            math.prod(max_shape(self.operator.shape, given.inputs.shape)),
            math.prod(self.points.shape),
        )
        size = 2 ** int(np.log2(max(1, _CHUNK_VALUES // (widest * math.prod(self.shape[:2])))))
        for first in range(0, given.inputs.count, size):
            batch = self._predict_batch(given[first : first + size])
            if self.fallback and not batch.trusted.all():
                answers = self.solve_classically(arrays, first + np.flatnonzero(~batch.trusted), 2)
                batch.values[~batch.trusted], batch.errors[~batch.trusted] = (
                    answers.values,
                    answers.errors,
                )
                batch.notes["unmet"] = int(not answers.converged)
            yield batch

    def initial_values(self, arrays: dict[str, np.ndarray]) -> np.ndarray | None:
        """(N, 1, fields + outputs, *points): the initial values, unless the problem is steady."""
        if self.problem.domain.steady:
            return None
        shape, time = self.operator.shape, np.array([self.problem.domain.time.low])
        inputs = resample_inputs(self.problem, arrays, fine_enough=shape).inputs
        initial = inputs.initial_field(max_shape(shape, inputs.shape))[:, None]
        whole = with_outputs(inputs, initial, time)
        return whole.with_coefficients(np.nan_to_num(whole.coefficients)).at(self.points)

    def solve_classically(
        self, arrays: dict[str, np.ndarray], rows: np.ndarray, better: float
    ) -> SolveResult:
        """Classically, and so many times `better` than the network."""
        # The family is no guide to an outsider, so an even grid is taken as it stands.
        given = resample_inputs(self.problem, arrays, rows=rows)
        tolerance = Tolerance(max(1e-7, min(1e-2, self.relative_error) / better), {})
        return solve(default_scheme(self.problem), given, self.times, self.points, tolerance)

    def _predict_batch(self, given: ResampledInputs) -> SolutionBatch:
        operator = self.operator
        calibration = self.error_model
        times = self.times
        inputs = given.inputs
        values = np.empty((inputs.count, *self.shape))
        with np.errstate(all="ignore"):  # an outsider may overflow; it is not trusted
            seen = EncodedInputs.from_inputs(operator, inputs)
            latent = operator.predict_latent(seen.channels, seen.numbers, times)
            doubt = (
                np.hypot(given.interpolation_error, given.time_interpolation_error)
                + seen.truncation_error
            )
            strictness = calibration.amplification.excess_gain(operator.scales)
            explained = (_INTERPOLATION_FACTOR * doubt + _ROUNDING_RTOL) / strictness
            outside = np.maximum(
                distance_to_family(inputs, operator.shape, strictness) - explained, 0
            )
            errors = calibration.estimate(self._readout, seen, given, times, latent, outside)
            objections = calibration.detector.violations(seen) | {
                "parameters": out_of_range(inputs),
                "no such member": ~(outside <= _OOD_THRESHOLD / strictness),
                "time past the horizon": np.full(
                    len(latent), operator.scales.encode_times(times.max()) > 1 + 1e-6
                ),
                "sign of a coefficient": ~has_positive_diffusivity(inputs, seen.channels),
                "finite answer": ~np.isfinite(latent.reshape(len(latent), -1).sum(axis=1)),
            }
            if self.problem.outputs:
                values = with_outputs(inputs, self._readout.field(latent), times).at(self.points)
            else:
                self._decode_into(latent, values)
        trusted = ~np.any(list(objections.values()), axis=0)
        errors[~trusted] = np.nan
        if not trusted.all():  # such as a negative permeability, which no answer would be right for
            default_scheme(self.problem).check_inputs(inputs[~trusted], operator.shape)
        notes = {trait: int(unlike.sum()) for trait, unlike in objections.items()}
        values = inputs.apply_dirichlet(values, times, self._dirichlet_nodes)
        return SolutionBatch(
            self.problem, self.points, times, values, errors, trusted, notes | {"unmet": 0}
        )
