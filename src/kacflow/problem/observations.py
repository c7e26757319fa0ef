"""The `[observations]` table: what was measured, where, and how well."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from sympy import Expr

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.files.axes import order_axes
from kacflow.files.columns import Columns
from kacflow.files.naming import Hints, match_alias, rename_columns
from kacflow.problem.data import READING_KEYS, DataFiles
from kacflow.problem.entries import Table
from kacflow.problem.language.symbolic import mask_reductions, names_in
from kacflow.problem.language.syntax import Source

OBSERVATION_KEYS = ("file", "values", "noise", "columns", "axes", *READING_KEYS)
IGNORE = "ignore"


@dataclass(frozen=True, eq=False)
class ObservationSeries:
    """One column's readings, without its gaps.

    Attributes:
        name: The column's name.
        expression: What was measured.
        coordinates: Each coordinate that the expression varies with, shape (readings,).
        values: The readings, shape (readings,).
        noise: Their standard deviation, in their own units, if it is stated.
    """

    name: str
    expression: Expr
    coordinates: dict[str, np.ndarray]
    values: np.ndarray
    noise: float | None


def read_observations(
    table: Table, coordinates: tuple[str, ...], measurable: tuple[str, ...], data: DataFiles
) -> tuple[ObservationSeries, ...]:
    """Read the `[observations]` table. `measurable` names the fields, outputs and unknowns."""
    table.check_keys(OBSERVATION_KEYS)
    table = replace(table, scope=replace(table.scope, on_boundary=True, allows_reductions=True))
    listed = table.table("columns")
    columns = data.columns(table, (*listed.entries, *coordinates, *measurable))
    meanings = column_meanings(columns, listed, (*coordinates, *measurable))
    ours = {name: meaning.text("field") for name, meaning in meanings.items()}
    columns = data.convert_units(table, columns, ours, within=True)
    arrays = as_rows(columns, meanings, coordinates, data.hints(table))
    ignored = [key for key, meaning in listed.entries.items() if meaning == IGNORE]
    data.embed(table, arrays | dict.fromkeys(ignored, np.zeros(0)))
    return read_series(columns, arrays, meanings, coordinates, measurable, table)


def read_series(
    columns: Columns,
    arrays: dict[str, np.ndarray],
    meanings: dict[str, Table],
    coordinates: tuple[str, ...],
    measurable: tuple[str, ...],
    table: Table,
) -> tuple[ObservationSeries, ...]:
    """Return a series for each column that has readings, from a file's `as_rows`."""
    points = {
        str(m["field"]): arrays[name] for name, m in meanings.items() if m["field"] in coordinates
    }
    series = tuple(
        _one_series(name, meaning, arrays[name], points, coordinates, table, columns)
        for name, meaning in meanings.items()
        if meaning["field"] not in coordinates
    )
    for one in series:
        if not names_in(one.expression) & set(measurable):
            raise InputError(f"The column '{one.name}' observes no field or unknown.")
    if not 0 < (count := sum(len(one.values) for one in series)) <= limits.OBSERVATIONS:
        raise InputError(
            f"{columns.source} has {count} readings, and needs from 1 to the limit of "
            f"{limits.OBSERVATIONS}."
        )
    return tuple(one for one in series if len(one.values))


def as_rows(
    columns: Columns, meanings: dict[str, Table], coordinates: tuple[str, ...], hints: Hints
) -> dict[str, np.ndarray]:
    """Return the arrays as columns. Those on a grid get each value's coordinates beside it."""
    sizes = {math.prod(np.shape(columns.arrays[name])) for name in meanings}
    if max(sizes, default=0) > limits.TABLE_CELLS:
        raise InputError(
            f"{columns.source} has more readings than the limit of {limits.OBSERVATIONS}."
        )
    if len(sizes) > 1:
        ours = {
            m["field"] if m["field"] in coordinates else name: name for name, m in meanings.items()
        }
        axes = tuple(name for name in coordinates if name in ours)
        variable_axes = {name: axes for name in ours if name not in axes}
        rows = order_axes(
            rename_columns(columns, ours, Hints(ours), ()), variable_axes, {}, hints
        ).as_rows()
        columns = Columns(columns.source, {ours[name]: rows[name] for name in ours})
    arrays = {name: columns.read_with_nan(name).ravel() for name in meanings}
    if len(sizes := {len(values) for values in arrays.values()}) > 1:
        raise InputError(f"The columns of {columns.source} differ in length: {sorted(sizes)}.")
    return arrays


def column_meanings(columns: Columns, listed: Table, known: tuple[str, ...]) -> dict[str, Table]:
    """Return a table for each column that is used, with what it holds under `field`."""
    result: dict[str, Table] = {}
    for key, meaning in listed.entries.items():
        entries = meaning if isinstance(meaning, Mapping) else {"field": listed.text(key)}
        result[columns.find(key, listed.entries)] = Table(
            entries, listed.location_of(key), listed.scope
        )
    for name in known:
        assigned = any(
            meaning["field"] == name and len(meaning.entries) == 1 for meaning in result.values()
        )
        if not assigned and (
            found := match_alias(name, (n for n in columns.names if n not in result), known)
        ):
            result[found] = Table({"field": name}, f"the column '{found}'", listed.scope)
    for name in columns.names:
        if name in result or _is_metadata(columns, name):
            continue
        try:
            listed.scope.scalar(Source(name, name))
        except InputError:
            raise InputError(
                f"The column '{name}' of {columns.source} matches nothing. {suggest(name, known)} "
                f'Say what it holds under {listed.location}, or call it "{IGNORE}" there.'
            ) from None
        result[name] = Table({"field": name}, f"the column '{name}'", listed.scope)
    return {name: meaning for name, meaning in result.items() if meaning["field"] != IGNORE}


def _is_metadata(columns: Columns, name: str) -> bool:
    """Return whether a column only describes the rows, as remarks or one NetCDF level do."""
    single = np.shape(columns.arrays[name]) == (1,) and columns.dimensions.get(name) == (name,)
    return single or columns.metadata_of(name).optional


def _one_series(
    name: str,
    meaning: Table,
    values: np.ndarray,
    points: dict[str, np.ndarray],
    coordinates: tuple[str, ...],
    table: Table,
    columns: Columns,
) -> ObservationSeries:
    meaning.check_keys(["field", "noise", *coordinates])
    expression = meaning.expression("field")
    present = ~np.isnan(values)
    positions = {}
    needed = names_in(mask_reductions(expression)) | (names_in(expression) & {"t"})
    for axis in (c for c in coordinates if c in needed):
        if axis not in meaning and axis not in points:
            raise InputError(
                f"The column '{name}' of {columns.source} has no {axis}. Add a column for it, or "
                f"give it under {table.location_of('columns')}, as in "
                f"{{ field = ..., {axis} = 0 }}."
            )
        along = np.full(len(values), meaning.number(axis)) if axis in meaning else points[axis]
        if (missing := present & np.isnan(along)).any():
            raise InputError(f"{columns.location(int(missing.argmax()))}: {axis} is missing.")
        positions[axis] = along[present]
    noise_table = next((t for t in (meaning, table) if "noise" in t), None)
    return ObservationSeries(
        name,
        expression,
        positions,
        values[present],
        noise_table.positive("noise") if noise_table else None,
    )
