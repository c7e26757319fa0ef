"""Marching the correction through time, in windows over which an error cannot grow much."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from kacflow.defaults import estimators as defaults
from kacflow.estimators.solutions.correction.check import check_residuals
from kacflow.estimators.solutions.correction.defect import DefectCorrection
from kacflow.estimators.solutions.correction.growth import log_growth
from kacflow.estimators.solutions.correction.newton import solve_window
from kacflow.estimators.solutions.correction.system import CorrectionSystem
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import ResidualRows
from kacflow.models.solution import TimeWindowedSolution
from kacflow.problem.domain import Interval

_Window = tuple[TimeWindowedSolution, Interval]  # one network alone, and a span of it


def solve_corrections(
    formulation: CollocationProblem,
    model: TimeWindowedSolution,
    observation_rows: list[ResidualRows],
    work_budget: float,
    deadline: float,
) -> list[DefectCorrection]:
    """Solve for the model's error window by window, each from the corrected end of the last.

    Once a correction is unreliable, so are all the later ones.

    Args:
        formulation: The residuals that the model should make zero.
        model: The trained solution.
        observation_rows: Further rows to fit, where the conditions do not settle the solution.
        work_budget: The training's nominal seconds, which set the number of cells.
        deadline: The time on the monotonic clock past which Newton's method takes no more steps.
    """
    windows, reason = _split_windows(formulation, model)
    corrections = list[DefectCorrection]()
    for network, span in windows:
        previous = corrections[-1] if corrections else None
        system = CorrectionSystem(formulation, network, span, previous, observation_rows)
        correction = solve_window(system, work_budget / len(windows) ** 0.5, deadline)
        correction = check_residuals(system, correction)
        reason = reason or correction.unreliable_reason
        corrections.append(replace(correction, unreliable_reason=reason))
        if reason:  # the remaining windows are only for the picture
            deadline = -math.inf
    return corrections


def _split_windows(
    formulation: CollocationProblem, model: TimeWindowedSolution
) -> tuple[list[_Window], str | None]:
    """Return the model's windows, cut further where an error can grow.

    If it can grow too much to follow, they are left whole, and the second result says so.
    """
    domain, trials = formulation.problem.domain, model.trial_functions
    spans = pairwise([domain.time.low, *(trial.end_time for trial in trials)])
    windows = [
        (replace(model, trial_functions=(trial,), weights=weights[None]), Interval(*span))
        for trial, weights, span in zip(trials, model.weights, spans, strict=True)
    ]
    if domain.steady or not formulation.determined:
        return windows, None
    growths = [log_growth(formulation, *window) for window in windows]
    if (total := sum(growth[-1] for _, growth in growths)) > defaults.MAX_LOG_GROWTH:
        return windows, (
            f"a small error can grow by a factor of exp({total:.3g}) over the time span, so a "
            "small residual proves nothing. Shorten the span, or use `kacflow simulate`"
        )
    result = []
    for (network, span), (times, growth) in zip(windows, growths, strict=True):
        pieces = math.ceil(growth[-1] / defaults.LOG_GROWTH_PER_SOLVE)
        levels = np.linspace(0, growth[-1], 1 + pieces)[1:-1]
        cuts = [span.low, *np.interp(levels, growth, times).tolist(), span.high]
        result += [(network, Interval(*pair)) for pair in pairwise(cuts)]
    return result, None
