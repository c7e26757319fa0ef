"""Runs of each released format version keep opening, and keep their answers."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from problems import SQUARE, decaying_sines, even, rms, walled
from released_runs import RUNS, answers, read_golden

import kacflow
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.runs import checkpoint, folder
from kacflow.runs.folder import FORMAT_VERSION
from kacflow.runs.schema import CHECKPOINT_COMPONENTS

SAVED = sorted(RUNS.iterdir())


@pytest.mark.parametrize("run", SAVED, ids=lambda run: run.name)
def test_a_released_run_gives_its_answers_as_it_is_and_in_the_latest_format(run, tmp_path):
    """Networks work in float32, whose rounding differs between processors."""
    model, (asked, golden) = kacflow.load(run), read_golden(run)
    found = answers(model, asked)
    assert model.result == json.loads((run / "result.json").read_text())
    assert set(found) == set(golden)
    precision = 1e-9 if isinstance(model, kacflow.OneSolution) else 2e-5
    for name, values in golden.items():
        if name == "trusted":
            assert found[name].tolist() == values.tolist() == [True, True, True, False]
        elif name.endswith("_error"):
            np.testing.assert_allclose(found[name], values, rtol=1e-3, err_msg=name)
        else:
            rows = slice(-1) if "trusted" in golden and name in model.problem.result_names else ...
            slack = precision * np.nanmax(np.abs(values[rows]))  # NaN is outside an input's shape
            np.testing.assert_allclose(found[name][rows], values[rows], 0, slack, err_msg=name)
    if (run / "checkpoint.safetensors").exists():
        (saved,) = checkpoint.load(run)
        assert saved.state.steps == model.result["steps"]
        assert not saved.differences(model.problem)
        checkpoint.save(saved, tmp_path)
        (again,) = checkpoint.load(tmp_path)
        np.testing.assert_equal(jax.tree.leaves(again.state), jax.tree.leaves(saved.state))
    model.save(copy := tmp_path / "copy")
    assert json.loads((copy / "run.json").read_text())["format_version"] == FORMAT_VERSION
    np.testing.assert_equal(answers(kacflow.load(copy), asked), found)


def test_the_runs_of_the_latest_version_hold_every_component():
    trees = [(run / "model.json").read_text() for run in RUNS.glob(f"{FORMAT_VERSION}-*")]
    for file in RUNS.glob(f"{FORMAT_VERSION}-*/checkpoint.safetensors"):
        trees.append(safetensors.numpy.load_file(file)["tree"].tobytes().decode())
    found = set(re.findall(r'"component": "([^"]+)"', "".join(trees)))
    assert found == {component.name for component in CHECKPOINT_COMPONENTS}


def test_the_runs_of_version_1_hold_every_class_of_that_version():
    trees = [(run / "model.json").read_text() for run in RUNS.glob("1-*")]
    for file in RUNS.glob("1-*/checkpoint.safetensors"):
        trees.append(safetensors.numpy.load_file(file)["tree"].tobytes().decode())
    assert len(set(re.findall(r'"class": "([^"]+)"', "".join(trees)))) == 52


def test_a_released_fit_trains_further(tmp_path):
    run = shutil.copytree(RUNS / "1-unknown-function", tmp_path / "run")
    steps = kacflow.load(run).result["steps"]
    result = kacflow.train(run / "problem.toml", run, steps=steps + 1, resume=True).result
    assert (result["resumed_from_step"], result["steps"]) == (steps, steps + 1)


@pytest.mark.slow
def test_a_released_operator_trains_further_on_the_mesh_that_it_was_saved_with(tmp_path):
    run = shutil.copytree(RUNS / "2-mesh", tmp_path / "run")
    saved = folder.load(run)
    steps = saved.result["steps"]
    model = kacflow.train(run / "problem.toml", run, steps=steps + 1, resume=True)
    assert model.result["resumed_from_step"] == steps
    np.testing.assert_equal(folder.load(run).components["layout"], saved.components["layout"])


def test_an_operator_of_version_1_solves_its_equation():
    exact = decaying_sines(np.array([[0.3, 0.6]]), even(16), np.array([0, 1]))
    solution = kacflow.load(RUNS / "1-operator").predict({"x": even(16), "u": exact[:, 0]}, times=1)
    assert solution["trusted"].all()
    assert rms(solution["u"][:, 0] - exact[:, 1]) <= solution["u_error"] < 0.01


def test_one_solution_of_version_1_solves_its_equation():
    model = kacflow.load(RUNS / "1-solution")
    np.testing.assert_allclose(
        model.predict({"x": even(9)})["u"], even(9) + np.sin(3 * np.pi * even(9)), atol=1e-2
    )


def test_a_box_has_the_scales_that_released_checkpoints_were_trained_under():
    """They are not stored, and are measured again at random points of the boundary."""
    problem = walled("u_t = u_xx + u_yy", "u = exp(x + t)*(1 + y)", "exp(x)*(1 + y)", SQUARE)
    scales = CollocationProblem(problem).scales
    found = [*scales.shifts, *scales.amplitudes, scales.wavenumbers[0]]
    assert found == pytest.approx([3.593804335809295, 6.37457307406971, 3.4991486475996174], 1e-12)
