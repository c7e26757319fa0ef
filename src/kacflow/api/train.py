"""The `train` verb: settle the options and the run folder, and run the job."""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from kacflow import devices
from kacflow.api.arguments import ProblemLike, as_problem
from kacflow.api.job import Progress, run_job
from kacflow.api.load import as_model
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.api.setup import TrainingSetup
from kacflow.data.pilot import Deadlines
from kacflow.defaults import pilot as defaults
from kacflow.errors import InputError, warn_failure
from kacflow.estimators.registry import ESTIMATORS
from kacflow.methods import default_method
from kacflow.problem.forms.lowering import lowered
from kacflow.problem.problem import Problem
from kacflow.runs import checkpoint, folder
from kacflow.runs.checkpoint import Checkpoint
from kacflow.runs.store import FolderStore
from kacflow.runs.writer import RunWriter
from kacflow.solvers.fem.expandable import uses_few_solves
from kacflow.solvers.scheme import OutOfTimeError
from kacflow.spaces.choice import restore_discretisation
from kacflow.training.budget import Budget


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

    The options override the problem's `[training]` table. Whatever is left out there too follows
    from the problem.

    Args:
        problem: A `Problem`, the path of a problem file, or a bundled example's name.
        out: The run folder to write. With None, nothing is saved.
        seconds: The budget for the whole call. The default is 60.
        steps: A budget of optimiser steps instead, with which a seed repeats the result.
        tolerance: The error at which to stop: relative, as `"1%"` or `0.01`, or in a field's
            units, as `"T=0.5"`.
        method: The name of the training method.
        network: The name of the network.
        seed: The seed of every random choice. The default is 0.
        overwrite: Whether to replace an earlier run in `out`.
        resume: Whether to carry on from the checkpoint in `out`, with the solves stored there.
        progress: Called with each activity and each validation.
        started: When `seconds` count from, on the monotonic clock. The default is now.

    Returns:
        A `Model` if anything in the problem is random, and otherwise a `OneSolution`. Its
            `result["status"]` says why training stopped. A fit that failed is returned too: it has
            `result["failure"]`, and warns with `FailureWarning`.

    Raises:
        InputError: If the problem, an option or the folder cannot be used.
        SolveError: If the problem has no solution, or it blows up.
    """
    started = time.monotonic() if started is None else started
    options = {"seconds": seconds, "steps": steps, "tolerance": tolerance}
    options |= {"method": method, "network": network, "seed": seed}
    problem = _with_options(as_problem(problem), options)
    problem = lowered(problem) if problem.random else problem
    run = None if out is None else Path(out)
    if resume and (run is None or overwrite):
        raise InputError("To resume, name the run folder, and do not overwrite it.")
    if run is not None:
        folder.check_inputs_survive(run, problem, resume)
    written = run if devices.is_main_process() else None
    with folder.claimed(written, overwrite or resume) if written else nullcontext():
        problem, resumed = _load_checkpoint(problem, run) if run and resume else (problem, None)
        setup = TrainingSetup.of(problem, started, resumed)
        model = as_model(_run(setup, run, resume, progress))
    if "failure" in model.result:
        warn_failure(model.result["failure"])
    return model


def _load_checkpoint(problem: Problem, run: Path) -> tuple[Problem, Checkpoint | None]:
    """Return the run's checkpoint, and the problem with its settings for those left out."""
    differences: list[str] = []
    for saved in checkpoint.load(run):
        completed = _with_options(problem, _inherited_settings(problem, saved))
        completed = lowered(completed) if completed.random else completed
        if not (differences := saved.differences(completed)):
            _restore_mesh(completed, saved, run)
            return completed, saved
    if differences:
        raise InputError(
            f"Cannot resume {run}: it was trained with a different {differences[0]}. Give the same "
            "problem and options, or start again with --overwrite."
        )
    return problem, None


def _restore_mesh(problem: Problem, saved: Checkpoint, run: Path) -> None:
    """Carry on with a finished run's own mesh, which this release's mesher may not make again."""
    if problem.random and len(problem.domain.axes) > 1 and folder.is_finished(run):
        with suppress(InputError):  # the checkpoint does not need the model to be sound
            finished = folder.load(run)
            layout = finished.components.get("layout")
            if layout and layout[0].ndim > 1 and not saved.differences(finished.problem):
                restore_discretisation(problem, layout)


def _run(
    setup: TrainingSetup, run: Path | None, resume: bool, progress: Callable[[Progress], None]
) -> folder.Run:
    """Give the job its deadlines, its store and its error estimator, and run it."""
    budget, writer = setup.budget, None
    setup = replace(
        setup,
        deadlines=_deadlines(setup.problem, budget),
        announce=lambda activity: progress(Progress(activity, budget)),
    )
    with ExitStack() as stack:
        if run is not None:
            store = stack.enter_context(FolderStore(run, setup, setup.checkpoint, resume))
            setup = replace(setup, store=store)
            writer = RunWriter(run, store) if devices.is_main_process() else None
        try:
            return run_job(setup, ESTIMATORS[setup.method.estimator](setup), writer, progress)
        except OutOfTimeError:
            raise InputError(
                f"{budget.seconds:g} seconds are too few: the solves that come before training "
                f"took them all. Try --seconds {max(60, 4 * budget.seconds):.0f}."
            ) from None


def _deadlines(problem: Problem, budget: Budget) -> Deadlines:
    """Several processes must all choose alike, so their clocks take no part."""
    if jax.process_count() > 1:
        return Deadlines()
    start = budget.start_time
    soft = max(budget.deadline(defaults.SOFT_DEADLINE), start + defaults.MIN_SOFT_SECONDS)
    is_projected = uses_few_solves(problem)
    hard = defaults.REDUCED_BASIS_HARD_DEADLINE if is_projected else defaults.HARD_DEADLINE
    return Deadlines(soft, max(budget.deadline(hard), start + defaults.MIN_HARD_SECONDS))


def _inherited_settings(problem: Problem, resumed: Checkpoint) -> dict[str, Any]:
    """Return the settings that the run had, and that were not given again."""
    given = set(problem.document.get("training", {}))
    given |= {"seconds", "steps"} if given & {"seconds", "steps"} else set()
    settings = dict(resumed.settings)
    if resumed.method != default_method(problem).name:
        settings.setdefault("method", resumed.method)
    return {key: value for key, value in settings.items() if key not in given}


def _with_options(problem: Problem, options: dict[str, Any]) -> Problem:
    """Put the options that are not None in the problem's `[training]` table."""
    given = {key: value for key, value in options.items() if value is not None}
    training = dict(problem.document.get("training", {}))
    if given.keys() & {"seconds", "steps"}:  # either replaces the problem's own budget
        training = {k: value for k, value in training.items() if k not in ("seconds", "steps")}
    return problem.with_changes({"training": training | given}) if given else problem
