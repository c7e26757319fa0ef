"""Jets, and the networks that carry them, against SymPy and JAX's own differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy

from kacflow.networks.jets import MultiIndexSet, add_jets
from kacflow.networks.mlp import Mlp
from kacflow.networks.separable import SeparableNetwork
from kacflow.networks.solenoidal import DivergenceFreeNetwork
from kacflow.networks.subdomains import SubdomainNetwork

X, Y = sympy.symbols("x y")
POINT = np.array([0.3, -0.7])


def symbolic_jet(expression, orders):
    derivatives = (expression.diff(X, i, Y, j) for i, j in orders.indices)
    return [float(d.xreplace({X: POINT[0], Y: POINT[1]})) if d != 0 else None for d in derivatives]


def coordinate_jets(orders, point):
    units = [tuple(row) for row in np.eye(len(point), dtype=int)]
    return np.array([point, *([index == unit for unit in units] for index in orders.indices[1:])])


def random_matrices(network):
    return network.unflatten(0.5 * np.random.default_rng(0).standard_normal(network.num_weights))


def forward(mlp, matrices, values):
    for depth, matrix in enumerate(matrices[: len(mlp.sizes) - 1]):
        if depth:
            slope = 1 + 5 * matrices[-1][0, depth - 1] if mlp.adaptive else 1
            values = (jnp.sin if mlp.sinusoidal and depth == 1 else jnp.tanh)(slope * values)
        values = values @ matrix[:-1] + matrix[-1]
    return values


def autodiff_jets(function, orders):
    def derivative(index):
        result = function
        for direction in np.repeat(np.eye(len(index)), index, axis=0):
            result = lambda p, f=result, v=direction: jax.jvp(f, (p,), (v,))[1]  # noqa: E731
        return result

    with jax.enable_x64(True):
        return np.array(jax.jit(lambda p: [derivative(i)(p) for i in orders.indices])(POINT))


def test_a_closure_holds_every_lower_derivative_and_no_other():
    orders = MultiIndexSet.closure([(2, 0), (1, 1)])
    assert orders.indices == ((0, 0), (0, 1), (1, 0), (1, 1), (2, 0))
    assert orders.degree == 2


def test_sums_products_and_compositions_with_absent_entries():
    orders = MultiIndexSet.closure([(4, 0), (2, 2), (0, 3)])
    u, v = X**2 * Y + X, Y**3 + 2 * X
    first, second = symbolic_jet(u, orders), symbolic_jet(v, orders)
    assert None in first
    assert add_jets(first, second) == pytest.approx(symbolic_jet(u + v, orders))
    assert orders.product(first, second) == pytest.approx(symbolic_jet(u * v, orders))
    derivatives = [2**k * np.exp(2 * first[0]) for k in range(5)]
    assert orders.compose(derivatives, first) == pytest.approx(
        symbolic_jet(sympy.exp(2 * u), orders)
    )


@pytest.mark.parametrize(("sinusoidal", "adaptive"), [(False, False), (True, True)])
def test_a_dense_networks_jets_are_its_derivatives(sinusoidal, adaptive):
    network, orders = (
        Mlp((2, 3, 3, 2), sinusoidal, adaptive),
        MultiIndexSet.closure([(3, 0), (1, 1)]),
    )
    matrices = random_matrices(network)
    found = network.jets(matrices, coordinate_jets(orders, POINT), orders, np)
    expected = autodiff_jets(lambda point: forward(network, matrices, point), orders)
    np.testing.assert_allclose(found, expected, rtol=1e-10)


def test_a_separable_networks_jets_are_its_derivatives():
    factor, orders = Mlp((1, 3, 2 * 4), False), MultiIndexSet.closure([(1, 1)])
    network = SeparableNetwork((factor, factor), ((0,), (1,)), 2)
    matrices = random_matrices(network)

    def function(point):
        product = forward(factor, matrices[:2], point[:1]) * forward(
            factor, matrices[2:], point[1:]
        )
        return product.reshape(2, 4).sum(axis=1)

    found = network.jets(matrices, coordinate_jets(orders, POINT), orders, np)
    np.testing.assert_allclose(found, autodiff_jets(function, orders), rtol=1e-10)


@pytest.mark.parametrize("axes", [2, 3])
def test_a_curl_has_no_divergence_and_the_other_field_is_untouched(axes):
    potential = Mlp((axes, 5, axes * (axes - 1) // 2 + 1), False)
    network = DivergenceFreeNetwork(potential, tuple(range(1, axes + 1)), (2.0,) * axes)
    units = [tuple(row) for row in np.eye(axes, dtype=int).tolist()]
    orders, point = MultiIndexSet.closure(units), np.linspace(0.2, 0.7, axes)
    matrices, inputs = (
        random_matrices(network),
        coordinate_jets(network.input_orders(orders), point),
    )
    jets = network.jets(matrices, inputs, orders, np)
    terms = [jets[orders.indices.index(unit), 1 + axis] for axis, unit in enumerate(units)]
    assert abs(sum(terms)) < 1e-12 * np.abs(terms).min()
    plain = potential.jets(matrices, coordinate_jets(orders, point), orders, np)
    np.testing.assert_allclose(jets[:, 0], plain[:, -1])


@pytest.mark.parametrize("subdomain", [0, 1])
def test_a_point_takes_the_network_of_its_subdomain(subdomain):
    dense, orders = Mlp((2, 3, 1), False), MultiIndexSet.closure([(2, 0)])
    network = SubdomainNetwork(dense, 2)
    matrices, features = random_matrices(network), coordinate_jets(orders, POINT)
    masks = np.zeros((len(orders), 2))
    masks[0, subdomain] = 1
    found = network.jets(matrices, np.hstack([features, masks]), orders, np)
    np.testing.assert_array_equal(
        found, dense.jets(matrices[2 * subdomain :], features, orders, np)
    )
