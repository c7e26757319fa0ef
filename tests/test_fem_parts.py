"""The finite element solver's parts, each against dense algebra or a closed form."""

import numpy as np
import pytest
from problems import RING, SQUARE, holds, walled
from scipy import special
from scipy.sparse import csr_array

import kacflow
from kacflow import InputError, Problem, SolveError
from kacflow.defaults import fem as defaults
from kacflow.inputs.batch import Inputs
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.flux import flux_forms
from kacflow.solvers.fem.assembly import Assembler
from kacflow.solvers.fem.enthalpy import integral_over_field
from kacflow.solvers.fem.line_search import line_search
from kacflow.solvers.fem.sdirk import SDIRKStepper
from kacflow.solvers.fem.sparse import SparsityPattern
from kacflow.solvers.scheme import TimeSegment
from kacflow.spaces.choice import discretise

INSULATED = "dn(u) = 0"


def random_matrices(count, kind, size=30):
    rng = np.random.default_rng(0)
    mask = rng.random((size, size)) < 0.1
    mask |= mask.T | np.eye(size, dtype=bool)
    matrices = rng.standard_normal((count, size, size)) * mask
    if kind != "unsymmetric":
        matrices = matrices + matrices.mT
    signs = (-1) ** np.arange(size) if kind == "indefinite" else np.ones(size)
    return mask, matrices + 15 * np.diag(signs)


@pytest.fixture(params=["banded", "sparse"])
def pattern_of(request, monkeypatch):
    if request.param != "banded":
        monkeypatch.setattr(defaults, "MAX_BANDWIDTH", 0)
    return lambda mask: SparsityPattern(csr_array(mask).indptr, csr_array(mask).indices)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("kind", ["definite", "indefinite", "unsymmetric"])
def test_every_factorisation_agrees_with_a_dense_solve(pattern_of, kind, count):
    mask, matrices = random_matrices(count, kind)
    pattern, entries = pattern_of(mask), matrices[:, mask]
    vectors = np.random.default_rng(1).standard_normal((3, len(mask), 1))
    products = pattern.matvec(entries)(vectors[..., 0])
    solutions = pattern.factorise(entries)(vectors[..., 0])
    np.testing.assert_allclose(products, (matrices @ vectors)[..., 0], atol=1e-12)
    np.testing.assert_allclose(solutions, np.linalg.solve(matrices, vectors)[..., 0], atol=1e-8)


def test_a_singular_matrix_gives_no_finite_solution(pattern_of):
    pattern = pattern_of(np.ones((2, 2), bool))
    with np.errstate(all="ignore"):
        solution = pattern.factorise(np.ones((1, 4)))(np.array([[1.0, 2.0]]))
    assert not np.isfinite(solution).all()


def assembler_for(problem, shape):
    return Assembler(Inputs(problem, 1, {}), discretise(problem).fit_shape(shape))


@pytest.mark.parametrize(
    ("domain", "shape"),
    [({"x": [0, 1], "symmetry": "spherical"}, (9,)), (SQUARE, (5, 5)), (RING, (100,))],
    ids=["ball", "square", "ring"],
)
def test_the_jacobians_are_the_residuals_derivatives(domain, shape):
    problem = Problem(
        fields=["a", "b"],
        equations=["(2 + b^2)*a_t = div((1 + a^2)*grad(a)) + a*b_x", "b_t = laplace(b) + sin(a*b)"],
        domain=domain | {"t": [0, 1]},
        boundary={"rest": ["dn(a) = b - a^4", "b = t"]},
        initial={"a": 0, "b": 0},
    )
    assembler = assembler_for(problem, shape)
    state, rate, change = np.random.default_rng(0).uniform(-1, 1, (3, 1, assembler.dofs.size))
    step = 1e-6 * change
    differences = [
        assembler.residual(state + step, rate, 0.5) - assembler.residual(state - step, rate, 0.5),
        assembler.residual(state, rate + step, 0.5) - assembler.residual(state, rate - step, 0.5),
    ]
    for entries, difference in zip(assembler.jacobians(state, rate, 0.5), differences, strict=True):
        product = assembler.dofs.pattern.matvec(entries)(change)
        np.testing.assert_allclose(product, difference / 2e-6, atol=1e-6 * np.abs(product).max())


def one_step(equation, dt):
    """Step a flat field from 1, and return its new value and the error estimate."""
    stepper = SDIRKStepper(assembler_for(walled(equation, INSULATED, 1), (5,)))
    state, error = stepper.step(stepper.zero + 1, 0, dt, TimeSegment(-1, 2, 1))
    return state.mean(), error.mean()


def test_a_step_has_fifth_order_local_error_and_its_estimate_fourth():
    steps = np.array([0.04, 0.02])
    values, estimates = np.transpose([one_step("u_t = u_xx - u + cos(t)", dt) for dt in steps])
    errors = values - (np.exp(-steps) + np.cos(steps) + np.sin(steps)) / 2
    assert np.log2(errors[0] / errors[1]) == pytest.approx(5, abs=0.1)
    assert np.log2(estimates[0] / estimates[1]) == pytest.approx(4, abs=0.1)


def test_a_step_is_l_stable():
    assert abs(one_step("u_t = u_xx - 1e9*u", 1)[0]) < 1e-7


@pytest.mark.parametrize(
    ("capacity", "enthalpy"),
    [
        ("1 + u^4", lambda u: u + u**5 / 5),
        ("1 + where(0.3 < u < 0.3001, 1e4, 0)", lambda u: u + 1e4 * np.clip(u, 0.3, 0.3001)),
        ("1 + max(u - 0.2, 0)", lambda u: u + np.maximum(u - 0.2, 0) ** 2 / 2),
        (
            "1 + 1e4*exp(-((u - 0.3)/1e-4)^2)",
            lambda u: u + np.sqrt(np.pi) / 2 * special.erf((u - 0.3) / 1e-4),
        ),
    ],
)
def test_an_enthalpy_is_integrated_in_either_direction(capacity, enthalpy):
    problem = walled(f"({capacity})*u_t = u_xx", INSULATED, 0)
    before, after = np.random.default_rng(0).uniform(-1, 1, (2, 50, 2))
    change = integral_over_field(
        flux_forms(problem)[0].capacity,
        problem.field_function("u"),
        before,
        Evaluator({"u": after, "x": 0.0, "t": 0.0}),
    )
    np.testing.assert_allclose(change, enthalpy(after) - enthalpy(before), atol=1e-9)


def test_a_line_search_makes_newton_converge_where_it_would_diverge():
    state = np.array([[0.1], [3.0], [-20.0]])
    residual = np.arctan(state)
    for _ in range(10):
        with np.errstate(all="ignore"):
            state, residual = line_search(np.arctan, state, residual * (1 + state**2), residual)
    np.testing.assert_allclose(state, 0, atol=1e-12)


def test_a_steady_conductivity_may_vanish_at_the_first_guess():
    # With u^2 = 1 - x^2, the flux u*u_x is -x.
    ends = {"x_min": INSULATED, "x_max": "u = 0"}
    problem = walled("div(u*grad(u)) = -1", ends, None, outputs={"o": "at(u, x=0)"})
    holds(problem, 1, within=1e-2, tolerance="1%")


@pytest.mark.parametrize(
    ("equation", "boundary", "initial", "fault", "message"),
    [
        ("u_t = u_xx + log(u)", INSULATED, -1, InputError, "equation.* not a finite real"),
        ("u_t = u_xx", "dn(u) = log(u)", -1, InputError, "boundary.rest is not a finite real"),
        ("u_t = u_xx", "u = sqrt(0.6 - t)", 1, InputError, "not a finite real number.* t = 0.6"),
        ("max(x - 0.5, 0)*u_t = u_xx", INSULATED, 1, InputError, "factor on u_t.* is zero"),
        ("u_t = (0.5 - x)*u_xx", "u = 0", 1, InputError, "negative diffusivity where x = 0.5"),
        ("u_t = u_xx", "none", 1, InputError, "no condition for u, which diffuses"),
        ("u_t = u_xx - 2 + 0.01*sqrt(u)", INSULATED, 1, SolveError, "no stable continuation"),
    ],
)
def test_an_ill_posed_problem_is_refused_with_the_reason(
    equation, boundary, initial, fault, message
):
    with pytest.raises(fault, match=message):
        kacflow.simulate(walled(equation, boundary, initial), tolerance="1%")


def test_an_oblique_derivative_is_refused():
    boundary = {"x_max": "u_x + u_y = 1", "rest": "u = 0"}
    with pytest.raises(InputError, match="another direction"):
        kacflow.simulate(walled("laplace(u) = 0", boundary, None, SQUARE))
