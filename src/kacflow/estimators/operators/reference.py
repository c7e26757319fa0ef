"""Fresh members of the family, solved accurately, to measure a network against.

The training targets come from another solver or a coarser mesh, so their own error counts too.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from kacflow.data.generate import SampleQuota, SolvedBatch, solve_family
from kacflow.data.pilot import PILOT_SNAPSHOTS, PilotStudy, TunedSolver
from kacflow.data.times import graded_times
from kacflow.errors import InputError, SolveError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import input_events
from kacflow.training.budget import Budget

MIN_SAMPLES, MAX_SAMPLES = 50, 200
_VALIDATION_SAMPLES = 32
_BUDGET_FRACTION = 0.12  # of the effort; with the survey and the calibration itself, about a fifth
_EVENT_SNAPSHOTS = 16  # further frames, where inputs switch at times of their own
_MAX_BYTES = 600 * 2**20


@dataclass(frozen=True, eq=False)
class ReferenceSet:
    batches: list[SolvedBatch]
    discretisation_error: np.ndarray  # its own, at the survey's times, for each field
    provenance: dict[str, object]

    @property
    def count(self) -> int:
        return sum(batch.inputs.count for batch in self.batches)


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
