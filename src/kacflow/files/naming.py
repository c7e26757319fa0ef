"""The user's hints about a file, and matching its arrays to the problem's names."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from numbers import Real
from typing import Any

import numpy as np

from kacflow.errors import InputError, suggest
from kacflow.files.columns import Columns, match_name, unused_name
from kacflow.files.timestamps import read_origin

CENTRINGS = ("nodes", "cells")
_TIME_ALIASES = ("time", "timestamp", "datetime", "date time", "date/time", "date_time", "date")


@dataclass(frozen=True)
class Hints:
    """What a file does not say about itself: its names, axes, encoding and units.

    Every attribute is optional. Pass hints wherever a file is read, as in `Hints(names={"u":
    "temperature"}, scale={"t": 60})`.

    Attributes:
        names: The file's name for each of the problem's, where they differ.
        axes: The order of an array's axes, such as `"N,x,y,t"`, from `N` (the samples), `t`, the
            axes of space and `point`. It is needed where the shape fits more than one order.
        centring: `"nodes"` or `"cells"`: where the evenly spaced values lie, in a file that has
            no coordinates.
        encoding: The encoding of a table's text. The default is UTF-8.
        sheet: The name of a workbook's sheet.
        scale: Factors from the file's units to the problem's, by the problem's names. `{"t": 60}`
            is for a file in minutes and a problem in seconds. Timestamps count seconds.
        at_scale: The same as `scale`, for the file of points at which to evaluate.
        time_origin: The date and time at which t = 0, as a `datetime` or in ISO 8601.

    Raises:
        InputError: If a centring, axis, encoding, factor or time origin is not valid.
    """

    names: Mapping[str, str] = field(default_factory=dict)
    axes: Sequence[str] | str | None = None
    centring: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    scale: Mapping[str, float] = field(default_factory=dict)
    at_scale: Mapping[str, float] = field(default_factory=dict)
    time_origin: datetime | str | None = None

    def __post_init__(self) -> None:
        if self.centring not in (None, *CENTRINGS):
            raise InputError(
                f"There is no centring '{self.centring}'. {suggest(str(self.centring), CENTRINGS)}"
            )
        if len(set(self.order)) < len(self.order):
            raise InputError(f"The axes '{','.join(self.order)}' must be named once each.")
        try:
            b" ".decode("utf-8" if self.encoding is None else self.encoding, "ignore")
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"There is no encoding '{self.encoding}'. Common ones are utf-8, cp1252 and utf-16."
            ) from None
        for scale in (self.scale, self.at_scale):
            factors = scale.values() if isinstance(scale, Mapping) else [None]
            if not all(isinstance(f, Real) and 0 < abs(float(f)) < math.inf for f in factors):
                raise InputError(
                    f"A scale must give a finite factor other than 0 for each name, and is {scale}."
                )
        if self.time_origin is not None:
            read_origin(self.time_origin)

    @property
    def order(self) -> tuple[str, ...]:
        """`axes` as a tuple of names, which is empty if none are given."""
        listed = self.axes.split(",") if isinstance(self.axes, str) else self.axes or ()
        return tuple(axis.strip() for axis in listed)


def aliases_of(name: str) -> list[str]:
    """Return the spellings of a name: its own, then those of loggers and well-known data sets."""
    return [name, f"{name}-coordinate", f"{name}sol", *_TIME_ALIASES * (name == "t")]


def match_alias(name: str, others: Iterable[str], taken: Collection[str]) -> str | None:
    """Return the one of `others` that means `name`, by the first alias that is there, or None.

    An alias that is itself a name in `taken` is skipped.
    """
    others = list(others)
    free = (alias for alias in aliases_of(name) if alias == name or alias not in taken)
    return next(filter(None, (match_name(alias, others, taken) for alias in free)), None)


def find_alias(columns: Columns, name: str, taken: Collection[str]) -> str:
    """Return the file's name for `name`, or raise `InputError` with the nearest that it has."""
    return match_alias(name, columns.names, taken) or columns.find(name, taken)


def rename_columns(
    columns: Columns,
    known: Collection[str],
    hints: Hints,
    sought: Collection[str],
    used: Collection[str] | None = None,
) -> Columns:
    """Give a file's arrays the problem's names. Other arrays keep their own.

    Args:
        columns: The file's arrays.
        known: All the problem's names.
        hints: Its `names` come before any alias.
        sought: The functions that the file should hold. If just one is not found, it is taken to
            be the array of a `.npy` file, or an array called `tensor`.
        used: The names to look for. The default is all that are `known`.
    """
    for name in hints.names:
        if name not in known:
            raise InputError(
                f"--name {name}=...: the problem has no '{name}'. {suggest(name, known)}"
            )
    used = known if used is None else used
    ours = {columns.find(theirs): name for name, theirs in hints.names.items()}
    # Outside a table, a `date` records when the file was made.
    names = [
        n
        for n in columns.names
        if columns.line_numbers is not None or n.lower() not in _TIME_ALIASES[1:] or n in known
    ]
    for name in (name for name in used if name not in hints.names):
        if found := match_alias(name, (n for n in names if n not in ours), known):
            ours[found] = name
    missing = [name for name in sought if name not in ours.values()]
    nameless = columns.names if columns.source.lower().endswith(".npy") else ["tensor"]
    if len(missing) == 1 and nameless[0] in columns.arrays:
        ours.setdefault(nameless[0], missing[0])
    # An array whose name went to another is kept, since a table's columns may pass through.
    displaced = [name for name in columns.names if name in ours.values() and name not in ours]
    new_names = {name: name for name in columns.names} | ours
    new_names |= {name: unused_name(name, {*columns.names, *known}) for name in displaced}
    metadata = {name: columns.metadata_of(name) for name in columns.names}
    metadata |= {name: replace(metadata[name], optional=True) for name in displaced}

    def renamed(parts: Mapping[str, Any]) -> dict[str, Any]:
        return {new_names[name]: part for name, part in parts.items()}

    foreign = any(theirs.endswith("sol") and theirs != name for theirs, name in ours.items())
    return replace(
        columns,
        arrays=_drop_extra_time(renamed(columns.arrays), "t-coordinate" in ours),
        metadata=renamed(metadata),
        dimensions=renamed(columns.dimensions),
        canonical_order=columns.canonical_order and not foreign,
    )


def _drop_extra_time(arrays: dict[str, Any], applies: bool) -> dict[str, Any]:
    """Drop the last time if there is one more than there are snapshots, as in PDEBench."""
    snapshot_counts = {shape[1] for shape in map(np.shape, arrays.values()) if len(shape) > 2}
    if applies and snapshot_counts == {math.prod(np.shape(arrays["t"])) - 1}:
        return arrays | {"t": np.ravel(np.asarray(arrays["t"]))[:-1]}
    return arrays
