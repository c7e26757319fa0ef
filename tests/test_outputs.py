"""A problem's `[outputs]` from the classical solvers and from a surrogate, against closed forms."""

import numpy as np
import pytest
from problems import RING, TAU, circle, periodic, rms, walled

import kacflow
from kacflow import InputError


def test_outputs_on_a_ring_match_the_closed_form():
    outputs = {
        "loss": "integral(dn(u), bore)",
        "average": "mean(u)",
        "peak": "maximum(u)",
        "middle": "at(u, x=1.5, y=0)",
        "excess": "u - average",
    }
    problem = walled(
        "laplace(u) = 0", {"bore": "u = 1", "outline": "u = 0"}, None, RING, outputs=outputs
    )
    solution = kacflow.simulate(problem, at={"x": [0.0], "y": [1.5]})
    average = (0.75 - np.log(2) / 2) / (1.5 * np.log(2))
    middle = np.log2(2 / 1.5)
    exact = {"loss": TAU / np.log(2), "average": average, "peak": 1, "middle": middle}
    for name, value in exact.items():
        assert solution[name].shape == (1,)
        assert (
            abs(solution[name][0] - value) <= 2 * solution[f"{name}_error"][0] + 1e-5 < 0.03 * value
        )
    np.testing.assert_allclose(solution["excess"], [[middle - average]], atol=1e-3)


def test_an_integral_under_a_symmetry_is_over_the_solid():
    domain = {"x": [0, 1], "symmetry": "spherical"}
    problem = walled(
        "laplace(u) = -6", {"x_max": "u = 0"}, None, domain, outputs={"q": "integral(dn(u), x_max)"}
    )
    assert kacflow.simulate(problem)["q"][0] == pytest.approx(-8 * np.pi)


def test_an_operators_outputs_have_errors_that_hold():
    outputs = {"energy": "integral(u^2)", "flux": "-0.01*u_x"}
    problem = periodic("u_t = 0.01*u_xx", {"random": "sines", "modes": 2}, outputs=outputs)
    inputs = kacflow.sample(problem, 100)
    solution = kacflow.train(problem, steps=300).predict(inputs, times=[0.5])
    k = TAU * np.array([1, 2])
    heights = (
        2
        * inputs["u"]
        @ np.sin(np.outer(inputs["x"], k))
        / len(inputs["x"])
        * np.exp(-0.005 * k**2)
    )
    gaps = {
        "energy": np.abs(solution["energy"][:, 0] - np.sum(heights**2, axis=1) / 2),
        "flux": rms(
            solution["flux"][:, 0] + 0.01 * heights * k @ np.cos(np.outer(k, inputs["x"])), 1
        ),
    }
    for name, gap in gaps.items():
        assert np.mean(gap <= solution[f"{name}_error"][:, 0]) > 0.9
        assert np.median(solution[f"{name}_error"]) < 0.01


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("integral(u, x_mx)", "Did you mean 'x_max'"),
        ("at(u, x=2)", "outside the domain"),
        ("at(u)", "a constant for each axis"),
        ("at(dn(u), x=0.5)", "is on none"),
    ],
)
def test_a_bad_output_is_refused(output, message):
    with pytest.raises(InputError, match=message):
        kacflow.simulate(walled("u_xx = 1", "u = 0", outputs={"q": output}))


def test_steep_outputs_are_right_between_the_nodes_of_a_coarse_mesh():
    outputs = {
        "steep": "exp(5*u)",
        "hot": "where(u > 0.5, 1, 0)",
        "waves": "s*u*sin(20*x)/maximum(u)",
        "probe": "at(exp(5*u), x=0.6)",
        "gradient": "exp(u_x)",
    }
    parameters = {"s": {"random": "uniform", "low": 6, "high": 10}}
    model = kacflow.train(
        walled("-u_xx = s", "u = 0", parameters=parameters, outputs=outputs), steps=300
    )
    x = (np.arange(500) + 0.5) / 500
    u = 4 * x * (1 - x)
    exact = {"steep": np.exp(5 * u), "hot": u > 0.5, "waves": 8 * u * np.sin(20 * x)}
    exact |= {"probe": np.exp(4.8), "gradient": np.exp(4 - 8 * x)}
    predicted, called = model.predict({"s": [8]}, at={"x": x}), model({"s": 8.0}, at={"x": x})
    for name, truth in exact.items():
        error = rms(predicted[name][0] - truth)
        assert error <= predicted[f"{name}_error"][0], name
        assert name == "gradient" or error <= 2e-3 * rms(1.0 * truth), name
        np.testing.assert_allclose(called[name], predicted[name][0], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_flux_through_a_curved_boundary_has_the_error_of_the_references_too():
    domain = {"outline": circle(1), "holes": {"bore": circle(0.3)}}
    problem = walled(
        "laplace(u) = 0",
        {"outline": "u = 0", "bore": "u = a"},
        domain=domain,
        parameters={"a": {"random": "uniform", "low": 1, "high": 2}},
        outputs={"flux": "integral(dn(u), bore)"},
    )
    a = np.linspace(1.02, 1.98, 15)
    solution = kacflow.train(problem, steps=200).predict({"a": a})
    errors = np.abs(solution["flux"] + 2 * np.pi * a / np.log(0.3))
    assert np.all(errors <= solution["flux_error"])
    assert np.median(solution["flux_error"] / errors) < 4
