"""Training: prepare a job, run the loop, measure the error, and save."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import jax

from kacflow import devices
from kacflow.api.arguments import ProblemLike, as_problem
from kacflow.api.hypercube_job import HypercubeJob
from kacflow.api.load import as_model
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.api.operator_job import OperatorJob
from kacflow.api.setup import TrainingSetup, fit_failure_message
from kacflow.api.solution_job import SolutionJob
from kacflow.data.pilot import Deadlines
from kacflow.errors import InputError, warn_failure
from kacflow.methods.method import OperatorMethod, SolutionMethod
from kacflow.problem.problem import Problem
from kacflow.report.page import ReportFigures, render_report
from kacflow.runs import checkpoint, folder
from kacflow.runs.checkpoint import Checkpoint
from kacflow.solvers.scheme import OutOfTimeError
from kacflow.training import loop
from kacflow.training.budget import Budget
from kacflow.training.trainer import Trainer

# Of the budget: for refining the first solves, and for all solves. Loading and compiling take
# what they take, so each has a least time too.
_DEADLINE_FRACTIONS, _MIN_SECONDS = (0.25, 0.8), (10.0, 16.0)
_WARM_RESTART_PROGRESS = 0.5  # the progress at which more training of a finished run starts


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
    resume: bool = False,
    progress: Callable[[Progress], None] = lambda progress: None,
    started: float | None = None,
) -> Model | OneSolution:
    """Train an operator or one solution, measure its error, and save any run folder `out`.

    The options override the problem's `[training]` table. `seconds` count from `started` on
    the monotonic clock, which is now by default. `model.result["status"]` says why it stopped.
    A fit that failed is kept too: it has `result["failure"]`, and warns with `FailureWarning`.
    With `resume`, training carries on from the checkpoint in `out`, if there is one.
    """
    started = time.monotonic() if started is None else started
    options = {"seconds": seconds, "steps": steps, "tolerance": tolerance}
    options |= {"method": method, "network": network, "seed": seed}
    problem = _with_options(as_problem(problem), options)
    run = None if out is None else Path(out)
    if resume and (run is None or overwrite):
        raise InputError("To resume, name the run folder, and do not overwrite it.")
    if run is not None:
        folder.check_inputs_survive(run, problem, resume)
    written = run if devices.is_main_process() else None
    with folder.claimed(written, overwrite or resume) if written else nullcontext():
        problem, resumed = _load_checkpoint(problem, run) if run and resume else (problem, None)
        model = _run_training(TrainingSetup.of(problem, started, resumed), written, progress)
    if "failure" in model.result:
        warn_failure(model.result["failure"])
    return model


def _load_checkpoint(problem: Problem, run: Path) -> tuple[Problem, Checkpoint | None]:
    """With the run's own settings for those that were left out."""
    differences: list[str] = []
    for saved in checkpoint.load(run):
        completed = _with_options(problem, _inherited_settings(problem, saved))
        if not (differences := saved.differences(completed)):
            return completed, saved
    if differences:
        raise InputError(
            f"Cannot resume {run}: it was trained with a different {differences[0]}. Give the same "
            "problem and options, or start again with --overwrite."
        )
    return problem, None


def _run_training(
    setup: TrainingSetup, out: Path | None, progress: Callable[[Progress], None]
) -> Model | OneSolution:
    problem, budget = setup.problem, setup.budget
    setup = replace(setup, deadlines=_deadlines(budget))
    try:
        job = _make_job(setup, lambda activity: progress(Progress(activity, budget)))
    except OutOfTimeError:
        raise InputError(
            f"{budget.seconds:g} seconds are too few: the solves that come before training took "
            f"them all. Try --seconds {max(60, 4 * budget.seconds):.0f}."
        ) from None
    training = problem.document.get("training", {})
    fingerprint = checkpoint.fingerprint(problem)

    def save(record: loop.TrainingState) -> None:
        if out is not None:
            planned = budget.work_budget, setup.planned_tolerance, job.saved_plan
            checkpoint.save(Checkpoint(fingerprint, training, *planned, record), out)

    def report(steps: int, error: float | None) -> None:
        progress(Progress("training", budget, steps, error))

    with loop.defer_interrupts() as interrupted:
        progress(Progress("compiling", budget))
        first = _initial_training_state(setup, job.trainer)
        listeners = loop.Callbacks(report, save, interrupted)
        record, status = loop.run_training(
            job.trainer, first, budget, problem.settings.seed, job.validator, listeners
        )
        progress(Progress("measuring the error", budget, record.steps))
        parts, findings, exhibits = job.finish(record.best_model)
        result: dict[str, Any] = {"status": status, "method": setup.method.name} | findings
        result |= {
            "seed": problem.settings.seed,
            "steps": record.steps,
            "resumed_from_step": first.steps,
        }
        if failure := result.get("failure") or fit_failure_message(problem, result["error_share"]):
            result["failure"] = f"{failure} {_failure_advice(setup, record.steps, status)}".strip()
        result["seconds"] = round(time.monotonic() - budget.start_time, 1)
        run = folder.Run(
            problem, parts, result, cache(lambda: _report_files(problem, result, exhibits()))
        )
        if out is not None:
            folder.save(run, out, trained_here=True)
    return as_model(run)


def _deadlines(budget: Budget) -> Deadlines:
    """Several processes must all choose alike, so their clocks take no part."""
    if jax.process_count() > 1:
        return Deadlines()
    pairs = zip(_DEADLINE_FRACTIONS, _MIN_SECONDS, strict=True)
    return Deadlines(
        *(max(budget.deadline(share), budget.start_time + least) for share, least in pairs)
    )


def _failure_advice(setup: TrainingSetup, steps: int, status: str) -> str:
    """What to change after a failed fit."""
    settings = setup.problem.settings
    if status == "interrupted":
        return "Carry on with --resume."
    longer = "--seconds" if setup.budget.steps is None else "--steps"
    advice = f"It took {steps:,} steps. Give it several times the {longer}"
    if settings.method or settings.network:
        advice += ", or leave the method and the network to the defaults"
    if setup.problem.random:
        return f"{advice}. A narrower or smoother family is also easier to learn."
    return f"{advice}. `kacflow check` says whether a classical solver applies."


def _report_files(
    problem: Problem, result: dict[str, Any], exhibits: ReportFigures
) -> dict[str, bytes]:
    return {
        folder.PICTURE: exhibits.picture,
        folder.REPORT: render_report(problem, result, exhibits),
    }


def _initial_training_state(setup: TrainingSetup, stage: Trainer) -> loop.TrainingState:
    if setup.checkpoint is None:
        return loop.TrainingState.initial(stage)
    record, steps = setup.checkpoint.state, setup.budget.steps
    if record.progress < 1 or (steps is not None and steps <= record.steps):
        return record
    return record._replace(state=stage.resume_state(record.state), progress=_WARM_RESTART_PROGRESS)


def _make_job(
    setup: TrainingSetup, announce: Callable[[str], None]
) -> OperatorJob | SolutionJob | HypercubeJob:
    if isinstance(setup.method, SolutionMethod):
        return SolutionJob(setup, setup.method, announce)
    if isinstance(setup.method, OperatorMethod):
        return OperatorJob(setup, setup.method, announce)
    return HypercubeJob(setup, announce)


def _inherited_settings(problem: Problem, resumed: Checkpoint) -> dict[str, Any]:
    """The settings that the run had, and that were not given again."""
    given = set(problem.document.get("training", {}))
    given |= {"seconds", "steps"} if given & {"seconds", "steps"} else set()
    return {key: value for key, value in resumed.settings.items() if key not in given}


def _with_options(problem: Problem, options: dict[str, Any]) -> Problem:
    given = {key: value for key, value in options.items() if value is not None}
    training = dict(problem.document.get("training", {}))
    if given.keys() & {"seconds", "steps"}:  # either replaces the problem's own budget
        training = {k: value for k, value in training.items() if k not in ("seconds", "steps")}
    return problem.with_changes({"training": training | given}) if given else problem
