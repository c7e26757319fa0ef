"""One fit to several experiments: a physics-informed network for each, with shared unknowns."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax

from kacflow.errors import InputError
from kacflow.methods import select_method
from kacflow.methods.collocation.joint import JointProblem, JointTrainer
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.solution_plan import SolutionPlan
from kacflow.methods.collocation.trainer import CollocationTrainer
from kacflow.methods.collocation.well_posed import is_determined
from kacflow.methods.context import SavedPlan, TrainingContext
from kacflow.methods.method import Method, Plan
from kacflow.methods.solutions.pinn import PINN
from kacflow.problem.checks import check_mesh_groups
from kacflow.problem.experiments import in_experiment
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget


class PlannedExperiments(NamedTuple):
    """The experiments' residuals, a plan for each, and each one's share of the budget."""

    joint: JointProblem
    plans: list[SolutionPlan]
    budget: Budget


@dataclass(frozen=True)
class JointMethod(Method):
    """`pinn`, for a problem with experiments."""

    estimator: ClassVar[str] = "joint"

    def make_plan(self, context: TrainingContext) -> Plan[PlannedExperiments]:
        """Formulate each experiment as the run first did, and plan a network for it."""
        if jax.process_count() > 1:
            raise InputError("Experiments are fitted on one machine. Leave out --coordinator.")
        context.announce("finding the experiments' scales")
        problem, saved = context.problem, context.saved_plan
        revision = saved.choices["revision"] if saved else CollocationProblem.revision
        formulations = {name: _formulate(problem, name, revision) for name in problem.experiments}
        joint = JointProblem.create(problem, formulations)
        share = context.budget.work_budget / len(formulations)
        budget, rng = replace(context.budget, saved_work_budget=share), context.rng("method")
        plans = [PINN.plan(formulation, budget, rng) for formulation in joint.formulations]
        trainers = [plan.trainer for plan in plans if isinstance(plan.trainer, CollocationTrainer)]
        choices: dict[str, Any] = plans[0].choices | {
            key: sum(plan.choices[key] for plan in plans) for key in ("weights", "points")
        }
        return Plan(
            JointTrainer(joint, trainers),
            PlannedExperiments(joint, plans, budget),
            choices | {"networks": len(plans)},
            SavedPlan(None, {"revision": revision}),
        )


def _formulate(problem: Problem, name: str, revision: int) -> CollocationProblem:
    try:
        formulation = CollocationProblem(problem.experiments[name])
        formulation.revision = revision
        formulation.scales  # noqa: B018 (measuring them refuses an unstable problem)
    except InputError as fault:
        raise in_experiment(name, fault) from None
    return formulation


def _check(problem: Problem) -> None:
    """Raise `InputError` unless the experiments can be fitted together."""
    settings = problem.settings
    if problem.random:
        raise InputError(
            f"Experiments are fitted with nothing random, and '{next(iter(problem.random))}' is. "
            "Give it a value, or train a surrogate for one experiment with --experiment NAME."
        )
    if not problem.unknowns:
        raise InputError(
            "The experiments have no unknown to fit. Train one of them, with --experiment NAME."
        )
    for key, allowed in (
        ("method", (PINN.name,)),
        ("network", ("mlp", "divergence-free")),
        ("optimiser", ("levenberg-marquardt",)),
    ):
        if getattr(settings, key) not in (None, *allowed):
            raise InputError(f"Experiments are fitted with the {key} {' or '.join(allowed)} only.")
    for name, experiment in problem.experiments.items():
        try:
            _check_experiment(experiment)
        except InputError as fault:
            raise in_experiment(name, fault) from None


def _check_experiment(problem: Problem) -> None:
    if problem.domain.is_hypercube:
        raise InputError("A domain with dimensions cannot be fitted to observations.")
    if not problem.unknowns:
        raise InputError("Nothing is unknown, so it has no part in the fit. Remove it.")
    check_mesh_groups(problem)
    select_method(problem)
    if not is_determined(problem):
        raise InputError(
            "Readings cannot stand in for its conditions in a fit of several experiments. Give "
            'each condition, with an unknown for what is missing: {unknown = 0, of = ["t"]}.'
        )


def select_joint_method(problem: Problem) -> JointMethod:
    """Return the method for a problem with experiments, each of which a step has to train.

    Raises:
        InputError: They cannot be fitted together, or not with the problem's settings.
    """
    _check(problem)
    step_seconds = PINN.step_seconds * len(problem.experiments)
    return JointMethod(PINN.name, PINN.networks, PINN.settings, step_seconds, _check)
