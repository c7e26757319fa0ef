"""Solving inputs that have shapes or sources of their own: on the moved mesh, or on a new one."""

import math
from dataclasses import replace

import numpy as np

from kacflow.defaults.solvers import MAX_SOLVE_SECONDS
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.user_arrays import ResampledInputs
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.outputs import varies_in_space
from kacflow.problem.settings import Tolerance
from kacflow.solvers.scheme import Scheme
from kacflow.solvers.solve import SolveResult, solve
from kacflow.spaces.choice import discretise
from kacflow.spaces.moving.nodes import moved_points
from kacflow.spaces.points import Points, inside_region


def moves_to(inputs: Inputs) -> np.ndarray:
    """Return (N,): whether the reference mesh serves each input, whose shape is in its ranges."""
    if _source_positions(inputs):
        return np.zeros(inputs.count, bool)
    if not (deformation := inputs.problem.deformation):
        return np.ones(inputs.count, bool)
    values = np.transpose([inputs.values[name] for name in deformation.names])
    low, high = deformation.family.ranges.T
    return np.asarray((np.abs(2 * values - low - high) <= (high - low) * (1 + 1e-6)).all(axis=1))


def _source_positions(inputs: Inputs) -> list[str]:
    """Return the random numbers that place a source, if a mesh could be fitted to each input's."""
    problem, domain = inputs.problem, inputs.problem.domain
    if len(domain.axes) == 1 or any(array.ndim > 1 for array in inputs.values.values()):
        return []
    names = [set().union(*map(names_in, support.levels)) for support in problem.sources]
    shape = problem.deformation.names if problem.deformation else ()
    resting = set().union(*(each.union(shape) for each in names if "t" not in each))
    return [name for name in problem.scalar_inputs if name in resting]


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
    """Solve one input with its shape and its sources fixed. A point outside that gives NaN."""
    inputs, problem = resampled.inputs, resampled.inputs.problem
    names = [
        *(problem.deformation.names if problem.deformation else ()),
        *_source_positions(inputs),
    ]
    numbers = {name: float(inputs.values[name][0]) for name in names}
    try:
        fixed = problem.with_changes({f"parameters.{name}": each for name, each in numbers.items()})
    except InputError as fault:
        listed = ", ".join(f"{name} = {value:g}" for name, value in numbers.items())
        raise InputError(f"With {listed}: {fault}") from None
    moved = moved_points(problem, points, inputs.values, np) if problem.deformation else None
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
