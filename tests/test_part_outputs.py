"""Outputs on a part of two materials, from nodal values and from modes, against closed forms."""

from itertools import permutations, product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import uniform

import kacflow
from kacflow import Problem
from kacflow.inputs.batch import Inputs
from kacflow.inputs.traced import TracedInputs
from kacflow.outputs.compute import evaluate_outputs, output_at
from kacflow.outputs.modal import ModalBasis, ModalOutputs, is_modal
from kacflow.outputs.thresholds import maximum_errors
from kacflow.spaces.backends import JAX
from kacflow.spaces.choice import discretise
from kacflow.spaces.field import Field
from kacflow.spaces.points import Points

TIMES = np.ones(1)
PLACES = np.array([[0.3, 0.2, 0.9], [1.6, 0.5, 0.1]])
A, H = 3.0, 0.5  # the conductivity of the first cube, and the height of the bump


def two_cubes(folder, outputs, boundary=None, **keys):
    """Unit cubes `near` and `far` along x, of six tetrahedra each."""
    corners = list(product(range(3), range(2), range(2)))
    cells = []
    for x, order in product(range(2), permutations(range(3))):
        path = np.vstack([[0, 0, 0], np.eye(3, dtype=int)[list(order)].cumsum(axis=0)])
        path = path if np.linalg.det(path[1:]) > 0 else path[[1, 0, 2, 3]]
        nodes = [1 + corners.index((x + i, j, k)) for i, j, k in path]
        cells.append(f"{len(cells) + 1} 4 2 {x + 1} {x + 1} {' '.join(map(str, nodes))}")
    lines = [
        *("$MeshFormat", "2.2 0 8", "$EndMeshFormat"),
        *("$PhysicalNames", "2", '3 1 "near"', '3 2 "far"', "$EndPhysicalNames"),
        *("$Nodes", "12", *(f"{n} {x} {y} {z}" for n, (x, y, z) in enumerate(corners, 1))),
        *("$EndNodes", "$Elements", "12", *cells, "$EndElements"),
    ]
    (folder / "cubes.msh").write_text("\n".join(lines) + "\n")
    parts = {"start": "x == 0", "end": "x == 2", "lid": "z == 1"}
    return Problem(
        fields=["T"],
        equations=["div(k*grad(T)) = 0"],
        domain={"mesh": str(folder / "cubes.msh"), "parts": parts},
        parameters={"a": uniform(1, 4), "k": {"regions": {"near": "a", "far": 1}}},
        boundary=boundary or {"start": "T = 0", "end": "dn(T) = 1", "rest": "dn(T) = 0"},
        outputs=outputs,
        **keys,
    )


def bump(y):
    return -((y - 0.41) ** 2)


# T = 20 + min(x, 1)/A + max(x - 1, 0) + H·bump(y), whose flux along x is 1 in both cubes.
MEAN_BUMP = -H * (0.41**3 + 0.59**3) / 3
Y = PLACES[:, 1]
EXACT = {
    "mean(T, near)": 20 + 0.5 / A + MEAN_BUMP,
    "integral(a*(T - 20), far)": A * (1 / A + 0.5 + MEAN_BUMP),
    "integral(1, far)": 1,
    "mean(T - mean(T, near), end)": 1 + 0.5 / A,
    "integral(k*dn(T), start)": -1,
    "mean(k*T_x, lid)": 1,
    "at(k*T_x, x=0.5, y=0.5, z=0.5)": 1,
    "at(k*dn(T), x=0, y=0.3, z=0.6)": -1,
    "at((T - 20)^2, x=2, y=0.41, z=1)": (1 + 1 / A) ** 2,
    "maximum(T)": 21 + 1 / A,
    "maximum(a*T - 20, near)": 20 * A - 19,
    "minimum(T, far)": 20 + 1 / A + H * bump(1),
    "maximum(T, start)": 20,
    "maximum(k*T_y, near)": 0.82 * A * H,
    "maximum(k*dn(T), start)": -1,
    "k*T_x": [1, 1],
    "sqrt(T_x^2 + T_y^2)": np.hypot([1 / A, 1], 2 * H * (Y - 0.41)),
    "integral(k*T_x^2)": 1 / A + 1,
    "maximum(k*T_y^2)": A * (1.18 * H) ** 2,
    "maximum(where(y < 0.25, T, 0), start)": 20 + H * bump(0.25),
}
NEEDS_NODES = ["integral(k*T_x^2)", "maximum(k*T_y^2)"]


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    outputs = {f"o{index}": text for index, text in enumerate(EXACT)}
    return two_cubes(tmp_path_factory.mktemp("cubes"), outputs)


@pytest.fixture(scope="module")
def modes(problem):
    discretisation = discretise(problem)
    shape = (9 * 5 * 5,)
    assert discretisation.fit_shape(shape) == shape  # order 4
    x, y, _ = discretisation.points(shape).to_array().T
    values = [np.minimum(x, 1), np.maximum(x - 1, 0), bump(y), 20 + 0 * x]
    return Field.from_array(discretisation, np.array(values)[:, None])


def check(problem, evaluate, texts):
    points = Points.from_array(problem.domain, PLACES)
    for text, output in zip(EXACT, problem.outputs.values(), strict=True):
        if text in texts:
            # A lattice of twelfths misses y = 0.41 by 1/150, and a jump is sought only at points.
            atol = 0.02 if "where" in text else 1e-4 if "imum" in text else 1e-11
            found = evaluate(output, points)[0, 0]
            np.testing.assert_allclose(found, EXACT[text], 0, atol, err_msg=text)


def test_outputs_from_the_nodes(problem, modes):
    inputs = Inputs(problem, 1, {"a": np.array([A])})
    field = modes.with_coefficients(np.tensordot([[[1 / A, 1, H, 1]]], modes.coefficients, 1))
    check(problem, lambda output, points: output_at(inputs, field, TIMES, output, points), EXACT)
    hottest = list(EXACT).index("maximum(T)")
    missed = -H * bump(5 / 12)
    assert missed <= maximum_errors(inputs, field, TIMES)[0, 0, hottest] < 0.003


def test_a_maximum_does_not_overshoot_at_a_kink(tmp_path):
    problem = two_cubes(
        tmp_path, {"cap": "maximum(min(T, 1.37))", "arch": "maximum(abs(T*(1.4 - T)), near)"}
    )
    discretisation = discretise(problem)
    x = discretisation.points(discretisation.fit_shape((45,))).to_array()[:, 0]
    field, inputs = Field.from_array(discretisation, x[None, None, None]), Inputs(problem, 1, {})
    found = evaluate_outputs(inputs, field, TIMES, list(problem.outputs.values())).coefficients
    np.testing.assert_allclose(found.ravel(), [1.37, 0.49 - (0.7 - 8 / 12) ** 2], atol=1e-12)


def test_outputs_from_the_modes(problem, modes):
    inputs = Inputs(problem, 1, {"a": np.array([A])})
    served = [is_modal(each, problem, modes.discretisation) for each in problem.outputs.values()]
    assert [text for text, is_so in zip(EXACT, served, strict=True) if not is_so] == NEEDS_NODES
    modal = ModalOutputs(ModalBasis(modes), np.array([[[1 / A, 1, H]]]), inputs, TIMES)
    check(problem, modal, EXACT.keys() - NEEDS_NODES)


def test_outputs_and_their_derivatives_in_jax(problem, modes):
    basis, outputs = ModalBasis(modes), dict(zip(EXACT, problem.outputs.values(), strict=True))
    points = Points.from_array(problem.domain, PLACES)
    slopes = {
        "mean(T, near)": -0.5 / A**2,
        "integral(k*dn(T), start)": 0,
        "maximum(T)": -1 / A**2,
        "k*T_x": [0, 0],
        "integral(k*T_x^2)": -1 / A**2,
        "maximum(k*T_y^2)": (1.18 * H) ** 2,
    }

    def results(a):
        inputs = TracedInputs(problem, 1, {"a": a[None]})
        weights = jnp.array([[[1 / a, 1, H]]])
        modal = ModalOutputs(basis, weights, inputs, TIMES, JAX)
        field = modes.with_coefficients(jnp.tensordot(weights, modes.coefficients[:3], 1) + 20)
        return {
            text: output_at(inputs, field, TIMES, outputs[text], points, JAX)[0, 0]
            if text in NEEDS_NODES
            else modal(outputs[text], points)[0, 0]
            for text in slopes
        }

    with jax.enable_x64(True):
        values, found = jax.jit(lambda a: jax.jvp(results, (a,), (1.0,)))(A)
    for text, slope in slopes.items():
        np.testing.assert_allclose(values[text], EXACT[text], 0, 1e-4, err_msg=text)
        np.testing.assert_allclose(found[text], slope, 0, 1e-10, err_msg=text)


@pytest.mark.slow
def test_simulate_gives_a_flux_that_jumps_between_materials(tmp_path):
    outputs = {"slope": "T_x", "middle": "maximum(T, near)"}
    at = {"x": [0.999, 1.001], "y": [0.3, 0.3], "z": [0.6, 0.6]}
    solution = kacflow.simulate(two_cubes(tmp_path, outputs), {"a": [A]}, at=at)
    np.testing.assert_allclose(solution["slope"], [[1 / A, 1]], atol=1e-8)
    np.testing.assert_allclose(solution["middle"], [1 / A], atol=1e-8)


@pytest.mark.slow
def test_a_surrogate_of_a_warming_part_states_errors_that_hold(tmp_path):
    """Its initial value is an input, and its outputs are of every kind."""
    cubes = two_cubes(tmp_path, {})
    outputs = {
        "hottest": "maximum(T) - air",
        "loss": "integral(3*(T - air), end)",
        "flux": "-k*T_x",
        "spread": "mean((T - mean(T))^2, near)",
    }
    problem = Problem(
        fields=["T"],
        equations=["T_t = div(k*grad(T)) + P*(1 + y)*exp(-x)"],
        domain=cubes.document["domain"] | {"t": [0, 1]},
        parameters=cubes.document["parameters"] | {"air": uniform(280, 300), "P": uniform(5, 50)},
        boundary={"end": "k*dn(T) = 3*(air - T)", "rest": "dn(T) = 0"},
        initial={"T": "air"},
        outputs=outputs,
    )
    model, rng = kacflow.train(problem, steps=2000), np.random.default_rng(0)
    inputs = dict(
        zip(("a", "air", "P"), rng.uniform([1, 280, 5], [4, 300, 50], (600, 3)).T, strict=True)
    )
    asked = {
        "times": [0, 0.3, 1],
        "at": dict(zip("xyz", rng.uniform(0, [2, 1, 1], (99, 3)).T, strict=True)),
    }
    answer = model.predict(inputs, **asked)
    assert answer["trusted"].all()
    few = {name: values[:8] for name, values in inputs.items()}
    truth = kacflow.simulate(problem, few, tolerance=1e-4, **asked)
    one = model({name: values[0] for name, values in few.items()}, 1.0, at=asked["at"])
    for name in problem.result_names:
        gaps = np.reshape(answer[name][:8] - truth[name], (8, 3, -1))
        gaps, size = np.sqrt(np.mean(gaps**2, axis=-1)), np.ptp(truth[name][:, 1:])
        assert gaps.max() < 0.01 * size, name
        assert np.mean(gaps <= answer[f"{name}_error"][:8] + truth[f"{name}_error"]) > 0.9, name
        np.testing.assert_allclose(one[name], answer[name][0, -1], atol=1e-3 * size, err_msg=name)
    assert model.predict(few)["T"].shape == (8, 11, 12)  # at the points of the file
