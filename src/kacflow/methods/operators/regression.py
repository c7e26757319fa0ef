"""Regression on solutions: choosing the solver that makes them, and the network."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np

from kacflow import solvers
from kacflow.data.generate import SampleQuota, SolvedBatch, solve_family
from kacflow.data.pilot import TunedSolver
from kacflow.data.times import graded_times
from kacflow.errors import InputError, SolveError
from kacflow.inputs.length_scales import check_jumps_resolvable
from kacflow.methods.method import OperatorPlan, OperatorTask
from kacflow.methods.operators import fit_reduced, fit_snapshots, shocks
from kacflow.methods.operators.backbones import (
    BACKBONES,
    build_deeponet,
    build_rollout,
    check_network,
)
from kacflow.methods.operators.fit_reduced import PODBasis
from kacflow.methods.operators.rollout import RolloutSchedule, choose_schedule
from kacflow.methods.operators.training_set import TrainingSet, max_trajectories_in_memory
from kacflow.problem.forms.poisson import reject_hypercube
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.problem import Problem
from kacflow.solvers.scheme import Scheme
from kacflow.solvers.well_posed import check_family
from kacflow.spaces.choice import discretise

NETWORKS = ("reduced", *BACKBONES, shocks.NAME, "deeponet")
SETTINGS = ("modes", "hops", "branch", "trunk", "derivative_weight")
_FNO_RTOL = 1.5e-3
_MIN_TRAJECTORIES = 16
_MAX_TARGET_ERROR = 0.05  # of how the fields vary
_SHOCK_TRAJECTORIES = 96
_SHOCK_MODES = 96  # with which `reduced` would still hold the solutions
_RANK_TRAJECTORIES = 256
_MAX_SNAPSHOTS = 8192 * fit_reduced.SNAPSHOTS
_SHARED_SNAPSHOTS = 33


def check_is_parametric(problem: Problem) -> None:
    reject_hypercube(problem)
    if not problem.random:
        raise InputError(
            "Nothing in the problem is random, so there is no operator to train. Make an initial "
            "value or a parameter random, or get the one solution with --method pinn."
        )


def check_operator(problem: Problem, network: str | None, instead: str) -> None:
    """What every method for operators needs."""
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
    if settings.derivative_weight and problem.domain.region:
        raise InputError("training.derivative_weight needs a box with no holes.")
    if (settings.inputs is None) != (settings.solutions is None):
        raise InputError("Give both training.inputs and training.solutions, or neither.")


@dataclass(frozen=True, eq=False)
class RegressionPlanner:
    """Works out each choice when it is first needed, so that `check` pays only for its own."""

    task: OperatorTask
    scheme: Scheme

    @property
    def _solver_budget(self) -> float:
        """A steady solve gives one frame, so it takes many more of them."""
        return self.task.budget.work_budget * (
            0.3 if self.task.pilot.problem.domain.steady else 0.15
        )

    @cached_property
    def input_pod(self) -> tuple[np.ndarray, PODBasis]:
        return fit_reduced.fit_input_pod(self.task.pilot, self.task.scales, self.task.rng)

    @cached_property
    def solver(self) -> TunedSolver:
        """The cheapest that is more accurate than the error aimed at, however few it leaves."""
        survey, problem = self.task.pilot, self.task.pilot.problem
        # To the fno, one trajectory on two or three axes teaches as much as many on a line.
        gridded = (
            problem.settings.network in BACKBONES
            or self.input_pod[1].truncation_error > self.max_truncation_error
        )
        enough = 1000 if len(problem.domain.axes) == 1 else 100 if gridded else 500
        enough *= 8 if problem.domain.steady and not is_linear(problem) else 1
        schemes = [self.scheme, *[solvers.SPECTRAL] * (self.scheme is solvers.FEYNMAN_KAC)]
        tried = []
        for count, scheme in product((enough, _MIN_TRAJECTORIES), schemes):
            sharing = scheme.group_size(problem)
            tried.append(
                survey.tune(scheme, survey.target_rtol / 2, self._solver_budget / count, sharing)
            )
            if tried[-1].relative_error <= min(survey.effective_rtol, _MAX_TARGET_ERROR):
                return tried[-1]
        best = min(tried, key=lambda tuned: np.nan_to_num(tuned.relative_error, nan=np.inf))
        if not best.relative_error <= _MAX_TARGET_ERROR:
            found = f"are {best.relative_error:.0%} wrong" if best.stable else "are not stable"
            raise SolveError(
                f"The best targets that this budget buys {found}, so nothing was trained. Give "
                "more --seconds, or widen the problem's thinnest features."
            )
        return best

    @property
    def max_truncation_error(self) -> float:
        """What `reduced` may leave out of the inputs, before the fno is likely to do better."""
        survey, problem = self.task.pilot, self.task.pilot.problem
        hops = survey.discretisation.ndim == len(problem.domain.axes) and not problem.time_inputs
        return (
            max(survey.target_rtol, _FNO_RTOL) * (20 if problem.domain.steady else 1)
            if hops
            else np.inf
        )

    def affordable_count(self, frames: int) -> int:
        if earlier := self.task.saved_plan:
            return int(earlier.choices["targets"]["trajectories"])
        count = min(self._solver_budget / self.solver.cost, _MAX_SNAPSHOTS / max(frames, 4))
        return int(
            min(
                max(count, _MIN_TRAJECTORIES),
                max_trajectories_in_memory(self.task.pilot, frames + 1),
            )
        )

    @cached_property
    def reduced_count(self) -> int:
        problem, rank = self.task.pilot.problem, len(self.input_pod[1].modes)
        count = self.affordable_count(fit_reduced.snapshot_count(problem))
        # A few times as many solves as it has modes settle a linear map.
        settles = max(3 * rank, 512) * (
            1 + (8 if problem.domain.steady else 2) * len(problem.scalar_inputs)
        )
        return (
            min(count, settles)
            if is_linear(problem) and not discretise(problem).is_spectral
            else count
        )

    @cached_property
    def first_batch(self) -> TrainingSet:
        return self._solve_for_reduced(
            0 if self.task.user_data else min(self.reduced_count, _RANK_TRAJECTORIES)
        )

    def _solve_for_reduced(self, count: int) -> TrainingSet:
        problem = self.task.pilot.problem
        return self.solve(
            partial(fit_reduced.sample_times, problem), count, started=not problem.domain.steady
        )

    def solve_at_shared_times(self) -> TrainingSet:
        problem = self.task.pilot.problem
        domain = problem.domain
        times = np.unique(
            [
                *[domain.time.low] * (not domain.steady),
                *graded_times(problem, _SHARED_SNAPSHOTS, 0.5),
            ]
        )
        return self.solve(
            lambda rng: times,
            0 if self.task.user_data else self.affordable_count(len(times)),
            started=not domain.steady,
        )

    def solve(
        self, draw_times: Callable[[np.random.Generator], np.ndarray], count: int, started: bool
    ) -> TrainingSet:
        """Or else take the user's own, after the initial frame if they are to be `started`."""
        task, survey = self.task, self.task.pilot
        if own := task.user_data:
            first = np.concatenate(
                [own.inputs.initial(survey.shape)[:, None], own.solution.coefficients], axis=1
            )
            whole = SolvedBatch(
                own.inputs,
                np.append(survey.problem.domain.time.low, own.times),
                own.solution.with_coefficients(first),
            )
            return TrainingSet.from_batches([whole if started else own], survey, task.scales)
        quota = SampleQuota(
            count, _MIN_TRAJECTORIES, math.inf if task.saved_plan else task.budget.deadline(0.5)
        )
        return TrainingSet.from_batches(
            solve_family(survey, self.solver, lambda _, rng: draw_times(rng), quota, task.rng),
            survey,
            task.scales,
        )

    @cached_property
    def network_choice(self) -> tuple[str, str]:
        """Its name, and the reason."""
        if earlier := self.task.saved_plan:
            return earlier.choices["network"], earlier.choices["reason"]
        if asked := self.task.pilot.problem.settings.network:
            return asked, "it was asked for"
        survey = self.task.pilot
        if shocks.is_applicable(survey) and (modes := shocks.modes_needed(survey)) > _SHOCK_MODES:
            return shocks.NAME, f"the solutions steepen into shocks, which take {modes} modes"
        _, inputs = self.input_pod
        if inputs.truncation_error > self.max_truncation_error:
            return (
                "fno",
                f"{len(inputs.modes)} modes leave out {inputs.truncation_error:.2%} of the inputs",
            )
        outputs = fit_reduced.fit_solution_pod(self.task.pilot, self.first_batch)
        if outputs.truncation_error > 3 * self.max_truncation_error:
            return (
                "fno",
                f"{len(outputs.modes)} modes leave out {outputs.truncation_error:.2%} of the solutions",
            )
        return (
            "reduced",
            f"{len(inputs.modes)} modes hold the inputs, and {len(outputs.modes)} the solutions",
        )

    def data_summary(self, data: TrainingSet | None = None) -> dict[str, Any]:
        count = {"trajectories": len(data.times)} if data else {}
        own = self.task.pilot.problem.settings.solutions
        return {
            "grid": list(self.task.pilot.shape),
            "targets": count | ({"solver": None} if own else self.solver.summary()),
        }

    def preview(self) -> dict[str, Any]:
        return {
            "network": self.network_choice[0],
            "reason": self.network_choice[1],
        } | self.data_summary()

    def _restore_schedule(self, schedule: RolloutSchedule) -> RolloutSchedule:
        earlier = self.task.saved_plan
        return (
            replace(schedule, rollout_steps=earlier.backbone.rollout_steps) if earlier else schedule
        )

    def plan(self) -> OperatorPlan:
        task, (name, _), settings = self.task, self.network_choice, self.task.pilot.problem.settings
        if name == "reduced" or (settings.trunk == "pod" and settings.branch in (None, "mlp")):
            data = self.first_batch
            if not task.user_data and (more := self.reduced_count - len(data.times)) > 0:
                data += self._solve_for_reduced(more)
            plan = fit_reduced.plan(task, self.input_pod, data)
        elif name == "deeponet":
            data = self.solve_at_shared_times()
            modes = (
                fit_reduced.pod_trunk_modes(task.pilot, data) if settings.trunk == "pod" else None
            )
            plan = fit_snapshots.plan(task, *build_deeponet(task, modes), data)
        elif name == shocks.NAME:
            schedule = self._restore_schedule(shocks.rollout_schedule(task.pilot))
            count = self.affordable_count(schedule.snapshot_count)
            count = (
                count
                if task.saved_plan or shocks.needs_correction(task.pilot.problem)
                else min(count, _SHOCK_TRAJECTORIES)
            )
            data = self.solve(schedule.sample_times, 0 if task.user_data else count, started=True)
            plan = fit_snapshots.plan(
                task,
                *shocks.build_hopf_lax(
                    task, _aligned_rollout_steps(data.times[0], schedule.rollout_steps)
                ),
                data,
            )
        else:
            schedule = self._restore_schedule(choose_schedule(task.pilot))
            data = self.solve(
                schedule.sample_times,
                0 if task.user_data else self.affordable_count(schedule.snapshot_count),
                started=True,
            )
            plan = fit_snapshots.plan(
                task,
                *build_rollout(
                    task, name, _aligned_rollout_steps(data.times[0], schedule.rollout_steps)
                ),
                data,
            )
        return replace(plan, choices=self.preview() | plan.choices | self.data_summary(data))


def _aligned_rollout_steps(times: np.ndarray, wanted: int) -> int:
    """The most, up to those wanted, that have frames at the same places in each."""

    def repeats(hops: int) -> bool:
        each = (len(times) - 1) // hops
        return each * hops == len(times) - 1 and np.allclose(
            times[each:] - times[:-each], 1 / hops, atol=1e-5
        )

    return next((hops for hops in range(wanted, 1, -1) if repeats(hops)), 1)
