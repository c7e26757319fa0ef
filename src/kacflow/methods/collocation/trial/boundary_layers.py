"""Closed forms with the thin layers that a solution will have, for the network to build on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import collocation as defaults
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.methods.collocation.scales import CharacteristicScales, field_coefficients
from kacflow.models.taylor import expression_jets
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.properties import is_closed_form, is_linear, static_level_sets
from kacflow.problem.forms.strong import residual, space_order
from kacflow.problem.initial import time_order
from kacflow.problem.language.symbolic import (
    ONE,
    TIME,
    Exp,
    Larger,
    level_sets_in,
    names_in,
    symbol,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import boundary_masks
from kacflow.spaces.sampling import PointSet, count_points, select_points, stack_points

_FEW_POINTS = 50  # enough to average a coefficient, or to see that two functions differ


@dataclass(frozen=True, eq=False)
class LayerFeatures:
    """Finds a problem's layers, from points in its interior and on each part of its boundary.

    Each feature that it yields is of order one.
    """

    scales: CharacteristicScales
    interior: PointSet
    boundary: dict[str, PointSet]

    @property
    def problem(self) -> Problem:
        """The problem that was measured."""
        return self.scales.context.problem

    def _distances(self, points: PointSet) -> Iterator[tuple[Expr, PointSet]]:
        """Yield the distance to each side or circle that some of these points lie on, and those."""
        domain = self.problem.domain
        for axis, span in domain.intervals.items():
            sides = ((symbol(axis) - span.low, span.low), (span.high - symbol(axis), span.high))
            for distance, end in sides:
                if (on_side := np.abs(points[axis] - end) < 1e-12 * span.length).any():
                    yield distance, select_points(points, on_side)
        masks = boundary_masks(domain, stack_points(points, domain.axes))[1]
        for curve in domain.region.curves if domain.region else ():
            if curve.centre and (on_circle := masks[min(curve.names)]).any():
                (x, y), radius = curve.centre, math.dist(curve.centre, curve.points[0])
                squared = (symbol("x") - x) ** 2 + (symbol("y") - y) ** 2
                distance = (squared - radius**2) / (2 * radius)
                sign = int(np.sign(np.median(Evaluator(self.interior)(distance))))
                yield distance * sign, select_points(points, on_circle)

    @cached_property
    def diffusivity(self) -> float:
        """The largest median diffusivity among the fields that diffuse, or zero."""
        problem, axis, found = self.problem, self.problem.domain.axes[0], [0.0]
        for field, name in enumerate(problem.fields):
            if (time_order(name, problem.equations), space_order(problem, name, (axis,))) == (1, 2):
                orders = [self.scales.jet_index(axis, 2), self.scales.jet_index("t", 1)]
                coefficients = field_coefficients(self.scales, self.interior, field)
                diffusion, inertia = np.abs(coefficients[:, orders, field]).T
                found.append(float(np.median(diffusion / (inertia + 1e-300))))
        return max(found)

    def boundary_layers(self) -> Iterator[Expr]:
        """Yield a decay and a logarithm at each side where the highest derivative is weak."""
        problem = self.problem
        if not (is_linear(problem) or (problem.domain.steady and len(problem.fields) == 1)):
            return
        for part in self.boundary.values():
            for distance, points in self._distances(part):
                axis = min(names_in(distance))
                thickness = self._layer_thickness(axis, points)
                length = problem.domain.intervals[axis].length
                if 0 < defaults.THIN_LAYER_RATIO * thickness < length:
                    yield Exp(-distance / thickness)
                    yield sympy.log(1 + distance / thickness) / math.log(length / thickness)

    def _layer_thickness(self, axis: str, points: PointSet) -> float:
        """Return the least length at which the first field's highest derivative balances another.

        A pair that gives waves and no decay does not count.
        """
        scales, few = self.scales, select_points(points, slice(_FEW_POINTS))
        highest = space_order(self.problem, self.problem.fields[0], (axis,))
        by_point = field_coefficients(scales, few, 0, offset=defaults.LAYER_STATE_OFFSET)
        coefficients = by_point[..., 0].mean(axis=0)
        leading, thickness = coefficients[scales.jet_index(axis, highest)], math.inf
        for lower in range(highest if highest > 1 else 0):
            other = coefficients[scales.jet_index(axis, lower)]
            if other and (highest - lower != 2 or other * leading < 0):
                thickness = min(thickness, abs(leading / other) ** (1 / (highest - lower)))
        return thickness

    def source_layers(self) -> Iterator[Expr]:
        """Yield each narrow bump and front in the problem's data, and a broader form of it."""
        problem, ratio = self.problem, defaults.THIN_LAYER_RATIO
        data = sympy.Tuple(*problem.terms, *problem.initial_conditions.values())
        parts = data.atoms(Exp, sympy.tanh, sympy.erf, sympy.cosh)
        for part in sorted(parts, key=sympy.default_sort_key):
            if not is_closed_form(argument := part.args[0], problem):
                continue
            values = Evaluator(self.interior)(argument)
            if isinstance(part, Exp):
                if values.max() <= 1e-9 and values.min() < -ratio:
                    yield sympy.log(1 + Larger(argument, -argument)) / math.log(-values.min())
                    yield part
            elif np.ptp(values) > ratio / 2:
                yield sympy.asinh(argument) / math.asinh(np.abs(values).max())
                yield sympy.tanh(argument)

    @cached_property
    def incompatible_boundaries(self) -> list[PointSet]:
        """The parts of the boundary whose conditions switch, or that the initial values break."""
        problem, parts = self.problem, []
        for name, points in self.boundary.items() if not problem.domain.steady else ():
            terms = tuple(map(residual, problem.boundary[name]))
            switches = any(names_in(level) == {"t"} for t in terms for level in level_sets_in(t))
            if switches or (terms and self._initial_values_break(terms, points)):
                parts.append(points)
        return parts

    def _initial_values_break(self, terms: tuple[Expr, ...], points: PointSet) -> bool:
        """Return whether the initial values are closed forms, and fail these conditions."""
        problem, context = self.problem, self.scales.context
        values = [problem.initial[field] for field in problem.fields]
        if not all(is_closed_form(value, problem) for value in values):
            return False
        at_start = select_points(points, slice(defaults.COMPATIBILITY_POINTS))
        at_start["t"] = np.full(count_points(at_start), problem.domain.time.low)
        system = CollocationSystem(context, [ResidualRows(terms, [at_start])])
        latent = np.zeros(context.latents.size)
        sizes = self.scales.row_scales(system, latent, self.scales.typical_jets()[None])
        jets = expression_jets(values, system.points, problem.domain.coordinates, context.orders)
        return not (np.abs(system.values(jets, latent)) <= 1e-7 * sizes).all()

    @cached_property
    def initial_singularities(self) -> list[tuple[Expr, Expr]]:
        """Level sets at whose zeros an initial value jumps or has a kink, each with an envelope.

        The envelope is 1 where the zero counts. It hides the second zero of a periodic seam's sine.
        """
        problem, domain = self.problem, self.problem.domain
        values = list(problem.initial_conditions.values())
        kinks = [part.args[0] - part.args[1] for value in values for part in value.atoms(Larger)]
        levels = static_level_sets(values, domain.axes)
        levels = [*levels, *sorted(kinks, key=sympy.default_sort_key)]
        found = [(level, ONE) for level in levels if is_closed_form(level, problem)]
        closed = [value for value in values if is_closed_form(value, problem)]
        for axis in domain.periodic if closed else ():
            if self._differ_across_seam(closed, axis):
                span = domain.intervals[axis]
                phase = 2 * math.pi * (symbol(axis) - span.low) / span.length
                found.append((sympy.sin(phase), (1 + sympy.cos(phase)) / 2))
        return found[: defaults.MAX_LAYERS]

    def _differ_across_seam(self, values: list[Expr], axis: str) -> bool:
        """Return whether some value, or a derivative, differs between a periodic axis's ends."""
        domain, orders = self.problem.domain, self.scales.context.orders
        span, few = domain.intervals[axis], select_points(self.interior, slice(_FEW_POINTS))
        ends = (few | {axis: np.full(_FEW_POINTS, end)} for end in (span.low, span.high))
        low, high = (expression_jets(values, end, domain.coordinates, orders) for end in ends)
        gaps = np.abs(low - high).max(axis=(0, 2))
        return bool((gaps > 1e-7 * self.scales.typical_jets().max(axis=1)).any())

    def initial_layers(self, start: float) -> Iterator[Expr]:
        """Yield the similarity solutions into which diffusion turns jumps and kinks at `start`."""
        domain = self.problem.domain
        if not self.diffusivity or not (self.incompatible_boundaries or self.initial_singularities):
            return
        age = TIME - start + 1e-9 * domain.time.length
        diffusion_length = sympy.sqrt(4 * self.diffusivity * age)
        root_age = sympy.sqrt(age / domain.time.length)
        yield 2 * root_age - 1
        distances = [d for part in self.incompatible_boundaries for d, _ in self._distances(part)]
        for distance in list(dict.fromkeys(distances))[: defaults.MAX_LAYERS]:
            yield 1 - sympy.erf(distance / diffusion_length)
            yield root_age * Exp(-((distance / diffusion_length) ** 2))
        for level, envelope in self.initial_singularities:
            gradient = sympy.sqrt(sympy.Add(*(level.diff(symbol(a)) ** 2 for a in domain.axes)))
            steepness = float(np.quantile(Evaluator(self.interior)(gradient), 0.9)) or 1
            z = level / steepness / diffusion_length
            kink = diffusion_length * (z * sympy.erf(z) + Exp(-(z**2)) / math.sqrt(math.pi))
            largest = float(np.max(Evaluator(self.interior | {"t": domain.time.high})(kink)))
            yield envelope * sympy.erf(z)
            yield envelope * kink / largest
