"""What is to be meshed, as plain values. Equal recipes give equal meshes."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# Each with the spelling that Netgen knows.
CAD_SUFFIXES = {
    ".step": ".step",
    ".stp": ".step",
    ".iges": ".iges",
    ".igs": ".iges",
    ".brep": ".brep",
}

Point = tuple[float, ...]


class Primitive(NamedTuple):
    """A simple shape.

    | `kind` | `first` | `second` |
    |---|---|---|
    | box | the low corner | the high corner |
    | cylinder | one end of the axis | the other end |
    | sphere | the centre | the centre |
    | plane | a point in it | a point on its normal there |
    """

    kind: str
    first: Point
    second: Point
    radius: float = 0.0

    @property
    def bounds(self) -> np.ndarray:
        """The low and the high corner of a box that holds the solid, (2, 3)."""
        ends = np.sort([self.first, self.second], axis=0)
        along = (ends[1] - ends[0]) / (np.linalg.norm(ends[1] - ends[0]) or 1)
        return np.asarray(ends + np.outer([-1, 1], self.radius * np.sqrt(1 - along**2)))

    def placed(self, factor: float, shift: np.ndarray | float = 0.0) -> "Primitive":
        """Return the shape scaled about the origin, and then shifted."""
        first, second = (np.array([self.first, self.second]) * factor + shift).tolist()
        return Primitive(self.kind, tuple(first), tuple(second), self.radius * factor)


class Body(NamedTuple):
    """The copies of a solid or of a hole, under one name."""

    name: str
    location: str  # in the problem file, for messages
    copies: tuple[Primitive, ...]


@dataclass(frozen=True)
class Recipe:
    """A part: solids less holes, or a CAD file. Lengths are in the problem's units.

    Attributes:
        solids: Where two overlap, the later wins. One with no name is no region.
        holes: Each names the surface that it leaves.
        cuts: Surfaces on which cells are to end. A cylinder here has no ends.
        mesh_size: The largest size of a cell, if the user gives one.
        suffix: That of the CAD file, among the values of `CAD_SUFFIXES`.
        scale: What multiplies the CAD file's coordinates.
        content: The CAD file.
    """

    solids: tuple[Body, ...] = ()
    holes: tuple[Body, ...] = ()
    cuts: tuple[Primitive, ...] = ()
    mesh_size: float | None = None
    suffix: str = ""
    scale: float = 1.0
    content: bytes = field(default=b"", repr=False)

    def to_json(self) -> str:
        """Return all but the file's content."""
        return json.dumps({key: value for key, value in vars(self).items() if key != "content"})

    @classmethod
    def from_json(cls, text: str) -> "Recipe":
        """Return what `to_json` was called on, without the file's content."""
        keys = json.loads(text)
        for key in ("solids", "holes"):
            keys[key] = tuple(
                Body(name, location, tuple(Primitive(*each) for each in copies))
                for name, location, copies in keys[key]
            )
        return cls(**keys | {"cuts": tuple(Primitive(*each) for each in keys["cuts"])})
