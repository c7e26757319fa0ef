"""ReLU networks that are built, not trained, after Shin, Zhang and Karniadakis.

Section 6 gives functions on the cube [-1/2, 1/2]^d, whose weights all stay under a bound. Sections
8.3 and 8.4 give DeepONets.
"""

from kacflow.constructive.arithmetic import monomial, polynomial, product, square
from kacflow.constructive.deeponet import DeepONet, holder_deeponet
from kacflow.constructive.interpolation import hats, interpolant
from kacflow.constructive.network import Network, affine, beside, together
from kacflow.constructive.pieces import cut_off, horizon, on_cells, smooth
from kacflow.constructive.scaling import amplifier, rescaled
from kacflow.constructive.solution_operators import (
    advection_deeponet,
    burgers_deeponet,
    reaction_deeponet,
)
from kacflow.constructive.steps import box, interval, step, truncation

__all__ = [
    "DeepONet",
    "Network",
    "advection_deeponet",
    "affine",
    "amplifier",
    "beside",
    "box",
    "burgers_deeponet",
    "cut_off",
    "hats",
    "holder_deeponet",
    "horizon",
    "interpolant",
    "interval",
    "monomial",
    "on_cells",
    "polynomial",
    "product",
    "reaction_deeponet",
    "rescaled",
    "smooth",
    "square",
    "step",
    "together",
    "truncation",
]
