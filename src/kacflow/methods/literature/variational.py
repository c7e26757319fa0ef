"""hp-VPINN (Kharazmi et al., 2021): the weak residual against polynomials on elements.

The test functions are made orthonormal first, so that neither a small element nor a high degree
dominates.
"""

import numpy as np
import scipy.linalg
from scipy import sparse

from kacflow.defaults import literature as defaults
from kacflow.errors import InputError
from kacflow.methods.collocation.plan import NETWORK_SETTINGS, dense_network
from kacflow.methods.collocation.problem import CollocationProblem, collocation_problem
from kacflow.methods.collocation.solution_plan import SolutionPlan
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.methods.literature.weak.dual_norm import (
    DualNormResidual,
    flux_boundaries,
    norm_weights,
    weak_residual_rows,
)
from kacflow.methods.literature.weak.scaled_form import (
    ScaledWeakForm,
    WeakQuadrature,
    check_weak_form,
)
from kacflow.methods.literature.weak.trainer import (
    WeakFormSetup,
    WeakFormState,
    WeakFormTrainer,
    mesh_index,
)
from kacflow.methods.solutions.method import SolutionMethod
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget


def _degree(problem: Problem) -> int:
    """Return the test polynomials' degree. In three dimensions there are only quadratics."""
    if len(problem.domain.axes) == 3:
        return 2
    return problem.settings.degree or defaults.VARIATIONAL_DEGREE


def _test_space(form: ScaledWeakForm, nodes: float) -> tuple[WeakQuadrature, np.ndarray]:
    """Return the rules on a mesh of at least so many nodes, and the test functions' indices.

    They are the shape functions that vanish on every outer facet but those with a flux condition.
    """
    problem = form.problem
    elements = form.elements(nodes).of_order(_degree(problem))
    rule = WeakQuadrature.of(problem, elements.interior, elements.boundary)
    dirichlet = [facets for name, facets in rule.boundary.items() if name in form.dirichlet]
    excluded = [facets.active_nodes() for facets in (rule.non_boundary_facets, *dirichlet)]
    free = np.setdiff1d(np.arange(rule.interior.node_count), np.concatenate(excluded))
    if len(free) > defaults.MAX_TESTS:
        raise InputError(
            f"The problem's features need {len(free)} test functions, past the limit of "
            f"{defaults.MAX_TESTS}. Lower training.degree, or use --method pinn."
        )
    return rule, free


def _check(problem: Problem) -> None:
    check_weak_form(problem)
    _test_space(ScaledWeakForm(collocation_problem(problem)), 1)


def _weak_residual(setup: WeakFormSetup, mesh: int) -> DualNormResidual:
    """Return the residual on one mesh, whitened by the Cholesky factor of the Gram matrix."""
    form = setup.form
    tests = defaults.TESTS_PER_POINT * setup.num_points
    # A mesh's nodes are counted for quadratic elements.
    nodes_per_test = (2 / _degree(form.problem)) ** len(form.gradient)
    rule, free = _test_space(form, tests * nodes_per_test * defaults.TEST_MESH_RATIO ** (mesh - 1))
    interior = sparse.vstack(rule.interior.matrices, "csr")[:, free].T
    boundary = [facets.matrices[0][:, free].T for facets in flux_boundaries(form, rule).values()]
    gram = (interior * norm_weights(form, rule) @ interior.T).toarray()
    whitening, _ = scipy.linalg.lapack.dtrtri(np.linalg.cholesky(gram), lower=1)
    rows = form.least_squares(weak_residual_rows(form, rule), setup.window.trial, setup.network)
    return DualNormResidual(rows, sparse.hstack([interior, *boundary], "csr"), whitening)


class _VariationalTrainer(WeakFormTrainer):
    def least_squares(self, state: WeakFormState, progress: float) -> DualNormResidual:
        """Return the residual against the current mesh's polynomials."""
        mesh = mesh_index(state.steps)
        return self.setup.cached(mesh, None, lambda: _weak_residual(self.setup, mesh))


def _plan(
    formulation: CollocationProblem, budget: Budget, rng: np.random.Generator
) -> SolutionPlan:
    (window,) = choose_windows(formulation)
    network = dense_network([window], budget, defaults.VARIATIONAL_WEIGHT_FRACTION)
    weights = window.init_weights(network, rng)
    setup = WeakFormSetup(ScaledWeakForm(formulation), window, network, weights)
    trainer = _VariationalTrainer(setup)
    tests = len(trainer.least_squares(trainer.init(), 0).whitening)
    return trainer.plan(degree=_degree(formulation.problem), tests=tests)


VARIATIONAL = SolutionMethod(
    name="variational",
    networks=("mlp",),
    settings=(*NETWORK_SETTINGS, "degree"),
    step_seconds=defaults.SOLUTION_STEP_SECONDS,
    check=_check,
    plan=_plan,
)
