"""Activation functions with their derivatives of every order, as jets need them."""

from collections.abc import Callable
from typing import Any

from numpy.polynomial import Polynomial

from kacflow.networks.jets import MultiIndexSet


def tanh_derivatives(value: Any, degree: int, xp: Any) -> list[Any]:
    """Return tanh and its derivatives up to `degree`, each as a polynomial in tanh."""
    derivatives, polynomial = [xp.tanh(value)], Polynomial([0, 1])
    for _ in range(degree):
        polynomial = polynomial.deriv() * Polynomial([1, 0, -1])
        derivatives.append(
            sum(float(c) * derivatives[0] ** n for n, c in enumerate(polynomial.coef) if c)
        )
    return derivatives


def _sine_derivatives(value: Any, degree: int, xp: Any) -> list[Any]:
    sine, cosine = xp.sin(value), xp.cos(value) if degree else 0
    return [(sine, cosine, -sine, -cosine)[k % 4] for k in range(degree + 1)]


def _swish_derivatives(value: Any, degree: int, xp: Any) -> list[Any]:
    """Differentiate z·σ(z) by Leibniz's rule, with σ(z) = (1 + tanh(z/2))/2."""
    halved = tanh_derivatives(value / 2, degree, xp)
    sigmoid = [((k == 0) + each) / 2 ** (k + 1) for k, each in enumerate(halved)]
    return [value * each + (k * sigmoid[k - 1] if k else 0) for k, each in enumerate(sigmoid)]


def _relu_derivatives(value: Any, degree: int, xp: Any) -> list[Any]:
    """Return the derivatives away from the kink. From the second on, they miss a Dirac mass."""
    slope = (value > 0).astype(value.dtype)
    return [slope * value, slope, *[xp.zeros_like(value)] * (degree - 1)][: degree + 1]


def averaged_relu_slope(
    jets: Any, features: Any, orders: MultiIndexSet, width: float, xp: Any
) -> Any:
    """Return ReLU's slope (..., neurons), averaged over a distance of about `width`.

    The distance is measured in the network's features, so no scaling of the weights changes it.
    `jets` are the neurons' (orders, ..., neurons), and `features` the network's inputs' jets.
    """
    steepness = sum(
        jets[row] ** 2 / (xp.sum(features[row] ** 2, axis=-1, keepdims=True) + 1e-30)
        for row, index in enumerate(orders.indices)
        if sum(index) == 1
    )
    return (1 + xp.tanh(jets[0] / (width * xp.sqrt(steepness + 1e-20)))) / 2


# Each maps values, a degree and `numpy` or `jax.numpy` to the derivatives of order 0 to `degree`.
ACTIVATIONS: dict[str, Callable[[Any, int, Any], list[Any]]] = {
    "tanh": tanh_derivatives,
    "sine": _sine_derivatives,
    "swish": _swish_derivatives,
    "relu": _relu_derivatives,
}
