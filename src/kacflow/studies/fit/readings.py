"""The readings of a fit as one vector, with the place and the time of each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import sympy

from kacflow.api.arguments import paths_in
from kacflow.errors import InputError, suggest
from kacflow.files.columns import Columns, split_unit
from kacflow.files.naming import Hints
from kacflow.files.timestamps import read_origin
from kacflow.files.units import check_scale_names, convert_units
from kacflow.problem.coordinates import hints_with_own_axes, with_own_axes
from kacflow.problem.entries import Table
from kacflow.problem.language.expressions import Scope
from kacflow.problem.language.symbolic import Reduction, Total, function, symbol
from kacflow.problem.observations import ObservationSeries, as_rows, column_meanings, read_series
from kacflow.problem.outputs import coordinates_of
from kacflow.problem.problem import Problem
from kacflow.studies.fit.sources import implied_meanings, open_source, read_description

GivenNoise = float | Mapping[str, float] | None


@dataclass(frozen=True, eq=False)
class Readings:
    """All the series, end to end. The expression of each is the symbol of a field or an output.

    Attributes:
        problem: The surrogate's.
        series: Their coordinates include any number that the table gives for each row.
        histories: The functions of time that the table gives, on the common times `t`.
        files: Those that were read.
    """

    problem: Problem
    series: tuple[ObservationSeries, ...]
    histories: dict[str, np.ndarray]
    files: tuple[Path, ...] = ()

    @cached_property
    def values(self) -> np.ndarray:
        """(readings,), in the problem's units."""
        return np.concatenate([one.values for one in self.series])

    @cached_property
    def owners(self) -> np.ndarray:
        """(readings,): the index of each one's series."""
        return np.repeat(np.arange(len(self.series)), [len(one.values) for one in self.series])

    @cached_property
    def quantities(self) -> np.ndarray:
        """(readings,): the name of the field or the output that each one is of."""
        return np.array([one.expression.name for one in self.series])[self.owners]

    @cached_property
    def given_noise(self) -> np.ndarray:
        """(readings,): the standard deviation, or NaN where it is to be estimated."""
        return np.array([one.noise or np.nan for one in self.series])[self.owners]

    @cached_property
    def groups(self) -> np.ndarray:
        """(readings,): a label from 0, which is the same for those that have the same noise."""
        kinds = [(_unit_of(one.expression.name, self.problem), one.noise) for one in self.series]
        return np.array([list(dict.fromkeys(kinds)).index(kind) for kind in kinds])[self.owners]

    @property
    def settings(self) -> tuple[str, ...]:
        """The random numbers that the table gives for each row."""
        return tuple(name for name in self.series[0].coordinates if name in self.problem.random)

    def along(self, names: tuple[str, ...]) -> np.ndarray:
        """Return (readings, names): coordinates or settings, with NaN where a reading has none."""
        rows = np.full((len(self.values), len(names)), np.nan)
        for index, one in enumerate(self.series):
            for column, name in enumerate(names):
                rows[self.owners == index, column] = one.coordinates.get(name, np.nan)
        return rows

    def names_in(self, chosen: np.ndarray) -> str:
        """Return the columns that hold the `chosen` readings, for a message."""
        return ", ".join(self.series[index].name for index in np.unique(self.owners[chosen]))


def read_readings(
    source: Any,
    problem: Problem,
    noise: GivenNoise,
    columns: Mapping[str, Any] | None,
    hints: Hints,
) -> Readings:
    """Read them as `[observations]` are read. The arguments are those of `kacflow.fit`."""
    files, entries = paths_in(source), dict[str, Any]()
    if files and files[0].suffix.lower() == ".toml":
        source, entries, hints = read_description(Path(source), hints)
        files += paths_in(source)
    domain, measurable = problem.domain, (*problem.result_names, *problem.time_inputs)
    listed = {**Table(entries).table("columns").entries, **(columns or {})}
    listed |= {theirs: ours for ours, theirs in hints.names.items()}
    listed = with_own_axes({"columns": listed}, domain.names)["columns"]
    hints = hints_with_own_axes(hints, domain.names)
    numbers = [name for name, declared in problem.random.items() if not declared.axes]
    known = (*domain.coordinates, *measurable, *numbers)
    opened = open_source(source, problem, (*listed, *known), hints)
    named = {opened.find(key, listed) for key in listed}
    listed |= {k: v for k, v in implied_meanings(opened, problem).items() if k not in named}
    meanings = column_meanings(opened, Table(listed, "--columns", _scope(problem, ())), known)

    # A number that the table gives is one more coordinate of every reading.
    ours = {name: meaning.text("field") for name, meaning in meanings.items()}
    mentioned = {*ours.values(), *(key for meaning in meanings.values() for key in meaning.entries)}
    settings = tuple(name for name in numbers if name in mentioned)
    scope, coordinates = _scope(problem, settings), (*domain.coordinates, *settings)
    meanings = {name: replace(meaning, scope=scope) for name, meaning in meanings.items()}
    opened = _in_problem_units(opened, ours, problem, hints)
    arrays = as_rows(opened, meanings, coordinates, hints)
    table = _OptionTable(entries, "observations", scope)
    series = read_series(opened, arrays, meanings, coordinates, measurable, table)
    series = tuple(_of_one_quantity(one, measurable) for one in _with_noise(series, noise))
    given = [one for one in series if one.expression.name in problem.time_inputs]
    if not (series := tuple(one for one in series if one not in given)):
        raise InputError(f"{opened.source} has no readings of {' or '.join(problem.result_names)}.")
    return Readings(problem, series, _on_common_times(given), files)


class _OptionTable(Table):
    """The `[observations]` of a fit, whose messages point to the option that names columns."""

    def location_of(self, key: str) -> str:
        return "--columns" if key == "columns" else super().location_of(key)


def _scope(problem: Problem, settings: tuple[str, ...]) -> Scope:
    """Return the names that a column may hold, each as a function of what it varies with."""
    domain = problem.domain
    varying = dict.fromkeys(problem.fields, domain.coordinates)
    varying |= {name: tuple(coordinates_of(e, domain)) for name, e in problem.outputs.items()}
    names: dict[str, Any] = {n: symbol(n) for n in (*domain.coordinates, *problem.random)}
    names |= {name: function(name, (*of, *settings)) for name, of in varying.items()}
    names |= {name: function(name, ("t",)) for name in problem.time_inputs}
    options: dict[str, Any] = {"on_boundary": True, "allows_reductions": True}
    return Scope(domain.axes, names, spelling=domain.names, **options)


def _in_problem_units(
    columns: Columns, ours: dict[str, str], problem: Problem, hints: Hints
) -> Columns:
    bare = (split_unit(name)[0] for name in ours)
    check_scale_names(hints.scale, [*ours.values(), *ours, *bare], "--scale")
    origin = read_origin(hints.time_origin) if hints.time_origin else problem.data.time_origin
    columns, assumed = convert_units(columns, ours, hints.scale, origin, "--scale {}=FACTOR")
    assumed.check(problem.domain.ranges, () if problem.deformation else problem.domain.axes)
    return columns


def _with_noise(
    series: tuple[ObservationSeries, ...], noise: GivenNoise
) -> list[ObservationSeries]:
    """Give each series the noise of its column or else its quantity, or else one for all."""
    by_name = dict(noise) if isinstance(noise, Mapping) else {}
    keys = [
        (one.name, split_unit(one.name)[0], *sorted(map(str, _quantities_in(one))))
        for one in series
    ]
    for name in (name for name in by_name if not any(name in each for each in keys)):
        raise InputError(f"A noise is given for '{name}'. {suggest(name, sum(keys, ()))}")
    common = None if isinstance(noise, Mapping) else noise
    for value in (*by_name.values(), *[common] * (common is not None)):
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf:
            raise InputError(f"The noise must be a standard deviation above 0, and is '{value}'.")
    chosen = (next((by_name[k] for k in each if k in by_name), None) for each in keys)
    return [
        replace(one, noise=own or (one.noise if common is None else common))
        for one, own in zip(series, chosen, strict=True)
    ]


def _quantities_in(series: ObservationSeries) -> set[str]:
    atoms = series.expression.atoms(sympy.core.function.AppliedUndef, sympy.Symbol)
    return {atom.name for atom in atoms} - set(series.coordinates)


def _of_one_quantity(series: ObservationSeries, measurable: tuple[str, ...]) -> ObservationSeries:
    """Undo a factor and an offset, as in T - 273.15, which leaves what the surrogate gives."""
    offset, rest = series.expression.as_coeff_Add()
    factor, quantity = rest.as_coeff_Mul()
    if isinstance(quantity, sympy.Derivative) or getattr(quantity, "name", "") not in measurable:
        raise InputError(
            f"The column '{series.name}' must hold one of {', '.join(measurable)}, with at most a "
            "factor and an offset. For any other expression, add it to [outputs] and train again."
        )
    values = (series.values - float(offset)) / float(factor)
    noise = series.noise and series.noise / abs(float(factor))
    return replace(series, expression=symbol(quantity.name), values=values, noise=noise)


def _on_common_times(series: list[ObservationSeries]) -> dict[str, np.ndarray]:
    """Return the histories that a table gives, and their `t`. Straight lines bridge any gaps."""
    if not series:
        return {}
    histories = {"t": np.unique(np.concatenate([one.coordinates["t"] for one in series]))}
    for one in series:
        name, own = one.expression.name, np.unique(np.c_[one.coordinates["t"], one.values], axis=0)
        if name in histories or not np.diff(own[:, 0]).all():
            raise InputError(f"The input '{name}' has two values at one time. Give it one.")
        if (own[[0, -1], 0] != histories["t"][[0, -1]]).any():
            raise InputError(f"'{name}' must be given from the first time to the last.")
        histories[name] = np.interp(histories["t"], *own.T)
    return histories


def _unit_of(name: str, problem: Problem) -> str:
    """Return the field of which an output is a mean, a peak or a value, or else its own name."""
    output = problem.outputs.get(name)
    if isinstance(output, Reduction) and not isinstance(output, Total):
        return next(
            (f for f in problem.fields if output.args[0] == problem.field_function(f)), name
        )
    return name
