"""Reading the names of a problem's coordinates, and putting x, y and z in their place.

Expressions keep their text, since the `Scope` knows the names. Keys and columns are renamed here.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from kacflow.errors import InputError
from kacflow.files.columns import Columns, match_name
from kacflow.files.naming import Hints, match_alias, rename_columns
from kacflow.problem.entries import Table
from kacflow.problem.language.axis_names import AxisNames
from kacflow.problem.language.functions import ARGUMENT_COUNTS, REDUCTIONS
from kacflow.problem.language.syntax import KEYWORDS, NAME

AXES = ("x", "y", "z")
HYPERCUBE_KEYS = ("dimensions", "x", "t", "unbounded")
DOMAIN_KEYS = (
    *HYPERCUBE_KEYS,
    *("outline", "holes", "mesh", "solids", "scale", "mesh_size"),
    *("y", "z", "periodic", "parts", "symmetry", "coordinates"),
)
_LIST_KEYS = ("periodic", "unbounded", "coordinates")  # a misspelt one may look like a range
_RADII = ("r", "R", "rho", "radius")
_RESERVED = ("t", "pi", "eye", "normal", "trusted", "input", "point", "N", "rest", "outline")
_KEYED_BY_AXIS = ("length", "grid", "scale")
_OPERATORS = {"laplace", "grad", "div", "frac_laplace"}  # they use every axis without naming it


def read_axis_names(document: Mapping[str, Any]) -> AxisNames:
    """Return the names that `[domain]` gives the axes, by its ranges or under `coordinates`."""
    domain = Table(document).table("domain")
    if "dimensions" in domain:
        return AxisNames()
    others = {key: value for key, value in document.items() if key != "domain"}
    if "coordinates" in domain:
        by_axis = _listed(domain)
    else:
        used = _words([others, list(domain.entries.values())])
        found = [key for key in domain.entries if _is_axis(domain, key, used)]
        if not (found or domain.entries.keys() & {"outline", "mesh", "solids"}):
            # The ranges can be nothing else, so the fault is in an expression, which will say so.
            found = [key for key in domain.entries if _is_axis(domain, key, {key})]
        by_axis = _placed(found, domain)
    names = AxisNames({axis: name for axis, name in by_axis.items() if name != axis})
    for name in names.by_axis.values():
        _check_name(name, names, tuple(by_axis), document)
    return replace(names, written=frozenset(_words(document)))


def _words(value: Any) -> set[str]:
    return set(re.findall(r"[A-Za-z]\w*", json.dumps(value)))


def _is_axis(domain: Table, key: str, used: set[str]) -> bool:
    """Return whether a key is a coordinate. Any other that is not known is refused later."""
    if key in DOMAIN_KEYS:
        return key in AXES
    value = domain[key]
    if not isinstance(value, list) or get_close_matches(key.lower(), _LIST_KEYS, cutoff=0.75):
        return False
    if key.lower() in ("t", "time") and "t" not in domain:
        raise domain.error(key, "is not a known key. The span of time is t, as in t = [0, 1].")
    is_named = any(key in (word, *word.rsplit("_", 1)) for word in used)
    is_suffix = any(key in word.partition("_")[2] for word in used)
    return len(value) == 2 and (is_named or is_suffix or bool(used & _OPERATORS))


def _placed(names: list[str], domain: Table) -> dict[str, str]:
    """Give each name an axis, in the order written. A radius is first, and x and y keep theirs."""
    if set(names) <= set(AXES):
        return {}
    if len(names) > len(AXES):
        raise InputError(
            f"domain has {len(names)} coordinates ({', '.join(names)}), and the limit is 3. For "
            "more, use domain.dimensions."
        )
    if "symmetry" in domain:
        names = sorted(names, key=lambda name: name not in _RADII)
    axes = AXES[: len(names)]
    free = iter(name for name in names if name not in axes)
    return {axis: axis if axis in names else next(free) for axis in axes}


def _listed(domain: Table) -> dict[str, str]:
    names = domain.texts("coordinates")
    if not 1 <= len(names) <= len(AXES) or len(set(names)) < len(names):
        raise domain.error("coordinates", 'must list 1 to 3 different names, as in ["r", "z"].')
    by_axis = dict(zip(AXES, names, strict=False))
    for axis, name in by_axis.items():
        if name != axis and name in by_axis:
            raise domain.error(
                "coordinates",
                f"has '{name}' in the place of {axis}. Move it, or give it another name.",
            )
    if "symmetry" in domain and names[0] not in _RADII and set(names) & set(_RADII):
        raise domain.error("coordinates", "must list the radius first, since there is a symmetry.")
    for key in domain.entries.keys() & {*AXES} - {*names}:
        raise domain.error(key, f"is not one of domain.coordinates: {', '.join(names)}.")
    return by_axis


def _check_name(
    name: str, names: AxisNames, axes: tuple[str, ...], document: Mapping[str, Any]
) -> None:
    taken = (*KEYWORDS, *_RESERVED, *ARGUMENT_COUNTS, *REDUCTIONS, *DOMAIN_KEYS)
    if not NAME.fullmatch(name) or (name in taken and name != "z"):
        raise InputError(f"domain: '{name}' cannot name a coordinate. Choose another name.")
    axis = names.axis_of(name)
    if names.spelt(name, tuple(other for other in (*axes, "t") if other != axis)):
        raise InputError(
            f"domain: a derivative such as u_{name} could be read in two ways. Give the "
            f"coordinate '{name}' another name."
        )
    root = Table(document)
    declared = {
        "fields": root.texts("fields"),
        **{key: root.table(key).entries for key in ("parameters", "outputs")},
    }
    for location in (location for location, listed in declared.items() if axis in listed):
        raise InputError(
            f"{location}: '{axis}' is kacflow's own name for the coordinate {name}. Choose another."
        )


def with_own_axes(document: Mapping[str, Any], names: AxisNames) -> Mapping[str, Any]:
    """Return a document whose keys, and whose lists of coordinates, have x, y and z."""
    if not names:
        return document

    def renamed(value: Any, keys: tuple[str, ...]) -> Any:
        last = keys[-1] if keys else ""
        is_declared = keys[-2:-1] in (("parameters",), ("outputs",))  # it may have any name
        if isinstance(value, Mapping):
            entries = {key: renamed(item, (*keys, key)) for key, item in value.items()}
            if last == "boundary" and not is_declared:
                return {
                    key if key in names.by_axis.values() else names.axis_of(key): item
                    for key, item in entries.items()
                }
            if last == "columns" and not is_declared:
                return {_column_key(key, names): item for key, item in entries.items()}
            is_keyed = last in ("domain", *_KEYED_BY_AXIS) or "columns" in keys[-2:-1]
            return names.by_own_axis(entries) if is_keyed and not is_declared else entries
        holds_axes = last in ("of", "periodic", "axes", "field") or "columns" in keys[-2:-1]
        if is_declared or not holds_axes:
            return value
        if isinstance(value, list):
            return [renamed(item, keys) for item in value]
        if last == "axes" and isinstance(value, str):
            return ",".join(names.axis_of(part.strip()) for part in value.split(","))
        return names.axis_of(value) if value in names.by_axis.values() else value

    return dict(renamed(document, ()))


def _column_key(key: str, names: AxisNames) -> str:
    return next((a for a, name in names.by_axis.items() if match_name(name, [key], [key])), key)


def hints_with_own_axes(hints: Hints, names: AxisNames) -> Hints:
    """Return the hints with x, y and z in place of the user's names."""
    order = tuple(map(names.axis_of, hints.order))
    if not set(order) <= {*"Ntxyz", "point"}:
        axes = ", ".join(dict.fromkeys(map(names.name_of, AXES)))
        raise InputError(
            f"The axes '{','.join(hints.order)}' must be some of N, t, {axes} and point, once each."
        )
    if not names:
        return hints
    keyed = ("names", "scale", "at_scale")
    renamed: dict[str, Any] = {key: names.by_own_axis(getattr(hints, key)) for key in keyed}
    return replace(hints, axes=order or None, **renamed)


def columns_with_own_axes(
    columns: Columns, names: AxisNames, taken: Collection[str], hints: Hints | None = None
) -> Columns:
    """Rename a file's coordinates. A file that has x, y and z in their place is left as it is.

    `taken` are the problem's other names, and `hints` may already say which column is an axis.
    """
    taken, pointed = (*taken, *names.by_axis.values(), "t"), hints.names if hints else {}
    free = [column for column in columns.names if column not in pointed.values()]
    found = {
        axis: column
        for axis, name in names.by_axis.items()
        if axis not in pointed and (column := match_alias(name, free, taken))
    }
    has_own = all(match_name(axis, free) for axis in names.by_axis)
    if not found or (has_own and len(found) < len(names.by_axis)):
        return columns
    columns = rename_columns(columns, (*taken, *found), Hints(found), (), ())
    axes = {column: axis for axis, column in found.items()}
    dimensions = {n: tuple(axes.get(d, d) for d in each) for n, each in columns.dimensions.items()}
    return replace(columns, dimensions=dimensions)
