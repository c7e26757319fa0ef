"""Heat flows and forces from the weak residual, against closed forms and balances."""

import jax
import numpy as np
import pytest
from problems import circle, uniform

from kacflow import Problem
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.inputs.traced import TracedInputs
from kacflow.outputs.compute import evaluate_outputs
from kacflow.outputs.modal import ModalBasis, ModalOutputs, is_modal
from kacflow.outputs.snapshots import Snapshots
from kacflow.solvers import default_scheme
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.backends import JAX

SQUARE = {"x": [0, 1], "y": [0, 1]}
END = np.ones(1)


def heat(equation, boundary, outputs, domain=SQUARE, **keys):
    named = {f"o{index}": text for index, text in enumerate(outputs)}
    keys = {"fields": ["T"], "equations": [equation]} | keys
    return Problem(domain=domain, boundary=boundary, outputs=named, **keys)


def solved(problem, shape, values=None, steps=1):
    """Return one input, and its solution on the level that fits the shape."""
    inputs = Inputs(problem, 1, {name: np.array([v]) for name, v in (values or {}).items()})
    solver = Solver(default_scheme(problem), problem, find_feature_scales(inputs, 1))
    resolution = Resolution(solver.discretisation.fit_shape(shape), steps)
    return inputs, solver.march(inputs, END, resolution).solution


def outputs_on(problem, shape, values=None, steps=1):
    inputs, solution = solved(problem, shape, values, steps)
    outputs = evaluate_outputs(inputs, solution, END, list(problem.outputs.values()))
    return outputs.coefficients[0, -1].ravel()


def orders(problem, exact, shapes=((9, 9), (17, 17)), **options):
    coarse, fine = (np.abs(outputs_on(problem, shape, **options) - exact) for shape in shapes)
    return np.log2(coarse / fine)


def test_heat_flow_converges_at_twice_the_order_of_the_derivative():
    # T = cos(x) exp(y), so the flow through y = 1 is k e sin(1).
    boundary = {"y_min": "T = cos(x)", "y_max": "T = cos(x)*exp(1)", "x_min": "dn(T) = 0"}
    boundary["x_max"] = "dn(T) = -tan(1)*T"
    cases = {
        "integral(3*dn(T), y_max)": 3 * np.e * np.sin(1),
        "mean(dn(T), y_min)": -np.sin(1),
        "integral(-T_y, y_min)": -np.sin(1),
        "integral(x*dn(T), y_max)": np.e * (np.sin(1) + np.cos(1) - 1),
        "integral(dn(T), x_max)": -np.sin(1) * (np.e - 1),
    }
    problem = heat("div(3*grad(T)) = 0", boundary, cases)
    assert np.all(orders(problem, list(cases.values())) > 3.7)
    inputs, solution = solved(problem, (17, 17))
    at_the_wall = Snapshots(inputs, solution, END).reduce(problem.outputs["o0"])
    exact = 3 * np.e * np.sin(1)
    assert abs(outputs_on(problem, (17, 17))[0] - exact) < abs(at_the_wall[0] - exact) / 300


def test_two_prescribed_walls_that_meet_each_get_their_own_flow():
    sides = ["x_min", "x_max", "y_min", "y_max"]
    boundary = dict.fromkeys(sides, "T = sin(x + 1)*exp(y)")
    problem = heat("laplace(T) = 0", boundary, [f"integral(dn(T), {side})" for side in sides])
    across = np.cos(1) - np.cos(2)
    exact = [-np.cos(1) * (np.e - 1), np.cos(2) * (np.e - 1), -across, np.e * across]
    assert np.all(orders(problem, exact) > 2.7)
    np.testing.assert_allclose(outputs_on(problem, (17, 17)), exact, atol=1e-4)
    assert abs(outputs_on(problem, (5, 5)).sum()) < 1e-12


def test_flows_balance_the_source_on_a_coarse_mesh_with_nonlinear_terms():
    domain = SQUARE | {"holes": {"bore": circle(0.2, 0.4, 0.5)}}
    boundary = {"x_min": "T = 0", "y_min": "T = x", "bore": "(1 + T^2)*dn(T) = 1 - T^4"}
    boundary["rest"] = "dn(T) = 0"
    outputs = [f"integral((1 + T^2)*dn(T), {piece})" for piece in boundary]
    problem = heat(
        "div((1 + T^2)*grad(T)) + 5 - T = 0", boundary, [*outputs, "integral(5 - T)"], domain
    )
    values = outputs_on(problem, (1,))
    assert abs(values.sum()) < 1e-8 and abs(values[3]) < 1e-13 and values[0] < -1


@pytest.mark.parametrize(("symmetry", "volume"), [("cylindrical", 3), ("spherical", 28 / 3)])
def test_flows_under_a_symmetry(symmetry, volume):
    domain = {"x": [1, 2], "symmetry": symmetry}
    outputs = ["integral(dn(T), x_min)", "integral(dn(T), x_max)"]
    problem = heat("laplace(T) = -1", {"x_min": "T = 1", "x_max": "T = 0"}, outputs, domain)
    # T = -x²/4 + A log x + B, or -x²/6 + A/x + B.
    inner = 2 * np.pi * (0.5 + 0.25 / np.log(2)) if volume == 3 else 4 * np.pi * (1 / 3 + 1)
    assert outputs_on(problem, (9,)).sum() == pytest.approx(-np.pi * volume, rel=1e-12)
    assert orders(problem, [inner, -np.pi * volume - inner], ((9,), (17,))).min() > 3.7


@pytest.mark.slow
def test_heat_flow_in_time_needs_no_rate():
    # T = exp(-t/2) cos(x - 1/2), with a capacity of 2, and a wall whose value changes.
    boundary = {"x_min": "T = exp(-t/2)*cos(0.5)", "x_max": "dn(T) = -tan(0.5)*T"}
    outputs = ["integral(dn(T), x_min)", "integral(dn(T), x_max)"]
    domain, initial = {"x": [0, 1], "t": [0, 1]}, {"T": "cos(x - 0.5)"}
    problem = heat("2*T_t = T_xx", boundary, outputs, domain, initial=initial)
    exact, options = -np.exp(-0.5) * np.sin(0.5), {"steps": 400}
    assert orders(problem, exact, ((5,), (9,)), **options).min() > 3.5
    np.testing.assert_allclose(outputs_on(problem, (9,), **options), exact, atol=2e-6)


def test_tables_and_jax_give_what_the_nodes_do():
    parameters = {"a": uniform(1, 2), "q": uniform(0, 1), "k": "where(y < 0.5, a, 3)"}
    boundary = {"x_min": "T = 0", "y_min": "T = x", "rest": "k*dn(T) = a*(1 - T)"}
    outputs = ["integral(k*dn(T), x_min)", "mean(q*y*dn(T), x_min)", "integral(k*dn(T), x_max)"]
    problem = heat("div(k*grad(T)) + q = 0", boundary, outputs, parameters=parameters)
    inputs, solution = solved(problem, (5, 5), {"a": 1.5, "q": 0.7})
    expressions = list(problem.outputs.values())
    expected = evaluate_outputs(inputs, solution, END, expressions).coefficients.ravel()

    field = solution.coefficients[0, 0]
    basis = ModalBasis(solution.with_coefficients(np.array([field - 1, field**2, 1 + 0 * field])))
    modal = ModalOutputs(basis, np.array([[[1.0, 0]]]), inputs, END)
    assert all(is_modal(output, problem, solution.discretisation) for output in expressions)
    by_tables = [modal(output, solution.space.points)[0, 0] for output in expressions]
    np.testing.assert_allclose(by_tables, expected, rtol=1e-10)

    def in_jax(values):
        traced = TracedInputs(problem, 1, values)
        return evaluate_outputs(traced, solution, END, expressions, backend=JAX).coefficients

    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(in_jax)(inputs.values).ravel(), expected, rtol=1e-10)
