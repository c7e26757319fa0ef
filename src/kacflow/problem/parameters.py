"""The `[parameters]` table: named values that may use one another, in any order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from kacflow import limits
from kacflow.errors import InputError
from kacflow.problem.constants import DomainMeasures
from kacflow.problem.data import DataFiles
from kacflow.problem.domain import Domain
from kacflow.problem.entries import Table
from kacflow.problem.families import RandomInput, read_random
from kacflow.problem.language.expressions import Scope
from kacflow.problem.language.functions import REDUCTIONS
from kacflow.problem.language.symbolic import function
from kacflow.problem.language.syntax import KEYWORDS, NAME, identifiers_in
from kacflow.problem.language.tensors import Value
from kacflow.problem.laws import law
from kacflow.problem.materials import read_by_region
from kacflow.problem.tabulated import read_tabulated
from kacflow.problem.unknowns import Unknown, read_unknown

# The keys whose values are not expressions.
_LITERAL_KEYS = (
    *("random", "of", "file", "variable", "mesh"),
    *("symmetry", "interpolate", "values", "encoding", "sheet"),
)
# The tables whose keys are a user's own names, which may be any of those.
_NAMED_TABLES = ("regions", "solids", "holes", "parts")


def check_name(name: str, location: str, fields: tuple[str, ...], scope: Scope) -> None:
    """Refuse a new name that could be read as something else, in an equation or in a file."""
    if not NAME.fullmatch(name) or name in KEYWORDS:
        raise InputError(
            f"{location}: '{name}' is not a name. Use letters, digits and underscores."
        )
    if name in scope.names:
        raise InputError(f"{location}: '{name}' already names a coordinate or a field.")
    if (split := scope.split_suffix(name)) and split[0] in fields:
        raise InputError(f"{location}: '{name}' spells a derivative of the field '{split[0]}'.")


@dataclass(eq=False)
class Declarations:
    """Reads values, and collects those that are random or unknown."""

    fields: tuple[str, ...]
    data: DataFiles
    random: dict[str, RandomInput] = field(default_factory=dict)
    unknowns: dict[str, Unknown] = field(default_factory=dict)
    domain: Domain | None = None  # once it has been read

    def read(self, table: Table, key: str, initial: bool = False) -> Value:
        """Return the value of a parameter or, if `initial`, of an initial condition.

        It may be an expression, or a table that makes it vary by region, tabulated, random or
        unknown. The last two are recorded, and their value is a symbol or an undefined function.
        """
        if not isinstance(table[key], Mapping):
            return table.expression(key) if initial else table.scope.value(table.source(key))
        entry = table.table(key)
        if "regions" in entry:
            assert self.domain is not None
            return read_by_region(entry, self.domain)
        axes = table.scope.axes
        coordinates = (*axes, "t") if "t" in table.scope.names and not initial else axes
        if "unknown" in entry:
            name = table.location_of(key) if initial else key
            choices = (axes, ()) if initial else ((), self.fields)
            of = self.unknowns.setdefault(name, read_unknown(entry, coordinates, *choices)).axes
            if of and of[0] in self.fields:
                return law(name, table.scope.names[of[0]])
            return function(name, of)
        if "random" not in entry and ("file" in entry or "values" in entry):
            return read_tabulated(entry, key, coordinates + self.fields * (not initial), self.data)
        self.random[key] = read_random(entry, key, self.data)
        return function(key, self.random[key].axes)


def read_parameters(
    table: Table, declared: Declarations, shape: Table, read_domain: Callable[[Scope], Domain]
) -> tuple[Scope, Domain]:
    """Return the table's scope with every parameter added, and the domain.

    The domain's table, `shape`, may use parameters, and others may measure the domain or name its
    regions. So it is read after all that do not, and before the rest.
    """
    if len(table.entries) > limits.PARAMETERS:
        raise InputError(f"There are more parameters than the limit of {limits.PARAMETERS}.")
    for name in table.entries:
        check_name(name, table.location_of(name), declared.fields, table.scope)
    uses = _dependencies(table)
    order, later = _dependency_order(uses), set[str]()
    for name in order:
        if _needs_domain(table, name) or later.intersection(uses[name]):
            later.add(name)
    for name in sorted(later.intersection(referenced_names(shape.entries))):
        raise table.error(name, "depends on the domain, so [domain] cannot use it.")

    def extended(scope: Scope, names: list[str]) -> Scope:
        for name in names:
            # A traction may have a name. Where that is used decides whether there is a normal.
            value = declared.read(replace(table, scope=replace(scope, on_boundary=True)), name)
            scope = replace(scope, names={**scope.names, name: value})
        return scope

    scope = extended(table.scope, [name for name in order if name not in later])
    declared.domain = domain = read_domain(scope)
    conditioned = tuple(declared.data.root.table("boundary").entries)
    scope = replace(scope, measures=DomainMeasures(domain, conditioned))
    return extended(scope, [name for name in order if name in later]), domain


def _needs_domain(table: Table, name: str) -> bool:
    value = table[name]
    called = set(referenced_names(value)).intersection(REDUCTIONS).difference(table.entries)
    return bool(called) or (isinstance(value, Mapping) and "regions" in value)


def referenced_names(value: Any) -> Iterator[str]:
    """Yield every name in an entry's expressions, however deeply they are nested."""
    for text in texts_in(value):
        yield from identifiers_in(text, REDUCTIONS.keys() - {"at"})


def mentioned_names(document: Mapping[str, Any]) -> set[str]:
    """Return the names in a document's expressions, with the `psi` of each `psi_x`."""
    names = set(referenced_names(document))
    return names | {name.rpartition("_")[0] for name in names}


def texts_in(value: Any) -> Iterator[str]:
    """Yield each of an entry's expressions, however deeply they are nested."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key in _NAMED_TABLES and isinstance(item, Mapping):
                yield from texts_in(list(item.values()))
            elif key not in _LITERAL_KEYS and not (key == "columns" and isinstance(item, list)):
                yield from texts_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item)


def _dependencies(table: Table) -> dict[str, list[str]]:
    """Return the parameters that each parameter uses."""

    def parameter_behind(name: str) -> str:
        split = table.scope.split_suffix(name)
        return split[0] if split and name not in table else name

    return {
        name: [used for used in map(parameter_behind, referenced_names(value)) if used in table]
        for name, value in table.entries.items()
    }


def _dependency_order(uses: dict[str, list[str]]) -> list[str]:
    """Sort the parameters so that each follows those that it uses. A cycle is refused."""
    try:
        return list(TopologicalSorter(uses).static_order())
    except CycleError as fault:
        cycle = " uses ".join(reversed(fault.args[1]))
        raise InputError(f"parameters are defined in a circle: {cycle}.") from fault
