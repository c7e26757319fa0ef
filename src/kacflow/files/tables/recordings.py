"""Recordings of one quantity in time, as loggers and spreadsheets keep them."""

import re
from collections.abc import Collection

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.columns import Columns, split_unit
from kacflow.files.dimensions import SAMPLE_DIM

Recording = tuple[np.ndarray, np.ndarray]  # its times and its values

_TIME = re.compile(r"(?i:time(stamp)?|date_?time)([\W_\d].*)?|t[\W_]*\d*")
_LABELS = (SAMPLE_DIM, "sample", "recording", "run", "cycle", "trip")  # the first that is there
_LABEL_ENDING = r"([\W_]*(id|no\.?|num|number|index|name|#))?"


def _bare(name: str) -> str:
    return split_unit(name)[0].lower()


def _counts_rows(table: Columns, name: str) -> bool:
    values = table.arrays[name]
    return len(values) > 1 and bool(np.all(np.diff(values) == 1))


def _is_text(table: Columns, name: str) -> bool:
    return bool(table.metadata_of(name).parse_error and np.isnan(table.arrays[name]).all())


def value_columns(table: Columns, time: str | None) -> list[str]:
    """Return the columns that may hold values: all but times, text and the rows' numbers."""
    times = [n for n in table.names if n == time or _TIME.fullmatch(split_unit(n)[0])]
    if not np.all(np.diff([*map(table.names.index, times), len(table.names)]) > 1):
        times = [time] if time else []  # t1, t2 side by side are more likely temperatures
    before = table.names[: table.names.index(times[0])] if times else []
    others = {*times, *(name for name in before if _counts_rows(table, name))}
    return [name for name in table.names if name not in others and not _is_text(table, name)]


def recording_columns(names: list[str], variable: str) -> list[str]:
    """Return those of the columns that hold one recording each, or none.

    Their names start with the variable's, or else all differ only in a number, as in `run 1`.
    """
    prefix = re.compile(re.escape(variable.lower()) + r"[\W_\d]")
    named = [name for name in names if prefix.match(_bare(name))]
    stems = {re.sub(r"\d+", "", _bare(name)) for name in names}
    found = named or (names if len(stems) == 1 else [])
    return found if len(found) > 1 else []


def repeated_columns(table: Columns, name: str) -> list[str]:
    """Return a column and its repeats, which pandas and R call `NAME.1` and so on, or none."""
    repeats = [each for each in table.names if re.fullmatch(re.escape(name) + r"\.\d+", each)]
    return [name, *repeats] if repeats else []


def own_times(table: Columns, names: list[str]) -> dict[str, str]:
    """Return each recording's column of times, if each follows one of its own. Or else none."""
    found, latest = {}, None
    for name in table.names:
        if name in names and latest:
            found[name], latest = latest, None
        elif name not in names and _TIME.fullmatch(split_unit(name)[0]):
            latest = name
    return found if len(found) == len(names) > 1 else {}


def label_column(table: Columns, taken: Collection[str]) -> str | None:
    """Return the column that says which recording a row is part of, such as `run` or `Trip ID`."""
    for label in _LABELS:
        for name in (name for name in table.names if name not in taken):
            if re.fullmatch(label + _LABEL_ENDING, _bare(name)) and not _counts_rows(table, name):
                return name
    return None


def in_column(table: Columns, name: str) -> Recording:
    """Return the recording in a column. One that is shorter than the table ends in empty cells."""
    times, values = table.read_with_nan("t"), table.read_with_nan(name)
    count = len(np.trim_zeros(~np.isnan(values), "b"))
    for column, numbers in (("t", times), (name, values)):
        if (gaps := np.isnan(numbers[: max(count, 2)])).any():
            raise InputError(table.missing_message(column, int(gaps.argmax())))
    return times[:count], values[:count]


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
