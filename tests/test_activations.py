"""Named activations, their learnt sums, and ReLU networks where they are sound."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import periodic, rms, walled
from test_jets import POINT, autodiff_jets, coordinate_jets, random_matrices
from test_pinn import true_error
from test_techniques import LINE, ROD, derivatives, planned, trained

import kacflow
from kacflow import InputError
from kacflow.methods import select_method
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.networks.jets import MultiIndexSet
from kacflow.networks.mlp import Mlp

FUNCTIONS = {"tanh": jnp.tanh, "sine": jnp.sin, "swish": jax.nn.swish, "relu": jax.nn.relu}
RELU = {"activation": "relu", "width": 12, "depth": 2}
ODE = walled("u_x = 3*cos(3*x)", {"x_min": "u = 0", "x_max": "none"}, training=RELU)


def test_the_jets_of_a_learnt_sum_are_its_derivatives():
    network = Mlp((2, 3, 3, 2), False, activations=tuple(FUNCTIONS))
    orders, (*layers, shares) = MultiIndexSet.closure([(3, 0), (1, 1)]), random_matrices(network)

    def forward(values):
        for layer, matrix in enumerate(layers[:-1]):
            inner = values @ matrix[:-1] + matrix[-1]
            pairs = zip(shares[:, layer], FUNCTIONS.values(), strict=True)
            values = sum((1 / 4 + share) * function(inner) for share, function in pairs)
        return values @ layers[-1][:-1] + layers[-1][-1]

    found = network.jets([*layers, shares], coordinate_jets(orders, POINT), orders, np)
    np.testing.assert_allclose(found, autodiff_jets(forward, orders), rtol=1e-10)


@pytest.mark.slow
def test_a_sum_learns_its_coefficients_and_solves_a_rod():
    plan = planned(activation="tanh + sine + swish", width=4)
    state = trained(plan, 20)
    assert np.abs(plan.network.unflatten(state.vectors[0])[-1]).min() > 1e-4
    assert rms(derivatives(plan, state)[0] - np.exp(LINE)) < 1e-4


def test_training_averages_a_relus_slope_and_keeps_its_values():
    network, orders = Mlp((1, 1, 1), False, activations=("relu",)), MultiIndexSet.closure([(1,)])
    x = np.linspace(-1, 1, 4001)
    inputs, matrices = np.array([x, 0 * x + 1])[..., None], [np.c_[[50.0, -10]], np.c_[[0.02, 0]]]
    values, slopes = network.for_training(0.03).jets(matrices, inputs, orders, np)[..., 0]
    np.testing.assert_allclose(values, np.maximum(x - 0.2, 0), atol=1e-14)
    np.testing.assert_allclose(slopes, (1 + np.tanh((x - 0.2) / 0.03)) / 2, atol=1e-12)


@pytest.mark.parametrize(
    ("activation", "scheme"),
    [("tanh", "glorot"), ("swish", "kaiming"), ("relu", "data-dependent"), ("sine", "frequencies")],
)
def test_the_initialisation_follows_the_activation(activation, scheme):
    def start(**settings):
        problem = ODE.with_changes({"training": {"activation": activation} | settings})
        (window,) = choose_windows(CollocationProblem(problem))
        return window.init_weights(Mlp((1, 3, 3, 1), False), np.random.default_rng(0))

    np.testing.assert_array_equal(start(), start(initialisation=scheme))
    assert not np.array_equal(start(), start(initialisation="asymmetric"))


@pytest.mark.slow
def test_a_relu_network_solves_an_equation_of_first_order():
    plan = planned(ODE, width=12, points=200)
    assert rms(derivatives(plan, trained(plan, 30))[0] - np.sin(3 * LINE)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "problem", "exact"),
    [
        *((method, ODE, lambda x: np.sin(3 * x)) for method in ("pinn", "xpinn")),
        *((method, ROD, np.exp) for method in ("ritz", "variational", "galerkin", "adversarial")),
    ],
)
def test_a_relu_network_solves_what_needs_one_derivative(method, problem, exact, tmp_path):
    kacflow.train(problem.with_changes({"training": RELU}), tmp_path, steps=40, method=method)
    error, spread = true_error(model := kacflow.load(tmp_path), lambda x: exact(x))
    assert error < 0.02 * spread
    assert model.result["error"]["u"] == pytest.approx(error, rel=0.3)


@pytest.mark.parametrize(
    ("problem", "changes", "message"),
    [
        (ROD, {"training": RELU}, "the equations take one.*swish.*--method variational"),
        (ROD, {"training.activation": "tanh + relu"}, "no second derivative"),
        (periodic("u_t = u_xx"), {"training": RELU}, 'Use activation = "swish".$'),
        (ODE, {"training.derivative_weight": 0.1}, "derivative_weight takes one"),
        (ODE, {"outputs.bend": "u_xx"}, "outputs.bend takes one"),
        (
            ODE,
            {"training.regularisation": 0.1, "training.regulariser": "u_xx"},
            "regulariser takes",
        ),
        (ROD, {"training.activation": "tanh + swich"}, "no activation 'swich'.*swish"),
        (ROD, {"training.activation": "tanh + tanh"}, "twice"),
        (ROD, {"training": {"activation": "tanh + sine", "method": "galerkin"}}, "merged"),
    ],
)
def test_an_unsound_activation_is_refused(problem, changes, message):
    with pytest.raises(InputError, match=message):
        select_method(problem.with_changes(changes))


@pytest.mark.slow
def test_a_separable_relu_network_follows_a_wave():
    problem = periodic(
        "u_t + u_x = 0", horizon=0.25, training={"activation": "relu", "points": 900}
    )
    model = kacflow.train(problem, steps=600, network="separable")
    error, spread = true_error(model, lambda x, t: np.sin(2 * np.pi * (x - t)))
    assert error < 0.05 * spread
