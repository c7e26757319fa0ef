"""Classical solvers. Each refines itself to a tolerance, and states its error."""

from kacflow.problem.problem import Problem
from kacflow.solvers.fem.scheme import FEM
from kacflow.solvers.fourier.etdrk4 import SPECTRAL
from kacflow.solvers.fourier.feynman_kac import FEYNMAN_KAC
from kacflow.solvers.scheme import Scheme
from kacflow.spaces.choice import discretise

SCHEMES: dict[str, Scheme] = {scheme.name: scheme for scheme in (SPECTRAL, FEYNMAN_KAC, FEM)}


def default_scheme(problem: Problem) -> Scheme:
    """Return the most accurate scheme that applies, which is the reference and the fallback."""
    return SPECTRAL if discretise(problem).is_spectral else FEM
