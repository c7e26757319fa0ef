"""Solves, outputs and models where the shape is an input, against closed forms."""

import gc
import weakref
from dataclasses import replace

import jax
import jax.numpy as jnp
import meshio
import numpy as np
import pytest
from problems import uniform

import kacflow
from kacflow import InputError, Problem
from kacflow.inputs.batch import Inputs
from kacflow.numerics.lagrange_basis import tabulate
from kacflow.numerics.reference_elements import reference_element
from kacflow.solvers.fem.assembly import Assembler
from kacflow.solvers.fem.sdirk import SDIRKStepper
from kacflow.solvers.fem.sensitivities import state_and_derivatives
from kacflow.solvers.fem.steady import steady_state
from kacflow.spaces.choice import discretise, restore_discretisation


def pipe(**changes):
    """Heat through a ring: T = log(r)/log(a), which is 1 on the bore and 0 at the radius 1."""
    return Problem(
        fields=["T"],
        equations=["laplace(T) = 0"],
        domain={
            "outline": {"center": [0, 0], "radius": 1},
            "holes": {"bore": {"center": [0, 0], "radius": "a"}},
        },
        parameters={"a": uniform(0.3, 0.6)},
        boundary={"bore": "T = 1", "outline": "T = 0"},
        outputs={
            "flow": "integral(dn(T), bore)",
            "inertia": "integral(x^2)",
            "probe": "at(T_x, x=0.8, y=0)",
            "steepest": "maximum(norm(grad(T)), bore)",
            "radial": "x*T_x + y*T_y",
        },
    ).with_changes(changes)


def pipe_outputs(a, xp=np):
    return {
        "flow": -2 * np.pi / xp.log(a),
        "inertia": np.pi * (1 - a**4) / 4,
        "probe": 1 / (0.8 * xp.log(a)),
        "steepest": -1 / (a * xp.log(a)),
    }


RADII = np.linspace(0.25, 0.95, 15)
POINTS = {"x": 0.6 * RADII, "y": -0.8 * RADII}


def check_pipe(answer, a, rtol):
    expected = np.where(a[:, None] < RADII, np.log(RADII) / np.log(a[:, None]), np.nan)
    np.testing.assert_allclose(answer["T"], expected, atol=rtol)
    np.testing.assert_allclose(answer["radial"], 0 * expected + 1 / np.log(a[:, None]), 10 * rtol)
    for name, values in pipe_outputs(a).items():
        np.testing.assert_allclose(answer[name], values, 10 * rtol, err_msg=name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipe") / "run"
    kacflow.train(pipe(), folder, steps=300)
    return kacflow.load(folder)


@pytest.mark.parametrize("kind", ["interval", "triangle", "quadrilateral", "tetrahedron"])
def test_the_traceable_shape_functions_are_those_of_basix(kind):
    element = reference_element(kind, 4)
    points = np.random.default_rng(0).random((7, element.dimension)) / 2
    np.testing.assert_allclose(tabulate(element, points, np), element.tabulate(points), atol=1e-11)


@pytest.mark.slow
def test_simulate_solves_each_shape_and_meshes_one_outside_the_range_afresh():
    a = np.array([0.31, 0.72, 0.58])
    check_pipe(kacflow.simulate(pipe(), {"a": a}, at=POINTS, tolerance=1e-4), a, 1e-3)


def test_predict_gives_nan_outside_each_shape_and_an_error_that_holds(model):
    a = np.array([0.31, 0.42, 0.58])
    answer = model.predict({"a": a}, at=POINTS, fallback=False)
    assert model.result["method"] == "polynomial-chaos" and answer["trusted"].all()
    check_pipe(answer, a, 1e-3)
    for name, values in pipe_outputs(a).items():
        assert (np.abs(answer[name] - values) <= answer[f"{name}_error"]).all(), name


def test_the_default_points_and_paraview_have_each_inputs_own_shape(model, tmp_path):
    a = np.array([0.3, 0.6])
    answer = model.predict({"a": a})
    radii = np.hypot(answer["x"], answer["y"])
    np.testing.assert_allclose(radii.min(axis=1), a, 1e-5)
    np.testing.assert_allclose(answer["T"], np.log(radii) / np.log(a[:, None]), atol=1e-3)
    answer.save(tmp_path / "rings.pvd")
    pieces = sorted((tmp_path / "rings-vtk").iterdir())
    bores = [np.linalg.norm(meshio.read(piece).points, axis=1).min() for piece in pieces]
    np.testing.assert_allclose(bores, a, 1e-5)


def test_a_level_that_is_split_from_a_stored_split_follows_the_shape():
    def split(problem, shape):
        return discretise(problem).finer_shape(shape)

    trained, opened = pipe(), pipe()
    shape = discretise(trained).coarsest_shape
    while discretise(trained).elements(shape).mesh is discretise(trained).mesh:
        shape = split(trained, shape)
    restore_discretisation(opened, discretise(trained).layout(shape))
    mesh = discretise(opened).elements(split(opened, shape)).mesh
    area = opened.deformation.moved(mesh, {"a": 0.6}).measures.sum()
    assert area == pytest.approx(np.pi * (1 - 0.6**2), rel=1e-6)


def test_a_moved_mesh_is_freed_as_soon_as_its_solve_ends():
    problem = pipe()
    assembler = Assembler(Inputs(problem, 1, {"a": np.array([0.5])}), discretise(problem).any_shape)
    steady_state(SDIRKStepper(assembler))
    mesh = weakref.ref(assembler.dofs.elements.mesh)
    gc.disable()
    try:
        del assembler
        assert mesh() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_evaluate_takes_a_reference_that_is_nan_outside_each_shape(model):
    a = np.array([0.31, 0.58])
    exact = np.where(a[:, None] < RADII, np.log(RADII) / np.log(a[:, None]), np.nan)
    scores = kacflow.evaluate(model, POINTS | {"a": a, "T": exact})["fields"]["T"]
    assert scores["error"] < 1e-3
    with pytest.raises(InputError, match="does not solve the stated equation"):
        kacflow.evaluate(model, POINTS | {"a": a, "T": 1.1 * exact})


@pytest.mark.slow
def test_points_that_come_with_the_inputs_stay_in_place(model):
    a = np.array([0.31, 0.58])
    answer = model.predict({"a": a, "x": [0.4, 0.8], "y": [0.0]}, fallback=False)
    expected = np.log([[0.4, 0.8], [np.nan, 0.8]]) / np.log(a[:, None])
    np.testing.assert_allclose(answer["T"].reshape(2, 2), expected, atol=1e-3)


@pytest.mark.parametrize("method", ["mcnp", "physics-informed", "reduced-basis"])
def test_a_method_that_knows_one_shape_is_refused(method):
    in_time = {"equations": ["T_t = laplace(T)"], "domain.t": [0, 1], "initial.T": 0}
    with pytest.raises(InputError, match="shape"):
        kacflow.train(pipe(**in_time), method=method)


@pytest.mark.slow
def test_the_model_is_differentiable_in_the_shape(model):
    def exact(a):
        return pipe_outputs(a, jnp) | {"T": jnp.log(0.7) / jnp.log(a)}

    with jax.enable_x64(True):
        at = {"x": [0.7, 0.1], "y": [0.0, 0.0]}
        slopes = jax.jit(jax.jacfwd(lambda a: model({"a": a}, at=at)))(0.45)
        slopes["T"] = slopes["T"][0]
        for name, expected in jax.jacfwd(exact)(0.45).items():
            assert float(slopes[name]) == pytest.approx(float(expected), rel=0.02, abs=0.01), name


def test_an_initial_value_is_a_function_of_position_on_each_inputs_own_shape():
    problem = Problem(
        fields=["u"],
        equations=["u_t = u_xx"],
        domain={"x": [0, "L"], "t": [0, 0.1]},
        parameters={"L": uniform(1, 2)},
        boundary={"rest": "u = 0"},
        initial={"u": "sin(pi*x/L)"},
        outputs={"total": "integral(u)"},
    )
    lengths = np.array([1.1, 1.9])
    answer = kacflow.simulate(problem, {"L": lengths}, times=[0.1], tolerance=1e-4)
    expected = 2 * lengths / np.pi * np.exp(-0.1 * (np.pi / lengths) ** 2)
    np.testing.assert_allclose(answer["total"][:, 0], expected, 1e-4)


@pytest.mark.parametrize(
    ("output", "message"),
    [("at(T, x=0.5, y=0)", "is outside the shape with a = 0.6"), ("T_xx", "second derivative")],
)
def test_an_output_that_some_shape_lacks_is_refused(output, message):
    with pytest.raises(InputError, match=message):
        kacflow.simulate(pipe(**{"outputs.probe": output}), {"a": [0.4]})


def test_a_shape_that_is_meshed_afresh_answers_on_a_grid():
    a, x, y = np.array([0.4, 0.72]), np.array([0.5, 0.8, 0.85]), np.array([0, 0.1])
    answer = kacflow.simulate(pipe(), {"a": a, "x": x, "y": y}, tolerance=1e-2)
    radii, a = np.hypot(x[:, None], y), a[:, None, None]
    expected = np.where(a < radii, np.log(radii) / np.log(a), np.nan)
    np.testing.assert_allclose(answer["T"], expected, atol=1e-3)


def wedge(**keys):
    corners = [[0, 0], [1, 0], [1, "h"]]
    domain = {"outline": {"polygon": corners}, "parts": {"base": "y == 0", "end": "x == 1"}}
    return Problem(domain=domain, **keys)


def test_rollers_follow_a_wall_that_turns():
    """A pressure on the end compresses the wedge evenly, whatever its angle."""
    roller = "dot([u, v], normal) = 0"
    problem = wedge(
        fields=["u", "v"],
        equations=["div(s) = 0"],
        parameters={"h": uniform(0.5, 1.5), "s": "sym(grad([u, v]))"},
        boundary={"base": roller, "end": "dot(s, normal) = -normal", "rest": roller},
        outputs={"reaction": "integral(dot(s, normal)[1], base)", "strain": "mean(u_x)"},
    )
    answer = kacflow.simulate(problem, {"h": [0.6, 1.4]}, tolerance=1e-2)
    np.testing.assert_allclose([answer["reaction"], -answer["strain"]], 1, 1e-8)

    # Each node's displacement is minus its position, and so is the derivative of each.
    shape, deformation = discretise(problem).coarsest_shape, problem.deformation
    _, slope = state_and_derivatives(lambda h: Inputs(problem, 1, {"h": h}), np.ones(1), shape)
    elements = discretise(problem).elements(shape)
    low, high = (
        replace(elements, mesh=deformation.moved(elements.mesh, {"h": h})).nodes
        for h in (0.999, 1.001)
    )
    np.testing.assert_allclose(slope, (low - high).ravel() / 0.002, atol=1e-4)


def test_a_floating_pressure_has_no_mean_on_each_inputs_own_shape():
    problem = Problem(
        fields=["u", "v", "p"],
        equations=["laplace([u, v]) - grad(p) = [0, 1]", "div([u, v]) = 0"],
        domain={"outline": {"polygon": [[0, 0], [1, 0], [1, "h"], [0, 1]]}},
        parameters={"h": uniform(0.5, 2)},
        boundary={"rest": "[u, v] = 0"},
        outputs={"floor": "at(p, x=0.5, y=0)"},
    )
    h = np.array([0.5, 2])
    answer = kacflow.simulate(problem, {"h": h}, tolerance=1e-2)
    np.testing.assert_allclose(answer["floor"], (1 + h + h**2) / (3 + 3 * h), 1e-8)


def test_a_heat_flow_is_taken_through_a_wall_that_a_contact_meets():
    layers = {"a": [[0, 0, 0], [1, 1, "L"]], "b": [[0, 0, "L"], [1, 1, "L + 0.2"]]}
    problem = Problem(
        fields=["T"],
        equations=["laplace(T) = 0"],
        domain={"solids": {name: {"box": box} for name, box in layers.items()}, "mesh_size": 0.6},
        parameters={"L": uniform(0.2, 0.3)},
        contacts={"joint": {"between": ["a", "b"], "resistance": {"T": 0.5}}},
        boundary={"x_min": "T = 0", "x_max": "T = 1", "rest": "dn(T) = 0"},
        outputs={"flow": "integral(dn(T), x_max)"},
    )
    answer = kacflow.simulate(problem, {"L": [0.22]}, tolerance=1e-2)
    np.testing.assert_allclose(answer["flow"], 0.42, 1e-8)


def test_the_normal_at_a_point_is_refused_only_where_its_wall_turns():
    problem = Problem(
        fields=["u"],
        equations=["laplace(u) = 0"],
        domain={"outline": {"polygon": [[0, 0], [1, 0], [1, "1 + h"], [0, "1 - h"]]}},
        parameters={"h": uniform(0.1, 0.6)},
        boundary={"rest": "u = x"},
        outputs={"slope": "at(dn(u), x=0, y=0.2)"},
    )
    np.testing.assert_allclose(kacflow.simulate(problem, {"h": [0.2]})["slope"], -1, 1e-8)
    with pytest.raises(InputError, match="the wall moves or turns"):
        kacflow.simulate(
            problem.with_changes({"outputs.slope": "at(dn(u), x=0.5, y=1)"}), {"h": [0.2]}
        )


@pytest.mark.slow
def test_a_jump_in_an_integrand_has_its_error_stated_on_a_rod():
    problem = Problem(
        fields=["u"],
        equations=["u_xx = -(pi/L)^2*sin(pi*x/L)"],
        domain={"x": [0, "L"]},
        parameters={"L": uniform(1, 2)},
        boundary={"rest": "u = 0"},
        outputs={"left": "integral(where(x < 0.7, u, 0))", "high": "mean(where(u > 0.5, 1, 0))"},
    )
    lengths = np.array([1.1, 1.9])
    answer = kacflow.simulate(problem, {"L": lengths})
    exact = {"left": lengths / np.pi * (1 - np.cos(0.7 * np.pi / lengths)), "high": 2 / 3}
    for name, values in exact.items():
        stated = answer[f"{name}_error"]
        assert (np.abs(answer[name] - values) <= stated).all() and (stated < 0.02).all(), name


def test_a_random_function_of_place_is_refused():
    source = {"random": "gaussian", "std": 1, "length": 0.5}
    with pytest.raises(InputError, match="needs a fixed shape"):
        pipe(**{"equations": ["laplace(T) = g"], "parameters.g": source})


def test_a_material_that_the_cells_do_not_follow_is_read_on_each_inputs_own_shape():
    problem = Problem(
        fields=["u"],
        equations=["u_xx = 1e-9*where(sin(x) < 0.6, 1, 2)"],
        domain={"x": [0, "L"]},
        parameters={"L": uniform(1, 2)},
        boundary={"rest": "u = x"},
        outputs={"flux": "where(sin(x) < 0.6, 1, 2)*u_x"},
    )
    answer = kacflow.simulate(problem, {"L": [1, 2]}, at={"x": [0.55, 0.75]}, tolerance=1e-2)
    np.testing.assert_allclose(answer["flux"], [[1, 2], [1, 2]], 1e-6)
