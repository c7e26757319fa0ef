"""One solution's error estimate, for models that are closed forms with a known error."""

import time

import numpy as np
import pytest
import sympy
from problems import SQUARE, circle, periodic, walled
from scipy import integrate

from kacflow.estimators.solutions.a_posteriori import APosterioriEstimate
from kacflow.estimators.solutions.classical import solve_classically
from kacflow.estimators.solutions.correction.cells import AdaptiveMesh
from kacflow.estimators.solutions.correction.growth import log_growth
from kacflow.methods.collocation.evidence import Hyperparameters
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.models.solution import TimeWindowedSolution, TrialFunction
from kacflow.models.unknowns import UnknownsLayout
from kacflow.networks.mlp import Mlp
from kacflow.problem.language.symbolic import symbol
from kacflow.spaces.points import Points
from kacflow.training.budget import Budget

x, y = map(symbol, "xy")
FREE = "dn(u) = 0"


def closed_form(problem, expression):
    """A model whose network is switched off."""
    domain, network = problem.domain, Mlp((1, 1, 1), False, False)
    lifts, factors = (sympy.S.One * expression,), (sympy.S.Zero,)
    trial = TrialFunction(tuple(domain.coordinates), (x,), lifts, factors, domain.time.high)
    weights = np.zeros((1, network.num_weights))
    return TimeWindowedSolution((trial,), network, weights, UnknownsLayout({}), np.zeros(0))


def estimate(problem, expression, classical=False):
    formulation, budget = CollocationProblem(problem), Budget(time.monotonic(), steps=1000)
    forward = solve_classically(problem, budget) if classical else None
    model, hyperparameters = closed_form(problem, expression), Hyperparameters.initial(formulation)
    return APosterioriEstimate(formulation, model, hyperparameters, budget, forward, None)


@pytest.mark.parametrize("size", [1e-1, 1e-8])
def test_the_error_and_its_effect_on_outputs_are_found_at_any_size(size):
    outputs = {"middle": "at(u, x=0.5)", "gradient": "u_x"}
    problem = walled("u_xx = -2", "u = 0", outputs=outputs)
    found = estimate(problem, x * (1 - x) + size * x**2)
    np.testing.assert_allclose(found.errors / size, [5**-0.5, 1 / 4, (4 / 3) ** 0.5], rtol=0.02)
    np.testing.assert_allclose(
        found.normalisation.variations, [180**-0.5, 1 / 4, 3**-0.5], rtol=0.02
    )
    ((largest, where),) = found.max_errors()
    assert (largest / size, where["x"]) == pytest.approx((1, 1), rel=1e-3)
    assert found.failure is None


@pytest.mark.parametrize(("classical", "check"), [(False, "spline"), (True, "fem")])
def test_either_check_gives_the_error_and_the_true_solution(classical, check):
    problem = walled("u_xx = -2", "u = 0", outputs={"total": "integral(u)"})
    found = estimate(problem, 1.1 * x * (1 - x), classical)
    assert check in found.description
    np.testing.assert_allclose(found.errors, [0.1 / np.sqrt(30), 0.1 / 6], rtol=1e-3)
    line = np.linspace(0, 1, 7)
    reference = found.reference(Points(problem.domain, {"x": line}), np.array([1.0]))
    np.testing.assert_allclose(reference[0, 0], line * (1 - line), atol=1e-6)


def test_an_error_that_cancels_in_an_integral_is_still_stated_in_part():
    problem = walled("u_xx = -2", "u = 0", outputs={"total": "integral(u)"})
    found = estimate(problem, x * (1 - x) + 1e-3 * sympy.sin(2 * sympy.pi * x))
    assert found.errors[1] == pytest.approx(1e-3 * 2 / np.pi / 5, rel=1e-3)


def test_newtons_method_reaches_the_solution_from_far_off():
    """Bratu's problem, whose lower branch is known."""
    theta = 1.5171645990507547

    def exact(x):
        return -2 * np.log(np.cosh((x - 0.5) * theta / 2) / np.cosh(theta / 4))

    error = np.sqrt(integrate.quad(lambda x: (exact(x) - 6 * x * (1 - x)) ** 2, 0, 1)[0])
    found = estimate(walled("u_xx + exp(u) = 0", "u = 0"), 6 * x * (1 - x))
    assert found.errors[0] == pytest.approx(error, rel=0.1)
    assert found.failure is None


@pytest.mark.slow
def test_a_nonlinear_problem_in_two_dimensions_is_solved_from_coarse_cells():
    problem = walled("laplace(u) = 10*(u^3 - (x + y)^3)", "u = x + y", domain=SQUARE)
    found = estimate(problem, x + y + 64 * x * (1 - x) * y * (1 - y))
    a, b = np.meshgrid(*[(np.arange(400) + 0.5) / 400] * 2)
    error = np.minimum(64 * a * (1 - a) * b * (1 - b), 2 - a - b)  # the answer is kept below 2
    assert found.errors[0] == pytest.approx(np.sqrt(np.mean(error**2)), rel=0.05)


def test_a_problem_past_its_fold_is_unverified():
    found = estimate(walled("u_xx + 4*exp(u) = 0", "u = 0"), 4 * x * (1 - x))
    assert np.isnan(found.errors).all()
    assert "Newton's method finds no solution" in found.failure


@pytest.mark.slow
def test_a_source_that_no_cell_can_resolve_is_unverified():
    problem = walled("u_xxxx = exp(-((x - 0.4)/1e-7)^2)/1e-7", {"rest": ["u = 0", "u_x = 0"]})
    assert "the feature at x = 0.4 is too narrow" in estimate(problem, 0).failure


@pytest.mark.parametrize(
    ("make", "rate"),
    [
        (lambda: walled("u_t = u_xx + 20*u", FREE, 1), 20),
        (lambda: walled("u_t = u_xx + 20*u", "u = 0", 0), 20 - np.pi**2),
        (
            lambda: walled("u_t = u_xx + 20*u", {"x_min": "u = 0", "x_max": FREE}, 0),
            20 - np.pi**2 / 4,
        ),
        (lambda: walled("u_t = u_xx - u", FREE, 1), 0),
        (lambda: walled("u_t = u_xx + u^2", FREE, 1), 3),  # about u = 1.5
        (lambda: walled("u_t = 0.5*u_xx", {"x_min": FREE, "x_max": "dn(u) = 6*u"}, 1), 18),
        (lambda: periodic("u_t + u*u_x = 0.01*u_xx"), 0),
    ],
)
def test_the_growth_is_that_of_the_fastest_mode(make, rate):
    problem = make()
    model = closed_form(problem, 1.5)
    times, growth = log_growth(CollocationProblem(problem), model, problem.domain.time)
    np.testing.assert_allclose(growth, rate * times, rtol=1e-5, atol=1e-9)


@pytest.mark.slow
def test_cells_are_graded_towards_a_small_hole():
    domain = {"outline": circle(1), "holes": {"pin": circle(0.005, 0.3)}}
    problem = walled("laplace(u) = 0", {"outline": "u = 0", "pin": "u = 1"}, domain=domain)
    mesh = AdaptiveMesh(CollocationProblem(problem), closed_form(problem, 0), problem.domain.time)
    for name, centre in {"x": 0.3, "y": 0}.items():
        ends = mesh.spline_space(10).splines[name].breakpoints
        assert np.sum(np.abs(ends - centre) < 0.0051) >= 4
        assert len(ends) < 40
