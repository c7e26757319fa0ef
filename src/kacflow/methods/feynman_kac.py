"""Training by the Feynman-Kac formula, with no data from the user.

The targets are the Feynman-Kac step, applied repeatedly to fresh draws from the problem's own
family. So this is regression on a solver's output, and the solver is made for large steps. Between
walls the step needs sampled particles, and finite elements reach the same targets far sooner.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from kacflow import solvers
from kacflow.errors import InputError, SolveError
from kacflow.methods import fit_fno, fit_reduced
from kacflow.methods.fit_reduced import Compression
from kacflow.methods.hops import choose_schedule
from kacflow.methods.method import OperatorMethod, Plan
from kacflow.methods.trajectories import TrainingSet, most_in_memory
from kacflow.model.scales import Scales
from kacflow.problem.forms import feynman_kac_forms
from kacflow.problem.problem import Problem
from kacflow.problem.traits import is_linear, needs_elements
from kacflow.solvers.bulk import Quota, solve_family
from kacflow.solvers.family import check_family
from kacflow.solvers.survey import Survey, Tuned
from kacflow.training.budget import Budget

_TARGET_SHARE = 0.15  # of the effort
_FNO_REACH = 1.5e-3
_FEWEST_TRAJECTORIES = 16
_RANK_TRAJECTORIES = 256
_MOST_TRAJECTORIES = 8192


def _check(problem: Problem) -> None:
    if not needs_elements(problem):
        feynman_kac_forms(problem)
    check_family(problem)
    if problem.observations:
        raise InputError("Observations belong to one solution, and an operator would ignore them.")
    if problem.domain.steady:
        raise InputError(
            "The problem is steady, and operators are trained only for problems in time. Give "
            "domain.t, or solve it with `kacflow simulate`."
        )
    if problem.settings.network == "fno" and problem.domain.region:
        raise InputError("The fno network needs a box with no holes. Use --network reduced.")
    if not problem.random:
        raise InputError(
            "Nothing in the problem is random, so there is no operator to train. Make an initial "
            "value or a parameter random, or get the one solution with --method pinn."
        )


@dataclass(frozen=True, eq=False)
class _Planner:
    """Works out each choice when it is first needed, so that `check` pays only for its own."""

    survey: Survey
    budget: Budget
    rng: np.random.Generator

    @cached_property
    def scales(self) -> Scales:
        survey = self.survey
        initial = survey.inputs.initial(survey.shape)[:, None]
        solutions = np.concatenate(
            [initial, survey.space.sample(survey.best.values, survey.shape)], 1
        )
        return Scales.fit(survey.problem, survey.inputs.channels(survey.shape), solutions)

    @cached_property
    def inputs(self) -> tuple[np.ndarray, Compression]:
        return fit_reduced.compress_inputs(self.survey, self.scales, self.rng)

    @cached_property
    def solver(self) -> Tuned:
        # To the fno, one trajectory on two or three axes teaches as much as many on a line.
        problem = self.survey.problem
        gridded = problem.settings.network == "fno" or self.inputs[1].lost > self.allowed_loss
        enough = 1000 if len(problem.domain.axes) == 1 else 100 if gridded else 500
        most_cost = _TARGET_SHARE * self.budget.effort / enough
        wanted = self.survey.reach / 2
        first = solvers.FEM if needs_elements(problem) else solvers.FEYNMAN_KAC
        tuned = self.survey.tune(first, wanted, most_cost, first.sharing(problem))
        # Second order can be too dear, as for stiff sources.
        if first is solvers.FEYNMAN_KAC and not tuned.share <= 3 * wanted:
            other = self.survey.tune(solvers.SPECTRAL, wanted, max(most_cost, tuned.cost))
            if not tuned.stable or (other.share < tuned.share / 2 and other.cost <= most_cost):
                tuned = other
        if not tuned.stable:
            raise SolveError("No solver finds a stable resolution for this problem.")
        return tuned

    @property
    def allowed_loss(self) -> float:
        """What `reduced` may leave out of the inputs, before the fno is likely to do better."""
        on_a_grid = self.survey.space.dimensions == len(self.survey.problem.domain.axes)
        return max(self.survey.reach, _FNO_REACH) if on_a_grid else np.inf

    @cached_property
    def affordable(self) -> int:
        count = int(_TARGET_SHARE * self.budget.effort / self.solver.cost)
        return int(np.clip(count, _FEWEST_TRAJECTORIES, _MOST_TRAJECTORIES))

    @cached_property
    def reduced_count(self) -> int:
        problem, rank = self.survey.problem, len(self.inputs[1].modes)
        count = min(self.affordable, most_in_memory(self.survey, fit_reduced.FRAMES))
        # A few times as many solves as it has modes settle a linear map.
        settles = max(3 * rank, 512) * (1 + 2 * len(problem.numbers))
        return min(count, settles) if is_linear(problem) and needs_elements(problem) else count

    @cached_property
    def first_solutions(self) -> TrainingSet:
        return self.solve_for_reduced(min(self.reduced_count, _RANK_TRAJECTORIES))

    def solve_for_reduced(self, count: int) -> TrainingSet:
        return self.solve(partial(fit_reduced.draw_times, self.survey.problem.domain.time), count)

    def solve(
        self, draw_times: Callable[[np.random.Generator], np.ndarray], count: int
    ) -> TrainingSet:
        quota = Quota(count, _FEWEST_TRAJECTORIES, self.budget.deadline(0.5))
        batches = solve_family(self.survey, self.solver, draw_times, quota, self.rng)
        return TrainingSet.collect(batches, self.survey, self.scales)

    @cached_property
    def network(self) -> tuple[str, str]:
        """Its name, and the reason."""
        if asked := self.survey.problem.settings.network:
            return asked, "it was asked for"
        _, inputs = self.inputs
        if inputs.lost > self.allowed_loss:
            return "fno", f"{len(inputs.modes)} modes leave out {inputs.lost:.2%} of the inputs"
        outputs = fit_reduced.compress_solutions(self.survey, self.first_solutions)
        if outputs.lost > 3 * self.allowed_loss:
            return (
                "fno",
                f"{len(outputs.modes)} modes leave out {outputs.lost:.2%} of the solutions",
            )
        ranks = f"{len(inputs.modes)} modes hold the inputs, and {len(outputs.modes)} the solutions"
        return "reduced", ranks

    def preview(self) -> dict[str, Any]:
        name, reason = self.network
        grid, targets = list(self.survey.shape), self.solver.summary()
        return {"network": name, "reason": reason, "grid": grid, "targets": targets}

    def plan(self) -> Plan:
        survey, effort, preview = self.survey, self.budget.effort, self.preview()
        if preview["network"] == "reduced":
            data = self.first_solutions
            if (more := self.reduced_count - len(data.times)) > 0:
                data += self.solve_for_reduced(more)
            plan = fit_reduced.plan(survey, self.scales, self.inputs, data, effort, self.rng)
        else:
            schedule = choose_schedule(survey)
            count = min(self.affordable, most_in_memory(survey, schedule.frames))
            data = self.solve(schedule.draw_times, count)
            plan = fit_fno.plan(survey, self.scales, schedule, data, effort, self.rng)
        targets = {"trajectories": len(data.times), **self.solver.summary()}
        return replace(plan, choices=preview | plan.choices | {"targets": targets})


FEYNMAN_KAC = OperatorMethod(
    name="feynman-kac",
    networks=("reduced", "fno"),
    settings=("modes", "hops"),
    step_seconds=0.01,
    check=_check,
    preview=lambda survey, budget, rng: _Planner(survey, budget, rng).preview(),
    plan=lambda survey, budget, rng: _Planner(survey, budget, rng).plan(),
)
