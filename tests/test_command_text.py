"""The text that each command prints: from saved runs where that is quick, else from summaries."""

import json
import re
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from problems import decaying_sines, even

import kacflow
from kacflow.cli import display, progress
from kacflow.report import words

RUNS = Path(__file__).parent / "runs"
SURROGATE, SOLUTION = RUNS / "1-operator", RUNS / "1-solution"
NUMBER = r"[\d.e+-]+"


def table(text):
    return dict(re.split(r"  +", line, maxsplit=1) for line in text.splitlines())


def saved_result(run, **changes):
    return json.loads((run / "result.json").read_text()) | changes


def save_sines(heights, times=None):
    solutions = decaying_sines(np.array(heights), even(16), times or [0])
    arrays = {"u": solutions, "t": times} if times else {"u": solutions[:, 0]}
    np.savez("in.npz", x=even(16), **arrays)


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 modes"), (1, "1 mode"), (2, "2 modes"), (1001, "1,001 modes")]
)
def test_a_noun_agrees_with_its_count(count, text):
    assert words.counted(count, "mode") == text


@pytest.mark.parametrize(
    ("fraction", "text"), [(0.00123, "0.12%"), (0.99, "99%"), (0.996, "100%"), (12.3, "1230%")]
)
def test_a_large_percentage_has_no_exponent(fraction, text):
    assert words.percent(fraction) == text


def test_check_lists_the_problem_and_what_applies():
    summary = {
        "fields": ["u"],
        "equations": ["u_t - k*u_xx = 0"],
        "domain": {"x": [0.0, 2.0], "y": [0.0, 1.0]},
        "periodic": ["y"],
        "boundary": {"left": ["Dirichlet for u"], "right": []},
        "inputs": {"k": [], "u": ["x", "y"]},
        "unknowns": {},
        "observations": {"probe": {"count": 1, "of": "u"}},
        "linear": True,
        "methods": {"pinn": "It has inputs."},
        "solvers": {"fem": None},
        "training": {"network": None, "reason": "it takes long"},
    }
    assert table(display.format_check(summary)) == {
        "Fields": "u",
        "Equation 1": "u_t - k*u_xx = 0",
        "Domain": "x from 0 to 2, y from 0 to 1; periodic in y",
        "Boundary left": "Dirichlet for u",
        "Boundary right": "no condition",
        "Inputs": "k, u(x, y)",
        "Unknowns": "none",
        "Column probe": "1 reading of u",
        "Linear": "yes",
        "Method pinn": "does not apply. It has inputs.",
        "Solver fem": "applies",
        "Network": "will be chosen when training starts, since it takes long",
    }


def test_sample_names_the_file_and_its_shapes(command):
    output = command("sample", "diffusion", "-n", 3, "-o", "in.npz")[1]
    with np.load("in.npz") as inputs:
        assert output == f"Wrote in.npz: u (3, {len(inputs['x'])}).\n"


def test_train_describes_a_surrogate():
    assert table(display.format_training(saved_result(SURROGATE), Path("run"))) == {
        "Trained": "300 steps in 30 s, until the steps were done",
        "Network": "reduced on 16 points, since 2 modes hold the inputs, and 2 the solutions",
        "Training targets": "8,192 samples from the feynman-kac solver, with 16 points and "
        "24 steps",
        "Error of u": "3.3e-05 root mean square (relative error 0.014%); largest 0.00048; "
        "relative L2 0.0061%",
        "Measured on": "208 held-out samples, against the spectral solver, with 16 points and "
        "24 steps",
        "Picture": "run/picture.png",
        "Report": "run/report.html",
    }


def test_train_describes_a_reduced_basis():
    basis = {"network": "galerkin", "status": "converged", "basis": {"modes": 16, "solves": 6}}
    rows = words.training_rows(saved_result(SURROGATE, reason="it is linear", **basis))
    assert rows["Trained"] == "in 30 s, until more modes no longer helped"
    assert rows["Method"] == "reduced basis on 16 points, since it is linear"
    assert rows["Basis"] == "16 modes, from 6 solves"


def test_train_says_when_polynomial_chaos_ran_out_of_solves():
    basis = {"modes": 7, "terms": 3000, "solves": 123, "snapshot_error": 0.04, "aim": 1e-5}
    result = saved_result(SURROGATE, status="converged", basis=basis)
    assert words.training_rows(result)["Trained"] == "in 30 s, until its limit on solves"


def test_elements_on_a_mesh_go_by_their_order():
    settings = {"grid": [900], "element_order": 3, "degrees_of_freedom": 1800, "steps": 4}
    assert words.describe_settings(settings) == "elements of order 3, 1,800 unknowns and 4 steps"


def test_train_describes_one_solution():
    result = saved_result(SOLUTION, steps=1, resumed_from_step=2000, windows=3, energy_error=0.123)
    result["error"]["slope"] = None
    rows = words.training_rows(result)
    assert rows["Trained"] == "1 step in 16 s, resumed from step 2,000, until the steps were done"
    assert rows["Network"] == (
        "mlp with 169 weights, trained on 507 points in each of 3 time windows by "
        "levenberg-marquardt"
    )
    assert "; largest 3.7e-07 at x = 0.7352; " in rows["Error of u"]
    assert rows["Error of slope"] == "unverified"
    assert rows["Output total"] == "0.71220653"
    assert rows["Energy error"] == "0.12, by the method's own estimate"
    assert rows["Checked by"] == "the fem solver"


@pytest.mark.parametrize("path", sorted(RUNS.glob("*/result.json")), ids=lambda p: p.parent.name)
def test_every_saved_result_is_put_in_words(path):
    result = saved_result(path.parent)
    rows = words.training_rows(result)
    method = result["method"].replace("-", " ")
    label, start = ("Method", method) if "basis" in result else ("Network", result["network"])
    assert rows[label].startswith(start)
    assert {f"Error of {name}" for name in result["error"]} <= rows.keys()
    assert "None" not in " ".join(rows.values())


def test_train_describes_an_inverse_problem():
    series = {"count": 19, "misfit": 0.5, "noise": 0.5}
    result = saved_result(
        SOLUTION,
        unknowns={
            "a": {"value": 2.0, "low": 1.5, "high": 2.5, "on_bound": None},
            "p": {"at": {}, "on_bound": "low"},
        },
        inseparable=[["a", "b"], ["c"]],
        observations={
            name: series | {"given_noise": noise}
            for name, noise in {"T": None, "p": 0.45, "q": 0.1}.items()
        },
    )
    rows = words.training_rows(result)
    assert rows["Unknown a"] == "2, with a 95% interval of 1.5 to 2.5"
    assert rows["Unknown p"].startswith("a function, which result.json holds")
    assert "It ended on its low bound" in rows["Unknown p"]
    assert rows["Warning"] == "The data cannot separate a and b; and say nothing of c."
    misfit = "0.5 between a forward solve and 19 readings; the noise is "
    assert rows["Misfit of T"] == misfit + "estimated as 0.5"
    assert rows["Misfit of p"] == misfit + "given as 0.45"
    assert rows["Misfit of q"] == misfit + "given as 0.1, which is too little to explain it"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tolerance_met": True}, ""),
        ({"status": "diverged"}, "Training diverged. run holds the best model before that."),
        ({"failure": "The fit failed."}, "The fit failed. run holds the model."),
        (
            {"tolerance_met": False},
            "The tolerance was missed. run holds the model; try more --seconds.",
        ),
    ],
)
def test_train_says_why_a_run_falls_short(command, monkeypatch, changes, message):
    model = SimpleNamespace(result=saved_result(SURROGATE, **changes))
    monkeypatch.setattr(kacflow, "train", lambda *args, **options: model)
    status, output, messages = command("train", "diffusion", "-o", "run")
    assert status == (3 if message else 0)
    assert output.startswith("Trained")
    assert messages.partition("kacflow: ")[2].strip() == message


def test_progress_gives_the_step_the_error_and_the_fraction_done():
    by_steps = SimpleNamespace(steps=4000)
    now = SimpleNamespace(activity="training", budget=by_steps, steps=1000, error=0.012)
    assert progress.training_status(now) == ("training, step 1,000: relative error 1.2%", 0.25)
    by_time = SimpleNamespace(steps=None, seconds=1000, start_time=time.monotonic() - 500)
    now = SimpleNamespace(activity="calibrating", budget=by_time, steps=1000, error=None)
    assert progress.training_status(now) == ("calibrating", pytest.approx(0.5, abs=0.01))


@pytest.mark.slow
def test_predict_states_a_surrogates_error_and_verifies_it(command):
    save_sines([[0.5, 0.5], [0.2, 0.7]])
    output = command("predict", SURROGATE, "in.npz", "-o", "out.npz", "--verify", 1)[1]
    assert re.fullmatch(
        r"Wrote out.npz: u \(2, 11, 16\)\.\n"
        rf"Stated error of u: {NUMBER} \(median\), {NUMBER} \(largest\)\n"
        rf"Verified u on 1 input: true error {NUMBER} \(relative error {NUMBER}%\), "
        rf"stated {NUMBER}, which held in \d+% of snapshots\.\n",
        output,
    )


@pytest.mark.parametrize(
    ("notes", "text"),
    [
        (
            {"inputs": 1, "trusted": 0},
            "1 of 1 input is out of distribution (size: 1).\n"
            "The surrogate answered it, with no stated error.",
        ),
        (
            {"inputs": 2000, "trusted": 1998, "fallback": {"tolerance_met": True}},
            "2 of 2,000 inputs are out of distribution (size: 1).\n"
            "A classical solver answered them.",
        ),
        (
            {"inputs": 2, "trusted": 1, "fallback": {"tolerance_met": False}},
            "1 of 2 inputs is out of distribution (size: 1).\n"
            "A classical solver answered it, but reached its limit on work: see the error.",
        ),
    ],
)
def test_predict_says_what_answered_the_inputs_that_are_out_of_distribution(notes, text):
    summary = {
        "output": "out.npz",
        "shapes": {"u": (1,)},
        "stated_error": {"u": None},
        "unlike_the_family": {"size": 1},
    }
    assert display.format_prediction(summary | notes) == f"Wrote out.npz: u (1,).\n{text}"


def test_predict_states_one_solutions_errors_and_refuses_a_surrogates_options(command):
    Path("at.csv").write_text("x\n0.25\n0.5\n")
    arguments = ("predict", SOLUTION, "at.csv", "-o", "out.csv")
    assert "Stated error of u: 1.7e-07" in command(*arguments)[1].splitlines()
    status, _, messages = command(*arguments, "--summary")
    assert status == 2
    assert "This run is one solution" in messages


def test_evaluate_scores_a_surrogate_and_warns_of_inputs_out_of_distribution(command):
    save_sines([[0.5, 0.5], [50, 50]], times=[0, 0.5, 1])
    rows = table(command("evaluate", SURROGATE, "in.npz")[1])
    assert rows["Reference"].startswith("solves the stated equation to a relative error of ")
    assert rows["Reference"].endswith(", checked on 2 of 2 inputs")
    assert re.match(rf"true error {NUMBER} .*; relative L2 {NUMBER}%", rows["Field u"])
    assert rows["Warning"].startswith("1 of 2 inputs is out of distribution.")


def test_evaluate_says_when_nothing_could_be_checked():
    scores = {"error": 0.123, "stated": None, "error_share": None, "relative_l2": None}
    assert table(display.format_evaluation({"reference_gap": None, "fields": {"u": scores}})) == {
        "Reference": "could not be checked against the equation",
        "Field u": "true error 0.12, no stated error",
    }


@pytest.mark.parametrize(
    ("notes", "text"),
    [
        ({"solver": "fem", "grid": [8, 4], "steps": 1}, "8×4 points and 1 step."),
        ({"solver": "particles", "walkers": 4096, "steps": 16}, "4,096 particles and 16 steps."),
        (
            {"solver": "fem", "grid": [1200], "tolerance_met": False},
            "1,200 points. It reached its limit on work.",
        ),
    ],
)
def test_simulate_names_the_solver_and_its_resolution(notes, text):
    summary = {
        "output": "out.npz",
        "shapes": {"u": (1, 8)},
        "tolerance_met": True,
        "stated_error": {"u": {"median": 0.0123, "largest": 0.5}},
    }
    assert display.format_simulation(summary | notes).splitlines() == [
        "Wrote out.npz: u (1, 8).",
        f"Solved by the {notes['solver']} solver, with {text}",
        "Stated error of u: 0.012 (median), 0.5 (largest)",
    ]


def test_export_lists_what_the_function_takes_and_gives(command):
    rows = table(command("export", SURROGATE, "-o", "u.mlir")[1])
    assert list(rows) == ["Wrote", "Takes", "Gives"]
    assert re.search(r"\bu \S*\w+, ?16", rows["Takes"])


def comparison(fastest_solver="spectral", speedup=40.0, pays_after=1500):
    timings = {"error_share": 0.012, "single_ms": 2.5, "batch_ms": 0.125}
    return {
        "network": timings,
        "solvers": {
            "spectral": timings | {"batch_ms": 5.0, "grid": [32], "steps": 10},
            "fem": None,
            "particles": timings | {"walkers": 200, "estimated": True},
        },
        "batch": 256,
        "training_seconds": 7.3,
        "fastest_solver": fastest_solver,
        "speedup": speedup,
        "pays_after": pays_after,
    }


def test_compare_has_a_row_for_each_side():
    assert display.format_comparison(comparison()).splitlines()[:-1] == [
        "           relative error  one input       each of 256",
        "surrogate  1.2%            2.5 ms          0.125 ms",
        "spectral   1.2%            2.5 ms          5 ms            32 points and 10 steps",
        "fem        does not reach that error at a useful cost",
        "particles  1.2%            2.5 ms          0.125 ms        estimated, with 200 particles",
    ]


@pytest.mark.parametrize(
    ("summary", "conclusion"),
    [
        (
            comparison(),
            "In a batch, the surrogate is 40 times as fast as spectral. Its 7 s of training pay "
            "for themselves after 1,500 solves. For fewer, use the solver.",
        ),
        (
            comparison(speedup=12345.6, pays_after=1),
            "In a batch, the surrogate is 12,346 times as fast as spectral. Its 7 s of training "
            "pay for themselves after 1 solve.",
        ),
        (
            comparison(speedup=0.5, pays_after=None),
            "Use the solver: at the same error, spectral takes 0.5 times as long as the surrogate.",
        ),
        (
            comparison(pays_after=None),
            "Use the solver: the surrogate's error is too large for its speed to matter.",
        ),
        (
            comparison(speedup=0.5, pays_after=None) | {"fastest_solver": "reduced-basis"},
            "Train with --method reduced-basis: at the same error, it takes 0.5 times as long as "
            "the surrogate.",
        ),
        (comparison(None, None, None), "No solver reaches the surrogate's error at a useful cost."),
    ],
)
def test_compare_ends_with_its_conclusion(command, monkeypatch, summary, conclusion):
    monkeypatch.setattr(kacflow, "compare", lambda run: summary)
    status, output, _ = command("compare", "run")
    assert (status, output.splitlines()[-1]) == (0, conclusion)
    assert json.loads(command("compare", "run", "--json")[1]) == summary
