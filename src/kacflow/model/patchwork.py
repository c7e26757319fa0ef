"""One solution: a network for each window of time, with what is built in around it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sympy import Expr

from kacflow.cores import on_every_core
from kacflow.model.latent import Latents
from kacflow.model.taylor import jets_of
from kacflow.networks.jets import Index, Orders
from kacflow.networks.mlp import Network
from kacflow.problem.symbolic import symbol
from kacflow.space.evaluate import Evaluator
from kacflow.space.places import Places

_CHUNK = 512  # points at once; one size is compiled, and it stays in the cache
# A GPU would otherwise round the factors of a float32 product to ten bits.
_exact_products = partial(jax.default_matmul_precision, "highest")


@dataclass(frozen=True)
class Trial:
    """Each field is its lift + its factor·network(features), for times up to `end`."""

    coordinates: tuple[str, ...]
    features: tuple[Expr, ...]
    lifts: tuple[Expr, ...]
    factors: tuple[Expr, ...]
    end: float

    def slopes(self, index: Index) -> tuple[Expr, ...]:
        """The features' derivatives of these orders."""
        taken = [
            symbol(name)
            for name, count in zip(self.coordinates, index, strict=True)
            for _ in range(count)
        ]
        return tuple(reduce(Expr.diff, taken, feature) for feature in self.features)


class Probe:
    """A trial function at fixed points, as a function of the weights. It works in float64."""

    def __init__(self, trial: Trial, network: Network, places: Places, orders: Orders) -> None:
        self.network, self.orders = network, orders
        self.features = jets_of(trial.features, places, trial.coordinates, network.needs(orders))
        self.lifts, self.factors = (
            jets_of(part, places, trial.coordinates, orders)
            for part in (trial.lifts, trial.factors)
        )

    def jets(self, weights: np.ndarray) -> np.ndarray:
        """(points, orders, fields)."""
        parts = self._in_chunks(_jets, weights, self.features, self.factors)
        return np.asarray(self.lifts + np.concatenate(list(parts))[: len(self.lifts)])

    def gradients(
        self, weights: np.ndarray, points: np.ndarray, slopes: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Chunks of (points, weights): the gradient of Σ slopes·jets, at each of these points."""
        parts = self._in_chunks(
            _each_gradient, weights, self.features[points], self.factors[points], slopes
        )
        return (part[: len(points) - index * _CHUNK] for index, part in enumerate(parts))

    def gradient(self, weights: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The sum of those, for slopes at every point."""
        return np.asarray(
            sum(self._in_chunks(_gradient, weights, self.features, self.factors, slopes))
        )

    def _in_chunks(
        self, compiled: Any, weights: np.ndarray, *arrays: np.ndarray
    ) -> Iterator[np.ndarray]:
        devices = jax.local_devices()

        def work(first: int) -> np.ndarray:
            parts = [array[first : first + _CHUNK] for array in arrays]
            if lacking := _CHUNK - len(parts[0]):
                parts = [np.pad(part, [(0, lacking), (0, 0), (0, 0)]) for part in parts]
            device = devices[first // _CHUNK % len(devices)]
            with jax.enable_x64(True), jax.default_device(device), _exact_products():
                return np.asarray(compiled(self.network, self.orders, weights, *parts))

        starts = range(0, len(arrays[0]), _CHUNK)
        yield work(0)  # alone, so that it is compiled once
        yield from on_every_core(work, starts[1:])


def _built_in(
    network: Network, orders: Orders, matrices: list[Array], features: Array, factors: Array
) -> Array:
    return jnp.stack(
        orders.product(list(factors), list(network.jets(matrices, features, orders, jnp)))
    )


@partial(jax.jit, static_argnums=(0, 1))
def _jets(
    network: Network, orders: Orders, weights: Array, features: Array, factors: Array
) -> Array:
    matrices = network.matrices(weights)
    return _built_in(
        network, orders, matrices, features.swapaxes(0, 1), factors.swapaxes(0, 1)
    ).swapaxes(0, 1)


@partial(jax.jit, static_argnums=(0, 1))
def _gradient(
    network: Network, orders: Orders, weights: Array, features: Array, factors: Array, slopes: Array
) -> Array:
    return jax.grad(lambda w: jnp.vdot(_jets(network, orders, w, features, factors), slopes))(
        weights
    )


@partial(jax.jit, static_argnums=(0, 1))
def _each_gradient(network: Network, orders: Orders, weights: Array, *arrays: Array) -> Array:
    def at_one(features: Array, factors: Array, slopes: Array) -> Array:
        def pulled(matrices: list[Array]) -> Array:
            return jnp.vdot(_built_in(network, orders, matrices, features, factors), slopes)

        return jnp.concatenate(
            [part.ravel() for part in jax.grad(pulled)(network.matrices(weights))]
        )

    return jax.vmap(at_one)(*arrays)


@dataclass(frozen=True, eq=False)
class Patchwork:
    trials: tuple[Trial, ...]
    network: Network
    weights: np.ndarray  # (windows, weights)
    latents: Latents
    fitted: np.ndarray  # the unknowns' latent values

    def __call__(self, coordinates: Mapping[str, Any], xp: Any = np) -> Any:
        """(*points, fields). With `jax.numpy` it is a pure function."""
        shape = xp.broadcast_shapes(*map(np.shape, coordinates.values()))
        values_only = Orders.including([(0,) * len(self.trials[0].coordinates)])
        result = None
        for trial, weights in reversed(list(zip(self.trials, self.weights, strict=True))):
            time = coordinates.get("t", 0.0)
            evaluate = Evaluator({**coordinates, "t": xp.maximum(time, self._start_of(trial))}, xp)
            parts = (
                trial.lifts,
                trial.factors,
                *map(trial.slopes, self.network.needs(values_only).indices),
            )
            lifts, factors, *features = (
                xp.stack([xp.broadcast_to(evaluate(e), shape) for e in part], axis=-1)
                for part in parts
            )
            matrices = self.network.matrices(weights)
            with _exact_products():
                outputs = self.network.jets(matrices, xp.stack(features), values_only, xp)[0]
            own = lifts + factors * outputs
            result = (
                own
                if result is None
                else xp.where(xp.asarray(time <= trial.end)[..., None], own, result)
            )
        return result

    def _start_of(self, trial: Trial) -> float:
        return max((other.end for other in self.trials if other.end < trial.end), default=-np.inf)

    def jets(self, places: Places, orders: Orders) -> np.ndarray:
        """(points, orders, fields)."""
        times = places.get("t", np.zeros(len(places[self.trials[0].coordinates[0]])))
        windows = np.searchsorted([trial.end for trial in self.trials[:-1]], times)
        result = np.empty((len(times), len(orders), len(self.trials[0].lifts)))
        for window in np.unique(windows):
            own = {name: values[windows == window] for name, values in places.items()}
            result[windows == window] = Probe(self.trials[window], self.network, own, orders).jets(
                self.weights[window]
            )
        return result
