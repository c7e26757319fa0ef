"""The targets of regression: which solver makes them, how many, and the dataset itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np

from kacflow import solvers
from kacflow.data.dataset import Dataset, PackedBatch, SolvedBatch
from kacflow.data.generate import SampleQuota, collect_dataset, solve_family
from kacflow.data.pilot import TunedSolver
from kacflow.data.sizing import is_plane_system_in_time, uses_neural_field
from kacflow.data.user_solutions import user_dataset
from kacflow.defaults import regression as defaults
from kacflow.errors import SolveError
from kacflow.methods.operators.method import OperatorTask
from kacflow.methods.operators.training_set import pack_batch
from kacflow.problem.problem import Problem
from kacflow.solvers.scheme import Scheme


@dataclass(frozen=True)
class DatasetDesign:
    """What a network needs of its dataset."""

    sample_times: Callable[[np.random.Generator], np.ndarray]  # of one batch
    snapshots: int  # how many times that gives
    includes_start: bool  # whether the first of them is the initial time
    max_count: float = math.inf  # samples beyond these would teach nothing more


def choose_solver(task: OperatorTask, scheme: Scheme, on_a_grid: bool) -> TunedSolver:
    """Return the cheapest solver that is more accurate than the error aimed at.

    It leaves enough samples if it can, but accuracy comes first.

    Args:
        task: Its pilot study measures each resolution.
        scheme: The one to prefer. The spectral scheme stands in for the Feynman-Kac step.
        on_a_grid: Whether the network is likely to be one that needs fewer samples, as an FNO is.

    Raises:
        SolveError: Even the best affordable targets would be too wrong.
    """
    pilot, problem = task.pilot, task.pilot.problem
    if len(problem.domain.axes) == 1:
        enough = defaults.SAMPLES_ON_A_LINE
    elif on_a_grid:
        enough = defaults.SAMPLES_FOR_A_GRID_NETWORK
    else:
        enough = defaults.SAMPLES_FOR_A_REDUCED_NETWORK
    schemes = [scheme, solvers.SPECTRAL] if scheme is solvers.FEYNMAN_KAC else [scheme]
    rtol, tried = pilot.target_rtol / defaults.SOLVER_MARGIN, []
    is_plane = is_plane_system_in_time(problem)
    fewest = defaults.MIN_PLANE_SYSTEM_SAMPLES if is_plane else defaults.MIN_SAMPLES
    fewest = max(fewest, _min_samples(problem))
    for count, candidate in product((enough, fewest), schemes):
        max_cost = _solve_budget(task) / count
        tried.append(pilot.tune(candidate, rtol, max_cost, candidate.group_size(problem)))
        if tried[-1].relative_error <= min(pilot.effective_rtol, defaults.MAX_TARGET_ERROR):
            return tried[-1]
    best = min(tried, key=lambda tuned: np.nan_to_num(tuned.relative_error, nan=np.inf))
    if not best.relative_error <= defaults.MAX_TARGET_ERROR:
        found = f"are {best.relative_error:.0%} wrong" if best.stable else "are not stable"
        raise SolveError(
            f"The best targets that this budget buys {found}, so nothing was trained. Give "
            "more --seconds, or widen the problem's thinnest features."
        )
    return best


def make_dataset(
    task: OperatorTask,
    solver: TunedSolver | None,
    design: DatasetDesign,
    max_count: float = math.inf,
    begun: Dataset[PackedBatch] | None = None,
) -> Dataset[PackedBatch]:
    """Solve as many samples as the budget affords, or take the user's own.

    Args:
        task: Each batch gets a generator that is spawned from its own.
        solver: None if the task has the user's solutions.
        design: The snapshot times, and the most samples that are of use.
        max_count: A further limit on the samples.
        begun: Samples of the same design that are solved already, and count towards the rest.
    """
    if solver is None:
        assert task.user_data is not None
        batch = _with_start(task.user_data) if design.includes_start else task.user_data
        return user_dataset([pack_batch(batch, task)], task.pilot)
    count = int(min(_affordable_count(task, solver, design), max_count))
    # A resumed run must have the samples that it began with, however long they take.
    is_short = uses_neural_field(task.pilot.problem)
    fraction = defaults.FIELD_SOLVE_DEADLINE if is_short else defaults.SOLVE_DEADLINE
    deadline = math.inf if task.saved_plan else task.budget.deadline(fraction)
    quota = SampleQuota(count - (begun.count if begun else 0), defaults.MIN_SAMPLES, deadline)
    batches = solve_family(
        task.pilot, solver, lambda _, rng: design.sample_times(rng), quota, task.rng
    )
    dataset = collect_dataset((pack_batch(batch, task) for batch in batches), solver)
    return begun + dataset if begun else dataset


def _min_samples(problem: Problem) -> int:
    """Return how many to solve whatever they cost, unless the clock's deadline comes first."""
    if not uses_neural_field(problem):
        return defaults.MIN_SAMPLES
    return defaults.MIN_FIELD_SAMPLES_PER_INPUT[problem.domain.steady] * len(problem.random)


def _solve_budget(task: OperatorTask) -> float:
    """Return the nominal seconds for all the targets."""
    steady = task.pilot.problem.domain.steady
    fraction = defaults.STEADY_SOLVE_FRACTION if steady else defaults.SOLVE_FRACTION
    if is_plane_system_in_time(task.pilot.problem):
        fraction = defaults.PLANE_SYSTEM_SOLVE_FRACTION
    if uses_neural_field(task.pilot.problem):
        fraction = defaults.FIELD_SOLVE_FRACTION
    return task.budget.work_budget * fraction


def _affordable_count(task: OperatorTask, solver: TunedSolver, design: DatasetDesign) -> int:
    if task.saved_plan:
        return int(task.saved_plan.choices["targets"]["trajectories"])
    in_time = _solve_budget(task) / solver.cost
    in_training = defaults.MAX_SNAPSHOTS / max(design.snapshots, defaults.MIN_COUNTED_SNAPSHOTS)
    snapshot_bytes = 4 * len(task.pilot.problem.fields) * math.prod(task.pilot.shape)
    in_memory = defaults.MAX_BYTES // ((design.snapshots + 1) * snapshot_bytes)
    count = max(min(in_time, in_training), _min_samples(task.pilot.problem))
    return int(min(count, in_memory, design.max_count))


def _with_start(batch: SolvedBatch) -> SolvedBatch:
    """Put the initial values before a batch's snapshots."""
    inputs, solution = batch.inputs, batch.solution
    values = np.concatenate([inputs.initial(solution.shape)[:, None], solution.coefficients], 1)
    times = np.append(inputs.problem.domain.time.low, batch.times)
    return SolvedBatch(inputs, times, solution.with_coefficients(values))
