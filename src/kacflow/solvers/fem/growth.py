"""How fast a perturbation of the solution can grow, by a reaction or by what a wall feeds back."""

from functools import lru_cache

import numpy as np
from sympy import Expr

from kacflow.problem.forms.flux import flux_forms, without_gradients
from kacflow.problem.language.symbolic import partial_derivative
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.assembly import INTERIOR, Assembler, jacobian_terms
from kacflow.solvers.fem.degenerate import with_real_roots

_SAFE_GROWTH_RATIO = 0.4  # of the limit: a growth that lets the next step be longer


def growth_ratio(weak: Assembler, state: np.ndarray, time: float, limit: float) -> np.ndarray:
    """(N,): the fastest rate of growth about a state (N, unknowns), over a limit on it."""
    reactions, on_walls = _linearised_rates(weak.problem)
    if not reactions and not on_walls:
        return np.zeros(weak.count)
    evaluators, layout = weak.evaluators(state, np.zeros_like(state), time), weak.dofs
    points = layout.quadratures[INTERIOR].weights.size
    jacobians = np.zeros((points, weak.count, layout.field_count, layout.field_count))
    for (row, column), rate in reactions.items():
        jacobians[..., row, column] = np.nan_to_num(evaluators[INTERIOR](rate), posinf=0, neginf=0)
    local = _max_growth_rate(jacobians, limit) / limit
    excess = local.max(axis=0)
    feeding = [
        (wall, field)
        for wall, field, rate in on_walls
        if wall in evaluators and np.any(evaluators[wall](rate) > 0)
    ]
    may_be_outweighed = layout.field_count == 1 and excess.max() > 0.5
    if not feeding and not may_be_outweighed:
        return np.asarray(excess)
    response = _resolvent(weak, state, time, limit / 2)

    def negative(where: str, field: int) -> np.ndarray:
        return ~(
            layout.quadratures[where].operators[0] @ response[field :: layout.field_count] >= 0
        )

    if may_be_outweighed:
        grows = (negative(INTERIOR, 0) & (local > 0.5)).any(axis=0)
        excess = np.where(grows, excess, np.minimum(excess, _SAFE_GROWTH_RATIO))
    for wall, field in feeding:
        excess = np.maximum(
            excess, np.where(negative(wall, field).any(axis=0), 2, _SAFE_GROWTH_RATIO)
        )
    return np.asarray(excess)


def _resolvent(weak: Assembler, state: np.ndarray, time: float, rate: float) -> np.ndarray:
    """(unknowns, N): the x of (rate - L)x = 1, where L is the equation, linearised.

    By the maximum principle, it is positive only if nothing grows as fast as that rate.
    """
    layout = weak.dofs
    stiffness, mass = weak.jacobians(state, np.zeros_like(state), time)
    load = layout.pattern.matvec(mass)(np.ones_like(state)) * ~layout.is_dirichlet
    return layout.pattern.factorise(layout.eliminate_dirichlet(stiffness + rate * mass))(load).T


def _max_growth_rate(jacobians: np.ndarray, limit: float) -> np.ndarray:
    """(points, N). A field's own rate counts too, since diffusion can remove what offsets it."""
    own = np.diagonal(jacobians, axis1=-2, axis2=-1)
    result = own.max(axis=-1)
    unsure = (own - np.abs(own) + np.abs(jacobians).sum(axis=-1)).max(axis=-1) > 0.3 * limit
    if jacobians.shape[-1] > 1 and unsure.any():
        coupled = np.linalg.eigvals(jacobians[unsure]).real.max(axis=-1)
        result[unsure] = np.maximum(result[unsure], coupled)
    return np.maximum(result, 0)


@lru_cache(maxsize=32)
def _linearised_rates(
    problem: Problem,
) -> tuple[dict[tuple[int, int], Expr], list[tuple[str, int, Expr]]]:
    """The reactions' Jacobian; and each wall, a field, and the sign of what it feeds back to it."""
    forms, reactions = flux_forms(problem), {}
    for row, form in enumerate(forms):
        for column, field in enumerate(problem.fields):
            source = with_real_roots(
                without_gradients(form.source, problem) / form.capacity, problem
            )
            if (rate := partial_derivative(source, problem.field_function(field))) != 0:
                reactions[row, column] = rate
    walls = [
        (
            slope.integrand.region,
            slope.integrand.field,
            -slope.value * forms[slope.integrand.field].capacity,
        )
        for slope in jacobian_terms(problem)
        if slope.integrand.region != INTERIOR and slope.trial == 0
    ]
    return reactions, walls
