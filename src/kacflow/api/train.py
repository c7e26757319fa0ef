"""Training: prepare a job, run the loop, measure the error, and save."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kacflow.api.arguments import ProblemLike, as_problem
from kacflow.api.load import as_model
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.api.operator_job import OperatorJob
from kacflow.api.setup import Setup
from kacflow.api.solution_job import SolutionJob
from kacflow.methods.method import OperatorMethod, SolutionMethod
from kacflow.problem.problem import Problem
from kacflow.runs import folder
from kacflow.training import loop
from kacflow.training.budget import Budget


@dataclass(frozen=True)
class Progress:
    """`error` is measured on held-out solutions, as a share of how the fields vary."""

    activity: str
    budget: Budget
    steps: int = 0
    error: float | None = None


def train(
    problem: ProblemLike,
    out: str | Path | None = None,
    *,
    seconds: float | None = None,
    steps: int | None = None,
    tolerance: str | float | None = None,
    method: str | None = None,
    network: str | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    progress: Callable[[Progress], None] = lambda progress: None,
    started: float | None = None,
) -> Model | OneSolution:
    """Train an operator or one solution, measure its error, and save any run folder `out`.

    The options override the problem's `[training]` table. `seconds` count from `started` on
    the monotonic clock, which is now by default. `model.result["status"]` says why it stopped.
    """
    started = time.monotonic() if started is None else started
    options = {"seconds": seconds, "steps": steps, "tolerance": tolerance}
    options |= {"method": method, "network": network, "seed": seed}
    setup = Setup.of(_with_options(as_problem(problem), options), started)
    problem, budget = setup.problem, setup.budget
    if out is not None:
        folder.check_destination(Path(out), overwrite)

    job = _job(setup, lambda activity: progress(Progress(activity, budget)))
    with loop.deferring_interrupt() as interrupted:
        progress(Progress("compiling", budget))
        outcome = loop.run(
            job.stage,
            budget,
            problem.settings.seed,
            job.judge,
            lambda steps, error: progress(Progress("training", budget, steps, error)),
            interrupted,
        )
        progress(Progress("measuring the error", budget, outcome.steps))
        run = job.finish(outcome.model)
        result = {"status": outcome.status, "method": setup.method.name} | run.result
        result |= {"seed": problem.settings.seed, "steps": outcome.steps}
        model = as_model(
            replace(run, result=result | {"seconds": round(time.monotonic() - started, 1)})
        )
        if out is not None:
            model.save(out, overwrite=overwrite)
    return model


def _job(setup: Setup, announce: Callable[[str], None]) -> OperatorJob | SolutionJob:
    if isinstance(setup.method, SolutionMethod):
        return SolutionJob(setup, setup.method, announce)
    assert isinstance(setup.method, OperatorMethod)
    return OperatorJob(setup, setup.method, announce)


def _with_options(problem: Problem, options: dict[str, Any]) -> Problem:
    given = {key: value for key, value in options.items() if value is not None}
    training = dict(problem.document.get("training", {}))
    if given.keys() & {"seconds", "steps"}:  # either replaces the problem's own budget
        training = {k: value for k, value in training.items() if k not in ("seconds", "steps")}
    return problem.with_changes({"training": training | given}) if given else problem
