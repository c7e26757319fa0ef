"""The `[parameters]` table: named values that may use one another, in any order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from kacflow import limits
from kacflow.errors import InputError
from kacflow.problem.entries import Table
from kacflow.problem.expressions import Scope
from kacflow.problem.families import RandomInput, read_random
from kacflow.problem.symbolic import function
from kacflow.problem.syntax import KEYWORDS, NAME, written_names


def check_name(name: str, place: str, fields: tuple[str, ...], scope: Scope) -> None:
    """Refuse a new name that could be read as something else, in an equation or in a file."""
    if not NAME.fullmatch(name) or name in KEYWORDS:
        raise InputError(f"{place}: '{name}' is not a name. Use letters, digits and underscores.")
    if name in scope.names:
        raise InputError(f"{place}: '{name}' already names a coordinate or a field.")
    if (split := scope.split_suffix(name)) and split[0] in fields:
        raise InputError(f"{place}: '{name}' spells a derivative of the field '{split[0]}'.")


def read_parameters(
    table: Table, fields: tuple[str, ...], locate: Callable[[str], Path]
) -> tuple[Scope, dict[str, RandomInput]]:
    """The scope with every parameter added, and those of them that are random."""
    if len(table.entries) > limits.PARAMETERS:
        raise InputError(f"There are more parameters than the limit of {limits.PARAMETERS}.")
    for name in table.entries:
        check_name(name, table.place_of(name), fields, table.scope)
    names, random = dict(table.scope.names), {}
    for name in _in_order_of_use(table):
        known = replace(table, scope=replace(table.scope, names=dict(names)))
        if isinstance(table[name], Mapping):
            random[name] = read_random(known.table(name), name, locate)
            names[name] = function(name, random[name].of)
        else:
            names[name] = known.scope.value(known.source(name))
    declared = {name: random[name] for name in table.entries if name in random}
    return replace(table.scope, names=names), declared


def mentioned(value: Any) -> Iterator[str]:
    """Every name in an entry's expressions."""
    if isinstance(value, str):
        yield from written_names(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key not in ("random", "of", "file", "variable", "mesh", "symmetry"):
                yield from mentioned(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from mentioned(item)


def _in_order_of_use(table: Table) -> list[str]:
    def parameter_behind(name: str) -> str:
        split = table.scope.split_suffix(name)
        return split[0] if split and name not in table else name

    uses = {
        name: [used for used in map(parameter_behind, mentioned(value)) if used in table]
        for name, value in table.entries.items()
    }
    try:
        return list(TopologicalSorter(uses).static_order())
    except CycleError as fault:
        cycle = " uses ".join(reversed(fault.args[1]))
        raise InputError(f"parameters are defined in a circle: {cycle}.") from fault
