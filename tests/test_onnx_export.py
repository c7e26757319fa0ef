"""An ONNX file gives what `predict` does, in ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_files import questions, runner
from problems import uniform
from released_runs import RUNS

import kacflow
from kacflow import InputError, Problem

QUICK = ("2-projected-wave", "2-adam")
SAVED = [
    pytest.param(run, id=run.name, marks=() if run.name in QUICK else pytest.mark.slow)
    for run in sorted(RUNS.iterdir())
]


def assert_as_predicted(model, found, expected, precision=2e-5):
    """Networks work in float32 in `predict`, for many inputs."""
    for name in model.problem.result_names:
        values = np.reshape(expected[name], found[name].shape)
        slack = precision * np.nanmax(np.abs(values))
        np.testing.assert_allclose(found[name], values, 0, slack, err_msg=name)
        if (key := f"{name}_error") in expected:
            errors = np.ravel(expected[key])
            np.testing.assert_allclose(found[key], errors, 1e-2, slack / 100, err_msg=key)
        else:
            assert found[key][found["trusted"]] == pytest.approx(
                model.result["error"][name], rel=1e-2, abs=slack / 100
            )
    if "trusted" in expected:
        np.testing.assert_array_equal(found["trusted"], expected["trusted"], strict=True)


@pytest.mark.parametrize("run", SAVED)
def test_a_file_gives_what_predict_does_and_doubts_what_is_not_finite(run, tmp_path):
    model = kacflow.load(run)
    kacflow.export(model, path := tmp_path / "model.onnx")
    written = onnx.load(path)
    onnx.checker.check_model(written, full_check=True)
    assert written.ir_version == 8
    assert [(each.domain, each.version) for each in written.opset_import] == [("", 18)]
    call, (feed, predict) = runner(path), questions(model, 3)
    found = call(feed)
    assert_as_predicted(model, found, predict())
    for name in feed:
        spoilt = feed | {name: feed[name].copy()}
        spoilt[name][0], spoilt[name][1] = np.nan, np.inf
        again = call(spoilt)
        assert again["trusted"].tolist() == [False, False, found["trusted"][2]], name
        for result in model.problem.result_names:
            assert np.isnan(again[f"{result}_error"][:2]).all()
            np.testing.assert_array_equal(again[result][2], found[result][2])


@pytest.fixture(scope="module")
def rod(tmp_path_factory):
    """Its solution is a·sin(πx)·exp(-π²kt), and `on` switches at a time that is no float32."""
    problem = Problem(
        fields=["u"],
        equations="u_t = k*u_xx",
        domain={"x": [0, 1], "t": [0, 1]},
        parameters={"k": uniform(0.1, 0.3), "a": uniform(1, 2)},
        boundary={"rest": "u = 0"},
        initial={"u": "a*sin(pi*x)"},
        outputs={"middle": "at(u, x=0.5)", "on": "where(t > 0.3, mean(u), 0)"},
        training={"method": "reduced-basis", "steps": 1, "tolerance": "0.1%"},
    )
    kacflow.train(problem, run := tmp_path_factory.mktemp("rod") / "run")
    return run


ROWS = {"k": [0.1, 0.3, 0.2, 0.5], "a": [2, 1, 1.5, 1], "t": [1, 0.3, 0, 0.5]}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_row_has_its_own_time_and_an_error_that_holds(rod, dtype, tmp_path):
    kacflow.export(rod, tmp_path / "rod.onnx", float64=dtype == "f8")
    found = runner(tmp_path / "rod.onnx")({n: np.array(v, dtype) for n, v in ROWS.items()})
    k, a, t = map(np.array, ROWS.values())
    exact = a * np.exp(-(np.pi**2) * k * t)
    assert found["trusted"].tolist() == [True, True, True, False]
    assert found["middle"].dtype == dtype
    assert (abs(found["middle"] - exact) <= found["middle_error"])[:3].all()
    assert (found["middle_error"][:3] < 0.01).all()
    assert np.isnan(found["middle_error"][3])
    assert found["on"][1] == 0
    np.testing.assert_allclose(
        found["u"][:3], np.outer(exact[:3], np.sin(np.pi * found["x"])), 0, 0.01
    )


@pytest.mark.slow
def test_the_command_gives_only_the_results_that_are_named(rod, command):
    status, text, _ = command("export", rod, "-o", "rod.onnx", "--only", "middle,on", "--json")
    assert status == 0
    assert onnx.load("rod.onnx").doc_string == "A surrogate for: u_t = k*u_xx"
    assert json.loads(text)["takes"] == dict.fromkeys("kat", "float32[n]")
    assert list(json.loads(text)["gives"]) == [
        "middle",
        "on",
        "middle_error",
        "on_error",
        "trusted",
    ]


def test_a_file_answers_at_chosen_points_and_describes_its_arguments(command):
    Path("points.csv").write_text("x\n0.3\n0.71\n")
    run = RUNS / "2-fno"
    assert command("export", run, "-o", "u.onnx", "--at", "points.csv", "--float64")[0] == 0
    model, call = kacflow.load(run), runner("u.onnx")
    feed, predict = questions(model, 2, "f8", at="points.csv")
    found = call(feed)
    assert found["x"].tolist() == [0.3, 0.71]
    assert_as_predicted(model, found, predict())
    metadata = {each.key: json.loads(each.value) for each in onnx.load("u.onnx").metadata_props}
    assert metadata["ranges"] == {"nu": [0.05, 0.1], "t": [0, 0.3]}
    assert metadata["coordinates"] == {"x": model.coordinates["x"].tolist()}
    assert metadata["problem"]["equations"] == ["u_t + u*u_x = nu*u_xx"]
    assert call({name: each[:0] for name, each in feed.items()})["u"].shape == (0, 2)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("u.onnx", {"only": ["U"]}, "Did you mean 'u'"),
        ("u.onnx", {"only": []}, "not a field or an output"),
        ("u.onnx", {"at": {"x": [7.0]}}, "outside"),
        ("u.mlir", {"only": ["u"]}, r"--only is for \.onnx"),
        ("u.pt", {}, r"\*\.onnx"),
    ],
)
def test_what_cannot_be_written_is_refused_and_replaces_nothing(name, options, message, tmp_path):
    (path := tmp_path / name).write_text("kept")
    with pytest.raises(InputError, match=message):
        kacflow.export(RUNS / "2-projected-wave", path, **options)
    assert path.read_text() == "kept"
