"""The `[parameters]` table: named values that may use one another, in any order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from kacflow import limits
from kacflow.errors import InputError
from kacflow.problem.data import DataFiles
from kacflow.problem.entries import Table
from kacflow.problem.families import RandomInput, read_random
from kacflow.problem.language.expressions import Scope, Value
from kacflow.problem.language.symbolic import function
from kacflow.problem.language.syntax import KEYWORDS, NAME, identifiers_in
from kacflow.problem.tabulated import read_tabulated
from kacflow.problem.unknowns import Unknown, read_unknown

# The keys whose values are not expressions.
_LITERAL_KEYS = (
    *("random", "of", "file", "variable", "mesh"),
    *("symmetry", "interpolate", "values", "encoding", "sheet"),
)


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


@dataclass(frozen=True, eq=False)
class Declarations:
    """Reads values, and collects those that are random or unknown."""

    fields: tuple[str, ...]
    data: DataFiles
    random: dict[str, RandomInput] = field(default_factory=dict)
    unknowns: dict[str, Unknown] = field(default_factory=dict)

    def read(self, table: Table, key: str, initial: bool = False) -> Value:
        """Return the value of a parameter or, if `initial`, of an initial condition.

        It may be an expression, or a table that makes it tabulated, random or unknown. The last two
        are recorded, and their value is a symbol or an undefined function.
        """
        if not isinstance(table[key], Mapping):
            return table.expression(key) if initial else table.scope.value(table.source(key))
        entry = table.table(key)
        axes = table.scope.axes
        coordinates = (*axes, "t") if "t" in table.scope.names and not initial else axes
        if "unknown" in entry:
            name = f"initial.{key}" if initial else key
            self.unknowns[name] = read_unknown(entry, coordinates, axes if initial else ())
            return function(name, self.unknowns[name].axes)
        if "random" not in entry and ("file" in entry or "values" in entry):
            return read_tabulated(entry, key, coordinates + self.fields * (not initial), self.data)
        self.random[key] = read_random(entry, key, self.data)
        return function(key, self.random[key].axes)


def read_parameters(table: Table, declared: Declarations) -> Scope:
    """Return the table's scope, with every parameter added."""
    if len(table.entries) > limits.PARAMETERS:
        raise InputError(f"There are more parameters than the limit of {limits.PARAMETERS}.")
    for name in table.entries:
        check_name(name, table.location_of(name), declared.fields, table.scope)
    names = dict(table.scope.names)
    for name in _dependency_order(table):
        names[name] = declared.read(
            replace(table, scope=replace(table.scope, names=dict(names))), name
        )
    return replace(table.scope, names=names)


def referenced_names(value: Any) -> Iterator[str]:
    """Yield every name in an entry's expressions, however deeply they are nested."""
    if isinstance(value, str):
        yield from identifiers_in(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key not in _LITERAL_KEYS:
                yield from referenced_names(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from referenced_names(item)


def _dependency_order(table: Table) -> list[str]:
    """Sort the parameters so that each follows those that it uses. A cycle is refused."""

    def parameter_behind(name: str) -> str:
        split = table.scope.split_suffix(name)
        return split[0] if split and name not in table else name

    uses = {
        name: [used for used in map(parameter_behind, referenced_names(value)) if used in table]
        for name, value in table.entries.items()
    }
    try:
        return list(TopologicalSorter(uses).static_order())
    except CycleError as fault:
        cycle = " uses ".join(reversed(fault.args[1]))
        raise InputError(f"parameters are defined in a circle: {cycle}.") from fault
