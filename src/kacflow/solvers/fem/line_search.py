"""A line search for Newton's method on equations with kinks."""

from collections.abc import Callable

import numpy as np

from kacflow.defaults import fem as defaults


def line_search(
    residual_at: Callable[[np.ndarray], np.ndarray],
    state: np.ndarray,
    correction: np.ndarray,
    residual: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Subtract as much of a Newton correction as does not overshoot, for each sample.

    Across a kink, full corrections can go round in a cycle. The residual's component along the
    correction falls steadily, and regula falsi finds where it nearly vanishes.

    Args:
        residual_at: The residual as a function of the state.
        state: The current state, (N, unknowns).
        correction: What a full Newton step would subtract from it.
        residual: The residual at the current state.

    Returns:
        The new state, and its residual.
    """
    initial = np.sum(correction * residual, axis=1)
    fraction, lower, upper = np.ones(len(state)), np.zeros(len(state)), np.ones(len(state))
    at_lower, at_upper = np.ones(len(state)), -np.ones(len(state))
    min_accepted, max_accepted = defaults.LINE_SEARCH_ACCEPTANCE
    for _ in range(defaults.MAX_LINE_SEARCH_STEPS):
        trial = state - fraction[:, None] * correction
        residual = residual_at(trial)
        along = np.nan_to_num(np.sum(correction * residual, axis=1) / initial)
        accepted = (along > min_accepted) & ((along < max_accepted) | (fraction == 1))
        if accepted.all():
            break
        overshot = along < 0
        upper, at_upper = np.where(overshot, [fraction, along], [upper, at_upper])
        lower, at_lower = np.where(overshot, [lower, at_lower], [fraction, along])
        root = np.nan_to_num(at_lower / (at_lower - at_upper))
        within_bracket = np.clip(root, *defaults.LINE_SEARCH_SAFEGUARD)
        fraction = np.where(accepted, fraction, lower + within_bracket * (upper - lower))
    return trial, residual
