"""Refusing, before any training, a problem that has no solution or more than one."""

from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation.rows import Collocation, Rows
from kacflow.methods.collocation.singular import at_level, undetermined_field
from kacflow.methods.collocation.statement import Statement, rule_of, statement_of
from kacflow.problem.problem import Problem
from kacflow.problem.strong import floating_fields, residual
from kacflow.problem.symbolic import (
    ONE,
    ZERO,
    Total,
    affine_parts,
    normal,
    order,
    reductions_in,
    symbol,
    written_out,
)
from kacflow.problem.traits import is_linear
from kacflow.space.choice import space_of
from kacflow.space.evaluate import Evaluator
from kacflow.space.places import Places, count_of
from kacflow.space.walls import lay_walls

_IMBALANCE = 1e-4  # of all that flows in and out
_TIMES = 13


def check_solvable(problem: Problem) -> None:
    """Raise InputError for a net flow that nothing takes up, or for a singular linear problem."""
    if objection := _objection(problem):
        raise InputError(objection)


@lru_cache(maxsize=8)
def _objection(problem: Problem) -> str | None:
    statement = statement_of(problem)
    state = at_level(statement)  # measuring the sizes refuses an unstable problem
    if problem.observations or not statement.determined:
        return None
    for equation in problem.equations if floating_fields(problem) else ():
        if imbalance := _imbalance(statement, residual(equation)):
            return (
                f"There is no solution: {equation.source.place} conserves a flow, and the walls "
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


def _imbalance(statement: Statement, equation: Expr) -> float | None:
    """The net inflow, if the equation is a divergence whose flux every wall gives."""
    if (flux := _outward_flux(statement, equation)) is None:
        return None
    coarse, fine = (_inflows(statement, equation, flux, nodes) for nodes in (1100, 3000))
    if coarse is None or fine is None:
        return None
    net = fine.sum(axis=1)
    doubt = _IMBALANCE * np.abs(fine).sum(axis=1).max() + 5 * np.abs(net - coarse.sum(axis=1)).max()
    worst = float(net[np.abs(net).argmax()])
    return worst if abs(worst) > doubt else None


def _outward_flux(statement: Statement, equation: Expr) -> Expr | None:
    """F·n, where the equation is div F + source = 0 and F is linear in the fields."""
    problem, domain = statement.problem, statement.problem.domain
    fields = set(problem.fields)
    if order(equation, fields) != 1 or order(equation, fields, "t") > 0 or reductions_in(equation):
        return None
    parts = affine_parts(written_out(equation), lambda part: order(part, fields) >= 0)
    if parts is None:
        return None
    evaluate, volume = Evaluator(statement.inside), symbol("x") ** domain.radial_power
    flux = ZERO
    for field in map(problem.unknown, problem.fields):
        weights = {axis: parts.get(field.diff(symbol(axis)), ZERO) for axis in domain.axes}
        spread = sympy.Add(*((volume * w).diff(symbol(a)) / volume for a, w in weights.items()))
        if not np.allclose(evaluate(parts.get(field, ZERO)), evaluate(spread), 1e-9, 0):
            return None
        flux += field * sympy.Add(*(w * normal(axis) for axis, w in weights.items()))
    return flux


def _inflows(statement: Statement, equation: Expr, flux: Expr, nodes: int) -> np.ndarray | None:
    """(times, points): what each quadrature point adds. None if some wall leaves its flux free."""
    problem, domain = statement.problem, statement.problem.domain
    rule = rule_of(problem, nodes)
    space = space_of(problem)
    walls = lay_walls(problem, space.elements(space.coarsest)) if domain.has_walls else {}
    times = np.linspace(domain.time.low, domain.time.high, 1 if domain.steady else _TIMES)
    sign = np.sign(np.sum(Evaluator(statement.inside)(_leading(problem, equation))))
    parts = []
    for name in (None, *walls):
        piece = () if name is None else (symbol(f"piece {name}"),)
        places, weights = rule(Total(ONE, *piece))
        places = {n: np.tile(x, len(times)) for n, x in places.items()}
        places |= {} if domain.steady else {"t": times.repeat(len(weights))}
        given = (
            _given(statement, flux, name, places)
            if name
            else _at_zero(statement, (equation,), places)[0][:, 0]
        )
        if given is None:
            return None
        parts.append(-sign * weights * given.reshape(len(times), -1))
    return np.hstack(parts)


def _leading(problem: Problem, equation: Expr) -> Expr:
    """The sum of the slopes' coefficients, whose sign tells which way round it was written."""
    parts = affine_parts(written_out(equation), lambda p: order(p, set(problem.fields)) >= 0) or {}
    return sympy.Add(*(weight for part, weight in parts.items() if part.is_Derivative))


def _at_zero(
    statement: Statement, terms: tuple[Expr, ...], places: Places
) -> tuple[np.ndarray, np.ndarray]:
    """For fields that are zero: the values (places, terms), and slopes (places, terms, jets)."""
    collocation = Collocation(statement.language, [Rows(terms, [places])])
    jets = 0 * statement.sizes.level_jets(count_of(places))
    linear = collocation.linearised(jets, np.zeros(0))
    slopes = (linear.slopes * statement.sizes.typical_jets()).reshape(len(terms), len(jets), -1)
    return linear.values.reshape(len(terms), -1).T, slopes.swapaxes(0, 1)


def _given(statement: Statement, flux: Expr, wall: str, places: Places) -> np.ndarray | None:
    """The flux at each place, if it is a combination of the wall's linear conditions."""
    fields = set(statement.problem.fields)
    terms = [
        term
        for term in map(residual, statement.problem.boundary[wall])
        if not reductions_in(term) and affine_parts(term, lambda part: order(part, fields) >= 0)
    ]
    values, slopes = _at_zero(statement, (flux, *terms), places)
    sizes = np.linalg.norm(slopes[:, 1:], axis=2) + 1e-300
    wanted, conditions = slopes[:, :1], slopes[:, 1:] / sizes[..., None]
    mixture = wanted @ np.linalg.pinv(conditions)
    if np.abs(mixture @ conditions - wanted).max() > 1e-9 * np.abs(wanted).max():
        return None
    return np.asarray(-np.sum(mixture[:, 0] * values[:, 1:] / sizes, axis=1))
