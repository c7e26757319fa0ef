"""PINNs and particles on parts, regions and contacts: right, or refused before any work."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mesh_problems import write_bar
from problems import L_SHAPE, RING, rms, uniform, walled
from released_runs import answers, read_golden

import kacflow
from kacflow import InputError
from kacflow.methods import select_method
from kacflow.methods.collocation.materials import check_materials
from kacflow.methods.collocation.quadrature import output_meshes, reduction_rule
from kacflow.methods.collocation.trial.corners import corner_features
from kacflow.methods.collocation.trial.edges import reentrant_edges
from kacflow.problem.evaluate import Evaluator
from kacflow.spaces.lagrange import triangles
from kacflow.spaces.sampling import sample_interior, split_by_condition

ENDS = {"hot": "u = 0", "cold": "u = 0", "rest": "dn(u) = 0"}
BY_REGION = {"k": {"regions": {"left": 1, "right": 4}}}
JOINT = {"joint": {"between": ["left", "right"], "resistance": {"u": 0.1}}}
ELBOW = {"a": {"box": [[0, 0, 0], [2, 1, 0.5]]}, "b": {"box": [[0, 0, 0], [1, 2, 0.5]]}}
ELBOW_ENDS = {"far": "u = 1", "top": "u = 0", "rest": "dn(u) = 0"}
ELBOW_PARTS = {"parts": {"far": "x == 2", "top": "y == 2"}}


def bar(folder, dimension, equation, initial=None, split=0.5, **keys):
    domain = write_bar(folder / "bar.msh", dimension, split)
    return walled(equation, ENDS, initial, domain, **keys)


@pytest.fixture(scope="module")
def elbow():
    return walled("laplace(u) = 0", ELBOW_ENDS, None, {"solids": ELBOW} | ELBOW_PARTS)


@pytest.mark.parametrize("method", ["pinn", "ritz", "variational", "galerkin", "xpinn"])
@pytest.mark.parametrize(
    ("equation", "keys", "message"),
    [
        ("div(k*grad(u)) = 1", {"parameters": BY_REGION}, "material by region"),
        ("k*laplace(u) = 1", {"parameters": BY_REGION}, "material by region"),
        ("laplace(u) = 1", {"contacts": JOINT}, "contacts.joint"),
        ("laplace(u) = k", {"parameters": BY_REGION, "split": 0.005}, "could miss"),
    ],
)
def test_a_network_refuses_what_it_would_get_wrong(tmp_path, method, equation, keys, message):
    problem = bar(tmp_path, 2, equation, training={"method": method}, **keys)
    with pytest.raises(InputError, match=f"{message}.*kacflow simulate"):
        select_method(problem)


def test_a_capacity_and_a_load_by_region_need_no_kink(tmp_path):
    assert not check_materials(bar(tmp_path, 2, "k*u_t = laplace(u) + k", 0, parameters=BY_REGION))


@pytest.mark.parametrize(
    ("dimension", "keys", "message"),
    [
        (3, {}, "3D part"),
        (2, {"parameters": BY_REGION}, "region"),
        (2, {"contacts": JOINT}, "contacts"),
    ],
)
def test_particles_refuse_parts_regions_and_contacts(tmp_path, dimension, keys, message):
    k = "k" if "parameters" in keys else 1
    steady = bar(tmp_path, dimension, f"div({k}*grad(u)) = 1", **keys)
    with pytest.raises(InputError, match=f"{message}.*--solver fem"):
        kacflow.simulate(steady, solver="particles")
    family = bar(tmp_path, dimension, f"u_t = div({k}*grad(u))", uniform(0, 1), **keys)
    for method in ["mcnp", *["physics-informed"] * (dimension == 2)]:
        with pytest.raises(InputError, match=message):
            select_method(family.with_changes({"training.method": method}))


def test_simulate_answers_at_a_meshs_own_nodes(tmp_path):
    problem = bar(tmp_path, 3, "laplace(u) = -2")
    solution = kacflow.simulate(problem)
    np.testing.assert_array_equal(solution["z"], problem.domain.mesh.points[:, 2])
    np.testing.assert_allclose(solution["u"][0], solution["x"] * (1 - solution["x"]), atol=1e-9)
    assert solution.notes["degrees_of_freedom"] == (2 * solution.notes["element_order"] + 1) ** 3


def test_points_in_a_part_are_uniform(elbow):
    points = sample_interior(elbow.domain, 20_000, np.random.default_rng(0))
    means = [np.mean(values) for values in (points["x"], points["x"] ** 2, points["z"] ** 2)]
    np.testing.assert_allclose(means, [5 / 6, 1, 1 / 12], rtol=0.02)


def test_a_re_entrant_edge_gets_its_singular_functions(elbow):
    (edge,) = reentrant_edges(elbow.domain.part)
    assert (edge.angle, edge.straight_length) == pytest.approx((1.5 * np.pi, 0.5))
    radii = np.array([1e-5, 1e-4])
    near = Evaluator({"x": 1 - radii, "y": 1 - radii / 2, "z": 0.2})
    sizes = np.hypot(*map(near, corner_features(elbow)))
    assert np.log10(sizes[1] / sizes[0]) == pytest.approx(2 / 3, abs=1e-3)


def test_stored_meshes_integrate_outputs_with_no_mesher(monkeypatch):
    outputs = {"all": "integral(u)", "half": "integral(where(x > 0, u, 0))"}
    stored = output_meshes(walled("laplace(u) = 1", "u = 0", None, RING, outputs=outputs), 300)
    monkeypatch.delattr(triangles, "triangulate")
    problem = walled("laplace(u) = 1", "u = 0", None, RING, outputs=outputs)
    for output, area in zip(problem.outputs.values(), (3 * np.pi, 1.5 * np.pi), strict=True):
        points, weights = reduction_rule(problem, 300, stored)(output)
        values = Evaluator(points | {"u": 1.0})(output.args[0])
        assert np.sum(weights * values) == pytest.approx(area, rel=1e-4)


@pytest.mark.slow
def test_a_saved_pinn_on_a_shape_predicts_without_netgen(tmp_path):
    outputs = {"total": "integral(u)", "top": "maximum(u)", "one": "at(u, x=1.5, y=0)"}
    problem = walled(
        "laplace(u) = 0", {"bore": "u = 1", "rest": "u = 0"}, None, RING, outputs=outputs
    )
    kacflow.train(problem, steps=15).save(tmp_path / "run")
    script = (
        "import sys, kacflow\n"
        "print(kacflow.load(sys.argv[1]).predict({'x': [1.5], 'y': [0]})['total'][0])\n"
        "assert not {'netgen', 'ngsolve'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "run"])
    assert float(printed) == pytest.approx(np.pi * (1.5 / np.log(2) - 1), rel=1e-3)


def test_a_point_beside_an_edge_takes_the_condition_of_its_own_face():
    boundary = {"y_max": "dn(u) = 0", "rest": "u = 0"}
    problem = walled("laplace(u) = 1", boundary, None, {"x": [0, 1], "y": [0, 1]})
    points = {"x": np.array([0, 0.5]), "y": np.array([1 - 3e-7, 1])}
    groups = split_by_condition(problem, points)
    assert {name: group["x"].tolist() for name, group in groups.items()} == {
        "y_max": [0.5],
        "rest": [0],
    }


def holds(model, exact, points, within):
    error = rms(model.predict(points)["u"] - exact)
    assert error < within
    assert 0.7 < model.result["error"]["u"] / error < 10


@pytest.mark.slow
@pytest.mark.parametrize("bore", [0.5, 0.95])
def test_a_pinn_solves_a_hollow_cylinder(bore):
    domain = {
        "solids": {"tube": {"cylinder": [[0, 0, 0], [0, 0, 1]], "radius": 1}},
        "holes": {"bore": {"cylinder": [[0, 0, -1], [0, 0, 2]], "radius": bore}},
    }
    boundary = {"bore": "u = 1", "z_min": "dn(u) = 0", "z_max": "dn(u) = 0", "rest": "u = 0"}
    problem = walled(
        "laplace(u) = 0", boundary, None, domain, outputs={"o": "integral(dn(u), bore)"}
    )
    model = kacflow.train(problem, steps=25)
    points = sample_interior(problem.domain, 2000, np.random.default_rng(5))
    holds(model, np.log(np.hypot(points["x"], points["y"])) / np.log(bore), points, 3e-4)
    assert model.result["outputs"]["o"] == pytest.approx(-2 * np.pi / np.log(bore), rel=5e-4)


@pytest.mark.slow
def test_a_pinn_solves_an_elbow_as_elements_do_its_section(elbow, tmp_path):
    points = sample_interior(elbow.domain, 2000, np.random.default_rng(5))
    section = walled(
        "laplace(u) = 0", ELBOW_ENDS, None, {"outline": {"polygon": L_SHAPE}} | ELBOW_PARTS
    )
    exact = kacflow.simulate(section, at={axis: points[axis] for axis in "xy"}, tolerance=3e-5)
    kacflow.train(elbow, steps=40).save(tmp_path / "run")
    holds(kacflow.load(tmp_path / "run"), exact["u"][0], points, 1e-3)


@pytest.mark.slow
def test_a_pinn_takes_a_load_by_region(tmp_path):
    load = {"q": {"regions": {"left": 1, "right": 0}}}
    problem = bar(tmp_path, 3, "laplace(u) + q = 0", parameters=load)
    points = sample_interior(problem.domain, 2000, np.random.default_rng(5))
    exact = (1 - points["x"]) / 8 - np.maximum(0.5 - points["x"], 0) ** 2 / 2
    holds(kacflow.train(problem, steps=25), exact, points, 4e-4)


@pytest.mark.parametrize("name", ["1-corners", "1-mesh", "2-mesh"])
def test_a_released_run_on_a_shape_predicts_with_no_mesher(name, monkeypatch):
    monkeypatch.delattr(triangles, "triangulate")
    run = Path(__file__).parent / "runs" / name
    asked, golden = read_golden(run)
    assert set(answers(kacflow.load(run), asked)) == set(golden)
