"""One solution of a system: the sizes of its fields, its accuracy and its classical check."""

import time

import numpy as np
import pytest
from problems import circle, rms

import kacflow
from kacflow import Problem
from kacflow.estimators.solutions.classical import solve_classically
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.trial.corners import corner_features, velocity_jumps
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.problem.evaluate import Evaluator
from kacflow.training.budget import Budget

MODES = "sin(pi*x) + sin(2*pi*x)"


def schrodinger(real, imaginary="0", horizon=1.0, **keys):
    return Problem(
        fields=["u", "v"],
        equations=["u_t = -v_xx/2", "v_t = u_xx/2"],
        domain={"x": [0, 1], "t": [0, horizon]},
        initial={"u": real, "v": imaginary},
        boundary={"rest": ["u = 0", "v = 0"]},
        **keys,
    )


def cylinder(vectors):
    """Schäfer and Turek's 2D-1."""
    inflow = "1.2*y*(0.41 - y)/0.41^2"
    if vectors:
        equations = ["dot(grad(w), w) = div(stress)", "div(w) = 0"]
        ends = {"x_min": f"w = [{inflow}, 0]", "x_max": "dot(stress, normal) = 0"}
    else:
        momentum = [f"u*{c}_x + v*{c}_y + p_{a} = 0.001*laplace({c})" for c, a in ("ux", "vy")]
        equations = [*momentum, "u_x + v_y = 0"]
        ends = {"x_min": [f"u = {inflow}", "v = 0"], "x_max": ["0.001*u_x = p", "v_x = 0"]}
    return Problem(
        fields=["u", "v", "p"],
        equations=equations,
        domain={"x": [0, 2.2], "y": [0, 0.41], "holes": {"body": circle(0.05, 0.2, 0.2)}},
        parameters={"w": "[u, v]", "stress": "0.001*grad(w) - p*eye"},
        boundary=ends | {"rest": "w = 0" if vectors else ["u = 0", "v = 0"]},
        outputs={"drag": "-500*integral(dot(stress, normal)[0], body)"},
    )


def strip(ends, **keys):
    """In plane stress, with E = 200 and Poisson's ratio 0.3."""
    strain = {"w": "[u, v]", "strain": "sym(grad(w))"}
    return Problem(
        fields=["u", "v"],
        equations=["div(stress) = 0"],
        domain={"x": [0, 1], "y": [0, 1]},
        parameters=strain | {"stress": "200/1.3*(strain + 0.3/0.7*tr(strain)*eye)"},
        boundary=ends | {"rest": "dot(stress, normal) = 0"},
        **keys,
    )


@pytest.mark.parametrize("imaginary", ["0", f"1e-3*({MODES})"])
def test_both_parts_of_a_wave_function_have_one_size_and_the_top_modes_frequency(imaginary):
    formulation = CollocationProblem(schrodinger(MODES, imaginary))
    real, other = formulation.scales.amplitudes
    assert other == pytest.approx(real)
    assert 1 <= formulation.scales.wavenumbers[-1] / (2 * np.pi**2) < 2
    assert len(choose_windows(formulation)) <= 2


@pytest.mark.slow
def test_a_particle_in_a_box_follows_its_sine_series():
    model = kacflow.train(schrodinger(MODES), steps=200)
    x, t = np.random.default_rng(0).random((2, 500))
    exact = sum(np.sin(k * x) * np.exp(-0.5j * k**2 * t) for k in (np.pi, 2 * np.pi))
    found = model.predict({"x": x, "t": t})
    assert rms(np.abs(found["u"] + 1j * found["v"] - exact)) < 2e-3


def test_a_flow_past_an_obstacle_has_the_same_scales_in_both_spellings():
    by_component, by_vector = (CollocationProblem(cylinder(v)).scales for v in (False, True))
    np.testing.assert_allclose(by_vector.amplitudes, by_component.amplitudes)
    np.testing.assert_allclose(by_vector.shifts, by_component.shifts)
    assert by_vector.amplitudes[:2] == pytest.approx([0.25, 0.25], rel=0.2)


def test_a_traction_sets_the_size_of_the_displacement_along_it():
    pulled = [
        CollocationProblem(strip({f"{axis}_min": "w = 0", f"{axis}_max": load})).scales.amplitudes
        for axis, load in (
            ("x", "dot(stress, normal) = [1, 0]"),
            ("y", "dot(stress, normal) = [0, 1]"),
        )
    ]
    np.testing.assert_allclose(pulled[0], pulled[1][::-1], rtol=0.05)
    assert pulled[0][0] == pytest.approx(0.5 / 200, rel=0.5)  # half its stretch


@pytest.mark.slow
@pytest.mark.parametrize("vectors", [False, True])
def test_the_drag_on_a_cylinder_is_schafer_and_tureks(vectors):
    result = kacflow.train(cylinder(vectors), steps=300).result
    assert result["outputs"]["drag"] == pytest.approx(5.579535, rel=0.01)
    assert abs(result["outputs"]["drag"] - 5.579535) / 3 < result["error"]["drag"] < 0.056


def flow(boundary, viscosity=1, force="[0, 0]", domain=None, **keys):
    return Problem(
        fields=["u", "v", "p"],
        equations=[f"dot(grad(w), w) = div(stress) + {force}", "div(w) = 0"],
        domain=domain or {"x": [0, 1], "y": [0, 1]},
        parameters={"w": "[u, v]", "stress": f"2*{viscosity}*sym(grad(w)) - p*eye"},
        boundary=boundary,
        **keys,
    )


def vortex(**keys):
    """Taylor and Green's, with a force that keeps it steady. Its pressure has a free constant."""
    velocity = "[sin(pi*x)*cos(pi*y), -cos(pi*x)*sin(pi*y)]"
    return flow({"rest": f"w = {velocity}"}, force=f"2*pi^2*{velocity}", **keys)


def vortex_fields(x, y):
    u, v = np.sin(np.pi * x) * np.cos(np.pi * y), -np.cos(np.pi * x) * np.sin(np.pi * y)
    return {"u": u, "v": v, "p": (np.cos(2 * np.pi * x) + np.cos(2 * np.pi * y)) / 4}


def test_a_push_on_a_thin_fluid_sets_its_pressure_and_bernoullis_speed():
    ends = {"x_min": "dot(stress, normal) = -8*normal", "x_max": "dot(stress, normal) = 0"}
    u, v, p = CollocationProblem(flow(ends | {"rest": "w = 0"}, 1e-4)).scales.amplitudes
    assert p == pytest.approx(8)
    assert u == v == pytest.approx(8**0.5, rel=0.5)


def test_a_traction_does_not_hide_the_corners_of_a_plug_flow():
    ends = {"x_min": "w = [1, 0]", "x_max": "dot(stress, normal) = 0", "rest": "w = 0"}
    assert [corner.position for corner in velocity_jumps(flow(ends))] == [0, 1j]


def test_a_clamped_side_has_singular_corners_and_a_line_of_symmetry_has_none():
    pull = {"x_max": "dot(stress, normal) = [1, 0]"}
    features = corner_features(strip(pull | {"x_min": "w = 0"}))
    near = Evaluator({"x": np.array([1e-5, 1e-4]), "y": np.zeros(2)})
    nearer, further = np.hypot(*map(near, features[:2]))
    assert len(features) == 4
    assert np.log10(further / nearer) == pytest.approx(0.758, abs=0.01)  # Williams's exponent
    assert not corner_features(strip(pull | {"x_min": ["u = 0", "stress[0, 1] = 0"]}))
    assert not corner_features(strip(pull | {"x_min": "w = 0"}), revision=3)


def test_the_check_ignores_a_pressures_free_constant_and_no_other():
    def shifted(points):
        u, v, p = vortex_fields(points["x"], points["y"]).values()
        return np.stack([u + 0.1, v, p + 7], axis=-1)

    classical = solve_classically(vortex(), Budget(time.monotonic(), steps=1))
    assert classical.rms_difference(shifted) == pytest.approx([0.1, 0, 0], abs=5e-3)
    assert classical.levelled_with(shifted).mean()[0] == pytest.approx([0, 0, 7], abs=5e-3)


@pytest.mark.filterwarnings("ignore:The fit failed")
@pytest.mark.slow
def test_a_flows_fields_and_outputs_are_measured_against_the_elements(tmp_path):
    outputs = {"shear": "u_y - v_x", "drop": "at(p, x=0, y=0) - at(p, x=0.5, y=0.5)"}
    model = kacflow.train(vortex(outputs=outputs), tmp_path / "run", steps=4)
    x, y = np.random.default_rng(0).random((2, 2000))
    exact = vortex_fields(x, y) | {"shear": -2 * np.pi * np.sin(np.pi * x) * np.sin(np.pi * y)}
    found = model.predict({"x": x, "y": y})
    assert model.result["check"] == "the fem solver"
    for name, values in (exact | {"drop": 1}).items():
        gaps = found[name] - values
        true = np.std(gaps) if name == "p" else rms(gaps)
        assert model.result["error"][name] == pytest.approx(true, rel=0.2), name
    assert '"name": "shear"' in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.slow
def test_a_field_with_no_time_derivative_is_measured_against_the_elements():
    problem = Problem(
        fields=["u", "v"],
        equations=["u_t = 0.2*u_xx + v", "v_xx + pi^2*u = 0"],
        domain={"x": [0, 1], "t": [0, 1]},
        initial={"u": "sin(pi*x)"},
        boundary={"rest": ["u = 0", "v = 0"]},
    )
    model = kacflow.train(problem, steps=10)
    x, t = np.random.default_rng(0).random((2, 2000))
    gaps = model({"x": x, "t": t})["v"] - np.sin(np.pi * x) * np.exp((1 - 0.2 * np.pi**2) * t)
    assert model.result["check"] == "the fem solver"
    assert 0.5 < model.result["error"]["v"] / rms(gaps) < 2  # it sees ten times only


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The fit failed")
def test_a_stress_is_measured_against_the_elements_however_poor_the_network_is():
    """Lamé's thick cylinder, of radii 1 and 2, under a unit pressure."""
    problem = Problem(
        fields=["u", "v"],
        equations=["div(stress) = 0"],
        domain={"outline": circle(2), "holes": {"bore": circle(1)}},
        parameters={"w": "[u, v]", "stress": "sym(grad(w))"},
        boundary={"bore": "dot(stress, normal) = -normal", "rest": "w = [x, y]*2/3"},
        outputs={"hoop": "inner(stress, outer([-y, x], [-y, x]))/(x^2 + y^2)"},
    )
    model = kacflow.train(problem, steps=10)
    squares, turns = np.random.default_rng(0).uniform([1, 0], [4, 2 * np.pi], (2000, 2)).T
    x, y = np.sqrt(squares) * [np.cos(turns), np.sin(turns)]
    gaps = model.predict({"x": x, "y": y})["hoop"] - (1 + 4 / squares) / 3
    assert model.result["check"] == "the fem solver"
    assert model.result["error"]["hoop"] == pytest.approx(rms(gaps), rel=0.2)


@pytest.mark.slow
def test_a_heated_cavity_has_de_vahl_daviss_nusselt_number():
    problem = Problem(
        fields=["u", "v", "p", "T"],
        equations=[
            "dot(grad(w), w) + grad(p) = 0.71*laplace(w) + [0, 7100*T]",
            "div(w) = 0",
            "dot(w, grad(T)) = laplace(T)",
        ],
        domain={"x": [0, 1], "y": [0, 1]},
        parameters={"w": "[u, v]"},
        boundary={
            "x_min": ["w = 0", "T = 0.5"],
            "x_max": ["w = 0", "T = -0.5"],
            "rest": ["w = 0", "dn(T) = 0"],
        },
        outputs={"nusselt": "mean(dn(T), x_min)"},
    )
    result = kacflow.train(problem, steps=100).result
    assert result["outputs"]["nusselt"] == pytest.approx(2.245, rel=0.005)
