"""The element solver's linear algebra: fixed matrices, factorisations and the iteration."""

import numpy as np
import pytest
from mesh_problems import write_bar
from problems import uniform, walled
from scipy import sparse
from scipy.sparse.linalg import spsolve

from kacflow import Problem, SolveError, cores
from kacflow.defaults import fem as defaults
from kacflow.engine import linear as engine
from kacflow.engine.loading import load
from kacflow.inputs.batch import Inputs
from kacflow.solvers import FEM
from kacflow.solvers.fem import dofs, linear
from kacflow.solvers.fem.affine import affine_form
from kacflow.solvers.fem.assembly import Assembler
from kacflow.solvers.scheme import TimeSegment, WorkLimitError
from kacflow.spaces.choice import discretise

CUBE = {axis: [0, 1] for axis in "xyz"}
LAYER = 0.002


def factorise_any(matrix):
    canonical = sparse.csr_array(matrix, dtype=float, copy=True)
    canonical.sum_duplicates()
    return engine.Factoriser()(canonical)


def laplacian(size):
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
    return sparse.kronsum(line, line, format="csr")


@pytest.mark.parametrize(
    "matrix",
    [
        laplacian(12),
        -laplacian(12),
        laplacian(12) - 1.1 * sparse.eye_array(144),
        laplacian(12) + sparse.eye_array(144, k=1),
        sparse.block_array([[1e-18 * laplacian(5), laplacian(5)], [laplacian(5), None]]),
    ],
    ids=["definite", "negative", "indefinite", "unsymmetric", "needs pivoting"],
)
def test_a_factorisation_agrees_with_scipy(matrix):
    right = np.random.default_rng(0).standard_normal((3, matrix.shape[0]))
    expected = spsolve(sparse.csc_array(matrix), right.T).T
    np.testing.assert_allclose(factorise_any(matrix)(right), expected, atol=1e-9)


def test_factors_in_use_are_not_overwritten_when_their_ordering_is_passed_on():
    factoriser, matrix, right = engine.Factoriser(), laplacian(8), np.ones((1, 64))
    expected = spsolve(matrix, right[0])
    factoriser(5 * matrix)
    first, second = factoriser(matrix), factoriser(2 * matrix)
    np.testing.assert_allclose([first(right)[0], 2 * second(right)[0]], [expected] * 2)


def test_a_row_of_zeros_is_singular_and_prints_nothing(capfd):
    matrix = sparse.csr_array([[1.0, 2.0], [0.0, 0.0]])
    assert np.isnan(factorise_any(matrix)(np.ones((1, 2)))).all()
    assert capfd.readouterr() == ("", "")


def test_only_a_job_that_runs_alone_has_every_core():
    assert list(cores.thread_map(lambda _: cores.free_cores(), [0])) == [cores.WORKERS]
    assert list(cores.thread_map(lambda _: cores.free_cores(), [0, 1])) == [1, 1]


def test_threads_give_the_same_solution_and_are_returned_in_silence(monkeypatch, capfd):
    monkeypatch.setattr(defaults, "MIN_THREADED_ENTRIES", 0)
    matrix, right = laplacian(12), np.ones((1, 144))
    with engine.every_core(1):
        solve = factorise_any(matrix)
    np.testing.assert_allclose(solve(right)[0], spsolve(matrix, right[0]))
    with load("ngsolve").TaskManager():
        assert load("pyngcore").GetNumThreads() == 1
    assert capfd.readouterr() == ("", "")


def test_one_dimension_needs_no_engine(monkeypatch):
    monkeypatch.setattr(engine, "_ngsolve", None)
    monkeypatch.setattr(engine, "load", None)
    values, (x,) = solve(walled("u_xx + 2 = 0", "u = 0"), (9,))
    np.testing.assert_allclose(values[0, 0], x * (1 - x), atol=1e-12)


def test_the_fixed_matrices_and_the_remainder_add_up_to_the_weak_form(monkeypatch):
    history = {"random": "gaussian", "of": ["t"], "std": 1, "length": 0.3}
    problem = walled(
        "(1 + a*x)*u_t = div(k*grad(u)) + where(t < 0.5, a, 1)*u_x + P*sin(x)/k - u^2",
        "k*dn(u) = b*(2 - u)",
        0,
        parameters={
            "a": uniform(1, 2),
            "b": uniform(1, 2),
            "P": history,
            "k": "where(x < 0.25, a, where(x < 0.5, 2*b, 3))",
        },
    )
    (remainder,) = affine_form(problem).remainder
    assert remainder.value == problem.field_function("u") ** 2
    rng, shape = np.random.default_rng(0), discretise(problem).fit_shape((17,))
    assembler = Assembler(Inputs.sample(problem, shape, 3, rng), shape)
    state, rate = rng.standard_normal((2, 3, assembler.dofs.size))
    by_quadrature = [assembler.residual(state, rate, time) for time in (0.2, 0.7)]
    monkeypatch.setattr(assembler.dofs, "is_large", True)
    by_matrices = [assembler.residual(state, rate, time) for time in (0.2, 0.7)]
    np.testing.assert_allclose(by_matrices, by_quadrature, atol=1e-11)


def solve(problem, shape, count=1, steps=1):
    """Return the last values (N, fields, nodes) on a fresh map, and the nodes (axes, nodes)."""
    dofs._recent.clear()
    shape = discretise(problem).fit_shape(shape)
    inputs, span = (
        Inputs.sample(problem, shape, count, np.random.default_rng(0)),
        problem.domain.time,
    )
    (end,) = FEM.advance(inputs, inputs.initial(shape), [TimeSegment(0, span.high, steps)], None)
    dofs._recent.clear()
    return end.values.reshape(*end.values.shape[:2], -1), discretise(problem).elements(
        shape
    ).nodes.T


@pytest.fixture
def steps(monkeypatch):
    """Treat every mesh as large, and list the steps of each iteration."""
    taken, iterate = [], linear.iterate

    def counted(*arguments):
        solution, count = iterate(*arguments)
        taken.append(count)
        return solution, count

    monkeypatch.setattr(defaults, "MAX_SMALL_UNKNOWNS", 0)
    monkeypatch.setattr(linear, "iterate", counted)
    return taken


@pytest.fixture
def two_level_steps(monkeypatch, steps):
    """The same, where no matrix is small enough to factorise."""
    monkeypatch.setattr(defaults, "MAX_FILL", 0)
    return steps


def factorised(monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(defaults, "MAX_SMALL_UNKNOWNS", np.inf)
        return solve(*arguments)[0]


def layered(tmp_path, k, equation="div(k*grad(u)) = 0", parameters=None, **keys):
    domain = write_bar(tmp_path / "bar.msh", 3, LAYER) | keys.pop("domain", {})
    keys.setdefault("boundary", {"hot": "u = 1", "cold": "u = 0", "rest": "dn(u) = 0"})
    parameters = {**(parameters or {}), "k": {"regions": {"left": k, "right": 1}}}
    return Problem(fields=["u"], equations=[equation], domain=domain, parameters=parameters, **keys)


@pytest.mark.parametrize(("k", "contact"), [(1e-3, 0), (1e3, 0), (1e3, 1e-6)])
def test_a_thin_layer_has_its_series_resistance_in_few_steps(tmp_path, two_level_steps, k, contact):
    joint = {"joint": {"between": ["left", "right"], "resistance": {"u": contact}}}
    problem = layered(tmp_path, k, **({"contacts": joint} if contact else {}))
    values, (x, _, _) = solve(problem, (4000,))
    flux = 1 / (LAYER / k + contact + 1 - LAYER)
    exact = np.where(x < LAYER, 1 - flux * x / k, flux * (1 - x))
    off_the_joint = np.abs(x - LAYER) > 1e-12
    np.testing.assert_allclose(values[0, 0, off_the_joint], exact[off_the_joint], atol=1e-7)
    assert 0 < max(two_level_steps) < 45


def coupled():
    """A weakly coupled second field, whose part of the residual is a millionth of the first's."""
    return Problem(
        fields=["a", "b"],
        equations=["1e6*laplace(a) + 1e6 = 0", "1e-6*laplace(b) + 1e-6*a_x = 0"],
        domain=CUBE,
        boundary={"rest": ["a = 0", "b = 0"]},
    )


@pytest.mark.parametrize(
    "make_problem",
    [
        lambda: walled("laplace(u) + 8*u_x + 1 = 0", "u = 0", domain=CUBE),
        lambda: walled("laplace(u) + 40*u + x = 0", "u = 0", domain=CUBE),
        lambda: walled(
            "div(u/300*grad(u)) + x = 0", "u/300*dn(u) = 1e-10*(300^4 - u^4)", domain=CUBE
        ),
        coupled,
    ],
    ids=["drift", "indefinite", "nonlinear", "fields of different scales"],
)
def test_the_iteration_agrees_with_the_factorisation(monkeypatch, two_level_steps, make_problem):
    arguments = make_problem(), (9, 9, 9)
    values, expected = solve(*arguments)[0], factorised(monkeypatch, *arguments)
    assert two_level_steps
    errors = np.abs(values - expected).max(axis=-1)
    np.testing.assert_array_less(errors, 1e-7 * np.ptp(expected, axis=-1))


def test_later_samples_take_fewer_steps_to_the_same_answer(tmp_path, monkeypatch, two_level_steps):
    boundary = {"hot": "u = 1", "rest": "k*dn(u) = -h*u"}
    parameters = {"a": uniform(0.001, 0.01), "h": uniform(1, 2)}
    arguments = layered(tmp_path, "a", parameters=parameters, boundary=boundary), (700,), 8
    values = solve(*arguments)[0]
    assert sum(two_level_steps[-2:]) < 0.75 * sum(two_level_steps[:2])
    np.testing.assert_allclose(values, factorised(monkeypatch, *arguments), atol=1e-7)
    np.testing.assert_array_equal(values, solve(*arguments)[0])


def test_a_history_soon_needs_no_solves(monkeypatch, two_level_steps):
    problem = walled("u_t = laplace(u) + sin(9*t)*x", "dn(u) = -u", 0, CUBE)
    arguments = problem, (7, 7, 7), 1, 40
    values, expected = solve(*arguments)[0], factorised(monkeypatch, *arguments)
    np.testing.assert_allclose(values, expected, atol=1e-6 * np.ptp(expected))
    assert len(two_level_steps) < 40  # of 200 stages


@pytest.mark.parametrize("capacity", ["1", "1 + u/2"])
def test_a_nonlinear_history_predicts_its_stages_and_keeps_its_order(monkeypatch, steps, capacity):
    """The solution is linear in space, so that the elements hold it."""
    parameters = {"exact": "1 + (x + y/2)*sin(2*t)/2", "c": capacity}
    parameters["f"] = (
        f"({capacity.replace('u', 'exact')})*(x + y/2)*cos(2*t) - div(exact*grad(exact))"
    )
    problem = walled("c*u_t = div(u*grad(u)) + f", "u = exact", 1, CUBE, parameters=parameters)
    monkeypatch.setattr(defaults, "NEWTON_RTOL", defaults.MAX_LARGE_NEWTON_RTOL)
    calls, residual, errors = [], Assembler.residual, []
    monkeypatch.setattr(Assembler, "residual", lambda *a: calls.append(1) or residual(*a))
    for count in (10, 20):
        calls.clear()
        values, (x, y, _) = solve(problem, (5, 5, 5), 1, count)
        errors.append(np.abs(values[0, 0] - 1 - (x + y / 2) * np.sin(2) / 2).max())
    # Prescribed values that move lower the order to 2.
    assert errors[1] < min(errors[0] / 4, 1e-4)
    assert len(calls) < 170  # for 100 stages
    assert len(steps) < 20


@pytest.mark.parametrize("film", ["where(t < 0.5, 1e5, 0)", "1e5*exp(-30*t)"])
def test_a_wall_is_let_go_when_its_film_coefficient_falls(monkeypatch, film):
    """The Jacobian from before is far too stiff, so its corrections are small and not converged."""
    parameters = {"exact": "1 + x*t + max(t - 0.5, 0)", "h": film}
    walls = {"x_min": "dn(u) = h*(exact - u) - t", "x_max": "u = exact", "rest": "dn(u) = 0"}
    equation = "u_t = div((1 + u/100)*grad(u)) + x + where(t < 0.5, 0, 1) - t^2/100"
    problem = walled(equation, walls, 1, CUBE, parameters=parameters)
    monkeypatch.setattr(defaults, "NEWTON_RTOL", defaults.MAX_LARGE_NEWTON_RTOL)
    shape = discretise(problem).fit_shape((5, 5, 5))
    inputs = Inputs.sample(problem, shape, 1, np.random.default_rng(0))
    halves = [TimeSegment(0, 0.5, 12), TimeSegment(0.5, 1, 12)]
    _, end = FEM.advance(inputs, inputs.initial(shape), halves, None)
    x = discretise(problem).elements(shape).nodes[:, 0]
    np.testing.assert_allclose(end.values.ravel(), 1.5 + x, atol=1e-4)


def test_newtons_steps_share_one_factorisation(monkeypatch, steps):
    made, factorise = [], engine.Factoriser.__call__
    monkeypatch.setattr(defaults, "CYCLE_NS", 1e9)
    monkeypatch.setattr(defaults, "SUBSTITUTION_NS", 0)
    monkeypatch.setattr(defaults, "MAX_BANDWIDTH", 0)
    monkeypatch.setattr(engine.Factoriser, "__call__", lambda *a: made.append(1) or factorise(*a))
    boundary = {"x_min": "u = 1", "x_max": "u = 1.2", "rest": "dn(u) = 0"}
    values, (x, _, _) = solve(walled("div(u*grad(u)) = 0", boundary, domain=CUBE), (17, 5, 5))
    np.testing.assert_allclose(values[0, 0], np.sqrt(1 + 0.44 * x), atol=1e-5)
    assert len(made) == 1
    assert len(steps) > 2


def test_a_failed_iteration_factorises_or_else_says_why(monkeypatch, steps):
    for name in ("MAX_STEPS", "MAX_STEPS_IF_FACTORS_FIT", "TYPICAL_CYCLES"):
        monkeypatch.setattr(defaults, name, 1)
    arguments = walled("laplace(u) = 2", "u = x^2", domain=CUBE), (7, 7, 7)
    values, (x, _, _) = solve(*arguments)
    np.testing.assert_allclose(values[0, 0], x**2, atol=1e-12)
    assert steps == [2]
    monkeypatch.setattr(defaults, "MAX_FILL", 0)
    with pytest.raises(SolveError, match="does not converge, and factorising"):
        solve(*arguments)


def test_a_matrix_past_the_limit_is_refused_before_it_is_made():
    problem = Problem(
        fields=list("abc"),
        equations=[f"laplace({field}) = 1" for field in "abc"],
        domain=CUBE,
        boundary={"rest": [f"{field} = 0" for field in "abc"]},
    )
    with pytest.raises(WorkLimitError, match="Use a coarser mesh"):
        solve(problem, (61, 61, 61))


def test_joule_heating_takes_few_newton_steps_on_a_fine_mesh(monkeypatch):
    monkeypatch.setattr(defaults, "MAX_STEADY_ITERATIONS", 8)
    monkeypatch.setattr(defaults, "MAX_NONSMOOTH_STEADY_ITERATIONS", 0)
    problem = Problem(
        fields=["T", "V"],
        equations=["laplace(T) + dot(grad(V), grad(V))/T = 0", "div(grad(V)/T) = 0"],
        domain={"x": [0, 1], "y": [0, 1]},
        boundary={
            "x_min": ["T = 1", "V = 0"],
            "x_max": ["T = 1", "V = 4"],
            "rest": ["dn(T) = 0", "dn(V) = 0"],
        },
    )
    ((temperature, voltage),), _ = solve(problem, (129, 5))
    # Kohlrausch's relation, for a metal that obeys the Wiedemann-Franz law.
    np.testing.assert_allclose(temperature**2, 1 + voltage * (4 - voltage), atol=1e-5)


def test_joule_heating_along_a_line_has_its_steady_state():
    problem = Problem(
        fields=["T", "V"],
        equations=["T_xx + s*V_x^2 = 0", "div(s*grad(V)) = 0"],
        domain={"x": [0, 1]},
        parameters={"s": "exp(0.2*(300 - T))"},
        boundary={"x_min": ["T = 300", "V = 300"], "x_max": ["dn(T) = 0", "V = 303"]},
    )
    ((temperature, voltage),), _ = solve(problem, (33,))
    # Kohlrausch's relation: the integral of 1/s over T is a parabola in V.
    expected = 300 + 5 * np.log1p(0.1 * (9 - (303 - voltage) ** 2))
    np.testing.assert_allclose(temperature, expected, atol=1e-5)


def test_newtons_method_starts_again_after_an_iteration_fails(monkeypatch, two_level_steps):
    iterate, failures = linear.iterate, [(None, 0)]
    monkeypatch.setattr(linear, "iterate", lambda *a: failures.pop() if failures else iterate(*a))
    boundary = {"x_min": "u = 1", "x_max": "u = 1.2", "rest": "dn(u) = 0"}
    values, (x, _, _) = solve(walled("div(u*grad(u)) = 0", boundary, domain=CUBE), (9, 3, 3))
    np.testing.assert_allclose(values[0, 0], np.sqrt(1 + 0.44 * x), atol=1e-4)
