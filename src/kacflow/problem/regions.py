"""The named regions of a mesh as SymPy functions, and the contacts between them."""

from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
from sympy import Expr

from kacflow.geometry.mesh import Mesh
from kacflow.problem.language.symbolic import ONE, ZERO, Piecewise, symbol


class InRegion(Piecewise):
    """1 in one region of a mesh, and 0 elsewhere. Its arguments are the coordinates.

    Each region has a subclass. On elements its value comes from each cell's own region, and
    elsewhere from locating the point.
    """

    mesh: ClassVar[Mesh]
    region: ClassVar[str]

    @classmethod
    def eval(cls, *coordinates: Expr) -> Expr | None:
        """Locate the point if every coordinate is a number. Otherwise stay symbolic."""
        if not all(coordinate.is_Number for coordinate in coordinates):
            return None
        (cell,) = cls.mesh.locate(np.array([coordinates], float)).cells
        return ONE if cls.mesh.in_region(cls.region)[cell] else ZERO

    def level_sets(self) -> list[Expr]:
        """Return none, since the mesh's cells already end where the region does."""
        return []

    def _eval_derivative(self, coordinate: Expr) -> Expr:
        return ZERO

    def _sympystr(self, printer: Any) -> str:
        return self.region


# A class stays only while an expression uses it, so a sweep over shapes does not keep every mesh.
_CLASSES: WeakValueDictionary[tuple[Mesh, str], Any] = WeakValueDictionary()


def indicator(mesh: Mesh, region: str) -> InRegion:
    """Return a region's one indicator, so that equal values by region compare equal."""
    # SymPy finds methods by a class's name, so a region called "sin" must not pass for one.
    made = type(f"in {region}", (InRegion,), {"mesh": mesh, "region": region})
    function = _CLASSES.setdefault((mesh, region), made)
    return function(*map(symbol, "xyz"[: mesh.points.shape[1]]))


@dataclass(frozen=True, eq=False)
class Contact:
    """An interface between two regions, across which a field jumps by its resistance times flux.

    A field that has no resistance here is continuous.
    """

    between: tuple[str, str]
    resistance: dict[str, Expr]  # by field
