"""An operator's inputs, and any solutions to them, from a file in any layout, a few at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kacflow.errors import InputError
from kacflow.files.arranged import Arranged, arranged
from kacflow.files.columns import Columns
from kacflow.files.formats import read_columns
from kacflow.files.labelled import MEMBER, POINT
from kacflow.files.naming import Hints, renamed
from kacflow.files.pivot import Axes, Labels
from kacflow.files.timestamps import read_origin
from kacflow.files.units import check_scaled, converted
from kacflow.problem.problem import Problem
from kacflow.space.given import are_scattered, wanted_inputs
from kacflow.space.points import NEAR, Points, read_points

Arrays = Mapping[str, Any] | str | Path

_VALUES_AT_ONCE, _MOST_AT_ONCE = 2**21, 4096


def opened(
    source: Arrays,
    problem: Problem,
    hints: Hints,
    sought: tuple[str, ...],
    role: Literal["inputs", "solutions", "points"] = "solutions",
) -> Columns:
    """With the problem's names, in its units. `sought` are the functions that it should hold."""
    domain, option = problem.domain, "--scale {}=FACTOR"
    known = (
        *domain.coordinates,
        *problem.answers,
        *problem.document.get("parameters", {}),
        *(f"{field}_initial" for field in problem.fields),
        MEMBER,
    )
    used = sought if role == "points" else known
    if isinstance(source, str | Path):
        for path, entry in problem.data.own_solutions():
            if path == source and hints == Hints():
                hints, option = problem.data.hints(entry), f"{entry.place}.scale.{{}} = FACTOR"
        columns = read_columns(Path(source), used, hints)
        columns = renamed(columns, known, hints, () if role == "points" else sought, used)
    elif isinstance(source, Mapping):
        columns = Columns("The input", source)
        columns = renamed(columns, known, hints, (), used) if hints.names else columns
    else:
        raise InputError("Give arrays by name, as in {'x': x, 'u': u}, or the path of a file.")
    check_scaled(hints.scale, known if role != "points" else domain.coordinates, "The scale")
    given = read_origin(hints.time_origin) if hints.time_origin else problem.data.time_origin
    meanings = {name: name for name in used if name in columns.arrays and name != MEMBER}
    columns, assumed = converted(columns, meanings, hints.scale, given, option, role != "points")
    # An operator answers past the span of time, so its files may go on beyond it.
    within = domain.axes if problem.random else domain.coordinates
    varied = {axis for name in sought if role == "inputs" for axis in problem.random[name].of}
    assumed.check(domain.ranges, within, varied - {"t"})
    if role != "points" or not columns.own_order:
        _check_constants(problem, columns)
    return columns


def arrange(
    columns: Columns, wanted: Mapping[str, Axes], problem: Problem, hints: Hints
) -> Arranged:
    domain = problem.domain
    lines = {a: (s.low, s.high, a in domain.periodic) for a, s in domain.space.items()}
    return arranged(columns, wanted, {} if domain.region else lines, hints)


@dataclass(frozen=True, eq=False)
class Members:
    problem: Problem
    file: Arranged
    sources: dict[str, str]  # the variable that holds each input
    units: dict[str, str]  # that the file states for each array, if any

    @classmethod
    def of(cls, problem: Problem, source: Arrays, hints: Hints) -> "Members":
        """A field that comes with its later frames gives its first."""
        sought = tuple(name for name, declared in problem.random.items() if declared.of)
        columns = opened(source, problem, hints, sought, "inputs")
        starts = _starts(problem, columns)
        names = {
            name.removesuffix("_initial") if name in starts.values() else name
            for name in columns.names
            if name in (*problem.random, *problem.fields, *starts.values(), *problem.domain.axes)
            or not columns.about(name).optional
        }
        if not columns.own_order:  # such a file holds much else
            names &= {*problem.random, *problem.fields}
            _check_holds_inputs(problem, columns, names)
        timed = "t" in columns.arrays and not problem.histories and not problem.domain.steady
        inputs = wanted_inputs(problem, names - {MEMBER, *["t"] * timed})
        optional = ("t?",) * (not problem.domain.steady)
        wanted = {
            starts.get(n, n): of + optional * (starts.get(n) == n) for n, of in inputs.items()
        }
        file = arrange(columns, wanted, problem, hints)
        if timed and columns.own_order and not any("t" in v.axes for v in file.variables.values()):
            raise InputError(
                "The input has 't', which would be ignored. Ask for times with --times."
            )
        return cls(
            problem, file, {name: starts.get(name, name) for name in inputs}, _units(columns)
        )

    @classmethod
    def with_solutions(cls, problem: Problem, columns: Columns, hints: Hints) -> "Members":
        """From one file that holds each field at some times, and the inputs that led to them."""
        domain = problem.domain
        starts = _starts(problem, columns)
        given = {name for name in problem.random if name in columns.arrays}
        for field in problem.fields:
            columns.find(field)
            if field in problem.random or not given >= set(problem.shaping(field)):
                given = given - set(problem.shaping(field)) | {field}
        inputs = wanted_inputs(problem, given)
        wanted = {starts.get(name, name): of for name, of in inputs.items()}
        file = arrange(
            columns, wanted | dict.fromkeys(problem.fields, domain.coordinates), problem, hints
        )
        return cls(
            problem, file, {name: starts.get(name, name) for name in inputs}, _units(columns)
        )

    def beside(self, solutions: Columns, hints: Hints) -> Arranged:
        """Solutions from a file of their own, on the same points."""
        problem = self.problem
        wanted = {solutions.find(field): problem.domain.coordinates for field in problem.fields}
        file = arrange(solutions, wanted, problem, hints)
        for axis, span in problem.domain.space.items():
            own = file.coordinates[axis]
            other = self.file.coordinates.get(axis, file.coordinates[axis])
            if own.shape != other.shape or np.abs(own - other).max() > NEAR * span.length:
                raise InputError(
                    f"The coordinate '{axis}' in {file.origin} differs from that of the inputs."
                )
        if file.count != self.count:
            raise InputError(f"{file.origin} has {file.count} solutions, for {self.count} inputs.")
        return file.in_the_order_of(self.file)

    def on_the_points_of(self, solutions: Arranged) -> "Members":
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
            if len({*v.axes} & {*"xyz"}) > 1 or POINT in v.axes
        ]
        return read_points(lines, domain, POINT in wide[0] if wide else are_scattered(lines, []))

    def labels(self, rows: slice = slice(None)) -> Labels | None:
        """Those that a table gave these members, to write beside their answers."""
        labels = self.file.labels
        return labels and Labels(labels.values[rows], labels.cells[rows])

    def batches(self, values_each: int = 1) -> Iterator[slice]:
        most = _VALUES_AT_ONCE // max(self.file.values_each, values_each)
        size = 2 ** int(np.log2(np.clip(most, 1, _MOST_AT_ONCE)))
        return (slice(first, min(first + size, self.count)) for first in range(0, self.count, size))

    def read(self, rows: slice = slice(None)) -> dict[str, np.ndarray]:
        """The coordinates, and each input with a row for each of these members."""
        problem, file, count = self.problem, self.file, len(range(self.count)[rows])
        kept = problem.domain.coordinates if problem.histories else problem.domain.axes
        result = {axis: file.coordinates[axis] for axis in kept if axis in file.coordinates}
        for name, source in self.sources.items():
            axes = file.variables[source].axes
            framed = "t" in axes and name not in problem.histories
            values = file.read(source, rows, self._first_frame(name) if framed else slice(None))
            values = values if "N" in axes else np.broadcast_to(values, (count, *values.shape))
            result[name] = values[:, 0] if framed else values
        return result

    def _first_frame(self, name: str) -> slice:
        span, times = self.problem.domain.time, self.file.coordinates["t"]
        if abs(times.min() - span.low) > NEAR * span.length:
            raise InputError(
                f"'{name}' in {self.file.origin} starts at t = {times.min():g}, and its value at "
                f"t = {span.low:g} is needed. Name the array that has it: --name {name}=... in an "
                f"input, or --name {name}_initial=... beside solutions."
            )
        return slice(int(times.argmin()), int(times.argmin()) + 1)


def _units(columns: Columns) -> dict[str, str]:
    return {name: columns.about(name).unit for name in columns.names}


def _starts(problem: Problem, columns: Columns) -> dict[str, str]:
    """The array that has each field's initial value."""
    return {f: f"{f}_initial" if f"{f}_initial" in columns.arrays else f for f in problem.fields}


def _check_constants(problem: Problem, columns: Columns) -> None:
    """A file may record a parameter that is not random, if the problem has the same value."""
    for name, value in problem.document.get("parameters", {}).items():
        if (
            isinstance(value, int | float)
            and name in columns.arrays
            and (not columns.own_order or columns.about(name).optional)
            and not np.allclose(columns.whole(name), value, 1e-6, 0)
        ):
            raise InputError(
                f"{columns.origin} has another '{name}' than the problem's {value:g}, which would "
                "be ignored."
            )


def _check_holds_inputs(problem: Problem, columns: Columns, names: set[str]) -> None:
    try:
        wanted_inputs(problem, names)
    except InputError as fault:
        raise InputError(
            f"{fault} {columns.origin} holds {', '.join(columns.names)}: say which is which with "
            "--name OURS=THEIRS."
        ) from None
