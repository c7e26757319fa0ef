"""The errors of outputs that comparing solves would miss: of thresholds, maxima and junctions.

An output such as `mean(where(T > 330, 1, 0))` is often exact, and far off where the field lingers
near the threshold. No smooth model of its error can follow that. So each threshold is moved by the
error of the level set that it tests, and the change in the output is its error.
"""

import math
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import prediction as defaults
from kacflow.inputs.batch import Inputs
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.numerics.reference_elements import ReferenceElement
from kacflow.outputs.boundary_fluxes import boundary_correction
from kacflow.outputs.boundary_terms import boundary_terms
from kacflow.outputs.compute import evaluate_outputs
from kacflow.outputs.quadrature import uses_normal
from kacflow.outputs.sides import followed_levels
from kacflow.outputs.snapshots import (
    Snapshots,
    is_smooth_in_cells,
    is_smooth_maximum,
    threshold_shape,
    thresholds_in,
)
from kacflow.problem.language.symbolic import Maximum, Mean, Step, Total, reductions_in, symbol
from kacflow.problem.outputs import varies_in_space
from kacflow.problem.problem import Problem
from kacflow.spaces.backends import backend_of
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.field import Field

_MARGIN = symbol("margin of a threshold")


@lru_cache(maxsize=32)
def output_level_sets(problem: Problem) -> list[Expr]:
    """Return the level sets that the outputs test, less those that exist only on a boundary."""
    levels = set().union(*(thresholds_in(output, problem) for output in problem.outputs.values()))
    usable = (level for level in levels if not uses_normal(level, problem.domain))
    return sorted(usable, key=sympy.default_sort_key)


def threshold_errors(
    inputs: Inputs, solution: Field, times: np.ndarray, level_errors: np.ndarray | None = None
) -> np.ndarray:
    """Return (N, times, outputs): how far each output moves when its thresholds do.

    A condition on position counts as one, if it cuts the cells of a domain's own mesh.

    Args:
        inputs: The N inputs.
        solution: Their fields, (N, times, fields). Those of one input may be traced.
        times: The times of the snapshots.
        level_errors: The errors (N, times, levels) of `output_level_sets`. A threshold is moved
            by that, and by what the spacing of the quadrature's points adds.
    """
    problem, backend = inputs.problem, backend_of(solution.coefficients)
    errors = np.zeros((inputs.count, len(times), len(problem.outputs)))
    thresholds = output_level_sets(problem)
    for index, level in enumerate(
        [*thresholds, *_cutting_levels(problem, solution.discretisation)]
    ):
        level_set = _evaluate(inputs, solution, times, level).resize(solution.shape)
        if index < len(thresholds):
            margin = _quadrature_margin(level_set)
            margin += 0 if level_errors is None else level_errors[..., index]
        else:
            margin = _margin_in_cells(level_set)
        for column, output in enumerate(problem.outputs.values()):
            if output.has(Step(level)):
                steps = [Step(level + sign * _MARGIN) for sign in (-1, 0, 1)]
                shifted = [output.xreplace({Step(level): step}) for step in steps]
                # A function of position flips between the nodes too.
                is_pointwise = varies_in_space(output, problem.domain)
                fields = (
                    solution.sample(threshold_shape(solution.discretisation, solution.shape))
                    if is_pointwise
                    else solution
                )
                numbers = {_MARGIN.name: margin}
                values = evaluate_outputs(inputs, fields, times, shifted, numbers, backend)
                moved = values[:, :, 1:].distance(values[:, :, :-1]).max(axis=2, keepdims=True)
                errors = errors + backend.xp.where(np.arange(errors.shape[2]) == column, moved, 0)
    return errors


def _evaluate(inputs: Inputs, solution: Field, times: np.ndarray, expression: Expr) -> Field:
    backend = backend_of(solution.coefficients)
    return evaluate_outputs(inputs, solution, times, [expression], backend=backend)[:, :, 0]


def _quadrature_margin(level_set: Field) -> np.ndarray:
    """Return (N, times): a change in a level set that moves its zeros past a quadrature point."""
    discretisation, values, shape = (
        level_set.discretisation,
        level_set.coefficients,
        level_set.shape,
    )
    dimensions, xp = len(discretisation.domain.axes), namespace_of(values)
    finer = threshold_shape(discretisation, shape)
    space_axes = tuple(range(2, values.ndim))
    margin = xp.ptp(values, axis=space_axes) * math.prod(finer) ** (-1 / dimensions)
    if discretisation.is_nested and _has_points_in_planes(discretisation.elements(shape).element):
        margin = xp.maximum(margin, _margin_in_cells(level_set.sample(finer)))
    for axis in space_axes if len(shape) == dimensions and not discretisation.is_nested else ():
        steps_at_zeros = xp.abs(xp.diff(values, axis=axis)) * xp.diff(values > 0, axis=axis)
        largest = defaults.THRESHOLD_STEP_FRACTION * steps_at_zeros.max(axis=space_axes)
        margin = xp.maximum(margin, largest * shape[axis - 2] / finer[axis - 2])
    return as_array(margin)


def _cutting_levels(problem: Problem, discretisation: Discretisation) -> list[Expr]:
    """Return the functions of position at whose zeros an integrand or a maximum jumps in a cell."""
    if not discretisation.is_nested:
        return []
    reductions = (r for o in problem.outputs.values() for r in o.atoms(Total, Mean, Maximum))
    levels = {step.args[0] for reduction in reductions for step in reduction.atoms(Step)}
    levels -= {*discretisation.aligned_level_sets, *output_level_sets(problem)}
    levels -= followed_levels(problem, discretisation)
    domain = problem.domain
    cutting = (lv for lv in levels if varies_in_space(lv, domain) and not uses_normal(lv, domain))
    return sorted(cutting, key=sympy.default_sort_key)


def _has_points_in_planes(element: ReferenceElement) -> bool:
    """Return whether its rule is Gauss's along each axis, which leaves gaps all through a cell.

    A triangle's or a tetrahedron's leaves a gap only beside its faces.
    """
    return element.dimension == 1 or not element.is_simplex


def _margin_in_cells(level_set: Field) -> np.ndarray:
    """Return (N, times): a change that moves the zeros past a point in every cell that they cut."""
    elements = level_set.discretisation.elements(level_set.shape)
    element = elements.element
    if _has_points_in_planes(element):
        gap = defaults.CUBE_GAP / (element.order + 1)
    else:
        gap = defaults.SIMPLEX_GAP / element.order**2

    xp = namespace_of(level_set.coefficients)

    def across_cut_cells(values: np.ndarray) -> np.ndarray:
        in_cells = values[elements.cell_nodes]
        low, high = in_cells.min(axis=1), in_cells.max(axis=1)
        return as_array(xp.where((low < 0) & (high > 0), high - low, 0).max())

    return as_array(gap * xp.apply_along_axis(across_cut_cells, -1, level_set.coefficients))


def maximum_errors(inputs: Inputs, solution: Field, times: np.ndarray) -> np.ndarray:
    """Return (N, times, outputs): the error that a peak between the points can add.

    Nested grids may miss a peak alike, so comparing two of them does not show it.
    """
    outputs, batch = inputs.problem.outputs.values(), (inputs.count, len(times))
    errors = np.zeros((*batch, len(outputs)))
    is_nested = solution.discretisation.is_nested

    def is_smooth(maximum: Expr) -> bool:
        return is_smooth_in_cells(maximum.args[0]) if is_nested else is_smooth_maximum(maximum)

    for column, output in enumerate(outputs):
        if not all(map(is_smooth, output.atoms(Maximum))):  # it may lie on a patch's edge
            coarse = _evaluate(inputs, solution, times, output)
            fine = _evaluate(inputs, solution.oversample(), times, output)
            errors[..., column] += coarse.distance(fine)
        for maximum in filter(is_smooth, output.atoms(Maximum)):
            overshoot = _overshoot_in_cells if is_nested else _overshoot_between_points
            margin = overshoot(inputs, solution, times, maximum)
            errors[..., column] += _response(inputs, solution, times, output, maximum, margin)
    return errors


def junction_errors(inputs: Inputs, solution: Field, times: np.ndarray) -> np.ndarray:
    """Return (N, times, outputs): the error in a flux through a piece that meets a prescribed one.

    The residual at the nodes where they meet cannot be divided exactly. That part converges no
    faster than a derivative, and does not move while other cells are split. It is less than the
    correction on the facets there.
    """
    problem, batch = inputs.problem, (inputs.count, len(times))
    errors = np.zeros((*batch, len(problem.outputs)))
    for column, output in enumerate(problem.outputs.values()):
        for reduction in reductions_in(output):
            if not (terms := boundary_terms(reduction, problem)):
                continue
            snapshots = Snapshots(inputs, solution, times)
            snapshots.find_reductions(reduction.args[0])
            margin = boundary_correction(snapshots, reduction, terms, at_junctions=True)
            if margin.any():
                margin = margin.reshape(batch)
                errors[..., column] += _response(inputs, solution, times, output, reduction, margin)
    return errors


def _response(
    inputs: Inputs, solution: Field, times: np.ndarray, output: Expr, part: Expr, margin: np.ndarray
) -> np.ndarray:
    """Return (N, times): how far an output moves if a reduction in it grows by the margin."""
    shifted = [output, output.xreplace({part: part + _MARGIN})]
    values = evaluate_outputs(inputs, solution, times, shifted, {_MARGIN.name: margin})
    return values[:, :, 1].distance(values[:, :, 0])


def _overshoot_between_points(
    inputs: Inputs, solution: Field, times: np.ndarray, maximum: Expr
) -> np.ndarray:
    """Return (N, times): how far a peak can lie above the points of an oversampled level."""
    operand = _evaluate(inputs, solution, times, maximum.args[0])
    operand = operand.resize(solution.shape).oversample()
    sampled = operand.coefficients.reshape(inputs.count, len(times), -1)
    curvature = np.abs(operand.second_differences().coefficients).reshape(sampled.shape)
    peak = (sampled + defaults.PEAK_OVERSHOOT * curvature).max(axis=-1)
    return np.asarray(peak - sampled.max(axis=-1))


def _overshoot_in_cells(
    inputs: Inputs, solution: Field, times: np.ndarray, maximum: Expr
) -> np.ndarray:
    """Return (N, times): how far a peak can lie above the lattice on which it was sought."""
    overshoots = []
    for row in range(inputs.count):
        snapshots = Snapshots(inputs[row : row + 1], solution[row : row + 1], times)
        snapshots.find_reductions(maximum.args[0])
        values, cells = snapshots.peak_values(maximum, maximum.args[0])
        assert cells is not None
        overshoots.append(cells.lattice_error(values))
    return np.array(overshoots)
