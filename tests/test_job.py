"""The one job, and what methods and error estimators may ask of it."""

import json
from dataclasses import dataclass, replace

import equinox as eqx
import numpy as np
import pytest
from problems import decaying_sines, periodic, rms, walled

import kacflow
from kacflow import InputError, Problem
from kacflow.api import job
from kacflow.api.figures import prepare_figures
from kacflow.api.setup import TrainingSetup
from kacflow.defaults import pilot as defaults
from kacflow.estimators.estimator import ErrorEstimator, ErrorReport
from kacflow.estimators.operators.estimator import ConformalEstimator
from kacflow.estimators.registry import ESTIMATORS
from kacflow.methods import METHODS, select_method
from kacflow.methods.method import Method, Plan
from kacflow.methods.operators import targets
from kacflow.methods.solutions.joint import JointMethod
from kacflow.report.page import ReportFigures
from kacflow.solvers.solver import Solver
from kacflow.training.trainer import GradientTrainer

HEAT = periodic("u_t = 0.01*u_xx", {"random": "sines", "modes": 2}, training={"grid": 16})
CUBE = walled("laplace(u) = 8", "u = sum(x^2)", domain={"dimensions": 4, "x": [0, 1]})


@pytest.fixture
def no_solver(monkeypatch):
    monkeypatch.setattr(Solver, "march", lambda *_: pytest.fail("It solved."))


class NoPicture:
    pass


prepare_figures.register(NoPicture, lambda *_: lambda: ReportFigures(b"", []))


class Parabola(eqx.Module):
    def loss(self, network, key):
        return ((network - 3) ** 2).sum()


@dataclass(frozen=True)
class ToyMethod(Method):
    def make_plan(self, context):
        return Plan(
            GradientTrainer(np.zeros((1, 1), "f4"), Parabola(), 0.2), 3.0, {"network": "none"}
        )


class ToyEstimator(ErrorEstimator):
    def make_validator(self, plan):
        self.truth = plan.untrained
        return self

    def validate(self, model):
        return float(abs(model[0, 0] - self.truth))

    def meets_tolerance(self, model):
        return False

    def seconds_to_finish(self):
        return 0

    def estimate(self, trained):
        error = np.array([self.validate(trained)])
        sizes = dict.fromkeys(("error", "relative_error", "max_error", "relative_l2"), error)
        return ErrorReport(
            components={},
            tolerance_met=False,
            plot_data=NoPicture(),
            details={"check": "toy"},
            **sizes,
        )


def test_a_family_can_be_trained_and_estimated_with_no_solver(no_solver):
    setup = TrainingSetup.of(HEAT.with_changes({"training.steps": 200}), 0)
    setup = replace(setup, method=ToyMethod("toy", (), (), 0.01, lambda problem: None))
    result = job.run_job(setup, ToyEstimator(setup), None, lambda progress: None).result
    assert result["error"]["u"] < 0.05
    assert (result["method"], result["network"], result["check"]) == ("toy", "none", "toy")
    assert (result["steps"], result["tolerance_met"], "failure" in result) == (200, None, False)


@pytest.mark.slow
def test_many_dimensions_train_with_no_solver(no_solver):
    model = kacflow.train(
        CUBE.with_changes({"training.width": 4}), steps=2, method="sampled-dimensions"
    )
    points = np.random.default_rng(0).random((4, 2000))
    found = model.predict(dict(zip(CUBE.domain.axes, points, strict=True)))["u"]
    error = np.sqrt(np.mean((found - np.sum(points**2, axis=0)) ** 2))
    assert model.result["error"]["u"] == pytest.approx(error, rel=0.3)
    assert model.result["classical_solves"] == 0


def test_every_method_names_an_estimator():
    assert {method.estimator for method in (*METHODS.values(), JointMethod)} == set(ESTIMATORS)


@pytest.mark.slow
def test_no_two_sets_share_a_sample_and_validation_never_sees_calibration(monkeypatch):
    def starts(batches):
        return {row.tobytes() for batch in batches for row in batch.inputs.values["u"]}

    training, solve = [], targets.solve_family
    monkeypatch.setattr(
        targets, "solve_family", lambda *a: (training.append(b) or b for b in solve(*a))
    )
    setup = TrainingSetup.of(
        HEAT.with_changes({"training.tolerance": "1%", "training.steps": 1}), 0
    )
    estimator = ConformalEstimator(setup)
    estimator.make_reference_data()
    validator = estimator.make_validator(setup.method.make_plan(setup))
    sets = training, [validator.pilot.solved], validator.validation, estimator.calibration.batches
    counts = [sum(batch.inputs.count for batch in batches) for batches in sets]
    assert min(counts) >= 16
    assert len(set().union(*map(starts, sets))) == sum(counts)


def test_a_check_makes_no_dataset_for_a_network_that_was_asked_for(monkeypatch):
    monkeypatch.setattr(targets, "solve_family", lambda *_: pytest.fail("It made targets."))
    monkeypatch.setattr(defaults, "CHECK_SECONDS", 300)
    choices = kacflow.check(HEAT.with_changes({"training.network": "fno"}))["training"]
    assert (choices["network"], choices["targets"]["solver"]) == ("fno", "feynman-kac")


def test_a_check_that_runs_out_of_time_leaves_the_network_open():
    assert kacflow.check(HEAT, started=-1e9)["training"]["network"] is None


def test_a_budget_that_the_solves_use_up_is_refused():
    with pytest.raises(InputError, match=r"1 seconds are too few.*--seconds 60"):
        kacflow.train(HEAT, seconds=1, started=-1e9)


def test_a_report_of_too_few_samples_states_nothing():
    ones = dict.fromkeys(("error", "max_error", "relative_l2"), np.ones(1))
    report = ErrorReport(
        components={}, relative_error=np.array([np.nan]), tolerance_met=True, plot_data=None, **ones
    )
    problem = HEAT.with_changes({"training.tolerance": "1%"})
    assert report.to_result(problem) == {
        "error": {"u": 1},
        "error_share": {"u": None},
        "largest_error": {"u": 1},
        "relative_l2": {"u": 1},
        "tolerance_met": True,
    }
    unverified = replace(report, verified=False).to_result(problem)
    assert (unverified["error"], unverified["tolerance_met"]) == ({"u": None}, False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training.method": "supervized"}, "no method 'supervized'.*supervised"),
        ({"training.network": "fnoo"}, "no network 'fnoo'.*fno"),
        ({"training.windows": 2}, "training.windows would do nothing"),
        ({"training.method": "supervised", "training.inputs": "a.npz"}, "Give both"),
    ],
)
def test_settings_that_the_method_lacks_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        select_method(HEAT.with_changes(changes))


def test_the_default_method_suits_the_problem():
    problems = HEAT, Problem.load("darcy"), walled("u_xx = 1", "u = 0")
    assert [select_method(p).name for p in problems] == ["feynman-kac", "supervised", "pinn"]
    assert select_method(CUBE.with_changes({"training.method": "pinn"})).name == "paths"


@pytest.mark.slow
def test_a_run_of_some_seconds_ends_by_itself_with_an_error_that_holds(command):
    changes = "--set=initial.u.modes=2", "--set=training.grid=16"
    status, output, _ = command("train", "diffusion", *changes, "--seconds=7", "-orun", "--json")
    result = json.loads(output)
    # A machine that is shared may overrun, and take too few steps to fit.
    assert (status, result["status"]) == (3 if "failure" in result else 0, "seconds")
    assert 3.5 < result["seconds"] < 30
    x, heights = np.arange(16) / 16, np.random.default_rng(0).random((200, 2))
    exact = decaying_sines(heights, x, np.array([0, 1]))
    solution = kacflow.load("run").predict({"x": x, "u": exact[:, 0]}, times=1)
    errors = rms(solution["u"] - exact[:, 1:], axis=-1)
    assert np.mean(errors <= solution["u_error"]) >= 0.95
    assert rms(errors) < 2 * result["error"]["u"]
