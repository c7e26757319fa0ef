"""The data that a problem refers to. What it uses is kept, for a run to embed."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kacflow.files.arranged import Arranged, arranged
from kacflow.files.columns import Columns
from kacflow.files.formats import read_columns
from kacflow.files.naming import Hints, renamed
from kacflow.problem.entries import Table


@dataclass(frozen=True, eq=False)
class Data:
    """`kept` is by the place of each file's name, such as `observations.file`."""

    folder: Path
    kept: dict[str, dict[str, np.ndarray] | bytes] = field(default_factory=dict)

    def path(self, table: Table, key: str) -> Path:
        return self.folder / table.text(key)

    def columns(self, table: Table, wanted: Collection[str], key: str = "file") -> Columns:
        """From the file that the table names, or from its `values`."""
        if "values" not in table:
            return read_columns(self.path(table, key), wanted)
        if key in table:
            raise table.error("values", f"cannot be used with '{key}'. Give one or the other.")
        listed = table.table("values")
        try:
            return Columns(listed.place, {n: np.array(v, float) for n, v in listed.entries.items()})
        except (TypeError, ValueError) as fault:
            raise table.error("values", "must hold a list of numbers for each name.") from fault

    def arranged(
        self, table: Table, columns: Columns, variable: str, of: tuple[str, ...]
    ) -> Arranged:
        """One function of these coordinates, by the order that the table's `axes` may give."""
        ours = {name: columns.find(name, (variable, *of)) for name in (variable, *of)}
        named = renamed(columns, ours, Hints(ours), ())
        return arranged(named, {variable: of}, {}, hints_in(table))

    def keep(self, table: Table, used: dict[str, np.ndarray] | bytes, key: str = "file") -> None:
        if key in table:
            self.kept[table.place_of(key)] = used


def hints_in(table: Table) -> Hints:
    return Hints(axes=table.texts("axes") if "axes" in table else None)


def named_files(value: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Every path in a problem's document, after its dotted key."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_files(item, (*place, key))
    elif isinstance(value, str):
        match place:
            case ("domain", "mesh") | ("domain", "outline", "polygon") | ("observations", "file"):
                yield ".".join(place), value
            case ("domain", "holes", _, "polygon") | ("parameters" | "initial", _, "file"):
                yield ".".join(place), value
