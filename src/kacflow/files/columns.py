"""Named data from any file, and finding a name in it as people write names."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kacflow.errors import InputError, suggest
from kacflow.files.arrays import real_array

_UNIT = re.compile(r"\s*\[[^\]]*\]$|\s*\([^)]*\)$")


def match_name(name: str, others: Iterable[str], taken: Collection[str] = ()) -> str | None:
    """The one of `others` that means `name`, in another case or with a unit after it.

    An exact match of case wins. One that spells a name in `taken` means only that name.
    """
    others = list(others)
    if name in others:
        return name
    bare = {other: _UNIT.sub("", other.strip()) for other in others}
    exact = [other for other in others if bare[other] == name]
    loose = [o for o in others if bare[o].lower() == name.lower() and bare[o] not in taken]
    if len(found := exact or loose) > 1:
        raise InputError(f"Both '{found[0]}' and '{found[1]}' could be '{name}'. Rename one.")
    return found[0] if found else None


def match_names(names: Collection[str], others: Iterable[str]) -> set[str]:
    """Those of `names` that something in `others` could mean."""
    spelt = {_UNIT.sub("", other.split(" @ ")[0].strip()).lower() for other in others} | set(others)
    return {name for name in names if name in spelt or name.lower() in spelt}


@dataclass(frozen=True, eq=False)
class Columns:
    """Arrays by name. In a table each is a vector, with NaN for a gap."""

    origin: str
    arrays: Mapping[str, Any]  # they may still be `Stored`
    lines: np.ndarray | None = None  # where each row of a table is in its file
    words: Mapping[str, np.ndarray] = field(default_factory=dict)  # columns with other text
    dimensions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # if they have names
    own_order: bool = True  # whether the format has our order of axes: N, t, x, y, z

    @property
    def names(self) -> list[str]:
        return list(self.arrays)

    def find(self, name: str, taken: Collection[str] = ()) -> str:
        if (found := match_name(name, self.arrays, taken)) is None:
            raise InputError(f"{self.origin} has no '{name}'. {suggest(name, self.arrays)}")
        return found

    def place(self, row: int) -> str:
        where = f"index {row}" if self.lines is None else f"line {self.lines[row]}"
        return f"{self.origin}, {where}"

    def with_gaps(self, name: str) -> np.ndarray:
        values = np.asarray(self.arrays[name])
        if name in self.words:
            row = int(np.argmax(np.isnan(values) & (self.words[name] != "")))
            word = self.words[name][row]
            raise InputError(f"{self.place(row)}: '{word}' under '{name}' is not a number.")
        gaps = np.isnan(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)
        filled = np.where(gaps, 0, values) if gaps.any() else values
        numbers = real_array(filled, f"'{name}' in {self.origin}")
        return np.where(gaps, np.nan, numbers) if gaps.any() else numbers

    def whole(self, name: str) -> np.ndarray:
        values = self.with_gaps(name)
        if self.lines is not None and np.isnan(values).any():
            raise InputError(f"{self.place(int(np.isnan(values).argmax()))}: '{name}' is missing.")
        return real_array(values, f"'{name}' in {self.origin}")
