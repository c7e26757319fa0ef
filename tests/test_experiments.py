"""One fit to several experiments, against least squares on closed forms."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import scipy.optimize

import kacflow
from kacflow import InputError, Problem
from kacflow.estimators.solutions.agreement import find_disagreement
from kacflow.estimators.solutions.posterior import Posterior
from kacflow.methods.collocation.evidence import Readings
from kacflow.methods.collocation.joint import JointProblem
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.problem.forms.strong import residual
from kacflow.training.block_jacobian import BlockJacobian

SMALL = {"width": 6, "depth": 2, "points": 64}
# Each rod's heating, its number of readings, and their noise.
RODS = {"low": (1, 12, 0.002), "mid": (3, 30, 0.01), "high": (8, 15, 0.03)}


def heated(x, q, k=2.0, end=0.0):
    return q * x * (1 - x) / (2 * k) + end * x


def rods(runs=RODS, given=True, conductivities=None, **changes):
    rng, experiments = np.random.default_rng(0), {}
    for name, (q, count, noise) in runs.items():
        x = np.linspace(0, 1, count + 2)[1:-1]
        u = heated(x, q, (conductivities or {}).get(name, 2)) + noise * rng.standard_normal(count)
        readings = {"values": {"x": x, "u": u}} | ({"noise": noise} if given else {})
        experiments[name] = {"parameters": {"q": q}, "observations": readings}
    return Problem(
        fields=["u"],
        equations=["-k*u_xx = q"],
        domain={"x": [0, 1]},
        parameters={"k": {"unknown": 5, "low": 0.01}},
        boundary={"rest": "u = 0"},
        outputs={"middle": "at(u, x=0.5)"},
        experiments=experiments,
        training=SMALL,
    ).with_changes(changes)


def least_squares(problem, model, start):
    """Return the best values and their deviations, for a closed form model(values, name, at)."""

    def misfits(values):
        return np.concatenate(
            [
                (model(values, name, series.coordinates) - series.values) / series.noise
                for name, experiment in problem.experiments.items()
                for series in experiment.observations
            ]
        )

    fit = scipy.optimize.least_squares(misfits, start, x_scale="jac")
    return fit.x, np.sqrt(np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))


def assert_matches(fit, value, deviation, slack=0.1):
    assert fit["value"] == pytest.approx(value, abs=slack * deviation)
    assert fit["high"] - fit["low"] == pytest.approx(2 * 1.96 * deviation, rel=slack)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A run whose third rod has an unknown end value, and whose fourth is only predicted."""
    folder = tmp_path_factory.mktemp("experiments")
    document = rods().document
    for name, own in document["experiments"].items():
        table = np.transpose(list(own["observations"].pop("values").values()))
        np.savetxt(folder / f"{name}.csv", table, delimiter=",", header="x,u", comments="")
        own["observations"]["file"] = f"{name}.csv"
    document["experiments"]["high"]["parameters"]["end"] = {"unknown": 0}
    document["experiments"]["high"]["boundary"] = {"x_max": "u = end"}
    document["experiments"]["<next>"] = {"parameters": {"q": 20}}
    problem = Problem(folder, **document)
    kacflow.train(problem, folder / "run", steps=32)
    for table in folder.glob("*.csv"):
        table.unlink()
    return problem, folder / "run"


def test_shared_and_local_unknowns_are_those_of_least_squares_on_the_closed_form(fitted):
    problem, run = fitted
    result = kacflow.load(run).result
    (k, end), deviations = least_squares(
        problem,
        lambda v, name, at: heated(at["x"], RODS[name][0], v[0], v[1] * (name == "high")),
        [2, 0],
    )
    assert_matches(result["unknowns"]["k"], k, deviations[0])
    assert_matches(result["unknowns"]["high.end"], end, deviations[1])
    assert (result["inseparable"], result["disagreeing"]) == ([], {})
    predicted = result["experiments"]["<next>"]
    assert predicted["outputs"]["middle"] == pytest.approx(heated(0.5, 20, k), rel=1e-3)
    assert predicted["error"]["middle"] == pytest.approx(2.5 * deviations[0] / k**2, rel=0.1)
    assert result["error"]["u"] == max(own["error"]["u"] for own in result["experiments"].values())


def test_a_run_answers_for_a_named_experiment_without_its_files(fitted, command):
    _, run = fitted
    model, x = kacflow.load(run), np.array([0.25, 0.5])
    np.savez("points.npz", x=x)
    status, _, message = command("predict", run, "points.npz", "-o", "u.npz")
    assert status == 2
    assert "--experiment NAME" in message
    assert command("predict", run, "points.npz", "-o", "u.npz", "--experiment", "mid")[0] == 0
    np.testing.assert_allclose(np.load("u.npz")["u"], heated(x, 3), rtol=0.02)
    np.testing.assert_allclose(model.experiment("low")({"x": x})["u"], heated(x, 1), rtol=0.02)
    assert set(model.experiment("high").result["unknowns"]) == {"k", "end"}
    with pytest.raises(InputError, match="low, mid, high"):
        model.predict({"x": x})
    page = (run / "report.html").read_text("utf-8")
    assert "Experiment &lt;next&gt;" in page
    assert "<next>" not in page
    assert page.count("Misfit of u") == 3


@pytest.mark.slow
def test_a_run_resumes_from_its_own_problem(fitted, tmp_path):
    run = shutil.copytree(fitted[1], tmp_path / "run")
    before = kacflow.load(run).result["unknowns"]["k"]
    result = kacflow.train(run / "problem.toml", run, steps=40, resume=True).result
    assert (result["resumed_from_step"], result["steps"]) == (32, 40)
    assert result["unknowns"]["k"]["value"] == pytest.approx(before["value"], rel=1e-3)
    changed = Problem.load(run / "problem.toml", {"experiments.mid.parameters.q": 4})
    with pytest.raises(InputError, match=r"different experiments\.mid\.parameters"):
        kacflow.train(changed, run, steps=48, resume=True)


def posterior_draws(problem, runs, count, conductivities=None):
    """Yield the posterior for each draw of the noise, with the closed form as the forward solve."""
    formulations = {name: CollocationProblem(each) for name, each in problem.experiments.items()}
    joint, rng = JointProblem.create(problem, formulations), np.random.default_rng(1)
    readings, layout = joint.readings, joint.layout
    series = list(zip(runs, runs.values(), readings.series, strict=True))
    shapes = [heated(one.coordinates["x"], q, 1) for _, (q, _, _), one in series]
    bounds, one = layout.bounds(problem), np.ones(1)
    for _ in range(count):
        values = [
            shape / (conductivities or {}).get(name, 2) + noise * rng.standard_normal(size)
            for (name, (_, size, noise), _), shape in zip(series, shapes, strict=True)
        ]
        latent = np.log([2 / 5])
        for _ in range(4):  # as training does: fit, estimate the noise, and fit again
            solved = [shape / (5 * np.exp(latent)) for shape in shapes]
            misfits, jacobian = list(map(np.subtract, solved, values)), -np.concatenate(solved)
            posterior = Posterior(
                readings, layout, bounds, one, latent, misfits, jacobian[:, None], 0 * one
            )
            latent = latent + posterior.gauss_newton_step
        yield posterior


@pytest.mark.parametrize(
    ("runs", "given"),
    [(RODS, True), (RODS, False), ({f"r{n}": (n + 1, 2, 0.01) for n in range(5)}, False)],
    ids=["given noise", "each its own noise", "two readings each"],
)
def test_the_interval_covers_the_truth_in_95_draws_of_100(runs, given):
    draws = list(posterior_draws(rods(runs, given), runs, 400))
    fits = [posterior.summarise("k") for posterior in draws]
    assert np.mean([fit["low"] <= 2 <= fit["high"] for fit in fits]) == pytest.approx(
        0.95, abs=0.03
    )
    assert sum(bool(find_disagreement(posterior).reasons) for posterior in draws[:50]) <= 1


@pytest.mark.parametrize("given", [True, False])
def test_an_experiment_that_disagrees_is_named_and_the_interval_reaches_the_rest(given):
    for posterior in posterior_draws(rods(given=given), RODS, 10, {"mid": 2.4}):
        reasons, steps = find_disagreement(posterior)
        assert reasons == {1: "unknowns"}
        fit = replace(posterior, other_steps=steps).summarise("k")
        assert fit["low"] < 2.02 and fit["high"] > 1.98


def test_of_two_experiments_that_disagree_both_are_named():
    runs = {name: RODS[name] for name in ("low", "mid")}
    (posterior,) = posterior_draws(rods(runs), runs, 1, {"mid": 2.4})
    reasons, steps = find_disagreement(posterior)
    assert reasons == {0: "ambiguous", 1: "ambiguous"}
    fit = replace(posterior, other_steps=steps).summarise("k")
    assert fit["low"] < 2 and fit["high"] > 2.38


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"parameters.q": 2.4}, "unknowns"), ({"boundary.x_max": "u = 0.2"}, "misfit")],
)
def test_a_run_with_a_wrong_condition_is_named(changes, reason):
    problem = rods(**{f"experiments.mid.{key}": value for key, value in changes.items()})
    result = kacflow.train(problem, steps=40).result
    assert result["disagreeing"] == {"mid": reason}
    assert result["unknowns"]["k"]["low"] < 2 < result["unknowns"]["k"]["high"]


def slab(values, name, at):
    """The series for the example arrhenius, in log A, log D and E."""
    temperature = {"cool": 300, "warm": 320, "hot": 340}[name]
    k, diffusivity = np.exp(values[0] - values[2] / (8.314 * temperature)), np.exp(values[1])
    n, length, m = np.arange(200)[:, None], 0.005, np.sqrt(k / diffusivity)
    q = (n + 0.5) * np.pi / length
    rates = diffusivity * q**2 + k
    terms = (-1.0) ** n * q / rates * np.cos(q * at["x"]) * np.exp(-rates * at["t"])
    return 10 * (
        np.cosh(m * at["x"]) / np.cosh(m * length) - 2 * diffusivity / length * terms.sum(0)
    )


@pytest.mark.slow
def test_three_temperatures_separate_an_arrhenius_rate():
    problem = Problem.load("arrhenius")
    result = kacflow.train(problem, steps=120).result
    best, deviations = least_squares(problem, slab, [14, -16, 5e4])
    assert_matches(result["unknowns"]["E"], best[2], deviations[2], slack=0.5)
    for name, truth in {"A": 2e6, "D": 1e-7, "E": 5e4}.items():
        assert result["unknowns"][name]["low"] < truth < result["unknowns"][name]["high"]
    assert (result["inseparable"], result["disagreeing"]) == ([], {})


def test_the_arrhenius_readings_are_those_of_the_rate_that_it_names():
    best, deviations = least_squares(Problem.load("arrhenius"), slab, [14, -16, 5e4])
    assert np.all(np.abs(best - [np.log(2e6), np.log(1e-7), 5e4]) < 2 * deviations)


def bars(**law):
    """Bars with k = 10 + T/20, each heated at one end, so that 10·T + T²/40 is linear in x."""
    rng, x, experiments = np.random.default_rng(0), np.linspace(0.02, 1, 25), {}
    for name, (cold, flux) in {"a": (20, 2000), "b": (100, 4000), "c": (250, 5000)}.items():
        exact = 20 * (np.sqrt(100 + (10 * cold + cold**2 / 40 + flux * x) / 10) - 10)
        experiments[name] = {
            "parameters": {"cold": cold, "flux": flux},
            "observations": {"values": {"x": x, "T": exact + 0.2 * rng.standard_normal(len(x))}},
        }
    return Problem(
        fields=["T"],
        equations=["div(k*grad(T)) = 0"],
        domain={"x": [0, 1]},
        parameters={"k": {"unknown": 30, "low": 1, "of": ["T"]} | law},
        boundary={"x_min": "T = cold", "x_max": "k*dn(T) = flux"},
        outputs={"heat": "k*T_x"},
        observations={"noise": 0.2},
        experiments=experiments,
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["spline", "network"])
def test_a_conductivity_is_found_as_a_function_of_temperature(kind, tmp_path):
    kacflow.train(bars(representation=kind), tmp_path / "run", steps=100)
    model = kacflow.load(tmp_path / "run")
    fit = model.result["unknowns"]["k"]
    truth = 10 + np.array(fit["at"]["T"]) / 20
    assert (fit["at"]["T"][0], fit["at"]["T"][-1]) == pytest.approx((20, 434.4), abs=1)
    np.testing.assert_allclose(fit["value"], truth, rtol=0.03)
    assert np.mean((fit["low"] < truth) & (truth < fit["high"])) > 0.8
    x = np.array([0.3, 0.9])
    np.testing.assert_allclose(model.experiment("b").predict({"x": x})["heat"], 4000, rtol=1e-3)
    np.testing.assert_allclose(jax.jit(model.experiment("b"))({"x": x})["heat"], 4000, rtol=1e-3)


@pytest.mark.slow
def test_a_function_of_a_field_may_stand_outside_the_flux():
    problem = bars().with_changes({"equations": ["k*T_xx = 0"]})
    assert kacflow.check(problem)["methods"]["pinn"] is None


def test_the_derivatives_through_a_function_of_a_field_are_those_of_differences():
    problem = bars(range=[100, 200]).experiment("a")
    context, rng = CollocationProblem(problem).context, np.random.default_rng(0)
    rows = ResidualRows((residual(problem.equations[0]),), [{"x": np.linspace(0, 1, 9)}])
    system = CollocationSystem(context, [rows])
    jets = rng.standard_normal((9, len(context.orders), 1))
    jets[:, 0, 0] = np.linspace(-40, 340, 9)  # within the range, near it and far beyond
    latent, d_latent = 0.1 * rng.standard_normal((2, context.latents.size))
    d_jets, linear = rng.standard_normal(jets.shape), system.linearise(jets, latent)
    ahead, behind = (system.values(jets + h * d_jets, latent + h * d_latent) for h in (1e-6, -1e-6))
    by_jets = linear.sum_by_row(np.sum(linear.d_jets * d_jets[linear.points], axis=(1, 2)))
    np.testing.assert_allclose(
        by_jets + linear.d_unknowns @ d_latent, (ahead - behind) / 2e-6, 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(("axes", "in_time"), [("xy", False), ("xy", True), ("xyz", False)])
def test_a_conductivity_is_fitted_on_more_axes(axes, in_time):
    mode, rng, experiments = "*".join(f"sin(pi*{a})" for a in axes), np.random.default_rng(0), {}
    loads = {"a": 10, "b": 30}

    def exact(values, name, at):
        rate = values[0] * len(axes) * np.pi**2
        rise = 1 - np.exp(-rate * at["t"]) if in_time else 1
        return loads[name] / rate * rise * np.prod([np.sin(np.pi * at[a]) for a in axes], axis=0)

    for name, q in loads.items():
        at = {a: rng.uniform(0.1, 0.9, 30) for a in axes + "t" * in_time}
        values = at | {"u": exact([0.2], name, at) + 0.002 * q * rng.standard_normal(30)}
        readings = {"values": values, "noise": 0.002 * q}
        experiments[name] = {"parameters": {"q": q}, "observations": readings}
    problem = Problem(
        fields=["u"],
        equations=[f"{'u_t' if in_time else 0} = k*laplace(u) + q*{mode}"],
        domain={a: [0, 1] for a in axes + "t" * in_time},
        parameters={"k": {"unknown": 1, "low": 0.001}},
        boundary={"rest": "u = 0"},
        initial={"u": 0} if in_time else {},
        experiments=experiments,
    )
    (k,), (deviation,) = least_squares(problem, exact, [0.2])
    assert_matches(kacflow.train(problem, steps=48).result["unknowns"]["k"], k, deviation, 0.3)


def test_eliminating_block_by_block_solves_the_dense_equations():
    rng = np.random.default_rng(0)
    columns = [np.array([0, 1, 2, 7, 5]), np.array([3, 4, 5, 6])]
    blocks, dense = [rng.standard_normal((6, len(own))) for own in columns], np.zeros((12, 8))
    dense[:6, columns[0]], dense[6:, columns[1]] = blocks
    jacobian, right = BlockJacobian(blocks, columns, 8, 3), rng.standard_normal(8)
    gram = dense.T @ dense
    solution = jacobian.damped_solver(0.1)(right)
    np.testing.assert_allclose(solution, np.linalg.solve(gram + 0.1 * np.eye(8), right))
    np.testing.assert_allclose(jacobian.apply_transpose(jacobian.apply(right)), gram @ right)
    np.testing.assert_allclose(jacobian.shared_covariance(), np.linalg.inv(gram)[5:, 5:], 1e-6)


def test_an_experiment_is_simulated_by_name(command):
    known = ["--set", "parameters.A=2e6", "--set", "parameters.D=1e-7", "--set", "parameters.E=5e4"]
    options = ["arrhenius", "-o", "c.npz", "--times", "60", "--tolerance", "1%", *known]
    assert "cool, warm, hot" in command("simulate", *options)[2]
    changed = ["--experiment", "warm", "--set", "experiments.warm.parameters.temperature=340"]
    assert command("simulate", *options, *changed)[0] == 0
    solved = np.load("c.npz")
    exact = slab([np.log(2e6), np.log(1e-7), 5e4], "hot", {"x": solved["x"], "t": 60})
    np.testing.assert_allclose(solved["c"][0, 0], exact, atol=0.03)


@pytest.mark.slow
def test_check_shows_each_experiment(command):
    summary = json.loads(command("check", "arrhenius", "--json")[1])
    assert list(summary["experiments"]["hot"]["observations"]) == ["mid", "edge"]
    assert summary["experiments"]["warm"]["domain"]["t"] == [0, 300]
    assert "parameters.temperature = 340" in command("check", "arrhenius")[1]


def test_experiments_read_their_own_columns_of_one_file_and_keep_them(tmp_path):
    (tmp_path / "log.csv").write_text("x,a,b\n0.3,1,2\n0.6,3,4\n")
    (tmp_path / "q.csv").write_text("x,q\n0,1\n1,2\n")
    document = rods().document | {"observations": {"file": "log.csv", "scale": {"u": 0.1}}}
    document["parameters"]["q"] = {"file": "q.csv"}
    document["experiments"] = {
        own: {"observations": {"columns": {own: "u", other: "ignore"}}}
        for own, other in ("ab", "ba")
    }
    problem = Problem(tmp_path, **document)
    (tmp_path / "run").mkdir()
    kacflow.runs.folder._write_problem(problem, tmp_path / "run")
    for table in tmp_path.glob("*.csv"):
        table.unlink()
    saved = Problem.load(tmp_path / "run" / "problem.toml")
    np.testing.assert_allclose(saved.experiments["b"].observations[0].values, [0.2, 0.4])
    assert kacflow.runs.checkpoint.fingerprint(saved) == kacflow.runs.checkpoint.fingerprint(
        problem
    )


def gathering(ends, **parameters):
    """Uniform fields that gather the rate q = t up to their final times, so u = (end² - t²)/2."""
    experiments = {}
    for name, end in ends.items():
        t = np.linspace(0, end, 12)
        readings = {"values": {"t": t, "S": 0.5 + 0 * t, "u": (end**2 - t**2) / 2}, "noise": 1e-3}
        own = {} if parameters else {"q": {"unknown": 1, "of": ["t"]}}
        experiments[name] = {"domain": {"t": [0, end]}, "parameters": own, "observations": readings}
    return Problem(
        fields=["u"],
        equations=["u_t + u_SS + q = 0"],
        domain={"S": [0, 1], "t": [0, 1]},
        parameters=parameters,
        boundary={"S_min": "u_S = 0", "S_max": "dn(u) = 0"},
        final={"u": 0},
        experiments=experiments,
        training=SMALL,
    )


def test_experiments_have_the_users_names_and_their_own_final_times():
    problem = gathering({"short": 1, "long": 2}, q=3).experiment("long")
    solved = kacflow.simulate(problem, times=[0.5], at={"S": [0.2]})
    assert solved["u"].item() == pytest.approx(4.5)
    with pytest.raises(InputError, match="every experiment needs the same domain"):
        gathering({"short": 1, "long": 2}, q={"unknown": 1, "of": ["t"]})


def test_experiments_may_share_an_unknown_final_value():
    problem = gathering({"short": 1, "long": 2}).with_changes({"final.u": {"unknown": 0}})
    assert list(problem.unknowns) == ["final.u", "short.q", "long.q"]


@pytest.mark.slow
def test_each_experiments_result_is_by_its_own_clock(tmp_path):
    kacflow.train(gathering({"short": 1, "long": 2}), tmp_path / "run", steps=20)
    model = kacflow.load(tmp_path / "run")
    for name, end in {"short": 1, "long": 2}.items():
        own = model.experiment(name)
        assert own.result["largest_error_at"]["u"].keys() == {"S", "t"}
        assert own.predict({"S": [0.2], "t": [0]})["u"].item() == pytest.approx(end**2 / 2, 0.01)
        for fit in (model.result["unknowns"][f"{name}.q"], own.result["unknowns"]["q"]):
            assert fit["at"]["t"][-1] == pytest.approx(end)
            assert fit["value"] == pytest.approx(fit["at"]["t"], abs=0.1)


def test_few_readings_share_their_noise_with_other_experiments():
    runs = {"a": (1, 2, 0.01), "b": (2, 3, 0.01), "c": (3, 12, 0.01)}
    experiments = rods(runs, given=False).experiments.values()
    assert Readings.of(list(map(CollocationProblem, experiments))).groups.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"experiments.lwo.parameters.q": 1}, "no experiment 'lwo'. Did you mean 'low'"),
        ({"experiments.low.parameters.kk": 1}, "experiments.low.parameters.kk is used by nothing"),
        ({"parameters.q": 1}, "every experiment has its own"),
        ({"experiments.low.equations": ["u = 0"]}, "experiments.low.equations is not a known key"),
        ({"experiments.low.boundary.top": "u = 0"}, "In experiments.low: boundary.top is not"),
        ({"experiments.low.parameters": {}}, "In experiments.low: .*'q'"),
        ({"experiments.low.parameters": 3}, "experiments.low.parameters must be a table"),
        ({"experiments": {"0.5 bar": {}}}, "with no dot"),
        ({"experiments": {str(n): {} for n in range(21)}}, "limit of 20"),
        ({"observations.columns.TC9": "u"}, "TC9 is a column of no experiment"),
        ({"parameters.k.unknown": "q"}, "its guess and bounds cannot depend on the experiment"),
        ({"parameters.k.range": [0, 1]}, "is for a function of a field"),
        ({"experiments.low.parameters.q": {"random": "uniform", "low": 1, "high": 2}}, "random"),
        ({"parameters.k": 2}, "no unknown to fit. Train one of them, with --experiment"),
        ({"training.method": "ritz"}, "with the method pinn only"),
        ({"experiments.low.boundary.x_max": "none"}, "In experiments.low: Readings cannot stand"),
        (
            {
                "experiments.low.observations": "none",
                "experiments.low.parameters.q": {"unknown": 1},
            },
            "experiments.low.parameters.q is unknown, but no experiment with observations",
        ),
        (
            {"experiments.copy": rods().document["experiments"]["low"]},
            "have the same readings, which would count twice",
        ),
    ],
)
def test_bad_experiments_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        kacflow.train(rods(**changes), steps=1)
