"""From a table with a row for each input, time and point, to arrays."""

import math
from collections.abc import Mapping

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.columns import Columns
from kacflow.files.labelled import MEMBER, POINT

Axes = tuple[str, ...]


def pivoted(
    table: Columns, wanted: Mapping[str, Axes]
) -> tuple[dict[str, np.ndarray], dict[str, tuple[np.ndarray, Axes]], np.ndarray | None]:
    """The coordinates; each variable, with its axes; and any numbers that the members have."""
    assert table.lines is not None
    keys = {axis: table.whole(axis) for axis in "txyz" if axis in table.arrays}
    members = (
        table.whole(MEMBER) if MEMBER in table.arrays else np.arange(len(table.lines)) * (not keys)
    )
    labels, owners = np.unique(members, return_inverse=True)
    coordinates, indices = {}, {"N": owners}
    for axis, values in keys.items():
        coordinates[axis], indices[axis] = np.unique(values, return_inverse=True)
    space = [axis for axis in "xyz" if axis in keys]
    if len(space) > 1:
        listed = np.column_stack([keys[axis] for axis in space])
        _, first, owners = np.unique(listed, axis=0, return_index=True, return_inverse=True)
        if len(first) < math.prod(len(coordinates[axis]) for axis in space):
            indices[POINT] = np.argsort(np.argsort(first))[owners]
            coordinates |= {axis: keys[axis][np.sort(first)] for axis in space}
    variables = {}
    for name, of in wanted.items():
        if missing := [axis for axis in of if axis not in (*keys, "t?")]:
            raise InputError(f"{table.origin} has no column '{missing[0]}', which '{name}' needs.")
        own = tuple(axis for axis in space if axis in of)
        timed = "t" in keys and bool({"t", "t?"} & {*of})
        axes = ("N", *["t"] * timed, *((POINT,) if own and POINT in indices else own))
        variables[name] = _filled(table, name, tuple(indices[axis] for axis in axes), axes), axes
    labels = labels.astype(int) if (labels % 1 == 0).all() else labels
    return coordinates, variables, labels if MEMBER in table.arrays else None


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
                f"same place. Number several inputs in a column '{MEMBER}'."
            )
    if np.isnan(result).any():
        table.whole(name)  # it names the line of a gap
        raise InputError(
            f"{table.origin} needs a '{name}' for every {', '.join(axes)}, and lacks some."
        )
    return result
