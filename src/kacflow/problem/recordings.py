"""Reading the examples of a history from a table that has several recordings."""

import numpy as np

from kacflow.errors import InputError
from kacflow.files.columns import Columns, match_name
from kacflow.files.dimensions import SAMPLE_DIM
from kacflow.files.naming import Hints, find_alias, match_alias, rename_columns
from kacflow.files.tables import recordings
from kacflow.problem.data import DataFiles
from kacflow.problem.entries import Table

_LABELS = (SAMPLE_DIM, "sample", "recording", "run", "cycle", "trip")  # the first that is there


def read_recordings(
    table: Table, columns: Columns, variable: str, data: DataFiles
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return shared times and the values (recordings, times), in the problem's units.

    The recordings are in the columns that `columns` lists, or that are named alike; or else in the
    variable's column, with a label on each row. Return None for any other file.
    """
    if columns.line_numbers is None:
        return None
    known = (variable, "t")
    time = find_alias(columns, "t", known)
    label = next(filter(None, (match_name(each, columns.names, known) for each in _LABELS)), None)
    names = [columns.find(name) for name in table.texts("columns")] if "columns" in table else []
    if not (names or match_alias(variable, columns.names, known)):
        names = recordings.recording_columns(columns, variable, [time])
        if not names and len(others := [name for name in columns.names if name != time]) > 1:
            raise InputError(
                f"{columns.source} has no '{variable}'. Name its column, as in variable = "
                f"{others[0]!r}, or list one for each recording, as in columns = {others[:2]}."
            )
    if not (names or label):
        return None
    theirs = {"t": time} | ({} if names else {variable: find_alias(columns, variable, known)})
    theirs |= {SAMPLE_DIM: label} if label and not names else {}
    columns = rename_columns(columns, (*theirs, *names), Hints(theirs), ())
    meanings = {"t": "t"} | dict.fromkeys(names or [variable], variable)
    columns = data.convert_units(table, columns, meanings, episodes=True)
    if names:
        return recordings.on_shared_times(recordings.side_by_side(columns, names))
    return recordings.on_shared_times(recordings.one_below_another(columns, variable))
