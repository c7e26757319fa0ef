"""The named regions of a mesh as SymPy functions, and the contacts between them."""

from dataclasses import dataclass
from typing import ClassVar

from sympy import Expr

from kacflow.geometry.mesh import Mesh
from kacflow.problem.language.symbolic import ZERO, Piecewise


class InRegion(Piecewise):
    """1 in one region of a mesh, and 0 elsewhere. Its arguments are the coordinates.

    Each region has a subclass. On elements its value comes from each cell's own region, and
    elsewhere from locating the point.
    """

    mesh: ClassVar[Mesh]
    region: ClassVar[str]

    def level_sets(self) -> list[Expr]:
        """Return none, since the mesh's cells already end where the region does."""
        return []

    def _eval_derivative(self, coordinate: Expr) -> Expr:
        return ZERO


@dataclass(frozen=True, eq=False)
class Contact:
    """An interface between two regions, across which a field jumps by its resistance times flux.

    A field that has no resistance here is continuous.
    """

    between: tuple[str, str]
    resistance: dict[str, Expr]  # by field
