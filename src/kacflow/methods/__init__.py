"""The training methods. Each says what it supports, and gives the job its trainer."""

from kacflow.errors import InputError, suggest
from kacflow.methods.literature.adversarial import ADVERSARIAL
from kacflow.methods.literature.galerkin import GALERKIN
from kacflow.methods.literature.physics_informed import PHYSICS_INFORMED
from kacflow.methods.literature.pino import PINO
from kacflow.methods.literature.ritz import RITZ
from kacflow.methods.literature.two_step import TWO_STEP
from kacflow.methods.literature.variational import VARIATIONAL
from kacflow.methods.literature.xpinn import XPINN
from kacflow.methods.method import Method
from kacflow.methods.operators.chaos.method import POLYNOMIAL_CHAOS
from kacflow.methods.operators.feynman_kac import FEYNMAN_KAC
from kacflow.methods.operators.mcnp import MCNP
from kacflow.methods.operators.reduced_basis.method import REDUCED_BASIS
from kacflow.methods.operators.supervised import SUPERVISED
from kacflow.methods.paths.method import PATHS, can_smooth_data
from kacflow.methods.solutions.pinn import PINN
from kacflow.methods.solutions.sampled_dimensions import SAMPLED_DIMENSIONS
from kacflow.problem.forms.parabolic import reject_hypercube
from kacflow.problem.problem import Problem
from kacflow.problem.settings import COMMON_SETTINGS
from kacflow.solvers.fem.expandable import suits_polynomial_chaos
from kacflow.solvers.fem.projectable import suits_reduced_basis

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        FEYNMAN_KAC,
        SUPERVISED,
        REDUCED_BASIS,
        POLYNOMIAL_CHAOS,
        MCNP,
        PINO,
        PHYSICS_INFORMED,
        TWO_STEP,
        PINN,
        RITZ,
        VARIATIONAL,
        GALERKIN,
        ADVERSARIAL,
        XPINN,
        PATHS,
        SAMPLED_DIMENSIONS,
    )
}
# The others read an equation only at points, where a delta is zero.
_TAKE_DELTA = (SUPERVISED, REDUCED_BASIS, POLYNOMIAL_CHAOS, PINN)


def default_method(problem: Problem) -> Method:
    """Return the method for a problem that names none."""
    if problem.domain.is_hypercube:
        return (
            SAMPLED_DIMENSIONS if problem.domain.steady and not can_smooth_data(problem) else PATHS
        )
    if not problem.random:
        return PINN
    if suits_reduced_basis(problem):
        return REDUCED_BASIS
    if suits_polynomial_chaos(problem):
        return POLYNOMIAL_CHAOS
    if problem.domain.steady or problem.time_inputs or problem.settings.solutions:
        return SUPERVISED
    return SUPERVISED if problem.sources else FEYNMAN_KAC


def select_method(problem: Problem) -> Method:
    """Return the method that the problem names, or else the default.

    Raises:
        InputError: There is no such method, it lacks the network or a setting that the problem
            gives, or it does not apply to the problem.
    """
    name, network = problem.settings.method, problem.settings.network
    if not name or (name in (PINN.name, FEYNMAN_KAC.name) and problem.domain.is_hypercube):
        name = default_method(problem).name
    if name not in METHODS:
        raise InputError(f"There is no method '{name}'. {suggest(name, METHODS)}")
    method = METHODS[name]
    if network is not None and network not in method.networks:
        others = [other.name for other in METHODS.values() if network in other.networks]
        advice = suggest(network, method.networks)
        if others:
            advice = f"Use --network {method.networks[0]}, or --method {others[0]}."
        raise InputError(f"The method {name} has no network '{network}'. {advice}")
    if unused := set(problem.document.get("training", {})) - {*COMMON_SETTINGS, *method.settings}:
        raise InputError(
            f"training.{min(unused)} would do nothing: the method {name} has no such setting."
        )
    check_method(method, problem)
    return method


def check_method(method: Method, problem: Problem) -> None:
    """Raise `InputError` with the reason if a method does not apply to a problem."""
    if method.estimator != PATHS.estimator:
        reject_hypercube(problem)
    if problem.sources and method not in _TAKE_DELTA:
        names = ", ".join(each.name for each in _TAKE_DELTA)
        raise InputError(f"The method {method.name} takes no source with delta. These do: {names}.")
    method.check(problem)
