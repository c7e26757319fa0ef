"""The data that a problem refers to. What it uses is kept, for a run to embed."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from kacflow.engine.cad import GeneratedMesh
from kacflow.errors import InputError
from kacflow.files.columns import Columns, split_unit
from kacflow.files.formats import read_columns
from kacflow.files.naming import Hints
from kacflow.files.timestamps import read_origin
from kacflow.files.units import Ranges, UnitAssumptions, check_scale_names, convert_units
from kacflow.problem.coordinates import columns_with_own_axes, hints_with_own_axes
from kacflow.problem.documents import apply_changes, referenced_files
from kacflow.problem.entries import Table
from kacflow.problem.language.axis_names import AxisNames

# How to read a file. A run embeds the numbers that they gave, so it drops these keys.
READING_KEYS = ("encoding", "sheet", "scale")
SHARED_KEYS = ("encoding", "time_origin")  # at the top of the problem, for all its files
TRAINING_DATA_KEYS = ("inputs", "solutions")  # the keys of [training] that name files


@dataclass(eq=False)
class DataFiles:
    """Opens the files that a problem names, and keeps what is used of them.

    Attributes:
        folder: The folder from which relative paths start.
        root: The problem's top table, whose `encoding` and `time_origin` apply to every file.
        embedded: What is used of each file, by its dotted key, such as `observations.file`.
        generated: The mesh of any solids, CAD file or shape that varies. Until the domain is read,
            one that may serve.
    """

    folder: Path
    root: Table
    embedded: dict[str, dict[str, np.ndarray] | bytes] = field(default_factory=dict)
    generated: GeneratedMesh | None = None
    axis_names: AxisNames = field(default_factory=AxisNames)
    _unit_assumptions: list[tuple[UnitAssumptions, bool]] = field(default_factory=list)

    @property
    def time_origin(self) -> datetime | None:
        """The date and time at t = 0: as the problem gives it, or else as its files do."""
        if "time_origin" in self.root:
            return read_origin(self.root["time_origin"])
        return next((one.time_origin for one, _ in self._unit_assumptions if one.time_origin), None)

    def path(self, table: Table, key: str) -> Path:
        """Return the path of the file that an entry names."""
        if "\0" in table.text(key):
            raise table.error(key, "is not the name of a file.")
        return self.folder / table.text(key)

    def hints(self, table: Table) -> Hints:
        """Return what a table of the problem says about the file that it names."""
        encoded = table if "encoding" in table else self.root
        scale = table.table("scale")
        hints = Hints(
            axes=table.texts("axes") if "axes" in table else None,
            encoding=encoded.text("encoding") if "encoding" in encoded else None,
            sheet=table.text("sheet") if "sheet" in table else None,
            scale={name: scale.number(name) for name in scale.entries},
            time_origin=self.root.entries.get("time_origin"),
        )
        return hints_with_own_axes(hints, self.axis_names)

    def training_files(self) -> Iterator[tuple[Path, Table]]:
        """Yield each file that `[training]` names, with the table that says how to read it."""
        training = self.root.table("training")
        for key in (key for key in TRAINING_DATA_KEYS if key in training):
            entry = file_entry(training, key)
            yield self.path(entry, "file"), entry

    def columns(self, table: Table, expected: Collection[str], key: str = "file") -> Columns:
        """Return the arrays in the file that the table names, or in its inline `values`."""
        expected = (*expected, *self.axis_names.by_axis.values())
        return columns_with_own_axes(self._columns(table, expected, key), self.axis_names, expected)

    def _columns(self, table: Table, expected: Collection[str], key: str) -> Columns:
        if "values" not in table:
            return read_columns(self.path(table, key), expected, self.hints(table))
        if key in table:
            raise table.error("values", f"cannot be used with '{key}'. Give one or the other.")
        listed = table.table("values")
        try:
            return Columns(
                listed.location, {n: np.array(v, float) for n, v in listed.entries.items()}
            )
        except (TypeError, ValueError) as fault:
            raise table.error("values", "must hold a list of numbers for each name.") from fault

    def convert_units(
        self,
        table: Table,
        columns: Columns,
        meanings: Mapping[str, str],
        *,
        within: bool = False,
        episodes: bool = False,
    ) -> Columns:
        """Convert arrays to the problem's units, and keep the assumptions for `check_units`.

        Args:
            table: The table that names the file, and gives its `scale`.
            columns: The file's arrays.
            meanings: The problem's name for each array that is used.
            within: Whether the points must lie within the domain. Otherwise they must cover it.
            episodes: Whether these are examples that each start at t = 0, whatever their dates.
        """
        hints = self.hints(table)
        location = table.location_of("scale")
        bare = (split_unit(name)[0] for name in meanings)
        check_scale_names(hints.scale, [*meanings.values(), *meanings, *bare], location)
        dated = hints.time_origin and not (episodes and columns.line_numbers is not None)
        origin = self.time_origin if dated else None
        option = f"{location}.{{}} = FACTOR"
        columns, assumed = convert_units(columns, meanings, hints.scale, origin, option, episodes)
        assumed = replace(assumed, time_origin=None) if episodes else assumed
        if assumed.time_origin and self.time_origin not in (None, assumed.time_origin):
            raise InputError(
                f"{columns.source} starts at {assumed.time_origin}, and another of the problem's "
                f"files at {self.time_origin}. Say which date and time is t = 0, as in "
                f"time_origin = {assumed.time_origin.isoformat()} at the top of the problem file."
            )
        self._unit_assumptions.append((assumed, within))
        return columns

    def check_units(self, spans: Ranges, across: Collection[str]) -> None:
        """Check stated units against the domain. A table must cover the coordinates `across`."""
        for assumed, within in self._unit_assumptions:
            assumed.check(spans, *((spans, ()) if within else ((), across)))

    def embed(self, table: Table, used: dict[str, np.ndarray] | bytes, key: str = "file") -> None:
        """Keep the arrays or bytes that are used of a file. Inline values need no keeping."""
        if key in table:
            self.embedded[table.location_of(key)] = used


def file_entry(table: Table, key: str) -> Table:
    """Return an entry as a table with a `file`, whether it is such a table or only a name."""
    if not isinstance(table[key], Mapping):
        return Table({"file": table.text(key)}, table.location_of(key))
    table.table(key).check_keys(["file", *READING_KEYS])
    return table.table(key)


def with_files_replaced(
    document: Mapping[str, Any], names: Mapping[str, Any], also: Collection[str] = ()
) -> dict[str, Any]:
    """Return a document with new file `names`, by dotted key.

    The keys that said how to read the old files are dropped, and so are those in `also`.
    """
    result = apply_changes(document, names)
    # A mesh is copied as it is.
    for location in dict(referenced_files(document)).keys() - {"domain.mesh"}:
        table = result
        for key in location.split(".")[:-1]:
            table = table[key]
        for key in (*READING_KEYS, *also):
            table.pop(key, None)
    return result
