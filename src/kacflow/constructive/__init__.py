"""ReLU networks that are built, not trained, and whose weights all stay under a bound.

They follow section 6 of Shin, Zhang and Karniadakis. Functions live on the cube [-1/2, 1/2]^d.
"""

from kacflow.constructive.arithmetic import monomial, polynomial, product, square
from kacflow.constructive.network import Network, affine, beside, together
from kacflow.constructive.pieces import cut_off, horizon, on_cells, smooth
from kacflow.constructive.scaling import amplifier, rescaled
from kacflow.constructive.steps import box, interval, step, truncation

__all__ = [
    "Network",
    "affine",
    "amplifier",
    "beside",
    "box",
    "cut_off",
    "horizon",
    "interval",
    "monomial",
    "on_cells",
    "polynomial",
    "product",
    "rescaled",
    "smooth",
    "square",
    "step",
    "together",
    "truncation",
]
