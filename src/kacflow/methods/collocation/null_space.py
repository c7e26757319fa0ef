"""Whether a steady problem's linearisation has a null space, as it has at a resonance.

Its smallest singular value is found on splines of high degree, by inverse iteration.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import scipy.linalg
from scipy import sparse

from kacflow.methods.collocation.least_squares import normalise_rows
from kacflow.methods.collocation.problem import GAUGE, INTERIOR, CollocationProblem
from kacflow.methods.collocation.residuals import CollocationSystem
from kacflow.methods.collocation.scales import natural_wavenumbers
from kacflow.methods.collocation.spline_basis import (
    GAUSS_NODES,
    TensorSplineBasis,
    cell_points,
    cell_widths,
    splines_along,
)
from kacflow.networks.jets import MultiIndexSet
from kacflow.numerics.bsplines import BSplineBasis
from kacflow.problem.forms.properties import is_linear
from kacflow.spaces.sampling import PointSet, count_points, is_inside, select_points

BaseState = Callable[[PointSet], np.ndarray]  # to the jets about which the rows are linearised

# Singular values are residuals, as a share of the terms, for a mode of the fields' typical size.
_SINGULAR_TOL, _UNRESOLVED_TOL, _REGULAR_TOL = 1e-8, 1e-4, 1e-2
_NEARLY_SINGULAR_TOL = 0.05
_INITIAL_SPLINES = {1: 40, 2: 14, 3: 7}  # of splines along an axis, by the number of axes
_MAX_DOFS = 1400
_DEGREE = 10


def undetermined_field(
    statement: CollocationProblem, state: BaseState, noise: float = 0.0
) -> str | None:
    """The field that is largest in a null vector, or None if there is no such vector.

    `noise` is the state's own residual, below which no singular value can be told from zero.
    """
    before, value, field = math.inf, math.inf, None
    for tensor in _refined_bases(
        statement, natural_wavenumbers(statement.scales, statement.interior)
    ):
        before = value
        value, field = _smallest_singular_value(statement, state, tensor)
        if value < max(_SINGULAR_TOL, min(noise, 1e-5)):
            return field
        if not value < min(_REGULAR_TOL, before / 3):
            return None
    # It is still falling, and no finer basis can be afforded.
    return field if value < min(_UNRESOLVED_TOL, before / 10) else None


def with_response_scales(statement: CollocationProblem) -> CollocationProblem:
    """For a linear problem that is nearly singular: with fields as large as its response is.

    Balancing its terms one by one would give sizes that are far too small to train with.
    """
    problem, sizes = statement.problem, statement.scales
    is_plain = problem.domain.steady and statement.determined and not problem.observations
    if not (is_plain and is_linear(problem)):
        return statement
    state = constant_state(statement)
    plain, tensor = (
        next(_refined_bases(statement, wavenumbers), None)
        for wavenumbers in (natural_wavenumbers(sizes, statement.interior), sizes.wavenumbers)
    )
    if not (
        plain
        and tensor
        and _smallest_singular_value(statement, state, plain)[0] < _NEARLY_SINGULAR_TOL
    ):
        return statement
    rows, residuals, values = _assemble(
        statement, state, tensor, GAUSS_NODES, np.random.default_rng(0)
    )
    response = scipy.linalg.lstsq(rows.toarray(), -np.nan_to_num(residuals), lapack_driver="gelsy")
    fields, ones = (
        (values @ own).reshape(-1, tensor.fields) for own in (response[0], np.ones(tensor.count))
    )
    means = np.sum(fields * ones, axis=0) / np.sum(ones**2, axis=0)
    amplitudes = sizes.amplitudes * np.maximum(1, 3 * np.linalg.norm(fields - means * ones, axis=0))
    amplitudes = np.where(amplitudes > 10 * sizes.amplitudes, amplitudes, sizes.amplitudes)
    result = copy.copy(statement)
    shifts = sizes.shifts + np.where(np.abs(means) > 10 * amplitudes, means, 0)
    result.scales = replace(sizes, shifts=shifts, amplitudes=amplitudes)
    return result


def constant_state(statement: CollocationProblem) -> BaseState:
    """Constant fields, about which a linear problem is as it is about any others."""
    sizes = statement.scales
    return lambda places: sizes.constant_jets(count_points(places))


def _refined_bases(
    statement: CollocationProblem, wavenumbers: np.ndarray
) -> Iterator[TensorSplineBasis]:
    """Ever finer, from one that holds these waves, while they can be afforded."""
    problem, sizes = statement.problem, statement.scales
    axes, room = problem.domain.axes, math.inf
    wanted = _INITIAL_SPLINES[len(axes)] + 0.6 * (wavenumbers - 2.5 / sizes.lengths) * sizes.lengths
    while room > 1.1:
        room = (_MAX_DOFS / len(problem.fields) / wanted.prod()) ** (1 / len(axes))
        counts = np.round(wanted * min(room, 1)).astype(int).tolist()
        if min(counts) < statement.context.orders.degree + 4:
            return
        splines = {n: _splines(statement, n, own) for n, own in zip(axes, counts, strict=True)}
        if (tensor := TensorSplineBasis(splines, len(problem.fields))).count > 2 * _MAX_DOFS:
            return  # with the kinks of many interfaces
        yield tensor
        wanted = wanted * (3 if len(axes) == 1 else 1.6)


def _smallest_singular_value(
    statement: CollocationProblem, state: BaseState, tensor: TensorSplineBasis
) -> tuple[float, str]:
    """Measured at other points than it was found on, and less its rounding; and its field."""
    fields = statement.problem.fields
    rows, _, values = _assemble(statement, state, tensor, GAUSS_NODES, np.random.default_rng(0))
    mode = _smallest_singular_vector(rows.toarray(), values)
    fresh = np.array([0.07, 0.6])
    rows, _, values = _assemble(statement, state, tensor, fresh, np.random.default_rng(1))
    rounding = 1e-15 * np.linalg.norm(abs(rows) @ np.abs(mode))
    sizes = np.linalg.norm((values @ mode).reshape(-1, len(fields)), axis=0)
    value = (np.linalg.norm(rows @ mode) - min(rounding, _UNRESOLVED_TOL)) / np.linalg.norm(sizes)
    return float(value), fields[sizes.argmax()]


def _splines(statement: CollocationProblem, name: str, count: int) -> BSplineBasis:
    domain = statement.problem.domain
    degree, span = min(_DEGREE, count - 1), domain.intervals[name]
    shares = np.linspace(0, 1, 1 + count - degree * (name not in domain.periodic))
    if statement.context.orders.degree == len(domain.axes) == 1 and not domain.periodic:
        graded = np.geomspace(1e-7, shares[1], 30)[:-1]  # a mode may grow fast towards an end
        shares = np.unique([*shares, *graded, *(1 - graded)])
    return splines_along(statement, name, span.low + span.length * shares, degree)


def _greville(splines: BSplineBasis) -> np.ndarray:
    """Points between which no spline can hide."""
    if splines.periodic:
        return np.union1d(splines.breakpoints, _greville(replace(splines, periodic=False)))
    knots = np.pad(splines.breakpoints, splines.degree - 1, "edge")
    return np.unique(np.lib.stride_tricks.sliding_window_view(knots, splines.degree).mean(axis=1))


def _assemble(
    statement: CollocationProblem,
    state: BaseState,
    tensor: TensorSplineBasis,
    shares: np.ndarray,
    rng: np.random.Generator,
) -> tuple[sparse.csr_array, np.ndarray, sparse.csr_array]:
    """The rows' slopes by the coefficients, their values, and the fields' slopes; for L2 norms."""
    language, domain = statement.context, statement.problem.domain
    ends = {name: _greville(splines) for name, splines in tensor.splines.items()}
    inside = cell_points(ends, shares)
    inside = select_points(inside, is_inside(domain, inside))
    volumes = np.prod([cell_widths(e, inside[name]) for name, e in ends.items()], axis=0)
    weights = np.sqrt(volumes / volumes.sum())
    on_surface = 12 * round(tensor.count ** (1 - 1 / len(ends))) // len(ends) + 16
    latent, blocks, residuals = np.zeros(0), [], []
    for demand in statement.residual_terms(later=False):
        places, scale = inside, weights
        if demand.kind != INTERIOR:
            count = 1 if demand.kind == GAUGE else on_surface
            places = statement.sample(demand, domain.time, count, rng)
            scale = np.full(count_points(places), count**-0.5)
        rows = replace(statement.rows(demand, places, None), scale=scale)
        collocation = CollocationSystem(language, normalise_rows(statement.scales, [rows], latent))
        linear = collocation.linearise(state(collocation.points), latent)
        blocks.append(tensor.assemble(linear, collocation.points, language.orders))
        residuals.append(linear.values)
    columns, jets = tensor.local_basis(inside, MultiIndexSet.closure([(0,) * len(ends)]))
    basis = sparse.csr_array(
        (
            (weights[:, None] * jets[:, 0]).ravel(),
            columns.ravel(),
            columns.shape[1] * np.arange(len(columns) + 1),
        ),
        (len(columns), tensor.count // tensor.fields),
    )
    by_field = sparse.diags_array(1 / statement.scales.amplitudes)
    return (
        sparse.vstack(blocks, "csr"),
        np.concatenate(residuals),
        sparse.kron(basis, by_field, "csr"),
    )


def _smallest_singular_vector(rows: np.ndarray, values: sparse.csr_array) -> np.ndarray:
    """The coefficients that make ‖rows·c‖/‖values·c‖ least. Normal equations would lose it."""
    norms = np.linalg.norm(rows, axis=0)
    ridge = np.diag(1e-14 * np.maximum(norms, np.median(norms[norms > 0])))
    root = scipy.linalg.qr(np.vstack([rows, ridge]), mode="raw", check_finite=False)[1]
    mode = np.random.default_rng(0).standard_normal(len(norms))
    for _ in range(8):
        mode = scipy.linalg.cho_solve((root, False), values.T @ (values @ mode), check_finite=False)
        mode /= np.linalg.norm(values @ mode)
    return np.asarray(mode)
