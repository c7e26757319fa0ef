"""A problem's `[outputs]` from the classical solvers and from a surrogate, against closed forms."""

import numpy as np
import pytest
from problems import RING, TAU, periodic, rms, walled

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
