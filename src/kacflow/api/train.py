"""Training: survey the family, solve the references, fit, calibrate, and save."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kacflow.accuracy.calibration import Calibration, calibrate
from kacflow.accuracy.judge import HeldOutJudge, meets_tolerance
from kacflow.accuracy.novelty import Novelty, Seen
from kacflow.accuracy.reference import Comparison, Reference, latent_of, solve_reference
from kacflow.accuracy.sensitivity import Sensitivity
from kacflow.api.arguments import ProblemLike, as_problem
from kacflow.api.model import Model
from kacflow.api.setup import Setup
from kacflow.model.operator import Operator
from kacflow.model.readout import Readout
from kacflow.problem.problem import Problem
from kacflow.report.picture import Example, draw
from kacflow.runs import folder
from kacflow.space.given import Given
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
) -> Model:
    """Train an operator, calibrate its error, and save the run folder `out` if it is given.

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

    progress(Progress("surveying the family", budget))
    survey = setup.survey
    progress(Progress("solving references", budget))
    reference = solve_reference(survey, budget, setup.random("reference"))
    progress(Progress("making targets", budget))
    plan = setup.method.plan(survey, budget, setup.random("method"))
    novelty = Novelty.fit(survey, plan.operator, setup.random("novelty"))
    sensitivity = Sensitivity.measure(survey, plan.operator.scales, setup.random("sensitivity"))

    with loop.deferring_interrupt() as interrupted:
        progress(Progress("compiling", budget))
        outcome = loop.run(
            plan.stage,
            budget,
            problem.settings.seed,
            HeldOutJudge(plan.operator, survey, reference),
            lambda steps, error: progress(Progress("training", budget, steps, error)),
            interrupted,
        )
        progress(Progress("calibrating", budget, outcome.steps))
        operator = plan.operator.with_network(outcome.model)
        calibration, comparison = calibrate(operator, reference, novelty, sensitivity)
        picture = draw(problem, _example(operator, calibration, reference, comparison), comparison)
        result = {
            "status": outcome.status,
            **_errors(problem, comparison),
            "method": setup.method.name,
            **plan.choices,
            "calibration": {"draws": reference.count, **reference.solver.summary()},
            "seed": problem.settings.seed,
            "steps": outcome.steps,
            "seconds": round(time.monotonic() - started, 1),
        }
        model = Model(folder.Run(problem, operator, calibration, result, picture))
        if out is not None:
            model.save(out, overwrite=overwrite)
    return model


def _with_options(problem: Problem, options: dict[str, Any]) -> Problem:
    given = {key: value for key, value in options.items() if value is not None}
    training = dict(problem.document.get("training", {}))
    if given.keys() & {"seconds", "steps"}:  # either replaces the problem's own budget
        training = {k: value for k, value in training.items() if k not in ("seconds", "steps")}
    return problem.with_changes({"training": training | given}) if given else problem


def _errors(problem: Problem, comparison: Comparison) -> dict[str, Any]:
    figures = {
        "error": comparison.rms(),
        "error_share": comparison.share(),
        "largest_error": comparison.largest.max(axis=(0, 1)),
        "relative_l2": comparison.relative_l2(),
    }
    met = meets_tolerance(problem, comparison) if problem.settings.tolerance else None
    return {
        name: {
            f: float(v) if np.isfinite(v) else None
            for f, v in zip(problem.fields, values, strict=True)
        }
        for name, values in figures.items()
    } | {"tolerance_met": met}


def _example(
    operator: Operator, calibration: Calibration, reference: Reference, comparison: Comparison
) -> Example:
    """The reference's member of median error."""
    shares = np.mean(comparison.error / comparison.typical_variation(), axis=(1, 2))
    median = int(np.argsort(shares)[len(shares) // 2])
    index, row = divmod(median, reference.batches[0].inputs.count)
    batch = reference.batches[index]
    readout, given = (
        Readout(operator, batch.inputs.space),
        Given(batch.inputs, None, np.zeros(batch.inputs.count)),
    )
    latent, seen = latent_of(operator, batch), Seen.by(operator, batch.inputs)
    stated = calibration.stated_error(readout, seen, given, batch.times, latent)
    prediction = readout.values(latent)[row]
    return Example(
        batch.times, prediction, batch.values[row], comparison.error[median], stated[row]
    )
