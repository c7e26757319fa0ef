"""The `[initial]` table, or `[final]` in its place."""

from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.domain import Domain
from kacflow.problem.entries import Table
from kacflow.problem.language.expressions import Equation
from kacflow.problem.language.symbolic import derivative_order, names_in
from kacflow.problem.parameters import Declarations


def time_order(field: str, equations: tuple[Equation, ...]) -> int:
    """Return the highest order of time derivative that the equations take of a field."""
    orders = (derivative_order(term.value, {field}, "t") for e in equations for term in e.terms)
    return int(max(0, *orders))


def read_initial(
    table: Table, equations: tuple[Equation, ...], domain: Domain, declared: Declarations
) -> dict[tuple[str, int], Expr]:
    """Return the initial values by (field, 0) and rates by (field, 1), without any "none"."""
    fields = declared.fields
    values = {}
    if domain.steady and table.entries:
        raise InputError(f"{table.location} needs a span of time, and domain.t is missing.")
    table.check_keys([*fields, *(f"{field}_t" for field in fields)])
    for field in fields:
        if (needed := time_order(field, equations)) > 2:
            raise InputError(
                f"The equations are above second order in time for {field}. Give its rate a field "
                "of its own."
            )
        if needed < 2 and f"{field}_t" in table:
            raise table.error(f"{field}_t", f"would do nothing: no equation has {field}_tt.")
        for count, key in enumerate((field, f"{field}_t")):
            if key not in table and count < needed:
                raise table.error(
                    key,
                    f"is missing: the equations have {field}_{'t' * needed}, which needs this "
                    f"{table.location or 'initial'} value.",
                )
            if key not in table or table[key] == "none":
                continue
            value = values[field, count] = declared.read(table, key, initial=True)
            if not isinstance(value, Expr):
                raise table.error(key, "must be a scalar in every region.")
            if key not in declared.random and (used := sorted(names_in(value) & set(fields))):
                raise table.error(
                    key, f"uses the field '{used[0]}'. Put what they share under [parameters]."
                )
    return values
