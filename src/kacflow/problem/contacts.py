"""The `[contacts]` table: interfaces between regions, across which a field jumps."""

from collections.abc import Mapping

import numpy as np
from sympy import Expr

from kacflow.errors import InputError, suggest
from kacflow.geometry.mesh import Mesh
from kacflow.problem.domain import Domain
from kacflow.problem.entries import Table
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.families import GaussianField, Normal, Uniform
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.parameters import Declarations
from kacflow.problem.regions import Contact, InRegion

_TRIALS = 64  # corners of the inputs' ranges at which a resistance is tested
_DEVIATIONS = 4  # from the mean, within which a normal input must keep it positive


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
        shared = mesh.facets_between(*between)
        facets = set(mesh.facet_keys[shared].tolist())
        if not facets:
            raise entry.error(
                "between", f"names '{between[0]}' and '{between[1]}', which share no face."
            )
        for other in (other for other in claimed if claimed[other] & facets):
            raise table.error(name, f"covers the same interface as {table.location_of(other)}.")
        claimed[name] = facets
        contacts[name] = Contact(between, _read_resistances(entry, declared))
        values = _extreme_values(mesh.facet_mesh(shared), domain, declared)
        for field, resistance in contacts[name].resistance.items():
            _check_positive(resistance, values, f"{entry.location}.resistance.{field}")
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
        if value.has(InRegion):
            raise table.error(field, "cannot be a value by region, since it lies between two.")
    return resistances


def _extreme_values(
    interface: Mesh, domain: Domain, declared: Declarations
) -> dict[str, np.ndarray]:
    """Return places on the interface (facets,), and times and ends of ranges (trials, 1)."""
    ends = {name: (one.guess,) * 2 for name, one in declared.unknowns.items()}
    for name, random in declared.random.items():
        if isinstance(family := random.family, Uniform):
            ends[name] = family.low, family.high
        elif isinstance(family, Normal | GaussianField):
            low, high = (family.mean + n * family.std for n in (-_DEVIATIONS, _DEVIATIONS))
            is_logarithmic = isinstance(family, Normal) and family.logarithmic
            ends[name] = (np.exp(low), np.exp(high)) if is_logarithmic else (low, high)
    rng, centres = np.random.default_rng(0), interface.map(interface.element.centre)[:, 0]
    values = {name: rng.choice(pair, (_TRIALS, 1)) for name, pair in ends.items()}
    values["t"] = np.linspace(domain.time.low, domain.time.high, _TRIALS)[:, None]
    return values | dict(zip(domain.axes, centres.T, strict=True))


def _check_positive(resistance: Expr, values: dict[str, np.ndarray], location: str) -> None:
    if not names_in(resistance) <= set(values):
        return  # a family of functions that states no range
    if not (least := np.min(Evaluator(values)(resistance))) > 0:
        verb = "is" if resistance.is_Number else "can be"
        raise InputError(
            f"{location} must be positive, and {verb} {least:.4g}. For perfect contact, leave it "
            "out."
        )
