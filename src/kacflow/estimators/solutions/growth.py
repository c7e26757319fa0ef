"""How fast a small error in one solution can grow, by a frozen-coefficient (von Neumann) analysis.

A least-squares solve over many e-foldings leaves the growing part out, and so must not span many.
"""

import numpy as np
from sympy import Expr

from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.models.solution import TimeWindowedSolution
from kacflow.problem.domain import Interval
from kacflow.problem.forms.strong import residual
from kacflow.problem.initial import time_order
from kacflow.problem.language.symbolic import derivative_order, normal, reductions_in
from kacflow.spaces.sampling import PointSet, count_points, sample_interior, select_points

_POINTS_PER_INTERVAL = 48
_TIME_FRACTIONS = np.union1d(np.linspace(0, 1, 25), np.geomspace(1e-6, 1 / 24, 12))  # of a span
_WAVENUMBER_MULTIPLES = np.append(0, 1.6 ** np.arange(14))  # of an axis's longest wave


def log_growth(
    statement: CollocationProblem, model: TimeWindowedSolution, span: Interval
) -> tuple[np.ndarray, np.ndarray]:
    """Increasing times across the span, and the most e-foldings of growth up to each."""
    times, rng = span.low + span.length * _TIME_FRACTIONS, np.random.default_rng(0)
    count = _POINTS_PER_INTERVAL * (len(times) - 1)
    when = {"t": rng.uniform(times[:-1], times[1:], (_POINTS_PER_INTERVAL, len(times) - 1)).ravel()}
    inside = sample_interior(statement.problem.domain, count, rng) | when
    equations = tuple(map(residual, statement.problem.equations))
    coefficients = _frozen_coefficients(statement, model, equations, inside)
    distinct, owners = np.unique(coefficients, axis=0, return_inverse=True)
    rates = np.max(
        [_growth_rates(statement, distinct, 1j * k) for k in _wave_vectors(statement)], axis=0
    )[owners]
    for name, pool in statement.boundary.items():
        places = select_points(pool, rng.choice(count_points(pool), count)) | when
        rates = np.maximum(rates, _boundary_growth_rates(statement, model, name, places))
    fastest = np.maximum(rates.reshape(_POINTS_PER_INTERVAL, -1).max(axis=0), 0)
    return times, np.append(0, np.cumsum(fastest * np.diff(times)))


def _frozen_coefficients(
    statement: CollocationProblem,
    model: TimeWindowedSolution,
    terms: tuple[Expr, ...],
    places: PointSet,
) -> np.ndarray:
    """(places, terms, orders, fields), about the solution's values and none of its slopes.

    A slope, as at a shock, moves an error and does not multiply it.
    """
    language, shape = statement.context, (len(terms), count_points(places))
    collocation = CollocationSystem(language, [ResidualRows(terms, [places])])
    jets = statement.scales.constant_jets(count_points(collocation.points))
    jets[:, 0] = model({n: collocation.points[n] for n in language.problem.domain.coordinates})
    linear = collocation.linearise(jets, model.unknown_values)
    slopes = np.zeros((len(linear.values), *jets.shape[1:]))
    np.add.at(slopes, linear.rows, linear.d_jets)
    return (slopes * statement.scales.amplitudes).reshape(*shape, *jets.shape[1:]).swapaxes(0, 1)


def _wave_vectors(statement: CollocationProblem) -> list[np.ndarray]:
    """Wave vectors, from the longest that the held walls allow."""
    problem = statement.problem
    axes, lengths = problem.domain.axes, np.array(problem.domain.lengths)
    free = [
        places
        for name, places in statement.boundary.items()
        if sum(
            derivative_order(residual(e), set(problem.fields)) == 0 for e in problem.boundary[name]
        )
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
    several = len(problem.fields) > 1 or statement.context.orders.degree > 2
    steps = np.diag(np.pi / lengths)
    return [
        least,
        *(least + m * step for step in steps for m in _WAVENUMBER_MULTIPLES[1:] if several),
    ]


def _growth_rates(
    statement: CollocationProblem, coefficients: np.ndarray, exponents: np.ndarray
) -> np.ndarray:
    """(places,): the largest real s of a mode exp(s·t + k·x), for `exponents` k (..., axes)."""
    problem, indices = statement.problem, np.array(statement.context.orders.indices)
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


def _boundary_growth_rates(
    statement: CollocationProblem, model: TimeWindowedSolution, name: str, places: PointSet
) -> np.ndarray:
    """Of the mode that clings to a wall whose inflow rises with the field."""
    problem, sizes = statement.problem, statement.scales
    normals = np.stack([places[normal(axis).name] for axis in problem.domain.axes], axis=1)
    slots = [sizes.jet_index(axis, 1) for axis in problem.domain.axes]
    exponents = np.zeros(len(normals))
    for term in map(residual, problem.boundary[name]):
        if derivative_order(term, set(problem.fields)) == 1 and not reductions_in(term):
            own = _frozen_coefficients(statement, model, (term,), places)[:, 0]
            across = np.einsum("paf,pa->pf", own[:, slots], normals)
            ratios = np.divide(-own[:, 0], across, out=0 * across, where=across != 0)
            exponents = np.maximum(exponents, ratios.max(axis=1))
    if not exponents.any():
        return exponents
    equations = tuple(map(residual, problem.equations))
    coefficients = _frozen_coefficients(statement, model, equations, places)
    return np.where(
        exponents > 0, _growth_rates(statement, coefficients, exponents[:, None] * normals), 0
    )
