"""COMSOL's exports, which have a column for each time and for each case of a sweep."""

import re
from dataclasses import replace

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.columns import Columns, Metadata, match_name, split_unit
from kacflow.files.dimensions import SAMPLE_DIM

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
# A word after the number is its unit, unless it is the next column's name.
_UNIT = r" ?\[[^\]]{1,60}\]| (?![^\s,;]{1,60}(?: @| \())[^\s,;]{1,60}"
_SETTING = re.compile(rf"([\w.]+)=({_NUMBER})({_UNIT})?")
_ONE_SETTING = rf"[\w.]+={_NUMBER}(?:{_UNIT})?"
SETTINGS_PATTERN = rf"(?:\d+: )?{_ONE_SETTING}(?:[,;] ?{_ONE_SETTING})*"  # as in "2: t=0.5 s, k=3"
_SWEEP_HEADING = re.compile(rf"(.+?) @ ({SETTINGS_PATTERN})")
_LENGTH_UNIT = re.compile(r"Length unit\W+([^\s,;]+)")

SweepCase = tuple[tuple[str, float], ...]


def rejoin_headings(names: list[str]) -> list[str]:
    """Rejoin each heading with several settings, which a comma as separator cuts up."""
    result: list[str] = []
    for name in names:
        if result and " @ " in result[-1] and _SETTING.fullmatch(name):
            result[-1] += f", {name}"
        else:
            result.append(name)
    return result


def with_length_unit(table: Columns, titles: list[list[str]]) -> Columns:
    """Give the coordinates the "Length unit" in `titles`, the rows above the data."""
    stated = next(filter(None, (_LENGTH_UNIT.match(" ".join(row)) for row in titles)), None)
    axes = [name for name in table.names if name.lower() in tuple("xyzr") and stated]
    units = {name: replace(table.metadata_of(name), unit=stated[1]) for name in axes if stated}
    return replace(table, metadata={**table.metadata, **units})


def stack_cases(table: Columns) -> Columns:
    """Stack the columns of each time and case as rows. A sweep's cases become samples.

    A table with no heading such as `u @ t=0.1` is returned as it is.
    """
    settings: dict[str, dict[SweepCase, str]] = {}
    units: dict[str, str] = {}
    for name in table.names:
        if parts := _SWEEP_HEADING.fullmatch(name):
            found = _SETTING.findall(parts[2])
            units |= {key: unit.strip(" []") for key, _, unit in found}
            case = tuple((key, float(value)) for key, value, _ in found)
            if settings.setdefault(parts[1], {}).setdefault(case, name) != name:
                raise InputError(f"{table.source} has '{parts[1]} @ {parts[2]}' twice.")
    if not settings or table.line_numbers is None:
        return table
    cases = list(dict.fromkeys(case for by_case in settings.values() for case in by_case))
    plain = {n: dict.fromkeys(cases, n) for n in table.names if not _SWEEP_HEADING.fullmatch(n)}
    count = len(table.line_numbers)
    if len(cases) * count * (len(plain) + len(settings) + len(units)) > 4 * limits.TABLE_CELLS:
        raise InputError(f"{table.source} is past the limit of {limits.TABLE_CELLS} cells.")
    arrays, metadata = {}, {}
    for name, by_case in (plain | settings).items():
        arrays[name], metadata[name] = _concatenate_columns(
            table, name, [by_case.get(case) for case in cases]
        )
    for key, unit in units.items():
        if key in plain or key in settings:
            raise InputError(f"{table.source} has '{key}' both as a column and after an @.")
        values = [dict(case).get(key, np.nan) for case in cases]
        cells = np.array([f"{value:.15g}" for value in values], object).repeat(count)
        heading = f"{key} ({unit})" if unit else key
        arrays[key] = np.repeat(values, count)
        metadata[key] = Metadata(heading, unit, cells, optional=key != "t")
    labels = [", ".join(f"{k}={v:.15g}" for k, v in case if k != "t") for case in cases]
    if len(set(labels)) > 1 and not match_name(SAMPLE_DIM, arrays):
        arrays[SAMPLE_DIM] = np.full(len(cases) * count, np.nan)
        metadata[SAMPLE_DIM] = Metadata(
            SAMPLE_DIM, cells=np.repeat(np.array(labels, object), count)
        )
    return Columns(table.source, arrays, np.tile(table.line_numbers, len(cases)), metadata)


def _concatenate_columns(
    table: Columns, name: str, parts: list[str | None]
) -> tuple[np.ndarray, Metadata]:
    """Join these columns end to end, with gaps for a case that has none."""
    present = [table.metadata_of(part) for part in parts if part]
    gap = np.full(len(table.arrays[table.names[0]]), np.nan)
    blank = np.full(len(gap), "", object)
    metadata = replace(
        present[0],
        cells=np.concatenate([table.metadata_of(part).cells if part else blank for part in parts]),
        parse_error=next((one.parse_error for one in present if one.parse_error), ""),
    )
    if name not in table.arrays:
        metadata = replace(metadata, heading=name, unit=split_unit(name)[1])
    return np.concatenate([table.arrays[part] if part else gap for part in parts]), metadata
