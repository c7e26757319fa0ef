"""Regression on a dataset, which `feynman-kac` and `supervised` share.

It has four steps: choose the solver, choose the network, make the dataset, and plan the fit. The
first three solve the problem classically, so a run stores their outcome.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from kacflow import solvers
from kacflow.data.dataset import Dataset, PackedBatch
from kacflow.data.pilot import PilotStudy, TunedSolver
from kacflow.data.sizing import NEURAL_FIELD, has_network_settings, why_neural_field
from kacflow.data.times import graded_times
from kacflow.defaults import regression as defaults
from kacflow.errors import InputError
from kacflow.inputs.high_rank import has_few_inputs
from kacflow.inputs.length_scales import check_jumps_resolvable
from kacflow.methods.operators import fit_neural_field, fit_reduced, fit_snapshots, shocks
from kacflow.methods.operators.backbones import (
    BACKBONES,
    build_deeponet,
    build_rollout,
    check_network,
)
from kacflow.methods.operators.fit_reduced import InputPOD, PODBasis
from kacflow.methods.operators.method import OperatorPlan, OperatorTask
from kacflow.methods.operators.rollout import RolloutSchedule, choose_schedule
from kacflow.methods.operators.targets import DatasetDesign, choose_solver, make_dataset
from kacflow.methods.operators.training_set import TrainingSet
from kacflow.problem.forms.parabolic import reject_hypercube
from kacflow.problem.forms.properties import algebraic_fields, is_linear
from kacflow.problem.problem import Problem
from kacflow.solvers.scheme import Scheme
from kacflow.solvers.well_posed import check_family

NETWORKS = ("reduced", NEURAL_FIELD, *BACKBONES, shocks.NAME, "deeponet")
SETTINGS = ("modes", "hops", "branch", "trunk", "derivative_weight")

_Made = TypeVar("_Made")


def check_is_parametric(problem: Problem) -> None:
    """Raise `InputError` unless the problem has a family of inputs to learn an operator for."""
    reject_hypercube(problem)
    if not problem.random:
        raise InputError(
            "Nothing in the problem is random, so there is no operator to train. Make an initial "
            "value or a parameter random, or get the one solution with --method pinn."
        )


def check_operator(problem: Problem, network: str | None, instead: str) -> None:
    """Raise `InputError` unless an operator with this network can be trained and calibrated.

    `instead` is an option to suggest if the network does not apply.
    """
    check_is_parametric(problem)
    solvers.default_scheme(problem).check(problem)
    check_family(problem)
    check_jumps_resolvable(problem)
    check_network(problem, network, instead)
    if network == shocks.NAME:
        shocks.check(problem)
    settings = problem.settings
    if problem.observations:
        raise InputError("Observations belong to one solution, and an operator would ignore them.")
    if settings.derivative_weight and not problem.domain.is_box:
        raise InputError("training.derivative_weight needs a box with no holes.")
    if network == NEURAL_FIELD and (settings.derivative_weight or settings.hops):
        key = "hops" if settings.hops else "derivative_weight"
        raise InputError(f"training.{key} would do nothing: a neural field has no such setting.")
    if (settings.inputs is None) != (settings.solutions is None):
        raise InputError("Give both training.inputs and training.solutions, or neither.")
    if settings.solutions and problem.deformation:
        raise InputError(
            "training.solutions must share their points, and here each input has its own shape. "
            "Leave them out, and score the model on them with `evaluate`."
        )


@dataclass(frozen=True, eq=False)
class NetworkChoice:
    """A network's name, the reason for it, and any samples that were solved to decide."""

    name: str
    reason: str
    probe: Dataset[PackedBatch] | None = None  # the start of a dataset, of `reduced`'s design


def preview(task: OperatorTask, scheme: Scheme) -> dict[str, Any]:
    """Return the network and the solver that `plan` would choose, without making the dataset."""
    input_pod = _fit_input_pod(task)
    network, from_user = _evident_network(task, input_pod), task.pilot.problem.settings.solutions
    # The user's solutions are not read for a preview, so solved ones stand in to choose a network.
    solver = None if network and from_user else _choose_solver(task, scheme, input_pod)
    network = network or _probe_network(task, solver, input_pod)
    return {
        "network": network.name,
        "reason": network.reason,
        "grid": list(task.pilot.shape),
        "targets": solver.summary() if solver and not from_user else {"solver": None},
    }


def plan(task: OperatorTask, scheme: Scheme) -> OperatorPlan:
    """Plan regression on the solutions of this scheme, or on the user's own."""
    input_pod = _fit_input_pod(task)

    def solve() -> tuple[str, str, Dataset[PackedBatch]]:
        solver = _choose_solver(task, scheme, input_pod)
        network = _evident_network(task, input_pod) or _probe_network(task, solver, input_pod)
        design = _design_dataset(task, "reduced" if network.probe else network.name, input_pod)
        return network.name, network.reason, make_dataset(task, solver, design, begun=network.probe)

    name, reason, dataset = _stored(task, solve)
    data, summary = TrainingSet.from_dataset(dataset, task), _summarise(task, dataset)
    del dataset  # it is as large as `data`
    fit = _plan_fit(task, name, input_pod, data)
    return replace(fit, choices={"network": name, "reason": reason} | summary | fit.choices)


def shared_time_data(task: OperatorTask) -> tuple[TrainingSet, dict[str, Any]]:
    """Return a training set whose samples share their times, and its summary for `result.json`.

    It is for the methods that fit a DeepONet in their own way.
    """
    input_pod = _fit_input_pod(task) if task.user_data is None else None

    def solve() -> Dataset[PackedBatch]:
        problem = task.pilot.problem
        solver = _choose_solver(task, solvers.default_scheme(problem), input_pod)
        return make_dataset(task, solver, _shared_time_design(problem))

    dataset = _stored(task, solve)
    return TrainingSet.from_dataset(dataset, task), _summarise(task, dataset)


def stated_network(problem: Problem) -> NetworkChoice | None:
    """Return the network, if the settings or the problem's text decide it with no solve."""
    if requested := problem.settings.network:
        return NetworkChoice(requested, "it was asked for")
    reason = why_neural_field(problem)
    return NetworkChoice(NEURAL_FIELD, reason) if reason else None


def preview_stated(problem: Problem) -> dict[str, Any]:
    """Return as much of `preview` as takes no solve."""
    stated = stated_network(problem)
    return {"network": stated.name, "reason": stated.reason} if stated else {}


def _evident_network(task: OperatorTask, input_pod: InputPOD | None) -> NetworkChoice | None:
    """Return the network, if the settings, the pilot study or the inputs' rank decide it."""
    pilot = task.pilot
    if earlier := task.saved_plan:
        return NetworkChoice(earlier.choices["network"], earlier.choices["reason"])
    if stated := stated_network(pilot.problem):
        return stated
    if shocks.is_applicable(pilot) and (modes := shocks.modes_needed(pilot)) > defaults.SHOCK_MODES:
        reason = f"the solutions steepen into shocks, which take {modes} modes"
        return NetworkChoice(shocks.NAME, reason)
    assert input_pod is not None
    if input_pod.pod.truncation_error > _max_truncation_error(pilot):
        return NetworkChoice("fno", f"{input_pod.pod.describe_loss()} of the inputs")
    return None


def _probe_network(
    task: OperatorTask, solver: TunedSolver | None, input_pod: InputPOD | None
) -> NetworkChoice:
    """Solve some samples, and choose `reduced` if few modes hold them."""
    assert input_pod is not None
    pilot, inputs, max_error = task.pilot, input_pod.pod, _max_truncation_error(task.pilot)
    probe = make_dataset(task, solver, _reduced_design(pilot, input_pod), defaults.RANK_SAMPLES)
    outputs = fit_reduced.fit_solution_pod(pilot, TrainingSet.from_dataset(probe, task))
    if reason := _why_no_basis(pilot, inputs, outputs):
        return NetworkChoice(NEURAL_FIELD, reason, probe)
    if outputs.truncation_error > defaults.SOLUTION_TRUNCATION_FACTOR * max_error:
        return NetworkChoice("fno", f"{outputs.describe_loss()} of the solutions")
    rank = len(inputs.modes)
    hold = "mode holds" if rank == 1 else "modes hold"
    reason = f"{rank} {hold} the inputs, and {len(outputs.modes)} the solutions"
    return NetworkChoice("reduced", reason, probe)


def _why_no_basis(pilot: PilotStudy, inputs: PODBasis, outputs: PODBasis) -> str | None:
    """Return what the solutions' basis loses, if few numbers make them and it loses too much.

    Random functions go to an FNO wherever one applies.
    """
    problem = pilot.problem
    if has_network_settings(problem):
        return None
    if has_few_inputs(problem) and not pilot.discretisation.is_spectral:
        if len(inputs.modes) == 1 or not is_linear(problem):  # a linear map follows any mode
            outputs = outputs.truncated(defaults.MAX_SMOOTH_MODES)
        is_lost = outputs.truncation_error > defaults.NEURAL_FIELD_RTOL
    else:
        has_fno = math.isfinite(_max_truncation_error(pilot))
        is_few = len(inputs.modes) + len(problem.scalar_inputs) <= defaults.MAX_FIELD_INPUT_MODES
        is_lost = outputs.truncation_error > defaults.NEURAL_FIELD_FUNCTIONS_RTOL
        is_lost &= is_few and not (has_fno or problem.time_inputs)
    return f"{outputs.describe_loss()} of the solutions" if is_lost else None


def _stored(task: OperatorTask, solve: Callable[[], _Made]) -> _Made:
    """Fetch the training set from the run. The user's own is read from their files instead."""
    return solve() if task.user_data else task.store.fetch("training", solve)


def _summarise(task: OperatorTask, dataset: Dataset[PackedBatch]) -> dict[str, Any]:
    targets = {"trajectories": dataset.count} | dataset.provenance
    return {"grid": list(task.pilot.shape), "targets": targets}


def _is_reduced(problem: Problem, network: str | None) -> bool:
    """Whether the network maps POD coefficients, as a POD-DeepONet with an MLP branch also does."""
    settings = problem.settings
    return network == "reduced" or (settings.trunk == "pod" and settings.branch in (None, "mlp"))


def _fit_input_pod(task: OperatorTask) -> InputPOD | None:
    """Fit the inputs' basis, if the network or the choice of the network or solver needs it."""
    problem, stated = task.pilot.problem, stated_network(task.pilot.problem)
    requested = stated.name if stated else None
    if requested == NEURAL_FIELD and task.saved_plan:  # an earlier release may have chosen another
        requested = task.saved_plan.choices["network"]
    chooses_solver = task.user_data is None and requested not in (*BACKBONES, NEURAL_FIELD)
    if requested is None or _is_reduced(problem, requested) or chooses_solver:
        return fit_reduced.fit_input_pod(task.pilot, task.scales, task.rng)
    return None


def _max_truncation_error(pilot: PilotStudy) -> float:
    """Return what `reduced` may leave out of the inputs, before an FNO is likely to do better."""
    problem = pilot.problem
    is_grid = pilot.discretisation.ndim == len(problem.domain.axes)
    if not is_grid or problem.time_inputs or algebraic_fields(problem):
        return np.inf  # no FNO applies
    factor = defaults.STEADY_FNO_FACTOR if problem.domain.steady else 1
    return max(pilot.target_rtol, defaults.FNO_RTOL) * factor


def _choose_solver(
    task: OperatorTask, scheme: Scheme, input_pod: InputPOD | None
) -> TunedSolver | None:
    if task.user_data:
        return None
    max_error = _max_truncation_error(task.pilot)
    on_a_grid = input_pod is None or input_pod.pod.truncation_error > max_error
    return choose_solver(task, scheme, on_a_grid)


def _design_dataset(task: OperatorTask, network: str, input_pod: InputPOD | None) -> DatasetDesign:
    problem = task.pilot.problem
    if _is_reduced(problem, network):
        assert input_pod is not None
        return _reduced_design(task.pilot, input_pod)
    if network == "deeponet":
        return _shared_time_design(problem)
    if network == NEURAL_FIELD:
        sample_times = partial(fit_neural_field.sample_times, task.pilot)
        return DatasetDesign(sample_times, len(sample_times(np.random.default_rng(0))), False)
    schedule = _rollout_schedule(task, network)
    is_small = network == shocks.NAME and not shocks.needs_correction(problem)
    max_count = defaults.SHOCK_SAMPLES if is_small else math.inf
    return DatasetDesign(schedule.sample_times, schedule.snapshot_count, True, max_count)


def _reduced_design(pilot: PilotStudy, input_pod: InputPOD) -> DatasetDesign:
    problem, steady, max_count = pilot.problem, pilot.problem.domain.steady, math.inf
    if is_linear(problem) and not pilot.discretisation.is_spectral:
        # A few times as many solves as it has modes settle a linear map.
        by_rank = defaults.LINEAR_SAMPLES_PER_MODE * len(input_pod.pod.modes)
        factor = (
            defaults.STEADY_LINEAR_PARAMETER_FACTOR if steady else defaults.LINEAR_PARAMETER_FACTOR
        )
        max_count = max(by_rank, defaults.MIN_LINEAR_SAMPLES)
        max_count *= 1 + factor * len(problem.scalar_inputs)
    sample_times = partial(fit_reduced.sample_times, problem)
    return DatasetDesign(sample_times, fit_reduced.snapshot_count(problem), not steady, max_count)


def _shared_time_design(problem: Problem) -> DatasetDesign:
    times, steady = graded_times(problem, defaults.SHARED_SNAPSHOTS, 0.5), problem.domain.steady
    times = times if steady else np.union1d(problem.domain.time.low, times)
    return DatasetDesign(lambda rng: times, len(times), not steady)


def _rollout_schedule(task: OperatorTask, network: str) -> RolloutSchedule:
    schedule = (shocks.rollout_schedule if network == shocks.NAME else choose_schedule)(task.pilot)
    if task.saved_plan:
        return replace(schedule, rollout_steps=task.saved_plan.backbone.rollout_steps)
    return schedule


def _plan_fit(
    task: OperatorTask, network: str, input_pod: InputPOD | None, data: TrainingSet
) -> OperatorPlan:
    problem = task.pilot.problem
    if _is_reduced(problem, network):
        assert input_pod is not None
        return fit_reduced.plan(task, input_pod, data)
    if network == NEURAL_FIELD:
        return fit_neural_field.plan(task, data)
    if network == "deeponet":
        has_pod_trunk = problem.settings.trunk == "pod"
        modes = fit_reduced.pod_trunk_modes(task.pilot, data) if has_pod_trunk else None
        return fit_snapshots.plan(task, *build_deeponet(task, modes), data)
    steps = _aligned_rollout_steps(data.times[0], _rollout_schedule(task, network).rollout_steps)
    if network == shocks.NAME:
        return fit_snapshots.plan(task, *shocks.build_hopf_lax(task, steps), data)
    return fit_snapshots.plan(task, *build_rollout(task, network, steps), data)


def _aligned_rollout_steps(times: np.ndarray, max_steps: int) -> int:
    """Return the most rollout steps that each have snapshots at the same offsets, in [0, 1]."""

    def is_aligned(steps: int) -> bool:
        per_step, left_over = divmod(len(times) - 1, steps)
        if left_over:
            return False
        return np.allclose(times[per_step:] - times[:-per_step], 1 / steps, atol=1e-5)

    return next(filter(is_aligned, range(max_steps, 1, -1)), 1)
