"""An operator's inputs, and any solutions to them, from a file in any layout, a few at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kacflow.errors import InputError
from kacflow.files.axes import Dataset, to_dataset
from kacflow.files.columns import Columns
from kacflow.files.formats import read_columns
from kacflow.files.labelled import POINT_DIM, SAMPLE_DIM
from kacflow.files.naming import Hints, rename_columns
from kacflow.files.tables.pivot import Axes, SampleLabels
from kacflow.files.timestamps import read_origin
from kacflow.files.units import check_scale_names, convert_units
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.inputs.user_arrays import are_scattered, required_inputs
from kacflow.problem.problem import Problem
from kacflow.spaces.points import Points, read_points

ArraySource = Mapping[str, Any] | str | Path

_CHUNK_VALUES, _MAX_BATCH_SIZE = 2**21, 4096


def open_columns(
    source: ArraySource,
    problem: Problem,
    hints: Hints,
    sought: tuple[str, ...],
    role: Literal["inputs", "solutions", "points"] = "solutions",
) -> Columns:
    """With the problem's names, in its units. `sought` are the functions that it should hold."""
    domain, option = problem.domain, "--scale {}=FACTOR"
    known = (
        *domain.coordinates,
        *problem.result_names,
        *problem.document.get("parameters", {}),
        *(f"{field}_initial" for field in problem.fields),
        SAMPLE_DIM,
    )
    used = sought if role == "points" else known
    if isinstance(source, str | Path):
        for path, entry in problem.data.training_files():
            if path == source and hints == Hints():
                hints, option = problem.data.hints(entry), f"{entry.location}.scale.{{}} = FACTOR"
        columns = read_columns(Path(source), used, hints)
        columns = rename_columns(columns, known, hints, () if role == "points" else sought, used)
    elif isinstance(source, Mapping):
        columns = Columns("The input", source)
        columns = rename_columns(columns, known, hints, (), used) if hints.names else columns
    else:
        raise InputError("Give arrays by name, as in {'x': x, 'u': u}, or the path of a file.")
    check_scale_names(hints.scale, known if role != "points" else domain.coordinates, "The scale")
    given = read_origin(hints.time_origin) if hints.time_origin else problem.data.time_origin
    meanings = {name: name for name in used if name in columns.arrays and name != SAMPLE_DIM}
    columns, assumed = convert_units(
        columns, meanings, hints.scale, given, option, role != "points"
    )
    # An operator answers past the span of time, so its files may go on beyond it.
    within = domain.axes if problem.random else domain.coordinates
    varied = {axis for name in sought if role == "inputs" for axis in problem.random[name].axes}
    assumed.check(domain.ranges, within, varied - {"t"})
    if role != "points" or not columns.canonical_order:
        _check_constants(problem, columns)
    return columns


def arrange_for_problem(
    columns: Columns, wanted: Mapping[str, Axes], problem: Problem, hints: Hints
) -> Dataset:
    domain = problem.domain
    lines = {a: (s.low, s.high, a in domain.periodic) for a, s in domain.intervals.items()}
    return to_dataset(columns, wanted, {} if domain.region else lines, hints)


@dataclass(frozen=True, eq=False)
class SampleReader:
    problem: Problem
    file: Dataset
    sources: dict[str, str]  # the variable that holds each input
    units: dict[str, str]  # that the file states for each array, if any

    @classmethod
    def from_source(cls, problem: Problem, source: ArraySource, hints: Hints) -> "SampleReader":
        """A field that comes with its later frames gives its first."""
        sought = tuple(name for name, declared in problem.random.items() if declared.axes)
        columns = open_columns(source, problem, hints, sought, "inputs")
        starts = _initial_value_names(problem, columns)
        names = {
            name.removesuffix("_initial") if name in starts.values() else name
            for name in columns.names
            if name in (*problem.random, *problem.fields, *starts.values(), *problem.domain.axes)
            or not columns.metadata_of(name).optional
        }
        if not columns.canonical_order:  # such a file holds much else
            names &= {*problem.random, *problem.fields}
            _check_has_inputs(problem, columns, names)
        timed = "t" in columns.arrays and not problem.time_inputs and not problem.domain.steady
        inputs = required_inputs(problem, names - {SAMPLE_DIM, *["t"] * timed})
        optional = ("t?",) * (not problem.domain.steady)
        wanted = {
            starts.get(n, n): of + optional * (starts.get(n) == n) for n, of in inputs.items()
        }
        file = arrange_for_problem(columns, wanted, problem, hints)
        if (
            timed
            and columns.canonical_order
            and not any("t" in v.axes for v in file.variables.values())
        ):
            raise InputError(
                "The input has 't', which would be ignored. Ask for times with --times."
            )
        return cls(
            problem, file, {name: starts.get(name, name) for name in inputs}, _units(columns)
        )

    @classmethod
    def with_solutions(cls, problem: Problem, columns: Columns, hints: Hints) -> "SampleReader":
        """From one file that holds each field at some times, and the inputs that led to them."""
        domain = problem.domain
        starts = _initial_value_names(problem, columns)
        given = {name for name in problem.random if name in columns.arrays}
        for field in problem.fields:
            columns.find(field)
            if field in problem.random or not given >= set(problem.initial_inputs(field)):
                given = given - set(problem.initial_inputs(field)) | {field}
        inputs = required_inputs(problem, given)
        wanted = {starts.get(name, name): of for name, of in inputs.items()}
        file = arrange_for_problem(
            columns, wanted | dict.fromkeys(problem.fields, domain.coordinates), problem, hints
        )
        return cls(
            problem, file, {name: starts.get(name, name) for name in inputs}, _units(columns)
        )

    def match_solutions(self, solutions: Columns, hints: Hints) -> Dataset:
        """Solutions from a file of their own, on the same points."""
        problem = self.problem
        wanted = {solutions.find(field): problem.domain.coordinates for field in problem.fields}
        file = arrange_for_problem(solutions, wanted, problem, hints)
        for axis, span in problem.domain.intervals.items():
            own = file.coordinates[axis]
            other = self.file.coordinates.get(axis, file.coordinates[axis])
            if (
                own.shape != other.shape
                or np.abs(own - other).max() > COORDINATE_RTOL * span.length
            ):
                raise InputError(
                    f"The coordinate '{axis}' in {file.source} differs from that of the inputs."
                )
        if file.count != self.count:
            raise InputError(f"{file.source} has {file.count} solutions, for {self.count} inputs.")
        return file.reindex_like(self.file)

    def with_points_of(self, solutions: Dataset) -> "SampleReader":
        coordinates = {axis: solutions.coordinates[axis] for axis in self.problem.domain.axes}
        return replace(
            self, file=replace(self.file, coordinates=coordinates | self.file.coordinates)
        )

    @property
    def count(self) -> int:
        return self.file.count

    @property
    def points(self) -> Points | None:
        """Those of the coordinates, if every axis has one."""
        domain, file = self.problem.domain, self.file
        if not set(domain.axes) <= set(file.coordinates):
            return None
        lines = {axis: file.coordinates[axis] for axis in domain.axes}
        wide = [
            v.axes
            for v in file.variables.values()
            if len({*v.axes} & {*"xyz"}) > 1 or POINT_DIM in v.axes
        ]
        return read_points(
            lines, domain, POINT_DIM in wide[0] if wide else are_scattered(lines, [])
        )

    def labels(self, rows: slice = slice(None)) -> SampleLabels | None:
        """Those that a table gave these members, to write beside their answers."""
        labels = self.file.labels
        return labels and SampleLabels(labels.values[rows], labels.cells[rows])

    def batches(self, values_each: int = 1) -> Iterator[slice]:
        most = _CHUNK_VALUES // max(self.file.values_per_sample, values_each)
        size = 2 ** int(np.log2(np.clip(most, 1, _MAX_BATCH_SIZE)))
        return (slice(first, min(first + size, self.count)) for first in range(0, self.count, size))

    def read(self, rows: slice = slice(None)) -> dict[str, np.ndarray]:
        """The coordinates, and each input with a row for each of these members."""
        problem, file, count = self.problem, self.file, len(range(self.count)[rows])
        kept = problem.domain.coordinates if problem.time_inputs else problem.domain.axes
        result = {axis: file.coordinates[axis] for axis in kept if axis in file.coordinates}
        for name, source in self.sources.items():
            axes = file.variables[source].axes
            framed = "t" in axes and name not in problem.time_inputs
            values = file.read(source, rows, self._first_snapshot(name) if framed else slice(None))
            values = values if "N" in axes else np.broadcast_to(values, (count, *values.shape))
            result[name] = values[:, 0] if framed else values
        return result

    def _first_snapshot(self, name: str) -> slice:
        span, times = self.problem.domain.time, self.file.coordinates["t"]
        if abs(times.min() - span.low) > COORDINATE_RTOL * span.length:
            raise InputError(
                f"'{name}' in {self.file.source} starts at t = {times.min():g}, and its value at "
                f"t = {span.low:g} is needed. Name the array that has it: --name {name}=... in an "
                f"input, or --name {name}_initial=... beside solutions."
            )
        return slice(int(times.argmin()), int(times.argmin()) + 1)


def _units(columns: Columns) -> dict[str, str]:
    return {name: columns.metadata_of(name).unit for name in columns.names}


def _initial_value_names(problem: Problem, columns: Columns) -> dict[str, str]:
    """The array that has each field's initial value."""
    return {f: f"{f}_initial" if f"{f}_initial" in columns.arrays else f for f in problem.fields}


def _check_constants(problem: Problem, columns: Columns) -> None:
    """A file may record a parameter that is not random, if the problem has the same value."""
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
