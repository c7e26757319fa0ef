"""The problem: what a user states, parsed and checked."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Final

from sympy import Expr

from kacflow.engine.cad import GeneratedMesh
from kacflow.errors import InputError
from kacflow.problem.backward import reflected, reflected_values
from kacflow.problem.checks import check_parts, field_values
from kacflow.problem.contacts import read_contacts
from kacflow.problem.coordinates import read_axis_names, with_own_axes
from kacflow.problem.data import SHARED_KEYS, DataFiles
from kacflow.problem.documents import read_document, referenced_files
from kacflow.problem.entries import Table
from kacflow.problem.experiments import (
    choose_experiment,
    joint_data,
    joint_unknowns,
    read_experiments,
)
from kacflow.problem.initial import read_initial
from kacflow.problem.language.expressions import Equation
from kacflow.problem.language.symbolic import ZERO, function, names_in, normal, symbol
from kacflow.problem.observations import ObservationSeries, read_observations
from kacflow.problem.outputs import read_outputs
from kacflow.problem.parameters import Declarations, read_parameters
from kacflow.problem.reading import (
    changed_document,
    is_backward,
    json_copy,
    read_boundary,
    read_equations,
    read_fields,
    stated_texts,
)
from kacflow.problem.settings import read_settings
from kacflow.problem.sources import Support, supports_in
from kacflow.problem.tabulated import Tabulated
from kacflow.problem.unknowns import with_spans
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
    "experiments",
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
        in_experiments: Whether it is one of several experiments, which may fit its unknowns.
        **keys: `fields`, `equations` and `domain`, and any of `parameters`, `boundary`, `contacts`,
            `initial`, `final`, `observations`, `experiments`, `outputs`, `training`, `encoding`
            and `time_origin`.

    Attributes:
        folder: The folder from which the problem's relative paths start.
        document: A copy of the keys, in plain lists, dictionaries, numbers and text.
        scope: What the coordinates, the fields and the parameters mean in an expression.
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
        experiments: The problem of each experiment, by name. Where there are any, `unknowns` has
            them all, those of one experiment as `EXPERIMENT.NAME`, and `observations` is empty.
            The other attributes that differ between experiments are the first one's.
        settings: The `[training]` table.
        data: The contents of the data files that the problem uses, for a run to embed.
        files: The absolute path of every file that the problem reads. No result may replace one.

    Raises:
        InputError: If a key, an expression or a data file is not valid. The message names it.
    """

    @in_users_words
    def __init__(
        self,
        folder: str | Path = ".",
        generated: GeneratedMesh | None = None,
        in_experiments: bool = False,
        /,
        **keys: Any,
    ) -> None:
        self.folder: Final = Path(folder)
        self.document: Final = json_copy(keys)
        names = read_axis_names(self.document)
        root = Table(with_own_axes(self.document, names))
        root.check_keys(_KEYS)
        self.experiments: Final[dict[str, Problem]] = read_experiments(
            Table(self.document),
            self.folder,
            lambda document, first: Problem(
                folder, first.data.generated if first else generated, True, **document
            ),
        )
        if self.experiments:
            self._join_experiments(root)
            return
        self.data: Final[DataFiles] = DataFiles(
            self.folder, root, generated=generated, axis_names=names
        )
        scope, fields = read_fields(root, self.data)
        declared = Declarations(fields, self.data)
        parameters = replace(root, scope=scope).table("parameters")
        shape = root.table("domain")
        scope, domain = read_parameters(
            parameters,
            declared,
            shape,
            lambda early: read_varying_domain(
                replace(shape, scope=early), declared, [*stated_texts(root)]
            ),
        )
        root = replace(root, scope=scope)

        self.scope: Final = scope
        self.fields: Final = fields
        self.domain: Final = domain
        self.equations: Final = reflected(read_equations(root, fields), domain)
        self.boundary: Final[dict[str, tuple[Equation, ...]]] = reflected(
            read_boundary(root.table("boundary"), domain), domain
        )
        contacts = read_contacts(root.table("contacts"), domain, declared)
        self.contacts: Final = reflected(contacts, domain)
        self.is_backward: Final = is_backward(root)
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
        self.observations: Final = reflected(
            self._read_observations(root, declared.unknowns), domain
        )
        self.unknowns: Final = {
            name: with_spans(unknown, domain.ranges, partial(field_values, self))
            for name, unknown in sorted(declared.unknowns.items())
        }
        self.settings: Final = reflected(read_settings(root.table("training"), fields), domain)
        check_parts(self, in_experiments)
        named = [self.folder / name for _, name in referenced_files(self.document)]
        self.files: tuple[Path, ...] = ()
        self.add_files([*named, *(path for path, _ in self.data.training_files())])

    def _join_experiments(self, root: Table) -> None:
        """Take the first experiment's attributes, but for those that belong to them all."""
        experiments = self.experiments.values()
        joint = {
            "data": joint_data(root, self.folder, self.experiments),
            "unknowns": joint_unknowns(root, self.experiments),
            "observations": (),
            "random": {name: value for one in experiments for name, value in one.random.items()},
        }
        vars(self).update(vars(next(iter(experiments))) | vars(self) | joint)
        self.add_files(path for one in experiments for path in one.files)

    def experiment(self, name: str | None = None) -> "Problem":
        """Return one experiment as a problem by itself. The name may be left out if there is one.

        Raises:
            InputError: If there is no such experiment, or it has an unknown that it cannot fit.
        """
        chosen = self.experiments[choose_experiment(name, self.experiments)]
        return chosen.with_changes({}).add_files(self.files)

    def alone(self) -> "Problem":
        """Return this problem or its only experiment, or raise `InputError` if it has several."""
        return self.experiment() if self.experiments else self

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
        return cls(folder, **changed_document(document, changes or {})).add_files([file])

    def with_changes(self, changes: Mapping[str, Any]) -> "Problem":
        """Return a new problem, with dotted keys such as `parameters.kappa` set to new values.

        Raises:
            InputError: If the result is not valid, or has a new parameter that nothing uses.
        """
        document = changed_document(self.document, changes)
        return type(self)(self.folder, self.data.generated, **document).add_files(self.files)

    def with_outputs(self, outputs: Mapping[str, Expr]) -> "Problem":
        """Return a copy with further outputs, in the user's time. Its `document` lacks them."""
        other = copy.copy(self)
        vars(other).pop("tables", None)
        vars(other)["outputs"] = self.outputs | reflected(dict(outputs), self.domain)
        return other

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
    def sources(self) -> tuple[Support, ...]:
        """Where the terms with a factor `delta` act."""
        return supports_in(self)

    @cached_property
    def coefficients(self) -> tuple[str, ...]:
        """The random functions of space that the equations and their conditions use."""
        return tuple(
            name for name in self.equation_inputs if self.random[name].axes not in ((), ("t",))
        )

    @cached_property
    def time_inputs(self) -> tuple[str, ...]:
        """The random functions of time."""
        return tuple(name for name in self.equation_inputs if self.random[name].axes == ("t",))

    @cached_property
    def scalar_inputs(self) -> tuple[str, ...]:
        """The random numbers that the equations, their conditions and the shape use."""
        return tuple(name for name in self.equation_inputs if not self.random[name].axes)

    def initial_inputs(self, field: str) -> tuple[str, ...]:
        """Return the random inputs that are in this field's initial value, and in no equation."""
        used = names_in(self.initial[field])
        return tuple(n for n in self.random if n in used and n not in self.equation_inputs)

    @cached_property
    def equation_inputs(self) -> tuple[str, ...]:
        """The random inputs that the equations, their conditions and the shape use."""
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

    @property
    def used_names(self) -> set[str]:
        """The names that the equations, the conditions and the observations depend on."""
        observed = (series.expression for series in self.observations)
        parts = (*self.terms, *self.initial_conditions.values(), *observed)
        return set().union(*map(names_in, parts))

    def _read_observations(
        self, root: Table, unknowns: Iterable[str]
    ) -> tuple[ObservationSeries, ...]:
        if "observations" not in root:
            return ()
        outputs = reflected(self.outputs, self.domain)  # as they were written
        scope = replace(root.scope, names={**root.scope.names, **outputs})
        measurable = (*self.fields, *self.outputs, *sorted(unknowns))
        return read_observations(
            replace(root, scope=scope).table("observations"),
            self.domain.coordinates,
            measurable,
            self.data,
        )
