"""How fast a perturbation of the solution can grow, by a reaction or by what a wall feeds back."""

from functools import lru_cache

import numpy as np
from sympy import Expr

from kacflow.problem.flux import flux_forms, without_gradients
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import partial
from kacflow.solvers.degenerate import with_real_roots
from kacflow.solvers.weak import INTERIOR, WeakForm, slopes

_ROOM = 0.4  # of the limit: a growth that lets the next step be longer


def growth_over_limit(weak: WeakForm, state: np.ndarray, time: float, limit: float) -> np.ndarray:
    """(N,): the fastest rate of growth about a state (N, unknowns), over a limit on it."""
    reactions, on_walls = _rates(weak.problem)
    if not reactions and not on_walls:
        return np.zeros(weak.count)
    evaluators, layout = weak.evaluators(state, np.zeros_like(state), time), weak.layout
    points = layout.parts[INTERIOR].weights.size
    jacobians = np.zeros((points, weak.count, layout.fields, layout.fields))
    for (row, column), rate in reactions.items():
        jacobians[..., row, column] = np.nan_to_num(evaluators[INTERIOR](rate), posinf=0, neginf=0)
    local = _largest_growth(jacobians, limit) / limit
    excess = local.max(axis=0)
    feeding = [
        (wall, field)
        for wall, field, rate in on_walls
        if wall in evaluators and np.any(evaluators[wall](rate) > 0)
    ]
    may_be_outweighed = layout.fields == 1 and excess.max() > 0.5
    if not feeding and not may_be_outweighed:
        return np.asarray(excess)
    response = _resolvent(weak, state, time, limit / 2)

    def negative(where: str, field: int) -> np.ndarray:
        return ~(layout.parts[where].operators[0] @ response[field :: layout.fields] >= 0)

    if may_be_outweighed:
        grows = (negative(INTERIOR, 0) & (local > 0.5)).any(axis=0)
        excess = np.where(grows, excess, np.minimum(excess, _ROOM))
    for wall, field in feeding:
        excess = np.maximum(excess, np.where(negative(wall, field).any(axis=0), 2, _ROOM))
    return np.asarray(excess)


def _resolvent(weak: WeakForm, state: np.ndarray, time: float, rate: float) -> np.ndarray:
    """(unknowns, N): the x of (rate - L)x = 1, where L is the equation, linearised.

    By the maximum principle, it is positive only if nothing grows as fast as that rate.
    """
    layout = weak.layout
    stiffness, mass = weak.matrices(state, np.zeros_like(state), time)
    load = layout.pattern.product(mass)(np.ones_like(state)) * ~layout.is_held
    return layout.pattern.inverse(layout.without_held(stiffness + rate * mass))(load).T


def _largest_growth(jacobians: np.ndarray, limit: float) -> np.ndarray:
    """(points, N). A field's own rate counts too, since diffusion can remove what offsets it."""
    own = np.diagonal(jacobians, axis1=-2, axis2=-1)
    result = own.max(axis=-1)
    unsure = (own - np.abs(own) + np.abs(jacobians).sum(axis=-1)).max(axis=-1) > 0.3 * limit
    if jacobians.shape[-1] > 1 and unsure.any():
        coupled = np.linalg.eigvals(jacobians[unsure]).real.max(axis=-1)
        result[unsure] = np.maximum(result[unsure], coupled)
    return np.maximum(result, 0)


@lru_cache(maxsize=32)
def _rates(problem: Problem) -> tuple[dict[tuple[int, int], Expr], list[tuple[str, int, Expr]]]:
    """The reactions' Jacobian; and each wall, a field, and the sign of what it feeds back to it."""
    forms, reactions = flux_forms(problem), {}
    for row, form in enumerate(forms):
        for column, field in enumerate(problem.fields):
            source = with_real_roots(
                without_gradients(form.source, problem) / form.capacity, problem
            )
            if (rate := partial(source, problem.unknown(field))) != 0:
                reactions[row, column] = rate
    walls = [
        (slope.of.where, slope.of.field, -slope.value * forms[slope.of.field].capacity)
        for slope in slopes(problem)
        if slope.of.where != INTERIOR and slope.trial == 0
    ]
    return reactions, walls
