"""The one job that every method runs through: plan, train, estimate the error, and save.

It knows no solver. The method and the error estimator ask their context for what they need.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from kacflow.api.figures import DrawFigures, prepare_figures
from kacflow.api.results import result_in_users_terms
from kacflow.api.setup import TrainingSetup
from kacflow.api.sliders import sliders_of
from kacflow.defaults import training as defaults
from kacflow.defaults.estimators import FAILURE_THRESHOLD
from kacflow.estimators.estimator import ErrorEstimator, ErrorReport
from kacflow.methods.method import Plan
from kacflow.problem.hidden import as_stated
from kacflow.problem.physical_limits import limit_notes
from kacflow.problem.problem import Problem
from kacflow.report.page import render_report
from kacflow.report.words import percent
from kacflow.runs import checkpoint, folder
from kacflow.runs.checkpoint import Checkpoint
from kacflow.runs.writer import RunWriter
from kacflow.solvers.count import solves_so_far
from kacflow.solvers.fem.expandable import uses_few_solves
from kacflow.training import loop
from kacflow.training.budget import Budget
from kacflow.training.trainer import Trainer


@dataclass(frozen=True)
class Progress:
    """What training is doing.

    `error` is measured on held-out solutions, as a fraction of how the fields vary.
    """

    activity: str
    budget: Budget
    steps: int = 0
    error: float | None = None


def run_job(
    setup: TrainingSetup,
    estimator: ErrorEstimator[Any],
    writer: RunWriter | None,
    progress: Callable[[Progress], None],
) -> folder.Run:
    """Train with the setup's method, and return the run.

    Args:
        setup: The problem, method and budget.
        estimator: It validates during training, and states the error afterwards.
        writer: It saves the checkpoints and the run. None if this process saves nothing.
        progress: It is told of each activity and each validation.
    """
    problem, budget = setup.problem, setup.budget
    before = solves_so_far() - (setup.checkpoint.classical_solves if setup.checkpoint else 0)
    estimator.make_reference_data()
    plan = setup.method.make_plan(setup)
    validator = estimator.make_validator(plan)

    def report_progress(steps: int, error: float | None) -> None:
        progress(Progress("training", budget, steps, error))

    save_checkpoint = _checkpoint_saver(setup, plan, writer, before)
    with loop.defer_interrupts() as interrupted:
        progress(Progress("compiling", budget))
        first = _initial_state(setup, plan.trainer)
        callbacks = loop.Callbacks(report_progress, save_checkpoint, interrupted)
        last, status = loop.run_training(
            plan.trainer, first, budget, problem.settings.seed, validator, callbacks
        )
        progress(Progress("measuring the error", budget, last.steps))
        report = estimator.estimate(last.best_model)
        result = {"status": status, "method": setup.method.name} | report.to_result(problem)
        result |= {"limits": limits} if (limits := limit_notes(problem)) else {}
        result |= plan.choices | {"seed": problem.settings.seed}
        result |= {"steps": last.steps, "resumed_from_step": first.steps}
        result["classical_solves"] = solves_so_far() - before
        if failure := report.failure or _fit_failure(problem, report):
            result["failure"] = f"{failure} {_failure_advice(setup, last.steps, status)}"
        result = result_in_users_terms(result, problem)
        draw = prepare_figures(report.plot_data, problem, result)
        result["seconds"] = round(time.monotonic() - budget.start_time, 1)
        run = folder.Run(problem, report.components, result, dict)
        run = replace(run, views=cache(partial(_render_views, run, draw)))
        if writer:
            writer.save_run(run)
    return run


def _checkpoint_saver(
    setup: TrainingSetup, plan: Plan[Any], writer: RunWriter | None, solves_before: int
) -> Callable[[loop.TrainingState], None]:
    if writer is None:
        return lambda state: None
    unchanging = partial(
        Checkpoint,
        checkpoint.fingerprint(setup.problem),
        setup.problem.document.get("training", {}),
        setup.budget.work_budget,
        setup.planned_rtol,
        plan.saved,
    )
    return lambda state: writer.save_checkpoint(
        unchanging(state, classical_solves=solves_so_far() - solves_before)
    )


def _initial_state(setup: TrainingSetup, trainer: Trainer) -> loop.TrainingState:
    """Start afresh, carry on from the checkpoint, or warm-restart a run that had finished."""
    if setup.checkpoint is None:
        return loop.TrainingState.initial(trainer)
    saved, steps = setup.checkpoint.state, setup.budget.steps
    if saved.progress < 1 or (steps is not None and steps <= saved.steps):
        return saved
    state = trainer.resume_state(saved.state)
    return saved._replace(state=state, progress=defaults.WARM_RESTART_PROGRESS)


def _fit_failure(problem: Problem, report: ErrorReport) -> str | None:
    """Return a sentence, if some field's relative error is so large that the fit is useless."""
    errors = np.nan_to_num(report.relative_error, posinf=0).tolist()
    error, field = max(zip(errors, problem.fields, strict=False))
    if error <= FAILURE_THRESHOLD:
        return None
    return f"The fit failed: the error of {field} is {percent(error)} of how it varies."


def _failure_advice(setup: TrainingSetup, steps: int, status: str) -> str:
    """Say what to change after a failed fit."""
    settings = setup.problem.settings
    if status == "interrupted":
        return "Carry on with --resume."
    option = "--seconds" if setup.budget.steps is None else "--steps"
    if status == "converged" and uses_few_solves(setup.problem):
        return f"Give it several times the {option}, narrow the family, or try --method supervised."
    advice = f"It took {steps:,} steps. Give it several times the {option}"
    if settings.method or settings.network:
        advice += ", or leave the method and the network to the defaults"
    if setup.problem.random:
        return f"{advice}. A narrower or smoother family is also easier to learn."
    return f"{advice}. `kacflow check` says whether a classical solver applies."


def _render_views(run: folder.Run, draw: DrawFigures) -> dict[str, bytes]:
    figures = draw()
    page = render_report(as_stated(run.problem), run.result, figures, sliders_of(run))
    return {folder.PICTURE: figures.picture, folder.REPORT: page}
