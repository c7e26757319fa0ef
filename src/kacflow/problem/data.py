"""The data that a problem refers to. What it uses is kept, for a run to embed."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kacflow.files.columns import Columns
from kacflow.files.formats import read_columns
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

    def keep(self, table: Table, used: dict[str, np.ndarray] | bytes, key: str = "file") -> None:
        if key in table:
            self.kept[table.place_of(key)] = used


def named_files(value: Any, place: tuple[str, ...] = ()) -> Iterator[str]:
    """Every path in a problem's document."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_files(item, (*place, key))
    elif isinstance(value, str):
        match place:
            case ("domain", "mesh") | ("domain", "outline", "polygon") | ("observations", "file"):
                yield value
            case ("domain", "holes", _, "polygon") | ("parameters" | "initial", _, "file"):
                yield value
