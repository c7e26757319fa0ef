"""The outputs of one trained solution, at any points: in NumPy, or as a pure JAX function."""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sympy import Derivative, Expr, Float

from kacflow.methods.collocation.compiler import multi_index
from kacflow.methods.collocation.removable_singularities import with_limits
from kacflow.models.solution import TimeWindowedSolution
from kacflow.networks.jets import MultiIndex, MultiIndexSet
from kacflow.numerics.bsplines import BSplineBasis
from kacflow.numerics.peaks import maximum
from kacflow.problem.evaluate import Evaluator, key_of
from kacflow.problem.language.symbolic import (
    At,
    Called,
    Maximum,
    Reduction,
    base_operand,
    expand_derivatives,
    quantities,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.sampling import PointSet

_CHUNK_POINTS = 2**16


class SolutionOutputs:
    """Evaluates a problem's `[outputs]` from a network's derivatives, and any fitted unknowns.

    NumPy takes the derivatives from the network's jets, in float64. JAX takes them by nested
    forward differentiation, in its current precision.
    """

    def __init__(
        self,
        problem: Problem,
        solution: TimeWindowedSolution,
        quadrature: Callable[[Expr], tuple[PointSet, np.ndarray]],
        constants: Mapping[str, float] | None = None,
    ) -> None:
        """`quadrature` gives the points and weights of a reduction, such as an integral.

        `constants` has the values of any outputs that are known already.
        """
        self._problem, self._solution, self._quadrature = problem, solution, quadrature
        substitutions, coordinates = solution.unknowns.substitutions(), problem.domain.coordinates
        self._expressions = {
            name: with_limits(expand_derivatives(output, substitutions), problem.domain)
            for name, output in problem.outputs.items()
        } | {name: Float(value) for name, value in (constants or {}).items()}
        derivatives = set().union(*(e.atoms(Derivative) for e in self._expressions.values()))
        orders = [multi_index(d, coordinates) for d in derivatives if d.expr.name in problem.fields]
        self._orders = MultiIndexSet.closure([(0,) * len(coordinates), *orders])
        self._steady_reduction = cache(self._reduce_on_host)

    def __call__(self, name: str, points: Mapping[str, Any], xp: Any = np) -> Any:
        """Evaluate one output, at coordinates that broadcast."""
        return self._evaluate(self._expressions[name], points, xp)

    def _evaluate(self, expression: Expr, points: Mapping[str, Any], xp: Any) -> Any:
        solution, fields = self._solution, self._problem.fields
        values: dict[Any, Any] = dict(points)
        for name, unknown in solution.unknowns.by_name.items():
            if not unknown.coordinates:
                values[name] = solution.unknown_values[unknown.offset]
        derivative = cache(self._derivatives_at(points, xp))
        for part in quantities(expression):
            if isinstance(part, Reduction):
                value = self._reduction(part, points.get("t"), xp)
            elif (name := getattr(base_operand(part), "name", "")) in fields:
                orders = multi_index(part, self._problem.domain.coordinates)
                value = derivative(orders)[..., fields.index(name)]
            else:
                value = self._unknown_function(part, points, xp)
            values[key_of(part)] = value
        return xp.broadcast_to(Evaluator(values, xp)(expression), _shape_of(points))

    def _derivatives_at(self, points: Mapping[str, Any], xp: Any) -> Callable[[MultiIndex], Any]:
        """Return the function that gives a derivative of the fields there, (*points, fields)."""
        names, shape = self._problem.domain.coordinates, _shape_of(points)

        @cache
        def jets() -> np.ndarray:
            flat = {name: np.broadcast_to(points[name], shape).ravel() for name in names}
            singular = self._solution.singular_jets(flat, self._orders)
            return np.asarray(self._solution.jets(flat, self._orders) + singular)

        def from_jets(orders: MultiIndex) -> np.ndarray:
            return jets()[:, self._orders.indices.index(orders)].reshape(*shape, -1)

        def by_differentiation(orders: MultiIndex) -> Array:
            function = partial(self._solution, xp=jnp)
            for name, order in zip(names, orders, strict=True):
                for _ in range(order):
                    function = partial(_partial_derivative, function, name)
            return function({name: jnp.asarray(points[name], float) for name in names})

        return from_jets if xp is np else by_differentiation

    def _unknown_function(self, part: Expr, points: Mapping[str, Any], xp: Any) -> Any:
        """Evaluate an unknown function, or a derivative of it."""
        called, *arguments = part.args if isinstance(part, Called) else (part,)
        unknown = self._solution.unknowns.by_name[base_operand(called).name]
        arguments = arguments or base_operand(part).args
        orders = multi_index(called, unknown.coordinates)
        values = self._solution.unknown_values[unknown.indices].reshape(unknown.shape)
        evaluate = Evaluator(points, xp)
        if unknown.network:
            return unknown.network(values, list(map(evaluate, arguments)), orders, xp)
        bases = [
            _spline_basis(splines, evaluate(argument), order, xp)
            for splines, argument, order in zip(unknown.splines, arguments, orders, strict=True)
        ]
        axes = "ijkl"[: len(bases)]
        return xp.einsum(f"{','.join(f'...{axis}' for axis in axes)},{axes}->...", *bases, values)

    def _reduction(self, reduction: Expr, times: Any, xp: Any) -> Any:
        """Evaluate a reduction once for each distinct time, since each takes many points."""
        if times is None:
            return self._steady_reduction(reduction)
        if xp is not np:
            reduce = partial(self._reduce, reduction, xp=jnp)
            if isinstance(reduction, At) or all(size == 1 for size in times.shape):
                return reduce(times)
            return _map_distinct(reduce, times)
        distinct, inverse = np.unique(times, return_inverse=True)
        size = max(1, _CHUNK_POINTS // len(self._quadrature(reduction)[1]))
        chunks = (distinct[first : first + size] for first in range(0, len(distinct), size))
        values = np.concatenate([self._reduce(reduction, chunk, np) for chunk in chunks])
        return values[inverse].reshape(np.shape(times))

    def _reduce_on_host(self, reduction: Expr) -> np.float64:
        with jax.ensure_compile_time_eval():  # it is a constant, even if first asked for under jit
            return np.float64(self._reduce(reduction, None, np))

    def _reduce(self, reduction: Expr, times: Any, xp: Any) -> Any:
        points, weights = self._quadrature(reduction)
        points = {name: values.reshape(-1) for name, values in points.items()}
        if times is not None:
            points["t"] = times[..., None]
        values = self._evaluate(reduction.args[0], points, xp)
        if isinstance(reduction, Maximum):
            return maximum(values, -1, xp)
        return xp.sum(values * weights.reshape(-1), axis=-1)


def _shape_of(points: Mapping[str, Any]) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*map(np.shape, points.values()))


def _partial_derivative(function: Callable[..., Any], name: str, points: dict[str, Array]) -> Array:
    """Differentiate a pointwise function of coordinates along one of them."""
    along = points[name]
    return jax.jvp(lambda x: function(points | {name: x}), (along,), (jnp.ones_like(along),))[1]


def _spline_basis(splines: BSplineBasis, x: Any, order: int, xp: Any) -> Any:
    """Return (*x.shape, splines): their derivatives, from Taylor's series in each cell."""
    starts = splines.breakpoints[:-1]
    x = xp.clip(x, starts[0], splines.breakpoints[-1])
    cells = xp.searchsorted(starts, x, side="right") - 1
    offsets = (x - xp.asarray(starts)[cells])[..., None]
    basis = xp.zeros((*np.shape(x), splines.count))
    for power in range(splines.degree + 1 - order):
        coefficients = splines.design_matrix(starts, order + power) / math.factorial(power)
        basis = basis + xp.asarray(coefficients)[cells] * offsets**power
    return basis


def _map_distinct(function: Callable[[Array], Array], values: Array) -> Array:
    """Apply a costly scalar function to each entry, and reuse the result for equal entries."""

    @jax.custom_jvp
    def mapped(flat: Array) -> Array:
        def step(last: tuple[Array, Array], value: Array) -> tuple[Any, Array]:
            result = jax.lax.cond(value == last[0], lambda _: last[1], function, value)
            return (value, result), result

        order, nan = jnp.argsort(flat), jnp.full((), jnp.nan, flat.dtype)
        return jnp.zeros_like(flat).at[order].set(jax.lax.scan(step, (nan, nan), flat[order])[1])

    def derivative(value: Array) -> Array:
        return jax.jvp(function, (value,), (jnp.ones_like(value),))[1]

    # A reused result would otherwise pass its gradient to the entry that it was computed for.
    mapped.defjvps(lambda tangent, _, flat: tangent * _map_distinct(derivative, flat))
    return mapped(values.ravel()).reshape(values.shape)
