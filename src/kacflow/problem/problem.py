"""The problem: what a user states, parsed and checked."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import numpy as np
from sympy import Expr

from kacflow import limits
from kacflow.errors import InputError, suggest, warn_input
from kacflow.problem.data import SHARED_KEYS, DataFiles
from kacflow.problem.documents import apply_changes, read_document, referenced_files
from kacflow.problem.domain import Domain, read_axes, read_domain, read_radial_power
from kacflow.problem.entries import Table
from kacflow.problem.initial import read_initial
from kacflow.problem.language.expressions import Equation, Scope, Value
from kacflow.problem.language.symbolic import (
    ZERO,
    Called,
    boundary_name_of,
    function,
    names_in,
    reductions_in,
    symbol,
)
from kacflow.problem.language.syntax import Source
from kacflow.problem.observations import ObservationSeries, read_observations
from kacflow.problem.outputs import check_boundary_names, read_outputs
from kacflow.problem.parameters import Declarations, check_name, read_parameters, referenced_names
from kacflow.problem.settings import read_settings
from kacflow.problem.tabulated import Tabulated

_KEYS = (
    "fields",
    "equations",
    "domain",
    "parameters",
    "boundary",
    "initial",
    "observations",
    "outputs",
    "training",
    *SHARED_KEYS,
)


class Problem:
    """Equations, their domain, their initial values, and what is random in them.

    The keywords are the keys of a problem file, and `Problem.load` reads one. Files that the
    problem names are looked for in `folder`. `files` lists all that it reads, which no result may
    replace.
    """

    def __init__(self, folder: str | Path = ".", /, **keys: Any) -> None:
        self.folder: Final = Path(folder)
        self.document: Final = _json_copy(keys)
        top = Table(self.document)
        top.check_keys(_KEYS)
        scope, fields = _read_fields(top)
        self.data: Final = DataFiles(self.folder, top)
        declared = Declarations(fields, self.data)
        parameters = replace(top, scope=scope).table("parameters")
        top = replace(top, scope=read_parameters(parameters, declared))

        self.fields: Final = fields
        self.domain: Final = read_domain(top.table("domain"), self.data)
        self.equations: Final = _read_equations(top, fields)
        self.boundary: Final = _read_boundary(top.table("boundary"), self.domain)
        self.initial_conditions: Final = read_initial(
            top.table("initial"), self.equations, self.domain, declared
        )
        self.initial: Final = {
            field: self.initial_conditions.get((field, 0), ZERO) for field in fields
        }
        self.outputs: Final = read_outputs(top.table("outputs"), fields, self.domain)
        written = [*top.table("initial").entries, *parameters.entries]
        self.random: Final = {
            name: declared.random[name] for name in written if name in declared.random
        }
        self.unknowns: Final = dict(sorted(declared.unknowns.items()))
        self.observations: Final = self._read_observations(top)
        self.settings: Final = read_settings(top.table("training"), fields)
        self._check_random_inputs()
        self._check_unknowns()
        self._check_units()
        self._check_tables()
        named = [self.folder / name for _, name in referenced_files(self.document)]
        self.files: tuple[Path, ...] = ()
        self.add_files([*named, *(path for path, _ in self.data.training_files())])

    def add_files(self, files: Iterable[Path]) -> "Problem":
        """Adds to `files`."""
        self.files = tuple(dict.fromkeys([*self.files, *(path.absolute() for path in files)]))
        return self

    @classmethod
    def load(
        cls,
        name: str | Path,
        changes: Mapping[str, Any] | None = None,
        *,
        encoding: str | None = None,
    ) -> "Problem":
        """Read a file or a bundled example. `changes` maps dotted keys to new values.

        `encoding` is that of the tables that it names, where it does not give one itself.
        """
        document, folder, file = read_document(name)
        document = ({"encoding": encoding} if encoding else {}) | document
        return cls._from_changes(folder, document, changes or {}).add_files([file])

    def with_changes(self, changes: Mapping[str, Any]) -> "Problem":
        """A new problem, with dotted keys such as `parameters.kappa` set to new values."""
        return self._from_changes(self.folder, self.document, changes).add_files(self.files)

    @classmethod
    def _from_changes(
        cls, folder: Path, document: Mapping[str, Any], changes: Mapping[str, Any]
    ) -> "Problem":
        result = apply_changes(document, changes)
        # A misspelt parameter would otherwise be added, and silently change nothing.
        used = set(referenced_names(result))
        used |= {name.rpartition("_")[0] for name in used}
        declared = Table(document).table("parameters").entries
        for name in Table(result).table("parameters").entries:
            if name not in declared and name not in used:
                raise InputError(
                    f"Cannot set parameters.{name}: nothing uses it. {suggest(name, declared)}"
                )
        return cls(folder, **result)

    def field_function(self, field: str) -> Expr:
        return function(field, self.domain.coordinates)

    def gradient(self, field: str) -> tuple[Expr, ...]:
        return tuple(self.field_function(field).diff(symbol(axis)) for axis in self.domain.axes)

    @cached_property
    def terms(self) -> tuple[Expr, ...]:
        """Every term of the equations and of the boundary conditions."""
        equations = sum(self.boundary.values(), self.equations)
        return tuple(term.value for equation in equations for term in equation.terms)

    @cached_property
    def coefficients(self) -> tuple[str, ...]:
        """The random functions of place that the equations and their conditions use."""
        return tuple(
            name for name in self._equation_inputs if self.random[name].axes not in ((), ("t",))
        )

    @cached_property
    def time_inputs(self) -> tuple[str, ...]:
        """The random functions of time."""
        return tuple(name for name in self._equation_inputs if self.random[name].axes == ("t",))

    @cached_property
    def scalar_inputs(self) -> tuple[str, ...]:
        """The random numbers that the equations and their conditions use."""
        return tuple(name for name in self._equation_inputs if not self.random[name].axes)

    def initial_inputs(self, field: str) -> tuple[str, ...]:
        """The random values that make this field's initial value, and are in no equation."""
        used = names_in(self.initial[field])
        return tuple(n for n in self.random if n in used and n not in self._equation_inputs)

    @cached_property
    def _equation_inputs(self) -> tuple[str, ...]:
        used = set().union(*map(names_in, self.terms)) - set(self.fields)
        return tuple(name for name in self.random if name in used)

    @property
    def result_names(self) -> tuple[str, ...]:
        """The names of the fields, and then of the outputs."""
        return (*self.fields, *self.outputs)

    @cached_property
    def tables(self) -> list[Tabulated]:
        parts = (*self.terms, *self.initial_conditions.values(), *self.outputs.values())
        return sorted(set().union(*(part.atoms(Tabulated) for part in parts)), key=str)

    def _read_observations(self, top: Table) -> tuple[ObservationSeries, ...]:
        if "observations" not in top:
            return ()
        scope = replace(top.scope, names={**top.scope.names, **self.outputs})
        measurable = (*self.fields, *self.outputs, *self.unknowns)
        series = read_observations(
            replace(top, scope=scope).table("observations"),
            self.domain.coordinates,
            measurable,
            self.data,
        )
        for one in series:
            check_boundary_names(one.expression, f"The column '{one.name}'", self.domain)
        return series

    def _check_unknowns(self) -> None:
        if len(self.unknowns) > limits.UNKNOWNS:
            raise InputError(f"There are more unknowns than the limit of {limits.UNKNOWNS}.")
        observed = (series.expression for series in self.observations)
        used = set().union(
            *map(names_in, (*self.terms, *self.initial_conditions.values(), *observed))
        )
        for name, unknown in self.unknowns.items():
            if name not in used:
                raise InputError(
                    f"{unknown.location} is unknown, but appears in no equation, condition or "
                    "observation."
                )
            if not self.observations:
                raise InputError(
                    f"{unknown.location} is unknown, and there are no [observations] to fit it to."
                )

    def _check_units(self) -> None:
        domain = self.domain
        self.data.hints(Table({}))  # it checks the keys that all files share
        # In a region, a table may be meant for one piece of wall alone.
        self.data.check_units(domain.ranges, ("t",) if domain.region else domain.coordinates)

    def check_mesh_groups(self) -> None:
        """Refuse a group that is used, if part of it would be ignored. A saved run still opens."""
        if (region := self.domain.region) is None:
            return
        observed = (series.expression for series in self.observations)
        parts = (*self.terms, *self.outputs.values(), *observed)
        used = {
            *self.boundary,
            *(boundary_name_of(r) for part in parts for r in reductions_in(part)),
        }
        for name, fault in region.group_errors.items():
            if name in used and name in region.names:
                raise InputError(fault)
            warn_input(f"{fault} The problem does not use it.")

    def _check_tables(self) -> None:
        inside = (term.value for equation in self.equations for term in equation.terms)
        everywhere = set().union(
            *(part.atoms(Tabulated) for part in (*inside, *self.initial_conditions.values()))
        )
        for table in self.tables:
            for axis, argument in enumerate(table.args):
                span = self.domain.spans.get(argument.name) if argument.is_Symbol else None
                if span and (table in everywhere or argument.name == "t" or not self.domain.region):
                    table.lookup.check_range(axis, span.low, span.high)

    def _check_random_inputs(self) -> None:
        used = set(self._equation_inputs).union(*map(names_in, self.initial_conditions.values()))
        for name, declared in self.random.items():
            if declared.axes == ("t",) and any(
                name in names_in(value) for value in self.initial_conditions.values()
            ):
                raise InputError(
                    f"{declared.location} is a function of time, which an initial value cannot use."
                )
            if any(
                name in names_in(call.args[0]) for term in self.terms for call in term.atoms(Called)
            ):
                raise InputError(
                    f"{declared.location} is random, and so can be called only in an initial value."
                )
            if name not in used:
                raise InputError(
                    f"{declared.location} is random, but no equation or initial value depends on it."
                )


def _json_copy(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy that holds only what a file can, so that a run can store it."""

    def convert(value: object) -> object:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    return dict(json.loads(json.dumps(keys, default=convert)))


def _read_fields(top: Table) -> tuple[Scope, tuple[str, ...]]:
    fields = top.texts("fields")
    if not 1 <= len(fields) <= limits.FIELDS:
        raise top.error("fields", f"must name from 1 to the limit of {limits.FIELDS} fields.")
    domain = top.table("domain")
    axes = read_axes(domain)
    coordinates = (*axes, "t") if "t" in domain else axes
    names: dict[str, Value] = {name: symbol(name) for name in coordinates}
    names |= {"x": tuple(map(symbol, axes))} if "dimensions" in domain else {}
    for name in fields:
        check_name(name, "fields", fields, Scope(axes, names))
        if name in ("trusted", "t") or name in [f"{other}_error" for other in fields]:
            raise InputError(f"fields: '{name}' is a name that kacflow's output needs.")
        names[name] = function(name, coordinates)
    return Scope(axes, names, read_radial_power(domain), fields=fields), fields


def _read_equations(top: Table, fields: tuple[str, ...]) -> tuple[Equation, ...]:
    texts = top.texts("equations")
    if len(texts) != len(fields):
        raise top.error(
            "equations", f"must have one for each field: it has {len(texts)} for {len(fields)}."
        )
    sources = [Source(text, f"equation {number}") for number, text in enumerate(texts, 1)]
    return tuple(map(top.scope.equation, sources))


def _read_boundary(table: Table, domain: Domain) -> dict[str, tuple[Equation, ...]]:
    if table.entries and not domain.has_boundary:
        raise InputError("boundary cannot be used: every axis is periodic, so there is no wall.")
    scope = replace(table.scope, on_boundary=True)
    known = (*domain.boundary_names, "rest")
    result = {}
    for name in table.entries:
        if name not in known and domain.region and name in domain.region.group_errors:
            raise InputError(domain.region.group_errors[name])
        if name not in known:
            raise table.error(name, f"is not a piece of the boundary. {suggest(name, known)}")
        texts = [text for text in table.texts(name) if text.strip() != "none"]
        result[name] = tuple(
            scope.equation(Source(text, table.location_of(name))) for text in texts
        )
    return result
