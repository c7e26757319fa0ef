"""Closed forms with the thin layers that a solution will have, for the network to build on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.methods.collocation.scales import CharacteristicScales, field_coefficients
from kacflow.models.taylor import expression_jets
from kacflow.problem.forms.properties import is_closed_form, is_linear, static_level_sets
from kacflow.problem.forms.strong import residual, space_order
from kacflow.problem.initial import time_order
from kacflow.problem.language.symbolic import TIME, Exp, Larger, level_sets_in, names_in, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import boundary_masks
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.sampling import PointSet, count_points, select_points, stack_points

_THIN_LAYER_RATIO = 40  # a layer is thin if so many fit across the domain
_MAX_LAYERS = 8


@dataclass(frozen=True, eq=False)
class LayerFeatures:
    scales: CharacteristicScales
    interior: PointSet
    boundary: dict[str, PointSet]

    @property
    def problem(self) -> Problem:
        return self.scales.context.problem

    def _distances(self, places: PointSet) -> Iterator[tuple[Expr, PointSet]]:
        """To each side or circle that some of these points lie on; and those points."""
        domain = self.problem.domain
        on = boundary_masks(domain, stack_points(places, domain.axes))[1]
        for axis, span in domain.intervals.items():
            for distance, end in (
                (symbol(axis) - span.low, span.low),
                (span.high - symbol(axis), span.high),
            ):
                if (flat := np.abs(places[axis] - end) < 1e-12 * span.length).any():
                    yield distance, select_points(places, flat)
        for curve in domain.region.curves if domain.region else ():
            if curve.centre and (near := on[min(curve.names)]).any():
                squared = sympy.Add(
                    *((symbol(a) - c) ** 2 for a, c in zip("xy", curve.centre, strict=True))
                )
                radius = math.dist(curve.centre, curve.points[0])
                distance = (squared - radius**2) / (2 * radius)
                yield (
                    distance * int(np.sign(np.median(Evaluator(self.interior)(distance)))),
                    select_points(places, near),
                )

    @cached_property
    def diffusivity(self) -> float:
        """The largest among the fields that diffuse, or zero."""
        problem, found = self.problem, [0.0]
        for field, name in enumerate(problem.fields):
            axis = problem.domain.axes[0]
            if (
                time_order(name, problem.equations) == 1
                and space_order(problem, name, (axis,)) == 2
            ):
                slots = [self.scales.jet_index(axis, 2), self.scales.jet_index("t", 1)]
                diffusion, inertia = np.abs(
                    field_coefficients(self.scales, self.interior, field)[:, slots, field]
                ).T
                found.append(float(np.median(diffusion / (inertia + 1e-300))))
        return max(found)

    def boundary_layers(self) -> Iterator[Expr]:
        """Where the highest derivative has a small coefficient."""
        problem, sizes = self.problem, self.scales
        for places in self.boundary.values():
            for distance, own in self._distances(places):
                axis = min(names_in(distance))
                highest = space_order(problem, problem.fields[0], (axis,))
                thickness = math.inf
                coefficients = field_coefficients(
                    sizes, select_points(own, slice(50)), 0, offset=0.3
                )[..., 0].mean(axis=0)
                leading = coefficients[sizes.jet_index(axis, highest)]
                for lower in range(highest if highest > 1 else 0):
                    other = coefficients[sizes.jet_index(axis, lower)]
                    if other and (highest - lower != 2 or other * leading < 0):
                        thickness = min(thickness, abs(leading / other) ** (1 / (highest - lower)))
                length = problem.domain.intervals[axis].length
                if 0 < _THIN_LAYER_RATIO * thickness < length and (
                    is_linear(problem) or (problem.domain.steady and len(problem.fields) == 1)
                ):
                    yield Exp(-distance / thickness)
                    yield sympy.log(1 + distance / thickness) / math.log(length / thickness)

    def source_layers(self) -> Iterator[Expr]:
        """Narrow bumps and fronts in the problem's own expressions."""
        problem = self.problem
        parts = set().union(
            *(
                e.atoms(Exp, sympy.tanh, sympy.erf, sympy.cosh)
                for e in (*problem.terms, *problem.initial_conditions.values())
            )
        )
        for part in sorted(parts, key=sympy.default_sort_key):
            if is_closed_form(argument := part.args[0], problem):
                values = Evaluator(self.interior)(argument)
                if (
                    isinstance(part, Exp)
                    and values.max() <= 1e-9
                    and values.min() < -_THIN_LAYER_RATIO
                ):
                    yield sympy.log(1 + Larger(argument, -argument)) / math.log(-values.min())
                    yield part
                elif not isinstance(part, Exp) and np.ptp(values) > _THIN_LAYER_RATIO / 2:
                    yield sympy.asinh(argument) / math.asinh(np.abs(values).max())
                    yield sympy.tanh(argument)

    @cached_property
    def incompatible_boundaries(self) -> list[PointSet]:
        """Those whose conditions the initial values break, or that switch later on."""
        problem, language = self.problem, self.scales.context
        values = [problem.initial[field] for field in problem.fields]
        known = all(is_closed_form(value, problem) for value in values)
        result = []
        for name, places in self.boundary.items() if not problem.domain.steady else ():
            if terms := tuple(map(residual, problem.boundary[name])):
                at_start = select_points(places, slice(200))
                at_start["t"] = np.full(count_points(at_start), problem.domain.time.low)
                rows = CollocationSystem(language, [ResidualRows(terms, [at_start])])
                latent = np.zeros(language.latents.size)
                size = self.scales.row_scales(rows, latent, self.scales.typical_jets()[None])
                jets = (
                    expression_jets(
                        values, rows.points, problem.domain.coordinates, language.orders
                    )
                    if known
                    else None
                )
                broken = (
                    jets is not None
                    and not (np.abs(rows.values(jets, latent)) <= 1e-7 * size).all()
                )
                if broken or any(
                    names_in(level) == {"t"} for term in terms for level in level_sets_in(term)
                ):
                    result.append(places)
        return result

    @cached_property
    def initial_singularities(self) -> list[tuple[Expr, Expr]]:
        """Levels at whose zeros an initial value jumps or bends, each with where that counts."""
        problem, domain, one = self.problem, self.problem.domain, sympy.Integer(1)
        values = list(problem.initial_conditions.values())
        bends = [part.args[0] - part.args[1] for value in values for part in value.atoms(Larger)]
        levels = [
            *static_level_sets(values, domain.axes),
            *sorted(bends, key=sympy.default_sort_key),
        ]
        result = [(level, one) for level in levels if is_closed_form(level, problem)]
        smooth = [value for value in values if is_closed_form(value, problem)]
        for axis in domain.periodic if smooth else ():
            span, few = domain.intervals[axis], select_points(self.interior, slice(50))
            ends = [
                expression_jets(
                    smooth,
                    few | {axis: np.full(50, end)},
                    domain.coordinates,
                    self.scales.context.orders,
                )
                for end in (span.low, span.high)
            ]
            if (
                np.abs(ends[0] - ends[1]).max(axis=(0, 2))
                > 1e-7 * self.scales.typical_jets().max(axis=1)
            ).any():
                phase = 2 * math.pi * (symbol(axis) - span.low) / span.length
                result.append((sympy.sin(phase), (1 + sympy.cos(phase)) / 2))
        return result[:_MAX_LAYERS]

    def initial_layers(self, start: float) -> Iterator[Expr]:
        """What diffusion makes of a shock at this time."""
        domain = self.problem.domain
        if not self.diffusivity or not (self.incompatible_boundaries or self.initial_singularities):
            return
        age = TIME - start + 1e-9 * domain.time.length
        reach = sympy.sqrt(4 * self.diffusivity * age)
        yield 2 * sympy.sqrt(age / domain.time.length) - 1
        distances = [
            distance
            for places in self.incompatible_boundaries
            for distance, _ in self._distances(places)
        ]
        for distance in list(dict.fromkeys(distances))[:_MAX_LAYERS]:
            yield 1 - sympy.erf(distance / reach)
            yield sympy.sqrt(age / domain.time.length) * Exp(-((distance / reach) ** 2))
        for level, envelope in self.initial_singularities:
            steepness = sympy.sqrt(
                sympy.Add(*(level.diff(symbol(axis)) ** 2 for axis in domain.axes))
            )
            across = (
                level / (float(np.quantile(Evaluator(self.interior)(steepness), 0.9)) or 1) / reach
            )
            ramp = reach * (across * sympy.erf(across) + Exp(-(across**2)) / math.sqrt(math.pi))
            yield envelope * sympy.erf(across)
            yield (
                envelope
                * ramp
                / float(np.max(Evaluator(self.interior | {"t": domain.time.high})(ramp)))
            )
