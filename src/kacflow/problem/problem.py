"""The problem: what a user states, parsed and checked."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import numpy as np
from sympy import Expr

from kacflow import limits
from kacflow.engine.cad import GeneratedMesh
from kacflow.errors import InputError, suggest, warn_input
from kacflow.problem.backward import reflected, reflected_values
from kacflow.problem.contacts import read_contacts
from kacflow.problem.coordinates import read_axis_names, with_own_axes
from kacflow.problem.data import SHARED_KEYS, DataFiles
from kacflow.problem.documents import apply_changes, read_document, referenced_files
from kacflow.problem.domain import Domain, read_axes, read_radial_power
from kacflow.problem.entries import Table
from kacflow.problem.initial import read_initial
from kacflow.problem.language.expressions import Equation, Scope
from kacflow.problem.language.symbolic import (
    ZERO,
    Called,
    boundary_name_of,
    function,
    names_in,
    normal,
    reductions_in,
    symbol,
)
from kacflow.problem.language.syntax import Source
from kacflow.problem.language.tensors import Value
from kacflow.problem.language.vector_expressions import VectorScope
from kacflow.problem.observations import ObservationSeries, read_observations
from kacflow.problem.outputs import read_outputs
from kacflow.problem.parameters import (
    Declarations,
    check_name,
    read_parameters,
    referenced_names,
    texts_in,
)
from kacflow.problem.settings import read_settings
from kacflow.problem.tabulated import Tabulated
from kacflow.problem.varying.deformation import Deformation
from kacflow.problem.varying_domain import read_varying_domain
from kacflow.problem.wording import in_users_words

_KEYS = (
    "fields",
    "equations",
    "domain",
    "parameters",
    "boundary",
    "contacts",
    "initial",
    "final",
    "observations",
    "outputs",
    "training",
    *SHARED_KEYS,
)


class Problem:
    """A PDE problem: equations, their domain and conditions, and what is random or unknown.

    The keywords are the keys of a problem file, and `Problem.load` reads such a file. A problem is
    parsed and checked when it is made. To vary one, use `with_changes`.

    Example:
        ```python
        problem = Problem(
            fields=["u"],
            equations=["u_t = kappa*u_xx"],
            domain={"x": [0, 1], "t": [0, 1], "periodic": ["x"]},
            parameters={"kappa": 0.01},
            initial={"u": {"random": "sines", "modes": 4}},
        )
        ```

    Args:
        folder: The folder from which the problem's relative paths start.
        generated: A mesh to use if the domain is the one that it was made for.
        **keys: `fields`, `equations` and `domain`, and any of `parameters`, `boundary`, `contacts`,
            `initial`, `final`, `observations`, `outputs`, `training`, `encoding` and `time_origin`.

    Attributes:
        folder: The folder from which the problem's relative paths start.
        document: A copy of the keys, in plain lists, dictionaries, numbers and text.
        fields: The names of the functions to solve for.
        domain: The ranges of the axes and of time, and any shape or mesh.
        equations: One equation for each field, as terms that sum to zero.
        boundary: The conditions on each named piece of the boundary.
        contacts: The interfaces between regions across which a field jumps, by name.
        initial_conditions: The stated initial values as SymPy expressions, by field and order of
            time derivative: `("u", 1)` is the initial `u_t`.
        initial: Each field's initial value, which is zero where none is stated.
        is_backward: Whether those are the values under `[final]`, from which time runs back.
            Every expression is then in the time of `domain.clock`.
        outputs: The expression of each derived quantity.
        random: The random inputs, by name. They are what a surrogate is a function of.
        unknowns: The numbers and functions to fit to the observations, by name.
        observations: The measurements, as one series for each column.
        settings: The `[training]` table.
        data: The contents of the data files that the problem uses, for a run to embed.
        files: The absolute path of every file that the problem reads. No result may replace one.

    Raises:
        InputError: If a key, an expression or a data file is not valid. The message names it.
    """

    @in_users_words
    def __init__(
        self, folder: str | Path = ".", generated: GeneratedMesh | None = None, /, **keys: Any
    ) -> None:
        self.folder: Final = Path(folder)
        self.document: Final = _json_copy(keys)
        names = read_axis_names(self.document)
        root = Table(with_own_axes(self.document, names))
        root.check_keys(_KEYS)
        self.data: Final = DataFiles(self.folder, root, generated=generated, axis_names=names)
        scope, fields = _read_fields(root, self.data)
        declared = Declarations(fields, self.data)
        parameters = replace(root, scope=scope).table("parameters")
        shape = root.table("domain")
        scope, domain = read_parameters(
            parameters,
            declared,
            shape,
            lambda early: read_varying_domain(
                replace(shape, scope=early), declared, [*_expressions(root)]
            ),
        )
        root = replace(root, scope=scope)

        self.fields: Final = fields
        self.domain: Final = domain
        self.equations: Final = reflected(_read_equations(root, fields), domain)
        self.boundary: Final = reflected(_read_boundary(root.table("boundary"), domain), domain)
        contacts = read_contacts(root.table("contacts"), domain, declared)
        self.contacts: Final = reflected(contacts, domain)
        self.is_backward: Final = _is_backward(root)
        initial = root.table("final" if self.is_backward else "initial")
        self.initial_conditions: Final = reflected_values(
            read_initial(initial, self.equations, self.domain, declared), domain
        )
        self.initial: Final = {
            field: self.initial_conditions.get((field, 0), ZERO) for field in fields
        }
        self.outputs: Final = reflected(read_outputs(root.table("outputs"), fields), domain)
        written = [*initial.entries, *parameters.entries]
        self.random: Final = {
            name: declared.random[name] for name in written if name in declared.random
        }
        self.unknowns: Final = dict(sorted(declared.unknowns.items()))
        self.observations: Final = reflected(self._read_observations(root), domain)
        self.settings: Final = reflected(read_settings(root.table("training"), fields), domain)
        self._check_random_inputs()
        self._check_unknowns()
        self._check_units()
        self._check_tables()
        named = [self.folder / name for _, name in referenced_files(self.document)]
        self.files: tuple[Path, ...] = ()
        self.add_files([*named, *(path for path, _ in self.data.training_files())])

    def add_files(self, files: Iterable[Path]) -> "Problem":
        """Add paths to `files`, so that no result replaces them, and return this problem."""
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
        """Read a problem file, or a bundled example.

        Args:
            name: The path of a TOML file, or else a name from `kacflow.examples()`.
            changes: New values by dotted key, such as `{"parameters.kappa": 0.02}`.
            encoding: The encoding of the tables that it names, unless it gives one itself.

        Raises:
            InputError: If there is no such file or example, or the problem is not valid.
        """
        document, folder, file = read_document(name)
        document = ({"encoding": encoding} if encoding else {}) | document
        return cls(folder, **_changed(document, changes or {})).add_files([file])

    def with_changes(self, changes: Mapping[str, Any]) -> "Problem":
        """Return a new problem, with dotted keys such as `parameters.kappa` set to new values.

        Raises:
            InputError: If the result is not valid, or has a new parameter that nothing uses.
        """
        document = _changed(self.document, changes)
        return type(self)(self.folder, self.data.generated, **document).add_files(self.files)

    @property
    def deformation(self) -> Deformation | None:
        """How the mesh follows the shape, if that is an input. `domain` is then the reference."""
        return self.domain.deformation

    def with_fixed_shape(self, values: Mapping[str, float]) -> "Problem":
        """Return the problem on one shape, which is meshed afresh. Other `values` are ignored.

        Raises:
            InputError: If the shape's inputs have values that describe no valid domain.
        """
        names = self.deformation.names if self.deformation else ()
        for name in (name for name in names if name not in values):
            raise InputError(f"The shape needs a value for '{name}'.")
        return self.with_changes({f"parameters.{name}": float(values[name]) for name in names})

    def field_function(self, field: str) -> Expr:
        """Return a field as a SymPy function of the coordinates, such as u(x, t)."""
        return function(field, self.domain.coordinates)

    def gradient(self, field: str) -> tuple[Expr, ...]:
        """Return a field's symbolic derivative along each axis of space."""
        return tuple(self.field_function(field).diff(symbol(axis)) for axis in self.domain.axes)

    @cached_property
    def terms(self) -> tuple[Expr, ...]:
        """Every term of the equations and of the boundary conditions, and one for each resistance.

        That of a resistance is its product with the field's normal derivative.
        """
        equations, axes = sum(self.boundary.values(), self.equations), self.domain.axes
        jumps = [
            resistance * sum(normal(a) * self.field_function(field).diff(symbol(a)) for a in axes)
            for contact in self.contacts.values()
            for field, resistance in contact.resistance.items()
        ]
        return (*(term.value for equation in equations for term in equation.terms), *jumps)

    @cached_property
    def coefficients(self) -> tuple[str, ...]:
        """The random functions of space that the equations and their conditions use."""
        return tuple(
            name for name in self._equation_inputs if self.random[name].axes not in ((), ("t",))
        )

    @cached_property
    def time_inputs(self) -> tuple[str, ...]:
        """The random functions of time."""
        return tuple(name for name in self._equation_inputs if self.random[name].axes == ("t",))

    @cached_property
    def scalar_inputs(self) -> tuple[str, ...]:
        """The random numbers that the equations, their conditions and the shape use."""
        return tuple(name for name in self._equation_inputs if not self.random[name].axes)

    def initial_inputs(self, field: str) -> tuple[str, ...]:
        """Return the random inputs that are in this field's initial value, and in no equation."""
        used = names_in(self.initial[field])
        return tuple(n for n in self.random if n in used and n not in self._equation_inputs)

    @cached_property
    def _equation_inputs(self) -> tuple[str, ...]:
        used = set().union(*map(names_in, self.terms)) - set(self.fields)
        used.update(self.deformation.names if self.deformation else ())
        return tuple(name for name in self.random if name in used)

    @property
    def start_time(self) -> float:
        """The user's time of the initial values, or of the final ones."""
        return self.domain.time.high if self.is_backward else self.domain.time.low

    @property
    def result_names(self) -> tuple[str, ...]:
        """The names of the fields, and then of the outputs."""
        return (*self.fields, *self.outputs)

    @cached_property
    def tables(self) -> list[Tabulated]:
        """The calls of tabulated functions in the equations, the conditions and the outputs."""
        parts = (*self.terms, *self.initial_conditions.values(), *self.outputs.values())
        return sorted(set().union(*(part.atoms(Tabulated) for part in parts)), key=str)

    def _read_observations(self, root: Table) -> tuple[ObservationSeries, ...]:
        if "observations" not in root:
            return ()
        outputs = reflected(self.outputs, self.domain)  # as they were written
        scope = replace(root.scope, names={**root.scope.names, **outputs})
        measurable = (*self.fields, *self.outputs, *self.unknowns)
        return read_observations(
            replace(root, scope=scope).table("observations"),
            self.domain.coordinates,
            measurable,
            self.data,
        )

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
        # In a region, a table may be meant for one piece of the boundary alone.
        self.data.check_units(domain.ranges, domain.coordinates if domain.is_box else ("t",))

    def check_mesh_groups(self) -> None:
        """Refuse a mesh's curve or surface that is used, if part of it would be ignored.

        Such a group that is not used gives a warning. This is not checked when the problem is
        made, so that a saved run still opens.
        """
        observed = (series.expression for series in self.observations)
        parts = (*self.terms, *self.outputs.values(), *observed)
        used = {
            *self.boundary,
            *(boundary_name_of(r) for part in parts for r in reductions_in(part)),
        }
        for name, fault in self.domain.group_errors.items():
            if name in used and name in self.domain.boundary_names:
                raise InputError(fault)
            warn_input(f"{fault} The problem does not use it.")

    def _check_tables(self) -> None:
        """Refuse a tabulated function that does not cover the range over which it is needed."""
        inside = (term.value for equation in self.equations for term in equation.terms)
        everywhere = set().union(
            *(part.atoms(Tabulated) for part in (*inside, *self.initial_conditions.values()))
        )
        for table in self.tables:
            for axis, argument in enumerate(reflected(table.args, self.domain)):
                span = self.domain.spans.get(argument.name) if argument.is_Symbol else None
                if span and (table in everywhere or argument.name == "t" or self.domain.is_box):
                    table.lookup.check_range(axis, span.low, span.high)

    def _check_random_inputs(self) -> None:
        used = set(self._equation_inputs).union(*map(names_in, self.initial_conditions.values()))
        for name, declared in self.random.items():
            if self.deformation and set(declared.axes) - {"t"}:
                raise InputError(
                    f"{declared.location} is a random function of place, which needs a fixed "
                    "shape. Write it as a formula of position and of random numbers."
                )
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
                    f"{declared.location} is random, but no equation or initial value depends "
                    "on it."
                )


def _changed(document: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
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
    return result


def _expressions(root: Table) -> Iterator[str]:
    """Yield the text of all that the solution depends on, apart from the domain."""
    yield from texts_in(root.entries.get("equations"))
    for key in ("parameters", "boundary", "contacts", "initial", "final"):
        yield from texts_in(list(root.table(key).entries.values()))


def _json_copy(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy that holds only what a file can, so that a run can store it."""

    def convert(value: object) -> object:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    return dict(json.loads(json.dumps(keys, default=convert)))


def _read_fields(root: Table, data: DataFiles) -> tuple[Scope, tuple[str, ...]]:
    """Return the scope of the coordinates and the fields, and the fields' names."""
    fields = root.texts("fields")
    if not 1 <= len(fields) <= limits.FIELDS:
        raise root.error("fields", f"must name from 1 to the limit of {limits.FIELDS} fields.")
    domain = root.table("domain")
    axes = read_axes(domain, data)
    coordinates = (*axes, "t") if "t" in domain else axes
    names: dict[str, Value] = {name: symbol(name) for name in coordinates}
    names |= {name: names[axis] for axis, name in data.axis_names.by_axis.items()}
    if "dimensions" in domain and len(fields) > 1:
        raise root.error("fields", "must name one field, since the domain has dimensions.")
    names |= {"x": ZERO} if "dimensions" in domain else {}
    for name in fields:
        check_name(name, "fields", fields, Scope(axes, names, spelling=data.axis_names))
        if name in ("trusted", "t") or name in [f"{other}_error" for other in fields]:
            raise InputError(f"fields: '{name}' is a name that kacflow's output needs.")
        names[name] = function(name, coordinates)
    if "dimensions" in domain:
        return VectorScope.of(axes, fields, "t" not in domain), fields
    scope = Scope(axes, names, read_radial_power(domain), fields=fields, spelling=data.axis_names)
    return scope, fields


def _is_backward(root: Table) -> bool:
    if "final" in root and "initial" in root:
        raise InputError("Give either [initial] or [final], and not both.")
    return "final" in root


def _read_equations(root: Table, fields: tuple[str, ...]) -> tuple[Equation, ...]:
    texts = root.texts("equations")
    sources = [Source(text, f"equation {number}") for number, text in enumerate(texts, 1)]
    equations = sum(map(root.scope.equations, sources[: len(fields)]), ())
    if (count := len(equations) + len(sources[len(fields) :])) != len(fields):
        vectors = " A vector equation counts as its components." * (count != len(texts))
        raise root.error(
            "equations", f"must have one for each field: it has {count} for {len(fields)}.{vectors}"
        )
    return equations


def _read_boundary(table: Table, domain: Domain) -> dict[str, tuple[Equation, ...]]:
    if table.entries and not domain.has_boundary:
        kind = "unbounded" if domain.unbounded else "periodic"
        raise InputError(f"boundary cannot be used: every axis is {kind}, so there is none.")
    scope = replace(table.scope, on_boundary=True)
    known = (*domain.boundary_names, "rest")
    result = {}
    for name in table.entries:
        if name not in known and name in domain.group_errors:
            raise InputError(domain.group_errors[name])
        if name not in known and name in domain.region_names:
            raise table.error(
                name, "is a region, and a condition needs a surface. Name one under domain.parts."
            )
        if name not in known:
            advice = suggest(name, map(domain.names.name_of, known))
            raise table.error(name, f"is not a piece of the boundary. {advice}")
        texts = [text for text in table.texts(name) if text.strip() != "none"]
        sources = (Source(text, table.location_of(name)) for text in texts)
        result[name] = sum(map(scope.equations, sources), ())
    return result
