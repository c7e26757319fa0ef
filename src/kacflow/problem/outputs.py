"""The `[outputs]` table: quantities that are derived from the fields."""

from collections.abc import Collection
from dataclasses import replace

from sympy import Expr

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.dimensions import SAMPLE_DIM
from kacflow.problem.domain import Domain
from kacflow.problem.entries import Table
from kacflow.problem.language.symbolic import (
    mask_reductions,
    names_in,
)
from kacflow.problem.parameters import check_name


def read_outputs(table: Table, fields: tuple[str, ...]) -> dict[str, Expr]:
    """Return each output's expression. An output may use those above it."""
    if len(table.entries) > limits.OUTPUTS:
        raise InputError(f"There are more outputs than the limit of {limits.OUTPUTS}.")
    outputs: dict[str, Expr] = {}
    for name in table.entries:
        scope = replace(table.scope, names={**table.scope.names, **outputs}, allows_reductions=True)
        if (
            name in scope.names
            or name in ("t", "trusted")
            or name.removesuffix("_error") in {*fields, *table.entries} - {name}
        ):
            raise table.error(name, "has a name that is already in use.")
        check_name(name, table.location_of(name), (), scope)
        outputs[name] = scope.scalar(table.source(name))
    return outputs


def check_case_names(inputs: Collection[str], results: Collection[str]) -> None:
    """Refuse a name that a family's table of cases needs for another column."""
    taken = {SAMPLE_DIM: "labels each case", "trusted": "says which cases are like the family"}
    taken |= {f"{name}_error": f"holds the error of {name}" for name in results}
    for name in (name for name in (*inputs, *results) if inputs and name in taken):
        raise InputError(
            f"Give '{name}' another name. In a surrogate's answers, the column '{name}' "
            f"{taken[name]}."
        )


def coordinates_of(output: Expr, domain: Domain) -> list[str]:
    """Return the coordinates that an output varies with. A reduction removes all but time."""
    if domain.is_hypercube:
        return list(domain.coordinates)
    names = names_in(mask_reductions(output)) | (names_in(output) & {"t"})
    return [name for name in domain.coordinates if name in names]


def varies_in_space(output: Expr, domain: Domain) -> bool:
    """Return whether an output is a function of position, and not one number at each time."""
    return bool(set(coordinates_of(output, domain)) - {"t"})
