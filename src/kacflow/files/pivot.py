"""From a table with a row for each input, time and point, to arrays."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.columns import Columns
from kacflow.files.labelled import MEMBER, POINT

Axes = tuple[str, ...]


class Labels(NamedTuple):
    """Of the inputs in a table: as numbers if those lose nothing, and as they are written."""

    values: np.ndarray
    cells: np.ndarray


def pivoted(
    table: Columns, wanted: Mapping[str, Axes]
) -> tuple[dict[str, np.ndarray], dict[str, tuple[np.ndarray, Axes]], Labels | None]:
    """The coordinates; each variable, with its axes; and any labels that the members have."""
    keys = {axis: table.whole(axis) for axis in "txyz" if axis in table.arrays}
    labels, owners = (
        _labelled(table) if MEMBER in table.arrays else (None, _unlabelled(table, wanted, keys))
    )
    coordinates, indices = {}, {"N": owners}
    for axis, values in keys.items():
        coordinates[axis], indices[axis] = np.unique(values, return_inverse=True)
    space = [axis for axis in "xyz" if axis in keys]
    if len(space) > 1:
        listed = np.column_stack([keys[axis] for axis in space])
        first, owners = _in_order_of_appearance(listed)
        if len(first) < math.prod(len(coordinates[axis]) for axis in space):
            indices[POINT] = owners
            coordinates |= {axis: keys[axis][first] for axis in space}
    variables = {}
    for name, of in wanted.items():
        if missing := [axis for axis in of if axis not in (*keys, "t?")]:
            raise InputError(f"{table.origin} has no column '{missing[0]}', which '{name}' needs.")
        own = tuple(axis for axis in space if axis in of)
        timed = "t" in keys and bool({"t", "t?"} & {*of})
        axes = ("N", *["t"] * timed, *((POINT,) if own and POINT in indices else own))
        variables[name] = _filled(table, name, tuple(indices[axis] for axis in axes), axes), axes
    return coordinates, variables, labels


def _labelled(table: Columns) -> tuple[Labels, np.ndarray]:
    """And each row's input. Numbers are put in order, and text keeps the order of the file."""
    written = table.about(MEMBER).cells
    assert written is not None
    cells = np.array([cell.strip() for cell in written], object)
    if (empty := cells == "").any():
        raise InputError(table.missing(MEMBER, int(empty.argmax())))
    first, owners = _in_order_of_appearance(cells)
    numbers = table.unchanged(MEMBER)[first]
    if numbers.dtype == object or np.isnan(numbers).any() or len(set(numbers)) < len(numbers):
        return Labels(cells[first], cells[first]), owners
    order = np.argsort(numbers)
    whole = (numbers % 1 == 0).all() and np.abs(numbers).max() < 2**53
    labels = Labels(numbers[order].astype(int if whole else float), cells[first][order])
    return labels, np.argsort(order)[owners]


def _unlabelled(table: Columns, wanted: Mapping[str, Axes], keys: Collection[str]) -> np.ndarray:
    """Each row's input. The cases of a sweep differ in their numbers."""
    assert table.lines is not None
    if not keys:
        return np.arange(len(table.lines))
    numbers = [table.with_gaps(name) for name, of in wanted.items() if not of]
    if not numbers or np.isnan(numbers).any():
        return np.zeros(len(table.lines), int)
    return _in_order_of_appearance(np.column_stack(numbers))[1]


def _in_order_of_appearance(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct row first appears, and which of them each row is."""
    axis = 0 if rows.ndim > 1 else None
    _, first, owners = np.unique(rows, axis=axis, return_index=True, return_inverse=True)
    return np.sort(first), np.argsort(np.argsort(first))[owners]


def _fewest(table: Columns, owners: np.ndarray) -> str:
    """A misspelt label makes an input with few rows."""
    counts, labels = np.bincount(owners), table.about(MEMBER).cells
    if labels is None or counts.min() == counts.max():
        return ""
    row = int(np.argmax(owners == counts.argmin()))
    return (
        f" The input {labels[row]!r}, from {table.place(row).rpartition(', ')[2]}, has "
        f"{counts.min()} of {counts.max()} rows."
    )


def _filled(table: Columns, name: str, index: tuple[np.ndarray, ...], axes: Axes) -> np.ndarray:
    values = table.with_gaps(name)
    shape = tuple(int(along.max()) + 1 for along in index)
    given = ~np.isnan(values)
    result = np.full(shape if math.prod(shape) <= limits.TABLE_CELLS else (1,), np.nan)
    if result.shape == shape:
        result[tuple(along[given] for along in index)] = values[given]
        if (
            clash := np.abs(result[index] - values) > 1e-6 * np.abs(values[given]).max(initial=0)
        ).any():
            raise InputError(
                f"{table.place(int(clash.argmax()))}: another row has a different '{name}' at the "
                f"same place. Label several inputs in a column '{MEMBER}'."
            )
    if np.isnan(result).any():
        table.whole(name)  # it names the line of a gap
        raise InputError(
            f"{table.origin} needs a '{name}' for every {', '.join(axes).replace('N', MEMBER)}, "
            f"and lacks some.{_fewest(table, index[0])}"
        )
    return result
