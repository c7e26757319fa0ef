"""Checks that the parts of a problem, each valid by itself, fit together."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from sympy import Expr

from kacflow import limits
from kacflow.errors import InputError, warn_input
from kacflow.problem.backward import reflected
from kacflow.problem.data import DataFiles
from kacflow.problem.entries import Table
from kacflow.problem.families import RandomInput
from kacflow.problem.language.symbolic import (
    ONE,
    ZERO,
    Called,
    affine_parts,
    boundary_name_of,
    names_in,
    reductions_in,
)
from kacflow.problem.observations import ObservationSeries
from kacflow.problem.regions import Contact
from kacflow.problem.sources import Statement, check_sources
from kacflow.problem.tabulated import Tabulated
from kacflow.problem.unknowns import Unknown, check_spans


class Parts(Statement, Protocol):
    """What is needed here of a `Problem`, whose attributes these are."""

    @property
    def data(self) -> DataFiles: ...  # noqa: D102
    @property
    def contacts(self) -> Mapping[str, Contact]: ...  # noqa: D102
    @property
    def initial_conditions(self) -> Mapping[tuple[str, int], Expr]: ...  # noqa: D102
    @property
    def outputs(self) -> Mapping[str, Expr]: ...  # noqa: D102
    @property
    def random(self) -> Mapping[str, RandomInput]: ...  # noqa: D102
    @property
    def unknowns(self) -> Mapping[str, Unknown]: ...  # noqa: D102
    @property
    def observations(self) -> tuple[ObservationSeries, ...]: ...  # noqa: D102
    @property
    def terms(self) -> tuple[Expr, ...]: ...  # noqa: D102
    @property
    def tables(self) -> list[Tabulated]: ...  # noqa: D102
    @property
    def used_names(self) -> set[str]: ...  # noqa: D102
    @property
    def equation_inputs(self) -> tuple[str, ...]: ...  # noqa: D102
    def field_function(self, field: str) -> Expr: ...  # noqa: D102


def check_parts(problem: Parts, in_experiments: bool) -> None:
    """Raise `InputError` unless the parts fit together. Other experiments may fit its unknowns."""
    _check_random_inputs(problem)
    _check_unknowns(problem, in_experiments)
    _check_units(problem)
    _check_tables(problem)
    _check_sources(problem)


def check_mesh_groups(problem: Parts) -> None:
    """Refuse a mesh's curve or surface that is used, if part of it would be ignored.

    Such a group that is not used gives a warning. This is not checked when the problem is
    made, so that a saved run still opens.
    """
    observed = (series.expression for series in problem.observations)
    parts = (*problem.terms, *problem.outputs.values(), *observed)
    used = {
        *problem.boundary,
        *(boundary_name_of(r) for part in parts for r in reductions_in(part)),
    }
    for name, fault in problem.domain.group_errors.items():
        if name in used and name in problem.domain.boundary_names:
            raise InputError(fault)
        warn_input(f"{fault} The problem does not use it.")


def field_values(problem: Parts, field: str) -> list[float]:
    """Return the extremes of a field's readings, and the constants that it is set to."""
    own, values = problem.field_function(field), [problem.initial_conditions.get((field, 0))]
    for equation in sum(problem.boundary.values(), ()):
        parts = affine_parts(sum(term.value for term in equation.terms), own.__eq__) or {}
        values += [-parts.get(ONE, ZERO) / parts[own]] if own in parts else []
    read = [series.values for series in problem.observations if series.expression == own]
    constants = [float(value) for value in values if value is not None and value.is_Number]
    return [*constants, *map(np.min, read), *map(np.max, read)]


def _check_unknowns(problem: Parts, in_experiments: bool) -> None:
    if len(problem.unknowns) > limits.UNKNOWNS:
        raise InputError(f"There are more unknowns than the limit of {limits.UNKNOWNS}.")
    for name, unknown in () if in_experiments else problem.unknowns.items():
        check_spans(unknown)
        if name not in problem.used_names:
            raise InputError(
                f"{unknown.location} is unknown, but appears in no equation, condition or "
                "observation."
            )
        if not problem.observations:
            raise InputError(
                f"{unknown.location} is unknown, and there are no [observations] to fit it to."
            )


def _check_sources(problem: Parts) -> None:
    table = "final" if problem.domain.is_backward else "initial"
    conditions = problem.initial_conditions.items()
    others = {f"{table}.{name}{'_t' * order}": value for (name, order), value in conditions}
    others |= {f"outputs.{name}": value for name, value in problem.outputs.items()}
    others |= {f"The column '{one.name}'": one.expression for one in problem.observations}
    others |= {f"domain.parts.{name}": value for name, value in problem.domain.parts.items()}
    for name, contact in problem.contacts.items():
        others[f"contacts.{name}"] = sum(contact.resistance.values(), ZERO)
    check_sources(problem, others)


def _check_units(problem: Parts) -> None:
    domain = problem.domain
    problem.data.hints(Table({}))  # it checks the keys that all files share
    # In a region, a table may be meant for one piece of the boundary alone.
    problem.data.check_units(domain.ranges, domain.coordinates if domain.is_box else ("t",))


def _check_tables(problem: Parts) -> None:
    """Refuse a tabulated function that does not cover the range over which it is needed."""
    inside = (term.value for equation in problem.equations for term in equation.terms)
    everywhere = set().union(
        *(part.atoms(Tabulated) for part in (*inside, *problem.initial_conditions.values()))
    )
    for table in problem.tables:
        for axis, argument in enumerate(reflected(table.args, problem.domain)):
            span = problem.domain.spans.get(argument.name) if argument.is_Symbol else None
            if span and (table in everywhere or argument.name == "t" or problem.domain.is_box):
                table.lookup.check_range(axis, span.low, span.high)


def _check_random_inputs(problem: Parts) -> None:
    used = set(problem.equation_inputs).union(*map(names_in, problem.initial_conditions.values()))
    for name, declared in problem.random.items():
        if problem.domain.deformation and set(declared.axes) - {"t"}:
            raise InputError(
                f"{declared.location} is a random function of place, which needs a fixed "
                "shape. Write it as a formula of position and of random numbers."
            )
        if declared.axes == ("t",) and any(
            name in names_in(value) for value in problem.initial_conditions.values()
        ):
            raise InputError(
                f"{declared.location} is a function of time, which an initial value cannot use."
            )
        if any(
            name in names_in(call.args[0]) for term in problem.terms for call in term.atoms(Called)
        ):
            raise InputError(
                f"{declared.location} is random, and so can be called only in an initial value."
            )
        if name not in used:
            raise InputError(
                f"{declared.location} is random, but no equation or initial value depends on it."
            )
