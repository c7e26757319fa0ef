"""Coupled systems by finite elements, against closed forms and manufactured solutions."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from problems import uniform

from kacflow import InputError, Problem, check, simulate, train
from kacflow.errors import SolveError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.problem.forms.flux import flux_forms, is_coupled, multipliers
from kacflow.problem.forms.strong import nullspace_fields
from kacflow.solvers import FEM
from kacflow.solvers.fem.assembly import Assembler
from kacflow.solvers.fem.cost import check_fits_memory
from kacflow.solvers.fem.sdirk import SDIRKStepper
from kacflow.solvers.fem.steady import steady_state
from kacflow.solvers.scheme import TimeSegment, WorkLimitError
from kacflow.spaces.choice import discretise
from kacflow.spaces.elements import ElementEvaluator

SQUARE = {"x": [0, 1], "y": [0, 1]}
RING = {"x": [-2, 2], "y": [-2, 2], "holes": {"bore": {"center": [0, 0], "radius": 1}}}
SOLID = {"d": "[u, v]", "e": "sym(grad(d))", "stress": "2*e + 3*tr(e)*eye"}
FLUID = {"w": "[u, v]", "stress": "2*sym(grad(w)) - p*eye"}


def system(fields, equations, boundary, parameters=None, domain=SQUARE, exact=(), **keys):
    """Return a problem whose outputs are the errors from the `exact` solution."""
    outputs = {f"{f}_off": f"{f} - ({value})" for f, value in zip(fields, exact, strict=False)}
    return Problem(
        fields=list(fields),
        equations=equations,
        domain=domain,
        boundary=boundary,
        parameters=parameters or {},
        outputs=outputs,
        **keys,
    )


def level(problem, refinements=0):
    discretisation = discretise(problem)
    shape = discretisation.fit_shape(
        discretisation.shape_for_counts((9,) * len(problem.domain.axes))
    )
    for _ in range(refinements):
        shape = discretisation.finer_shape(shape)
    return shape


def stepper_on(problem, shape):
    inputs = Inputs(problem, 1, {})
    FEM.check(problem)
    FEM.check_inputs(inputs, shape)
    return SDIRKStepper(Assembler(inputs, shape))


def rms_errors(problem, shape, nodal, time=0.0):
    elements = discretise(problem).elements(shape)
    rule, functions = elements.interior, dict(zip(problem.fields, nodal[..., None], strict=True))
    evaluate = ElementEvaluator(elements, rule, {"t": time}, functions)
    weights = rule.weights.ravel() / rule.weights.sum()
    return np.array([np.sqrt(weights @ evaluate(e)[:, 0] ** 2) for e in problem.outputs.values()])


def errors(problem, refinements=0):
    """Return each field's root mean square error in a steady state on one level."""
    shape = level(problem, refinements)
    with np.errstate(all="ignore"):
        state, _ = steady_state(stepper_on(problem, shape))
    return rms_errors(problem, shape, state.reshape(-1, len(problem.fields)).T)


def errors_in_time(problem, steps, refinements=0):
    """Return the errors at the start and at the end, after equal steps."""
    shape, inputs, end = (
        level(problem, refinements),
        Inputs(problem, 1, {}),
        problem.domain.time.high,
    )
    FEM.check(problem)
    FEM.check_inputs(inputs, shape)
    (result,) = FEM.advance(inputs, inputs.initial(shape), [TimeSegment(0, end, steps)], None)
    start = inputs.initial(shape) if result.start is None else result.start
    flat = (each.reshape(len(problem.fields), -1) for each in (start, result.values))
    return [rms_errors(problem, shape, *pair) for pair in zip(flat, (0.0, end), strict=True)]


def assert_converges(problem, below, gain=4, refinements=1):
    coarse, fine = errors(problem, refinements - 1), errors(problem, refinements)
    assert np.all(fine < below), (coarse, fine)
    assert np.all(fine < coarse / gain), (coarse, fine)


BENT = ("sin(x + 2*y)", "cos(2*x - y)")
BENT_SOLID = SOLID | {"D": f"[{BENT[0]}, {BENT[1]}]", "E": "sym(grad(D))", "S": "2*E + 3*tr(E)*eye"}


@pytest.mark.parametrize(
    ("equations", "loaded"),
    [
        (["div(stress) = div(S)"], "dot(stress, normal) = dot(S, normal)"),
        (["laplace(d) + 4*grad(div(d)) = div(S)"], "dot(stress - S, normal) = 0"),
        (["div(stress) = div(S)"], "dn(d) = dn(D)"),
        (["div(stress) = div(S)"], "3*dot(stress - S, normal) = D - d"),
        (
            ["v_xx + 5*v_yy + 4*u_xy = div(S)[1]", "-5*u_xx - u_yy - 4*v_xy = -div(S)[0]"],
            "dot(stress - S, normal) = 0",
        ),
    ],
)
def test_elasticity_converges_however_it_is_written(equations, loaded):
    boundary = {"x_min": "d = D", "y_min": ["v = D[1]", "(stress - S)[0][1] = 0"], "rest": loaded}
    assert_converges(system("uv", equations, boundary, BENT_SOLID, exact=BENT), 1e-3)


def test_a_stated_traction_leaves_a_symmetric_matrix():
    boundary = {"x_min": "d = 0", "rest": "dot(stress, normal) = -2*normal"}
    problem = system("uv", ["-div(stress) = 0"], boundary, SOLID)
    stepper = stepper_on(problem, level(problem))
    matrix = stepper.dofs.pattern.matrix(stepper.dofs.eliminate_dirichlet(stepper.matrices[0]))
    assert abs(matrix - matrix.T).max() < 1e-12
    assert np.linalg.eigvalsh(matrix.toarray()).min() > 0


@pytest.mark.parametrize(
    "tangential",
    [
        [],
        ["dot(dot(stress, normal), [-normal[1], normal[0]]) = 0"],
        ["dot(stress, normal) = dot(normal, dot(stress, normal))*normal"],
    ],
)
def test_rollers_on_a_slanted_wall_hold_a_uniform_compression(tangential):
    wedge = {"outline": {"polygon": [[0, 0], [1, 0], [1, 0.6]]}, "parts": {"end": "x == 1"}}
    boundary = {"end": "dot(stress, normal) = -normal", "rest": ["dot(d, normal) = 0", *tangential]}
    problem = system("uv", ["div(stress) = 0"], boundary, SOLID, wedge, ("-x/8", "-y/8"))
    assert errors(problem).max() < 1e-10


def test_a_flow_slips_along_a_curved_wall():
    # A rigid rotation has no shear, and its pressure balances the centrifugal force.
    boundary = {"bore": "dot(w, normal) = 0", "rest": "w = [-y, x]"}
    mean = "(128/3 - pi/2)/(16 - pi)"
    exact = "-y", "x", f"(x^2 + y^2 - {mean})/2"
    equations = ["dot(grad(w), w) = div(stress)", "div(w) = 0"]
    assert errors(system("uvp", equations, boundary, FLUID, RING, exact), 3).max() < 2e-4


@pytest.mark.parametrize(
    "outlet",
    [
        ["p - 0.001*u_x = 0", "v = 0"],
        ["0.001*u_x = p", "v_x = 0"],
        ["p = 0", "v = 0"],
        ["p = 0", "dn(u) = 0", "dn(v) = 0"],
    ],
)
def test_flow_through_a_micrometre_slit_is_poiseuilles(outlet):
    equations = [
        "u_x + v_y = 0",
        "0.001*laplace(v) = p_y",
        "1000*(u*u_x + v*u_y) + p_x = 0.001*laplace(u)",
    ]
    boundary = {"x_min": ["p = 0.3", "v = 0"], "x_max": outlet, "rest": ["u = 0", "v = 0"]}
    exact = "5e7*y*(1e-6 - y)", "0", "0.3 - 1e5*x"
    problem = system("uvp", equations, boundary, {}, {"x": [0, 3e-6], "y": [0, 1e-6]}, exact)
    assert multipliers(problem) == (2,)
    assert [form.location for form in flux_forms(problem)] == [f"equation {i}" for i in (3, 2, 1)]
    assert np.all(errors(problem) < [1e-14, 1e-14, 1e-9])


def test_kovasznays_flow_converges_with_a_pressure_of_mean_zero():
    decay = 20 - np.sqrt(400 + 4 * np.pi**2)
    exact = (
        f"1 - exp({decay}*x)*cos(2*pi*y)",
        f"{decay}/(2*pi)*exp({decay}*x)*sin(2*pi*y)",
        f"({np.expm1(2 * decay) / (2 * decay)} - exp({2 * decay}*x))/2",
    )
    equations = ["dot(grad(w), w) + grad(p) = laplace(w)/40", "div(w) = 0"]
    boundary = {"rest": f"w = [{exact[0]}, {exact[1]}]"}
    assert_converges(
        system("uvp", equations, boundary, {"w": "[u, v]"}, exact=exact), 2e-3, refinements=2
    )


def test_a_fluid_at_rest_converges_though_its_velocity_is_rounding():
    equations = ["1000*dot(grad(w), w) + grad(p) = 0.001*laplace(w) - [0, 9810]", "div(w) = 0"]
    exact = "0", "0", "9810*(0.5 - y)"
    problem = system("uvp", equations, {"rest": "w = 0"}, {"w": "[u, v]"}, exact=exact)
    assert errors(problem).max() < 1e-7


def test_a_nearly_incompressible_solid_does_not_lock():
    exact = "sin(x)*cos(y) + x^2/2e8", "-cos(x)*sin(y)", "-x"
    parameters = FLUID | {"W": f"[{exact[0]}, {exact[1]}]", "S": "2*sym(grad(W)) + x*eye"}
    boundary = {"x_min": "w = W", "rest": "dot(stress - S, normal) = 0"}
    equations = ["div(stress) = div(S)", "p = -1e8*div(w)"]
    assert_converges(system("uvp", equations, boundary, parameters, exact=exact), 1e-3)


def test_a_spinning_cylinder_has_its_closed_form():
    domain = SQUARE | {"symmetry": "cylindrical"}
    boundary = {"x_max": "dot(stress, normal) = 0", "rest": "dot(d, normal) = 0"}
    # (λ + 2μ)·(u′ + u/x)′ = -x, with no radial stress at the rim.
    exact = "(9*x/4 - x^3)/40", "0"
    problem = system("uv", ["div(stress) + [x, 0] = 0"], boundary, SOLID, domain, exact)
    assert errors(problem, 1).max() < 1e-5


def test_a_power_law_flux_converges():
    equations = ["div((1e-12 + u_x^2)*grad(u)) = 1"]
    exact = ["3/4*(x + 1)^(4/3)"]
    boundary = {"x_min": "u = 3/4", "x_max": "(1e-12 + u_x^2)*dn(u) = 2"}
    problem = system("u", equations, boundary, {}, {"x": [0, 1]}, exact)
    assert is_coupled(problem)
    assert_converges(problem, 1e-5)


def test_a_condition_may_tie_two_fields_with_a_flux_of_its_own():
    boundary = {"x_min": ["a = 1", "b = 0"], "x_max": ["a = 2*b", "dn(a) + dn(b) = 0"]}
    exact = "1 - x/3", "x/3"
    problem = system("ab", ["a_xx = 0", "b_xx = 0"], boundary, {}, {"x": [0, 1]}, exact)
    assert errors(problem).max() < 1e-12


@pytest.mark.parametrize(
    ("wall", "exact"),
    [
        (["u = 0", "v = 0"], ("sin(x)*cos(t)", "-sin(x)*sin(t)")),
        (["dn(u) = 0", "dn(v) = 0"], ("cos(x)*cos(t)", "-cos(x)*sin(t)")),
    ],
)
def test_schrodingers_equation_turns_a_mode(wall, exact):
    domain, initial = {"x": [0, np.pi], "t": [0, 1]}, {"u": exact[0][:6], "v": 0}
    equations = ["u_t = -v_xx", "v_t = u_xx"]
    problem = system("uv", equations, {"rest": wall}, {}, domain, exact, initial=initial)
    assert errors_in_time(problem, 10, 2)[1].max() < 1e-4


def test_a_stress_follows_a_transient_temperature_from_the_start():
    parameters = {"stress": "2e11*(u_x - 1e-5*T)"}
    boundary = {"x_min": ["u = 0", "T = 0"], "x_max": ["stress = 0", "T = 0"]}
    exact = "1e-5*(1 - cos(x))*exp(-t)", "sin(x)*exp(-t)"
    domain = {"x": [0, np.pi], "t": [0, 1]}
    equations = ["T_t = T_xx", "stress_x = 0"]
    problem = system("uT", equations, boundary, parameters, domain, exact, initial={"T": "sin(x)"})
    assert np.all(np.array(errors_in_time(problem, 10, 2)) < [1e-9, 1e-4])


def test_terzaghis_column_consolidates_after_a_sudden_load():
    boundary = {"x_min": ["u = 0", "dn(p) = 0"], "x_max": ["u_x - p = -1", "p = 0"]}
    domain, equations = {"x": [0, 1], "t": [0, 1]}, ["diff(u_x - p, x) = 0", "u_xt = p_xx"]
    exact = "-x + 8/pi^2*sin(pi*x/2)*exp(-pi^2*t/4)", "4/pi*cos(pi*x/2)*exp(-pi^2*t/4)"
    problem = system("up", equations, boundary, {}, domain, exact, initial={"u": 0})
    assert errors_in_time(problem, 20, 3)[1].max() < 1e-3


def test_a_taylor_green_vortex_decays_with_its_pressure():
    exact = (
        "sin(pi*x)*cos(pi*y)*exp(-pi^2*t/5)",
        "-cos(pi*x)*sin(pi*y)*exp(-pi^2*t/5)",
        "(cos(2*pi*x) + cos(2*pi*y))/4*exp(-2*pi^2*t/5)",
    )
    parameters = {"w": "[u, v]", "stress": "0.2*sym(grad(w)) - p*eye"}
    equations = ["w_t + dot(grad(w), w) = div(stress)", "div(w) = 0"]
    initial = {"u": "sin(pi*x)*cos(pi*y)", "v": "-cos(pi*x)*sin(pi*y)"}
    boundary, domain = {"rest": "dot(w, normal) = 0"}, SQUARE | {"t": [0, 0.5]}
    problem = system("uvp", equations, boundary, parameters, domain, exact, initial=initial)
    start, end = errors_in_time(problem, 4, 2)
    assert start.max() < 5e-3
    assert end.max() < 1e-3


STOKES = ["div(stress) = 0", "div(w) = 0"]


@pytest.mark.parametrize(
    ("boundary", "message"),
    [
        ({"x_min": "w = [y*(1 - y), 0]", "rest": "w = 0"}, "in and out differ by 0.167"),
        ({"x_max": "dn(w) = 0", "rest": "w = 0"}, "no condition fixes the level of p"),
        ({"x_max": ["w = 0", "p = 0"], "rest": "w = 0"}, "leave no room"),
        ({"x_max": "p = 0", "rest": "w = 0"}, r"add dn\(u\) = 0 and dn\(v\) = 0"),
        ({"x_max": "u = 0", "rest": "w = 0"}, "too few, for v"),
        ({"x_max": ["u = 0", "dot(stress, normal) = 0"], "rest": "w = 0"}, "too many"),
        ({"x_max": ["u = 0", "u_x = 0"], "rest": "w = 0"}, "do not determine the fluxes"),
        ({"x_max": ["u = 0", "v_y = 0"], "rest": "w = 0"}, "do not determine the fluxes"),
        ({"x_max": ["u = v^2", "v_x = 0"], "rest": "w = 0"}, "must be linear"),
        ({"x_max": ["u = 0", "v_xx = 0"], "rest": "w = 0"}, "second derivative"),
    ],
)
def test_conditions_that_cannot_be_imposed_are_refused(boundary, message):
    problem = system("uvp", STOKES, boundary, FLUID)
    with pytest.raises(InputError, match=message):
        stepper_on(problem, level(problem))


@pytest.mark.slow
def test_check_says_how_each_field_is_found():
    summary = check(system("puv", STOKES, {"y_max": "w = [1, 0]", "rest": "w = 0"}, FLUID))
    assert summary["boundary"] == {"y_max": ["w = [1, 0]"], "rest": ["w = 0"]}
    assert summary["roles"] == {
        "p": "from equation 2, as its multiplier, at one order less, with a mean of zero",
        "u": "from equation 1 (along x)",
        "v": "from equation 1 (along y)",
    }


def test_a_flow_whose_factors_would_not_fit_is_refused_before_assembly():
    equations, cube = ["laplace(w) = grad(p)", "div(w) = 0"], SQUARE | {"z": [0, 1]}
    problem = system("abcp", equations, {"rest": "w = 0"}, {"w": "[a, b, c]"}, cube)
    check_fits_memory(problem, (21, 21, 21))
    with pytest.raises(WorkLimitError, match="factorised"):
        check_fits_memory(problem, (33, 33, 33))


def test_a_negative_bulk_stiffness_is_refused():
    parameters = SOLID | {"stress": "2*e - 3*tr(e)*eye"}
    problem = system("uv", ["div(stress) = [1, 0]"], {"rest": "d = 0"}, parameters)
    with pytest.raises(InputError, match="negative stiffness"):
        stepper_on(problem, level(problem))


def test_a_system_past_a_fold_has_no_steady_state():
    equations = ["diff(a_x + b_x, x) + 8*exp(a) = 0", "b_xx = 0"]
    problem = system("ab", equations, {"rest": ["a = 0", "b = 0"]}, {}, {"x": [0, 1]})
    with pytest.raises(SolveError, match="no steady state"):
        errors(problem)


def test_a_moved_map_solves_on_the_moved_domain():
    boundary = {"x_min": "d = [-x/8, -y/8]", "rest": "dot(stress, normal) = -normal"}
    problem = system("uv", ["div(stress) = 0"], boundary, SOLID)
    assembler = Assembler(Inputs(problem, 1, {}), level(problem))
    dofs, mesh = assembler.dofs, assembler.dofs.elements.mesh
    assembler.dofs = dofs.moved(replace(mesh, points=mesh.points @ [[1.6, 1.2], [-0.6, 0.8]]))
    state, _ = steady_state(SDIRKStepper(assembler))
    assert assembler.dofs.pattern is dofs.pattern
    assert np.abs(state.reshape(-1, 2) + assembler.dofs.elements.nodes / 8).max() < 1e-12


def test_a_close_guess_takes_one_factorisation(monkeypatch):
    equations = ["20*dot(grad(w), w) = div(stress)", "div(w) = 0"]
    problem = system("uvp", equations, {"y_max": "w = [4*x*(1 - x), 0]", "rest": "w = 0"}, FLUID)
    stepper, matrices = stepper_on(problem, level(problem)), []
    cold, _ = steady_state(stepper)
    factorise = stepper.solver.factorise
    monkeypatch.setattr(stepper.solver, "factorise", lambda a: matrices.append(a) or factorise(a))
    warm, _ = steady_state(stepper, 1.01 * cold)
    assert len(matrices) == 1
    assert np.abs(warm - cold).max() < 1e-8


def test_a_pipe_has_poiseuilles_flow():
    boundary = {
        "x_max": "w = 0",
        "y_min": "w = [0, 1 - x^2]",
        "y_max": ["u = 0", "stress[1, 1] = 0"],
    }
    domain, exact = SQUARE | {"symmetry": "cylindrical"}, ("0", "1 - x^2", "4*(1 - y)")
    assert errors(system("uvp", STOKES, boundary, FLUID, domain, exact)).max() < 1e-10


def test_a_named_side_slips_as_any_other_does():
    boundary = {"y_min": "dot(w, normal) = 0", "y_max": "w = 0"}
    equations, exact = ["div(stress) + [2, 0] = 0", "div(w) = 0"], ("1 - y^2", "0", "0")
    problem = system("uvp", equations, boundary, FLUID, SQUARE | {"periodic": ["x"]}, exact)
    assert errors(problem).max() < 1e-10


@pytest.mark.slow
def test_rollers_stand_beside_another_fields_flux():
    boundary = {
        "x_min": ["d = 0", "T = 0"],
        "x_max": ["dot(stress, normal) = [5, 0]", "T = 1"],
        "rest": ["dn(T) = 0", "dot(d, normal) = 0"],
    }
    equations = ["div(stress) = 0", "div((2 + T)*grad(T)) = 0"]
    problem = system("uvT", equations, boundary, SOLID, exact=("x", "0", "sqrt(4 + 5*x) - 2"))
    assert np.all(errors(problem, 1) < [1e-10, 1e-10, 1e-4])


def test_rollers_on_a_circle_converge_at_odd_orders_too():
    boundary = {"bore": "dot(d, normal) = 0", "rest": "d = [-y, x]"}
    problem = system("uv", ["div(stress) = 0"], boundary, SOLID, RING, ("-y", "x"))
    assert discretise(problem).elements(level(problem, 1)).order == 3
    assert_converges(problem, 1e-5, gain=10)


def test_a_clamped_plate_takes_both_conditions_on_its_deflection():
    boundary = {"rest": ["u = 0", "dn(u) = 0"]}
    problem = Problem(
        fields=["u", "m"],
        equations=["laplace(u) = m", "laplace(m) = 1"],
        domain=SQUARE,
        boundary=boundary,
        outputs={"sag": "at(u, x=0.5, y=0.5)"},
    )
    # The classical value is 0.00126532·q·a⁴/D.
    assert simulate(problem)["sag"].item() == pytest.approx(0.00126532, rel=1e-4)


def test_a_wave_is_driven_by_its_displacement_at_a_wall():
    boundary = {"x_min": "u = sin(x - t)", "x_max": "dn(u) + v = 0"}
    domain, exact = {"x": [0, 3], "t": [0, 1]}, ("sin(x - t)", "-cos(x - t)")
    initial = {"u": "sin(x)", "v": "-cos(x)"}
    problem = system("uv", ["u_t = v", "v_t = u_xx"], boundary, {}, domain, exact, initial=initial)
    coarse, fine = (errors_in_time(problem, 10 * 2**k, 2 + k)[1] for k in (1, 2))
    # The cells shrink by 1.5. The velocity is a derivative, and so has one order less.
    assert np.all(fine < np.minimum(coarse / [1.5**3, 1.5**2], [1e-6, 1e-4])), (coarse, fine)


@pytest.mark.slow
def test_an_incompressible_rubber_stretches_to_twice_its_length():
    parameters = {
        "d": "[u, v]",
        "F": "eye + grad(d)",
        "P": "F - p*[[F[1, 1], -F[1, 0]], [-F[0, 1], F[0, 0]]]",
    }
    equations = ["div(P) = 0", "F[0, 0]*F[1, 1] - F[0, 1]*F[1, 0] = 1"]
    boundary = {
        "x_max": "dot(P, normal) = [15/8, 0]",
        "y_max": "dot(P, normal) = 0",
        "rest": "dot(d, normal) = 0",
    }
    problem = system("uvp", equations, boundary, parameters, exact=("x", "-y/2", "1/4"))
    assert errors(problem).max() < 1e-9


@pytest.mark.slow
def test_stokes_flow_in_a_cube_starts_from_a_coarse_mesh():
    parameters = {"w": "[a, b, c]", "W": "[sin(z) + cos(y), sin(x) + cos(z), sin(y) + cos(x)]"}
    equations = ["laplace(w) + W + [1, 0, 0] = grad(p)", "div(w) = 0"]
    exact, cube = ("W[0]", "W[1]", "W[2]", "x - 1/2"), SQUARE | {"z": [0, 1]}
    problem = system("abcp", equations, {"rest": "w = W"}, parameters, cube, exact)
    assert max(find_feature_scales(Inputs(problem, 1, {})).shape) < 10
    assert_converges(problem, 1e-4, gain=2)


@pytest.mark.slow
def test_a_cavity_at_reynolds_1000_is_reached_from_rest():
    equations = ["dot(grad(w), w) + grad(p) = laplace(w)/1000", "div(w) = 0"]
    problem = Problem(
        fields=["u", "v", "p"],
        equations=equations,
        domain=SQUARE,
        parameters={"w": "[u, v]"},
        boundary={"y_max": "w = [1, 0]", "rest": "w = 0"},
        outputs={"back": "at(u, x=0.5, y=0.1719)"},
    )
    # Botella and Peyret's value, on the vertical centreline.
    assert simulate(problem, tolerance=0.02)["back"].item() == pytest.approx(-0.38857, abs=2e-3)


@pytest.mark.slow
def test_a_block_vibrates_along_one_axis_with_no_cross_velocity():
    problem = Problem(
        fields=["u", "v", "a", "b"],
        equations=["d_t = w", "w_t = div(stress)"],
        domain=SQUARE | {"t": [0, 1]},
        parameters=SOLID | {"w": "[a, b]"},
        boundary={"x_max": "dot(stress, normal) = 0", "rest": "dot(d, normal) = 0"},
        initial={"u": "sin(pi*x/2)", "v": 0, "a": 0, "b": 0},
        outputs={"end": "mean(u, x_max)"},
    )
    solution = simulate(problem, times=[1], tolerance=0.01)
    assert solution.notes["tolerance_met"]
    assert solution["end"].item() == pytest.approx(np.cos(np.sqrt(5) * np.pi / 2), rel=1e-3)


def test_a_closed_pipe_has_a_pressure_of_mean_zero():
    boundary = {"x_max": "w = 0", "y_min": "w = [0, 1 - x^2]", "y_max": "w = [0, 1 - x^2]"}
    domain, exact = SQUARE | {"symmetry": "cylindrical"}, ("0", "1 - x^2", "2 - 4*y")
    problem = system("uvp", STOKES, boundary, FLUID, domain, exact)
    assert errors(problem).max() < 1e-10 and nullspace_fields(problem) == ["p"]


def test_a_prescribed_value_may_use_the_normal():
    disc = {"outline": {"center": [0, 0], "radius": 1}}
    problem = system("uv", ["div(stress) = 0"], {"rest": "d = 0.1*normal"}, SOLID, disc)
    answer = simulate(problem, tolerance=1e-2)
    np.testing.assert_allclose(answer["u"][0], 0.1 * answer["x"], atol=1e-4)


def compressed_cylinder(radius, load):
    """Under a pressure all round, every strain is -load, the hoop strain too."""
    pressed = "dot(e, normal) = -load*normal"
    return Problem(
        fields=["u", "v"],
        equations=["div(e) = 0"],
        domain={"x": [0, "R"], "y": [0, 2], "symmetry": "cylindrical"},
        parameters={"R": radius, "load": load, "e": "sym(grad([u, v]))"},
        boundary={"y_min": ["v = 0", "dot(e, normal)[0] = 0"], "y_max": pressed, "x_max": pressed},
        outputs={
            "probe": "at(e[2, 2], x=0, y=0.5)",
            "size": "-at(norm(e), x=0, y=0.5)/sqrt(3)",
            "peak": "maximum(tr(e), y_max)/3",
            "hoop": "e[2, 2]",
            "volume": "tr(e)/3",
        },
    )


@pytest.mark.parametrize("radius", [1, uniform(0.5, 1.5)])
@pytest.mark.slow
def test_a_hoop_strain_has_its_limit_on_the_axis(radius):
    problem = compressed_cylinder(radius, 1)
    for at in (None, {"x": [0, 0.3], "y": [0.5, 0.5]}):
        answer = simulate(problem, {"R": [0.7]} if problem.random else None, at=at)
        for name in problem.outputs:
            np.testing.assert_allclose(answer[name], -1, 1e-7, err_msg=name)
            assert answer[f"{name}_error"].max() < 1e-6, name


def test_a_ball_has_its_hoop_stress_at_the_centre():
    problem = Problem(
        fields=["u"],
        equations=["div(s) = 0"],
        domain={"x": [0, "R"], "symmetry": "spherical"},
        parameters={"R": uniform(1, 2), "s": "sym(grad([u])) + tr(grad([u]))*eye"},
        boundary={"x_max": "dot(s, normal) = -4"},
        outputs={"hoop": "s[1, 1]"},
    )
    np.testing.assert_allclose(simulate(problem, {"R": [1.2]})["hoop"], -4, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("radius", [1, uniform(0.5, 1.5)])
def test_a_model_has_the_hoop_strain_and_its_derivative_on_the_axis(radius):
    problem = compressed_cylinder(radius, uniform(1, 2))
    model, inputs = train(problem, steps=100), dict.fromkeys(problem.random, 1.2)
    answer = model.predict({name: [value] for name, value in inputs.items()})
    at = {"x": [0, 0.3], "y": [0.5, 0.5]}
    slopes = jax.jacrev(lambda load: model(inputs | {"load": load}, at=at))(1.2)
    for name in problem.outputs:
        np.testing.assert_allclose(answer[name], -1.2, 1e-2, err_msg=name)
        np.testing.assert_allclose(slopes[name], -1, 1e-2, err_msg=name)


def laminate(thickness, pull):
    """Two layers in series carry one stress: pull/(a + 0.5/9)."""
    return Problem(
        fields=["u", "v"],
        equations=["div(s) = 0"],
        domain={"x": [0, "a + 0.5"], "y": [0, 1]},
        parameters={"a": thickness, "pull": pull, "s": "where(x < a, 1, 9)*sym(grad([u, v]))"},
        boundary={
            "x_min": "[u, v] = 0",
            "x_max": "[u, v] = [pull, 0]",
            "rest": "dot(s, normal) = 0",
        },
        outputs={
            "stress": "s[0, 0]",
            "most": "maximum(s[0, 0])",
            "least": "minimum(s[0, 0], y_max)",
            "probe": "at(s[0, 0], x=0.5, y=0.3)",
        },
    )


@pytest.mark.slow
@pytest.mark.parametrize("thickness", [0.5, uniform(0.4, 0.8)])
def test_a_models_stress_on_an_interface_has_its_own_cells_material(thickness):
    problem = laminate(thickness, uniform(1, 2))
    inputs = {name: {"a": 0.5, "pull": 1.5}[name] for name in problem.random}
    model = train(problem, steps=100)
    answer = model.predict({name: [value] for name, value in inputs.items()})
    for results in (answer, model(inputs), model(inputs, at={"x": [0.5], "y": [0.3]})):
        for name in problem.outputs:
            np.testing.assert_allclose(results[name], 2.7, 1e-2, err_msg=name)


@pytest.mark.slow
def test_the_error_of_a_pressure_in_time_includes_the_step_that_gives_it():
    boundary = {"x_min": "w = [t^2, 0]", "x_max": "w = [t^2, 0]", "rest": "dot(w, normal) = 0"}
    equations, domain = ["w_t = div(stress)", "div(w) = 0"], SQUARE | {"t": [0, 1]}
    exact, initial = ("t^2", "0", "t*(1 - 2*x)"), {"u": 0, "v": 0}
    problem = system("uvp", equations, boundary, FLUID, domain, exact, initial=initial)
    answer = simulate(problem, times=[0, 0.5, 1], tolerance=1e-2)
    missed = np.sqrt(np.mean(answer["p_off"] ** 2, axis=(-2, -1)))
    assert (missed <= 2 * answer["p_error"]).all() and answer["p_error"].max() < 1e-6
