"""How fast a small error in one solution can grow, by a frozen-coefficient (von Neumann) analysis.

A least-squares solve over many e-foldings leaves the growing part out, and so must not span many.
"""

import numpy as np
from sympy import Expr

from kacflow.methods.collocation.rows import Collocation, Rows
from kacflow.methods.collocation.statement import Statement
from kacflow.model.patchwork import Patchwork
from kacflow.problem.domain import Interval
from kacflow.problem.initial import time_order
from kacflow.problem.strong import residual
from kacflow.problem.symbolic import normal, order, reductions_in
from kacflow.space.places import Places, chosen, count_of, in_domain

_POINTS_AT_A_TIME = 48
_SHARES = np.union1d(np.linspace(0, 1, 25), np.geomspace(1e-6, 1 / 24, 12))  # of a span
_MULTIPLES = np.append(0, 1.6 ** np.arange(14))  # of an axis's longest wave


def e_foldings(
    statement: Statement, model: Patchwork, span: Interval
) -> tuple[np.ndarray, np.ndarray]:
    """Increasing times across the span, and the most e-foldings of growth up to each."""
    times, rng = span.low + span.length * _SHARES, np.random.default_rng(0)
    count = _POINTS_AT_A_TIME * (len(times) - 1)
    when = {"t": rng.uniform(times[:-1], times[1:], (_POINTS_AT_A_TIME, len(times) - 1)).ravel()}
    inside = in_domain(statement.problem.domain, count, rng) | when
    equations = tuple(map(residual, statement.problem.equations))
    coefficients = _coefficients(statement, model, equations, inside)
    distinct, owners = np.unique(coefficients, axis=0, return_inverse=True)
    rates = np.max([_rates(statement, distinct, 1j * k) for k in _waves(statement)], axis=0)[owners]
    for name, pool in statement.walls.items():
        places = chosen(pool, rng.choice(count_of(pool), count)) | when
        rates = np.maximum(rates, _wall_rates(statement, model, name, places))
    fastest = np.maximum(rates.reshape(_POINTS_AT_A_TIME, -1).max(axis=0), 0)
    return times, np.append(0, np.cumsum(fastest * np.diff(times)))


def _coefficients(
    statement: Statement, model: Patchwork, terms: tuple[Expr, ...], places: Places
) -> np.ndarray:
    """(places, terms, orders, fields), about the solution's values and none of its slopes.

    A slope, as at a shock, moves an error and does not multiply it.
    """
    language, shape = statement.language, (len(terms), count_of(places))
    collocation = Collocation(language, [Rows(terms, [places])])
    jets = statement.sizes.level_jets(count_of(collocation.places))
    jets[:, 0] = model({n: collocation.places[n] for n in language.problem.domain.coordinates})
    linear = collocation.linearised(jets, model.fitted)
    slopes = np.zeros((len(linear.values), *jets.shape[1:]))
    np.add.at(slopes, linear.rows, linear.slopes)
    return (slopes * statement.sizes.amplitudes).reshape(*shape, *jets.shape[1:]).swapaxes(0, 1)


def _waves(statement: Statement) -> list[np.ndarray]:
    """Wave vectors, from the longest that the held walls allow."""
    problem = statement.problem
    axes, lengths = problem.domain.axes, np.array(problem.domain.lengths)
    free = [
        places
        for name, places in statement.walls.items()
        if sum(order(residual(e), set(problem.fields)) == 0 for e in problem.boundary[name])
        < len(problem.fields)
    ]
    held_ends = [
        sum(not any((sign * p[normal(axis).name] > 0).any() for p in free) for sign in (-1, 1))
        - (axis == "x" and problem.domain.radial_power > 0)
        if axis not in problem.domain.periodic
        else 0
        for axis in axes
    ]
    least = np.maximum(held_ends, 0) * np.pi / 2 / lengths
    # Only a system, or a derivative beyond the second, favours a shorter wave.
    several = len(problem.fields) > 1 or statement.language.orders.degree > 2
    steps = np.diag(np.pi / lengths)
    return [least, *(least + m * step for step in steps for m in _MULTIPLES[1:] if several)]


def _rates(statement: Statement, coefficients: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """(places,): the largest real s of a mode exp(s·t + k·x), for `exponents` k (..., axes)."""
    problem, indices = statement.problem, np.array(statement.language.orders.indices)
    factors = np.prod((exponents + 0j)[..., None, :] ** indices[:, :-1], axis=-1)
    terms = coefficients * factors[..., None, :, None]

    def columns(pairs: list[tuple[int, int]]) -> np.ndarray:
        return np.stack([terms[:, :, indices[:, -1] == n, f].sum(axis=2) for f, n in pairs], axis=2)

    highest = [(f, time_order(name, problem.equations)) for f, name in enumerate(problem.fields)]
    if not (state := [(f, n) for f, most in highest for n in range(most)]):
        return np.zeros(len(terms))
    leading = columns(highest)
    sizes = np.abs(leading).max(axis=2, keepdims=True)
    sizes[sizes == 0] = np.inf  # a constraint, which only removes modes
    solved = -np.linalg.pinv(leading / sizes) @ (columns(state) / sizes)
    companion = np.zeros((len(terms), len(state), len(state)), complex)
    for row, (f, n) in enumerate(state):
        is_carried = (f, n + 1) in state
        companion[:, row] = np.eye(len(state))[row + 1] if is_carried else solved[:, f]
    rates = np.linalg.eigvals(np.nan_to_num(companion))
    return np.asarray((rates.real - 1e-7 * np.abs(rates)).max(axis=1))


def _wall_rates(statement: Statement, model: Patchwork, name: str, places: Places) -> np.ndarray:
    """Of the mode that clings to a wall whose inflow rises with the field."""
    problem, sizes = statement.problem, statement.sizes
    normals = np.stack([places[normal(axis).name] for axis in problem.domain.axes], axis=1)
    slots = [sizes.slot(axis, 1) for axis in problem.domain.axes]
    exponents = np.zeros(len(normals))
    for term in map(residual, problem.boundary[name]):
        if order(term, set(problem.fields)) == 1 and not reductions_in(term):
            own = _coefficients(statement, model, (term,), places)[:, 0]
            across = np.einsum("paf,pa->pf", own[:, slots], normals)
            ratios = np.divide(-own[:, 0], across, out=0 * across, where=across != 0)
            exponents = np.maximum(exponents, ratios.max(axis=1))
    if not exponents.any():
        return exponents
    equations = tuple(map(residual, problem.equations))
    coefficients = _coefficients(statement, model, equations, places)
    return np.where(exponents > 0, _rates(statement, coefficients, exponents[:, None] * normals), 0)
