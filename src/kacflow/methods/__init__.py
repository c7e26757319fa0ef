"""Ways to train, one a file. Each says what it supports, and gives the loop its stage."""

from kacflow.methods.adversarial import ADVERSARIAL
from kacflow.methods.feynman_kac import FEYNMAN_KAC
from kacflow.methods.galerkin import GALERKIN
from kacflow.methods.mcnp import MCNP
from kacflow.methods.method import Method
from kacflow.methods.physics_informed import PHYSICS_INFORMED
from kacflow.methods.pinn import PINN
from kacflow.methods.pino import PINO
from kacflow.methods.ritz import RITZ
from kacflow.methods.sampled_dimensions import SAMPLED_DIMENSIONS
from kacflow.methods.supervised import SUPERVISED
from kacflow.methods.two_step import TWO_STEP
from kacflow.methods.variational import VARIATIONAL
from kacflow.methods.xpinn import XPINN
from kacflow.problem.problem import Problem

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        FEYNMAN_KAC,
        SUPERVISED,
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
        SAMPLED_DIMENSIONS,
    )
}


def default_method(problem: Problem) -> Method:
    if problem.domain.is_hypercube:
        return SAMPLED_DIMENSIONS
    if not problem.random:
        return PINN
    stepless = problem.domain.steady or problem.histories or problem.settings.solutions
    return SUPERVISED if stepless else FEYNMAN_KAC
