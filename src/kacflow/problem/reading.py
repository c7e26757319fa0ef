"""Reading the fields, equations and conditions of a problem's document, and changing it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.problem.data import DataFiles
from kacflow.problem.documents import apply_changes
from kacflow.problem.domain import Domain, read_axes, read_radial_power
from kacflow.problem.entries import Table
from kacflow.problem.experiments import check_changes
from kacflow.problem.language.expressions import Equation, Scope
from kacflow.problem.language.symbolic import ZERO, function, symbol
from kacflow.problem.language.syntax import Source
from kacflow.problem.language.tensors import Value
from kacflow.problem.language.vector_expressions import VectorScope
from kacflow.problem.parameters import check_name, mentioned_names, texts_in


def changed_document(document: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the document with new values by dotted key. A new parameter must be used."""
    check_changes(document, changes)
    result = apply_changes(document, changes)
    # A misspelt parameter would otherwise be added, and silently change nothing.
    used, declared = mentioned_names(result), Table(document).table("parameters").entries
    for name in Table(result).table("parameters").entries:
        if name not in declared and name not in used:
            raise InputError(
                f"Cannot set parameters.{name}: nothing uses it. {suggest(name, declared)}"
            )
    return result


def stated_texts(root: Table) -> Iterator[str]:
    """Yield the text of all that the solution depends on, apart from the domain."""
    yield from texts_in(root.entries.get("equations"))
    for key in ("parameters", "boundary", "contacts", "initial", "final"):
        yield from texts_in(list(root.table(key).entries.values()))


def json_copy(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy that holds only what a file can, so that a run can store it."""

    def convert(value: object) -> object:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    return dict(json.loads(json.dumps(keys, default=convert)))


def read_fields(root: Table, data: DataFiles) -> tuple[Scope, tuple[str, ...]]:
    """Return the scope of the coordinates and the fields, and the fields' names."""
    fields = root.texts("fields")
    if not 1 <= len(fields) <= limits.FIELDS:
        raise root.error("fields", f"must name from 1 to the limit of {limits.FIELDS} fields.")
    domain = root.table("domain")
    axes = read_axes(domain, data)
    coordinates = (*axes, "t") if "t" in domain else axes
    names: dict[str, Value] = {name: symbol(name) for name in coordinates}
    names |= {name: names[axis] for axis, name in data.axis_names.by_axis.items()}
    if "dimensions" in domain and len(fields) > 1:
        raise root.error("fields", "must name one field, since the domain has dimensions.")
    names |= {"x": ZERO} if "dimensions" in domain else {}
    for name in fields:
        check_name(name, "fields", fields, Scope(axes, names, spelling=data.axis_names))
        if name in ("trusted", "t") or name in [f"{other}_error" for other in fields]:
            raise InputError(f"fields: '{name}' is a name that kacflow's output needs.")
        names[name] = function(name, coordinates)
    if "dimensions" in domain:
        return VectorScope.of(axes, fields, "t" not in domain), fields
    scope = Scope(axes, names, read_radial_power(domain), fields=fields, spelling=data.axis_names)
    return scope, fields


def is_backward(root: Table) -> bool:
    """Return whether the data are under `[final]`."""
    if "final" in root and "initial" in root:
        raise InputError("Give either [initial] or [final], and not both.")
    return "final" in root


def read_equations(root: Table, fields: tuple[str, ...]) -> tuple[Equation, ...]:
    """Return one equation for each field. A vector equation counts as its components."""
    texts = root.texts("equations")
    sources = [Source(text, f"equation {number}") for number, text in enumerate(texts, 1)]
    equations = sum(map(root.scope.equations, sources[: len(fields)]), ())
    if (count := len(equations) + len(sources[len(fields) :])) != len(fields):
        vectors = " A vector equation counts as its components." * (count != len(texts))
        raise root.error(
            "equations", f"must have one for each field: it has {count} for {len(fields)}.{vectors}"
        )
    return equations


def read_boundary(table: Table, domain: Domain) -> dict[str, tuple[Equation, ...]]:
    """Return the conditions on each named piece of the boundary."""
    if table.entries and not domain.has_boundary:
        kind = "unbounded" if domain.unbounded else "periodic"
        raise InputError(f"boundary cannot be used: every axis is {kind}, so there is none.")
    scope = replace(table.scope, on_boundary=True)
    known = (*domain.boundary_names, "rest")
    result = {}
    for name in table.entries:
        if name not in known and name in domain.group_errors:
            raise InputError(domain.group_errors[name])
        if name not in known and name in domain.region_names:
            raise table.error(
                name, "is a region, and a condition needs a surface. Name one under domain.parts."
            )
        if name not in known:
            advice = suggest(name, map(domain.names.name_of, known))
            raise table.error(name, f"is not a piece of the boundary. {advice}")
        texts = [text for text in table.texts(name) if text.strip() != "none"]
        sources = (Source(text, table.location_of(name)) for text in texts)
        result[name] = sum(map(scope.equations, sources), ())
    return result
