"""Regression on solutions: choosing the solver that makes them, and the network."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np

from kacflow import solvers
from kacflow.errors import InputError, SolveError
from kacflow.methods import fit_frames, fit_reduced, shocks
from kacflow.methods.cores import BACKBONES, check_network, deeponet_core, hopping_core
from kacflow.methods.fit_reduced import Compression
from kacflow.methods.hops import Schedule, choose_schedule
from kacflow.methods.method import Plan, Task
from kacflow.methods.trajectories import TrainingSet, most_in_memory
from kacflow.problem.hypercube import refuse_hypercube
from kacflow.problem.problem import Problem
from kacflow.problem.traits import is_linear
from kacflow.solvers.bulk import Quota, Solved, solve_family
from kacflow.solvers.family import check_family
from kacflow.solvers.frames import graded_times
from kacflow.solvers.scheme import Scheme
from kacflow.solvers.survey import Tuned
from kacflow.space.choice import uses_elements
from kacflow.space.features import refuse_hidden_jumps

NETWORKS = ("reduced", *BACKBONES, shocks.NAME, "deeponet")
SETTINGS = ("modes", "hops", "branch", "trunk", "derivative_weight")
_FNO_REACH = 1.5e-3
_FEWEST_TRAJECTORIES = 16
_WORST_TARGETS = 0.05  # of how the fields vary
_SHOCK_TRAJECTORIES = 96
_SHOCK_MODES = 96  # with which `reduced` would still hold the solutions
_RANK_TRAJECTORIES = 256
_MOST_FRAMES = 8192 * fit_reduced.FRAMES
_SHARED_FRAMES = 33


def check_is_a_family(problem: Problem) -> None:
    refuse_hypercube(problem)
    if not problem.random:
        raise InputError(
            "Nothing in the problem is random, so there is no operator to train. Make an initial "
            "value or a parameter random, or get the one solution with --method pinn."
        )


def check_operator(problem: Problem, network: str | None, instead: str) -> None:
    """What every method for operators needs."""
    check_is_a_family(problem)
    solvers.default_scheme(problem).check(problem)
    check_family(problem)
    refuse_hidden_jumps(problem)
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
class Targets:
    """Works out each choice when it is first needed, so that `check` pays only for its own."""

    task: Task
    scheme: Scheme

    @property
    def _effort(self) -> float:
        """A steady solve gives one frame, so it takes many more of them."""
        return self.task.budget.effort * (0.3 if self.task.survey.problem.domain.steady else 0.15)

    @cached_property
    def inputs(self) -> tuple[np.ndarray, Compression]:
        return fit_reduced.compress_inputs(self.task.survey, self.task.scales, self.task.rng)

    @cached_property
    def solver(self) -> Tuned:
        """The cheapest that is more accurate than the error aimed at, however few it leaves."""
        survey, problem = self.task.survey, self.task.survey.problem
        # To the fno, one trajectory on two or three axes teaches as much as many on a line.
        gridded = problem.settings.network in BACKBONES or self.inputs[1].lost > self.allowed_loss
        enough = 1000 if len(problem.domain.axes) == 1 else 100 if gridded else 500
        enough *= 8 if problem.domain.steady and not is_linear(problem) else 1
        schemes = [self.scheme, *[solvers.SPECTRAL] * (self.scheme is solvers.FEYNMAN_KAC)]
        tried = []
        for count, scheme in product((enough, _FEWEST_TRAJECTORIES), schemes):
            sharing = scheme.sharing(problem)
            tried.append(survey.tune(scheme, survey.reach / 2, self._effort / count, sharing))
            if tried[-1].share <= min(survey.aim, _WORST_TARGETS):
                return tried[-1]
        best = min(tried, key=lambda tuned: np.nan_to_num(tuned.share, nan=np.inf))
        if not best.share <= _WORST_TARGETS:
            found = f"are {best.share:.0%} wrong" if best.stable else "are not stable"
            raise SolveError(
                f"The best targets that this budget buys {found}, so nothing was trained. Give "
                "more --seconds, or widen the problem's thinnest features."
            )
        return best

    @property
    def allowed_loss(self) -> float:
        """What `reduced` may leave out of the inputs, before the fno is likely to do better."""
        survey, problem = self.task.survey, self.task.survey.problem
        hops = survey.space.dimensions == len(problem.domain.axes) and not problem.histories
        return (
            max(survey.reach, _FNO_REACH) * (20 if problem.domain.steady else 1) if hops else np.inf
        )

    def affordable(self, frames: int) -> int:
        if earlier := self.task.earlier:
            return int(earlier.choices["targets"]["trajectories"])
        count = min(self._effort / self.solver.cost, _MOST_FRAMES / max(frames, 4))
        return int(
            min(max(count, _FEWEST_TRAJECTORIES), most_in_memory(self.task.survey, frames + 1))
        )

    @cached_property
    def reduced_count(self) -> int:
        problem, rank = self.task.survey.problem, len(self.inputs[1].modes)
        count = self.affordable(fit_reduced.frame_count(problem))
        # A few times as many solves as it has modes settle a linear map.
        settles = max(3 * rank, 512) * (
            1 + (8 if problem.domain.steady else 2) * len(problem.numbers)
        )
        return min(count, settles) if is_linear(problem) and uses_elements(problem) else count

    @cached_property
    def first_solutions(self) -> TrainingSet:
        return self._for_reduced(
            0 if self.task.own else min(self.reduced_count, _RANK_TRAJECTORIES)
        )

    def _for_reduced(self, count: int) -> TrainingSet:
        problem = self.task.survey.problem
        return self.solve(
            partial(fit_reduced.draw_times, problem), count, started=not problem.domain.steady
        )

    def at_shared_times(self) -> TrainingSet:
        problem = self.task.survey.problem
        domain = problem.domain
        times = np.unique(
            [*[domain.time.low] * (not domain.steady), *graded_times(problem, _SHARED_FRAMES, 0.5)]
        )
        return self.solve(
            lambda rng: times,
            0 if self.task.own else self.affordable(len(times)),
            started=not domain.steady,
        )

    def solve(
        self, draw_times: Callable[[np.random.Generator], np.ndarray], count: int, started: bool
    ) -> TrainingSet:
        """Or else take the user's own, after the initial frame if they are to be `started`."""
        task, survey = self.task, self.task.survey
        if own := task.own:
            first = np.concatenate([own.inputs.initial(survey.shape)[:, None], own.values], axis=1)
            whole = Solved(own.inputs, np.append(survey.problem.domain.time.low, own.times), first)
            return TrainingSet.collect([whole if started else own], survey, task.scales)
        quota = Quota(
            count, _FEWEST_TRAJECTORIES, math.inf if task.earlier else task.budget.deadline(0.5)
        )
        return TrainingSet.collect(
            solve_family(survey, self.solver, lambda _, rng: draw_times(rng), quota, task.rng),
            survey,
            task.scales,
        )

    @cached_property
    def network(self) -> tuple[str, str]:
        """Its name, and the reason."""
        if earlier := self.task.earlier:
            return earlier.choices["network"], earlier.choices["reason"]
        if asked := self.task.survey.problem.settings.network:
            return asked, "it was asked for"
        survey = self.task.survey
        if shocks.suits(survey) and (modes := shocks.modes_needed(survey)) > _SHOCK_MODES:
            return shocks.NAME, f"the solutions steepen into shocks, which take {modes} modes"
        _, inputs = self.inputs
        if inputs.lost > self.allowed_loss:
            return "fno", f"{len(inputs.modes)} modes leave out {inputs.lost:.2%} of the inputs"
        outputs = fit_reduced.compress_solutions(self.task.survey, self.first_solutions)
        if outputs.lost > 3 * self.allowed_loss:
            return (
                "fno",
                f"{len(outputs.modes)} modes leave out {outputs.lost:.2%} of the solutions",
            )
        return (
            "reduced",
            f"{len(inputs.modes)} modes hold the inputs, and {len(outputs.modes)} the solutions",
        )

    def origin(self, data: TrainingSet | None = None) -> dict[str, Any]:
        count = {"trajectories": len(data.times)} if data else {}
        own = self.task.survey.problem.settings.solutions
        return {
            "grid": list(self.task.survey.shape),
            "targets": count | ({"solver": None} if own else self.solver.summary()),
        }

    def preview(self) -> dict[str, Any]:
        return {"network": self.network[0], "reason": self.network[1]} | self.origin()

    def _as_before(self, schedule: Schedule) -> Schedule:
        earlier = self.task.earlier
        return replace(schedule, hops=earlier.core.hops) if earlier else schedule

    def plan(self) -> Plan:
        task, (name, _), settings = self.task, self.network, self.task.survey.problem.settings
        if name == "reduced" or (settings.trunk == "pod" and settings.branch in (None, "mlp")):
            data = self.first_solutions
            if not task.own and (more := self.reduced_count - len(data.times)) > 0:
                data += self._for_reduced(more)
            plan = fit_reduced.plan(task, self.inputs, data)
        elif name == "deeponet":
            data = self.at_shared_times()
            modes = fit_reduced.trunk_modes(task.survey, data) if settings.trunk == "pod" else None
            plan = fit_frames.plan(task, *deeponet_core(task, modes), data)
        elif name == shocks.NAME:
            schedule = self._as_before(shocks.schedule(task.survey))
            count = self.affordable(schedule.frames)
            count = (
                count
                if task.earlier or shocks.needs_correction(task.survey.problem)
                else min(count, _SHOCK_TRAJECTORIES)
            )
            data = self.solve(schedule.draw_times, 0 if task.own else count, started=True)
            plan = fit_frames.plan(
                task, *shocks.core(task, _hops_of(data.times[0], schedule.hops)), data
            )
        else:
            schedule = self._as_before(choose_schedule(task.survey))
            data = self.solve(
                schedule.draw_times,
                0 if task.own else self.affordable(schedule.frames),
                started=True,
            )
            plan = fit_frames.plan(
                task, *hopping_core(task, name, _hops_of(data.times[0], schedule.hops)), data
            )
        return replace(plan, choices=self.preview() | plan.choices | self.origin(data))


def _hops_of(times: np.ndarray, wanted: int) -> int:
    """The most, up to those wanted, that have frames at the same places in each."""

    def repeats(hops: int) -> bool:
        each = (len(times) - 1) // hops
        return each * hops == len(times) - 1 and np.allclose(
            times[each:] - times[:-each], 1 / hops, atol=1e-5
        )

    return next((hops for hops in range(wanted, 1, -1) if repeats(hops)), 1)
