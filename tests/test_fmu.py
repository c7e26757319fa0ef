"""FMUs, run by FMPy, against closed forms and against `predict`."""

import shutil
import struct
import subprocess
import zipfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import fmpy
import numpy as np
import pytest
from fmpy.fmi1 import FMICallException
from fmpy.validation import validate_fmu
from fmus import instance_of

import kacflow
from kacflow.graphs.fmi import compilers

RUNS = Path(__file__).parent / "runs"
# u_t = k·u_xx, with u = q at x = 0, no flux at x = 1, and far = u(1). The deviation of q is 0.3.
WALL = RUNS / "2-swept-history"
POINTS = np.array([0.0, 0.25, 0.6])

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def exported(run, folder, name="model", **options):
    """Export with this machine's compiler, check the file, and return it unzipped."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compilers, "has_zig", lambda: False)
        kacflow.export(run, path := folder / f"{name}.fmu", **options)
    assert validate_fmu(str(path)) == []
    return Path(fmpy.extract(path, folder / "unzipped"))


@pytest.fixture(scope="module")
def wall(tmp_path_factory):
    return exported(WALL, tmp_path_factory.mktemp("wall"), "2 wände", at={"x": POINTS})


@pytest.fixture
def instance(wall):
    with instance_of(wall) as each:
        yield each


def held_wall(k, times, values, x):
    """Return the series for u (steps, x) at the end of each step, with q held over it."""
    waves, modes, rows = (np.arange(2000) + 0.5) * np.pi, 0, []
    for step, jump in zip(np.diff(times), np.diff(values, prepend=0), strict=True):
        modes = (modes - 2 * jump / waves) * np.exp(-k * waves**2 * step)
        rows.append(modes)
    return values[:, None] + np.array(rows) @ np.sin(np.outer(waves, x))


def sine(times, mean, size, frequency):
    """Return (times, 4): a sine and its first three derivatives."""
    orders, phases = np.arange(4), frequency * times[:, None]
    return mean * (orders == 0) + size * frequency**orders * np.sin(phases + orders * np.pi / 2)


def test_it_describes_its_variables_and_holds_its_sources(wall):
    description = fmpy.read_model_description(wall)
    by_kind = {}
    for each in description.modelVariables:
        by_kind.setdefault(each.causality, []).append(each.name)
    results = ["u[1]", "u[2]", "u[3]", "far", "u_error", "far_error", "trusted"]
    assert by_kind == {"parameter": ["k"], "input": ["q"], "output": results}
    k = description.modelVariables[0]
    assert (k.min, k.start, k.max) == ("0.1", "0.55", "1.0")
    assert all(each.dependencies == [] for each in description.outputs)
    assert description.coSimulation.modelIdentifier == "model_2_w_nde"
    assert sorted(each.name for each in (wall / "sources").iterdir()) == ["fmi2.c", "model.h"]


def test_simulate_fmu_gives_the_closed_form_far_past_the_span(wall):
    times = np.linspace(0, 6, 121)
    values = 0.3 * np.sin(2 * times)
    signals = np.rec.fromarrays([times, values], names=["time", "q"])
    found = fmpy.simulate_fmu(
        wall, stop_time=6, output_interval=0.05, start_values={"k": 0.4}, input=signals
    )
    exact = held_wall(0.4, times, values[:-1], [*POINTS, 1])
    for index, name in enumerate(["u[1]", "u[2]", "u[3]", "far"]):
        np.testing.assert_allclose(found[name][1:], exact[:, index], atol=3e-4)
    assert found["trusted"].all()
    assert np.all(abs(found["far"][1:] - exact[:, -1]) <= found["far_error"][1:])


def test_with_derivatives_it_is_predict(instance):
    times = np.linspace(0, 2, 201)
    history = sine(times, 0, 0.3, 3)
    found = instance.start(k=0.7, q=0).run(times, q=history)
    inputs = {"k": 0.7, "t": times, "q": history[:, 0]}
    expected = kacflow.load(WALL).predict(inputs, times=times[20::20], at={"x": POINTS})
    np.testing.assert_allclose(found["far"][19::20], expected["far"][0], atol=1e-7)
    np.testing.assert_allclose(found["u[2]"][19::20], expected["u"][0, :, 1], atol=1e-7)
    for name in ("u_error", "far_error"):
        np.testing.assert_allclose(found[name][19::20], expected[name][0], rtol=0.3)


@pytest.mark.parametrize("seed", range(4))
def test_the_error_holds_for_any_steps_and_jumps(instance, seed):
    rng = np.random.default_rng(seed)
    times = np.append(0, np.exp(rng.uniform(np.log(1e-6), np.log(2), 150)).cumsum())
    values, k = rng.normal(0, 0.3, 50).repeat(3), rng.uniform(0.1, 1)
    found = instance.start(k=k, q=values[0]).run(times, q=values)
    trusted = found["trusted"] > 0
    assert trusted[np.diff(times) > 0.05].mean() > 0.9
    assert np.array_equal(np.isnan(found["far_error"]), ~trusted)
    gaps = abs(found["far"] - held_wall(k, times, values, [1])[:, 0])
    assert np.mean(gaps[trusted] <= found["far_error"][trusted]) >= 0.975


def test_one_step_is_as_good_as_many_from_any_start(wall, instance):
    one = instance.start(k=0.2).step_to(1.5, q=0.4)
    with instance_of(wall) as other:
        other.start(-1e4, k=0.2)
        for time in -1e4 + 1.5 * np.linspace(0, 1, 40)[1:] ** 3:
            many = other.step_to(time, q=0.4)
    assert many == pytest.approx(one, rel=1e-7)


def test_instances_states_and_resets_are_independent(wall, instance):
    def finish(each):
        each.time = 0.3
        return each.step_to(0.8, q=-0.2)

    instance.start(k=0.9).step_to(0.3, q=0.5)
    state = instance.fmu.getFMUstate()
    with instance_of(wall) as other:
        other.start(k=0.15).step_to(2, q=0.1)
        expected = finish(instance)
        copy = other.fmu.deSerializeFMUstate(instance.fmu.serializeFMUstate(state))
        other.fmu.setFMUstate(copy)
        assert (finish(other), other["k"]) == (expected, 0.9)
        other.fmu.freeFMUstate(copy)
        with pytest.raises(FMICallException):
            other.fmu.deSerializeFMUstate(bytes(len(instance.fmu.serializeFMUstate(state))))
    instance.fmu.setFMUstate(state)
    assert finish(instance) == expected
    instance.fmu.freeFMUstate(state)
    instance.fmu.reset()
    assert (instance["k"], instance["far"]) == (0.55, 0)
    instance.start(k=0.9).step_to(0.3, q=0.5)
    assert finish(instance) == expected


def test_a_feedback_loop_settles_where_it_should(instance):
    instance.start(k=1)
    for time in np.arange(1, 400) * 0.02:
        before = instance["u[1]"]
        instance.set(q=2 * (0.3 - instance["far"]))
        assert instance["u[1]"] == before  # no output follows an input at once
        instance.step_to(time)
    assert instance["far"] == pytest.approx(0.2, abs=1e-4)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (
            lambda it: it.set(k=3),
            "k = 3 is outside the range that the model was trained on, 0.1 to",
        ),
        (lambda it: it.start().set(k=0.2), "k is fixed once"),
        (lambda it: it.start().set(q=np.nan), "q is nan at time 0"),
        (lambda it: it.start().set(q=[0, np.inf]), "A derivative of q is inf"),
        (lambda it: it.start().set(q=[0, 0, 0, 0, 1]), "order 1 to 3"),
        (lambda it: it.set(far=1), "no such parameter or input"),
        (lambda it: it.step_to(1), "Initialise it"),
        (lambda it: it.start().step_to(-1), "The step is -1"),
        (lambda it: it.start().fmu.doStep(5, 1), "starts at time 5, and the FMU is at 0"),
    ],
)
def test_misuse_is_an_error_with_a_message(instance, misuse, message):
    with pytest.raises(FMICallException):
        misuse(instance)
    assert message in instance.log[-1]


@pytest.mark.parametrize(("time", "q", "message"), [(0.5, 300, "units"), (2e3, 0, "time of 1000")])
def test_what_is_not_trusted_is_logged_once(instance, time, q, message):
    found = instance.start().run([0, time, 2 * time], q=[q, q])
    assert not found["trusted"].any() and np.isnan(found["far_error"]).all()
    assert np.isfinite(found["far"]).all()
    assert sum(message in line for line in instance.log) == 1


def test_a_causal_network_steps_to_the_end_of_its_span(command, monkeypatch, tmp_path):
    monkeypatch.setattr(compilers, "has_zig", lambda: False)
    status, output, _ = command("export", RUNS / "2-history", "-o", "air.fmu")
    assert status == 0 and "far_error" in output and fmpy.platform in output
    model, times = kacflow.load(RUNS / "2-history"), np.linspace(0, 1, 51)  # between its knots
    knots = model.coordinates["t"]
    inputs = {"t": knots, "air": sine(knots, 0, 0.3, 3)[:, 0]}
    expected = model.predict(inputs, times=times[1:], fallback=False)
    with instance_of(fmpy.extract("air.fmu", tmp_path / "unzipped")) as instance:
        found = instance.start(air=0).run(times, air=sine(times, 0, 0.3, 3))
        with pytest.raises(FMICallException):
            instance.step_to(1.1)
        assert "answers only for a time of 1" in instance.log[-1]
    np.testing.assert_allclose(found["far"], expected["far"][0], atol=2e-5)
    np.testing.assert_allclose(found["far_error"], expected["far_error"][0], rtol=0.05)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("2-projected-drift", "this model has none"),
        ("2-adam", "this model has none"),
        ("2-projected-history", "Give --at POINTS"),
    ],
)
def test_what_cannot_step_is_refused(command, run, message):
    status, _, messages = command("export", RUNS / run, "-o", "model.fmu")
    assert status == 2 and message in " ".join(messages.split())
    assert not Path("model.fmu").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"equations": ["u_t + u_xx = q"], "final": {"u": 0}}, "history still to come"),
        (
            {"equations": ["u_t = u_xx + q"], "initial": {"u": {"random": "sines", "modes": 2}}},
            "'u' is a random function of place",
        ),
    ],
)
def test_problems_that_cannot_step_are_told_from_their_text(tmp_path, keys, message):
    problem = kacflow.Problem(
        fields=["u"],
        domain={"x": [0, 1], "t": [0, 1]},
        parameters={"q": {"random": "gaussian", "of": ["t"], "std": 1, "length": 0.3}},
        boundary={"rest": "u = 0"},
        **keys,
    )
    with pytest.raises(kacflow.InputError, match=message):
        kacflow.export(SimpleNamespace(problem=problem), tmp_path / "model.fmu")


def test_with_no_compiler_it_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(compilers, "has_zig", lambda: False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(kacflow.InputError, match=r"kacflow\[fmu\]"):
        kacflow.export(WALL, tmp_path / "wall.fmu")


def trained(equation, boundary, initial, history, **training):
    problem = {
        "fields": ["u"],
        "equations": [equation],
        "domain": {"x": [0, 1], "t": [0, 2]},
        "parameters": {
            "k": {"random": "uniform", "low": 0.8, "high": 1.2},
            "q": {"random": "gaussian", "of": ["t"], "length": 0.4, **history},
        },
        "boundary": boundary,
        "initial": initial,
        "outputs": {"tip": "at(u, x=1)"},
    }
    return kacflow.train(kacflow.Problem(**problem), steps=300, **training)


@pytest.mark.slow
def test_a_wave_gives_d_alemberts_answer(tmp_path):
    boundary = {"x_min": "u = 0", "x_max": "dn(u) = q"}
    model = trained("u_tt = k^2*u_xx", boundary, {"u": 0, "u_t": 0}, {"std": 1})
    times = np.append(0, np.sort(np.random.default_rng(0).uniform(0, 2, 150)))
    values = np.sin(3 * times[:-1])
    with instance_of(exported(model, tmp_path)) as instance:
        found = instance.start(k=0.9, q=0).run(times, q=values)
        assert not instance.step_to(2.5)["trusted"]
    exact = 0.9 * np.cumsum(values * np.diff(times))  # no echo is back before t = 2/k
    assert found["trusted"].all()
    assert np.mean(abs(found["tip"] - exact) <= found["tip_error"]) >= 0.975
    np.testing.assert_allclose(found["tip"], exact, atol=2e-3)


@pytest.mark.slow
def test_a_nonlinear_basis_with_a_switch_follows_the_solver(tmp_path):
    boundary = {"x_min": "dn(u) = -u^2 - u", "x_max": "k*dn(u) = q"}
    equation, history = "u_t = k*u_xx + where(t < 0.7, 1, 0)", {"mean": 1, "std": 0.3}
    model = trained(equation, boundary, {"u": 0}, history, method="reduced-basis")
    times, fine = np.linspace(0, 2, 13), np.linspace(0, 2, 201)
    inputs = {"k": 1.1, "t": fine, "q": sine(fine, 1, 0.3, 2)[:, 0]}
    exact = kacflow.simulate(model.problem, inputs, times=times[1:])["tip"][0]
    with instance_of(exported(model, tmp_path)) as instance:
        found = instance.start(k=1.1, q=1).run(times, q=sine(times, 1, 0.3, 2))
        instance.fmu.reset()
        rough = instance.start().run(fine, q=1 + 0.3 * (-1) ** np.arange(200))
    np.testing.assert_allclose(found["tip"], exact, atol=5e-4)
    assert found["trusted"].all() and not rough["trusted"][-1]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ziglang"), reason="needs the extra fmu")
def test_zig_builds_for_every_platform(tmp_path):
    summary = kacflow.export(WALL, path := tmp_path / "wall.fmu")
    assert summary["platforms"] == ["win64", "linux64", "darwin64"]
    found = fmpy.simulate_fmu(path, start_values={"q": 0.3})
    assert found["far"][-1] == pytest.approx(
        held_wall(0.55, [0, 1], np.array([0.3]), [1]).item(), 1e-3
    )
    with zipfile.ZipFile(path) as archive:
        windows, mac = map(
            archive.read, ["binaries/win64/wall.dll", "binaries/darwin64/wall.dylib"]
        )
    assert windows[:2] == b"MZ" and b"fmi2DoStep" in windows
    for entry in range(2):
        (offset,) = struct.unpack_from(">I", mac, 16 + 20 * entry)
        assert mac[offset : offset + 4] == b"\xcf\xfa\xed\xfe"


@pytest.mark.slow
def test_it_runs_in_a_c_program_with_no_python(wall, tmp_path):
    (tmp_path / "main.c").write_text(
        '#include "fmi2.c"\n'
        "int main(void) {\n"
        '    fmi2Component c = fmi2Instantiate("a", fmi2CoSimulation, GUID, "", NULL, 0, 0);\n'
        "    fmi2ValueReference q = 1, far = 5;\n"
        "    double value = 0.3;\n"
        "    fmi2EnterInitializationMode(c), fmi2ExitInitializationMode(c);\n"
        "    fmi2SetReal(c, &q, 1, &value), fmi2DoStep(c, 0, 1, 1);\n"
        "    fmi2GetReal(c, &far, 1, &value);\n"
        '    return fmi2FreeInstance(c), printf("%.9f", value) < 0;\n'
        "}\n"
    )
    folders = [f"-I{wall / 'sources'}", f"-I{Path(fmpy.__file__).parent / 'c-code'}"]
    flags = ["-std=c99", "-pedantic-errors", "-fsanitize=address,undefined"]
    subprocess.run(["cc", *flags, *folders, "main.c", "-lm"], cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, check=True)
    exact = held_wall(0.55, [0, 1], np.array([0.3]), [1]).item()
    assert (float(done.stdout), done.stderr) == (pytest.approx(exact, 1e-3), "")
