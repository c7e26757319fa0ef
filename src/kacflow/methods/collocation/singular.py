"""Whether a steady problem's linearisation has a null space, as it has at a resonance.

Its smallest singular value is found on splines of high degree, by inverse iteration.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy.linalg
from scipy import sparse

from kacflow.methods.collocation.rows import Collocation
from kacflow.methods.collocation.squares import normalised
from kacflow.methods.collocation.statement import GAUGE, INSIDE, Statement
from kacflow.methods.collocation.tensor import GAUSS, Tensor, cell_widths, in_cells, splines_along
from kacflow.networks.jets import Orders
from kacflow.space.bsplines import Splines
from kacflow.space.places import Places, chosen, count_of, is_inside

State = Callable[[Places], np.ndarray]  # to the jets about which the rows are linearised

# Singular values are residuals, as a share of the terms, for a mode of the fields' typical size.
_SINGULAR, _UNRESOLVED, _REGULAR = 1e-8, 1e-4, 1e-2
_FIRST_COUNT = {1: 40, 2: 13, 3: 7}  # of splines along an axis, by the number of axes
_MOST_UNKNOWNS = 1400
_DEGREE = 10


def undetermined_field(statement: Statement, state: State, noise: float = 0.0) -> str | None:
    """The field that is largest in a null vector, or None if there is no such vector.

    `noise` is the state's own residual, below which no singular value can be told from zero.
    """
    problem, sizes = statement.problem, statement.sizes
    axes, most = len(sizes.lengths), _MOST_UNKNOWNS / len(problem.fields)
    wanted = _FIRST_COUNT[axes] + 0.6 * sizes.wavenumbers * sizes.lengths
    before, field = math.inf, None
    while True:
        room = (most / wanted.prod()) ** (1 / axes)
        counts = np.round(wanted * min(room, 1)).astype(int)
        if counts.min() < statement.language.orders.degree + 4:
            return None
        value, field = _smallest_singular_value(statement, state, counts)
        if value < max(_SINGULAR, min(noise, 1e-5)):
            return field
        if not value < min(_REGULAR, before / 3):
            return None
        if room < 1.1:  # it is still falling, and no finer basis can be afforded
            return field if value < min(_UNRESOLVED, before / 10) else None
        before, wanted = value, wanted * (3 if axes == 1 else 1.6)


def _smallest_singular_value(
    statement: Statement, state: State, counts: np.ndarray
) -> tuple[float, str]:
    """Measured at other points than it was found on, and less its rounding; and its field."""
    domain, fields = statement.problem.domain, statement.problem.fields
    splines = {
        name: _splines(statement, name, n) for name, n in zip(domain.axes, counts, strict=True)
    }
    tensor = Tensor(splines, len(fields))
    if tensor.count > 2 * _MOST_UNKNOWNS:  # with the kinks of many interfaces
        return math.inf, fields[0]
    rows, values = _matrices(statement, state, tensor, GAUSS, np.random.default_rng(0))
    mode = _least_mode(rows.toarray(), values)
    fresh = np.array([0.07, 0.6])
    rows, values = _matrices(statement, state, tensor, fresh, np.random.default_rng(1))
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
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """From coefficients to the linearised rows, and to the fields; both weighted for L2 norms."""
    language, domain = statement.language, statement.problem.domain
    ends = {name: _greville(splines) for name, splines in tensor.splines.items()}
    inside = in_cells(ends, shares)
    inside = chosen(inside, is_inside(domain, inside))
    volumes = np.prod([cell_widths(e, inside[name]) for name, e in ends.items()], axis=0)
    weights = np.sqrt(volumes / volumes.sum())
    on_surface = 12 * round(tensor.count ** (1 - 1 / len(ends))) // len(ends) + 16
    latent, blocks = np.zeros(0), []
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
    return sparse.vstack(blocks, "csr"), sparse.kron(basis, by_field, "csr")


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
