"""The arguments that several verbs share, checked and made uniform."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.files.arrays import real_array
from kacflow.files.formats import read_columns
from kacflow.files.naming import Hints
from kacflow.files.units import check_scale_names, convert_units
from kacflow.inputs.reader import ArraySource, SampleReader, check_components
from kacflow.inputs.user_arrays import resample_inputs
from kacflow.problem.checks import check_mesh_groups
from kacflow.problem.coordinates import columns_with_own_axes, hints_with_own_axes
from kacflow.problem.domain import Domain
from kacflow.problem.problem import Problem
from kacflow.problem.wording import speak_of
from kacflow.spaces.points import Points, check_times, read_points

ProblemLike = Problem | str | Path
Times = Sequence[float] | np.ndarray | float | None

_DEFAULT_TIMES = 11
_DIAGONAL_POINTS = 21


def as_problem(problem: ProblemLike, encoding: str | None = None) -> Problem:
    """Return the problem, loading it first if it is a path or the name of an example."""
    if not isinstance(problem, Problem):
        problem = Problem.load(problem, encoding=encoding)
    speak_of(problem)
    check_mesh_groups(problem)
    return problem


def paths_in(*arguments: object) -> tuple[Path, ...]:
    """Return the arguments that are paths, made absolute, so that no result overwrites them."""
    return tuple(Path(one).absolute() for one in arguments if isinstance(one, str | Path))


def as_times(times: Times, problem: Problem) -> np.ndarray:
    """Return the user's times of the snapshots. A steady problem has one, which is nominal.

    Raises `InputError` for a time before the start or far past the end, or any time if steady.
    """
    span = problem.domain.time
    if problem.domain.steady:
        if times is not None:
            raise InputError("The problem is steady, so it has no times to ask for.")
        return np.array([span.high])
    if times is None:
        return np.linspace(span.low, span.high, _DEFAULT_TIMES)
    array = np.atleast_1d(real_array(times, "The list of times"))
    if array.ndim > 1 or len(array) > limits.TIMES:
        raise InputError(f"Give the times as one list, within the limit of {limits.TIMES}.")
    if problem.domain.is_hypercube:  # nothing can answer past the span, in either direction
        check_times(array, problem.domain)
        return np.asarray(array.clip(span.low, span.high))
    if problem.is_backward and array.max() > span.high:
        raise InputError(f"The time {array.max():g} is after the final value, t = {span.high:g}.")
    if not problem.is_backward and array.min() < span.low:
        raise InputError(f"The time {array.min():g} is before the start, t = {span.low:g}.")
    farthest = array[np.argmax(np.abs(array - problem.start_time))]
    if abs(farthest - problem.start_time) > limits.HORIZONS * span.length:
        raise InputError(
            f"The time {farthest:g} is past the limit of {limits.HORIZONS} times the problem's "
            "span."
        )
    return array


def equation_times(times: np.ndarray, problem: Problem) -> np.ndarray:
    """Return the user's times as the equations have them. Rounding puts none before the data."""
    return np.maximum(problem.domain.clock(times), problem.domain.time.low)


def in_users_order(values: Any, domain: Domain) -> Any:
    """Return values at times (..., times) that rise by the other of the two `Domain.clock`s."""
    return values[..., ::-1] if domain.is_backward else values


def as_points(
    at: ArraySource | Points | None,
    domain: Domain,
    hints: Hints,
    samples: SampleReader | None = None,
) -> Points | None:
    """Return the scattered points that `at` asks for, or None if it is None.

    The units of a file of points are checked against those of the inputs' `samples`. Raises
    `InputError` unless there is one concrete vector for each axis, within the domain.
    """
    if hints.at_scale and not paths_in(at):
        raise InputError("--at-scale is for the file that --at names, and there is none.")
    if at is None or isinstance(at, Points):
        return at
    if isinstance(at, str | Path):
        at = _read_points_file(Path(at), domain, hints, samples)
    at = split_components(domain.names.by_own_axis(at) if domain.names else at, domain)
    for name in at:
        if name not in domain.axes:
            raise InputError(f"The points have '{name}', not an axis. {suggest(name, domain.axes)}")
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(at[name])):
            raise InputError(
                f"The points' '{name}' is traced by JAX, and must be a constant. Give a NumPy "
                "array that is not an argument of jit, vmap or grad. For a derivative in space, "
                f'add an output such as slope = "u_{name}".'
            )
    return read_points(at, domain, scattered=True)


def _read_points_file(
    path: Path, domain: Domain, hints: Hints, samples: SampleReader | None
) -> dict[str, np.ndarray]:
    names, hints = domain.names, hints_with_own_axes(hints, domain.names)
    columns = read_columns(path, (*domain.axes, *names.by_axis.values()), hints)
    columns = columns_with_own_axes(columns, names, ())
    check_components(columns, domain)
    if columns.line_numbers is None:
        if _holds_every_axis(columns.arrays, domain):  # then x's unit and factor are each axis's
            metadata = dict.fromkeys(domain.axes, columns.metadata_of("x"))
            columns = replace(columns, metadata={**columns.metadata, **metadata})
            scale, at_scale = (_x_for_all(each, domain) for each in (hints.scale, hints.at_scale))
            hints = replace(hints, scale=scale, at_scale=at_scale)
        columns = replace(columns, arrays=split_components(columns.arrays, domain))
    if "t" in columns.arrays and not domain.steady:
        raise InputError(f"{path} has times, which would be ignored. Ask for times with --times.")
    axis_of = {columns.find(axis, domain.axes): axis for axis in domain.axes}
    check_scale_names(hints.at_scale, domain.axes, "--at-scale")
    for name, axis in axis_of.items():
        if samples is None or axis not in hints.scale or axis in hints.at_scale:
            continue
        units = samples.units.get(axis), columns.metadata_of(name).unit
        if units[0] not in (None, units[1]):
            raise InputError(
                f"--scale {axis} would apply to both {samples.file.source} and {path}, which give "
                f"{axis} in {' and in '.join(unit or 'no unit' for unit in units)}. Give the "
                f"factor for {path} with --at-scale {axis}=FACTOR."
            )
    scale = {**hints.scale, **hints.at_scale}
    columns, assumed = convert_units(columns, axis_of, scale, None, "--at-scale {}=FACTOR")
    assumed.check(domain.ranges, within=domain.axes)
    return {axis: columns.read_finite(name) for name, axis in axis_of.items()}


def _x_for_all(factors: Mapping[str, float], domain: Domain) -> dict[str, float]:
    """Return the factors, with x's for each axis that has none."""
    return {axis: factors["x"] for axis in domain.axes if "x" in factors} | dict(factors)


def _holds_every_axis(arrays: Mapping[str, Any], domain: Domain) -> bool:
    """Return whether `x` is a matrix, on a domain that has y or z and was given neither."""
    others = set(domain.axes) - {"x"}
    if "x" not in domain.axes or not others or others & {str(name).lower() for name in arrays}:
        return False
    try:
        return np.ndim(arrays.get("x", ())) == 2
    except (TypeError, ValueError):  # a list that is traced or ragged, which the caller refuses
        return False


def split_components(arrays: Mapping[str, Any], domain: Domain) -> Mapping[str, Any]:
    """Return the arrays, with an `x` (..., dimensions) that holds every axis split into them."""
    if "x" not in arrays or not (domain.is_hypercube or _holds_every_axis(arrays, domain)):
        return arrays
    axes, vectors = domain.axes, arrays["x"]
    vectors = vectors if isinstance(vectors, jax.Array) else np.asarray(vectors)
    if len(axes) == 1 and vectors.shape[-1:] != (1,):
        vectors = vectors[..., None]
    if vectors.shape[-1:] != (len(axes),):
        raise InputError(f"'x' has shape {vectors.shape}, and needs (points, {len(axes)}).")
    others = {name: arrays[name] for name in arrays if name != "x"}
    return others | {axis: vectors[..., index] for index, axis in enumerate(axes)}


def diagonal_points(domain: Domain) -> Points:
    """Return the default points of a domain with dimensions: even ones along its main diagonal."""
    return Points(
        domain, dict.fromkeys(domain.axes, np.linspace(*domain.side, _DIAGONAL_POINTS)), True
    )


def parameter_rows(problem: Problem, arrays: Mapping[str, Any]) -> np.ndarray:
    """Return a user's inputs to a problem with dimensions as (N, parameters), or (1, 0) if none."""
    for name in sorted(arrays.keys() - problem.random.keys()):
        raise InputError(
            f"The input has '{name}', and needs only {', '.join(problem.random)}. Give points "
            "with --at."
        )
    inputs = resample_inputs(problem, arrays).inputs
    return np.array([inputs.values[name] for name in problem.random]).reshape(-1, inputs.count).T


def check_output_size(*sizes: int) -> None:
    """Raise `InputError` if a float64 array of this shape would be too large for memory."""
    if (size := 8 * math.prod(sizes)) > limits.OUTPUT_BYTES:
        raise InputError(
            f"The result would take {size / 2**30:.1f} GiB, past the limit of "
            f"{limits.OUTPUT_BYTES // 2**30} GiB in memory. Ask for fewer inputs, times or points."
        )
