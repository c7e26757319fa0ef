"""Refusing, before any training, a problem that has no solution or more than one."""

from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation.null_space import constant_state, undetermined_field
from kacflow.methods.collocation.problem import (
    CollocationProblem,
    collocation_problem,
    reduction_rule,
)
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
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
from kacflow.spaces.choice import discretise
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.sampling import PointSet, count_points

_IMBALANCE_RTOL = 1e-4  # of all that flows in and out
_NUM_TIMES = 13


def check_solvable(problem: Problem) -> None:
    """Raise InputError for a net flow that nothing takes up, or for a singular linear problem."""
    if objection := _unsolvable_reason(problem):
        raise InputError(objection)


@lru_cache(maxsize=8)
def _unsolvable_reason(problem: Problem) -> str | None:
    statement = collocation_problem(problem)
    state = constant_state(statement)  # measuring the sizes refuses an unstable problem
    if problem.observations or not statement.determined:
        return None
    for equation in problem.equations if nullspace_fields(problem) else ():
        if imbalance := _net_inflow(statement, residual(equation)):
            return (
                f"There is no solution: {equation.source.location} conserves a flow, and the walls "
                f"and sources give a net inflow of {imbalance:.3g}. Balance them, or give one wall "
                "an outflow condition in place of its normal velocity."
            )
    if not (problem.domain.steady and is_linear(problem)):
        return None
    field = undetermined_field(statement, state)
    return field and (
        f"The problem is singular, or too nearly so to solve: with no load, {field} can still be "
        "other than zero, so there is no solution or more than one. It is at a resonance or a "
        "buckling load, or the conditions leave a motion free or hardly hold it. Change the "
        "coefficient, add damping, or hold that motion."
    )


def _net_inflow(statement: CollocationProblem, equation: Expr) -> float | None:
    """The net inflow, if the equation is a divergence whose flux every wall gives."""
    if (flux := _outward_flux(statement, equation)) is None:
        return None
    coarse, fine = (_inflows(statement, equation, flux, nodes) for nodes in (1100, 3000))
    if coarse is None or fine is None:
        return None
    net = fine.sum(axis=1)
    doubt = (
        _IMBALANCE_RTOL * np.abs(fine).sum(axis=1).max()
        + 5 * np.abs(net - coarse.sum(axis=1)).max()
    )
    worst = float(net[np.abs(net).argmax()])
    return worst if abs(worst) > doubt else None


def _outward_flux(statement: CollocationProblem, equation: Expr) -> Expr | None:
    """F·n, where the equation is div F + source = 0 and F is linear in the fields."""
    problem, domain = statement.problem, statement.problem.domain
    fields = set(problem.fields)
    if (
        derivative_order(equation, fields) != 1
        or derivative_order(equation, fields, "t") > 0
        or reductions_in(equation)
    ):
        return None
    parts = affine_parts(
        expand_derivatives(equation), lambda part: derivative_order(part, fields) >= 0
    )
    if parts is None:
        return None
    evaluate, volume = Evaluator(statement.interior), symbol("x") ** domain.radial_power
    flux = ZERO
    for field in map(problem.field_function, problem.fields):
        weights = {axis: parts.get(field.diff(symbol(axis)), ZERO) for axis in domain.axes}
        spread = sympy.Add(*((volume * w).diff(symbol(a)) / volume for a, w in weights.items()))
        if not np.allclose(evaluate(parts.get(field, ZERO)), evaluate(spread), 1e-9, 0):
            return None
        flux += field * sympy.Add(*(w * normal(axis) for axis, w in weights.items()))
    return flux


def _inflows(
    statement: CollocationProblem, equation: Expr, flux: Expr, nodes: int
) -> np.ndarray | None:
    """(times, points): what each quadrature point adds. None if some wall leaves its flux free."""
    problem, domain = statement.problem, statement.problem.domain
    rule = reduction_rule(problem, nodes)
    discretisation = discretise(problem)
    walls = (
        boundary_facets(problem, discretisation.elements(discretisation.coarsest_shape))
        if domain.has_boundary
        else {}
    )
    times = np.linspace(domain.time.low, domain.time.high, 1 if domain.steady else _NUM_TIMES)
    sign = np.sign(np.sum(Evaluator(statement.interior)(_leading_coefficient(problem, equation))))
    parts = []
    for name in (None, *walls):
        piece = () if name is None else (symbol(f"piece {name}"),)
        places, weights = rule(Total(ONE, *piece))
        places = {n: np.tile(x, len(times)) for n, x in places.items()}
        places |= {} if domain.steady else {"t": times.repeat(len(weights))}
        given = (
            _prescribed_flux(statement, flux, name, places)
            if name
            else _linearise_at_zero(statement, (equation,), places)[0][:, 0]
        )
        if given is None:
            return None
        parts.append(-sign * weights * given.reshape(len(times), -1))
    return np.hstack(parts)


def _leading_coefficient(problem: Problem, equation: Expr) -> Expr:
    """The sum of the slopes' coefficients, whose sign tells which way round it was written."""
    parts = (
        affine_parts(
            expand_derivatives(equation), lambda p: derivative_order(p, set(problem.fields)) >= 0
        )
        or {}
    )
    return sympy.Add(*(weight for part, weight in parts.items() if part.is_Derivative))


def _linearise_at_zero(
    statement: CollocationProblem, terms: tuple[Expr, ...], places: PointSet
) -> tuple[np.ndarray, np.ndarray]:
    """For fields that are zero: the values (places, terms), and slopes (places, terms, jets)."""
    collocation = CollocationSystem(statement.context, [ResidualRows(terms, [places])])
    jets = 0 * statement.scales.constant_jets(count_points(places))
    linear = collocation.linearise(jets, np.zeros(0))
    slopes = (linear.d_jets * statement.scales.typical_jets()).reshape(len(terms), len(jets), -1)
    return linear.values.reshape(len(terms), -1).T, slopes.swapaxes(0, 1)


def _prescribed_flux(
    statement: CollocationProblem, flux: Expr, wall: str, places: PointSet
) -> np.ndarray | None:
    """The flux at each place, if it is a combination of the wall's linear conditions."""
    fields = set(statement.problem.fields)
    terms = [
        term
        for term in map(residual, statement.problem.boundary[wall])
        if not reductions_in(term)
        and affine_parts(term, lambda part: derivative_order(part, fields) >= 0)
    ]
    values, slopes = _linearise_at_zero(statement, (flux, *terms), places)
    sizes = np.linalg.norm(slopes[:, 1:], axis=2) + 1e-300
    wanted, conditions = slopes[:, :1], slopes[:, 1:] / sizes[..., None]
    mixture = wanted @ np.linalg.pinv(conditions)
    if np.abs(mixture @ conditions - wanted).max() > 1e-9 * np.abs(wanted).max():
        return None
    return np.asarray(-np.sum(mixture[:, 0] * values[:, 1:] / sizes, axis=1))
