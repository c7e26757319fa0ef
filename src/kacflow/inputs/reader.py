"""Reading an operator's inputs, and any solutions, from a file in any layout, in batches."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kacflow.errors import InputError
from kacflow.files.axes import OrderedArrays, order_axes
from kacflow.files.columns import Columns
from kacflow.files.dimensions import POINT_DIM, SAMPLE_DIM
from kacflow.files.formats import read_columns
from kacflow.files.naming import Hints, rename_columns
from kacflow.files.tables.pivot import Axes, SampleLabels
from kacflow.files.timestamps import read_origin
from kacflow.files.units import check_scale_names, convert_units
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.inputs.history import history_clock
from kacflow.inputs.user_arrays import are_scattered, required_inputs
from kacflow.problem.coordinates import columns_with_own_axes, hints_with_own_axes
from kacflow.problem.domain import Domain
from kacflow.problem.hidden import as_stated
from kacflow.problem.problem import Problem
from kacflow.spaces.points import Points, read_points

ArraySource = Mapping[str, Any] | str | Path

_CHUNK_VALUES = 2**21
_MAX_BATCH_SIZE = 4096
_MAX_NUMBER_ROWS = 2**15


def open_columns(
    source: ArraySource,
    problem: Problem,
    hints: Hints,
    functions: tuple[str, ...],
    role: Literal["inputs", "solutions", "points"] = "solutions",
) -> Columns:
    """Open a file or a mapping of arrays, with the problem's names and in its units.

    Args:
        source: A path, or arrays by name.
        problem: The problem whose names and units to use.
        hints: The user's options for the file. If there are none and the problem lists the file as
            training data, that entry's are used.
        functions: The names of the functions that it should hold, or of the coordinates for
            "points".
        role: What the file is for, which decides what is checked.

    Raises:
        InputError: It cannot be read, or its names, units or constants contradict the problem.
    """
    domain, option = problem.domain, "--scale {}=FACTOR"
    known = (
        *domain.coordinates,
        *problem.result_names,
        *problem.document.get("parameters", {}),
        *(field + _data_suffix(problem) for field in problem.fields),
        SAMPLE_DIM,
    )
    used = functions if role == "points" else known
    if isinstance(source, str | Path):
        for path, entry in problem.data.training_files():
            if path == source and hints == Hints():
                hints, option = problem.data.hints(entry), f"{entry.location}.scale.{{}} = FACTOR"
        hints = hints_with_own_axes(hints, domain.names)
        columns = read_columns(Path(source), (*used, *domain.names.by_axis.values()), hints)
        columns = columns_with_own_axes(columns, domain.names, known, hints)
        columns = rename_columns(columns, known, hints, () if role == "points" else functions, used)
    elif isinstance(source, Mapping):
        hints = hints_with_own_axes(hints, domain.names)
        columns = columns_with_own_axes(Columns("The input", source), domain.names, known, hints)
        columns = rename_columns(columns, known, hints, (), used) if hints.names else columns
    else:
        raise InputError("Give arrays by name, as in {'x': x, 'u': u}, or the path of a file.")
    check_components(columns, domain)
    check_scale_names(hints.scale, known if role != "points" else domain.coordinates, "The scale")
    time_origin = read_origin(hints.time_origin) if hints.time_origin else problem.data.time_origin
    meanings = {name: name for name in used if name in columns.arrays and name != SAMPLE_DIM}
    columns, assumed = convert_units(
        columns, meanings, hints.scale, time_origin, option, role != "points"
    )
    # An operator answers past the span of time, so its files may go on beyond it.
    within = domain.axes if problem.random else domain.coordinates
    varied = {axis for name in functions if role == "inputs" for axis in problem.random[name].axes}
    assumed.check(domain.ranges, within, varied - {"t"})
    if role != "points" or not columns.canonical_order:
        _check_constants(problem, columns)
    return columns


def check_components(columns: Columns, domain: Domain) -> None:
    """Refuse columns x[0], x[1] and so on that are not just those of a domain with dimensions."""
    found = {name.lower() for name in columns.names if re.fullmatch(r"[xX]\[\d+\]", name)}
    if domain.is_hypercube and found and found != set(domain.axes):
        raise InputError(
            f"{columns.source} has {len(found)} components of x, and needs those from x[0] to "
            f"{domain.axes[-1]}."
        )


def arrange_for_problem(
    columns: Columns, variables: Mapping[str, Axes], problem: Problem, hints: Hints
) -> OrderedArrays:
    """Arrange columns as a dataset in which each of the `variables` has the axes given for it."""
    domain = problem.domain
    lines = {a: (s.low, s.high, a in domain.periodic) for a, s in domain.intervals.items()}
    hints = hints_with_own_axes(hints, domain.names)
    return order_axes(columns, variables, lines if domain.is_box else {}, hints)


@dataclass(frozen=True, eq=False)
class SampleReader:
    """Reads samples of a problem's inputs from a dataset, a batch at a time."""

    problem: Problem
    file: OrderedArrays
    sources: dict[str, str]  # the variable that holds each input
    units: dict[str, str]  # the unit that the file states for each array, if any

    @classmethod
    def from_source(cls, problem: Problem, source: ArraySource, hints: Hints) -> "SampleReader":
        """Open a source of inputs. Of a field with several snapshots, the first is the input."""
        functions = tuple(name for name, declared in problem.random.items() if declared.axes)
        columns = open_columns(source, problem, hints, functions, "inputs")
        initial_names = _initial_value_names(problem, columns)
        names = {
            name.removesuffix(_data_suffix(problem)) if name in initial_names.values() else name
            for name in columns.names
            if name
            in (*problem.random, *problem.fields, *initial_names.values(), *problem.domain.axes)
            or not columns.metadata_of(name).optional
        }
        if not columns.canonical_order:  # such a file holds much else
            names &= {*problem.random, *problem.fields}
            _check_has_inputs(problem, columns, names)
        timed = "t" in columns.arrays and not problem.time_inputs and not problem.domain.steady
        inputs = required_inputs(problem, names - {SAMPLE_DIM, *["t"] * timed})
        optional = ("t?",) * (not problem.domain.steady)
        variables = {
            initial_names.get(name, name): axes + optional * (initial_names.get(name) == name)
            for name, axes in inputs.items()
        }
        file = arrange_for_problem(columns, variables, problem, hints)
        is_time_used = any("t" in variable.axes for variable in file.variables.values())
        if timed and columns.canonical_order and not is_time_used:
            raise InputError(
                "The input has 't', which would be ignored. Ask for times with --times."
            )
        sources = {name: initial_names.get(name, name) for name in inputs}
        return cls(problem, file, sources, _units(columns))

    @classmethod
    def with_solutions(cls, problem: Problem, columns: Columns, hints: Hints) -> "SampleReader":
        """Open one file that holds each field at some times, and the inputs that led to them."""
        domain = problem.domain
        initial_names = _initial_value_names(problem, columns)
        provided = {name for name in problem.random if name in columns.arrays}
        for field in as_stated(problem).fields:
            columns.find(field)
            if field in problem.random or not provided >= set(problem.initial_inputs(field)):
                provided = provided - set(problem.initial_inputs(field)) | {field}
        inputs = required_inputs(problem, provided)
        variables = {initial_names.get(name, name): axes for name, axes in inputs.items()}
        variables |= dict.fromkeys(as_stated(problem).fields, domain.file_axes)
        file = arrange_for_problem(columns, variables, problem, hints)
        sources = {name: initial_names.get(name, name) for name in inputs}
        return cls(problem, file, sources, _units(columns))

    def match_solutions(self, solutions: Columns, hints: Hints) -> OrderedArrays:
        """Return solutions from a file of their own, in the order of these inputs.

        Raises:
            InputError: Their points or their number differ from those of the inputs.
        """
        problem = as_stated(self.problem)
        variables = {solutions.find(field): problem.domain.file_axes for field in problem.fields}
        file = arrange_for_problem(solutions, variables, problem, hints)
        for axis in filter(file.coordinates.__contains__, problem.domain.axes):
            found, span = file.coordinates[axis], problem.domain.intervals[axis]
            expected = self.file.coordinates.get(axis, found)
            tolerance = COORDINATE_RTOL * span.length
            if found.shape != expected.shape or np.abs(found - expected).max() > tolerance:
                raise InputError(
                    f"The coordinate '{axis}' in {file.source} differs from that of the inputs."
                )
        if file.count != self.count:
            raise InputError(f"{file.source} has {file.count} solutions, for {self.count} inputs.")
        return file.reindex_like(self.file)

    def with_points_of(self, solutions: OrderedArrays) -> "SampleReader":
        """Return a reader that takes any coordinate that it lacks from the solutions."""
        axes = self.problem.domain.axes
        coordinates = {axis: line for axis, line in solutions.coordinates.items() if axis in axes}
        file = replace(self.file, coordinates=coordinates | self.file.coordinates)
        return replace(self, file=file)

    @property
    def count(self) -> int:
        """The number of samples."""
        return self.file.count

    @property
    def points(self) -> Points | None:
        """The points that the inputs are given at, or None if an axis has no coordinate."""
        domain, file = self.problem.domain, self.file
        if not set(domain.axes) <= set(file.coordinates):
            return None
        lines = {axis: file.coordinates[axis] for axis in domain.axes}
        wide = [
            v.axes
            for v in file.variables.values()
            if len({*v.axes} & {*"xyz"}) > 1 or POINT_DIM in v.axes
        ]
        scattered = POINT_DIM in wide[0] if wide else are_scattered(lines, [])
        return read_points(lines, domain, scattered)

    def labels(self, rows: slice = slice(None)) -> SampleLabels | None:
        """Return the labels that a table gave these samples, to write beside their answers."""
        labels = self.file.labels
        return labels and SampleLabels(labels.values[rows], labels.cells[rows])

    def numbers(self, rows: slice = slice(None)) -> dict[str, np.ndarray]:
        """Return each input that is one number, as (N,) for these samples."""
        random, count = self.problem.random, len(range(self.count)[rows])
        names = (name for name in random if name in self.sources and not random[name].axes)
        return {n: np.broadcast_to(self.file.read(self.sources[n], rows), count) for n in names}

    def batches(self, values_per_sample: int = 1) -> Iterator[slice]:
        """Return slices of the samples that fit in memory, with answers of this size."""
        max_size = _CHUNK_VALUES // max(self.file.values_per_sample, values_per_sample)
        problem = self.problem
        has_functions = problem.coefficients or any(map(problem.initial_inputs, problem.fields))
        # A function may be resampled on many more points than the file has.
        most = _MAX_BATCH_SIZE if has_functions or problem.domain.is_hypercube else _MAX_NUMBER_ROWS
        size = 2 ** int(np.log2(np.clip(max_size, 1, most)))
        return (slice(first, min(first + size, self.count)) for first in range(0, self.count, size))

    def read(self, rows: slice = slice(None)) -> dict[str, np.ndarray]:
        """Return the coordinates, and each input with a row for each of these samples.

        Any times are those of the equations: see `Domain.clock`.
        """
        problem, file, count = self.problem, self.file, len(range(self.count)[rows])
        kept = problem.domain.coordinates if problem.time_inputs else problem.domain.axes
        result = {axis: file.coordinates[axis] for axis in kept if axis in file.coordinates}
        if "t" in result:
            result["t"] = history_clock(result["t"], problem)
        for name, source in self.sources.items():
            axes = file.variables[source].axes
            has_snapshots = "t" in axes and name not in problem.time_inputs
            times = self._first_snapshot(name) if has_snapshots else slice(None)
            values = file.read(source, rows, times)
            values = values if "N" in axes else np.broadcast_to(values, (count, *values.shape))
            result[name] = values[:, 0] if has_snapshots else values
        return result

    def _first_snapshot(self, name: str) -> slice:
        problem, times = self.problem, self.file.coordinates["t"]
        first = int(problem.domain.clock(times).argmin())
        if abs(times[first] - problem.start_time) > COORDINATE_RTOL * problem.domain.time.length:
            raise InputError(
                f"'{name}' in {self.file.source} {'ends' if problem.is_backward else 'starts'} at "
                f"t = {times[first]:g}, and its value at t = {problem.start_time:g} is needed. "
                f"Name the array that has it: --name {name}=... in an input, or --name "
                f"{name}{_data_suffix(problem)}=... beside solutions."
            )
        return slice(first, first + 1)


def _units(columns: Columns) -> dict[str, str]:
    return {name: columns.metadata_of(name).unit for name in columns.names}


def _initial_value_names(problem: Problem, columns: Columns) -> dict[str, str]:
    """Return the name of the array that has each field's initial value."""
    suffix = _data_suffix(problem)
    return {f: f + suffix if f + suffix in columns.arrays else f for f in problem.fields}


def _data_suffix(problem: Problem) -> str:
    return "_final" if problem.is_backward else "_initial"


def _check_constants(problem: Problem, columns: Columns) -> None:
    """Raise `InputError` if the file records a fixed parameter, with another value."""
    for name, value in problem.document.get("parameters", {}).items():
        if (
            isinstance(value, int | float)
            and name in columns.arrays
            and (not columns.canonical_order or columns.metadata_of(name).optional)
            and not np.allclose(columns.read_finite(name), value, 1e-6, 0)
        ):
            raise InputError(
                f"{columns.source} has another '{name}' than the problem's {value:g}, which would "
                "be ignored."
            )


def _check_has_inputs(problem: Problem, columns: Columns, names: set[str]) -> None:
    try:
        required_inputs(problem, names)
    except InputError as fault:
        raise InputError(
            f"{fault} {columns.source} holds {', '.join(columns.names)}: say which is which with "
            "--name OURS=THEIRS."
        ) from None
