"""The `[domain]` table: where and when the equations hold."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from sympy import Expr

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.geometry.base import Geometry
from kacflow.geometry.box import Box
from kacflow.geometry.construction import cut_holes, rectangle
from kacflow.geometry.mesh import Mesh
from kacflow.geometry.part import Part
from kacflow.geometry.plane import PlaneRegion
from kacflow.problem.data import DataFiles
from kacflow.problem.entries import Table
from kacflow.problem.language.expressions import Scope
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.meshes import mesh_axes, read_cells
from kacflow.problem.shapes import read_shape

AXES = ("x", "y", "z")
SYMMETRIES = {"cylindrical": 1, "spherical": 2}  # the power of the radius in a volume
_HYPERCUBE_KEYS = ("dimensions", "x", "t", "unbounded")
_SHAPE_KEYS = ("outline", "holes", "mesh", "scale")
_KEYS = (*_HYPERCUBE_KEYS, *_SHAPE_KEYS, "y", "z", "periodic", "parts", "symmetry")


@dataclass(frozen=True)
class Interval:
    """A range of one coordinate."""

    low: float
    high: float

    @property
    def length(self) -> float:
        """The distance from `low` to `high`."""
        return self.high - self.low


@dataclass(frozen=True, eq=False)
class Domain:
    """A box, or a plane region or a part inside one, and a span of time.

    Attributes:
        intervals: The range of each axis of space. For a shape, they are its bounding box.
        time: The span of time. A steady problem has 0 to 1, and its solution is that at the end.
        periodic: The axes that are periodic.
        steady: Whether the problem has no time.
        region: The shape in the plane, or None for a box.
        parts: The user's own pieces of the boundary, each as a condition on position.
        radial_power: The power of the radius x in the volume element: 1 for cylindrical symmetry,
            2 for spherical, and otherwise 0.
        unbounded: Whether the equation holds in all of space. The intervals then only say where
            answers are wanted.
        mesh: The cells of a mesh file, of a CAD file or of solids. A plane one has a `region` too.
        part: What a mesh in three dimensions fills.
    """

    intervals: dict[str, Interval]
    time: Interval
    periodic: tuple[str, ...]
    steady: bool = False
    region: PlaneRegion | None = None
    parts: dict[str, Expr] = field(default_factory=dict)
    radial_power: int = 0
    unbounded: bool = False
    mesh: Mesh | None = None
    part: Part | None = None

    @property
    def is_box(self) -> bool:
        """Whether the domain is the whole of its box, with no shape or mesh inside it."""
        return self.region is None and self.mesh is None

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the axes of space."""
        return tuple(self.intervals)

    @property
    def is_hypercube(self) -> bool:
        """Whether the domain was given by `dimensions`, so that x is a vector."""
        return "x[0]" in self.intervals

    @property
    def side(self) -> tuple[float, float]:
        """The ends of the range that all a hypercube's components share."""
        return self.ranges["x[0]"]

    @property
    def coordinates(self) -> tuple[str, ...]:
        """The axes of space, and then `t` unless the problem is steady."""
        return self.axes if self.steady else (*self.axes, "t")

    @property
    def file_axes(self) -> tuple[str, ...]:
        """The axes of a field's array in a file. In many dimensions, `x` numbers the points."""
        return ("x", *self.coordinates[len(self.axes) :]) if self.is_hypercube else self.coordinates

    @property
    def spans(self) -> dict[str, Interval]:
        """The interval of each coordinate."""
        return self.intervals | ({} if self.steady else {"t": self.time})

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The low and the high end of each coordinate."""
        return {name: (span.low, span.high) for name, span in self.spans.items()}

    @property
    def origins(self) -> tuple[float, ...]:
        """The low end of each axis of space."""
        return tuple(interval.low for interval in self.intervals.values())

    @property
    def lengths(self) -> tuple[float, ...]:
        """The length of each axis of space."""
        return tuple(interval.length for interval in self.intervals.values())

    @property
    def bounds(self) -> np.ndarray:
        """The low and the high end of each axis of space, shape (axes, 2)."""
        return np.array([[span.low, span.high] for span in self.intervals.values()])

    @property
    def has_symmetry_axis(self) -> bool:
        """Whether the domain reaches the radius 0, which is no part of its boundary."""
        return bool(self.radial_power) and self.intervals["x"].low == 0

    @cached_property
    def geometry(self) -> Geometry:
        """The shape in space. Its periodic sides, and any axis of symmetry, are open."""
        if self.part:
            return self.part
        periodic = frozenset(f"{axis}_{end}" for axis in self.periodic for end in ("min", "max"))
        if self.region is None:
            axis = {"x_min"} if self.has_symmetry_axis else set()
            return Box(self.axes, self.bounds, periodic | axis, self.has_symmetry_axis)
        open_curves = frozenset(
            curve
            for curve in self.region.curves
            if curve.names & periodic or (self.has_symmetry_axis and not curve.points[:, 0].any())
        )
        return replace(self.region, open_curves=open_curves)

    @property
    def has_boundary(self) -> bool:
        """Whether there is a shape, or an axis that is bounded and not periodic."""
        return not self.is_box or (self.periodic != self.axes and not self.unbounded)

    @property
    def boundary_names(self) -> tuple[str, ...]:
        """The names of the pieces of the boundary, without periodic sides or `rest`."""
        sides = {f"{axis}_{end}": axis for axis in self.axes for end in ("min", "max")}
        shape = self.region or self.part
        names = shape.names if shape else (*([] if self.is_hypercube else sides), "outline")
        return (*(name for name in names if sides.get(name) not in self.periodic), *self.parts)

    @property
    def region_names(self) -> tuple[str, ...]:
        """The names of the mesh's regions, each of which may have its own material."""
        return tuple(self.mesh.regions) if self.mesh else ()

    @property
    def group_errors(self) -> dict[str, str]:
        """Why each of some groups in a mesh file cannot name a piece of the boundary."""
        shape = self.region or self.part
        return shape.group_errors if shape else {}

    def sub_box(self, axes: tuple[str, ...]) -> "Domain":
        """Return the box of these axes alone, with no region, parts or symmetry."""
        periodic = tuple(axis for axis in axes if axis in self.periodic)
        return Domain(
            {axis: self.intervals[axis] for axis in axes}, self.time, periodic, self.steady
        )


def read_axes(table: Table, data: DataFiles) -> tuple[str, ...]:
    """Return the axes of space. They are needed before the ranges, which may use parameters."""
    table.check_keys(_KEYS)
    if "dimensions" in table:
        for key in sorted(set(table.entries) - set(_HYPERCUBE_KEYS)):
            raise table.error(
                key, "cannot be used with dimensions, which is for a hypercube or all of space."
            )
        count = replace(table, scope=Scope((), {})).count("dimensions", 1, limits.DIMENSIONS)
        return tuple(f"x[{index}]" for index in range(count))
    if "unbounded" in table:
        raise table.error("unbounded", "needs domain.dimensions, which may be 1.")
    for key in ("outline", "holes") if "mesh" in table else ():
        if key in table:
            raise table.error(key, "cannot be used with a mesh, which gives the whole shape.")
    axes = tuple(axis for axis in AXES if axis in table)
    if key := next((key for key in ("mesh", "outline") if key in table), None):
        spanned = ("x", "y") if key == "outline" else mesh_axes(table, data)
        if "z" in axes and "z" not in spanned:
            raise table.error(key, "is a shape in x and y, so the domain cannot have z.")
        axes = spanned
    if not axes:
        raise InputError("domain needs the range of at least one axis, such as x = [0, 1].")
    return axes


def read_radial_power(table: Table) -> int:
    """Return the power of the radius in the volume element, which is 0 without a symmetry."""
    return SYMMETRIES[table.choice("symmetry", SYMMETRIES)] if "symmetry" in table else 0


def read_domain(table: Table, data: DataFiles) -> Domain:
    """Read the `[domain]` table, with any shape or mesh file that it names."""
    axes = read_axes(table, data)
    steady = "t" not in table
    time = Interval(0.0, 1.0) if steady else _read_interval(table, "t")
    if "dimensions" in table:
        if isinstance(table["x"], list) and any(isinstance(end, list) for end in table["x"]):
            raise table.error("x", "must be one range, which every component shares. Rescale them.")
        space = dict.fromkeys(axes, _read_interval(table, "x"))
        return Domain(space, time, (), steady, unbounded=_is_unbounded(table))
    named = table.texts("periodic") if "periodic" in table else ()
    for axis in named:
        if axis not in axes:
            raise table.error("periodic", f"names '{axis}', not an axis. {suggest(axis, axes)}")
    space = {axis: _read_interval(table, axis) for axis in axes if axis in table}
    if named and ("outline" in table or "mesh" in table):
        raise table.error("periodic", "needs a box, and not an outline or a mesh.")
    mesh, region, part = None, None, None
    if "mesh" in table:
        mesh, shape = read_cells(table, data)
        region, part = (None, shape) if isinstance(shape, Part) else (shape, None)
        space = _bounding_box(region.bounds if region else mesh.bounds, space, table)
    elif "scale" in table:
        raise table.error("scale", "is for a mesh, a CAD file or solids, and there is none.")
    elif "outline" in table:
        region = _read_region(table, data)
        space = _bounding_box(region.bounds, space, table)
    elif "holes" in table:
        if axes != ("x", "y"):
            raise table.error("holes", "need a domain in x and y.")
        region = _read_region(table, data)
    domain = Domain(
        space,
        time,
        tuple(axis for axis in axes if axis in named),
        steady,
        region,
        radial_power=read_radial_power(table),
        mesh=mesh,
        part=part,
    )
    _check_symmetry(domain, table)
    domain.parts.update(_read_parts(table.table("parts"), domain))
    return domain


def _is_unbounded(table: Table) -> bool:
    named = table.texts("unbounded") if "unbounded" in table else ()
    if set(named) - {"x"}:
        raise table.error("unbounded", 'can only be ["x"], which stands for all its components.')
    if named and "t" not in table:
        raise table.error("unbounded", "needs a span of time, and domain.t is missing.")
    return bool(named)


def _read_region(table: Table, data: DataFiles) -> PlaneRegion:
    if "outline" in table:
        outline = read_shape(table.table("outline"), "outline", data)
    else:
        spans = [_read_interval(table, axis) for axis in "xy"]
        outline = rectangle(np.array([[span.low, span.high] for span in spans]))
    holes = table.table("holes")
    if len(holes.entries) > limits.HOLES:
        raise table.error("holes", f"has more than the limit of {limits.HOLES}.")
    for name in holes.entries:
        if name == "rest" or any(name in curve.names for curve in outline.curves):
            raise holes.error(name, "has a name that the boundary already uses.")
    return cut_holes(
        outline, {name: read_shape(holes.table(name), name, data) for name in holes.entries}
    )


def _bounding_box(
    bounds: np.ndarray, stated: dict[str, Interval], table: Table
) -> dict[str, Interval]:
    """Return a shape's bounding box. Any `stated` range must contain it."""
    box = {axis: Interval(*ends) for axis, ends in zip(AXES, bounds.tolist(), strict=False)}
    for axis, span in stated.items():
        if max(span.low - box[axis].low, box[axis].high - span.high) > 1e-6 * span.length:
            raise table.error(
                axis, "does not hold the domain's shape, which replaces it. Remove it."
            )
    return box


def _check_symmetry(domain: Domain, table: Table) -> None:
    if not domain.radial_power:
        return
    if "x" not in domain.axes or "x" in domain.periodic or domain.intervals["x"].low < 0:
        raise table.error("symmetry", "makes x a radius, which cannot be negative or periodic.")
    if len(domain.axes) + domain.radial_power > 3:
        others = "one axial coordinate" if domain.radial_power == 1 else "no other axis"
        raise table.error("symmetry", f"allows the radius x and {others}.")


def _read_parts(table: Table, domain: Domain) -> dict[str, Expr]:
    parts = {name: table.scope.scalar(table.source(name)) for name in table.entries}
    for name, condition in parts.items():
        if name in (*domain.boundary_names, "rest"):
            raise table.error(name, "has a name that the boundary already uses.")
        if others := names_in(condition) - set(domain.axes):
            raise table.error(
                name, f"must be a condition on position alone, and uses '{min(others)}'."
            )
    return parts


def _read_interval(table: Table, key: str) -> Interval:
    if not isinstance(table[key], list | tuple):
        raise table.error(key, f"must be a range such as [0, 1], and is {table[key]!r}.")
    ends = table.per_label(key, ("low", "high"))
    low, high = ends.number("low"), ends.number("high")
    if not low < high:
        raise table.error(key, f"must run from low to high, and is [{low:g}, {high:g}].")
    return Interval(low, high)
