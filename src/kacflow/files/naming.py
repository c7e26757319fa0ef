"""What a user says of a file that cannot speak for itself, and giving its arrays our names."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kacflow.errors import InputError, suggest
from kacflow.files.columns import Columns, match_name

CENTRINGS = ("nodes", "cells")


@dataclass(frozen=True)
class Hints:
    """`names` maps ours to the file's. `axes` is an order, such as `N,x,y,t`."""

    names: Mapping[str, str] = field(default_factory=dict)
    axes: Sequence[str] | str | None = None
    centring: str | None = None

    def __post_init__(self) -> None:
        if self.centring not in (None, *CENTRINGS):
            raise InputError(
                f"There is no centring '{self.centring}'. {suggest(str(self.centring), CENTRINGS)}"
            )
        if len(set(self.order)) < len(self.order) or not set(self.order) <= {*"Ntxyz", "point"}:
            raise InputError(
                f"The axes '{','.join(self.order)}' must be some of N, t, x, y, z and point, once "
                "each."
            )

    @property
    def order(self) -> tuple[str, ...]:
        listed = self.axes.split(",") if isinstance(self.axes, str) else self.axes or ()
        return tuple(axis.strip() for axis in listed)


def _spellings(name: str) -> list[str]:
    """Its own, and those of well-known data sets."""
    return [name, f"{name}-coordinate", f"{name}sol", *["time"] * (name == "t")]


def renamed(
    columns: Columns, known: Collection[str], hints: Hints, sought: Collection[str]
) -> Columns:
    """`sought` are the functions that the file should hold. Other arrays keep their names."""
    for name in hints.names:
        if name not in known:
            raise InputError(
                f"--name {name}=...: the problem has no '{name}'. {suggest(name, known)}"
            )
    ours = {columns.find(theirs): name for name, theirs in hints.names.items()}
    for name in (name for name in known if name not in hints.names):
        free = [other for other in columns.names if other not in ours]
        matches = (match_name(spelling, free, known) for spelling in _spellings(name))
        ours |= dict.fromkeys([*filter(None, matches)][:1], name)
    lacking = [name for name in sought if name not in ours.values()]
    nameless = columns.names if columns.origin.lower().endswith(".npy") else ["tensor"]
    if len(lacking) == 1 and nameless[0] in columns.arrays:
        ours.setdefault(nameless[0], lacking[0])
    kept = {name: name for name in columns.names if name not in known} | ours

    def moved(parts: Mapping[str, Any]) -> dict[str, Any]:
        return {kept[name]: part for name, part in parts.items() if name in kept}

    foreign = any(theirs.endswith("sol") and theirs != name for theirs, name in ours.items())
    return replace(
        columns,
        arrays=_without_spare_time(moved(columns.arrays), "t-coordinate" in ours),
        words=moved(columns.words),
        dimensions=moved(columns.dimensions),
        own_order=columns.own_order and not foreign,
    )


def _without_spare_time(arrays: dict[str, Any], applies: bool) -> dict[str, Any]:
    """PDEBench lists one time more than it has frames."""
    frames = {shape[1] for shape in map(np.shape, arrays.values()) if len(shape) > 2}
    if applies and frames == {math.prod(np.shape(arrays["t"])) - 1}:
        return arrays | {"t": np.ravel(np.asarray(arrays["t"]))[:-1]}
    return arrays
