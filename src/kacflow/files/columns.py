"""Named data from any file, and finding a name in it as people write names."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kacflow.errors import InputError, suggest
from kacflow.files.arrays import real_array

UNIT_PATTERN = r"\[[^\]]{0,60}\]|\((?:[^()]|\([^()]{0,60}\)){0,60}\)"
_ENDS_IN_A_UNIT = re.compile(f"(?:{UNIT_PATTERN})$")
_FULL_WIDTH = str.maketrans("（）［］", "()[]")
# A leading zero, or more digits than a float holds, marks an identifier.
_QUANTITY = re.compile(r"\s*(?![-+]?0\d|\+|-?\d{16,}\s*$)[-.\d][-+.\deE]*\s*", re.ASCII)


def split_unit(heading: str) -> tuple[str, str]:
    """The name and the unit in a heading such as `t (min)` or `k [W/(m K)]`."""
    heading = heading.strip().translate(_FULL_WIDTH)
    if unit := _ENDS_IN_A_UNIT.search(heading, max(0, len(heading) - 200)):
        return heading[: unit.start()].strip(), unit[0][1:-1].strip()
    return heading, ""


def match_name(name: str, others: Iterable[str], taken: Collection[str] = ()) -> str | None:
    """The one of `others` that means `name`, in another case or with a unit after it.

    An exact match of case wins. One that spells a name in `taken` means only that name.
    """
    others = list(others)
    if name in others:
        return name
    bare = {other: split_unit(other)[0] for other in others}
    exact = [other for other in others if bare[other] == name]
    loose = [o for o in others if bare[o].lower() == name.lower() and bare[o] not in taken]
    if len(found := exact or loose) > 1:
        raise InputError(f"Both '{found[0]}' and '{found[1]}' could be '{name}'. Rename one.")
    return found[0] if found else None


def match_names(names: Collection[str], others: Collection[str]) -> set[str]:
    """Those of `names` that something in `others` could mean."""
    spelt = {split_unit(other.split(" @ ")[0])[0].lower() for other in others} | set(others)
    return {name for name in names if name in spelt or name.lower() in spelt}


def unused_name(name: str, taken: Collection[str]) -> str:
    """For a user's column whose own name is needed for something else."""
    while name in taken:
        name += "_given"
    return name


@dataclass(frozen=True, eq=False)
class Metadata:
    """What a file says of an array, beside its numbers."""

    heading: str = ""  # as it is written
    unit: str = ""
    cells: np.ndarray | None = None  # a table's column, as it is written
    parse_error: str = ""  # why the column cannot be used as numbers
    optional: bool = False  # whether it only describes the rows, and so may go unused
    unconverted: np.ndarray | None = None  # a table's own numbers, if others have replaced them


@dataclass(frozen=True, eq=False)
class Columns:
    """Arrays by name. In a table each is a vector, with NaN for a gap or for text."""

    source: str
    arrays: Mapping[str, Any]  # they may still be `Stored`
    line_numbers: np.ndarray | None = None  # where each row of a table is in its file
    metadata: Mapping[str, Metadata] = field(default_factory=dict)
    dimensions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # if they have names
    canonical_order: bool = True  # whether the format has our order of axes: N, t, x, y, z

    @property
    def names(self) -> list[str]:
        return list(self.arrays)

    def metadata_of(self, name: str) -> Metadata:
        return self.metadata.get(name) or Metadata(name)

    def find(self, name: str, taken: Collection[str] = ()) -> str:
        if (found := match_name(name, self.arrays, taken)) is None:
            raise InputError(f"{self.source} has no '{name}'. {suggest(name, self.arrays)}")
        return found

    def location(self, row: int) -> str:
        where = f"index {row}" if self.line_numbers is None else f"line {self.line_numbers[row]}"
        return f"{self.source}, {where}"

    def missing_message(self, name: str, row: int) -> str:
        return f"{self.location(row)}: '{self.metadata_of(name).heading or name}' is missing."

    def read_with_nan(self, name: str) -> np.ndarray:
        if fault := self.metadata_of(name).parse_error:
            raise InputError(fault)
        values = np.asarray(self.arrays[name])
        gaps = np.isnan(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)
        filled = np.where(gaps, 0, values) if gaps.any() else values
        numbers = real_array(filled, f"'{name}' in {self.source}")
        return np.where(gaps, np.nan, numbers) if gaps.any() else numbers

    def read_finite(self, name: str) -> np.ndarray:
        values = self.read_with_nan(name)
        if self.line_numbers is not None and np.isnan(values).any():
            raise InputError(self.missing_message(name, int(np.isnan(values).argmax())))
        return real_array(values, f"'{name}' in {self.source}")

    def read_lossless(self, name: str) -> np.ndarray:
        """A table's column, to pass through: as numbers if they lose nothing, or else as text."""
        about, values = self.metadata_of(name), self.arrays[name]
        assert about.cells is not None
        values = values if about.unconverted is None else about.unconverted
        plain = not about.parse_error and all(
            map(_QUANTITY.fullmatch, about.cells[~np.isnan(values)])
        )
        return values if plain and not np.isnan(values).all() else about.cells

    def with_values(self, name: str, values: Any) -> "Columns":
        """With these values for the array, whatever its cells held."""
        about = replace(self.metadata_of(name), parse_error="")
        if about.cells is not None and about.unconverted is None:
            about = replace(about, unconverted=self.arrays[name])
        return replace(
            self,
            arrays={**self.arrays, name: values},
            metadata={**self.metadata, name: about},
        )
