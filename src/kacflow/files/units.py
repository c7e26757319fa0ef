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

from kacflow.errors import InputError, suggest, warn_input
from kacflow.files import timestamps
from kacflow.files.arrays import real_array
from kacflow.files.columns import Columns, match_name, split_unit
from kacflow.files.dimensions import SAMPLE_DIM
from kacflow.files.lazy import LazyArray
from kacflow.files.tables.numerals import NA_VALUES, CellKind, read_cell

_NO_UNIT = ("", "1", "-", "none", "dimensionless")
_SI = ("s", "sec", "second", "seconds", "m", "meter", "meters", "metre", "metres")
# A range that is this many times too large, or too small, suggests another unit. Hours and days
# differ by 24. Seconds and metres are likelier to be the problem's own: they are 1/60 of a minute,
# and 1000 millimetres.
_MISMATCH_RATIOS, _SI_MISMATCH_RATIOS = (20, 20), (50, 500)
_DATE_HEADING = re.compile(r"date.*|timestamp", re.IGNORECASE)
_RANGE_RTOL = 1e-4  # as a share of the domain
_MIN_COVERAGE = 0.45  # two cell centres cover a half

Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class DeclaredUnit:
    """A unit that a file states for the quantity `name`, and that no factor was given for."""

    name: str
    unit: str
    low: float = np.nan  # the range of a coordinate
    high: float = np.nan

    def fits(self, span: tuple[float, float], within: bool, across: bool) -> bool:
        """Whether the range could be in the units of `span`."""
        low, high = span
        length, slack = high - low, _RANGE_RTOL * (high - low)
        larger, smaller = (
            _SI_MISMATCH_RATIOS if self.unit.split(" since ")[0] in _SI else _MISMATCH_RATIOS
        )
        if within and (self.low < low - slack or self.high > high + slack):
            return False
        if across and self.high - self.low < _MIN_COVERAGE * length:
            return False
        tiny = max(-self.low, self.high) < max(-low, high) / smaller and self.high > self.low
        apart = self.low > high + slack or self.high < low - slack
        return not (tiny or apart or self.high - self.low > larger * length)


@dataclass(frozen=True)
class UnitAssumptions:
    """What was taken for granted in reading one file."""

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
        for one in (
            one for one in self.declared_units if one.name in spans and one.low <= one.high
        ):
            if not one.fits(span := spans[one.name], one.name in within, one.name in across):
                dated = f" Give the date and time at t = 0 with {timestamps.TIME_ORIGIN_OPTION}."
                raise InputError(
                    f"{self.source} gives {one.name} in {one.unit}, from {one.low:g} to "
                    f"{one.high:g}, and the problem's {one.name} runs from {span[0]:g} to "
                    f"{span[1]:g}. Give the factor to the problem's unit with "
                    f"{self.option.format(one.name)}. It is 1 if the units are the same."
                    + dated
                    * (" since " in one.unit)
                )
        sentences = [f"In {self.source}, t = 0 is taken to be {self.time_origin_note}."] * bool(
            self.time_origin_note
        )
        if units := list(dict.fromkeys(f"{one.name} in {one.unit}" for one in self.declared_units)):
            sentences.append(
                f"{self.source} gives {', '.join(units)}. The problem is taken to use the same "
                f"units. If it does not, give {self.option.format('NAME')}."
            )
        if sentences:
            warn_input(" ".join(sentences))


def convert_units(
    columns: Columns,
    meanings: Mapping[str, str],
    scale: Mapping[str, float],
    time_origin: datetime | None,
    option: str,
    episodes: bool = False,
) -> tuple[Columns, UnitAssumptions]:
    """`meanings` maps each array that is used to our name for it, and `scale` has factors by name.

    With `episodes` and no origin, each input's timestamps count from its own earliest.
    """
    stated, origin, start = [], None, ""
    for name, ours in meanings.items():
        unit = columns.metadata_of(name).unit
        if ours == "t":
            columns, unit, origin, start = _convert_times(columns, name, time_origin, episodes)
        keys = [key for key in (name, split_unit(name)[0], ours) if key in scale]
        if keys:
            columns = _shift_and_scale(columns, name, 0, scale[keys[0]])
        # The brackets in k(T), dn(u) and x[0] hold no unit.
        elif (
            unit.lower() not in _NO_UNIT
            and unit not in meanings.values()
            and not split_unit(ours)[1]
        ):
            values = columns.read_with_nan(name) if ours in tuple("xyzt") else np.array(np.nan)
            ends = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
            stated.append(DeclaredUnit(ours, unit, *map(float, ends)))
    return columns, UnitAssumptions(columns.source, tuple(stated), option, origin, start)


def check_scale_names(scale: Iterable[str], known: Iterable[str], place: str) -> None:
    known = list(known)
    for name in scale:
        if name not in known:
            raise InputError(f"{place} names '{name}', which is not read. {suggest(name, known)}")


def _shift_and_scale(columns: Columns, name: str, zero: float, factor: float) -> Columns:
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
    """With t counted from the origin. Also its unit, that origin, and any that was assumed."""
    unit = columns.metadata_of(name).unit
    if has_timestamps(columns, name):
        return _from_timestamps(columns, name, origin, episodes)
    heading = columns.metadata_of(name).heading
    if _DATE_HEADING.fullmatch(heading) and columns.line_numbers is not None:
        values = columns.read_with_nan(name)
        if np.fmin.reduce(values) > 1e4:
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
    """By its first cell that is not a gap."""
    cells = columns.metadata_of(name).cells
    kinds = (read_cell(cell)[0] for cell in (() if cells is None else cells))
    return next(filter(None, kinds), None) == CellKind.TIMESTAMP


def _from_timestamps(
    columns: Columns, name: str, origin: datetime | None, episodes: bool
) -> tuple[Columns, str, datetime | None, str]:
    cells = _cells_with_dates(columns, name)
    rows = [row for row, cell in enumerate(cells) if cell.lower() not in NA_VALUES]
    stamps, seconds = [cells[row] for row in rows], np.full(len(cells), np.nan)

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
    if labels and (owners := columns.metadata_of(labels).cells) is not None:
        _, owners = np.unique([cell.strip() for cell in owners], return_inverse=True)
        np.fmin.at(starts := np.full(owners.max() + 1, np.nan), owners, seconds)
        seconds = np.round(seconds - starts[owners], 6)
        start = "each input's earliest timestamp"
        return columns.with_values(name, seconds), "seconds since each start", None, start
    start = "" if origin else f"the earliest timestamp, {found}"
    return columns.with_values(name, seconds), f"seconds since {found}", found, start


def _cells_with_dates(columns: Columns, name: str) -> list[str]:
    """Its cells, each after its date if a logger keeps that in a column of its own."""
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
