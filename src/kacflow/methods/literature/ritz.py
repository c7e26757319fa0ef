"""The deep Ritz method (E and Yu, 2018): the network minimises a symmetric problem's energy."""

import numpy as np

from kacflow.defaults import literature as defaults
from kacflow.methods.collocation.plan import NETWORK_SETTINGS, dense_network
from kacflow.methods.collocation.problem import CollocationProblem, collocation_problem
from kacflow.methods.collocation.solution_plan import SolutionPlan
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.methods.literature.weak.energy import (
    EnergyLeastSquares,
    check_symmetric,
    count_rows,
    energy_rows,
)
from kacflow.methods.literature.weak.scaled_form import ScaledWeakForm, check_weak_form
from kacflow.methods.literature.weak.trainer import (
    WeakFormSetup,
    WeakFormState,
    WeakFormTrainer,
    mesh_index,
)
from kacflow.methods.solutions.method import SolutionMethod
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget


class _RitzTrainer(WeakFormTrainer):
    def least_squares(self, state: WeakFormState, progress: float) -> EnergyLeastSquares:
        """Return the energy, with a Dirichlet penalty that rises as training goes on."""
        setup, mesh = self.setup, mesh_index(state.steps)
        penalties = defaults.RITZ_DIRICHLET_PENALTIES
        penalty = penalties[int(np.clip(progress, 0, 0.99) * len(penalties))]

        def make() -> EnergyLeastSquares:
            squared, summed = energy_rows(setup.form, setup.quadrature(mesh), penalty)
            rows = setup.form.least_squares(squared + summed, setup.window.trial, setup.network)
            counts = [count_rows(squared), count_rows(summed)]
            return EnergyLeastSquares(rows, counts[0], np.repeat([0.0, 1.0], counts))

        return setup.cached(mesh, penalty, make).with_offset_for(state.weights)


def check_energy(problem: Problem) -> None:
    """Raise `InputError` unless the problem has a weak form whose energy has a minimum."""
    check_weak_form(problem)
    check_symmetric(ScaledWeakForm(collocation_problem(problem)))


def _plan(
    formulation: CollocationProblem, budget: Budget, rng: np.random.Generator
) -> SolutionPlan:
    (window,) = choose_windows(formulation)
    network = dense_network([window], budget, defaults.RITZ_WEIGHT_FRACTION)
    weights = window.init_weights(network, rng)
    return _RitzTrainer(WeakFormSetup(ScaledWeakForm(formulation), window, network, weights)).plan()


RITZ = SolutionMethod(
    name="ritz",
    networks=("mlp",),
    settings=NETWORK_SETTINGS,
    step_seconds=defaults.SOLUTION_STEP_SECONDS,
    check=check_energy,
    plan=_plan,
)
