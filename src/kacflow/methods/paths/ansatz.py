"""The form of the solution in many dimensions, which takes its initial and boundary values exactly.

Kinks and jumps in the data are smoothed over the distance that paths have spread, as diffusion
smooths them. A boundary gets layers of several widths. The network weighs these versions.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import paths as defaults
from kacflow.errors import InputError
from kacflow.methods.paths.features import few_coordinates, find_features
from kacflow.methods.paths.smoothing import is_smooth, level_of, smooth, varies
from kacflow.models.feature_solution import features_in
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.forms.parabolic import ELAPSED, ParabolicForm
from kacflow.problem.language import vector_calculus as calculus
from kacflow.problem.language.symbolic import ONE, ZERO, Exp, Larger, symbol
from kacflow.problem.language.vectors import (
    FIELD,
    GRADIENT,
    POSITION,
    ComponentProduct,
    contract,
    leaf,
    length_of,
    quantities_in,
    substitute,
    total,
    uses_field,
)
from kacflow.spaces.queries import Queries, QueryEvaluator


@dataclass(frozen=True, eq=False)
class Ansatz:
    """The base, the basis and the inputs of a `FeatureSolution`, as expressions.

    Attributes:
        form: The equation and its data.
        starts: Queries like those that users ask.
        visited: A place on a path from each. In a hypercube, that is another query.
    """

    form: ParabolicForm
    starts: Queries
    visited: Queries

    @cached_property
    def base(self) -> Expr:
        """A smooth function that has the initial and the boundary values."""
        base = self._data(0, 0)
        if not np.isfinite(self._at(self.visited).scalar(base)).all():
            raise InputError(
                "The initial, final or boundary value is not a finite real number at every place "
                "that the paths reach. That is all of space if the domain is unbounded, and else "
                "the whole hypercube."
            )
        return base

    @cached_property
    def basis(self) -> tuple[Expr, ...]:
        """Functions that vanish wherever the solution is given."""
        variants = [self._data(*choice) - self.base for choice in ((1, 0), (2, 0), (0, 1), (0, 2))]
        if self.form.domain.steady:
            envelopes = self._steady_layers
        else:
            layers = self._layers or [ONE]
            envelopes = [onset * layers[0] for onset in self._onsets]
            envelopes += [self._onsets[0] * layer for layer in (*layers[1:], *self._steady_layers)]
        leading = self._standardised([self.base, self._source])
        others = self._standardised([*self._features[0], *self._moments])
        products = [envelope * factor for envelope in envelopes for factor in (ONE, *leading)]
        products += [envelopes[0] * factor for factor in others]
        evaluate = self._at(self.visited)
        candidates = dict.fromkeys([*variants, *products])
        return tuple(each for each in candidates if np.abs(evaluate.scalar(each)).max() > 1e-20)

    @cached_property
    def inputs(self) -> tuple[Expr, ...]:
        """The network's inputs: the features, the data's own scalars, time and the parameters."""
        inputs = [*self._features[0], self.base, self._source, *self._layers, *self._steady_layers]
        for level in self._scalar_levels:
            if POSITION in quantities_in(level):
                widths = (self._width(level, factor) for factor in defaults.KINK_WIDTHS[::2])
                smoothed = self._smooth(level)
                inputs += [smoothed, *(sympy.tanh(smoothed / (2 * width)) for width in widths)]
            else:  # a switch in time leaves a kink in the solution
                inputs.append(Larger(level, ZERO))
        if not self.form.domain.steady:
            inputs += [*self._onsets, sympy.log(self._time + min(defaults.ONSET_TIMES) / 10)]
            if not is_smooth(self.form.initial) or not self.form.domain.unbounded:
                inputs.append(self._root_time)
        for name, declared in self.form.problem.random.items():
            assert isinstance(declared.family, Uniform | Normal)
            inputs.append(sympy.log(symbol(name)) if declared.family.logarithmic else symbol(name))
        position = total(self._position, self.form.dimensions)
        inputs += [] if features_in(tuple(inputs)) else [position]
        return tuple(filter(self._is_informative, dict.fromkeys(inputs)))

    @property
    def is_closed(self) -> bool:
        """Whether the true solution is a function of the features."""
        return self._features[1] and (
            self.form.domain.unbounded or bool(few_coordinates(self.form))
        )

    @cached_property
    def _features(self) -> tuple[list[Expr], bool]:
        form = self.form
        data = (
            []
            if form.initial is None
            else [self._smooth(form.initial, f) for f in defaults.KINK_WIDTHS]
        )
        data += [] if form.boundary is None else map(self._boundary, defaults.KINK_WIDTHS)
        terms = features_in((self._smooth(self._without_gradient),))
        found = (*features_in(tuple(data)), *terms)
        seeds = tuple(f for f in dict.fromkeys(found) if is_smooth(f) and not uses_field(f))
        sizes = (np.abs(self._at(self.visited).scalar(seed)).max() for seed in seeds)
        if any(size > defaults.MAX_FEATURE_SIZE for size in sizes):
            raise InputError(
                "A sum or a product over x is too large for single precision. Rescale x, or write "
                "a product with sum(log(x))."
            )
        if form.boundary is not None and few_coordinates(form):
            return list(dict.fromkeys([*seeds, *few_coordinates(form)])), True
        return find_features(form, seeds, self.visited, self._smooth)

    @cached_property
    def _moments(self) -> list[Expr]:
        """Sums of smooth bumps of each component, where the features do not suffice.

        They span any smooth sum over the components, which is often most of what is missing.
        """
        if self._features[1] or few_coordinates(self.form):
            return []
        centres = np.quantile(self.visited.points, np.linspace(0.02, 0.98, defaults.MOMENTS))
        widths = 1.5 * np.gradient(centres)
        bumps = (
            Exp(-(((self._position - c) / w) ** 2)) for c, w in zip(centres, widths, strict=True)
        )
        return [total(bump, self.form.dimensions) for bump in bumps]

    def _data(self, kinks: int, layer: int) -> Expr:
        """Return the data, with these of the widths for their kinks and for the boundary layer."""
        form, factor = self.form, defaults.KINK_WIDTHS[kinks]
        if form.boundary is None:
            return self._smooth(form.initial, factor)
        boundary = self._boundary(factor)
        if form.initial is None:
            return boundary
        at_start = substitute(boundary, lambda part: ZERO if part == ELAPSED else part)
        excess = self._smooth(form.initial, factor) - at_start
        return boundary + excess * (ONE if self._is_compatible else self._layers[layer])

    def _boundary(self, factor: float) -> Expr:
        """Return the boundary value, smoothed inside the hypercube and not on it."""
        depth = self._steady_layers[defaults.STEADY_LAYERS // 2] + 1e-6

        def width(level: Expr) -> Expr:
            return factor * float(np.std(self._at(self.starts)(level)) or 1) / 2 * depth

        return smooth(self.form.boundary, width)

    @cached_property
    def _is_compatible(self) -> bool:
        """Whether the initial value is smooth, and is the boundary value where they meet."""
        points, rows = self.starts.points.copy(), np.arange(len(self.starts.points))
        points[rows, rows // 2 % self.form.dimensions] = self.form.domain.bounds[0, rows // 7 % 2]
        on_boundary = self._at(self.starts._replace(points=points, elapsed=0 * self.starts.elapsed))
        gap = on_boundary.scalar(self.form.initial) - on_boundary.scalar(self.form.boundary)
        size = np.std(self._at(self.starts).scalar(self.form.initial))
        return is_smooth(self.form.initial) and bool(np.abs(gap).max() <= 1e-9 * size)

    @cached_property
    def _position(self) -> Expr:
        return leaf(POSITION, range(self.form.dimensions))

    def _layer(self, width: Expr) -> Expr:
        """Return a function that rises from zero on the boundary to one, over about this width."""
        low, high = self.form.domain.side
        depth = (self._position - low) * (high - self._position) / (high - low)
        return contract(ComponentProduct, sympy.erf(depth / width), self.form.dimensions)

    @cached_property
    def _layers(self) -> list[Expr]:
        """Layers that grow with time, as those of the heat equation do."""
        if self.form.domain.unbounded or self.form.domain.steady:
            return []
        diffusivity = float(np.median(self._at(self.starts).vector(self.form.diffusivity)))
        spread = (
            np.sqrt(2 * diffusivity * self.form.domain.time.length) or self.form.domain.lengths[0]
        )
        # Past the cube's own size a layer would only shrink, and vanish in many dimensions.
        limit = self.form.domain.lengths[0] / 4
        widths = (factor * spread * self._root_time for factor in defaults.LAYER_WIDTHS)
        return [self._layer(limit * sympy.tanh(width / limit)) for width in widths]

    @cached_property
    def _steady_layers(self) -> list[Expr]:
        if self.form.domain.unbounded:
            return []
        length, dimensions = self.form.domain.lengths[0], self.form.dimensions
        fractions = np.geomspace(0.2, min(0.2 / dimensions, 0.03), defaults.STEADY_LAYERS)
        return [self._layer(float(length * fraction)) for fraction in fractions]

    @cached_property
    def _time(self) -> Expr:
        return ELAPSED / self.form.domain.time.length

    @cached_property
    def _root_time(self) -> Expr:
        return sympy.sqrt(self._time + defaults.START_SMOOTHING)

    @cached_property
    def _onsets(self) -> list[Expr]:
        """Functions of time that start from zero."""
        return [self._time, *(1 - Exp(-self._time / time) for time in defaults.ONSET_TIMES)]

    @cached_property
    def _without_gradient(self) -> Expr:
        return calculus.apply(self.form.lower_order, ZERO, GRADIENT)

    @cached_property
    def _source(self) -> Expr:
        """The terms that have no field in them, smoothed. Zero if that cannot be done."""
        source = substitute(self._without_gradient, lambda part: ZERO if part == FIELD else part)
        if source.has(sympy.zoo, sympy.nan, sympy.oo, sympy.I):
            return ZERO
        smoothed = self._smooth(source)
        return smoothed if is_smooth(smoothed) and self._is_informative(smoothed) else ZERO

    @cached_property
    def _scalar_levels(self) -> list[Expr]:
        """The scalars at whose zeros the initial value or a coefficient has a kink or a jump."""
        if self.form.domain.steady:
            return []
        expressions = (self.form.initial, self.form.lower_order, self.form.second_order)
        levels = (level_of(part) for each in expressions for part in sympy.preorder_traversal(each))
        return [
            level
            for level in dict.fromkeys(levels)
            if level is not None and varies(level) and not uses_field(level)
            if not length_of(level) and is_smooth(self._smooth(level))
        ]

    def _smooth(self, expression: Expr, factor: float = defaults.KINK_WIDTHS[0]) -> Expr:
        return smooth(expression, partial(self._width, factor=factor))

    def _width(self, level: Expr, factor: float) -> Expr:
        """Return a kink's width: `factor` times how far its level moves in the elapsed time."""
        if uses_field(level):
            return ONE
        before, after = (self._at(queries)(level) for queries in (self.starts, self.visited))
        if self.form.domain.steady:
            return factor * float(np.std(before) or 1) / 4 * ONE
        duration = np.abs(self.starts.elapsed - self.visited.elapsed)[:, None] + 1e-300
        moves = np.abs(after - before) * np.sqrt(self.form.domain.time.length / duration)
        spread = 1.5 * np.nanmedian(moves) or np.nanmean(moves) or 1
        return factor * float(spread) * self._root_time

    def _standardised(self, expressions: list[Expr]) -> list[Expr]:
        evaluate = self._at(self.visited)
        chosen = [each for each in expressions if POSITION in quantities_in(each)]
        return [
            (each - float(np.median(values))) / float(values.std())
            for each, values in zip(chosen, map(evaluate.scalar, chosen), strict=True)
            if self._is_informative(each)
        ]

    def _is_informative(self, expression: Expr) -> bool:
        values = self._at(self.visited).scalar(expression)
        return bool(np.isfinite(values).all() and values.std() > 1e-6 * np.abs(values).mean())

    def _at(self, queries: Queries) -> QueryEvaluator:
        return QueryEvaluator(tuple(self.form.problem.random), queries, np)
