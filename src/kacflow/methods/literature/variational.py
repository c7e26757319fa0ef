"""hp-VPINN (Kharazmi et al., 2021): the weak residual against polynomials on elements.

The tests are made orthonormal first, so that neither a small element nor a high degree dominates.
"""

import numpy as np
import scipy.linalg
from scipy import sparse

from kacflow.errors import InputError
from kacflow.methods.collocation.plan import NETWORK_SETTINGS, dense_network
from kacflow.methods.collocation.problem import CollocationProblem, collocation_problem
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.methods.literature.weak.dual_norm import (
    DualNormResidual,
    flux_boundaries,
    norm_weights,
    weak_residual_rows,
)
from kacflow.methods.literature.weak.form import WeakForm, WeakQuadrature, check_weak_form
from kacflow.methods.literature.weak.trainer import (
    WeakFormSetup,
    WeakFormState,
    WeakFormTrainer,
    mesh_index,
)
from kacflow.methods.method import SolutionMethod, SolutionPlan
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget

_TESTS_PER_POINT = 0.25
_MAX_TESTS = 6000


def _degree(problem: Problem) -> int:
    return 2 if len(problem.domain.axes) == 3 else problem.settings.degree or 3


def _test_space(balance: WeakForm, nodes: float) -> tuple[WeakQuadrature, np.ndarray]:
    """On a mesh of at least so many nodes: the rule, and the tests that vanish on held walls."""
    rule = WeakQuadrature.of(
        balance.problem, *balance.elements(nodes).of_degree(_degree(balance.problem))
    )
    closed = [
        rule.non_boundary_facets,
        *(part for name, part in rule.boundary.items() if name in balance.dirichlet),
    ]
    free = np.setdiff1d(
        np.arange(rule.interior.node_count),
        np.concatenate([part.active_nodes() for part in closed]),
    )
    if len(free) > _MAX_TESTS:
        raise InputError(
            f"The problem's features need {len(free)} test functions, past the limit of "
            f"{_MAX_TESTS}. Lower training.degree, or use --method pinn."
        )
    return rule, free


def _check(problem: Problem) -> None:
    check_weak_form(problem)
    _test_space(WeakForm(collocation_problem(problem)), 1)


def _weak_residual(setting: WeakFormSetup, turn: int) -> DualNormResidual:
    balance = setting.form
    nodes = (
        _TESTS_PER_POINT
        * setting.num_points
        * (2 / _degree(balance.problem)) ** len(balance.gradient)
        * 1.3 ** (turn - 1)
    )
    rule, free = _test_space(balance, nodes)
    inside = sparse.vstack(rule.interior.operators, "csr")[:, free].T
    walls = [part.operators[0][:, free].T for part in flux_boundaries(balance, rule).values()]
    root = np.linalg.cholesky((inside * norm_weights(balance, rule) @ inside.T).toarray())
    rows = balance.least_squares(
        weak_residual_rows(balance, rule), setting.window.trial, setting.network
    )
    return DualNormResidual(
        rows, sparse.hstack([inside, *walls], "csr"), scipy.linalg.lapack.dtrtri(root, lower=1)[0]
    )


class _VariationalTrainer(WeakFormTrainer):
    def least_squares(self, state: WeakFormState, progress: float) -> DualNormResidual:
        turn = mesh_index(state.steps)
        return self.setup.cached(turn, None, lambda: _weak_residual(self.setup, turn))


def _plan(statement: CollocationProblem, budget: Budget, rng: np.random.Generator) -> SolutionPlan:
    (window,) = choose_windows(statement)
    network = dense_network([window], budget, 0.5)
    setting = WeakFormSetup(WeakForm(statement), window, network, window.init_weights(network, rng))
    stage = _VariationalTrainer(setting)
    return stage.plan(
        degree=_degree(statement.problem), tests=len(stage.least_squares(stage.init(), 0).whitening)
    )


VARIATIONAL = SolutionMethod(
    "variational", ("mlp",), (*NETWORK_SETTINGS, "degree"), 0.1, _check, _plan
)
