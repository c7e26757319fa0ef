"""Pivoting a table, with a row for each sample, time and point, into arrays."""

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
    """The samples' labels in a table: as numbers if those lose nothing, and as written."""

    values: np.ndarray
    cells: np.ndarray


def pivot_table(
    table: Columns, variable_axes: Mapping[str, Axes]
) -> tuple[dict[str, np.ndarray], dict[str, tuple[np.ndarray, Axes]], SampleLabels | None]:
    """Gather each column into an array, on a grid if the points fill one.

    Args:
        table: The rows, in any order, under the problem's names.
        variable_axes: What each variable is a function of. `t?` is an optional time.

    Returns:
        The coordinates; each variable's array and axes; and the samples' labels, if any.
    """
    keys = {axis: table.read_finite(axis) for axis in "txyz" if axis in table.arrays}
    if SAMPLE_DIM in table.arrays:
        labels, sample_of_row = _samples_from_labels(table)
    else:
        labels, sample_of_row = None, _samples_from_parameters(table, variable_axes, keys)
    coordinates = {}
    indices = {"N": sample_of_row}
    for axis, values in keys.items():
        coordinates[axis], indices[axis] = np.unique(values, return_inverse=True)
    space = [axis for axis in "xyz" if axis in keys]
    if len(space) > 1:
        listed = np.column_stack([keys[axis] for axis in space])
        first, point_of_row = _factorise(listed)
        if len(first) < math.prod(len(coordinates[axis]) for axis in space):
            indices[POINT_DIM] = point_of_row
            coordinates |= {axis: keys[axis][first] for axis in space}
    variables = {}
    for name, declared_axes in variable_axes.items():
        if missing := [axis for axis in declared_axes if axis not in (*keys, "t?")]:
            raise InputError(f"{table.source} has no column '{missing[0]}', which '{name}' needs.")
        spatial = tuple(axis for axis in space if axis in declared_axes)
        timed = "t" in keys and bool({"t", "t?"} & {*declared_axes})
        axes = (
            "N",
            *["t"] * timed,
            *((POINT_DIM,) if spatial and POINT_DIM in indices else spatial),
        )
        index = tuple(indices[axis] for axis in axes)
        variables[name] = _pivot_column(table, name, index, axes), axes
    return coordinates, variables, labels


def _samples_from_labels(table: Columns) -> tuple[SampleLabels, np.ndarray]:
    """Return the labels and each row's sample. Numbers are sorted, and text keeps its order."""
    written = table.metadata_of(SAMPLE_DIM).cells
    assert written is not None
    cells = np.array([cell.strip() for cell in written], object)
    if (empty := cells == "").any():
        raise InputError(table.missing_message(SAMPLE_DIM, int(empty.argmax())))
    first, sample_of_row = _factorise(cells)
    numbers = table.read_lossless(SAMPLE_DIM)[first]
    if numbers.dtype == object or np.isnan(numbers).any() or len(set(numbers)) < len(numbers):
        return SampleLabels(cells[first], cells[first]), sample_of_row
    order = np.argsort(numbers)
    integral = (numbers % 1 == 0).all() and np.abs(numbers).max() < 2**53
    labels = SampleLabels(numbers[order].astype(int if integral else float), cells[first][order])
    return labels, np.argsort(order)[sample_of_row]


def _samples_from_parameters(
    table: Columns, variable_axes: Mapping[str, Axes], keys: Collection[str]
) -> np.ndarray:
    """Return each row's sample. The cases of a sweep differ in their scalar parameters."""
    assert table.line_numbers is not None
    if not keys:
        return np.arange(len(table.line_numbers))
    numbers = [table.read_with_nan(name) for name, axes in variable_axes.items() if not axes]
    if not numbers or np.isnan(numbers).any():
        return np.zeros(len(table.line_numbers), int)
    return _factorise(np.column_stack(numbers))[1]


def _factorise(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each distinct row first appears, and which of them each row is."""
    axis = 0 if rows.ndim > 1 else None
    _, first, inverse = np.unique(rows, axis=axis, return_index=True, return_inverse=True)
    return np.sort(first), np.argsort(np.argsort(first))[inverse]


def _short_sample_hint(table: Columns, sample_of_row: np.ndarray) -> str:
    """Return a sentence that names the sample with fewest rows: its label may be misspelt."""
    counts, labels = np.bincount(sample_of_row), table.metadata_of(SAMPLE_DIM).cells
    if labels is None or counts.min() == counts.max():
        return ""
    row = int(np.argmax(sample_of_row == counts.argmin()))
    return (
        f" The input {labels[row]!r}, from {table.location(row).rpartition(', ')[2]}, has "
        f"{counts.min()} of {counts.max()} rows."
    )


def _pivot_column(
    table: Columns, name: str, index: tuple[np.ndarray, ...], axes: Axes
) -> np.ndarray:
    """Scatter a column to each row's `index`. Conflicting and missing values are refused."""
    values = table.read_with_nan(name)
    shape = tuple(int(along.max()) + 1 for along in index)
    present = ~np.isnan(values)
    result = np.full(shape if math.prod(shape) <= limits.TABLE_CELLS else (1,), np.nan)
    if result.shape == shape:
        result[tuple(along[present] for along in index)] = values[present]
        clash = np.abs(result[index] - values) > 1e-6 * np.abs(values[present]).max(initial=0)
        if clash.any():
            step = " Write a step as two rows whose times differ a little." * ("t" in axes)
            raise InputError(
                f"{table.location(int(clash.argmax()))}: another row has a different '{name}' at "
                f"the same point. Label several inputs in a column '{SAMPLE_DIM}'.{step}"
            )
    if np.isnan(result).any():
        table.read_finite(name)  # it names the line of a gap
        listed = ", ".join(axes).replace("N", SAMPLE_DIM)
        raise InputError(
            f"{table.source} needs a '{name}' for every {listed}, and lacks some."
            f"{_short_sample_hint(table, index[0])}"
        )
    return result
