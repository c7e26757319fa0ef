"""The `[contacts]` table: interfaces between regions, across which a field jumps."""

from collections.abc import Mapping

from sympy import Expr

from kacflow.errors import InputError, suggest
from kacflow.geometry.mesh import Mesh
from kacflow.problem.domain import Domain
from kacflow.problem.entries import Table
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.parameters import Declarations
from kacflow.problem.regions import Contact


def read_contacts(table: Table, domain: Domain, declared: Declarations) -> dict[str, Contact]:
    """Return each contact, by a name that no piece of the boundary has."""
    contacts: dict[str, Contact] = {}
    claimed: dict[str, set[int]] = {}
    for name in table.entries:
        entry, mesh = table.table(name), domain.mesh
        if mesh is None or len(mesh.regions) < 2:
            raise table.error(name, "needs a domain with two named regions, of solids or a mesh.")
        if not name or name in (*domain.boundary_names, "rest"):
            raise table.error(name, "has a name that the boundary already uses.")
        entry.check_keys(["between", "resistance"])
        between = _read_pair(entry, mesh)
        facets = set(mesh.facet_keys[mesh.facets_between(*between)].tolist())
        if not facets:
            raise entry.error(
                "between", f"names '{between[0]}' and '{between[1]}', which share no face."
            )
        for other in (other for other in claimed if claimed[other] & facets):
            raise table.error(name, f"covers the same interface as {table.location_of(other)}.")
        claimed[name] = facets
        contacts[name] = Contact(between, _read_resistances(entry, declared))
    return contacts


def _read_pair(entry: Table, mesh: Mesh) -> tuple[str, str]:
    names = entry.texts("between")
    if len(names) != 2 or names[0] == names[1]:
        raise entry.error("between", 'must name two different regions, as in ["chip", "sink"].')
    for name in names:
        if name not in mesh.regions:
            raise entry.error(
                "between", f"names '{name}', not a region. {suggest(name, mesh.regions)}"
            )
    if (mesh.in_region(names[0]) & mesh.in_region(names[1])).any():
        raise entry.error("between", "names two regions that share cells.")
    return names[0], names[1]


def _read_resistances(entry: Table, declared: Declarations) -> dict[str, Expr]:
    fields = declared.fields
    if not isinstance(entry["resistance"], Mapping) or not entry["resistance"]:
        raise entry.error(
            "resistance", f"must give a value for a field, as in {{{fields[0]} = 2e-4}}."
        )
    table = entry.table("resistance")
    table.check_keys(fields)
    resistances = {field: table.expression(field) for field in table.entries}
    for field, value in resistances.items():
        if used := names_in(value) & set(fields):
            raise table.error(field, f"cannot depend on a field, and uses '{min(used)}'.")
        if value.is_Number and value <= 0:
            raise InputError(
                f"{table.location_of(field)} must be positive, and is {float(value):g}. For "
                "perfect contact, leave it out."
            )
    return resistances
