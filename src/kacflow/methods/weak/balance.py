"""A steady scalar equation in weak form: ∫ flux·∇v + sink·v + ∮ loss·v = 0, for every test v."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation import plan as collocation
from kacflow.methods.collocation.rows import Collocation, Language, Rows
from kacflow.methods.collocation.squares import NetworkSquares
from kacflow.methods.collocation.statement import Statement, statement_of
from kacflow.model.patchwork import Probe, Trial
from kacflow.networks.mlp import Network
from kacflow.problem.conditions import Flux, Held, conditions
from kacflow.problem.flux import flux_forms
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import normal
from kacflow.problem.traits import needs_elements
from kacflow.solvers.family import check_family
from kacflow.space.choice import space_of
from kacflow.space.elements import Elements, Quadrature
from kacflow.space.evaluate import Evaluator, key_of
from kacflow.space.features import find_features
from kacflow.space.grid import largest
from kacflow.space.inputs import Inputs
from kacflow.space.places import Places
from kacflow.space.walls import conditions_at


def check_weak(problem: Problem) -> None:
    collocation.check(problem)
    domain = problem.domain
    for wrong, what in (
        (not domain.steady, "a steady problem"),
        (len(problem.fields) > 1, "one field"),
        (problem.observations, "a problem with no observations"),
        (not needs_elements(problem), "a domain with a wall"),
    ):
        if wrong:
            raise InputError(f"A weak form here needs {what}. Use --method pinn.")
    if problem.settings.conditions == "augmented-lagrangian":
        raise InputError("An augmented Lagrangian needs fixed points. Use --method pinn.")
    try:
        check_family(problem)
    except InputError as fault:
        raise InputError(
            f"It has no weak form of second order. {fault} Use --method pinn."
        ) from None
    Balance(statement_of(problem)).elements(1)  # no mesh may be fine enough for its features


@dataclass(frozen=True, eq=False)
class Rule:
    """Quadrature inside, and on the walls under each key of `[boundary]`."""

    interior: Quadrature
    walls: dict[str, Quadrature]
    seams: Quadrature  # the facets that are no wall

    @classmethod
    def of(cls, problem: Problem, interior: Quadrature, boundary: Quadrature) -> "Rule":
        walled, named = conditions_at(problem, boundary.centres())
        return cls(
            interior,
            {name: boundary[on] for name, on in named.items() if on.any()},
            boundary[~walled],
        )


def places_of(part: Quadrature) -> Places:
    return {name: values.ravel() for name, values in part.places.items()}


@dataclass(frozen=True, eq=False)
class Balance:
    statement: Statement

    @property
    def problem(self) -> Problem:
        return self.statement.problem

    @property
    def unknown(self) -> Expr:
        return self.problem.unknown(self.problem.fields[0])

    @property
    def gradient(self) -> tuple[Expr, ...]:
        return self.problem.gradient(self.problem.fields[0])

    @cached_property
    def language(self) -> Language:
        """With no derivative above the first."""
        whole = self.statement.language
        return Language.of(self.problem, whole.latents, (), whole.rule)

    def at_a_level(self, expression: Expr, places: Places, offset: float = 0.0) -> np.ndarray:
        """For a field that is this many amplitudes above its shift, and about as steep."""
        sizes = self.statement.sizes
        values: dict[object, float] = {
            key_of(self.unknown): sizes.shifts[0] + offset * sizes.amplitudes[0]
        }
        values |= {
            slope: offset * sizes.amplitudes[0] * (1 + i) / self.length
            for i, slope in enumerate(self.gradient)
        }
        return np.asarray(
            Evaluator({**values, **places})(expression) + 0 * places[self.problem.domain.axes[0]]
        )

    @cached_property
    def _signed_conductivity(self) -> float:
        trace = sympy.Matrix(flux_forms(self.problem)[0].conductivity).trace()
        return float(np.median(self.at_a_level(trace, self.statement.inside))) / len(self.gradient)

    @cached_property
    def conductivity(self) -> sympy.Matrix:
        """Everything is divided by its typical size, so that this is about 1."""
        return sympy.Matrix(flux_forms(self.problem)[0].conductivity) / self._signed_conductivity

    @cached_property
    def carried(self) -> sympy.Matrix:
        return sympy.Matrix(flux_forms(self.problem)[0].carried) / self._signed_conductivity

    @property
    def flux(self) -> tuple[Expr, ...]:
        return tuple(self.conductivity @ sympy.Matrix(self.gradient) + self.carried)

    @property
    def sink(self) -> Expr:
        return -flux_forms(self.problem)[0].source / self._signed_conductivity

    @cached_property
    def held(self) -> dict[str, Expr]:
        own = {name: conditions(self.problem)[name][0] for name in self.statement.walls}
        return {
            name: condition.value for name, condition in own.items() if isinstance(condition, Held)
        }

    @cached_property
    def losses(self) -> dict[str, Expr]:
        axes = self.problem.domain.axes
        outward = sympy.Matrix(list(map(normal, axes)))
        return {
            name: -outward.dot(self.conductivity @ outward) * condition.outward_slope(axes)
            - outward.dot(self.carried)
            for name in self.statement.walls
            if isinstance(condition := conditions(self.problem)[name][0], Flux)
        }

    @property
    def length(self) -> float:
        return float(1 / np.linalg.norm(self.statement.sizes.wavenumbers))

    @cached_property
    def energy(self) -> float:
        """Its typical size."""
        volume = self.elements(100).interior.weights.sum()
        return float(volume * (self.statement.sizes.amplitudes[0] / self.length) ** 2)

    def physical(self, norm: float) -> float:
        """An energy norm, from a share of the typical one."""
        return norm * (self.energy * abs(self._signed_conductivity)) ** 0.5

    def elements(self, nodes: float) -> Elements:
        """With about so many nodes, or more if the problem's features need them."""
        space, domain = space_of(self.problem), self.problem.domain
        sides = np.clip(
            np.array(domain.lengths) / np.exp(np.mean(np.log(domain.lengths))), 0.4, 2.5
        )
        wanted = (
            np.array([nodes])
            if space.dimensions < len(sides)
            else nodes ** (1 / len(sides)) * sides
        )
        noticing = find_features(Inputs(self.problem, 1, {})).shape
        return space.elements(
            space.fit(largest(tuple(np.ceil(wanted).astype(int).tolist()), noticing))
        )

    def penalties(self, rule: Rule, stiffness: float) -> list[Rows]:
        """A held value, as a wall that conducts this many times better than the inside."""
        scale = stiffness / self.length / self.energy
        return [
            Rows((self.unknown - value,), [places_of(part)], np.sqrt(scale * part.weights.ravel()))
            for name, value in self.held.items()
            if (part := rule.walls.get(name))
        ]

    def squares(self, sets: list[Rows], trial: Trial, network: Network) -> NetworkSquares:
        rows = Collocation(self.language, sets)
        probe = Probe(trial, network, rows.places, self.language.orders)
        free = np.full(network.count, np.inf)
        return NetworkSquares(rows, probe, np.zeros((0, network.count)), np.array([-free, free]))
