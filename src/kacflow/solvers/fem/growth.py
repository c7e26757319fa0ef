"""How fast a perturbation of the solution can grow, by a reaction or by feedback at a boundary."""

from functools import lru_cache

import numpy as np
from sympy import Expr

from kacflow.defaults import fem as defaults
from kacflow.problem.forms.flux import flux_forms, is_coupled, without_gradients
from kacflow.problem.forms.weak import INTERIOR
from kacflow.problem.language.symbolic import partial_derivative
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.assembly import Assembler
from kacflow.solvers.fem.degenerate import with_real_roots
from kacflow.solvers.fem.terms import jacobian_terms, with_rates


def growth_ratio(assembler: Assembler, state: np.ndarray, time: float, limit: float) -> np.ndarray:
    """Return the fastest growth rate about a state (N, unknowns) over the rate `limit`, (N,).

    The reactions' Jacobian bounds the rate at each point. Where diffusion may outweigh that, or a
    boundary feeds its own field, the sign of the resolvent decides.
    """
    reactions = _reaction_jacobian(assembler.problem)
    feedbacks = _boundary_feedbacks(assembler.problem)
    if not reactions and not feedbacks:
        return np.zeros(assembler.count)
    dofs, evaluators = assembler.dofs, assembler.evaluators(state, np.zeros_like(state), time)
    points = dofs.quadratures[INTERIOR].weights.size
    jacobians = np.zeros((points, assembler.count, dofs.field_count, dofs.field_count))
    for (row, column), rate in reactions.items():
        jacobians[..., row, column] = np.nan_to_num(evaluators[INTERIOR](rate), posinf=0, neginf=0)
    pointwise = _max_growth_rate(jacobians, limit) / limit
    ratio = pointwise.max(axis=0)
    feeding = [
        (region, field)
        for region, field, feedback in feedbacks
        if region in evaluators and np.any(evaluators[region](feedback) > 0)
    ]
    threshold = defaults.RESOLVENT_GROWTH_RATIO
    may_be_outweighed = dofs.field_count == 1 and ratio.max() > threshold
    if not feeding and not may_be_outweighed:
        return np.asarray(ratio)
    response = _resolvent(assembler, state, time, threshold * limit)

    def is_negative(region: str, field: int) -> np.ndarray:
        values = dofs.quadratures[region].operators[0] @ response[field :: dofs.field_count]
        return ~(values >= 0)  # true for NaN too

    if may_be_outweighed:
        grows = (is_negative(INTERIOR, 0) & (pointwise > threshold)).any(axis=0)
        ratio = np.where(grows, ratio, np.minimum(ratio, defaults.SAFE_GROWTH_RATIO))
    for region, field in feeding:
        grows = is_negative(region, field).any(axis=0)
        at_boundary = np.where(grows, defaults.UNSAFE_GROWTH_RATIO, defaults.SAFE_GROWTH_RATIO)
        ratio = np.maximum(ratio, at_boundary)
    return np.asarray(ratio)


def _resolvent(assembler: Assembler, state: np.ndarray, time: float, rate: float) -> np.ndarray:
    """Solve (rate - L)x = 1 for x (unknowns, N), where u_t = Lu is the linearised equation.

    By the maximum principle, x is positive only if nothing grows as fast as that rate.
    """
    dofs = assembler.dofs
    stiffness, mass = assembler.jacobians(state, np.zeros_like(state), time)
    load = dofs.pattern.matvec(mass)(np.ones_like(state)) * ~dofs.is_dirichlet
    solve = dofs.linear_solver().factorise(dofs.eliminate_dirichlet(stiffness + rate * mass))
    return solve(load).T


def _max_growth_rate(jacobians: np.ndarray, limit: float) -> np.ndarray:
    """Return the growth rate (points, N) of the reactions' Jacobians (points, N, fields, fields).

    A diagonal entry counts too, since diffusion can remove the coupling that offsets it.
    """
    diagonal = np.diagonal(jacobians, axis1=-2, axis2=-1)
    rate = diagonal.max(axis=-1)
    gershgorin = (diagonal - np.abs(diagonal) + np.abs(jacobians).sum(axis=-1)).max(axis=-1)
    may_matter = gershgorin > defaults.GERSHGORIN_GROWTH_RATIO * limit
    if jacobians.shape[-1] > 1 and may_matter.any():
        coupled = np.linalg.eigvals(jacobians[may_matter]).real.max(axis=-1)
        rate[may_matter] = np.maximum(rate[may_matter], coupled)
    return np.maximum(rate, 0)


@lru_cache(maxsize=32)
def _reaction_jacobian(problem: Problem) -> dict[tuple[int, int], Expr]:
    """Return the nonzero derivatives of source/capacity for flat fields, by row and column."""
    entries = {}
    evolving = {i: form for i, form in enumerate(flux_forms(problem)) if form.capacity != 0}
    for row, form in evolving.items():
        source = with_rates(without_gradients(form.source, problem), problem)
        reaction = with_real_roots(source / form.capacity, problem)
        for column, other in evolving.items():
            if (rate := partial_derivative(reaction, problem.field_function(other.field))) != 0:
                entries[row, column] = rate
    return entries


@lru_cache(maxsize=32)
def _boundary_feedbacks(problem: Problem) -> list[tuple[str, int, Expr]]:
    """Return (boundary, field, value), where a positive value means that the inflow feeds back.

    A coupled system has no maximum principle, on which the test of such feedback rests.
    """
    if is_coupled(problem) and len(problem.fields) > 1:
        return []
    capacities = [form.capacity for form in flux_forms(problem)]
    feedbacks, regions = [], {*problem.boundary, *(each.region for each in problem.sources)}
    for term in jacobian_terms(problem):
        region, field = term.integrand.region, term.integrand.field
        if region in regions and term.trial == 0:
            feedbacks.append((region, field, -term.value * capacities[field]))
    return feedbacks
