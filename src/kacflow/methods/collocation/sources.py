"""Concentrated sources in one solution. None is smoothed, which would change the problem.

A source that divides the domain at a known place is an interface, across which the flux jumps by
its strength. Any other has its singular part subtracted, and the network fits the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import sources as defaults
from kacflow.errors import InputError
from kacflow.methods.collocation.compiler import CompiledResidual
from kacflow.methods.collocation.residuals import ResidualContext
from kacflow.methods.collocation.singular_parts import FrozenSource
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.properties import static_level_sets
from kacflow.problem.forms.strong import flux_across, residual
from kacflow.problem.language.expressions import Equation
from kacflow.problem.language.symbolic import (
    ZERO,
    Delta,
    Mean,
    Step,
    Total,
    boundary_name_of,
    derivative_order,
    expand_derivatives,
    names_in,
    normal,
    partial_derivative,
    symbol,
)
from kacflow.problem.problem import Problem
from kacflow.problem.sources import Support, strengths, without_sources
from kacflow.spaces.choice import meshfree_discretisation
from kacflow.spaces.quadrature import Quadrature
from kacflow.spaces.sampling import PointSet, count_points, sample_level_set
from kacflow.spaces.source_rules import fixed_source_rules


@lru_cache(maxsize=8)
def sheet_levels(problem: Problem) -> tuple[Expr, ...]:
    """Return the level-set functions of the sources that are interfaces."""
    domain, rng = problem.domain, np.random.default_rng(0)
    sheets = (each for each in problem.sources if each.is_sheet and not each.is_on_axis(domain))
    levels = static_level_sets([Step(*each.levels) for each in sheets], domain.coordinates)
    wraps = {*domain.periodic}
    return tuple(
        level
        for level in levels
        if not names_in(level) & wraps and count_points(sample_level_set(domain, level, 64, rng))
    )


def flux_with_sources(equation: Equation, problem: Problem) -> Expr:
    """Return the equation's normal flux, plus what cancels its jump at each sheet."""
    flux, spans = flux_across(equation, problem), problem.domain.spans
    for (level, *others), strength in strengths(residual(equation)).items():
        if not others and level in sheet_levels(problem):
            if flux == 0:
                raise InputError(
                    f"{Support((level,))} makes a field of first order jump, which one solution "
                    "cannot. Add diffusion, or start the domain there with that value."
                )
            slopes = {name: level.diff(symbol(name)) for name in spans}
            squared = sympy.Add(*(slope**2 for slope in slopes.values()))
            reach = sympy.Add(*((slopes[name] * span.length) ** 2 for name, span in spans.items()))
            along = sympy.Add(*(slope * normal(name) for name, slope in slopes.items()))
            is_here = Step(defaults.ON_SOURCE**2 * reach - level**2)
            flux += is_here * strength * (Step(level) - sympy.Rational(1, 2)) * along / squared
    return flux


def spread_out(term: Expr, problem: Problem, points: PointSet) -> Expr:
    """Return a term with its sources spread over the domain, which gives a field of their size."""
    guesses = {name: np.float64(unknown.guess) for name, unknown in problem.unknowns.items()}
    total, evaluate = without_sources(term), Evaluator(points | guesses)
    for levels, strength in strengths(term).items():
        if Support(levels).is_on_axis(problem.domain):
            strength = strength.xreplace({symbol("x"): sympy.Float(problem.domain.lengths[0] / 2)})
        total += strength / float(np.prod([np.ptp(evaluate(level)) for level in levels]))
    return total


def _frozen_sources(problem: Problem) -> Iterator[FrozenSource]:
    discretisation = meshfree_discretisation(problem)
    rules = fixed_source_rules(problem, discretisation.elements(discretisation.coarsest_shape))
    for equation in problem.equations:
        for levels, strength in strengths(residual(equation)).items():
            if len(levels) > 1 or levels[0] not in sheet_levels(problem):
                yield FrozenSource(problem, Support(levels), equation, levels, strength)
    for piece, conditions in problem.boundary.items():
        for condition in map(residual, conditions):
            for levels, strength in strengths(condition).items():
                support = Support(levels, piece)
                source = FrozenSource(problem, support, problem.equations[0], levels, strength)
                yield _from_condition(source, condition, rules.get(support.region))


def _from_condition(source: FrozenSource, condition: Expr, rule: Quadrature | None) -> FrozenSource:
    """Return a source in a flux condition as the same one in the equation, on the wall's plane."""
    problem, axes = source.problem, source.problem.domain.axes
    if rule is None or len(problem.fields) > 1:
        raise source.refusal("in a condition, unless it is at a known place and on one field")
    normals = np.array([rule.columns[normal(axis).name][:, 0] for axis in axes]).T.round(9)
    if np.ptp(normals, axis=0).any() or (len(normals) > 1 and len(source.levels) + 1 == len(axes)):
        raise source.refusal("in a condition, unless it is one point, or a line on a flat wall")
    outward = {normal(a): sympy.Float(n) for a, n in zip(axes, normals[0], strict=True)}
    gradient = problem.gradient(problem.fields[0])
    fluxes = (expand_derivatives(flux_across(source.equation, problem)), without_sources(condition))
    own, stated = (
        sympy.Add(
            *(n * partial_derivative(flux, g) for n, g in zip(outward, gradient, strict=True))
        )
        for flux in fluxes
    )
    if own.xreplace(outward) == 0 or stated.xreplace(outward) == 0:
        raise source.refusal("in a condition, unless the equation is of second order")
    centre = [float(rule.columns[axis][0, 0]) for axis in axes]
    plane = sum(
        float(n) * (symbol(a) - c) for a, n, c in zip(axes, normals[0], centre, strict=True)
    )
    strength = (-source.strength * own / stated).xreplace(outward)
    return replace(source, levels=(*source.levels, plane), strength=strength)


def _check_outputs(problem: Problem) -> None:
    """Refuse an integral of a flux over a piece on which part of that flux is concentrated."""
    loaded = {support.piece for support in problem.sources if support.piece}
    for name, output in problem.outputs.items() if loaded else ():
        for integral in output.atoms(Total, Mean):
            piece = boundary_name_of(integral)
            is_loaded = piece in loaded or (piece and piece not in problem.boundary)
            if is_loaded and derivative_order(integral.args[0], set(problem.fields)) > 0:
                raise InputError(
                    f"outputs.{name} integrates a derivative over '{piece}', and one solution "
                    "would miss the flux that delta puts at one place on the boundary. Name a key "
                    "of [boundary] that has no delta, or use `kacflow simulate`."
                )


@dataclass(frozen=True)
class SingularParts:
    """What is subtracted from the fields.

    Attributes:
        by_field: Closed forms in the coordinates and the unknown numbers. It is empty if all are 0.
        features: Functions of the distance from each source at a known place, for the network.
    """

    by_field: tuple[Expr, ...] = ()
    features: tuple[Expr, ...] = ()


@lru_cache(maxsize=8)
def singular_parts(problem: Problem) -> SingularParts:
    """Return those of all the sources that are no interfaces.

    Raises:
        InputError: If one is not known, or the settings cannot take it.
    """
    if not problem.sources:
        return SingularParts()
    settings, sources = problem.settings, list(_frozen_sources(problem))
    if settings.network not in (None, "mlp") or settings.derivative_weight:
        raise InputError("A source with delta needs the network mlp, and no derivative_weight.")
    if not sources:
        return SingularParts()
    if (settings.conditions or "").startswith("exact"):
        raise InputError(
            f"Beside {sources[0].support}, no condition can be built in. Leave out "
            "training.conditions."
        )
    _check_outputs(problem)
    parts = [source.parts() for source in sources]
    features = dict.fromkeys(source.feature() for source in sources)
    known = [each for each in features if not names_in(each) & set(problem.unknowns)]
    return SingularParts(
        tuple(sympy.Add(*(part.get(field, ZERO) for part in parts)) for field in problem.fields),
        tuple(known[: defaults.MAX_FEATURES]),
    )


@dataclass(frozen=True, eq=False)
class _SubtractedContext(ResidualContext):
    """A context in which the jets are those of the fields less their `singular` parts."""

    singular: tuple[Expr, ...]

    @cached_property
    def _substitutions(self) -> dict[Expr, Expr]:
        latents, problem = self.latents.substitutions(), self.problem
        pairs = zip(map(problem.field_function, problem.fields), self.singular, strict=False)
        return latents | {u: u + part.xreplace(latents) for u, part in pairs}

    def compile(self, term: Expr, points: PointSet) -> CompiledResidual:
        """Compile a term as it is away from the sources."""
        return super().compile(without_sources(term) if term.has(Delta) else term, points)


def subtracting(context: ResidualContext, singular: tuple[Expr, ...]) -> ResidualContext:
    """Return the context for the fields less these parts. With no source, it is unchanged."""
    if not context.problem.sources:
        return context
    return _SubtractedContext(
        singular=singular, **{f.name: getattr(context, f.name) for f in fields(context)}
    )
