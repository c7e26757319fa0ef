import math

import jax
import numpy as np
import pytest
from problems import rms
from scipy.optimize import brentq

import kacflow
from kacflow import InputError, Problem
from kacflow.data.dataset import Dataset, SolvedBatch
from kacflow.data.times import graded_times
from kacflow.estimators.operators import reference
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.methods import default_method
from kacflow.methods.operators.reduced_basis.method import build_operator
from kacflow.methods.operators.reduced_basis.task import BasisTask
from kacflow.models.decoder import LatentDecoder
from kacflow.models.scales import Scales
from kacflow.numerics.small_systems import solve
from kacflow.runs.encoding import decode, encode
from kacflow.runs.schema import MODEL_COMPONENTS
from kacflow.solvers import default_scheme
from kacflow.solvers.count import solves_so_far
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.choice import discretise


def uniform(low, high):
    return {"random": "uniform", "low": low, "high": high}


def rod(equation, left, right, initial=None, **parameters):
    timed = {} if initial is None else {"initial": {"T": initial}}
    return Problem(
        fields=["T"],
        equations=[equation],
        domain={"x": [0, 1]} | ({"t": [0, 1]} if timed else {}),
        parameters=parameters,
        boundary={"x_min": left, "x_max": right},
        **timed,
    )


HISTORY = {"random": "gaussian", "of": ["t"], "mean": 1, "std": 1, "length": 0.3}
FIN = rod(
    "T_xx = m^2*(T - 300)", "T = base", "dn(T) = 0", m=uniform(0.5, 8), base=uniform(301, 303)
)
SLAB = rod("T_t = k*T_xx", "k*dn(T) = q", "dn(T) = 0", 300, k=uniform(0.1, 1), q=HISTORY)
RADIATOR = rod(
    "div(k*grad(T)) = 0",
    "k*dn(T) = q",
    "k*dn(T) = e*5.67e-8*(300^4 - T^4)",
    q=uniform(500, 3000),
    e=uniform(0.3, 0.9),
    k={"values": {"T": [200, 2200], "k": [4, 44]}},
)


def fin(x, m, base):
    return 300 + (base - 300) * np.cosh(m * (1 - x)) / np.cosh(m)


def slab(x, t, k, step, slope):
    """The response to the flux step + slope·t at x = 0, by its cosine series."""
    waves = np.pi * np.arange(1, 2000)
    rates, t = k * waves**2, np.reshape(t, (-1, 1)).clip(0)
    risen = -np.expm1(-rates * t) / rates
    amplitudes = 2 * (step * risen + slope * (t - risen) / rates)
    return step * t + slope * t**2 / 2 + amplitudes @ np.cos(np.outer(waves, x))


def radiator(x, q, e):
    """With k = T/50, the square of T is linear."""
    end = (300**4 + q / (e * 5.67e-8)) ** 0.25
    return np.sqrt(end**2 + 100 * q * (1 - x))


class Built:
    """A reduced basis with no pilot study and no calibration, whose fields vary by about `size`."""

    def __init__(self, problem, size=1.0, rtol=1e-4, nodes=65, offset=300, **options):
        rng, self.problem = np.random.default_rng(0), problem
        self.discretisation = discretise(problem)
        shape = self.discretisation.fit_shape((nodes,) * self.discretisation.ndim)
        self.drawn = Inputs.sample(problem, shape, 8, rng)
        channels = self.drawn.channels(shape)
        typical = offset + size * rng.standard_normal(channels[:, None].shape)
        self.solver = Solver(
            default_scheme(problem), problem, find_feature_scales(self.drawn), rtol
        )
        task = BasisTask(
            solver=self.solver,
            shape=shape,
            scales=Scales.fit(self.drawn, channels, typical),
            variations=np.broadcast_to(size, len(problem.fields)),
            rtol=rtol,
            snapshot_rtol=rtol,
            rng=rng,
            work_budget=1,
            **options,
        )
        operator, self.summary = build_operator(task)
        arrays = {}
        self.operator = decode(
            encode(operator, "", arrays, MODEL_COMPONENTS), arrays, MODEL_COMPONENTS
        )
        self.x = self.discretisation.points(shape).coordinates["x"]

    def answer(self, inputs, times=(1.0,)):
        operator = self.operator
        arguments = inputs.channels(operator.shape), operator.scales.parameter_matrix(inputs)
        latent = operator.predict_latent(*arguments, np.array(times))
        return LatentDecoder(operator, self.discretisation).field(latent)

    def __call__(self, times=(1.0,), **values):
        knots = self.operator.scales.knot_times
        series = {
            n: TimeSeries(knots, values.pop(n)(knots)[None]) for n in self.problem.time_inputs
        }
        inputs = Inputs(
            self.problem, 1, {n: np.array([v], float) for n, v in values.items()}, series
        )
        return self.answer(inputs, times).coefficients[0, :, 0]

    def gap_to_the_solver(self):
        times = graded_times(self.problem, 6, 0.5)
        resolution = Resolution(self.operator.shape, 4 * self.solver.min_steps(times))
        truth = self.solver.march(self.drawn, times, resolution).solution
        return self.answer(self.drawn, times).distance(truth).max()

    def gradient_gap(self, numbers, times):
        """Return the relative gap between the derivative by the first input and a difference."""
        operator, times = self.operator.in_float64(), np.array(times)
        channels = np.zeros((1, 1, *operator.shape))
        step = 1e-5 * numbers[0] * np.eye(len(numbers))[0]

        def total(numbers):
            return (operator(channels, numbers[None], times) ** 2).sum()

        with jax.enable_x64(True):
            both = jax.jit(jax.value_and_grad(total))
            difference = (both(numbers + step)[0] - both(numbers - step)[0]) / (2 * step[0])
            return abs(float(both(numbers)[1][0] / difference) - 1)


@pytest.fixture(scope="module")
def slab_basis():
    return Built(SLAB, rtol=1e-5)


@pytest.mark.parametrize(("size", "definite"), [(11, True), (5, False)])
def test_small_systems_agree_with_lapack(size, definite):
    rng = np.random.default_rng(0)
    matrices = rng.standard_normal((3, size, size)) + definite * size * np.eye(size)
    matrices[:, 0, 0] *= definite
    sides = rng.standard_normal((3, size, 2))
    solved = jax.jit(lambda *arrays: solve(*arrays, jax.numpy, definite))(
        matrices.transpose(1, 2, 0), sides.transpose(1, 2, 0)
    )
    np.testing.assert_allclose(
        solved.transpose(2, 0, 1), np.linalg.solve(matrices, sides), atol=1e-3
    )


def test_the_error_of_a_fin_falls_geometrically_with_the_modes():
    errors = []
    for modes in (1, 3, 5):
        basis = Built(FIN, rtol=3e-6, nodes=129, max_modes=modes)
        errors.append(max(rms(basis(m=m, base=303) - fin(basis.x, m, 303)) for m in (0.6, 3, 8)))
    assert errors[0] > 20 * errors[1] > 400 * errors[2]
    assert errors[2] < 1e-4  # of 3 K beside 300 K, in float32
    assert basis.summary["solves"] <= 6


def test_a_slab_follows_a_ramped_flux_at_any_time(slab_basis):
    times = np.array([0, 0.013, 0.3, 0.777, 1])
    for k in (0.1, 0.9):
        answer = slab_basis(times, k=k, q=lambda t: 2 - 3 * t)
        assert rms(answer - 300 - slab(slab_basis.x, times, k, 2, -3), axis=1).max() < 4e-4


def test_a_smooth_history_reaches_the_knots_at_sixth_order(slab_basis):
    scales, errors = slab_basis.operator.scales, []
    for count in (12, 24):
        t = np.linspace(0, 1, count)
        inputs = Inputs(SLAB, 1, {"k": np.ones(1)}, {"q": TimeSeries(t, np.sin(4 * t)[None])})
        errors.append(rms(scales.parameter_matrix(inputs)[0, 1:] - np.sin(4 * scales.knot_times)))
    assert errors[0] > 45 * errors[1]


def test_an_answer_does_not_depend_on_later_loads(slab_basis):
    times, knot = np.array([0, 0.1, 0.2, 0.49, 0.7]), 0.5
    steady, raised = (
        slab_basis(times, k=0.5, q=lambda t, rise=rise: 1 + rise * (t > knot + 1e-9))
        for rise in (0, 5)
    )
    np.testing.assert_array_equal(steady[:4], raised[:4])
    assert (raised[4] > steady[4]).all()


@pytest.mark.slow
def test_a_switch_at_a_random_time_is_exact():
    problem = rod(
        "T_t = 0.3*T_xx",
        "0.3*dn(T) = where(t < off, 2, 0)",
        "dn(T) = 0",
        300,
        off=uniform(0.2, 0.8),
    )
    basis, times = Built(problem), np.array([0.3, 0.43, 0.45, 1])
    truth = 300 + slab(basis.x, times, 0.3, 2, 0) - slab(basis.x, times - 0.4321, 0.3, 2, 0)
    assert rms(basis(times, off=0.4321) - truth, axis=1).max() < 4e-4


def test_radiation_and_a_tabulated_conductivity_against_the_closed_form():
    basis = Built(RADIATOR, size=50, nodes=33)
    for q, e in ((600, 0.85), (2900, 0.32)):
        assert rms(basis(q=q, e=e) - radiator(basis.x, q, e)) < 0.02
    assert np.isnan(basis(q=-1e4, e=0.5)).all()  # no temperature radiates less than nothing


@pytest.mark.slow
def test_a_latent_heat_that_only_a_corner_of_the_ranges_reaches_is_kept():
    """The rod takes in the heat a·b·c, and then becomes uniform. Few inputs melt it."""
    capacity = "1 + 0.2*exp(-((T - 300.78)/0.05)^2)/(0.05*sqrt(pi))"
    numbers = dict.fromkeys("abc", uniform(0, 1))
    flux = "3*dn(T) = where(t < 0.25, 4*a*b*c, 0)"
    problem = rod(f"({capacity})*T_t = 3*T_xx", flux, "dn(T) = 0", 300, **numbers)
    answer = Built(problem, size=0.1, rtol=1e-2, nodes=17)(a=1, b=1, c=0.98)
    exact = brentq(lambda u: u + 0.1 * (1 + math.erf((u - 0.78) / 0.05)) - 0.98, 0, 1)
    np.testing.assert_allclose(answer, 300 + exact, atol=5e-3)


def test_a_corner_with_no_solution_is_passed_over():
    """Bratu's problem has none past 3.51. At 1, the middle is 2·log cosh(θ/4) with θ = 1.51716."""
    numbers = dict.fromkeys("ab", uniform(0.5, 1.9))
    problem = rod("T_xx + a*b*exp(T - 300) = 0", "T = 300", "T = 300", **numbers)
    basis = Built(problem, size=0.1, nodes=33)
    middle = basis(a=1, b=1)[0, np.argmin(np.abs(basis.x - 0.5))]
    assert middle - 300 == pytest.approx(2 * np.log(np.cosh(1.5171646 / 4)), abs=1e-4)


@pytest.mark.parametrize(("lost", "kept"), [(2, 8), (3, 10)])
def test_a_few_unanswered_samples_are_left_out_of_the_calibration(monkeypatch, lost, kept):
    inputs = Inputs.sample(FIN, (5,), 10, np.random.default_rng(0))
    solved = SolvedBatch(inputs, np.ones(1), inputs.initial_field((5,))[:, None])
    latent = np.where(np.arange(10) < lost, np.nan, 1.0)
    monkeypatch.setattr(reference, "predict_latent", lambda *_: latent)
    (batch,) = reference.answered_part(None, Dataset([solved], np.zeros((1, 1)), {})).batches
    np.testing.assert_array_equal(batch.inputs.values["m"], inputs.values["m"][-kept:])


@pytest.mark.slow
def test_gradients_agree_with_differences(slab_basis):
    history = np.sin(5 * slab_basis.operator.scales.knot_times)
    assert slab_basis.gradient_gap(np.append(0.4, history), [0.1, 0.77]) < 1e-6
    assert Built(FIN).gradient_gap(np.array([2.0, 302]), [1.0]) < 1e-6
    assert Built(RADIATOR, size=50).gradient_gap(np.array([1500, 0.5]), [1.0]) < 1e-3


@pytest.mark.slow
def test_a_prescribed_history_and_a_random_start_against_the_closed_form():
    problem = rod(
        "T_t = k*T_xx",
        "T = 300 + g",
        "dn(T) = 0",
        "300 + a*sin(pi*x/2)",
        k=uniform(0.2, 1),
        a=uniform(1, 2),
        g=HISTORY,
    )
    basis, times, k = Built(problem), np.array([0, 0.05, 0.6]), 0.5
    waves = np.pi * (np.arange(500) + 0.5)
    lags = 2 / (k * waves**3) * np.expm1(-k * waves**2 * times[:, None])
    lags[:, 0] += 1.5 * np.exp(-k * waves[0] ** 2 * times)
    truth = 300 + times[:, None] + lags @ np.sin(np.outer(waves, basis.x))
    assert rms(basis(times, k=k, a=1.5, g=lambda t: t) - truth, axis=1).max() < 4e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        rod(
            "T_xx - v*T_x + 30*exp(-20*(x - c)^2) = 0",
            "T = 300 + sin(c + x)",
            "T = 300",
            v=uniform(0, 10),
            c=uniform(0.3, 0.7),
        ),
        rod("T_xx + w*(T - 300) + 20*x = 0", "T = 300", "T = 300", w=uniform(15, 35)),
        rod(
            "T_t + v*T_x = 0.1*T_xx",
            "T = 300 + g*t",
            "dn(T) = 0",
            300,
            v=uniform(0.5, 1),
            g=HISTORY,
        ),
        rod("T_t = T_xx", "dn(T) = 3", "dn(T) = (1 + g^2)*(300 - T)", 300, g=HISTORY),
        rod(
            "(T - 298)*T_t = div((T - 299)/5*grad(T)) + where(t < s, 6, 0)",
            "dn(T) = 0",
            "dn(T) = 2e-8*(300^4 - T^4)",
            300,
            s=uniform(0.3, 0.7),
        ),
        Problem(
            fields=["T", "V"],
            equations=["T_xx + s*(V - 300)^2 = 0", "div(s*grad(V)) = 0"],
            domain={"x": [0, 1]},
            parameters={"v": uniform(1, 3), "b": uniform(0.05, 0.2), "s": "exp(b*(300 - T))"},
            boundary={"x_min": ["T = 300", "V = 300"], "x_max": ["dn(T) = 0", "V = 300 + v"]},
        ),
    ],
    ids=["not affine", "indefinite", "advection", "varying loss", "nonlinear in time", "coupled"],
)
def test_other_forms_agree_with_the_solver(problem):
    assert Built(problem, nodes=33).gap_to_the_solver() < 1e-3


@pytest.mark.parametrize(
    ("problem", "changes", "method"),
    [
        (FIN, {}, "reduced-basis"),
        (SLAB, {"training.tolerance": "1%"}, "reduced-basis"),
        (SLAB, {"training.network": "reduced"}, "supervised"),
        (SLAB, {"training.width": 16}, "supervised"),
        (SLAB, {"equations": ["T_t = k*T_xx + exp(-400*(x - t)^2)"]}, "supervised"),
        (SLAB, {"equations": ["T_t + T_x = k*T_xx"]}, "reduced-basis"),
        (SLAB, {"equations": ["T_t + T*T_x = k*T_xx"]}, "supervised"),
        (SLAB, {"initial.T": "exp(-400*(x - k)^2)"}, "supervised"),
        (FIN, {"parameters.m": {"random": "gaussian", "std": 1, "length": 0.3}}, "supervised"),
    ],
)
def test_it_is_the_default_only_where_nothing_moves_and_no_network_is_named(
    problem, changes, method
):
    assert default_method(problem.with_changes(changes)).name == method


@pytest.mark.parametrize(
    ("name", "cause"), [("darcy", "random function of place"), ("burgers", "Fourier")]
)
def test_what_does_not_project_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        kacflow.train(name, method="reduced-basis", steps=1)


def test_a_run_states_its_error_and_resumes_with_no_solve(tmp_path):
    loose = kacflow.train(FIN, tmp_path, steps=1, tolerance="2%").result
    assert (loose["method"], loose["tolerance_met"]) == ("reduced-basis", True)
    before = solves_so_far()
    result = kacflow.train(FIN, tmp_path, steps=5, tolerance="0.05%", resume=True).result
    assert solves_so_far() == before
    assert result["basis"]["modes"] > loose["basis"]["modes"]
    m, base = np.random.default_rng(0).uniform([0.5, 301], [8, 303], (200, 2)).T
    solution = kacflow.load(tmp_path).predict(
        {"m": m, "base": base}, at={"x": np.linspace(0, 1, 41)}
    )
    gaps = rms(solution["T"] - fin(np.linspace(0, 1, 41), m[:, None], base[:, None]), axis=1)
    assert gaps.mean() < 5e-4
    assert np.mean(gaps <= solution["T_error"]) >= 0.95


@pytest.mark.slow
def test_a_nonlinear_run_resumes_with_no_solve(tmp_path):
    options = {"method": "reduced-basis"}
    kacflow.train(RADIATOR, tmp_path, steps=1, tolerance="1%", **options)
    before = solves_so_far()
    model = kacflow.train(RADIATOR, tmp_path, steps=5, tolerance="0.1%", resume=True, **options)
    assert solves_so_far() == before
    solution = model.predict({"q": 2900, "e": 0.32}, at={"x": np.linspace(0, 1, 9)})
    assert rms(solution["T"] - radiator(np.linspace(0, 1, 9), 2900, 0.32)) < 0.1


@pytest.mark.slow
def test_compare_holds_a_network_against_a_reduced_basis():
    summary = kacflow.compare(kacflow.train(FIN, steps=100, network="reduced"))
    rival = summary["solvers"]["reduced-basis"]
    assert rival["error_share"] <= summary["network"]["error_share"]
    assert rival["modes"] <= 6
    summary = kacflow.compare(kacflow.train(FIN, steps=1))
    assert summary["solvers"]["reduced-basis"]["is_surrogate"]
    assert summary["fastest_solver"] == "fem"
