"""Reading the examples of a history from a table that has several recordings."""

import numpy as np

from kacflow.errors import InputError
from kacflow.files.columns import Columns
from kacflow.files.dimensions import SAMPLE_DIM
from kacflow.files.naming import Hints, find_alias, match_alias, rename_columns
from kacflow.files.tables import recordings
from kacflow.problem.data import DataFiles
from kacflow.problem.entries import Table


def read_recordings(
    table: Table, columns: Columns, variable: str, data: DataFiles
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return shared times and the values (recordings, times), in the problem's units.

    The recordings are in the columns that `columns` lists, or that are named alike; or else in the
    variable's column, with a label on each row. Return None for any other file.
    """
    if columns.line_numbers is None:
        return None
    names, label = _recording_columns(table, columns, variable), None
    known = (variable, "t")
    if not names and not (label := recordings.label_column(columns, known)):
        return None

    def converted(theirs: dict[str, str], values: list[str]) -> Columns:
        renamed = rename_columns(columns, (*theirs, *values), Hints(theirs), ())
        meanings = {"t": "t"} | dict.fromkeys(values, variable)
        return data.convert_units(table, renamed, meanings, episodes=True)

    if label:
        theirs = {ours: find_alias(columns, ours, known) for ours in known} | {SAMPLE_DIM: label}
        found = recordings.one_below_another(converted(theirs, [variable]), variable)
    elif times := recordings.own_times(columns, names):
        found = [recordings.in_column(converted({"t": times[n]}, [n]), n) for n in names]
    else:
        shared = converted({"t": find_alias(columns, "t", known)}, names)
        found = [recordings.in_column(shared, name) for name in names]
    return recordings.on_shared_times(found)


def _recording_columns(table: Table, columns: Columns, variable: str) -> list[str]:
    """Return the columns that hold a recording each, or none if all are in the variable's."""
    known = (variable, "t")
    if "columns" in table:
        return [columns.find(name) for name in table.texts("columns")]
    if own := match_alias(variable, columns.names, known):
        return [] if "variable" in table else recordings.repeated_columns(columns, own)
    others = recordings.value_columns(columns, match_alias("t", columns.names, known))
    if not (names := recordings.recording_columns(others, variable)) and len(others) > 1:
        find_alias(columns, "t", known)  # a table with no times has a worse fault
        raise InputError(
            f"{columns.source} has no '{variable}'. Name its column, as in variable = "
            f"{others[0]!r}, or list one for each recording, as in columns = {others[:2]}."
        )
    return names
