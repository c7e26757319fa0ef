import pytest
from problems import periodic

import kacflow
from kacflow import InputError, Problem
from kacflow.methods import default_method
from kacflow.methods.operators.method import OperatorMethod
from kacflow.problem.forms.lowering import lowered
from kacflow.problem.forms.properties import has_constant_coefficients, is_linear
from kacflow.problem.forms.semilinear import feynman_kac_forms
from kacflow.problem.language.symbolic import format_expr

SINES = {"random": "sines", "modes": 3}


@pytest.mark.parametrize("name", kacflow.examples())
def test_every_example_can_be_trained(name):
    problem = Problem.load(name)
    problem = lowered(problem) if problem.random else problem
    default_method(problem).check(problem)
    is_on_a_grid = bool(problem.random) and not problem.domain.is_hypercube
    assert is_on_a_grid == isinstance(default_method(problem), OperatorMethod)


@pytest.mark.parametrize(
    "equation",
    [
        "u_t + u*u_x = 0.1*u_xx + x",
        "2*u_t + diff(u^2, x) - 2*x = 0.2*laplace(u)",
        "x = u_t + u_x*u - u_xx/10",
    ],
)
def test_one_equation_written_three_ways_has_one_form(equation):
    (form,) = feynman_kac_forms(periodic(equation))
    assert (format_expr(form.drift[0]), format_expr(form.source)) == ("-u", "x")
    assert float(form.process.linear[0].coefficient) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("rate", "linear", "constant"),
    [
        ("u_xx + sin(t*x)", True, True),
        ("x*u_x", True, False),
        ("u*u_x", False, False),
        ("abs(u)", False, False),
    ],
)
def test_linearity(rate, linear, constant):
    problem = periodic(f"u_t = {rate}")
    assert (is_linear(problem), has_constant_coefficients(problem)) == (linear, constant)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"equation": []}, "equation is not a known key. Did you mean 'equations'"),
        ({"initial.u.mode": 3}, "initial.u.mode is not a known key. Did you mean 'modes'"),
        ({"initial.u.random": "sine"}, "Did you mean 'sines'"),
        ({"parameters.kapa": 1}, "Did you mean 'kappa'"),
        ({"equations": ["u_t = kapa*u_xx"]}, "column 7: 'kapa' is not declared. Did you mean"),
        ({"equations": ["u_t = kappa_x*u_xx"]}, "Is a parameter missing"),
        ({"parameters.u_x": 1, "equations": ["u_t = u_x"]}, "spells a derivative"),
        ({"parameters.kappa": "2*kappa"}, "in a circle"),
        ({"initial": {}}, "initial.u is missing"),
        ({"parameters.kappa": -1}, r"'kappa\*laplace\(u\)' has negative diffusivity"),
        ({"parameters.kappa": {"random": "normal", "mean": 1, "std": 1}}, "negative diffusivity"),
        ({"equations": ["u_t = kappa*u_xxx"]}, r"'kappa\*u_xxx' is not of Feynman-Kac form"),
        ({"equations": ["u_t = kappa*u_xx + u_x^2"]}, r"'u_x\^2' is not of Feynman-Kac form"),
        ({"equations": ["u_tt = -kappa*u_xx"], "initial.u_t": 0}, "negative stiffness"),
        ({"training.grid": 10**6}, "limit of 16384"),
        ({"domain.x": [1, 0]}, "from low to high"),
        ({"initial.u": 0, "training.method": "feynman-kac"}, "Nothing in the problem is random"),
        ({"parameters.kappa": SINES, "equations": ["u_t = u_xx"]}, "no equation or initial value"),
    ],
)
def test_bad_problems_are_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        kacflow.train(Problem.load("diffusion", changes), steps=1)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = kacflow.examples()["burgers"].replace("\n", "\r\n")
    (tmp_path / "p.toml").write_bytes(text.encode("utf-8-sig"))
    assert Problem.load(tmp_path / "p.toml").document == Problem.load("burgers").document
