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

from kacflow.methods.collocation.rows import Collocation
from kacflow.methods.collocation.sizes import free_wavenumbers
from kacflow.methods.collocation.squares import normalised
from kacflow.methods.collocation.statement import GAUGE, INSIDE, Statement
from kacflow.methods.collocation.tensor import GAUSS, Tensor, cell_widths, in_cells, splines_along
from kacflow.networks.jets import Orders
from kacflow.problem.traits import is_linear
from kacflow.space.bsplines import Splines
from kacflow.space.places import Places, chosen, count_of, is_inside

State = Callable[[Places], np.ndarray]  # to the jets about which the rows are linearised

# Singular values are residuals, as a share of the terms, for a mode of the fields' typical size.
_SINGULAR, _UNRESOLVED, _REGULAR = 1e-8, 1e-4, 1e-2
_NEARLY_SINGULAR = 0.05
_FIRST_COUNT = {1: 40, 2: 14, 3: 7}  # of splines along an axis, by the number of axes
_MOST_UNKNOWNS = 1400
_DEGREE = 10


def undetermined_field(statement: Statement, state: State, noise: float = 0.0) -> str | None:
    """The field that is largest in a null vector, or None if there is no such vector.

    `noise` is the state's own residual, below which no singular value can be told from zero.
    """
    before, value, field = math.inf, math.inf, None
    for tensor in _bases(statement, free_wavenumbers(statement.sizes, statement.inside)):
        before = value
        value, field = _smallest_singular_value(statement, state, tensor)
        if value < max(_SINGULAR, min(noise, 1e-5)):
            return field
        if not value < min(_REGULAR, before / 3):
            return None
    # It is still falling, and no finer basis can be afforded.
    return field if value < min(_UNRESOLVED, before / 10) else None


def with_response_sizes(statement: Statement) -> Statement:
    """For a linear problem that is nearly singular: with fields as large as its response is.

    Balancing its terms one by one would give sizes that are far too small to train with.
    """
    problem, sizes = statement.problem, statement.sizes
    is_plain = problem.domain.steady and statement.determined and not problem.observations
    if not (is_plain and is_linear(problem)):
        return statement
    state = at_level(statement)
    plain, tensor = (
        next(_bases(statement, wavenumbers), None)
        for wavenumbers in (free_wavenumbers(sizes, statement.inside), sizes.wavenumbers)
    )
    if not (
        plain and tensor and _smallest_singular_value(statement, state, plain)[0] < _NEARLY_SINGULAR
    ):
        return statement
    rows, residuals, values = _matrices(statement, state, tensor, GAUSS, np.random.default_rng(0))
    response = scipy.linalg.lstsq(rows.toarray(), -np.nan_to_num(residuals), lapack_driver="gelsy")
    fields, ones = (
        (values @ own).reshape(-1, tensor.fields) for own in (response[0], np.ones(tensor.count))
    )
    means = np.sum(fields * ones, axis=0) / np.sum(ones**2, axis=0)
    amplitudes = sizes.amplitudes * np.maximum(1, 3 * np.linalg.norm(fields - means * ones, axis=0))
    amplitudes = np.where(amplitudes > 10 * sizes.amplitudes, amplitudes, sizes.amplitudes)
    result = copy.copy(statement)
    shifts = sizes.shifts + np.where(np.abs(means) > 10 * amplitudes, means, 0)
    result.sizes = replace(sizes, shifts=shifts, amplitudes=amplitudes)
    return result


def at_level(statement: Statement) -> State:
    """Constant fields, about which a linear problem is as it is about any others."""
    sizes = statement.sizes
    return lambda places: sizes.level_jets(count_of(places))


def _bases(statement: Statement, wavenumbers: np.ndarray) -> Iterator[Tensor]:
    """Ever finer, from one that holds these waves, while they can be afforded."""
    problem, sizes = statement.problem, statement.sizes
    axes, room = problem.domain.axes, math.inf
    wanted = _FIRST_COUNT[len(axes)] + 0.6 * (wavenumbers - 2.5 / sizes.lengths) * sizes.lengths
    while room > 1.1:
        room = (_MOST_UNKNOWNS / len(problem.fields) / wanted.prod()) ** (1 / len(axes))
        counts = np.round(wanted * min(room, 1)).astype(int).tolist()
        if min(counts) < statement.language.orders.degree + 4:
            return
        splines = {n: _splines(statement, n, own) for n, own in zip(axes, counts, strict=True)}
        if (tensor := Tensor(splines, len(problem.fields))).count > 2 * _MOST_UNKNOWNS:
            return  # with the kinks of many interfaces
        yield tensor
        wanted = wanted * (3 if len(axes) == 1 else 1.6)


def _smallest_singular_value(
    statement: Statement, state: State, tensor: Tensor
) -> tuple[float, str]:
    """Measured at other points than it was found on, and less its rounding; and its field."""
    fields = statement.problem.fields
    rows, _, values = _matrices(statement, state, tensor, GAUSS, np.random.default_rng(0))
    mode = _least_mode(rows.toarray(), values)
    fresh = np.array([0.07, 0.6])
    rows, _, values = _matrices(statement, state, tensor, fresh, np.random.default_rng(1))
    rounding = 1e-15 * np.linalg.norm(abs(rows) @ np.abs(mode))
    sizes = np.linalg.norm((values @ mode).reshape(-1, len(fields)), axis=0)
    value = (np.linalg.norm(rows @ mode) - min(rounding, _UNRESOLVED)) / np.linalg.norm(sizes)
    return float(value), fields[sizes.argmax()]


def _splines(statement: Statement, name: str, count: int) -> Splines:
    domain = statement.problem.domain
    degree, span = min(_DEGREE, count - 1), domain.space[name]
    shares = np.linspace(0, 1, 1 + count - degree * (name not in domain.periodic))
    if statement.language.orders.degree == len(domain.axes) == 1 and not domain.periodic:
        graded = np.geomspace(1e-7, shares[1], 30)[:-1]  # a mode may grow fast towards an end
        shares = np.unique([*shares, *graded, *(1 - graded)])
    return splines_along(statement, name, span.low + span.length * shares, degree)


def _greville(splines: Splines) -> np.ndarray:
    """Points between which no spline can hide."""
    if splines.periodic:
        return np.union1d(splines.ends, _greville(replace(splines, periodic=False)))
    knots = np.pad(splines.ends, splines.degree - 1, "edge")
    return np.unique(np.lib.stride_tricks.sliding_window_view(knots, splines.degree).mean(axis=1))


def _matrices(
    statement: Statement, state: State, tensor: Tensor, shares: np.ndarray, rng: np.random.Generator
) -> tuple[sparse.csr_array, np.ndarray, sparse.csr_array]:
    """The rows' slopes by the coefficients, their values, and the fields' slopes; for L2 norms."""
    language, domain = statement.language, statement.problem.domain
    ends = {name: _greville(splines) for name, splines in tensor.splines.items()}
    inside = in_cells(ends, shares)
    inside = chosen(inside, is_inside(domain, inside))
    volumes = np.prod([cell_widths(e, inside[name]) for name, e in ends.items()], axis=0)
    weights = np.sqrt(volumes / volumes.sum())
    on_surface = 12 * round(tensor.count ** (1 - 1 / len(ends))) // len(ends) + 16
    latent, blocks, residuals = np.zeros(0), [], []
    for demand in statement.demands(later=False):
        places, scale = inside, weights
        if demand.kind != INSIDE:
            count = 1 if demand.kind == GAUGE else on_surface
            places = statement.draw(demand, domain.time, count, rng)
            scale = np.full(count_of(places), count**-0.5)
        rows = replace(statement.rows(demand, places, None), scale=scale)
        collocation = Collocation(language, normalised(statement.sizes, [rows], latent))
        linear = collocation.linearised(state(collocation.places), latent)
        blocks.append(tensor.matrix(linear, collocation.places, language.orders))
        residuals.append(linear.values)
    columns, jets = tensor.local(inside, Orders.including([(0,) * len(ends)]))
    basis = sparse.csr_array(
        (
            (weights[:, None] * jets[:, 0]).ravel(),
            columns.ravel(),
            columns.shape[1] * np.arange(len(columns) + 1),
        ),
        (len(columns), tensor.count // tensor.fields),
    )
    by_field = sparse.diags_array(1 / statement.sizes.amplitudes)
    return (
        sparse.vstack(blocks, "csr"),
        np.concatenate(residuals),
        sparse.kron(basis, by_field, "csr"),
    )


def _least_mode(rows: np.ndarray, values: sparse.csr_array) -> np.ndarray:
    """The coefficients that make ‖rows·c‖/‖values·c‖ least. Normal equations would lose it."""
    norms = np.linalg.norm(rows, axis=0)
    ridge = np.diag(1e-14 * np.maximum(norms, np.median(norms[norms > 0])))
    root = scipy.linalg.qr(np.vstack([rows, ridge]), mode="raw", check_finite=False)[1]
    mode = np.random.default_rng(0).standard_normal(len(norms))
    for _ in range(8):
        mode = scipy.linalg.cho_solve((root, False), values.T @ (values @ mode), check_finite=False)
        mode /= np.linalg.norm(values @ mode)
    return np.asarray(mode)
