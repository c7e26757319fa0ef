"""Building the sampler of a linear problem: its process and its rules, from its expressions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import jax.numpy as jnp
import numpy as np
import sympy
from jax import Array
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.domain import Domain
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.conditions import DirichletBC, FluxBC, boundary_conditions
from kacflow.problem.forms.flux import check_uncoupled, flux_forms
from kacflow.problem.forms.properties import is_affine
from kacflow.problem.language import symbolic
from kacflow.problem.language.symbolic import ZERO, names_in, normal, symbol
from kacflow.problem.problem import Problem
from kacflow.problem.regions import InRegion
from kacflow.spaces.boundary import in_boundary_part
from kacflow.stochastic.boundaries import (
    Absorb,
    BrownianBridge,
    Condition,
    Contact,
    Periodic,
    RadialSymmetry,
    Reflect,
    Robin,
)
from kacflow.stochastic.distance import SignedDistance, signed_distance
from kacflow.stochastic.interfaces import MaterialInterface
from kacflow.stochastic.particles import Rule
from kacflow.stochastic.process import Coefficients, LevyJumps
from kacflow.stochastic.sampler import Sampler


@dataclass(frozen=True, eq=False)
class Generator:
    """The expressions of a process's `Coefficients`, each divided by the capacity."""

    capacity: Expr
    diffusivity: tuple[Expr, ...]
    drift: tuple[Expr, ...]
    reaction: Expr
    source: Expr
    jumps: tuple[tuple[Expr, Expr], ...]  # a rate, and alpha
    interfaces: tuple[Expr, ...]  # level sets, at whose zeros the material jumps


@lru_cache(maxsize=32)
def generator_of(problem: Problem) -> Generator:
    """Read the generator from the equation. Raise `InputError` if particles cannot solve it."""
    _check_supported(problem)
    (form,) = flux_forms(problem)
    unknown, gradient = problem.field_function(form.field), problem.gradient(form.field)
    diagonal = [row[index] for index, row in enumerate(form.conductivity)]
    # A steady state is the same whatever the speed of the clock.
    capacity = sympy.Add(*diagonal) if problem.domain.steady else form.capacity
    drift = (
        symbolic.partial_derivative(form.source, derivative) + k.diff(symbol(axis))
        for derivative, k, axis in zip(gradient, diagonal, problem.domain.axes, strict=True)
    )
    levels = {
        -level if level.could_extract_minus_sign() else level
        for coefficient in (form.capacity, *diagonal)
        for level in symbolic.level_sets_in(coefficient)
        if names_in(level) & set(problem.domain.axes)
    }
    return Generator(
        capacity=capacity,
        diffusivity=tuple(k / capacity for k in diagonal),
        drift=tuple(component / capacity for component in drift),
        reaction=symbolic.partial_derivative(form.source, unknown) / capacity,
        source=form.source.xreplace(dict.fromkeys((*gradient, unknown), ZERO)) / capacity,
        jumps=tuple((-weight / capacity, alpha) for weight, alpha in form.fractional_terms),
        interfaces=tuple(sorted(levels, key=sympy.default_sort_key)),
    )


def check_geometry(problem: Problem) -> None:
    """Raise `InputError` for a delta, a shape that varies, a 3D part, regions or contacts."""
    stated = (*problem.terms, *problem.initial_conditions.values())
    if problem.sources:
        raise InputError("Particles would miss a source with delta. The finite elements take one.")
    if problem.deformation:
        raise InputError("Particles need one shape, and here the shape is an input.")
    if problem.domain.part:
        raise InputError("Particles need a box or a shape in the plane, and this is a 3D part.")
    if problem.contacts or any(part.has(InRegion) for part in stated):
        raise InputError("Particles cannot follow values by region, or contacts.")


def _check_supported(problem: Problem) -> None:
    check_geometry(problem)
    check_uncoupled(problem, "A method with particles")
    form, *others = flux_forms(problem)
    off_diagonal = (
        k for i, row in enumerate(form.conductivity) for j, k in enumerate(row) if i != j
    )
    rates = [weight / (form.capacity or 1) for weight, _ in form.fractional_terms]
    powers = [alpha for _, alpha in form.fractional_terms if alpha.is_Number]
    requirements = {
        "a single field": not others,
        "a linear equation and linear boundary conditions": all(
            is_affine(term, problem.fields) for term in problem.terms
        ),
        "coefficients that are expressions, not random functions": not (
            problem.coefficients or problem.time_inputs
        ),
        "no mixed derivatives": all(k == 0 for k in off_diagonal),
        "a drift that does not jump": all(part == 0 for part in form.advective_flux),
        "Lévy flights with constant rates": all(
            names_in(rate) <= set(problem.scalar_inputs) for rate in rates
        ),
        "a fractional power from 0 to 2": all(0 < alpha <= 2 for alpha in powers),
    }
    for requirement, is_met in requirements.items():
        if not is_met:
            raise InputError(f"Particles need {requirement}.")


@dataclass(frozen=True, eq=False)
class _EquationProcess:
    """A problem's process and boundary conditions, for one value of each scalar input."""

    problem: Problem
    parameters: dict[str, Array]

    def coefficients(self, time: Array, points: Array) -> Coefficients:
        generator, evaluate = generator_of(self.problem), self._evaluator(time, points)
        diffuses = any(k != 0 for k in generator.diffusivity)
        return Coefficients(
            drift=self.vector(generator.drift, time, points),
            diffusivity=self.vector(generator.diffusivity, time, points) if diffuses else None,
            jumps=tuple(LevyJumps(*map(evaluate, jumps)) for jumps in generator.jumps),
            reaction=evaluate(generator.reaction),
            source=evaluate(generator.source),
        )

    def conditions(
        self, distance: SignedDistance, contact: Contact
    ) -> Iterator[tuple[Array, Condition]]:
        """Yield each entry of [boundary] and where it holds, with `rest` first."""
        problem, domain = self.problem, self.problem.domain
        outward = zip(domain.axes, -contact.inward_normal.T, strict=True)
        normals = {normal(axis).name: component for axis, component in outward}
        evaluate = self._evaluator(contact.time, contact.point, **normals)
        entries = sorted(boundary_conditions(problem).items(), key=lambda item: item[0] != "rest")
        for name, (condition,) in entries:
            if name in domain.parts:
                holds = in_boundary_part(domain.parts[name], domain, evaluate)
            else:
                named = [name == "rest" or name in names for names in distance.names]
                holds = jnp.array(named)[contact.piece]
            yield holds, self._evaluate_condition(condition, evaluate)

    def scalar(self, expression: Expr, time: Array, points: Array) -> Array:
        """Return (M,): an expression at the points."""
        return jnp.broadcast_to(self._evaluator(time, points)(expression), len(points))

    def vector(self, components: Sequence[Expr], time: Array, points: Array) -> Array:
        """Return (M, axes): a vector of expressions at the points."""
        evaluate = self._evaluator(time, points)
        return jnp.stack([jnp.broadcast_to(evaluate(c), len(points)) for c in components], axis=1)

    def _evaluate_condition(
        self, condition: DirichletBC | FluxBC | None, evaluate: Evaluator
    ) -> Condition:
        if condition is None:
            return Reflect()
        if isinstance(condition, DirichletBC):
            return Absorb(evaluate(condition.value))
        unknown = self.problem.field_function(self.problem.fields[0])
        derivative = condition.normal_derivative(self.problem.domain.axes)
        flux = evaluate(derivative.xreplace({unknown: ZERO}))
        rate = -symbolic.partial_derivative(derivative, unknown)
        return Reflect(flux) if rate == 0 else Robin(flux, evaluate(rate))

    def _evaluator(self, time: Array, points: Array, **more: Array) -> Evaluator:
        coordinates = dict(zip(self.problem.domain.axes, points.T, strict=True))
        return Evaluator(self.parameters | coordinates | more | {"t": time}, jnp)


def sampler_of(problem: Problem, parameters: dict[str, Array]) -> Sampler:
    """Return the sampler of a linear problem, given the value of each of its scalar inputs."""
    domain, generator = problem.domain, generator_of(problem)
    process, size = _EquationProcess(problem, parameters), max(domain.lengths)
    rules: list[Rule] = [RadialSymmetry(domain.radial_power)] if domain.radial_power else []
    for level in generator.interfaces:
        interface = MaterialInterface(
            level=partial(process.scalar, level),
            level_gradient=partial(process.vector, [level.diff(symbol(a)) for a in domain.axes]),
            diffusivity=partial(process.vector, generator.diffusivity),
            capacity=partial(process.scalar, generator.capacity),
            size=size,
        )
        rules.append(interface)
    if domain.has_boundary:
        distance = signed_distance(domain.geometry, size)
        rules.append(BrownianBridge(distance, partial(process.conditions, distance)))
    return Sampler(process, (*rules, *periodic_rules(domain)))


def periodic_rules(domain: Domain) -> tuple[Periodic, ...]:
    """Return the rule for a domain's periodic axes, or none if it has no such axis."""
    is_periodic = np.isin(domain.axes, domain.periodic)
    return (Periodic(domain.bounds, is_periodic),) if domain.periodic else ()
