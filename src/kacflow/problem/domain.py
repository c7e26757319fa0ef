"""Where and when the equations hold."""

from dataclasses import dataclass

from kacflow.errors import InputError, suggest
from kacflow.problem.entries import Table

AXES = ("x", "y", "z")
_UNSUPPORTED = {
    **dict.fromkeys(("outline", "holes", "parts"), "shapes other than a periodic box"),
    "mesh": "meshes",
    "symmetry": "radial symmetries",
    "dimensions": "more than three dimensions",
}


@dataclass(frozen=True)
class Interval:
    low: float
    high: float

    @property
    def length(self) -> float:
        return self.high - self.low


@dataclass(frozen=True)
class Domain:
    """A box that is periodic along every axis, and a span of time."""

    space: dict[str, Interval]
    time: Interval

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(self.space)

    @property
    def lengths(self) -> tuple[float, ...]:
        return tuple(interval.length for interval in self.space.values())


def read_axes(table: Table) -> tuple[str, ...]:
    """The axes of space. They are known before the ranges, which may use parameters."""
    table.allow([*AXES, "t", "periodic"], _UNSUPPORTED)
    axes = tuple(axis for axis in AXES if axis in table)
    if not axes:
        raise InputError("domain needs the range of at least one axis, such as x = [0, 1].")
    if "t" not in table:
        raise table.error("t", "is missing: steady problems are not supported yet.")
    periodic = table.texts("periodic") if "periodic" in table else ()
    for axis in periodic:
        if axis not in axes:
            raise table.error("periodic", f"names '{axis}', not an axis. {suggest(axis, axes)}")
    if walled := [axis for axis in axes if axis not in periodic]:
        raise table.error(
            "periodic", f"must list every axis, and lacks {walled[0]}: walls are not supported yet."
        )
    return axes


def read_domain(table: Table) -> Domain:
    space = {axis: _read_interval(table, axis) for axis in read_axes(table)}
    return Domain(space, _read_interval(table, "t"))


def _read_interval(table: Table, key: str) -> Interval:
    if not isinstance(table[key], list | tuple):
        raise table.error(key, f"must be a range such as [0, 1], and is {table[key]!r}.")
    ends = table.labelled(key, ("low", "high"))
    low, high = ends.number("low"), ends.number("high")
    if not low < high:
        raise table.error(key, f"must run from low to high, and is [{low:g}, {high:g}].")
    return Interval(low, high)
