"""The error of an output that passes a field through a threshold, as in `where(T > 330, 1, 0)`.

Such an output is often exact, and far off where the field lingers near the threshold. No smooth
model of its error can follow that. So each threshold is moved by the error of what it tests.
"""

import math
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.inputs.batch import Inputs
from kacflow.outputs.compute import (
    evaluate_outputs,
    is_smooth_maximum,
    threshold_shape,
    thresholds_in,
)
from kacflow.problem.language.symbolic import (
    Maximum,
    Step,
    mask_reductions,
    names_in,
    normal,
    symbol,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.field import Field

_MARGIN = symbol("margin of a threshold")
_PEAK_OVERSHOOT = (
    5 / 8
)  # second differences: how far a peak can lie above a cell's middle, and more


@lru_cache(maxsize=32)
def output_level_sets(problem: Problem) -> list[Expr]:
    """The functions of the fields whose sign an output tests, and that have a value everywhere."""
    normals = {normal(axis).name for axis in problem.domain.axes}
    levels = set().union(*(thresholds_in(output, problem) for output in problem.outputs.values()))
    usable = (level for level in levels if not names_in(mask_reductions(level)) & normals)
    return sorted(usable, key=sympy.default_sort_key)


def threshold_errors(
    inputs: Inputs, solution: Field, times: np.ndarray, level_errors: np.ndarray | None = None
) -> np.ndarray:
    """(N, times, outputs), for a solution (N, times, fields).

    `level_errors` (N, times, levels) are those of `tested_levels`. The spacing of the quadrature's
    points adds to them.
    """
    problem = inputs.problem
    result = np.zeros((inputs.count, len(times), len(problem.outputs)))
    for index, level in enumerate(output_level_sets(problem)):
        margin = _quadrature_margin(evaluate_outputs(inputs, solution, times, [level])[:, :, 0])
        margin += 0 if level_errors is None else level_errors[..., index]
        for column, output in enumerate(problem.outputs.values()):
            if output.has(Step(level)):
                moved = [
                    output.xreplace({Step(level): Step(level + s * _MARGIN)}) for s in (-1, 0, 1)
                ]
                three = evaluate_outputs(inputs, solution, times, moved, {_MARGIN.name: margin})
                result[..., column] += three[:, :, 1:].distance(three[:, :, :-1]).max(axis=2)
    return result


def _quadrature_margin(level_set: Field) -> np.ndarray:
    """(N, times): a change in a level set (N, times) that moves its zeros past some point."""
    discretisation, level = level_set.discretisation, level_set.coefficients
    shape, axes = level_set.shape, len(discretisation.domain.axes)
    finer, places = threshold_shape(discretisation, shape), tuple(range(2, level.ndim))
    result = np.ptp(level, axis=places) * math.prod(finer) ** (-1 / axes)
    for axis in places if len(shape) == axes else ():
        rises = np.abs(np.diff(level, axis=axis)) * np.diff(level > 0, axis=axis)
        result = np.maximum(
            result, 0.6 * rises.max(axis=places) * shape[axis - 2] / finer[axis - 2]
        )
    return np.asarray(result)


def maximum_errors(inputs: Inputs, solution: Field, times: np.ndarray) -> np.ndarray:
    """(N, times, outputs): what a peak between the points adds. Nested grids may miss it alike."""
    outputs, batch = inputs.problem.outputs.values(), (inputs.count, len(times))
    result = np.zeros((*batch, len(outputs)))
    for column, output in enumerate(outputs):
        if not all(map(is_smooth_maximum, output.atoms(Maximum))):  # it may lie on a patch's edge
            own, closer = (
                evaluate_outputs(inputs, each, times, [output])[:, :, 0]
                for each in (solution, solution.oversample())
            )
            result[..., column] += own.distance(closer)
        for largest in filter(is_smooth_maximum, output.atoms(Maximum)):
            inner = evaluate_outputs(inputs, solution, times, [largest.args[0]])[:, :, 0]
            finer = inner.oversample()
            overshoot = _PEAK_OVERSHOOT * np.abs(finer.second_differences().coefficients)
            peaks, tops = (
                each.reshape(*batch, -1).max(axis=-1)
                for each in (finer.coefficients + overshoot, finer.coefficients)
            )
            moved = [output, output.xreplace({largest: largest + _MARGIN})]
            both = evaluate_outputs(inputs, solution, times, moved, {_MARGIN.name: peaks - tops})
            result[..., column] += both[:, :, 1].distance(both[:, :, 0])
    return result
