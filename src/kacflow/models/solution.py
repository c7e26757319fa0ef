"""One solution: a network for each window of time, with what is built in around it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sympy import Expr

from kacflow.cores import thread_map
from kacflow.models.taylor import expression_jets
from kacflow.models.unknowns import UnknownsLayout
from kacflow.networks.jets import MultiIndex, MultiIndexSet
from kacflow.networks.mlp import JetNetwork
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import symbol
from kacflow.spaces.sampling import PointSet

_CHUNK_SIZE = 512  # points at once; one size is compiled, and it stays in the cache
# A GPU would otherwise round the factors of a float32 product to ten bits.
_highest_precision = partial(jax.default_matmul_precision, "highest")


@dataclass(frozen=True)
class TrialFunction:
    """Each field is its lift + its factor·network(features), for times up to `end_time`.

    The features, lifts and factors are closed forms in the coordinates. Where a source makes the
    fields singular, they also have the `singular` parts, which may use the unknowns' latent values.
    """

    coordinates: tuple[str, ...]
    features: tuple[Expr, ...]
    lifts: tuple[Expr, ...]
    factors: tuple[Expr, ...]
    end_time: float
    singular: tuple[Expr, ...] = ()

    def feature_derivatives(self, index: MultiIndex) -> tuple[Expr, ...]:
        """Differentiate the features symbolically, by this multi-index."""
        return _derivatives(self.features, self.coordinates, index)


@lru_cache(maxsize=64)
def _derivatives(
    parts: tuple[Expr, ...], coordinates: tuple[str, ...], index: MultiIndex
) -> tuple[Expr, ...]:
    pairs = zip(coordinates, index, strict=True)
    axes = [symbol(name) for name, count in pairs for _ in range(count)]
    return tuple(reduce(Expr.diff, axes, part) for part in parts)


class TrialEvaluator:
    """A trial function at fixed points, as a function of the weights. It works in float64."""

    def __init__(
        self, trial: TrialFunction, network: JetNetwork, points: PointSet, orders: MultiIndexSet
    ) -> None:
        self.network, self.orders = network, orders
        self.features = expression_jets(
            trial.features, points, trial.coordinates, network.input_orders(orders)
        )
        self.lifts, self.factors = (
            expression_jets(part, points, trial.coordinates, orders)
            for part in (trial.lifts, trial.factors)
        )

    def jets(self, weights: np.ndarray) -> np.ndarray:
        """Return the fields' derivatives, (points, orders, fields)."""
        parts = self._map_chunks(_jets, weights, self.features, self.factors)
        return np.asarray(self.lifts + np.concatenate(list(parts))[: len(self.lifts)])

    def pointwise_vjp(
        self, weights: np.ndarray, points: np.ndarray, cotangents: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield chunks of (points, weights): the gradient of Σ cotangents·jets at each point.

        `points` holds indices, which may repeat, and `cotangents` is (points, orders, fields).
        """
        parts = self._map_chunks(
            _pointwise_vjp, weights, self.features[points], self.factors[points], cotangents
        )
        return (part[: len(points) - index * _CHUNK_SIZE] for index, part in enumerate(parts))

    def vjp(self, weights: np.ndarray, cotangents: np.ndarray) -> np.ndarray:
        """Return the gradient (weights,) of Σ cotangents·jets, summed over all the points."""
        parts = self._map_chunks(_vjp, weights, self.features, self.factors, cotangents)
        return np.asarray(sum(parts))

    def _map_chunks(
        self, compiled: Any, weights: np.ndarray, *arrays: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Apply a compiled function to padded chunks of the points, on each device in turn."""
        devices = jax.local_devices()

        def work(first: int) -> np.ndarray:
            parts = [array[first : first + _CHUNK_SIZE] for array in arrays]
            if padding := _CHUNK_SIZE - len(parts[0]):
                parts = [np.pad(part, [(0, padding), (0, 0), (0, 0)]) for part in parts]
            device = devices[first // _CHUNK_SIZE % len(devices)]
            with jax.enable_x64(True), jax.default_device(device), _highest_precision():
                return np.asarray(compiled(self.network, self.orders, weights, *parts))

        starts = range(0, len(arrays[0]), _CHUNK_SIZE)
        yield work(0)  # alone, so that it is compiled once
        yield from thread_map(work, starts[1:])


def _constrained_jets(
    network: JetNetwork,
    orders: MultiIndexSet,
    matrices: list[Array],
    features: Array,
    factors: Array,
) -> Array:
    """Return the jets of factor·network, with the orders on the first axis."""
    outputs = network.jets(matrices, features, orders, jnp)
    return jnp.stack(orders.product(list(factors), list(outputs)))


@partial(jax.jit, static_argnums=(0, 1))
def _jets(
    network: JetNetwork, orders: MultiIndexSet, weights: Array, features: Array, factors: Array
) -> Array:
    features, factors = features.swapaxes(0, 1), factors.swapaxes(0, 1)
    jets = _constrained_jets(network, orders, network.unflatten(weights), features, factors)
    return jets.swapaxes(0, 1)


@partial(jax.jit, static_argnums=(0, 1))
def _vjp(
    network: JetNetwork,
    orders: MultiIndexSet,
    weights: Array,
    features: Array,
    factors: Array,
    cotangents: Array,
) -> Array:
    def projected(weights: Array) -> Array:
        return jnp.vdot(_jets(network, orders, weights, features, factors), cotangents)

    return jax.grad(projected)(weights)


@partial(jax.jit, static_argnums=(0, 1))
def _pointwise_vjp(
    network: JetNetwork, orders: MultiIndexSet, weights: Array, *arrays: Array
) -> Array:
    def at_one(features: Array, factors: Array, cotangents: Array) -> Array:
        def projected(matrices: list[Array]) -> Array:
            jets = _constrained_jets(network, orders, matrices, features, factors)
            return jnp.vdot(jets, cotangents)

        gradients = jax.grad(projected)(network.unflatten(weights))
        return jnp.concatenate([gradient.ravel() for gradient in gradients])

    return jax.vmap(at_one)(*arrays)


@dataclass(frozen=True, eq=False)
class TimeWindowedSolution:
    """A trained solution: one trial function, and its weights, for each window of time."""

    trial_functions: tuple[TrialFunction, ...]
    network: JetNetwork
    weights: np.ndarray  # (windows, weights)
    unknowns: UnknownsLayout
    unknown_values: np.ndarray  # the unknowns' latent values

    def __call__(self, coordinates: Mapping[str, Any], xp: Any = np) -> Any:
        """Return the fields (*points, fields), at coordinates that broadcast against each other.

        With `jax.numpy` it is a pure function.
        """
        shape = xp.broadcast_shapes(*map(np.shape, coordinates.values()))
        values_only = MultiIndexSet.closure([(0,) * len(self.trial_functions[0].coordinates)])
        time, result = coordinates.get("t", 0.0), None
        for trial, weights in reversed(list(zip(self.trial_functions, self.weights, strict=True))):
            # A window's features may have no value before it starts, nor a derivative as it does.
            clipped = xp.where(time <= self._start_time(trial), trial.end_time, time)
            evaluate = Evaluator({**coordinates, "t": clipped}, xp)
            parts = (
                trial.lifts,
                trial.factors,
                *map(trial.feature_derivatives, self.network.input_orders(values_only).indices),
            )
            lifts, factors, *features = (
                xp.stack([xp.broadcast_to(evaluate(e), shape) for e in part], axis=-1)
                for part in parts
            )
            matrices = self.network.unflatten(weights)
            with _highest_precision():
                outputs = self.network.jets(matrices, xp.stack(features), values_only, xp)[0]
            fields = lifts + factors * outputs
            if result is not None:
                fields = xp.where(xp.asarray(time <= trial.end_time)[..., None], fields, result)
            result = fields
        if singular := self.trial_functions[0].singular:
            result = result + self.closed_forms(singular, coordinates, xp)
        return result

    def closed_forms(self, parts: Sequence[Expr], points: Mapping[str, Any], xp: Any = np) -> Any:
        """Return (*points, parts): expressions of the coordinates and the latent values."""
        numbers = {n: self.unknown_values[u.offset] for n, u in self.unknowns.by_name.items()}
        evaluate = Evaluator(numbers | dict(points), xp)
        shape = xp.broadcast_shapes(*map(np.shape, points.values()))
        return xp.stack([xp.broadcast_to(evaluate(part), shape) for part in parts], axis=-1)

    def singular_jets(self, points: PointSet, orders: MultiIndexSet) -> np.ndarray:
        """Return the derivatives that `jets` leaves out, which broadcast against it."""
        trial = self.trial_functions[0]
        if not trial.singular:
            return np.zeros(())
        parts = (_derivatives(trial.singular, trial.coordinates, each) for each in orders.indices)
        return np.stack([self.closed_forms(each, points) for each in parts], axis=1)

    def _start_time(self, trial: TrialFunction) -> float:
        ends = (other.end_time for other in self.trial_functions)
        return max((end for end in ends if end < trial.end_time), default=-np.inf)

    def jets(self, points: PointSet, orders: MultiIndexSet) -> np.ndarray:
        """Return the fields' derivatives (points, orders, fields), less any singular parts.

        They are in float64.
        """
        times = points.get("t", np.zeros(len(points[self.trial_functions[0].coordinates[0]])))
        windows = np.searchsorted([trial.end_time for trial in self.trial_functions[:-1]], times)
        result = np.empty((len(times), len(orders), len(self.trial_functions[0].lifts)))
        for window in np.unique(windows):
            within = windows == window
            chosen = {name: values[within] for name, values in points.items()}
            evaluator = TrialEvaluator(self.trial_functions[window], self.network, chosen, orders)
            result[within] = evaluator.jets(self.weights[window])
        return result
