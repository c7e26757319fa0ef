"""The error of an output that passes a field through a threshold, as in `where(T > 330, 1, 0)`.

Such an output is often exact, and far off where the field lingers near the threshold. No smooth
model of its error can follow that. So each threshold is moved by the error of what it tests.
"""

import math
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import (
    Maximum,
    Step,
    names_in,
    normal,
    outside_reductions,
    piece_of,
    symbol,
)
from kacflow.space.derived import derive, threshold_shape, thresholds_in
from kacflow.space.inputs import Inputs

_MARGIN = symbol("margin of a threshold")
_ABOVE = 5 / 8  # second differences: how far a peak can lie above a cell's middle, and more


@lru_cache(maxsize=32)
def tested_levels(problem: Problem) -> list[Expr]:
    """The functions of the fields whose sign an output tests, and that have a value everywhere."""
    normals = {normal(axis).name for axis in problem.domain.axes}
    levels = set().union(*(thresholds_in(output, problem) for output in problem.outputs.values()))
    usable = (level for level in levels if not names_in(outside_reductions(level)) & normals)
    return sorted(usable, key=sympy.default_sort_key)


def threshold_errors(
    inputs: Inputs, values: np.ndarray, times: np.ndarray, level_errors: np.ndarray | None = None
) -> np.ndarray:
    """(N, times, outputs), for fields (N, times, fields, *shape).

    `level_errors` (N, times, levels) are those of `tested_levels`. The spacing of the quadrature's
    points adds to them.
    """
    problem, space = inputs.problem, inputs.space
    result = np.zeros((*values.shape[:2], len(problem.outputs)))
    points = math.prod(threshold_shape(space, space.shape_of(values)))
    for index, level in enumerate(tested_levels(problem)):
        tested = derive(inputs, values, times, [level]).reshape(*values.shape[:2], -1)
        margin = np.ptp(tested, axis=-1) * points ** (-1 / len(problem.domain.axes))
        margin += 0 if level_errors is None else level_errors[..., index]
        for column, output in enumerate(problem.outputs.values()):
            if output.has(Step(level)):
                moved = [
                    output.xreplace({Step(level): Step(level + s * _MARGIN)}) for s in (-1, 0, 1)
                ]
                three = derive(inputs, values, times, moved, {_MARGIN.name: margin})
                result[..., column] += space.rms(np.diff(three, axis=2)).max(axis=2)
    return result


def maximum_errors(inputs: Inputs, values: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(N, times, outputs): what a peak between the points adds. Nested grids may miss it alike."""
    problem, space = inputs.problem, inputs.space
    result = np.zeros((*values.shape[:2], len(problem.outputs)))
    for column, output in enumerate(problem.outputs.values()):
        for largest in (part for part in output.atoms(Maximum) if not piece_of(part)):
            inner = derive(inputs, values, times, [largest.args[0]])[:, :, 0]
            finer = space.sample(inner, space.oversampled(space.shape_of(values)))
            peaks, tops = (
                each.reshape(*values.shape[:2], -1).max(axis=-1)
                for each in (finer + _ABOVE * np.abs(space.bends(finer)), finer)
            )
            moved = [output, output.xreplace({largest: largest + _MARGIN})]
            both = derive(inputs, values, times, moved, {_MARGIN.name: peaks - tops})
            result[..., column] += space.rms(both[:, :, 1] - both[:, :, 0])
    return result
