"""COMSOL's exports, which have a column for each time and for each case of a sweep."""

import re
from dataclasses import replace

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.columns import Columns, Metadata, match_name, split_unit
from kacflow.files.labelled import MEMBER

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
# A word after the number is its unit, unless it is the next column's name.
_UNIT = r" ?\[[^\]]{1,60}\]| (?![^\s,;]{1,60}(?: @| \())[^\s,;]{1,60}"
_SETTING = re.compile(rf"([\w.]+)=({_NUMBER})({_UNIT})?")
_ONE = rf"[\w.]+={_NUMBER}(?:{_UNIT})?"
SETTINGS = rf"(?:\d+: )?{_ONE}(?:[,;] ?{_ONE})*"  # as in "2: t=0.5 s, k=3"
_AT = re.compile(rf"(.+?) @ ({SETTINGS})")
_LENGTH_UNIT = re.compile(r"Length unit\W+([^\s,;]+)")

Case = tuple[tuple[str, float], ...]


def whole_headings(names: list[str]) -> list[str]:
    """Where commas part the columns, they also cut up a heading with several settings."""
    result: list[str] = []
    for name in names:
        if result and " @ " in result[-1] and _SETTING.fullmatch(name):
            result[-1] += f", {name}"
        else:
            result.append(name)
    return result


def with_length_unit(table: Columns, titles: list[list[str]]) -> Columns:
    """`titles` are the rows above the data."""
    stated = next(filter(None, (_LENGTH_UNIT.match(" ".join(row)) for row in titles)), None)
    axes = [name for name in table.names if name.lower() in tuple("xyzr") and stated]
    units = {name: replace(table.about(name), unit=stated[1]) for name in axes if stated}
    return replace(table, metadata={**table.metadata, **units})


def stacked(table: Columns) -> Columns:
    """With the rows once for each time and case. A sweep's cases are the inputs."""
    settings: dict[str, dict[Case, str]] = {}
    units: dict[str, str] = {}
    for name in table.names:
        if parts := _AT.fullmatch(name):
            found = _SETTING.findall(parts[2])
            units |= {key: unit.strip(" []") for key, _, unit in found}
            case = tuple((key, float(value)) for key, value, _ in found)
            if settings.setdefault(parts[1], {}).setdefault(case, name) != name:
                raise InputError(f"{table.origin} has '{parts[1]} @ {parts[2]}' twice.")
    if not settings or table.lines is None:
        return table
    cases = list(dict.fromkeys(case for own in settings.values() for case in own))
    plain = {n: dict.fromkeys(cases, n) for n in table.names if not _AT.fullmatch(n)}
    count = len(table.lines)
    if len(cases) * count * (len(plain) + len(settings) + len(units)) > 4 * limits.TABLE_CELLS:
        raise InputError(f"{table.origin} is past the limit of {limits.TABLE_CELLS} cells.")
    arrays, metadata = {}, {}
    for name, own in (plain | settings).items():
        arrays[name], metadata[name] = _joined(table, name, [own.get(case) for case in cases])
    for key, unit in units.items():
        if key in plain or key in settings:
            raise InputError(f"{table.origin} has '{key}' both as a column and after an @.")
        values = [dict(case).get(key, np.nan) for case in cases]
        cells = np.array([f"{value:.15g}" for value in values], object).repeat(count)
        heading = f"{key} ({unit})" if unit else key
        arrays[key] = np.repeat(values, count)
        metadata[key] = Metadata(heading, unit, cells, optional=key != "t")
    labels = [", ".join(f"{k}={v:.15g}" for k, v in case if k != "t") for case in cases]
    if len(set(labels)) > 1 and not match_name(MEMBER, arrays):
        arrays[MEMBER] = np.full(len(cases) * count, np.nan)
        metadata[MEMBER] = Metadata(MEMBER, cells=np.repeat(np.array(labels, object), count))
    return Columns(table.origin, arrays, np.tile(table.lines, len(cases)), metadata)


def _joined(table: Columns, name: str, parts: list[str | None]) -> tuple[np.ndarray, Metadata]:
    """These columns end to end, with gaps for a case that has none."""
    present = [table.about(part) for part in parts if part]
    gap = np.full(len(table.arrays[table.names[0]]), np.nan)
    blank = np.full(len(gap), "", object)
    about = replace(
        present[0],
        cells=np.concatenate([table.about(part).cells if part else blank for part in parts]),
        fault=next((one.fault for one in present if one.fault), ""),
    )
    if name not in table.arrays:
        about = replace(about, heading=name, unit=split_unit(name)[1])
    return np.concatenate([table.arrays[part] if part else gap for part in parts]), about
