"""How fast a small error in one solution can grow, by a frozen-coefficient (von Neumann) analysis.

A least-squares solve over many e-foldings leaves the growing part out, and so must not span many.
"""

import numpy as np
from sympy import Expr

from kacflow.defaults import estimators as defaults
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.models.solution import TimeWindowedSolution
from kacflow.problem.domain import Interval
from kacflow.problem.forms.strong import residual
from kacflow.problem.initial import time_order
from kacflow.problem.language.symbolic import derivative_order, normal, reductions_in
from kacflow.spaces.sampling import PointSet, count_points, sample_interior, select_points

_TIME_FRACTIONS = np.union1d(np.linspace(0, 1, 25), np.geomspace(1e-6, 1 / 24, 12))  # of a span
_WAVENUMBER_MULTIPLES = 1.6 ** np.arange(14)  # of π over an axis's length


def log_growth(
    formulation: CollocationProblem, model: TimeWindowedSolution, span: Interval
) -> tuple[np.ndarray, np.ndarray]:
    """Return increasing times across the span, and the most e-foldings of growth up to each.

    That is ∫ max(s, 0) dt, for the largest growth rate s of any mode at any point.
    """
    problem, rng = formulation.problem, np.random.default_rng(0)
    times = span.low + span.length * _TIME_FRACTIONS
    shape = (defaults.GROWTH_POINTS, len(times) - 1)
    when = {"t": rng.uniform(times[:-1], times[1:], shape).ravel()}
    count = len(when["t"])
    interior = sample_interior(problem.domain, count, rng) | when
    equations = tuple(map(residual, problem.equations))
    coefficients = _frozen_coefficients(formulation, model, equations, interior)
    distinct, inverse = np.unique(coefficients, axis=0, return_inverse=True)
    by_wave = [_growth_rates(formulation, distinct, 1j * k) for k in _wave_vectors(formulation)]
    rates = np.max(by_wave, axis=0)[inverse]
    for name, pool in formulation.boundary.items():
        points = select_points(pool, rng.choice(count_points(pool), count)) | when
        rates = np.maximum(rates, _boundary_growth_rates(formulation, model, name, points))
    fastest = np.maximum(rates.reshape(shape).max(axis=0), 0)
    return times, np.append(0, np.cumsum(fastest * np.diff(times)))


def _frozen_coefficients(
    formulation: CollocationProblem,
    model: TimeWindowedSolution,
    expressions: tuple[Expr, ...],
    points: PointSet,
) -> np.ndarray:
    """Return the linearised expressions' coefficients, (points, expressions, orders, fields).

    They are linearised about the solution's values, with its derivatives set to zero: a gradient,
    as at a shock, moves an error and does not multiply it.
    """
    context, scales = formulation.context, formulation.scales
    collocation = CollocationSystem(context, [ResidualRows(expressions, [points])])
    jets = scales.constant_jets(count_points(collocation.points))
    jets[:, 0] = model({n: collocation.points[n] for n in context.problem.domain.coordinates})
    linear = collocation.linearise(jets, model.unknown_values)
    by_row = np.zeros((len(linear.values), *jets.shape[1:]))
    np.add.at(by_row, linear.rows, linear.d_jets)
    shape = (len(expressions), count_points(points), *jets.shape[1:])
    return np.asarray((by_row * scales.amplitudes).reshape(shape).swapaxes(0, 1))


def _wave_vectors(formulation: CollocationProblem) -> list[np.ndarray]:
    """Return the wave vectors to try, from the longest that the Dirichlet conditions allow."""
    problem = formulation.problem
    lengths = np.array(problem.domain.lengths)
    ends = np.array([_dirichlet_ends(formulation, axis) for axis in problem.domain.axes])
    longest = ends * np.pi / 2 / lengths
    # Only a system, or a derivative beyond the second, favours a shorter wave.
    if len(problem.fields) == 1 and formulation.context.orders.degree <= 2:
        return [longest]
    steps = np.diag(np.pi / lengths)
    return [longest, *(longest + m * step for step in steps for m in _WAVENUMBER_MULTIPLES)]


def _dirichlet_ends(formulation: CollocationProblem, axis: str) -> int:
    """Return how many of an axis's two ends have every field prescribed."""
    problem, fields = formulation.problem, set(formulation.problem.fields)
    if axis in problem.domain.periodic:
        return 0
    free_normals = [
        points[normal(axis).name]
        for name, points in formulation.boundary.items()
        if sum(derivative_order(residual(c), fields) == 0 for c in problem.boundary[name])
        < len(fields)
    ]
    ends = sum(not any((sign * n > 0).any() for n in free_normals) for sign in (-1, 1))
    has_centre = axis == "x" and problem.domain.radial_power > 0  # where nothing is prescribed
    return max(ends - has_centre, 0)


def _growth_rates(
    formulation: CollocationProblem, coefficients: np.ndarray, exponents: np.ndarray
) -> np.ndarray:
    """Return the largest Re s (points,) of a mode exp(s·t + k·x), for `exponents` k (..., axes).

    The values of s are the eigenvalues of the companion matrix, whose state is each field and its
    time derivatives below the highest.
    """
    problem, indices = formulation.problem, np.array(formulation.context.orders.indices)
    symbols = np.prod((exponents + 0j)[..., None, :] ** indices[:, :-1], axis=-1)
    terms = coefficients * symbols[..., None, :, None]

    def columns(pairs: list[tuple[int, int]]) -> np.ndarray:
        """Return the coefficients (points, equations, pairs) of each (field, order in time)."""
        return np.stack([terms[:, :, indices[:, -1] == n, f].sum(axis=2) for f, n in pairs], axis=2)

    highest = [(f, time_order(name, problem.equations)) for f, name in enumerate(problem.fields)]
    if not (state := [(f, n) for f, order in highest for n in range(order)]):
        return np.zeros(len(terms))
    leading = columns(highest)
    sizes = np.abs(leading).max(axis=2, keepdims=True)
    sizes[sizes == 0] = np.inf  # a constraint, which only removes modes
    solved = -np.linalg.pinv(leading / sizes) @ (columns(state) / sizes)
    companion = np.zeros((len(terms), len(state), len(state)), complex)
    for row, (f, n) in enumerate(state):
        companion[:, row] = np.eye(len(state))[row + 1] if (f, n + 1) in state else solved[:, f]
    rates = np.linalg.eigvals(np.nan_to_num(companion))
    # A fast oscillation has a real part of rounding, which is no growth.
    return np.asarray((rates.real - 1e-7 * np.abs(rates)).max(axis=1))


def _boundary_growth_rates(
    formulation: CollocationProblem, model: TimeWindowedSolution, name: str, points: PointSet
) -> np.ndarray:
    """Return the growth rate (points,) of the mode exp(κ n·x) at a boundary with ∂u/∂n = κu.

    It is zero unless κ > 0, which is an inflow that rises with the field.
    """
    problem = formulation.problem
    normals = np.stack([points[normal(axis).name] for axis in problem.domain.axes], axis=1)
    gradient = [formulation.scales.jet_index(axis, 1) for axis in problem.domain.axes]
    kappa = np.zeros(len(normals))
    for condition in map(residual, problem.boundary[name]):
        if derivative_order(condition, set(problem.fields)) == 1 and not reductions_in(condition):
            robin = _frozen_coefficients(formulation, model, (condition,), points)[:, 0]
            of_flux = np.einsum("paf,pa->pf", robin[:, gradient], normals)
            ratios = np.divide(-robin[:, 0], of_flux, out=0 * of_flux, where=of_flux != 0)
            kappa = np.maximum(kappa, ratios.max(axis=1))
    if not kappa.any():
        return kappa
    equations = tuple(map(residual, problem.equations))
    coefficients = _frozen_coefficients(formulation, model, equations, points)
    rates = _growth_rates(formulation, coefficients, kappa[:, None] * normals)
    return np.where(kappa > 0, rates, 0)
