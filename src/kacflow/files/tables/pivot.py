"""From a table with a row for each input, time and point, to arrays."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.columns import Columns
from kacflow.files.dimensions import POINT_DIM, SAMPLE_DIM

Axes = tuple[str, ...]


class SampleLabels(NamedTuple):
    """Of the inputs in a table: as numbers if those lose nothing, and as they are written."""

    values: np.ndarray
    cells: np.ndarray


def pivot_table(
    table: Columns, wanted: Mapping[str, Axes]
) -> tuple[dict[str, np.ndarray], dict[str, tuple[np.ndarray, Axes]], SampleLabels | None]:
    """The coordinates; each variable, with its axes; and any labels that the members have."""
    keys = {axis: table.read_finite(axis) for axis in "txyz" if axis in table.arrays}
    labels, owners = (
        _samples_from_labels(table)
        if SAMPLE_DIM in table.arrays
        else (None, _samples_from_parameters(table, wanted, keys))
    )
    coordinates, indices = {}, {"N": owners}
    for axis, values in keys.items():
        coordinates[axis], indices[axis] = np.unique(values, return_inverse=True)
    space = [axis for axis in "xyz" if axis in keys]
    if len(space) > 1:
        listed = np.column_stack([keys[axis] for axis in space])
        first, owners = _factorize(listed)
        if len(first) < math.prod(len(coordinates[axis]) for axis in space):
            indices[POINT_DIM] = owners
            coordinates |= {axis: keys[axis][first] for axis in space}
    variables = {}
    for name, of in wanted.items():
        if missing := [axis for axis in of if axis not in (*keys, "t?")]:
            raise InputError(f"{table.source} has no column '{missing[0]}', which '{name}' needs.")
        own = tuple(axis for axis in space if axis in of)
        timed = "t" in keys and bool({"t", "t?"} & {*of})
        axes = ("N", *["t"] * timed, *((POINT_DIM,) if own and POINT_DIM in indices else own))
        variables[name] = (
            _pivot_column(table, name, tuple(indices[axis] for axis in axes), axes),
            axes,
        )
    return coordinates, variables, labels


def _samples_from_labels(table: Columns) -> tuple[SampleLabels, np.ndarray]:
    """And each row's input. Numbers are put in order, and text keeps the order of the file."""
    written = table.metadata_of(SAMPLE_DIM).cells
    assert written is not None
    cells = np.array([cell.strip() for cell in written], object)
    if (empty := cells == "").any():
        raise InputError(table.missing_message(SAMPLE_DIM, int(empty.argmax())))
    first, owners = _factorize(cells)
    numbers = table.read_lossless(SAMPLE_DIM)[first]
    if numbers.dtype == object or np.isnan(numbers).any() or len(set(numbers)) < len(numbers):
        return SampleLabels(cells[first], cells[first]), owners
    order = np.argsort(numbers)
    whole = (numbers % 1 == 0).all() and np.abs(numbers).max() < 2**53
    labels = SampleLabels(numbers[order].astype(int if whole else float), cells[first][order])
    return labels, np.argsort(order)[owners]


def _samples_from_parameters(
    table: Columns, wanted: Mapping[str, Axes], keys: Collection[str]
) -> np.ndarray:
    """Each row's input. The cases of a sweep differ in their numbers."""
    assert table.line_numbers is not None
    if not keys:
        return np.arange(len(table.line_numbers))
    numbers = [table.read_with_nan(name) for name, of in wanted.items() if not of]
    if not numbers or np.isnan(numbers).any():
        return np.zeros(len(table.line_numbers), int)
    return _factorize(np.column_stack(numbers))[1]


def _factorize(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct row first appears, and which of them each row is."""
    axis = 0 if rows.ndim > 1 else None
    _, first, owners = np.unique(rows, axis=axis, return_index=True, return_inverse=True)
    return np.sort(first), np.argsort(np.argsort(first))[owners]


def _fewest_rows_hint(table: Columns, owners: np.ndarray) -> str:
    """A misspelt label makes an input with few rows."""
    counts, labels = np.bincount(owners), table.metadata_of(SAMPLE_DIM).cells
    if labels is None or counts.min() == counts.max():
        return ""
    row = int(np.argmax(owners == counts.argmin()))
    return (
        f" The input {labels[row]!r}, from {table.location(row).rpartition(', ')[2]}, has "
        f"{counts.min()} of {counts.max()} rows."
    )


def _pivot_column(
    table: Columns, name: str, index: tuple[np.ndarray, ...], axes: Axes
) -> np.ndarray:
    values = table.read_with_nan(name)
    shape = tuple(int(along.max()) + 1 for along in index)
    given = ~np.isnan(values)
    result = np.full(shape if math.prod(shape) <= limits.TABLE_CELLS else (1,), np.nan)
    if result.shape == shape:
        result[tuple(along[given] for along in index)] = values[given]
        if (
            clash := np.abs(result[index] - values) > 1e-6 * np.abs(values[given]).max(initial=0)
        ).any():
            raise InputError(
                f"{table.location(int(clash.argmax()))}: another row has a different '{name}' at the "
                f"same place. Label several inputs in a column '{SAMPLE_DIM}'."
            )
    if np.isnan(result).any():
        table.read_finite(name)  # it names the line of a gap
        raise InputError(
            f"{table.source} needs a '{name}' for every {', '.join(axes).replace('N', SAMPLE_DIM)}, "
            f"and lacks some.{_fewest_rows_hint(table, index[0])}"
        )
    return result
