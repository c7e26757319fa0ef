"""Bringing a file's numbers to the problem's units, and checking the units that it states.

A problem has no units. So nothing is converted unless the user gives the factor, and a stated
unit is accepted only where the range fits the domain.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from kacflow.defaults import files as defaults
from kacflow.errors import InputError, suggest, warn_input
from kacflow.files import timestamps
from kacflow.files.arrays import real_array
from kacflow.files.columns import Columns, match_name, split_unit
from kacflow.files.dimensions import SAMPLE_DIM
from kacflow.files.lazy import LazyArray
from kacflow.files.tables.numerals import NA_VALUES, CellKind, read_cell

_NO_UNIT = ("", "1", "-", "none", "dimensionless")
_SI = ("s", "sec", "second", "seconds", "m", "meter", "meters", "metre", "metres")
_DATE_HEADING = re.compile(r"date.*|timestamp", re.IGNORECASE)

Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class DeclaredUnit:
    """A unit that a file states for the quantity `name`, and that no factor was given for."""

    name: str
    unit: str
    low: float = np.nan  # the range of a coordinate
    high: float = np.nan

    def fits(self, span: tuple[float, float], within: bool, across: bool) -> bool:
        """Return whether the range could be in the units of `span`.

        It may also be required to lie `within` the span, or to cover enough of it (`across`).
        """
        low, high = span
        length = high - low
        slack = defaults.RANGE_RTOL * length
        is_si = self.unit.split(" since ")[0] in _SI
        ratios = defaults.SI_UNIT_MISMATCH_RATIOS if is_si else defaults.UNIT_MISMATCH_RATIOS
        larger, smaller = ratios
        if within and (self.low < low - slack or self.high > high + slack):
            return False
        if across and self.high - self.low < defaults.MIN_COVERAGE * length:
            return False
        tiny = max(-self.low, self.high) < max(-low, high) / smaller and self.high > self.low
        apart = self.low > high + slack or self.high < low - slack
        return not (tiny or apart or self.high - self.low > larger * length)


@dataclass(frozen=True)
class UnitAssumptions:
    """What was assumed about units and dates in reading one file."""

    source: str
    declared_units: tuple[DeclaredUnit, ...]
    option: str  # how a user gives a factor, with {} for the name
    time_origin: datetime | None = None  # the date and time that is t = 0
    time_origin_note: str = ""  # that in words, if the user did not give it

    def check(self, spans: Ranges, within: Iterable[str] = (), across: Iterable[str] = ()) -> None:
        """Refuse a stated unit whose range does not fit, and otherwise say what was assumed.

        Coordinates in `within` must lie in their span, and those in `across` must cover it.
        """
        within, across = set(within), set(across)
        for declared in self.declared_units:
            name = declared.name
            has_range = name in spans and declared.low <= declared.high
            if has_range and not declared.fits(spans[name], name in within, name in across):
                raise self._mismatch_error(declared, spans[name])
        sentences = []
        if self.time_origin_note:
            sentences.append(f"In {self.source}, t = 0 is taken to be {self.time_origin_note}.")
        if units := list(dict.fromkeys(f"{one.name} in {one.unit}" for one in self.declared_units)):
            sentences.append(
                f"{self.source} gives {', '.join(units)}. The problem is taken to use the same "
                f"units. If it does not, give {self.option.format('NAME')}."
            )
        if sentences:
            warn_input(" ".join(sentences))

    def _mismatch_error(self, declared: DeclaredUnit, span: tuple[float, float]) -> InputError:
        message = (
            f"{self.source} gives {declared.name} in {declared.unit}, from {declared.low:g} to "
            f"{declared.high:g}, and the problem's {declared.name} runs from {span[0]:g} to "
            f"{span[1]:g}. Give the factor to the problem's unit with "
            f"{self.option.format(declared.name)}. It is 1 if the units are the same."
        )
        if " since " in declared.unit:
            message += f" Give the date and time at t = 0 with {timestamps.TIME_ORIGIN_OPTION}."
        return InputError(message)


def convert_units(
    columns: Columns,
    meanings: Mapping[str, str],
    scale: Mapping[str, float],
    time_origin: datetime | None,
    option: str,
    episodes: bool = False,
) -> tuple[Columns, UnitAssumptions]:
    """Scale a file's arrays to the problem's units, and count its times from t = 0.

    Args:
        columns: The file's arrays.
        meanings: The problem's name for each array that is used.
        scale: The factors, by either name.
        time_origin: The date and time at t = 0, if it is known.
        option: How a user gives a factor, with {} for the name. It is for messages.
        episodes: Whether, with no origin, each sample's timestamps count from its own earliest.

    Returns:
        The converted arrays, and the assumptions, to be checked once the domain is known.
    """
    stated, origin, start = [], None, ""
    for name, ours in meanings.items():
        unit = columns.metadata_of(name).unit
        if ours == "t":
            columns, unit, origin, start = _convert_times(columns, name, time_origin, episodes)
        keys = [key for key in (name, split_unit(name)[0], ours) if key in scale]
        if keys:
            columns = _shift_and_scale(columns, name, 0, scale[keys[0]])
        # The brackets in k(T), dn(u), T(x=0) and x[0] hold no unit.
        elif (
            unit.lower() not in _NO_UNIT
            and unit not in meanings.values()
            and "=" not in unit
            and not split_unit(ours)[1]
        ):
            values = columns.read_with_nan(name) if ours in tuple("xyzt") else np.array(np.nan)
            ends = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
            stated.append(DeclaredUnit(ours, unit, *map(float, ends)))
    return columns, UnitAssumptions(columns.source, tuple(stated), option, origin, start)


def check_scale_names(scale: Iterable[str], known: Iterable[str], location: str) -> None:
    """Refuse a factor for a name that is not read, since it would silently do nothing."""
    known = list(known)
    for name in scale:
        if name not in known:
            raise InputError(
                f"{location} names '{name}', which is not read. {suggest(name, known)}"
            )


def _shift_and_scale(columns: Columns, name: str, zero: float, factor: float) -> Columns:
    """Replace an array by (values - zero) * factor. A lazy array stays lazy."""

    def apply(values: Any) -> np.ndarray:
        with np.errstate(over="ignore"):  # an infinite value is refused where it is used
            return (np.asarray(values, float) - zero) * factor

    array = columns.arrays[name]
    if isinstance(array, LazyArray):
        return columns.with_values(name, array.map(apply))
    if columns.line_numbers is None and not isinstance(array, np.ndarray):
        return columns.with_values(name, apply(real_array(array, f"'{name}' in {columns.source}")))
    return columns.with_values(name, apply(columns.read_with_nan(name)))


def _convert_times(
    columns: Columns, name: str, origin: datetime | None, episodes: bool
) -> tuple[Columns, str, datetime | None, str]:
    """Count the times in the array `name` from the origin.

    Returns:
        The new columns, the times' unit, the origin, and the origin in words if it was assumed.
    """
    unit = columns.metadata_of(name).unit
    if has_timestamps(columns, name):
        return _from_timestamps(columns, name, origin, episodes)
    heading = columns.metadata_of(name).heading
    if _DATE_HEADING.fullmatch(heading) and columns.line_numbers is not None:
        values = columns.read_with_nan(name)
        if np.fmin.reduce(values) > defaults.MIN_DATE_CODE:
            row = int(np.nanargmin(values))
            raise InputError(
                f"{columns.location(row)}: {values[row]:.15g} under '{heading}' may be a program's "
                "code for a date. Write it as in 2024-03-01 12:00, or call the column t if it is "
                "the problem's time."
            )
    epoch = timestamps.read_epoch(unit)
    if origin is None or " since " not in unit:
        return columns, unit, epoch[1] if epoch else None, ""
    if epoch is None:
        raise InputError(
            f"{columns.source} gives t in '{unit}', which cannot be counted from the time origin "
            f"{origin}. Save the times in seconds, minutes, hours or days since a Gregorian date."
        )
    ahead = (timestamps.in_utc(origin) - timestamps.in_utc(epoch[1])).total_seconds()
    unit = f"{unit.split()[0]} since {origin}"
    return _shift_and_scale(columns, name, ahead / epoch[0], 1), unit, origin, ""


def has_timestamps(columns: Columns, name: str) -> bool:
    """Return whether a column's first cell that is not a gap is a date or a time."""
    cells = columns.metadata_of(name).cells
    kinds = (read_cell(cell)[0] for cell in (() if cells is None else cells))
    return next(filter(None, kinds), None) == CellKind.TIMESTAMP


def _from_timestamps(
    columns: Columns, name: str, origin: datetime | None, episodes: bool
) -> tuple[Columns, str, datetime | None, str]:
    """Convert a column of timestamps to seconds. It returns what `_convert_times` does."""
    cells = _cells_with_dates(columns, name)
    rows = [row for row, cell in enumerate(cells) if cell.lower() not in NA_VALUES]
    stamps = [cells[row] for row in rows]
    seconds = np.full(len(cells), np.nan)

    def refusal(index: int, why: str) -> InputError:
        heading = columns.metadata_of(name).heading
        return InputError(
            f"{columns.location(rows[index])}: '{stamps[index]}' under '{heading}' {why}"
        )

    for index, stamp in enumerate(stamps):
        if not timestamps.TIMESTAMP.fullmatch(stamp):
            raise refusal(index, "is not a date and time.")
    if timestamps.is_clock(stamps[0]):
        seconds[rows] = timestamps.parse_durations(stamps, refusal)
        return columns.with_values(name, seconds), "seconds", None, ""
    seconds[rows], found = timestamps.seconds_since_origin(stamps, origin, refusal)
    labels = match_name(SAMPLE_DIM, columns.names) if episodes and not origin else None
    if labels and (label_cells := columns.metadata_of(labels).cells) is not None:
        _, sample_of_row = np.unique([cell.strip() for cell in label_cells], return_inverse=True)
        starts = np.full(sample_of_row.max() + 1, np.nan)
        np.fmin.at(starts, sample_of_row, seconds)
        seconds = np.round(seconds - starts[sample_of_row], 6)
        start = "each input's earliest timestamp"
        return columns.with_values(name, seconds), "seconds since each start", None, start
    start = "" if origin else f"the earliest timestamp, {found}"
    return columns.with_values(name, seconds), f"seconds since {found}", found, start


def _cells_with_dates(columns: Columns, name: str) -> list[str]:
    """Return a column's cells, each after its date if a logger keeps that in another column."""
    cells = [cell.strip() for cell in columns.metadata_of(name).cells]  # type: ignore[union-attr]
    date = match_name("date", set(columns.names) - {name})
    if date is None or not has_timestamps(columns, date):
        return cells
    dates = columns.metadata_of(date).cells
    assert dates is not None
    return [
        f"{day.strip()} {cell}" if timestamps.is_clock(cell) else cell
        for day, cell in zip(dates, cells, strict=True)
    ]
