"""Refusing, before any training, a problem that has no solution or more than one."""

from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import collocation as defaults
from kacflow.errors import InputError
from kacflow.methods.collocation.null_space import constant_state, undetermined_field
from kacflow.methods.collocation.problem import (
    CollocationProblem,
    collocation_problem,
)
from kacflow.methods.collocation.quadrature import reduction_rule
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.forms.strong import nullspace_fields, residual
from kacflow.problem.language.symbolic import (
    ONE,
    ZERO,
    Total,
    affine_parts,
    derivative_order,
    expand_derivatives,
    normal,
    reductions_in,
    symbol,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import boundary_facets
from kacflow.spaces.choice import meshfree_discretisation
from kacflow.spaces.sampling import PointSet, count_points


def check_solvable(problem: Problem) -> None:
    """Raise InputError for a net flow that nothing takes up, or for a singular linear problem."""
    if reason := _unsolvable_reason(problem):
        raise InputError(reason)


@lru_cache(maxsize=8)
def _unsolvable_reason(problem: Problem) -> str | None:
    formulation = collocation_problem(problem)
    state = constant_state(formulation)  # measuring the scales refuses an unstable problem
    if problem.observations or problem.unknowns or not formulation.determined:
        return None
    for equation in problem.equations if nullspace_fields(problem) else ():
        if imbalance := _net_inflow(formulation, residual(equation)):
            return (
                f"There is no solution: {equation.source.location} conserves a flow, and the "
                f"boundary and sources give a net inflow of {imbalance:.3g}. Balance them, or give "
                "one part of the boundary an outflow condition in place of its normal velocity."
            )
    if not (problem.domain.steady and is_linear(problem)):
        return None
    field = undetermined_field(formulation, state)
    return field and (
        f"The problem is singular, or too nearly so to solve: with no load, {field} can still be "
        "other than zero, so there is no solution or more than one. It is at a resonance or a "
        "buckling load, or the conditions leave a motion free or hardly restrain it. Change the "
        "coefficient, add damping, or restrain that motion."
    )


def _net_inflow(formulation: CollocationProblem, equation: Expr) -> float | None:
    """Return the net inflow, if the equation is a divergence whose flux is prescribed all round.

    It is None too if the inflow is within the error of the quadrature.
    """
    if (flux := _outward_flux(formulation, equation)) is None:
        return None
    coarse, fine = (_inflows(formulation, equation, flux, n) for n in defaults.INFLOW_NODES)
    if coarse is None or fine is None:
        return None
    net = fine.sum(axis=1)
    quadrature_error = np.abs(net - coarse.sum(axis=1)).max()
    tolerance = (
        defaults.INFLOW_RTOL * np.abs(fine).sum(axis=1).max()
        + defaults.INFLOW_SAFETY_FACTOR * quadrature_error
    )
    worst = float(net[np.abs(net).argmax()])
    return worst if abs(worst) > tolerance else None


def _linear_parts(problem: Problem, term: Expr) -> dict[Expr, Expr] | None:
    """Return the coefficient of each field and derivative, or None if the term is nonlinear."""
    return affine_parts(term, lambda part: derivative_order(part, set(problem.fields)) >= 0)


def _outward_flux(formulation: CollocationProblem, equation: Expr) -> Expr | None:
    """Return F·n, if the equation is div F + source = 0 and F is linear in the fields."""
    problem, domain = formulation.problem, formulation.problem.domain
    fields = set(problem.fields)
    if (
        derivative_order(equation, fields) != 1
        or derivative_order(equation, fields, "t") > 0
        or reductions_in(equation)
    ):
        return None
    if (parts := _linear_parts(problem, expand_derivatives(equation))) is None:
        return None
    evaluate, volume = Evaluator(formulation.interior), symbol("x") ** domain.radial_power
    flux = ZERO
    for field in map(problem.field_function, problem.fields):
        # div(w·u) = w·∇u + u·div w, so the coefficient of u must be the divergence of w.
        w = {axis: parts.get(field.diff(symbol(axis)), ZERO) for axis in domain.axes}
        divergence = sympy.Add(*((volume * w[axis]).diff(symbol(axis)) / volume for axis in w))
        if not np.allclose(evaluate(parts.get(field, ZERO)), evaluate(divergence), 1e-9, 0):
            return None
        flux += field * sympy.Add(*(w[axis] * normal(axis) for axis in w))
    return flux


def _inflows(
    formulation: CollocationProblem, equation: Expr, flux: Expr, nodes: int
) -> np.ndarray | None:
    """Return the inflow (times, points) at each quadrature point, or None if a flux is free."""
    problem, domain = formulation.problem, formulation.problem.domain
    rule, discretisation = reduction_rule(problem, nodes), meshfree_discretisation(problem)
    names: list[str] = []
    if domain.has_boundary:
        names += boundary_facets(problem, discretisation.elements(discretisation.coarsest_shape))
    num_times = 1 if domain.steady else defaults.INFLOW_TIMES
    times = np.linspace(domain.time.low, domain.time.high, num_times)
    sign = np.sign(np.sum(Evaluator(formulation.interior)(_leading_coefficient(problem, equation))))
    parts = []
    for name in (None, *names):
        over = () if name is None else (symbol(f"piece {name}"),)
        points, weights = rule(Total(ONE, *over))
        points = {n: np.tile(x, len(times)) for n, x in points.items()}
        points |= {} if domain.steady else {"t": times.repeat(len(weights))}
        if name:
            outflow = _prescribed_flux(formulation, flux, name, points)
        else:
            outflow = _linearise_at_zero(formulation, (equation,), points)[0][:, 0]
        if outflow is None:
            return None
        parts.append(-sign * weights * outflow.reshape(len(times), -1))
    return np.hstack(parts)


def _leading_coefficient(problem: Problem, equation: Expr) -> Expr:
    """Sum the derivatives' coefficients. The sign tells which way round it was written."""
    parts = _linear_parts(problem, expand_derivatives(equation)) or {}
    return sympy.Add(*(coefficient for part, coefficient in parts.items() if part.is_Derivative))


def _linearise_at_zero(
    formulation: CollocationProblem, terms: tuple[Expr, ...], points: PointSet
) -> tuple[np.ndarray, np.ndarray]:
    """Return values (points, terms) and scaled derivatives (points, terms, jets) at zero fields."""
    system = CollocationSystem(formulation.context, [ResidualRows(terms, [points])])
    jets = 0 * formulation.scales.constant_jets(count_points(points))
    linear = system.linearise(jets, np.zeros(0))
    scaled = (linear.d_jets * formulation.scales.typical_jets()).reshape(len(terms), len(jets), -1)
    return linear.values.reshape(len(terms), -1).T, scaled.swapaxes(0, 1)


def _prescribed_flux(
    formulation: CollocationProblem, flux: Expr, name: str, points: PointSet
) -> np.ndarray | None:
    """Return the flux at each point of a boundary, if its linear conditions combine to give it."""
    problem = formulation.problem
    terms = [
        term
        for term in map(residual, problem.boundary[name])
        if not reductions_in(term) and _linear_parts(problem, term)
    ]
    values, derivatives = _linearise_at_zero(formulation, (flux, *terms), points)
    norms = np.linalg.norm(derivatives[:, 1:], axis=2) + 1e-300
    target, conditions = derivatives[:, :1], derivatives[:, 1:] / norms[..., None]
    combination = target @ np.linalg.pinv(conditions)
    if np.abs(combination @ conditions - target).max() > 1e-9 * np.abs(target).max():
        return None
    return np.asarray(-np.sum(combination[:, 0] * values[:, 1:] / norms, axis=1))
