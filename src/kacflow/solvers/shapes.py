"""Solving inputs that have shapes of their own: on the moved mesh, or else on a new one."""

import math
from dataclasses import replace

import numpy as np

from kacflow.defaults.solvers import MAX_SOLVE_SECONDS
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.user_arrays import ResampledInputs
from kacflow.problem.forms.lowering import lowered
from kacflow.problem.outputs import varies_in_space
from kacflow.problem.settings import Tolerance
from kacflow.solvers.scheme import Scheme
from kacflow.solvers.solve import SolveResult, solve
from kacflow.spaces.choice import discretise
from kacflow.spaces.moving.nodes import moved_points
from kacflow.spaces.points import Points, inside_region


def moves_to(inputs: Inputs) -> np.ndarray:
    """Return (N,): whether the reference mesh serves each input, whose shape is in its ranges."""
    if not (deformation := inputs.problem.deformation):
        return np.ones(inputs.count, bool)
    values = np.transpose([inputs.values[name] for name in deformation.names])
    low, high = deformation.family.ranges.T
    return np.asarray((np.abs(2 * values - low - high) <= (high - low) * (1 + 1e-6)).all(axis=1))


def solve_on_shapes(
    scheme: Scheme,
    resampled: ResampledInputs,
    times: np.ndarray,
    points: Points,
    tolerance: Tolerance,
    max_seconds: float = MAX_SOLVE_SECONDS,
) -> SolveResult:
    """Return what `solve` does, for any problem. A shape outside its ranges is meshed afresh."""
    if (is_moved := moves_to(resampled.inputs)).all():
        return solve(scheme, resampled, times, points, tolerance, max_seconds)
    rows, parts = [], []
    if is_moved.any():
        rows.append(np.flatnonzero(is_moved))
        parts.append(solve(scheme, resampled[rows[0]], times, points, tolerance, max_seconds))
    for row in np.flatnonzero(~is_moved)[:, None]:
        rows.append(row)
        parts.append(_solve_remeshed(scheme, resampled[row], times, points, tolerance, max_seconds))
    order = np.argsort(np.concatenate(rows))
    return replace(
        max(parts, key=lambda part: math.prod(part.finest.shape)),
        values=np.concatenate([part.values for part in parts])[order],
        errors=np.concatenate([part.errors for part in parts])[order],
        converged=all(part.converged for part in parts),
        relative_error=max(part.relative_error for part in parts),
        unbounded={name: note for part in parts for name, note in part.unbounded.items()},
    )


def _solve_remeshed(
    scheme: Scheme,
    resampled: ResampledInputs,
    times: np.ndarray,
    points: Points,
    tolerance: Tolerance,
    max_seconds: float,
) -> SolveResult:
    """Solve one input as a problem of a fixed shape. A point outside that gives NaN."""
    inputs, problem = resampled.inputs, resampled.inputs.problem
    assert problem.deformation
    numbers = {name: float(inputs.values[name][0]) for name in problem.deformation.names}
    try:
        fixed = lowered(problem.with_fixed_shape(numbers))
    except InputError as fault:
        listed = ", ".join(f"{name} = {value:g}" for name, value in numbers.items())
        raise InputError(f"With {listed}: {fault}") from None
    moved = moved_points(problem, points, inputs.values, np)
    rows = np.concatenate(list(moved.values())).T if moved else points.to_array()
    inside = inside_region(Points.from_array(fixed.domain, rows))
    # The outputs that are numbers need some point.
    somewhere = discretise(fixed).points(discretise(fixed).any_shape).to_array()[:1]
    at = Points.from_array(fixed.domain, np.vstack([rows[inside], somewhere]))
    others = {name: values for name, values in inputs.values.items() if name not in numbers}
    own = replace(resampled, inputs=Inputs(fixed, 1, others, inputs.histories))
    solved = solve(scheme, own, times, at, tolerance, max_seconds)
    values = np.full((*solved.values.shape[:3], len(rows)), np.nan)
    values[..., inside] = solved.values[..., :-1]
    for index, output in enumerate(problem.outputs.values(), len(problem.fields)):
        if not varies_in_space(output, problem.domain):
            values[:, :, index] = solved.values[:, :, index, -1:]
    return replace(solved, values=values.reshape(*values.shape[:3], *points.shape))
