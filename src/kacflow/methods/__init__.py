"""Ways to train, one a file. Each says what it supports, and gives the loop its stage."""

from kacflow.methods.feynman_kac import FEYNMAN_KAC
from kacflow.methods.method import Method
from kacflow.methods.pinn import PINN
from kacflow.problem.problem import Problem

METHODS: dict[str, Method] = {method.name: method for method in (FEYNMAN_KAC, PINN)}


def default_method(problem: Problem) -> Method:
    return FEYNMAN_KAC if problem.random else PINN
