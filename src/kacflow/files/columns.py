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
    """Return the name and the unit in a heading such as `t (min)` or `k [W/(m K)]`."""
    heading = heading.strip().translate(_FULL_WIDTH)
    if unit := _ENDS_IN_A_UNIT.search(heading, max(0, len(heading) - 200)):
        return heading[: unit.start()].strip(), unit[0][1:-1].strip()
    return heading, ""


def match_name(name: str, others: Iterable[str], taken: Collection[str] = ()) -> str | None:
    """Return the one of `others` that means `name`, ignoring case and any unit, or None.

    An exact match of case wins. One that spells a name in `taken` means only that name. If two
    match equally well, `InputError` is raised.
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
    """Return those of `names` that something in `others` could mean."""
    spellings = {split_unit(other.split(" @ ")[0])[0].lower() for other in others} | set(others)
    return {name for name in names if name in spellings or name.lower() in spellings}


def unused_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, with `_given` appended until it is not in `taken`."""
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
    """A file's arrays, by name. In a table each is a vector, with NaN for a gap or for text."""

    source: str
    arrays: Mapping[str, Any]  # they may still be `LazyArray`s
    line_numbers: np.ndarray | None = None  # of a table's rows; None for any other format
    metadata: Mapping[str, Metadata] = field(default_factory=dict)
    dimensions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # if they have names
    canonical_order: bool = True  # whether the format has our order of axes: N, t, x, y, z

    @property
    def names(self) -> list[str]:
        """The arrays' names, in the file's order."""
        return list(self.arrays)

    def metadata_of(self, name: str) -> Metadata:
        """Return what the file says of an array, which may be only its name."""
        return self.metadata.get(name) or Metadata(name)

    def find(self, name: str, taken: Collection[str] = ()) -> str:
        """Return the file's spelling of `name`, as `match_name` finds it, or raise an error."""
        if (found := match_name(name, self.arrays, taken)) is None:
            raise InputError(f"{self.source} has no '{name}'. {suggest(name, self.arrays)}")
        return found

    def location(self, row: int) -> str:
        """Return where a row is, for a message: its line in a table, and otherwise its index."""
        where = f"index {row}" if self.line_numbers is None else f"line {self.line_numbers[row]}"
        return f"{self.source}, {where}"

    def missing_message(self, name: str, row: int) -> str:
        """Return the sentence that reports a gap in this row of a column."""
        return f"{self.location(row)}: '{self.metadata_of(name).heading or name}' is missing."

    def read_with_nan(self, name: str) -> np.ndarray:
        """Return an array in float64, with NaN for gaps. Text and infinities are refused."""
        if fault := self.metadata_of(name).parse_error:
            raise InputError(fault)
        values = np.asarray(self.arrays[name])
        gaps = np.isnan(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)
        filled = np.where(gaps, 0, values) if gaps.any() else values
        numbers = real_array(filled, f"'{name}' in {self.source}")
        return np.where(gaps, np.nan, numbers) if gaps.any() else numbers

    def read_finite(self, name: str) -> np.ndarray:
        """Return an array in float64. Gaps, text and infinities are refused."""
        values = self.read_with_nan(name)
        if self.line_numbers is not None and np.isnan(values).any():
            raise InputError(self.missing_message(name, int(np.isnan(values).argmax())))
        return real_array(values, f"'{name}' in {self.source}")

    def read_lossless(self, name: str) -> np.ndarray:
        """Return a table's column to pass through: numbers if they lose nothing, or else text."""
        metadata, values = self.metadata_of(name), self.arrays[name]
        assert metadata.cells is not None
        values = values if metadata.unconverted is None else metadata.unconverted
        plain = not metadata.parse_error and all(
            map(_QUANTITY.fullmatch, metadata.cells[~np.isnan(values)])
        )
        return values if plain and not np.isnan(values).all() else metadata.cells

    def with_values(self, name: str, values: Any) -> "Columns":
        """Return a copy in which an array has these values, whatever its cells held."""
        metadata = replace(self.metadata_of(name), parse_error="")
        if metadata.cells is not None and metadata.unconverted is None:
            metadata = replace(metadata, unconverted=self.arrays[name])
        return replace(
            self,
            arrays={**self.arrays, name: values},
            metadata={**self.metadata, name: metadata},
        )
