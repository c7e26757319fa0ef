"""A user's own names for the axes, which are x, y and z everywhere inside."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

_Value = TypeVar("_Value")
_SIDE = re.compile(r"(.+)(_min|_max)")
# A word that is not part of a path, of a file's name, or of a size such as 64 x 64.
_WORD = re.compile(r"(?<![\w\\])(?!(?<=\d )x \d|(?<=/)\w+/)[A-Za-z]\w*(?![\w\\]|\.\w)")


@dataclass(frozen=True)
class AxisNames:
    """The names that differ from the axes' own. None of them is another axis's own name.

    Attributes:
        by_axis: The user's name for each such axis, as in `{"x": "S"}`.
        written: The words in the problem file, which a message leaves as they are.
    """

    by_axis: Mapping[str, str] = field(default_factory=dict)
    written: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.by_axis)

    def name_of(self, key: str) -> str:
        """Return the user's name for an axis, or for a side such as x_min. Other keys are kept."""
        return _replaced(key, self.by_axis)

    def axis_of(self, key: str) -> str:
        """Return the axis or the side that one of the user's names stands for, or else the key."""
        return _replaced(key, {name: axis for axis, name in self.by_axis.items()})

    def by_name(self, values: Mapping[str, _Value]) -> dict[str, _Value]:
        """Return the same values, under the user's names."""
        return {self.by_axis.get(key, key): value for key, value in values.items()}

    def by_own_axis(self, values: Mapping[str, _Value]) -> dict[str, _Value]:
        """Return the same values, with the axes in place of the user's names."""
        axes = {name: axis for axis, name in self.by_axis.items()}
        return {axes.get(key, key): value for key, value in values.items()}

    def spelt(self, suffix: str, coordinates: tuple[str, ...]) -> str | None:
        """Return the coordinates that the suffix of a derivative spells, as "xx" for "SS"."""
        for coordinate in coordinates:
            name = self.name_of(coordinate)
            if suffix == name:
                return coordinate
            if suffix.startswith(name) and (rest := self.spelt(suffix[len(name) :], coordinates)):
                return coordinate + rest
        return None

    def reworded(self, text: str) -> str:
        """Return a message with the user's names for its axes, sides and derivatives."""
        return _WORD.sub(lambda word: self._reworded(word[0]), text) if self else text

    def _reworded(self, word: str) -> str:
        if word in self.written:
            return word
        base, _, suffix = word.rpartition("_")
        if base and suffix and set(suffix) <= set("xyzt"):
            return f"{base}_{''.join(map(self.name_of, suffix))}"
        return self.name_of(word)


def _replaced(key: str, names: Mapping[str, str]) -> str:
    if key not in names and (side := _SIDE.fullmatch(key)) and side[1] in names:
        return names[side[1]] + side[2]
    return names.get(key, key)
