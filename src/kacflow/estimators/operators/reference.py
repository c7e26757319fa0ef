"""Fresh members of the family, solved accurately, to measure a network against.

The training targets come from another solver or a coarser mesh, so their own error counts too.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from kacflow.data.generate import SampleQuota, SolvedBatch, solve_family
from kacflow.data.pilot import PILOT_SNAPSHOTS, PilotStudy, TunedSolver
from kacflow.data.times import graded_times, time_weights
from kacflow.errors import InputError, SolveError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import input_events
from kacflow.models.operator import Operator
from kacflow.models.readout import LatentDecoder
from kacflow.outputs.compute import with_outputs
from kacflow.spaces.field import Field
from kacflow.spaces.norms import to_relative_errors, variation
from kacflow.training.budget import Budget

MIN_SAMPLES, MAX_SAMPLES = 50, 200
_VALIDATION_SAMPLES = 32
_BUDGET_FRACTION = 0.12  # of the effort; with the survey and the calibration itself, about a fifth
_ROUNDING = 1e-9
_EVENT_SNAPSHOTS = 16  # further frames, where inputs switch at times of their own
_MAX_BYTES = 600 * 2**20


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


@dataclass(frozen=True, eq=False)
class ReferenceSet:
    batches: list[SolvedBatch]
    discretisation_error: np.ndarray  # its own, at the survey's times, for each field
    provenance: dict[str, object]

    @property
    def count(self) -> int:
        return sum(batch.inputs.count for batch in self.batches)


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


def reference_from_data(solved: SolvedBatch, survey: PilotStudy) -> ReferenceSet:
    """The user's own solutions, which are taken as exact."""
    batches = [solved[first : first + 16] for first in range(0, solved.inputs.count, 16)]
    return ReferenceSet(
        batches, np.zeros((len(survey.times), len(survey.problem.fields))), {"solver": None}
    )


def reference_solver(survey: PilotStudy, budget: Budget) -> TunedSolver:
    allowance = _BUDGET_FRACTION * budget.work_budget
    solver = survey.tune(
        survey.solver.scheme,
        survey.target_rtol / (3 if survey.solver.scheme.compiles else 5),
        allowance / MIN_SAMPLES,
    )
    if not solver.stable:
        raise SolveError(
            f"The {solver.solver.scheme.name} solver finds no stable resolution for this problem."
        )
    if (
        budget.steps is None
        and budget.saved_work_budget is None
        and (needed := MIN_SAMPLES * solver.cost) > budget.seconds
    ):
        raise InputError(
            f"{budget.seconds:g} seconds are too few: the {MIN_SAMPLES} solves that calibrate "
            f"the error take about {needed:.0f} alone. Try --seconds {5 * needed:.0f}."
        )
    return solver


def solve_reference(
    survey: PilotStudy, solver: TunedSolver, budget: Budget, rng: np.random.Generator
) -> ReferenceSet:
    """The draws that calibrate the error. They take no part in training, or in stopping it."""
    frames = len(survey.times) + _EVENT_SNAPSHOTS * bool(survey.solver.features.max_input_events)
    size = 8 * frames * len(survey.problem.fields) * np.prod(solver.resolution.shape)
    count = min(_BUDGET_FRACTION * budget.work_budget / solver.cost, _MAX_BYTES / size)
    quota = SampleQuota(
        int(np.clip(count, MIN_SAMPLES, MAX_SAMPLES)), MIN_SAMPLES, budget.deadline(0.3)
    )
    batches = solve_family(survey, solver, partial(_sample_times, survey), quota, rng)
    return ReferenceSet(list(batches), solver.error, solver.summary())


def solve_validation(
    survey: PilotStudy, solver: TunedSolver, budget: Budget, rng: np.random.Generator
) -> list[SolvedBatch]:
    """Further draws, on which to decide that a tolerance is met."""
    quota = SampleQuota(_VALIDATION_SAMPLES, _VALIDATION_SAMPLES // 4, budget.deadline(0.4))
    return list(solve_family(survey, solver, partial(_sample_times, survey), quota, rng))


def _sample_times(survey: PilotStudy, inputs: Inputs, rng: np.random.Generator) -> np.ndarray:
    """The error peaks around a switch, so some times lie close to the inputs' own."""
    span, times = (
        survey.problem.domain.time,
        graded_times(survey.problem, PILOT_SNAPSHOTS, rng.uniform(0.1, 0.9)),
    )
    if not survey.solver.features.max_input_events:
        return times
    events = np.concatenate([rng.uniform(span.low, span.high, 1), *input_events(inputs, span)])
    offsets = rng.choice([-1, 1], _EVENT_SNAPSHOTS) * 10 ** rng.uniform(-4, -1.7, _EVENT_SNAPSHOTS)
    shares = (rng.choice(events, _EVENT_SNAPSHOTS) - span.low) / span.length + offsets
    return np.sort([*times, *span.low + span.length * (1 - np.abs(1 - np.abs(shares)))])
