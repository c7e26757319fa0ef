"""One trained diffusion operator, compared with the closed form."""

import html
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from browser import in_browser, needs_chromium
from problems import TAU, decaying_sines, even, rms

import kacflow
from kacflow import InputError, Problem
from kacflow.cores import serial_blas

TIMES = np.array([0.05, 0.5, 2, 5])
HEIGHTS = np.random.default_rng(1).random((300, 12))
STEPS = 1500


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "diffusion"
    kacflow.train("diffusion", folder, steps=STEPS)
    return folder


@pytest.fixture(scope="module")
def model(run):
    return kacflow.load(run)


def inputs_on(x, heights=HEIGHTS):
    return {"x": x, "u": decaying_sines(heights, x, [0])[:, 0]}


@pytest.mark.parametrize("x", [even(63), even(64), even(65), even(1024), even(100) ** 1.3], ids=len)
def test_the_stated_error_holds_and_is_tight_on_any_grid(model, x):
    solution = model.predict(inputs_on(x), times=TIMES)
    truth = decaying_sines(HEIGHTS, x, TIMES)
    gaps = rms(solution["u"] - truth, axis=2)
    assert np.mean(gaps / rms(truth, axis=2)) < 2e-3
    assert np.mean(gaps <= solution["u_error"]) >= 0.95
    assert np.median(solution["u_error"] / gaps) <= 4
    assert solution["trusted"].mean() >= 0.99


def test_scattered_points(model):
    at = np.array([0.9, 0.123, 1.0])
    solution = model.predict(inputs_on(even(64)), times=TIMES, at={"x": at})
    np.testing.assert_allclose(solution["u"], decaying_sines(HEIGHTS, at, TIMES), atol=2e-2)


@pytest.mark.parametrize(
    ("heights", "mean", "time"),
    [
        (10 * HEIGHTS[:2], 0, 1),
        (HEIGHTS[:2], 3, 1),
        (np.ones((1, 25)), 0, 0.01),
        (HEIGHTS[:2], 0, 6),
    ],
    ids=["amplitude", "mean", "spectrum", "time"],
)
def test_an_input_out_of_distribution_is_answered_by_the_solver(model, heights, mean, time):
    inputs = inputs_on(even(64), heights)
    inputs["u"] += mean
    solution = model.predict(inputs, times=time)
    assert not solution["trusted"].any()
    np.testing.assert_allclose(
        solution["u"], mean + decaying_sines(heights, even(64), [time]), atol=1e-9
    )
    assert np.isnan(model.predict(inputs, times=time, fallback=False)["u_error"]).all()


@pytest.mark.slow
def test_jit_vmap_and_grad(model):
    x = model.coordinates["x"]
    batch = inputs_on(x, HEIGHTS[:3])["u"]
    values = jax.jit(jax.vmap(lambda u: model({"u": u}, TIMES)["u"]))(batch)
    np.testing.assert_allclose(
        values, model.predict({"x": x, "u": batch}, times=TIMES)["u"], atol=1e-5
    )

    def first_mode(u, t):
        return 2 * model({"u": u}, t)["u"] @ np.sin(TAU * x) / len(x)

    by_input, by_time = jax.grad(first_mode, (0, 1))(batch[0], 1.0)
    decay = np.exp(-0.01 * TAU**2)
    assert by_input @ np.sin(TAU * x) == pytest.approx(decay, rel=1e-2)
    assert by_time == pytest.approx(-0.01 * TAU**2 * decay * HEIGHTS[0, 0], rel=2e-2)


@pytest.mark.slow
def test_millimetres_give_the_answer_of_metres(model):
    problem = Problem.load("diffusion", {"domain.x": [0, 1000], "parameters.kappa": 1e4})
    inputs = inputs_on(even(64))
    metres = model.predict(inputs, times=TIMES)
    millimetres = kacflow.train(problem, steps=STEPS).predict(
        inputs | {"x": 1000 * even(64)}, times=TIMES
    )
    assert np.mean(rms(metres["u"] - millimetres["u"], axis=2) <= 2 * metres["u_error"]) > 0.95


@pytest.mark.slow
def test_a_seed_and_steps_give_the_same_weights(run, tmp_path):
    kacflow.train("diffusion", tmp_path / "again", steps=STEPS)
    weights = "weights.safetensors"
    assert (tmp_path / "again" / weights).read_bytes() == (run / weights).read_bytes()


def test_a_moved_run_answers_alike_in_a_new_process(run, model, tmp_path):
    moved = shutil.copytree(run, tmp_path / "elsewhere")
    np.savez(tmp_path / "in.npz", **inputs_on(even(64)))
    words = [sys.executable, "-m", "kacflow", "predict", moved, "in.npz", "-o", "out.npz"]
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # more would sum in another order
    subprocess.run(words, cwd=tmp_path, env=one_thread, check=True, capture_output=True)
    with np.load(tmp_path / "out.npz") as written, serial_blas():
        for name, values in model.predict(tmp_path / "in.npz").items():
            np.testing.assert_array_equal(written[name], values)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": even(8), "u": [[0, 1, np.nan, 0, 0, 0, 0, 0]]}, r"'u' has NaN at index \[0, 2\]"),
        ({"x": even(8), "u": np.zeros((8, 2))}, r"has shape \(8, 2\), and needs \(N, 8\)"),
        ({"x": even(8)}, "lacks 'u'"),
        ({"u": np.zeros(8)}, "lacks the coordinate 'x'"),
        ({"x": even(8), "U": np.zeros(8)}, "Did you mean 'u'"),
        ({"x": even(8), "u": np.zeros(8), "kappa": 1}, "would be ignored"),
        ({"x": 1000 * even(8), "u": np.zeros(8)}, "outside the domain"),
    ],
)
def test_bad_inputs_are_refused_by_name(model, arrays, message):
    with pytest.raises(InputError, match=message):
        model.predict(arrays)


@pytest.mark.parametrize("name", ["run.json", "model.json", "weights.safetensors", "problem.toml"])
def test_a_damaged_run_is_refused(run, tmp_path, name):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / name).write_bytes((run / name).read_bytes()[:-9])
    with pytest.raises(InputError, match=f"damaged: {name}"):
        kacflow.load(copy)


def test_a_newer_run_is_refused(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade kacflow"):
        kacflow.load(copy)


def test_saving_destroys_nothing_unasked(model, tmp_path):
    model.save(tmp_path / "run")
    with pytest.raises(InputError, match="already holds a run"):
        kacflow.train("diffusion", tmp_path / "run")
    model.save(tmp_path / "run", overwrite=True)
    (tmp_path / "run" / "notes.txt").write_text("mine")
    model.save(tmp_path / "run", overwrite=True)
    assert (tmp_path / "run" / "notes.txt").read_text() == "mine"
    with pytest.raises(InputError, match="is not a run"):
        model.save(tmp_path, overwrite=True)


def test_a_summary_and_a_check_of_many_inputs(model, run, command):
    heights = np.random.default_rng(2).random((5000, 12))
    np.savez("in.npz", **inputs_on(even(64), heights))
    words = ["-o", "out.npz", "--times", 1, "--summary", "--verify", 20, "--json"]
    notes = json.loads(command("predict", run, "in.npz", *words)[1])
    truth = decaying_sines(heights, even(64), [1])
    with np.load("out.npz") as out:
        np.testing.assert_allclose(out["u_mean"], truth.mean(0), atol=1e-3)
        np.testing.assert_allclose(out["u_std"], truth.std(0), atol=1e-3)
        np.testing.assert_allclose(out["u_q95"], np.quantile(truth, 0.95, axis=0), atol=3e-3)
    gaps = model.predict(inputs_on(even(64), heights[:300]), times=1)["u"] - truth[:300]
    assert notes["verified"]["u"]["error"] == pytest.approx(rms(gaps), rel=0.3)
    assert notes["verified"]["u"]["covered"] >= 0.9


def test_a_late_bad_input_is_named_and_leaves_the_old_output(run, command, tmp_path):
    inputs = inputs_on(even(16), np.tile(HEIGHTS, (15, 1)))
    inputs["u"][4400, 3] = np.nan
    np.savez("in.npz", **inputs)
    (tmp_path / "out.npz").write_text("old")
    assert "[4400, 3]" in command("predict", run, "in.npz", "-o", "out.npz", "--no-fallback")[2]
    assert (tmp_path / "out.npz").read_text() == "old"


def test_evaluate_scores_a_reference_and_refuses_one_of_another_equation(model):
    times = np.append(0, TIMES)
    reference = {"x": even(64), "t": times, "u": decaying_sines(HEIGHTS, even(64), times)}
    gaps = model.predict(inputs_on(even(64)), times=times)["u"] - reference["u"]
    assert kacflow.evaluate(model, reference)["fields"]["u"]["error"] == pytest.approx(rms(gaps))
    with pytest.raises(InputError, match="does not solve the stated equation"):
        kacflow.evaluate(model, reference | {"u": decaying_sines(HEIGHTS, even(64), times, 0.011)})


EXPORTED = """
import sys, jax, numpy as np
network = jax.export.deserialize(bytearray(open("u.stablehlo", "rb").read()))
np.save("out.npy", network.call({"u": np.load("in.npy"), "t": np.ones(3, "f4")})["u"])
assert "kacflow" not in sys.modules
"""


def test_an_export_runs_without_kacflow(model, tmp_path):
    kacflow.export(model, tmp_path / "u.stablehlo")
    x = model.coordinates["x"]
    np.save(tmp_path / "in.npy", inputs_on(x, HEIGHTS[:3])["u"].astype("f4"))
    subprocess.run([sys.executable, "-c", EXPORTED], cwd=tmp_path, check=True)
    np.testing.assert_allclose(
        np.load(tmp_path / "out.npy"), decaying_sines(HEIGHTS[:3], x, [1])[:, 0], atol=5e-3
    )


@needs_chromium
def test_the_report_draws_in_a_browser_and_keeps_text_as_text(tmp_path):
    hostile = "</script><script>document.title='ran'</script>"
    (tmp_path / "k<b>.csv").write_text(f"x,{hostile}\n0,1\n1,1\n")
    table = {"file": str(tmp_path / "k<b>.csv"), "variable": hostile}
    problem = Problem.load(
        "diffusion",
        {
            "initial.u": "w*s",
            "parameters.w": table,
            "parameters.s": {"random": "sines", "modes": 2},
        },
    )
    kacflow.train(problem, tmp_path / "run", steps=10)
    text = (tmp_path / "run/report.html").read_text("utf-8")
    page = in_browser(text, "return document.documentElement.outerHTML", tmp_path)
    assert "<title>kacflow report: u</title>" in page
    assert html.escape(hostile, quote=False) in page
    assert (page.count("<output>t = "), page.count('width="720"'), page.count("<math")) == (2, 6, 1)
    assert "sliders" not in page  # an input is a function


def test_a_run_reads_nothing_outside_its_folder(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "picture.png").unlink()
    (copy / "picture.png").symlink_to(run / "picture.png")
    with pytest.raises(InputError, match="link to a file outside"):
        kacflow.load(copy)
