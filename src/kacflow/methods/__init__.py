"""Ways to train, one a file. Each says what it supports, and gives the loop its stage."""

from kacflow.methods.literature.adversarial import ADVERSARIAL
from kacflow.methods.literature.galerkin import GALERKIN
from kacflow.methods.literature.physics_informed import PHYSICS_INFORMED
from kacflow.methods.literature.pino import PINO
from kacflow.methods.literature.ritz import RITZ
from kacflow.methods.literature.two_step import TWO_STEP
from kacflow.methods.literature.variational import VARIATIONAL
from kacflow.methods.literature.xpinn import XPINN
from kacflow.methods.method import Method
from kacflow.methods.operators.feynman_kac import FEYNMAN_KAC
from kacflow.methods.operators.mcnp import MCNP
from kacflow.methods.operators.supervised import SUPERVISED
from kacflow.methods.solutions.pinn import PINN
from kacflow.methods.solutions.sampled_dimensions import SAMPLED_DIMENSIONS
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
    stepless = problem.domain.steady or problem.time_inputs or problem.settings.solutions
    return SUPERVISED if stepless else FEYNMAN_KAC
