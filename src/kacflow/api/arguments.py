"""The arguments that several verbs share, checked and made uniform."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.files.arrays import real_array
from kacflow.files.formats import read_columns
from kacflow.files.naming import Hints
from kacflow.files.units import check_scale_names, convert_units
from kacflow.inputs.reader import ArraySource, SampleReader
from kacflow.problem.problem import Problem
from kacflow.spaces.points import Points, read_points

ProblemLike = Problem | str | Path
Times = Sequence[float] | np.ndarray | float | None

_DEFAULT_TIMES = 11


def as_problem(problem: ProblemLike, encoding: str | None = None) -> Problem:
    stated = problem if isinstance(problem, Problem) else Problem.load(problem, encoding=encoding)
    stated.check_mesh_groups()
    return stated


def paths_in(*arguments: object) -> tuple[Path, ...]:
    return tuple(Path(one).absolute() for one in arguments if isinstance(one, str | Path))


def as_times(times: Times, problem: Problem) -> np.ndarray:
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
    if array.min() < span.low:
        raise InputError(f"The time {array.min():g} is before the start, t = {span.low:g}.")
    if array.max() > span.low + limits.HORIZONS * span.length:
        raise InputError(
            f"The time {array.max():g} is past the limit of {limits.HORIZONS} times the problem's "
            "span."
        )
    return array


def as_points(at: ArraySource | None, members: SampleReader, hints: Hints) -> Points | None:
    """The scattered points that are asked for, if any are."""
    domain = members.problem.domain
    if hints.at_scale and not paths_in(at):
        raise InputError("--at-scale is for the file that --at names, and there is none.")
    if at is None:
        return None
    if isinstance(at, str | Path):
        at = _read_points_file(Path(at), members, hints)
    for name in at:
        if name not in domain.axes:
            raise InputError(f"The points have '{name}', not an axis. {suggest(name, domain.axes)}")
    return read_points(at, domain, scattered=True)


def _read_points_file(path: Path, members: SampleReader, hints: Hints) -> dict[str, np.ndarray]:
    domain = members.problem.domain
    columns = read_columns(path, domain.axes, hints)
    if "t" in columns.arrays and not domain.steady:
        raise InputError(f"{path} has times, which would be ignored. Ask for times with --times.")
    meanings = {columns.find(axis, domain.axes): axis for axis in domain.axes}
    check_scale_names(hints.at_scale, domain.axes, "--at-scale")
    for name, axis in meanings.items():
        units = members.units.get(axis), columns.metadata_of(name).unit
        if axis in hints.scale and axis not in hints.at_scale and units[0] not in (None, units[1]):
            raise InputError(
                f"--scale {axis} would apply to both {members.file.source} and {path}, which give "
                f"{axis} in {' and in '.join(unit or 'no unit' for unit in units)}. Give the "
                f"factor for {path} with --at-scale {axis}=FACTOR."
            )
    scale = {**hints.scale, **hints.at_scale}
    columns, assumed = convert_units(columns, meanings, scale, None, "--at-scale {}=FACTOR")
    assumed.check(domain.ranges, within=domain.axes)
    return {axis: columns.read_finite(name) for name, axis in meanings.items()}


def check_output_size(*sizes: int) -> None:
    if (size := 8 * math.prod(sizes)) > limits.OUTPUT_BYTES:
        raise InputError(
            f"The result would take {size / 2**30:.1f} GiB, past the limit of "
            f"{limits.OUTPUT_BYTES // 2**30} GiB in memory. Ask for fewer inputs, times or points."
        )
