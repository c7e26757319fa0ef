"""`optimize`: the inputs that are best for an objective, within constraints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kacflow.cores import serial_blas
from kacflow.defaults import optimize as defaults
from kacflow.errors import InputError, warn_failure
from kacflow.problem.wording import in_users_words, speak_of
from kacflow.studies.arguments import RunLike, as_operator, check_seed, fixed_inputs
from kacflow.studies.coordinates import InputCoordinates
from kacflow.studies.optimize import words
from kacflow.studies.optimize.designs import Design
from kacflow.studies.optimize.front import trace_front
from kacflow.studies.optimize.goals import Readings, read_goals
from kacflow.studies.optimize.landscape import Landscape
from kacflow.studies.optimize.plots import draw
from kacflow.studies.optimize.responses import Responses
from kacflow.studies.optimize.search import Aim, Search, best_of
from kacflow.studies.optimize.verification import Check, Verifier
from kacflow.studies.study import Study, as_plain

Texts = str | Sequence[str]


@in_users_words
def optimize(
    run: RunLike,
    *,
    minimize: Texts = (),
    maximize: Texts = (),
    subject_to: Texts = (),
    fixed: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Study:
    """Find the best inputs on a surrogate, and verify them by a classical solve.

    The optimum is corrected until the constraints hold in that solve.

    Args:
        run: A trained operator, or its folder.
        minimize: An expression of the inputs, parameters, outputs and fields that is one number,
            such as `"T_chip"` or `"maximum(T)"`. It is taken at the end time, unless it says
            otherwise, as `"at(T_chip, t=60)"` and `"maximum(T_chip, t)"` do.
        maximize: Likewise. Two objectives in all give a Pareto front.
        subject_to: Comparisons of such expressions, such as `"30 <= grams <= 40"`.
        fixed: Values for the inputs that are not to be chosen.
        seed: It chooses the starts.

    Returns:
        A `Study` with `inputs`, the surrogate's `outputs` and their `error`, and `verified` and
        `verified_error` from the solve, all by name and in physical units. A function is a list of
        values on `coordinates`. Two objectives add a `front` of such entries. If no input meets the
        constraints, `feasible` is false, the inputs are the nearest, and a `FailureWarning` is
        issued.

    Raises:
        InputError: If the run is one solution, or an argument is invalid.
        SolveError: If the run's training failed, or the optimum has no classical solution.
    """
    check_seed(seed)
    model = as_operator(run)
    speak_of(model.problem)
    coordinates = InputCoordinates.of(model, fixed_inputs(model.problem, fixed))
    readings = Readings(model.problem)
    goals = read_goals(readings, *map(_as_texts, (minimize, maximize, subject_to)))
    with serial_blas():  # the search's matrices are small
        landscape = Landscape(Responses(coordinates, readings, goals), goals, seed)
        chosen, cases, extra = _solve(landscape)
        summary = as_plain(_summary(chosen) | extra)
    if not summary["feasible"]:
        summary["failure"] = words.failure(summary)
        warn_failure(summary["failure"])
    rows = [{"case": label} | design.row() for label, design in cases.items()]
    table = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    findings = words.findings(summary, coordinates)
    return Study(summary, model.problem, findings, table, partial(draw, chosen, cases))


def _as_texts(texts: Texts) -> list[str]:
    listed: list[Any] = list(texts) if isinstance(texts, list | tuple) else [texts]
    if not all(isinstance(text, str) for text in listed):
        raise InputError('Give each objective and constraint as text, such as "grams <= 40".')
    return listed


def _solve(landscape: Landscape) -> tuple[Design, dict[str, Design], dict[str, Any]]:
    """Return the design to report, the table's cases by label, and any further JSON keys."""
    aim, no_margins = Aim.of(landscape, 0), np.zeros(len(landscape.goals))
    starts, verifier = (
        Search(landscape, aim, landscape.uncorrected).starts(),
        Verifier(landscape, aim),
    )
    optima = verifier.search(landscape.uncorrected, list(starts), no_margins)
    best, has_front = best_of(optima), sum(goal.is_objective for goal in landscape.goals) == 2
    if has_front and best.is_feasible:
        return _front(landscape, best.vector, None)
    check = verifier.best(optima)
    if has_front and check.holds.all():  # only the surrogate's error had ruled it out
        return _front(landscape, check.vector, check)
    unverified = [(each.vector, None) for each in optima]
    chosen, *ends = Design.each(landscape, [(check.vector, check), *unverified])
    cases = {"optimum" if chosen.is_feasible else "nearest": chosen}
    cases |= {f"start {number}": end for number, end in enumerate(ends, 1)}
    agreeing = sum(best.ties(each, defaults.AGREEMENT) for each in optima)
    extra: dict[str, Any] = {"starts": len(optima), "starts_agreeing": agreeing}
    if not chosen.is_feasible:
        extra["reachable"] = _reachable(landscape, check, list(starts))
    return chosen, cases, extra


def _front(
    landscape: Landscape, first_end: np.ndarray, check: Check | None
) -> tuple[Design, dict[str, Design], dict[str, Any]]:
    known = landscape.correction([first_end], [check.series]) if check else landscape.uncorrected
    points, middle = trace_front(landscape, first_end, known)
    front = Design.each(landscape, points)
    cases = {f"point {number}": point for number, point in enumerate(front, 1)}
    return front[middle], cases, {"front": [each.summary() for each in front], "compromise": middle}


def _summary(design: Design) -> dict[str, Any]:
    responses = design.landscape.responses
    nodes = [responses.coordinates.nodes(name) for name in design.inputs]
    return design.summary() | {
        "coordinates": {axis: line for each in nodes for axis, line in each.items()},
        "feasible": design.is_feasible,
        "active_ranges": design.active_ranges(),
        "indifferent": design.indifferent,
        "thresholds": responses.has_thresholds,
        "searched_by_solver": design.landscape.solves.has_searched,
        "classical_solves": design.landscape.solves.count,
    }


def _reachable(landscape: Landscape, nearest: Check, starts: list[np.ndarray]) -> dict[str, float]:
    """Return the best value of each failing constraint while the others hold, if they can."""
    correction, aim = landscape.correction([nearest.vector], [nearest.series]), Aim.of(landscape, 0)
    reachable = {}
    for index in np.flatnonzero(~nearest.holds).tolist() if np.isfinite(aim.caps).sum() > 1 else ():
        alone = np.eye(len(aim.caps))[index]
        relaxed = replace(aim, weights=alone, caps=np.where(alone, np.inf, aim.caps))
        found = best_of(Search(landscape, relaxed, correction).run([nearest.vector, *starts[:2]]))
        if found.is_feasible:
            goal = landscape.goals[index]
            reachable[str(goal)] = landscape.series(found.vector, correction).value(goal.value)
    return reachable
