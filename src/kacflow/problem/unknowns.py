"""Numbers and functions that are to be fitted to observations."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from kacflow.errors import InputError
from kacflow.problem.entries import Table


@dataclass(frozen=True)
class Unknown:
    """A number, or a function of `axes`, that starts at `guess` and stays from `low` to `high`.

    The axes are coordinates, or one field.
    """

    guess: float
    low: float
    high: float
    axes: tuple[str, ...]
    location: str
    is_network: bool = False  # a function is otherwise a spline
    spans: tuple[tuple[float, float], ...] = ()  # the two ends of each of its axes


def with_spans(
    unknown: Unknown,
    ranges: Mapping[str, tuple[float, float]],
    values_of: Callable[[str], list[float]],
) -> Unknown:
    """Return an unknown with the ends of its axes. A field's are those of its known values."""
    if unknown.spans or set(unknown.axes) <= set(ranges):
        return replace(unknown, spans=unknown.spans or tuple(map(ranges.__getitem__, unknown.axes)))
    values = values_of(unknown.axes[0])
    return replace(
        unknown, spans=((min(values, default=math.inf), max(values, default=-math.inf)),)
    )


def check_spans(unknown: Unknown) -> None:
    """Refuse a function of a field whose range is not known."""
    for axis, (low, high) in zip(unknown.axes, unknown.spans, strict=True):
        if low >= high:
            raise InputError(
                f"{unknown.location} needs range = [low, high], the values of {axis} over which to "
                "find it."
            )


def read_unknown(
    table: Table,
    coordinates: tuple[str, ...],
    default_axes: tuple[str, ...],
    fields: tuple[str, ...] = (),
) -> Unknown:
    """Read an unknown, a function of `default_axes` unless `of` has `coordinates` or a field."""
    table.check_keys(["unknown", "low", "high", "of", "range", "representation"])
    guess = table.number("unknown")
    low, high = table.number("low", -math.inf), table.number("high", math.inf)
    if low >= high:
        raise table.error("high", f"must be above low = {low:g}, and is {high:g}.")
    if not low <= guess <= high:
        raise table.error("unknown", f"guesses {guess:g}, outside its bounds, {low:g} to {high:g}.")
    named = table.texts("of") if "of" in table else default_axes
    is_law = len(named) == 1 and named[0] in fields
    if not is_law and (not set(named) <= set(coordinates) or len(set(named)) > 2):
        advice = f"; or one field: {', '.join(fields)}" if fields else ""
        raise table.error(
            "of", f"must list up to two of the coordinates: {', '.join(coordinates)}{advice}."
        )
    is_network = False
    if "representation" in table:
        is_network = table.choice("representation", ("spline", "network")) == "network"
        if not named:
            raise table.error(
                "representation", f'is for a function. Add of = ["{coordinates[0]}"], or remove it.'
            )
    axes = named if is_law else tuple(c for c in coordinates if c in named)
    spans = (_read_range(table, is_law),) if "range" in table else ()
    return Unknown(guess, low, high, axes, table.location, is_network, spans)


def _read_range(table: Table, is_law: bool) -> tuple[float, float]:
    if not is_law:
        raise table.error("range", "is for a function of a field. Bound a value with low and high.")
    ends = table.per_label("range", ("low", "high"))
    if (low := ends.number("low")) >= (high := ends.number("high")):
        raise table.error("range", "must be [low, high], with low below high.")
    return low, high
