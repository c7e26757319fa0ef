"""A report's sliders give what `predict` does, in a browser and with no connection."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from browser import in_browser, needs_chromium
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import colormaps
from matplotlib.image import imread
from problems import SQUARE, circle, periodic, rms, uniform, walled

import kacflow
from kacflow import limits
from kacflow.api import sliders as api
from kacflow.graphs.loops import JavaScript, write_loops
from kacflow.graphs.lowering import lower
from kacflow.report.packing import pack_coarsely
from kacflow.report.page import ReportFigures, render_report
from kacflow.report.rounding import pack_tables
from kacflow.runs import folder

pytestmark = pytest.mark.filterwarnings("ignore::kacflow.FailureWarning")

RUNS = Path(__file__).parent / "runs"
ROD = walled(
    "u_t = k*u_xx + q",
    "u = 0",
    initial="0",
    parameters={
        "k": {"random": "log_uniform", "low": 0.1, "high": 10},
        "q": {"random": "normal", "mean": 5, "std": 1},
    },
    outputs={"hottest": "maximum(u)", "slope": "u_x"},
)
# It moves every slider, and then types a number that is out of range.
MOVES = """
const texts = selector => all(selector).map(each => each.textContent);
const seen = [], names = texts(".control label");
const boxes = all(".control [type=text]"), ranges = all(".control [type=range]");
function look() {
  const inputs = Object.fromEntries(boxes.map((box, k) => [names[k], Number(box.value)]));
  const results = surrogate(inputs);
  for (const [name, x] of Object.entries(results))
    results[name] = Array.from(x.length ? x : [x], String);
  const [outputs, values, errors] = ["span", "b", "small"].map(tag => texts(".outputs " + tag));
  seen.push({ inputs, results, outputs, values, errors, verdict: one(".verdict").textContent });
}
look();
for (const first of [130, 870]) {
  for (const [k, slider] of ranges.entries()) await enter(slider, (first + 310 * k) % 1000);
  look();
}
await enter(ranges[0], 1000);
await enter(boxes[0], 2 * Number(boxes[0].value) - seen[0].inputs[names[0]]);
look();
return seen;
"""


def page_of(run):
    run = folder.load(run)
    figures = ReportFigures(b"", [])
    return render_report(run.problem, run.result, figures, api.sliders_of(run)).decode()


def assert_as_predicted(model, page, tmp_path):
    """Return what the page showed at each of its `MOVES`, once that is checked."""
    domain, seen = model.problem.domain, in_browser(page, MOVES, tmp_path)
    axes = ["x"] if domain.is_hypercube else list(map(domain.names.name_of, domain.axes))
    assert len({json.dumps(each["inputs"]) for each in seen}) == 4
    for each, is_inside in zip(seen, [True, True, True, False], strict=True):
        inputs = dict(each["inputs"])
        found = {name: np.array(x, float) for name, x in each["results"].items()}
        assert found["trusted"] == is_inside == each["verdict"].startswith("Trusted")
        if not is_inside:
            assert set(each["errors"]) <= {"no stated error", "unbounded"}
            continue
        some = slice(None, None, len(found[axes[0]]) // 200 + 1)
        at = None if domain.is_hypercube else {axis: found[axis][some] for axis in axes}
        times = inputs.pop("t", None)
        expected = model.predict(inputs, times=times, at=at, fallback=False)
        assert expected["trusted"].all()
        for name in model.problem.result_names:
            values, error = expected[name].ravel(), expected[f"{name}_error"].item()
            gaps = (found[name][some] - values)[np.isfinite(values)]
            if name not in model.result.get("unbounded", {}):
                assert len(gaps) >= 0.9 * len(values)  # a point on a moved boundary may be outside
                assert rms(gaps) <= 0.02 * error + 1e-6 * np.nanmax(np.abs(values)), name
            np.testing.assert_allclose(found[f"{name}_error"], error, rtol=5e-3, err_msg=name)
        for name, value, error in zip(each["outputs"], each["values"], each["errors"], strict=True):
            if error != "unbounded":
                exact = expected[name].item()
                stated = max(expected[f"{name}_error"].item(), 1e-6 * abs(exact))
                assert float(error.removeprefix("± ")) == pytest.approx(stated, rel=0.06)
                assert abs(float(value) - exact) <= max(0.15 * stated, 1e-6 * abs(exact))
    return seen


@pytest.fixture(scope="module")
def rod(tmp_path_factory):
    run = tmp_path_factory.mktemp("rod") / "run"
    return kacflow.train(ROD, run, steps=5, tolerance="1%"), run


@needs_chromium
def test_a_trained_runs_page_gives_what_predict_does(rod, tmp_path):
    model, run = rod
    page = (run / "report.html").read_text("utf-8")
    first, second, *_ = assert_as_predicted(model, page, tmp_path)
    assert first["inputs"] == {"k": 1, "q": 5, "t": 0.5}
    assert second["inputs"] == pytest.approx({"k": 0.1 * 100**0.13, "q": 4.64, "t": 0.75}, rel=3e-3)
    assert first["outputs"] == ["hottest"]
    assert len(page) < 1e6


def test_a_saved_copy_has_the_sliders(rod, tmp_path):
    model, run = rod
    model.save(tmp_path / "a")
    kacflow.load(run).save(tmp_path / "b")
    for copy in "ab":
        assert "function model(" in (tmp_path / copy / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_run_with_no_folder_and_a_resumed_one_have_the_sliders(tmp_path):
    kacflow.train(ROD, steps=5, tolerance="1%").save(tmp_path / "a")
    kacflow.train(ROD, tmp_path / "b", steps=5, tolerance="1%")
    (tmp_path / "b/report.html").unlink()
    kacflow.train(ROD, tmp_path / "b", steps=5, tolerance="0.5%", resume=True)
    for copy in "ab":
        assert "function model(" in (tmp_path / copy / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("limit", "words"),
    [("PAGE_MODEL_BYTES", "past the limit of 0.001 MB"), ("PAGE_MODEL_OPERATIONS", "operations")],
)
def test_a_model_past_a_limit_is_left_out_with_a_sentence(monkeypatch, limit, words):
    monkeypatch.setattr(limits, limit, 1000)
    page = page_of(RUNS / "2-projected-drift")
    assert words in re.search("This page has no sliders: (.*)</p>", page)[1]
    assert "function model(" not in page


@pytest.mark.slow
def test_a_fault_in_the_sliders_loses_no_run(monkeypatch, tmp_path):
    monkeypatch.setattr(api, "lower", lambda *_: {}["<b>"])
    kacflow.train(ROD, tmp_path, steps=5, tolerance="1%")
    assert kacflow.load(tmp_path).predict({"k": 1, "q": 5})["trusted"].all()
    assert "(KeyError: &#39;&lt;b&gt;&#39;)" in (tmp_path / "report.html").read_text("utf-8")


@given(st.integers(1, 700), st.floats(1e-20, 1e20), st.floats(-1e3, 1e3), st.sampled_from([8, 16]))
def test_coarse_values_are_within_a_level_of_their_block(size, scale, offset, bits):
    values = scale * (offset + np.random.default_rng(size).uniform(size=size))
    gaps = pack_coarsely(values, bits)[1] - values
    assert np.abs(gaps).max() <= scale * (0.51 / 2**bits + 1e-7 * abs(offset))


@pytest.mark.parametrize(("error", "codes"), [(1, "u1 u2"), (4e-3, "u2 f4"), (1e-9, "f4 f4")])
def test_a_table_is_rounded_only_where_the_stated_error_hides_it(error, codes):
    large, small = (np.random.default_rng(0).normal(size=size) for size in (400_000, 40_000))

    def function(given):
        u = jnp.concatenate([given["k"] * large / 100, given["k"] * small * 100])
        return {"u": u, "u_error": given["k"] * error, "trusted": given["k"] > 0}

    with jax.enable_x64(True):
        graph = lower(function, {"k": jax.ShapeDtypeStruct((), float)})
    tables = sorted(write_loops(graph, JavaScript(), "f").tables, key=len, reverse=True)
    assert [each[0] for each in pack_tables(tables, graph, [{"k": 1.0}])] == codes.split()


@pytest.mark.slow
@needs_chromium
@pytest.mark.parametrize("name", ["projected-drift", "projected-part", "projected-wave", "paths"])
def test_a_saved_model_gives_what_predict_does(name, tmp_path):
    assert_as_predicted(kacflow.load(RUNS / f"2-{name}"), page_of(RUNS / f"2-{name}"), tmp_path)


K = {"k": uniform(1, 2)}
KINDS = {
    "nonlinear": walled("div((1 + u^2)*grad(u)) + 5*k = 0", "u = 0", domain=SQUARE, parameters=K),
    "nonlinear in time": walled("u_t = k*u_xx - u^3 + 9", "u = 0", "0", parameters=K),
    "length": walled("u_xx = -1", "u = 0", domain={"x": [0, "k"]}, parameters=K),
    "plane shape": "pierced-strip",
    "solid shape": "fin-design",
    "plane mesh": "bracket",
    "backwards": "call-option",
    "hole": walled(
        "laplace(u) = -k",
        "u = 0",
        domain=SQUARE | {"holes": {"bore": circle(0.2, 0.4, 0.5)}},
        parameters=K,
    ),
    "periodic": periodic("u_t + u*u_x = 0.05*u_xx", "k*sin(2*pi*x)", parameters=K),
    "neural field": "laser",
    "solid box": walled("laplace(u) = -k*x", "u = 0", domain=SQUARE | {"z": [0, 2]}, parameters=K),
}


@pytest.mark.slow
@needs_chromium
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_gives_what_predict_does(kind, tmp_path):
    model = kacflow.train(KINDS[kind], tmp_path / "run", steps=30)
    assert_as_predicted(model, (tmp_path / "run/report.html").read_text("utf-8"), tmp_path)


@pytest.mark.slow
@needs_chromium
def test_a_map_is_drawn_on_each_inputs_own_shape(tmp_path):
    """The field is the height, in a square with a hole of radius `r`."""
    domain = SQUARE | {"holes": {"bore": circle("r", 0.5, 0.5)}}
    problem = walled("laplace(u) = 0", "u = y", domain=domain, parameters={"r": uniform(0.1, 0.3)})
    kacflow.train(problem, tmp_path / "run", steps=30)
    page = (tmp_path / "run/report.html").read_text("utf-8")
    page += "<style>body > :not(#sliders), .side, .controls { display: none !important }</style>"
    page += "<style>#sliders { display: block }</style>"
    for radius in (0.1, 0.3):
        in_browser(page, f'await enter(one("[type=text]"), {radius})', tmp_path, tmp_path / "a.png")
        image = imread(tmp_path / "a.png")[..., :3]
        coloured = np.ptp(image, axis=2) > 0.2
        rows = np.flatnonzero(coloured.sum(axis=1) > 100)
        left = np.argmax(coloured[rows[5]])
        square = np.s_[rows[0] : rows[-1] + 1, left : left + len(rows)]
        assert 1 - coloured[square].mean() == pytest.approx(np.pi * radius**2, abs=0.01)
        heights = 1 - (np.arange(len(rows)) + 0.5) / len(rows)
        expected = colormaps["viridis"](heights)[:, :3]
        np.testing.assert_allclose(image[square][2:-2, 20], expected[2:-2], atol=0.03)


@pytest.mark.slow
@needs_chromium
def test_a_box_that_holds_no_number_changes_nothing_and_says_so(rod, tmp_path):
    script = """const seen = [], box = one("[type=text]");
        const look = () => seen.push([".verdict", ".outputs b"].map(s => one(s).textContent));
        look();
        for (const text of ["", "0,5", "1e999", "-1", " 2 "]) { await enter(box, text); look(); }
        one("[name=reset]").click();
        look();
        return seen;"""
    page = (rod[1] / "report.html").read_text("utf-8")
    first, *invalid, negative, spaced, reset = in_browser(page, script, tmp_path)
    assert invalid == [["A box does not hold a number, so its last number is used.", first[1]]] * 3
    assert negative[0].startswith("Not trusted: k is out of range.")
    assert spaced[0] == first[0]
    assert float(spaced[1]) < float(first[1])
    assert reset == first
