"""Recordings of one quantity in time, as loggers and spreadsheets keep them."""

import re
from collections.abc import Collection

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.columns import Columns, split_unit
from kacflow.files.dimensions import SAMPLE_DIM

Recording = tuple[np.ndarray, np.ndarray]  # its times and its values


def recording_columns(table: Columns, variable: str, others: Collection[str]) -> list[str]:
    """Return the columns, apart from `others`, that hold one recording each, or none.

    Their names start with the variable's, or else all differ only in a number, as in `run 1`.
    """
    bare = {name: split_unit(name)[0].lower() for name in table.names if name not in others}
    prefix = re.compile(re.escape(variable.lower()) + r"[\W_\d]")
    named = [name for name, text in bare.items() if prefix.match(text)]
    stems = {re.sub(r"\d+", "", text) for text in bare.values()}
    found = named or (list(bare) if len(stems) == 1 else [])
    return found if len(found) > 1 else []


def side_by_side(table: Columns, names: list[str]) -> list[Recording]:
    """Return the recording in each of these columns. The shorter ones end in empty cells."""
    times, recordings = table.read_finite("t"), []
    for name in names:
        values = table.read_with_nan(name)
        count = len(np.trim_zeros(~np.isnan(values), "b"))
        if (gaps := np.isnan(values[: max(count, 2)])).any():
            raise InputError(table.missing_message(name, int(gaps.argmax())))
        recordings.append((times[:count], values[:count]))
    return recordings


def one_below_another(table: Columns, name: str) -> list[Recording]:
    """Return the recordings in a column, by the labels of the rows."""
    cells = table.metadata_of(SAMPLE_DIM).cells
    assert cells is not None
    labels = np.array([cell.strip() for cell in cells])
    if (empty := labels == "").any():
        raise InputError(table.missing_message(SAMPLE_DIM, int(empty.argmax())))
    times, values = table.read_finite("t"), table.read_finite(name)
    rows = [np.flatnonzero(labels == label) for label in dict.fromkeys(labels)]
    if lone := [each[0] for each in rows if np.ptp(times[each]) == 0]:
        raise InputError(
            f"{table.location(lone[0])}: the recording {str(labels[lone[0]])!r} has only one time. "
            "Its label may be misspelt."
        )
    return [(times[each], values[each]) for each in rows]


def on_shared_times(recordings: list[Recording]) -> tuple[np.ndarray, np.ndarray]:
    """Return times, and every recording's values at them, (recordings, times).

    Recordings with times of their own all start with the earliest, and are interpolated to even
    times. One that is shorter than the longest goes on as its mirror image.
    """
    orders = [np.argsort(times, kind="stable") for times, _ in recordings]
    recordings = [(t[order], v[order]) for (t, v), order in zip(recordings, orders, strict=True)]
    first = recordings[0][0]
    if np.diff(first).all() and all(np.array_equal(times, first) for times, _ in recordings):
        return first, np.array([values for _, values in recordings])
    longest = max(np.ptp(times) for times, _ in recordings)
    spacing = min(np.ptp(times) / max(1, len(times) - 1) or np.inf for times, _ in recordings)
    most = min(limits.HISTORY_SAMPLES, limits.TABLE_CELLS // len(recordings))
    elapsed = np.linspace(0, longest, int(np.clip(round(longest / spacing) + 1, 2, most)))
    shared = [np.interp(t[0] + mirrored(elapsed, np.ptp(t)), t, v) for t, v in recordings]
    return min(times[0] for times, _ in recordings) + elapsed, np.array(shared)


def mirrored(positions: np.ndarray, length: float) -> np.ndarray:
    """Return positions from 0 to `length`, by reflecting these at both ends."""
    return np.asarray(length - np.abs(positions % (2 * length or 1) - length))
