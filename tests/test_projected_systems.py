"""Reduced bases of coupled systems, against closed forms."""

import numpy as np
import pytest
from test_reduced_basis import Built, uniform

import kacflow
from kacflow import InputError, Problem
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.methods import default_method
from kacflow.solvers import default_scheme
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.choice import discretise

# A bar between two walls, which is pressed along its length and cools as one sine.
BAR = Problem(
    fields=["T", "u"],
    equations=["T_t = k*T_xx", "diff(u_x - 3*T, x) = -f"],
    domain={"x": [0, 1], "t": [0, 1]},
    parameters={"k": uniform(0.05, 0.3), "f": uniform(1, 3)},
    boundary={"x_min": ["T = 0", "u = 0"], "x_max": ["T = 0", "u = f*(1 + t)/4"]},
    initial={"T": "sin(pi*x)"},
)
# Terzaghi's column of soil, from one sine of pore pressure that the solid is in balance with.
SOIL = Problem(
    fields=["p", "u"],
    equations=["p_t + u_xt = k*p_xx", "diff(u_x - p, x) = 0"],
    domain={"x": [0, 1], "t": [0, 1]},
    parameters={"k": uniform(0.1, 0.6)},
    boundary={"x_min": ["dn(p) = 0", "u = 0"], "x_max": ["p = 0", "u_x - p = 0"]},
    initial={"p": "2*cos(pi*x/2)", "u": 0},
)
# Taylor and Green's vortices, in part of a period.
VORTICES = Problem(
    fields=["u", "v", "p"],
    equations=["[u_t, v_t] + dot(grad(w), w) + grad(p) = nu*laplace(w)", "div(w) = 0"],
    domain={"x": [0, np.pi], "y": [0, np.pi], "t": [0, 1]},
    parameters={"nu": uniform(0.1, 0.4), "a": uniform(0.5, 1.5), "w": "[u, v]"},
    boundary={"rest": "w = a*exp(-2*nu*t)*[sin(x)*cos(y), -cos(x)*sin(y)]"},
    initial={"u": "a*sin(x)*cos(y)", "v": "-a*cos(x)*sin(y)"},
)
RING = Problem(
    fields=["u", "v"],
    equations=["div(stress) = 0"],
    domain={"x": [-2, 2], "y": [-2, 2], "holes": {"bore": {"center": [0, 0], "radius": 1}}},
    parameters={
        "nu": uniform(0.1, 0.4),
        "grip": uniform(1, 2),
        "d": "[u, v]",
        "stress": "(sym(grad(d)) + nu/(1 - 2*nu)*div(d)*eye)/(1 + nu)",
    },
    boundary={"bore": "d = -grip*normal", "rest": "d = grip*[x, y]/(x^2 + y^2)"},
)
TIMES = np.array([0, 0.02, 0.4, 1])


def answer(problem, times=TIMES, nodes=33, rtol=1e-4, **values):
    """Return the fields (fields, times, nodes), and the nodes' coordinates."""
    basis = Built(problem, nodes=nodes, rtol=rtol, offset=0)
    inputs = Inputs(problem, 1, {name: np.array([value]) for name, value in values.items()})
    nodes = basis.discretisation.points(basis.operator.shape).coordinates
    return basis.answer(inputs, times).coefficients[0].swapaxes(0, 1), *nodes.values()


@pytest.mark.slow
def test_a_field_with_no_time_derivative_is_solved_for_from_the_start():
    (temperature, moved), x = answer(BAR, k=0.12, f=2.5)
    t = TIMES[:, None]
    decay = np.exp(-0.12 * np.pi**2 * t)
    expanded = 3 * decay * (1 - np.cos(np.pi * x) - 2 * x) / np.pi
    assert np.abs(temperature - decay * np.sin(np.pi * x)).max() < 3e-4
    assert np.abs(moved - expanded - 2.5 * x * ((1 - x) / 2 + (1 + t) / 4)).max() < 3e-4


@pytest.mark.slow
def test_an_equation_may_hold_the_rate_of_another_field():
    (pressure, moved), x = answer(SOIL, TIMES[1:], k=0.3)
    decay = np.exp(-0.3 / 2 * (np.pi / 2) ** 2 * TIMES[1:, None])
    assert np.abs(pressure - decay * np.cos(np.pi * x / 2)).max() < 5e-4
    assert np.abs(moved - decay * np.sin(np.pi * x / 2) * 2 / np.pi).max() < 5e-4


@pytest.mark.slow
def test_a_flow_in_time_has_its_pressure():
    (u, _, p), x, y = answer(VORTICES, nodes=200, rtol=1e-3, nu=0.2, a=1.2)
    speed = 1.2 * np.exp(-0.4 * TIMES[:, None])
    assert np.abs(u - speed * np.sin(x) * np.cos(y)).max() < 3e-3
    assert np.abs(p - speed**2 * (np.cos(2 * x) + np.cos(2 * y)) / 4).max() < 1e-2


def plug_flow(inertia):
    """A plug flow w = a·sin(3t) against friction has p = (4w + w_t)·(1/2 - x)."""
    return Problem(
        fields=["u", "v", "p", "T"],
        equations=[
            "[u_t, v_t] + " * inertia + "4*w + grad(p) = laplace(w)",
            "div(w) = 0",
            "T_t = laplace(T) + u",
        ],
        domain={"x": [0, 1], "y": [0, 1], "t": [0, 1]},
        parameters={"a": uniform(0.5, 1.5), "w": "[u, v]"},
        boundary={"rest": ["w = [a*sin(3*t), 0]", "dn(T) = 0"]},
        initial={"T": 0} | {"u": 0, "v": 0} if inertia else {"T": 0},
    )


def test_the_solvers_pressure_follows_an_inflow_that_changes_in_few_steps():
    problem = plug_flow(1)
    inputs, shape = Inputs(problem, 1, {"a": np.ones(1)}), discretise(problem).coarsest_shape
    solver = Solver(default_scheme(problem), problem, find_feature_scales(inputs))
    pressure = solver.march(inputs, np.ones(1), Resolution(shape, 4)).solution.coefficients[0, 0, 2]
    x = discretise(problem).points(shape).coordinates["x"]
    assert np.abs(pressure - (4 * np.sin(3) + 3 * np.cos(3)) * (0.5 - x)).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("inertia", [0, 1])
def test_the_pressure_follows_an_inflow_that_changes(inertia):
    (_, _, p, warmth), x, _ = answer(plug_flow(inertia), rtol=1e-3, a=1.2)
    t = TIMES[:, None]
    assert (
        np.abs(p - 1.2 * (4 * np.sin(3 * t) + inertia * 3 * np.cos(3 * t)) * (0.5 - x)).max() < 4e-3
    )
    assert np.abs(warmth - 0.4 * (1 - np.cos(3 * t))).max() < 2e-3


@pytest.mark.slow
def test_a_prescribed_value_may_use_the_normal():
    (u, _), x, y = answer(RING, [1.0], nodes=1000, nu=0.3, grip=1.5)
    assert np.abs(u - 1.5 * x / (x**2 + y**2)).max() < 3e-3


SLIDING = {"boundary.bore": ["dot(d, normal) = -grip", "dot(dot(stress, normal), [-y, x]) = 0"]}


@pytest.mark.parametrize(
    ("problem", "changes", "cause"),
    [
        (RING, SLIDING, "boundary.bore ties several fields"),
        (SOIL, {"initial.u": "x"}, "initial.u varies"),
        (BAR, {"equations": ["T_t = k*T_xx", "u_xx = f*T_t^2"]}, "not linear in their time"),
    ],
)
def test_what_the_modes_cannot_hold_is_refused(problem, changes, cause):
    with pytest.raises(InputError, match=cause):
        kacflow.train(problem.with_changes(changes), method="reduced-basis", steps=1)


def test_a_network_that_steps_from_the_initial_values_refuses_a_field_that_has_none():
    with pytest.raises(InputError, match="u has no time derivative"):
        kacflow.train(BAR, network="fno", steps=1)


def test_plane_systems_are_projected_by_default():
    assert {default_method(each).name for each in (RING, VORTICES)} == {"reduced-basis"}


def test_a_steady_nonlinear_system_is_expanded_by_default():
    stiffening = RING.with_changes({"parameters.stress": "(1 + nu*div(d)^2)*sym(grad(d))"})
    assert default_method(stiffening).name == "polynomial-chaos"
