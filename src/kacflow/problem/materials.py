"""Values that differ from one region of a mesh to another: `{regions = {NAME = value}}`."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
from sympy import Expr

from kacflow import limits
from kacflow.errors import InputError
from kacflow.geometry.mesh import Mesh
from kacflow.problem.domain import Domain
from kacflow.problem.entries import Table
from kacflow.problem.language.expressions import Value
from kacflow.problem.language.symbolic import ZERO, Where
from kacflow.problem.regions import indicator


def read_by_region(entry: Table, domain: Domain) -> Value:
    """Return a scalar or a vector that is a `Where` for each region. `rest` covers the others."""
    entry.check_keys(["regions"])
    table, mesh = entry.table("regions"), domain.mesh
    if mesh is None or not mesh.regions:
        raise entry.error(
            "regions",
            "needs a domain with named regions: solids, a CAD file, or a mesh with named groups "
            "of cells. Without them, use where(...).",
        )
    table.check_keys([*mesh.regions, "rest"])
    values = {name: _read_value(table, name) for name in table.entries}
    named = {name: value for name, value in values.items() if name != "rest"}
    _check_overlaps(table, named, mesh)
    if "rest" not in values:
        _check_cover(table, mesh)
    otherwise = values["rest"] if "rest" in values else named.popitem()[1]
    cases = {name: value for name, value in named.items() if value != otherwise}
    if len(cases) > limits.EXPRESSION_NESTING:
        raise entry.error(
            "regions", f"has more values than the limit of {limits.EXPRESSION_NESTING}. Use rest."
        )

    def select(component: int | None) -> Expr:
        result = _component(otherwise, component)
        for name, value in reversed(cases.items()):
            result = Where(indicator(mesh, name), _component(value, component), result)
        return result

    if not any(isinstance(value, tuple) for value in values.values()):
        return select(None)
    for name, value in values.items():
        if not isinstance(value, tuple) and value != ZERO:
            raise table.error(name, "is a scalar, and another region's value is a vector.")
    return tuple(map(select, range(len(domain.axes))))


def _read_value(table: Table, name: str) -> Value:
    if isinstance(table[name], Mapping):
        raise table.error(
            name,
            "must be a number or an expression. Give what is random, unknown or tabulated a name "
            "under [parameters], and use that name here.",
        )
    return table.scope.value(table.source(name))


def _component(value: Value, index: int | None) -> Expr:
    return value[index] if isinstance(value, tuple) and index is not None else value


def _check_overlaps(table: Table, values: dict[str, Value], mesh: Mesh) -> None:
    masks = {name: mesh.in_region(name) for name in values}
    for first, second in combinations(values, 2):
        if values[first] != values[second] and (shared := masks[first] & masks[second]).any():
            raise InputError(
                f"{table.location}: '{first}' and '{second}' share {shared.sum()} cells, and have "
                "different values. Name only one of them; `rest` stands for all that is not named."
            )


def _check_cover(table: Table, mesh: Mesh) -> None:
    bare = np.ones(len(mesh.cells), bool)
    for name in table.entries:
        bare[mesh.regions[name]] = False
    if not bare.any():
        return
    # A region that only gathers others, as an "all" set does, is named last.
    missing = [name for name, cells in mesh.regions.items() if bare[cells].any()]
    missing = [name for name in missing if bare[mesh.regions[name]].all()] or missing
    what = ", ".join(f"'{name}'" for name in missing) or f"the {bare.sum()} cells in no region"
    raise InputError(f"{table.location} has no value for {what}. Give one, or a value for `rest`.")
