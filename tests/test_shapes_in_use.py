"""What a designer does with a family of shapes: its files, and its stated errors."""

import meshio
import numpy as np
import pytest
from problems import uniform, walled

import kacflow
from kacflow import InputError, Problem, SolveError


def rod():
    """u = x/L."""
    boundary = {"x_min": "u = 0", "x_max": "u = 1"}
    return walled("u_xx = 0", boundary, domain={"x": [0, "L"]}, parameters={"L": uniform(1, 9)})


@pytest.mark.parametrize("suffix", [".npz", ".nc"])
def test_sampled_shapes_are_answered_at_their_own_nodes(suffix, tmp_path):
    inputs = kacflow.sample(rod(), 4)
    inputs.save(path := tmp_path / f"rods{suffix}")
    answer = kacflow.simulate(rod(), path)
    np.testing.assert_allclose(answer["x"].max(axis=1), inputs["L"])
    np.testing.assert_allclose(answer["u"], answer["x"] / inputs["L"][:, None], atol=1e-9)


def test_paraview_gets_a_line_of_each_length(tmp_path):
    kacflow.simulate(rod(), {"L": [7.0]}).save(tmp_path / "rod.vtu")
    grid = meshio.read(tmp_path / "rod.vtu")
    lengths = np.diff(grid.points[grid.cells_dict["line"], 0])
    assert np.abs(lengths).sum() == pytest.approx(7)
    np.testing.assert_allclose(grid.point_data["u"], grid.points[:, 0] / 7, atol=1e-9)


@pytest.mark.slow
def test_a_length_that_has_no_steady_state_is_named():
    """Bratu's problem has none past L = 1.8745."""
    problem = rod().with_changes({"equations": ["u_xx + exp(u) = 0"], "boundary.x_max": "u = 0"})
    with pytest.raises(SolveError, match=r"no steady state for an input with L = 2\.5,"):
        kacflow.simulate(problem, {"L": [1.5, 2.5]})


def test_a_point_that_moves_is_refused_with_what_to_write():
    with pytest.raises(InputError, match="moves with the shape, take a mean"):
        rod().with_changes({"outputs": {"tip": "at(u, x=L)"}})


@pytest.mark.slow
def test_a_cross_flow_that_is_rightly_zero_takes_no_solves(tmp_path):
    """Hagen and Poiseuille's flow of water, in capillaries."""
    problem = Problem(
        fields=["u", "v", "p"],
        equations=["1000*dot(grad(w), w) = div(1e-3*grad(w) - p*eye)", "div(w) = 0"],
        domain={"x": [0, "R"], "y": [0, "L"], "symmetry": "cylindrical"},
        parameters={"R": uniform(20e-6, 60e-6), "L": uniform(2e-4, 4e-4), "w": "[u, v]"},
        boundary={"x_max": "w = 0", "y_min": ["p = 100", "u = 0"], "y_max": ["p = 0", "u = 0"]},
        outputs={"flow": "integral(v, y_max)"},
    )
    model = kacflow.train(problem, tmp_path / "run", steps=1000)
    inputs = kacflow.sample(problem, 20)
    expected = np.pi * inputs["R"] ** 4 * 100 / (8e-3 * inputs["L"])
    np.testing.assert_allclose(model.predict(inputs)["flow"], expected, 2e-3)
    assert model.result["basis"]["solves"] < 60


@pytest.mark.slow
@pytest.mark.parametrize("steps", [100, 1000])  # the second affords calibration on a finer level
def test_a_stated_stress_holds_from_thin_pipes_to_thick_ones(steps, tmp_path):
    """Lamé's pipe. Its axial displacement is rightly zero, and has only the mesh's error."""
    problem = Problem(
        fields=["u", "v"],
        equations=["div(stress) = 0"],
        domain={"x": ["a", "a + w"], "y": [0, 2], "symmetry": "cylindrical"},
        parameters={
            "a": uniform(1, 5),
            "w": {"random": "log_uniform", "low": 0.2, "high": 3},
            "strain": "sym(grad([u, v]))",
            "stress": "strain + 0.75*tr(strain)*eye",
        },
        boundary={
            "x_min": "dot(stress, normal) = -normal",
            "x_max": "dot(stress, normal) = 0",
            "rest": "dot([u, v], normal) = 0",
        },
        outputs={"hoop": "maximum(stress[2][2])"},
    )
    model = kacflow.train(problem, tmp_path / "run", steps=steps)
    inputs = kacflow.sample(problem, 200, seed=7)
    answer, squares = model.predict(inputs), (1 + inputs["w"] / inputs["a"]) ** 2
    hoop = (squares + 1) / (squares - 1)
    assert np.mean(np.abs(answer["hoop"] - hoop) <= answer["hoop_error"]) >= 0.93
    assert np.median(answer["hoop_error"] / hoop) < 0.1
    assert model.result["basis"]["modes"] < 30


@pytest.mark.parametrize("joint", [0.3, uniform(0.2, 0.6)])
def test_a_stress_is_continuous_across_a_joint_that_where_makes(joint):
    """Two bars in series, with no Poisson's ratio, each carry the pull."""
    problem = Problem(
        fields=["u", "v"],
        equations=["div(s) = 0"],
        domain={"x": [0, "b + 0.5"], "y": [0, 1]},
        parameters={"b": joint, "s": "where(x < b, 1, 9)*sym(grad([u, v]))"},
        boundary={
            "x_min": "[u, v] = 0",
            "x_max": "dot(s, normal) = [1, 0]",
            "rest": "dot(s, normal) = 0",
        },
        outputs={
            "stress": "s[0][0]",
            "peak": "maximum(stress)",
            "on_joint": "at(stress, x=0.3, y=0.5)",
            "on_edge": "minimum(stress, y_max)",
        },
    )
    answer = kacflow.simulate(problem, {"b": [0.3, 0.4]} if problem.random else None)
    for name in problem.outputs:
        np.testing.assert_allclose(answer[name], 1, 1e-6)
        assert answer[f"{name}_error"].max() < 1e-4
