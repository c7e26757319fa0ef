"""The symbolic weak form, and the neural losses that are built on it, against exact integrals."""

import numpy as np
import pytest
import sympy
from problems import SQUARE, walled

from kacflow import Problem
from kacflow.methods.collocation.problem import collocation_problem
from kacflow.methods.literature.weak.energy import energy_rows
from kacflow.methods.literature.weak.scaled_form import ScaledWeakForm, WeakQuadrature
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.weak import INTERIOR, weak_forms
from kacflow.problem.language.symbolic import ZERO, normal, symbol

X, Y = symbol("x"), symbol("y")
NODES, WEIGHTS = np.polynomial.legendre.leggauss(12)
NODES, WEIGHTS = (1 + NODES) / 2, WEIGHTS / 2
# Each side of the unit square: its points, and its outward normal.
SIDES = {
    "x_min": (0 * NODES, NODES, -1, 0),
    "x_max": (0 * NODES + 1, NODES, 1, 0),
    "y_max": (NODES, 0 * NODES + 1, 0, 1),
}


def substitute(expression, problem, solution):
    unknown, gradient = problem.field_function("u"), problem.gradient("u")
    derivatives = {part: solution.diff(part.variables[0]) for part in gradient}
    return sympy.sympify(expression).xreplace(derivatives | {unknown: solution})


def weak_residual(problem, form, solution, test):
    """Integrate a form over the unit square, with a test function that vanishes at y = 0."""
    total = 0
    for term in form.integrands(ZERO):
        value = substitute(term.value, problem, solution)
        value *= (test, test.diff(X), test.diff(Y))[term.test]
        if term.region == INTERIOR:
            points, weights = {"x": NODES[:, None], "y": NODES}, np.outer(WEIGHTS, WEIGHTS)
        else:
            names = "x", "y", normal("x").name, normal("y").name
            points, weights = dict(zip(names, SIDES[term.region], strict=True)), WEIGHTS
        total += np.sum(weights * Evaluator(points)(value))
    return total


def manufactured(operator):
    """Solved by exp(x)*sin(1 + y), with a Dirichlet, a Neumann, a Robin and a radiating side."""
    boundary = {
        "y_min": "u = exact",
        "x_min": "dn(u) = dn(exact)",
        "x_max": "3*dn(u) + 2*u = 3*dn(exact) + 2*exact",
        "y_max": "dn(u) + u^4 = dn(exact) + exact^4",
    }
    equation = f"{operator.format(u='u')} = {operator.format(u='exact')}"
    return walled(equation, boundary, None, SQUARE, parameters={"exact": "exp(x)*sin(1 + y)"})


@pytest.mark.parametrize(
    "operator",
    [
        "-laplace({u})",
        "div((2 + x*y)*grad({u})) - {u}^3",
        "(1 + y)*diff({u}, x, x) + 3*diff({u}, y, y) + x*diff({u}, y)",
        "(1 + {u}^2)*laplace({u})",
    ],
)
def test_the_solution_and_no_other_function_satisfies_the_weak_form(operator):
    problem = manufactured(operator)
    (form,) = weak_forms(problem)
    exact = sympy.exp(X) * sympy.sin(1 + Y)
    assert set(form.dirichlet) == {"y_min"}
    assert float((form.dirichlet["y_min"] - exact).subs({X: 0.3, Y: 0})) == pytest.approx(0)
    for test in (Y, Y * sympy.cos(2 * X + Y)):
        assert weak_residual(problem, form, exact, test) == pytest.approx(0, abs=1e-9)
    wrong = weak_residual(problem, form, exact + X * Y, Y)
    assert abs(wrong) > 0.1
    assert weak_residual(problem, form.divided_by(-4.0), exact + X * Y, Y) == pytest.approx(
        wrong / -4
    )


def test_an_advective_flux_leaves_through_a_boundary_with_no_condition():
    boundary = {"x_min": "u = 1", "x_max": "none"}
    problem = walled("u_t + diff(where(x < 0.5, 1, 3)*u, x) = 0", boundary, 1)
    (form,) = weak_forms(problem)
    at_outlet = Evaluator({"x": 1.0, "u": 2.0, normal("x").name: 1.0})
    assert at_outlet(form.outflow["x_max"] / form.capacity) == pytest.approx(3 * 2)


def test_each_field_has_its_own_conditions():
    problem = Problem(
        fields=["a", "b"],
        equations=["2*b_t = b_xx + a", "a_t = 3*a_xx"],
        domain={"x": [0, 1], "t": [0, 1]},
        boundary={"x_min": ["a = 4", "dn(b) = 0"], "x_max": ["dn(a) = 5", "b = 6"]},
        initial={"a": 0, "b": 0},
    )
    a, b = weak_forms(problem)
    assert [float(a.capacity), float(b.capacity)] == [1, 2]
    assert [float(a.dirichlet["x_min"]), float(b.dirichlet["x_max"])] == [4, 6]
    assert Evaluator({normal("x").name: 1.0})(a.outflow["x_max"]) == -3 * 5
    terms = [(term.region, term.field, term.test) for term in b.integrands(symbol("storage"))]
    assert terms == [(INTERIOR, 1, 0), (INTERIOR, 1, 1)]


def test_the_energy_rows_sum_to_the_textbook_energy():
    boundary = {"x_min": "u = 0", "x_max": "dn(u) + u = 1"}
    problem = walled("-diff(5*(1 + x)*u_x, x) + u^3 = x", boundary)
    form = ScaledWeakForm(collocation_problem(problem))
    elements = form.elements(65)
    rule = WeakQuadrature.of(problem, elements.interior, elements.boundary)

    def energy(u):
        total = 0
        for row_sets, factor, power in zip(
            energy_rows(form, rule, 1e3), (0.5, 1), (2, 1), strict=True
        ):
            for rows in row_sets:
                for expression in rows.terms:
                    values = Evaluator(rows.sides[0])(substitute(expression, problem, u))
                    total += factor * np.sum((rows.scale * values) ** power)
        return total * form.dimensional_norm(1) ** 2

    def textbook(u):
        density = 5 * (1 + X) * u.diff(X) ** 2 / 2 + u**4 / 4 - X * u
        return sympy.integrate(density, (X, 0, 1)) + 10 * (u**2 / 2 - u).subs(X, 1)

    # An energy is defined only up to a constant.
    first, second = 2 * X, X - 3 * X**2
    exact = float(textbook(first) - textbook(second))
    assert energy(first) - energy(second) == pytest.approx(exact, rel=1e-8)
