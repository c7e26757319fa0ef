"""Reading one table of a problem file, with errors that name the key."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
from sympy import Expr

from kacflow.errors import InputError, suggest
from kacflow.problem.language.expressions import Scope
from kacflow.problem.language.syntax import Source


@dataclass(frozen=True)
class Table:
    """A table's entries, its dotted key (such as `initial.u`), and the names that they may use.

    Each accessor raises an `InputError` that names the key, if its entry is missing or not valid.
    """

    entries: Mapping[str, Any]
    location: str = ""
    scope: Scope = field(default_factory=lambda: Scope((), {}))

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def __getitem__(self, key: str) -> Any:
        if key not in self.entries:
            raise self.error(key, "is missing.")
        return self.entries[key]

    def location_of(self, key: str) -> str:
        """Return the full dotted key of an entry."""
        return f"{self.location}.{key}" if self.location else key

    def error(self, key: str, message: str) -> InputError:
        """Return an error whose sentence is the entry's dotted key, and then `message`."""
        return InputError(f"{self.location_of(key)} {message}")

    def check_keys(self, keys: Collection[str]) -> None:
        """Refuse any key that is not one of `keys`, and suggest the nearest."""
        for key in self.entries:
            if key not in keys:
                raise self.error(key, f"is not a known key. {suggest(str(key), keys)}")

    def table(self, key: str) -> "Table":
        """Return a nested table, which is empty if the key is absent."""
        entries = self.entries.get(key, {})
        if not isinstance(entries, Mapping):
            raise self.error(key, f"must be a table, and is {entries!r}.")
        return Table(entries, self.location_of(key), self.scope)

    def text(self, key: str) -> str:
        """Return an entry that is text."""
        if not isinstance(self[key], str):
            raise self.error(key, f"must be text in quotes, and is {self[key]!r}.")
        return str(self[key])

    def texts(self, key: str) -> tuple[str, ...]:
        """Return an entry that is a list of texts. One text counts as a list."""
        items = [self[key]] if isinstance(self[key], str) else self[key]
        if not isinstance(items, list | tuple) or not all(isinstance(i, str) for i in items):
            raise self.error(key, f"must be a list of texts in quotes, and is {items!r}.")
        return tuple(items)

    def choice(self, key: str, options: Collection[str]) -> str:
        """Return an entry that is one of `options`."""
        if (text := self.text(key)) not in options:
            raise self.error(key, f"cannot be '{text}'. {suggest(text, options)}")
        return text

    def source(self, key: str) -> Source:
        """Return an entry that is a number or an expression, as text to parse."""
        value = self[key]
        if isinstance(value, str):
            return Source(value, self.location_of(key))
        holds_arrays = self.location == "parameters" or self.location.endswith(".regions")
        if isinstance(value, list) and holds_arrays:  # a vector, or a matrix
            return Source(
                json.dumps(value, separators=(",", ":")).replace('"', ""), self.location_of(key)
            )
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not abs(value) < math.inf
        ):
            raise self.error(key, f"must be a finite number or an expression, and is {value!r}.")
        return Source(str(value), self.location_of(key))

    def expression(self, key: str) -> Expr:
        """Return an entry as a scalar SymPy expression."""
        return self.scope.scalar(self.source(key))

    def number(self, key: str, default: float | None = None) -> float:
        """Return an entry that evaluates to a constant, or any `default` if it is absent."""
        if default is not None and key not in self:
            return default
        value = self.expression(key)
        if not isinstance(value, sympy.Number):
            raise self.error(key, f"must be a constant, and '{self[key]}' varies.")
        return float(value)

    def positive(self, key: str) -> float:
        """Return an entry that evaluates to a constant above zero."""
        if (value := self.number(key)) <= 0:
            raise self.error(key, f"must be positive, and is {value:g}.")
        return value

    def count(self, key: str, low: int, high: int) -> int:
        """Return an entry that evaluates to an integer from `low` to `high`, inclusive."""
        value = self.number(key)
        if value != int(value) or not low <= value <= high:
            raise self.error(
                key, f"must be a whole number from {low} to the limit of {high}, and is {value:g}."
            )
        return int(value)

    def per_label(self, key: str, labels: Collection[str]) -> "Table":
        """Return an entry's value for each label, from a list, a table, or one value for all."""
        value = self[key]
        if not isinstance(value, Mapping):
            values = value if isinstance(value, list | tuple) else [value] * len(labels)
            if len(values) != len(labels):
                raise self.error(key, f"needs one value for each of: {', '.join(labels)}.")
            value = dict(zip(labels, values, strict=True))
        table = Table(value, self.location_of(key), self.scope)
        table.check_keys(labels)
        return table
