"""hp-VPINN (Kharazmi et al., 2021): the weak residual against polynomials on elements.

The tests are made orthonormal first, so that neither a small element nor a high degree dominates.
"""

import numpy as np
import scipy.linalg
from scipy import sparse

from kacflow.errors import InputError
from kacflow.methods.collocation.plan import NETWORK_SETTINGS, dense_network
from kacflow.methods.collocation.statement import Statement, statement_of
from kacflow.methods.collocation.windows import choose_windows
from kacflow.methods.method import SolutionMethod, SolutionPlan
from kacflow.methods.weak.balance import Balance, Rule, check_weak
from kacflow.methods.weak.stage import Balanced, Balancing, Setting, turn_at
from kacflow.methods.weak.tested import Tested, norm_weights, open_walls, tested_rows
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget

_TESTS_FOR_A_POINT = 0.25
_MOST_TESTS = 6000


def _degree(problem: Problem) -> int:
    return 2 if len(problem.domain.axes) == 3 else problem.settings.degree or 3


def _tests(balance: Balance, nodes: float) -> tuple[Rule, np.ndarray]:
    """On a mesh of at least so many nodes: the rule, and the tests that vanish on held walls."""
    rule = Rule.of(balance.problem, *balance.elements(nodes).of_degree(_degree(balance.problem)))
    closed = [rule.seams, *(part for name, part in rule.walls.items() if name in balance.held)]
    free = np.setdiff1d(
        np.arange(rule.interior.size), np.concatenate([part.touched_nodes() for part in closed])
    )
    if len(free) > _MOST_TESTS:
        raise InputError(
            f"The problem's features need {len(free)} test functions, past the limit of "
            f"{_MOST_TESTS}. Lower training.degree, or use --method pinn."
        )
    return rule, free


def _check(problem: Problem) -> None:
    check_weak(problem)
    _tests(Balance(statement_of(problem)), 1)


def _tested(setting: Setting, turn: int) -> Tested:
    balance = setting.balance
    nodes = (
        _TESTS_FOR_A_POINT
        * setting.points
        * (2 / _degree(balance.problem)) ** len(balance.gradient)
        * 1.3 ** (turn - 1)
    )
    rule, free = _tests(balance, nodes)
    inside = sparse.vstack(rule.interior.operators, "csr")[:, free].T
    walls = [part.operators[0][:, free].T for part in open_walls(balance, rule).values()]
    root = np.linalg.cholesky((inside * norm_weights(balance, rule) @ inside.T).toarray())
    rows = balance.squares(tested_rows(balance, rule), setting.window.trial, setting.network)
    return Tested(
        rows, sparse.hstack([inside, *walls], "csr"), scipy.linalg.lapack.dtrtri(root, lower=1)[0]
    )


class _Variational(Balancing):
    def squares(self, state: Balanced, progress: float) -> Tested:
        turn = turn_at(state.steps)
        return self.setting.kept(turn, None, lambda: _tested(self.setting, turn))


def _plan(statement: Statement, budget: Budget, rng: np.random.Generator) -> SolutionPlan:
    (window,) = choose_windows(statement)
    network = dense_network([window], budget, 0.5)
    setting = Setting(Balance(statement), window, network, window.first_weights(network, rng))
    stage = _Variational(setting)
    return stage.plan(
        degree=_degree(statement.problem), tests=len(stage.squares(stage.init(), 0).whitening)
    )


VARIATIONAL = SolutionMethod(
    "variational", ("mlp",), (*NETWORK_SETTINGS, "degree"), 0.1, _check, _plan
)
