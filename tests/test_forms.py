"""The forms that are derived from an equation, against what is worked out by hand."""

import numpy as np
import pytest
import sympy
from problems import SQUARE, periodic, walled

import kacflow
from kacflow import InputError, Problem
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.breakpoints import break_points, transition_breakpoints
from kacflow.problem.forms.conditions import boundary_conditions
from kacflow.problem.forms.divisors import singular_divisors
from kacflow.problem.forms.flux import flux_forms
from kacflow.problem.forms.parabolic import parabolic_form
from kacflow.problem.forms.properties import transport_terms
from kacflow.problem.forms.semilinear import feynman_kac_forms, semilinear_forms
from kacflow.problem.forms.strong import check_pointwise, residual
from kacflow.problem.language.symbolic import symbol


def rod(equation):
    return walled(equation, "u = 0", 0)


def pair(*equations):
    domain = {"x": [0, 1], "t": [0, 1], "periodic": ["x"]}
    initial = {"a": 0, "b": 0}
    return Problem(fields=["a", "b"], equations=list(equations), domain=domain, initial=initial)


def cube(boundary="u = 0", **keys):
    return walled("2*laplace(u) = 6", boundary, domain={"dimensions": 5, "x": [0, 1]}, **keys)


@pytest.mark.parametrize(
    ("equation", "symmetry"),
    [
        ("(2 + u)*u_t = (1 + x)*u_xx + y*u_xy + 3*u_yy + u*u_x", {}),
        ("div(exp(u)*grad(u)) + sin(x) = u_t", {}),
        ("u_t = laplace(u) - u", {"symmetry": "cylindrical"}),
    ],
)
def test_a_flux_form_is_the_same_equation(equation, symmetry):
    problem = walled(equation, "u = 0", 0, SQUARE | symmetry)
    (form,) = flux_forms(problem)
    x, y, t = map(symbol, "xyt")
    unknown, gradient = problem.field_function("u"), sympy.Matrix(problem.gradient("u"))
    flux = sympy.Matrix(form.conductivity) @ gradient + sympy.Matrix(form.advective_flux)
    jacobian = x**problem.domain.radial_power
    divergence = (jacobian * flux[0]).diff(x) / jacobian + flux[1].diff(y)
    balance = form.capacity * unknown.diff(t) - divergence - form.source
    ratio = balance / residual(problem.equations[0])
    value = ratio.subs(unknown, x**3 * y**2 + t * x).doit().subs({x: 0.3, y: 0.7, t: 0.2})
    assert abs(float(value)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("source", "ends"),
    [
        ("where(0.2 < u < 0.5, 1, 0)", [0.2, 0.5]),
        ("max(2*u - 1, 0) + max(u - 3, 0)", [0.5, 3]),
        ("where(u > 0.5, 1, 0)", []),
        ("log(max(u, 1e-12))", []),
    ],
)
def test_a_band_needs_two_ends(source, ends):
    problem = rod(f"u_t = u_xx + {source}")
    found = transition_breakpoints([flux_forms(problem)[0].source], problem.field_function("u"))
    assert sorted(map(float, found)) == pytest.approx(ends)


def test_breakpoints_span_a_smooth_peak():
    problem = rod("u_t = u_xx + exp(-((u - 3)/0.01)^2)")
    found = break_points(flux_forms(problem)[0].source, problem.field_function("u"))
    widths = (np.array(found, float) - 3) / 0.01
    assert -10 < widths.min() < -4 and 4 < widths.max() < 10


@pytest.mark.parametrize(
    ("source", "constants"),
    [
        ("u/(0.25 + u)", [0.25]),
        ("1/(1 + 0.25/u)", [0.25]),
        ("1/u", []),
        ("sin(u - 1)/(u - 1)", []),
        ("where(u > 2, 1/(u - 1), 0)", []),
        ("1/(1 + u_x^2)", []),
    ],
)
def test_only_a_true_pole_is_singular(source, constants):
    found = singular_divisors(rod(f"u_t = u_xx + {source}"))
    assert list(map(float, found.values())) == pytest.approx(constants)


@pytest.mark.parametrize("make", [rod, periodic])
def test_transport_terms_are_per_unit_capacity(make):
    (terms,) = transport_terms(make("2*u_t + (6 + u)*u_x = u_xx + 4*u^2"))
    evaluate = Evaluator({"u": 3.0})
    assert [evaluate(terms.drift[0]), evaluate(terms.source)] == pytest.approx([-4.5, 18])


def test_a_parabolic_form_has_its_coefficients_and_its_boundary_value():
    form = parabolic_form(cube("4*u = 2"))
    assert (form.diffusivity, form.lower_order, float(form.boundary)) == (2, -6, 0.5)


@pytest.mark.parametrize(
    ("derive", "make", "message"),
    [
        (flux_forms, lambda: rod("u_t = u_xx^2"), "not linear in its highest derivative"),
        (flux_forms, lambda: rod("u_t = u_x*u_xx"), "coefficient depends on a gradient"),
        (flux_forms, lambda: rod("u_t = u_xxx"), "above second order in space"),
        (flux_forms, lambda: rod("u_t = where(x < 0.5, 1, 2)*u_xx"), "jumps. To keep the flux"),
        (flux_forms, lambda: rod("u_t = diff((x < 0.5)*u_xx, x)"), "above second order in space"),
        (flux_forms, lambda: pair("a_t = b_xxx", "b_t = a"), "is not a derivative of a"),
        (boundary_conditions, lambda: walled("u_xx = 0", "u^2 = 1"), "one field's value"),
        (semilinear_forms, lambda: rod("u_t = u_xx"), "periodic along every axis"),
        (semilinear_forms, lambda: periodic("u_t = diff((x < 0.5)*u, x)"), "value that jumps"),
        (feynman_kac_forms, lambda: periodic("u_t = (2 + u)*u_xx"), "diffusivity varies"),
        (feynman_kac_forms, lambda: pair("a_t = b_xx", "b_t = a"), "diffuses another field"),
        (check_pointwise, lambda: periodic("u_t = -frac_laplace(u, 1)"), "is nonlocal"),
        (check_pointwise, lambda: rod("u_t = diff((u < 0.5)*u_x, x)"), "jump that moves"),
        (check_pointwise, lambda: rod("u_t = diff((x < 0.5)*u, x)"), "would jump too"),
        (parabolic_form, lambda: cube("u_x[0] = 1"), "one value on the whole outline"),
    ],
)
def test_an_equation_that_lacks_a_form_is_refused_with_the_reason(derive, make, message):
    problem = make()
    with pytest.raises(InputError, match=message):
        derive(problem)


@pytest.mark.parametrize("output", ["frac_laplace(u, 1)", "mean(inv_laplace(u)^2)"])
def test_one_solution_refuses_a_nonlocal_output(output):
    problem = periodic("u_t = u_xx", "sin(2*pi*x)", outputs={"w": output})
    with pytest.raises(InputError, match=r"outputs\.w is nonlocal"):
        kacflow.train(problem, steps=1)
