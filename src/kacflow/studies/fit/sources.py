"""Opening the readings of a fit: a file, arrays or a DataFrame, and what each column holds."""

import re
import tempfile
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kacflow.api.arguments import split_components
from kacflow.errors import InputError
from kacflow.files.columns import Columns, match_name
from kacflow.files.dimensions import SAMPLE_DIM
from kacflow.files.formats import read_columns
from kacflow.files.naming import Hints
from kacflow.files.tables.numerals import CellKind, read_cell
from kacflow.inputs.reader import check_components
from kacflow.problem.coordinates import columns_with_own_axes
from kacflow.problem.data import SHARED_KEYS, DataFiles
from kacflow.problem.documents import read_document
from kacflow.problem.entries import Table
from kacflow.problem.observations import IGNORE, OBSERVATION_KEYS
from kacflow.problem.problem import Problem

# A heading that places its sensor, as T(x=0.1, y=0.2) and at(T, x=0.1) do. A unit may follow.
_SENSOR = re.compile(r"\s*(?:at\(\s*(\w+)\s*,|(\w+)\s*\()([^()]*=[^()]*)\)\s*(?:\[.*\]|\(.*\))?\s*")
_PLACE = re.compile(r"(\w+)\s*=\s*([^=]*?)[\s,;]*(?=\b\w+\s*=|$)")


def read_description(path: Path, hints: Hints) -> tuple[Any, dict[str, Any], Hints]:
    """Return the source that a TOML file's `[observations]` names, that table, and its hints.

    The `hints` that are given come before the file's.
    """
    document, folder, _ = read_document(path)
    root = Table({key: document[key] for key in (*SHARED_KEYS, "observations") if key in document})
    if not (table := root.table("observations")).entries:
        raise InputError(f"{path} has no [observations] table.")
    table.check_keys(OBSERVATION_KEYS)
    data = DataFiles(folder, root)
    source = table.table("values").entries if "values" in table else data.path(table, "file")
    given = {key: value for key, value in vars(hints).items() if value}
    return source, dict(table.entries), replace(data.hints(table), **given)


def open_source(source: Any, problem: Problem, expected: tuple[str, ...], hints: Hints) -> Columns:
    """Return the arrays of a file, a mapping or a DataFrame, with x, y and z for the axes."""
    domain = problem.domain
    expected = (*expected, *domain.names.by_axis.values())
    if isinstance(source, str | Path):
        columns = read_columns(Path(source), expected, hints)
    elif hasattr(source, "to_csv"):
        columns = _from_frame(source, expected)
    elif isinstance(source, Mapping):
        columns = Columns("the readings", {str(name): each for name, each in source.items()})
    else:
        raise InputError("Give the readings as a file's path, a DataFrame, or arrays by name.")
    columns = columns_with_own_axes(columns, domain.names, expected)
    check_components(columns, domain)
    if columns.line_numbers is None:
        columns = replace(columns, arrays=split_components(columns.arrays, domain))
    return _with_numbers_repeated(columns) if isinstance(source, Mapping) else columns


def _from_frame(frame: Any, expected: tuple[str, ...]) -> Columns:
    """Read it as the table that it would save, so that its dates, gaps and text mean the same."""
    is_labelled = any(frame.index.names) or frame.index.dtype.kind in "mM"
    labels = [name or "t" for name in frame.index.names]
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder, "DataFrame.csv"), index=is_labelled, index_label=labels)
        return replace(read_columns(path, expected, Hints()), source="the DataFrame")


def _with_numbers_repeated(columns: Columns) -> Columns:
    """Give a lone number, such as the time of all the readings, a place in each row."""
    try:
        arrays = {name: np.asarray(values) for name, values in columns.arrays.items()}
    except ValueError:
        raise InputError("Each array of readings must have rows of one length.") from None
    shapes = {array.shape for array in arrays.values() if array.ndim}
    shape = max(shapes, default=(1,)) if len(shapes) < 2 else (1,)
    filled = {n: array if array.ndim else np.full(shape, array) for n, array in arrays.items()}
    return replace(columns, arrays=filled)


def implied_meanings(columns: Columns, problem: Problem) -> dict[str, Any]:
    """Return the sensors that headings place, and what to ignore of a table that kacflow wrote."""
    implied, names = dict[str, Any](), problem.domain.names
    keys = [*map(names.name_of, problem.domain.coordinates), *problem.random]
    spare = {"trusted", *(f"{name}_error" for name in problem.result_names)}
    for name in columns.names:
        found = _SENSOR.fullmatch(unicodedata.normalize("NFKC", name))
        if found and (quantity := match_name(found[1] or found[2], problem.result_names)):
            place = {match_name(k, keys) or k: _value(text) for k, text in _PLACE.findall(found[3])}
            implied[name] = {"field": quantity} | names.by_own_axis(place)
        elif name in spare or (name == SAMPLE_DIM and len(np.unique(columns.arrays[name])) == 1):
            implied[name] = IGNORE
    return implied


def _value(text: str) -> float | str:
    """Read a coordinate as a cell is read. What is no plain number is left as an expression."""
    kind, value = read_cell(text)
    return text if np.isnan(value) or kind == CellKind.MAYBE_COMMA else value
