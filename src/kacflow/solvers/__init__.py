"""Classical solvers. Each refines itself to a tolerance, and states its error."""

from kacflow.solvers.feynman_kac import FEYNMAN_KAC
from kacflow.solvers.spectral import SPECTRAL

SCHEMES = {scheme.name: scheme for scheme in (SPECTRAL, FEYNMAN_KAC)}
