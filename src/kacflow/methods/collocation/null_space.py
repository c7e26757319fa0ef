"""Whether a steady problem's linearisation has a null space, as it has at a resonance.

Its smallest singular value is found on splines of high degree, by inverse iteration. A singular
value here is a relative residual: that of a mode of the fields' typical size, over the terms' size.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import scipy.linalg
from scipy import sparse

from kacflow.defaults import collocation as defaults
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
from kacflow.spaces.sampling import (
    PointSet,
    count_points,
    is_inside,
    sample_interior,
    select_points,
)

# From points, to the jets about which the rows are linearised.
BaseState = Callable[[PointSet], np.ndarray]

_TEST_NODES = np.array([0.07, 0.6])  # fractions of a cell, well away from the Gauss nodes


def undetermined_field(
    formulation: CollocationProblem, state: BaseState, noise: float = 0.0
) -> str | None:
    """Return the field that is largest in a null vector, or None if there is no such vector.

    `noise` is the state's own residual, below which no singular value can be told from zero.
    """
    zero = max(defaults.SINGULAR_VALUE, min(noise, defaults.MAX_STATE_NOISE))
    wavenumbers = natural_wavenumbers(formulation.scales, formulation.interior)
    previous, value, field = math.inf, math.inf, None
    for basis in _refined_bases(formulation, wavenumbers):
        previous = value
        value, field = _smallest_singular_value(formulation, state, basis)
        if value < zero:
            return field
        if not value < min(defaults.REGULAR_VALUE, previous / defaults.REFINEMENT_DROP):
            return None
    # It is still falling, and no finer basis can be afforded.
    threshold = min(defaults.UNRESOLVED_VALUE, previous / defaults.UNRESOLVED_DROP)
    return field if value < threshold else None


def with_response_scales(formulation: CollocationProblem) -> CollocationProblem:
    """Rescale a nearly singular linear problem, to the size of its solution on coarse splines.

    Balancing its terms one by one would give scales that are far too small to train with. Any other
    problem is returned as it is.
    """
    problem, scales = formulation.problem, formulation.scales
    is_forward = problem.domain.steady and formulation.determined and not problem.observations
    if not (is_forward and is_linear(problem)):
        return formulation
    state = constant_state(formulation)
    mode_basis, basis = (
        next(_refined_bases(formulation, wavenumbers), None)
        for wavenumbers in (natural_wavenumbers(scales, formulation.interior), scales.wavenumbers)
    )
    if not (mode_basis and basis):
        return formulation
    smallest, _ = _smallest_singular_value(formulation, state, mode_basis)
    if not smallest < defaults.NEARLY_SINGULAR_VALUE:
        return formulation
    rng = np.random.default_rng(0)
    jacobian, residuals, to_fields = _assemble(formulation, state, basis, GAUSS_NODES, rng)
    response, *_ = scipy.linalg.lstsq(
        jacobian.toarray(), -np.nan_to_num(residuals), lapack_driver="gelsy"
    )
    fields = (to_fields @ response).reshape(-1, basis.fields)
    ones = (to_fields @ np.ones(basis.count)).reshape(-1, basis.fields)
    means = np.sum(fields * ones, axis=0) / np.sum(ones**2, axis=0)
    deviations = np.linalg.norm(fields - means * ones, axis=0)
    amplitudes = scales.amplitudes * np.maximum(1, defaults.RESPONSE_DEVIATIONS * deviations)
    is_larger = amplitudes > defaults.MIN_RESPONSE_GAIN * scales.amplitudes
    amplitudes = np.where(is_larger, amplitudes, scales.amplitudes)
    is_offset = np.abs(means) > defaults.MIN_RESPONSE_GAIN * amplitudes
    result = copy.copy(formulation)
    shifts = scales.shifts + np.where(is_offset, means, 0)
    result.scales = replace(scales, shifts=shifts, amplitudes=amplitudes)
    return result


def constant_state(formulation: CollocationProblem) -> BaseState:
    """Return constant fields, about which a linear problem is as it is about any others."""
    scales = formulation.scales
    return lambda points: scales.constant_jets(count_points(points))


def _refined_bases(
    formulation: CollocationProblem, wavenumbers: np.ndarray
) -> Iterator[TensorSplineBasis]:
    """Yield ever finer bases, from one that resolves these waves, while they can be afforded."""
    problem, scales = formulation.problem, formulation.scales
    axes, fields, max_dofs = problem.domain.axes, len(problem.fields), defaults.NULL_SPACE_MAX_DOFS
    for_waves = defaults.SPLINES_PER_RADIAN * (wavenumbers - scales.lowest_wavenumbers)
    target = defaults.NULL_SPACE_SPLINES[len(axes)] + for_waves * scales.lengths
    headroom = math.inf
    while headroom > 1.1:  # with less, the next basis would be much the same
        headroom = (max_dofs / fields / target.prod()) ** (1 / len(axes))
        counts = np.round(target * min(headroom, 1)).astype(int).tolist()
        if min(counts) < formulation.context.orders.degree + 4:
            return
        splines = {a: _splines(formulation, a, n) for a, n in zip(axes, counts, strict=True)}
        if (basis := TensorSplineBasis(splines, fields)).count > 2 * max_dofs:
            return  # with the kinks of many interfaces
        yield basis
        target = target * defaults.NULL_SPACE_REFINEMENT[len(axes)]


def _smallest_singular_value(
    formulation: CollocationProblem, state: BaseState, basis: TensorSplineBasis
) -> tuple[float, str]:
    """Return the smallest singular value, and the field that is largest in its mode.

    The value is measured at other points than the mode was found on, and less its rounding error.
    """
    fields, rng = formulation.problem.fields, np.random.default_rng
    jacobian, _, to_fields = _assemble(formulation, state, basis, GAUSS_NODES, rng(0))
    mode = _smallest_singular_vector(jacobian.toarray(), to_fields)
    jacobian, _, to_fields = _assemble(formulation, state, basis, _TEST_NODES, rng(1))
    rounding = min(1e-15 * np.linalg.norm(abs(jacobian) @ np.abs(mode)), defaults.UNRESOLVED_VALUE)
    norms = np.linalg.norm((to_fields @ mode).reshape(-1, len(fields)), axis=0)
    value = (np.linalg.norm(jacobian @ mode) - rounding) / np.linalg.norm(norms)
    return float(value), fields[norms.argmax()]


def _splines(formulation: CollocationProblem, name: str, count: int) -> BSplineBasis:
    """Return about `count` splines of high degree along one axis."""
    domain = formulation.problem.domain
    degree, span = min(defaults.NULL_SPACE_DEGREE, count - 1), domain.intervals[name]
    fractions = np.linspace(0, 1, 1 + count - degree * (name not in domain.periodic))
    if formulation.context.orders.degree == len(domain.axes) == 1 and not domain.periodic:
        graded = np.geomspace(1e-7, fractions[1], 30)[:-1]  # a mode may grow fast towards an end
        fractions = np.unique([*fractions, *graded, *(1 - graded)])
    return splines_along(formulation, name, span.low + span.length * fractions, degree)


def _greville(splines: BSplineBasis) -> np.ndarray:
    """Return the Greville abscissae: points between which no spline can hide."""
    if splines.periodic:
        return np.union1d(splines.breakpoints, _greville(replace(splines, periodic=False)))
    knots = np.pad(splines.breakpoints, splines.degree - 1, "edge")
    return np.unique(np.lib.stride_tricks.sliding_window_view(knots, splines.degree).mean(axis=1))


def _assemble(
    formulation: CollocationProblem,
    state: BaseState,
    basis: TensorSplineBasis,
    fractions: np.ndarray,
    rng: np.random.Generator,
) -> tuple[sparse.csr_array, np.ndarray, sparse.csr_array]:
    """Discretise the linearised problem, at these fractions of each cell between abscissae.

    Returns:
        The rows' Jacobian (rows, coefficients), their values, and the matrix that takes
        coefficients to the fields over their amplitudes. All are weighted to give L2 norms.
    """
    context, domain = formulation.context, formulation.problem.domain
    ends = {name: _greville(splines) for name, splines in basis.splines.items()}
    interior = cell_points(ends, fractions)
    if domain.part:  # a thin wall may lie between those points
        interior = sample_interior(domain, count_points(interior), rng)
        volumes = np.ones(count_points(interior))
    else:
        interior = select_points(interior, is_inside(domain, interior))
        volumes = np.prod([cell_widths(e, interior[name]) for name, e in ends.items()], axis=0)
    weights = np.sqrt(volumes / volumes.sum())
    # Several points for each spline that bears on a surface.
    surface_count = 12 * round(basis.count ** (1 - 1 / len(ends))) // len(ends) + 16
    latent, jacobians, residuals = np.zeros(0), [], []
    for term in formulation.residual_terms(later=False):
        points, scale = interior, weights
        if term.kind != INTERIOR:
            count = 1 if term.kind == GAUGE else surface_count
            points = formulation.sample(term, domain.time, count, rng)
            scale = np.full(count_points(points), count**-0.5)
        rows = replace(formulation.rows(term, points, None), scale=scale)
        system = CollocationSystem(context, normalise_rows(formulation.scales, [rows], latent))
        linear = system.linearise(state(system.points), latent)
        jacobians.append(basis.assemble(linear, system.points, context.orders))
        residuals.append(linear.values)
    columns, jets = basis.local_basis(interior, MultiIndexSet.closure([(0,) * len(ends)]))
    starts = columns.shape[1] * np.arange(len(columns) + 1)
    to_values = sparse.csr_array(
        ((weights[:, None] * jets[:, 0]).ravel(), columns.ravel(), starts),
        (len(columns), basis.count // basis.fields),
    )
    to_fields = sparse.kron(to_values, sparse.diags_array(1 / formulation.scales.amplitudes), "csr")
    return sparse.vstack(jacobians, "csr"), np.concatenate(residuals), to_fields


def _smallest_singular_vector(jacobian: np.ndarray, to_fields: sparse.csr_array) -> np.ndarray:
    """Minimise ‖jacobian·c‖/‖to_fields·c‖ over c, by QR. The normal equations would lose it."""
    norms = np.linalg.norm(jacobian, axis=0)
    ridge = np.diag(1e-14 * np.maximum(norms, np.median(norms[norms > 0])))
    root = scipy.linalg.qr(np.vstack([jacobian, ridge]), mode="raw", check_finite=False)[1]
    mode = np.random.default_rng(0).standard_normal(len(norms))
    for _ in range(defaults.INVERSE_ITERATIONS):
        weighted = to_fields.T @ (to_fields @ mode)
        mode = scipy.linalg.cho_solve((root, False), weighted, check_finite=False)
        mode /= np.linalg.norm(to_fields @ mode)
    return np.asarray(mode)
