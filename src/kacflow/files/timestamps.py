"""Dates and times of day, as seconds since an origin."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import numpy as np

from kacflow.errors import InputError

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(?:\d{4}|\d\d)(?!\d)")
_YEAR_FIRST = re.compile(r"\d{4}[-/.]")
_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d(?= ))"
    rf"|\d\d?[- ]{_MONTH}[- ](?:\d{{4}}|\d\d)|{_MONTH} \d\d?,? \d{{4}}"
)
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d{1,9})?)?(?: ?[ap]m)?"
_ZONE = r" ?(?:z|utc|[-+]\d\d(?::?\d\d)?)"
_DURATION = re.compile(r"(\d{1,6}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_ZONED = re.compile(rf"{_CLOCK}{_ZONE}$", re.IGNORECASE)
TIMESTAMP = re.compile(
    rf"(?:{_DATE})(?:(?:T|,? {{1,2}}){_CLOCK}(?:{_ZONE})?)?|{_DURATION.pattern}|{_CLOCK}",
    re.IGNORECASE,
)
_CF_TIME_UNIT = re.compile(r"(\w+?)s? since (.+)", re.IGNORECASE)
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "second"), 1.0),
    **dict.fromkeys(("min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
    **dict.fromkeys(("d", "day"), 86400.0),
    **{"millisecond": 1e-3, "microsecond": 1e-6, "nanosecond": 1e-9},
}
TIME_ORIGIN_OPTION = "--time-origin, or `time_origin` in a problem file and in Hints"

ErrorFactory = Callable[[int, str], InputError]  # from a row, and what is wrong with its cell


def read_origin(written: object) -> datetime:
    """Parse a time origin, which is a `datetime` or text in ISO 8601."""
    try:
        return datetime.fromisoformat(str(written))
    except ValueError:
        raise InputError(
            f"The time origin must read as in 2024-03-01T12:00:00, and is '{written}'."
        ) from None


def is_clock(cell: str) -> bool:
    """Return whether a cell is a time of day or a duration, with no date."""
    return bool(_DURATION.fullmatch(cell) or re.fullmatch(_CLOCK, cell, re.IGNORECASE))


def parse_durations(cells: list[str], refusal: ErrorFactory) -> np.ndarray:
    """Return the seconds in a stopwatch's h:mm:ss.

    They must count from 0:00:00, or they could as well be times of day, and are refused.
    """
    parts = [_DURATION.fullmatch(cell) for cell in cells]
    seconds = [
        3600 * int(p[1]) + 60 * int(p[2]) + float(p[3].replace(",", ".")) for p in parts if p
    ]
    if not all(parts) or min(seconds) > 0:
        raise refusal(
            0,
            "may be a time of day, or the time since the start. Add the date, or count from "
            "0:00:00.",
        )
    return np.array(seconds)


def seconds_since_origin(
    cells: list[str], origin: datetime | None, refusal: ErrorFactory
) -> tuple[np.ndarray, datetime]:
    """Return the timestamps' seconds since `origin`, and that origin: by default the earliest."""
    import pandas as pd  # slow to import, and seldom needed

    def style(cell: str) -> tuple[bool, ...]:
        tests = (_ZONED.search, _YEAR_FIRST.match, _YEAR_LAST.match, is_clock)
        return tuple(bool(test(cell)) for test in tests)

    first = style(cells[0])
    if others := [row for row, cell in enumerate(cells) if style(cell) != first]:
        raise refusal(others[0], f"is not written like the first timestamp, '{cells[0]}'.")
    zoned = first[0]
    if origin and zoned != bool(origin.tzinfo):
        raise refusal(0, f"and the time origin, {origin}, must both have a time zone, or neither.")
    day_first = first[2] and _day_comes_first(cells, origin, refusal)
    stamps: Any = pd.to_datetime(
        cells, format="mixed", dayfirst=day_first, utc=True, errors="coerce"
    )
    if stamps.hasnans:
        raise refusal(int(stamps.isna().argmax()), "is not a date and time that exists.")
    if origin is None:
        earliest = stamps.min().floor("us").to_pydatetime()
        origin = earliest if zoned else earliest.replace(tzinfo=None)
    return np.asarray((stamps - pd.Timestamp(in_utc(origin))) / pd.Timedelta(seconds=1)), origin


def _day_comes_first(cells: list[str], origin: datetime | None, refusal: ErrorFactory) -> bool:
    """Decide if dates are day first: by a day past the 12th, by dots, or by the origin's date."""
    parts = [part for cell in cells if (part := _YEAR_LAST.match(cell))]
    pairs = np.array([(int(part[1]), int(part[3])) for part in parts])
    past = pairs > 12
    if past.any(axis=0).all():
        raise refusal(int(past.argmax(axis=0).max()), "has its day and month in another order.")
    if past.any() or parts[0][2] == "." or (pairs[:, 0] == pairs[:, 1]).all():
        return not past[:, 1].any()
    if origin:
        origin_pair = (origin.day, origin.month)
        day, month = (
            (pairs == order).all(axis=1).any() for order in (origin_pair, origin_pair[::-1])
        )
        if day != month:
            return bool(day)
    raise refusal(
        int(np.argmax(pairs[:, 0] != pairs[:, 1])),
        "may have its day or its month first. Write dates as in 2024-03-01, or give the first "
        f"timestamp in that way with {TIME_ORIGIN_OPTION}.",
    )


def read_epoch(unit: str) -> tuple[float, datetime] | None:
    """Parse a unit such as `hours since 2024-03-01` into its length in seconds and its start.

    Returns None for any other unit, and for a calendar that is not the Gregorian.
    """
    if not (parts := _CF_TIME_UNIT.fullmatch(unit)) or parts[1].lower() not in _SECONDS_PER_UNIT:
        return None
    import pandas as pd

    # Before the Gregorian calendar, and in a model's own calendar, days are counted otherwise.
    known = re.match(r"(1[6-9]|2\d)\d\d-", parts[2]) and "calendar" not in parts[2]
    start = pd.to_datetime(parts[2], format="mixed", errors="coerce") if known else pd.NaT
    if start is pd.NaT:
        return None
    return _SECONDS_PER_UNIT[parts[1].lower()], start.to_pydatetime(False)


def in_utc(moment: datetime) -> datetime:
    """Read a moment with no time zone as UTC, so that the machine's own zone has no effect."""
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
