"""The `[domain]` table: where and when the equations hold."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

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
from kacflow.problem.coordinates import AXES, DOMAIN_KEYS, HYPERCUBE_KEYS
from kacflow.problem.data import DataFiles
from kacflow.problem.entries import Table
from kacflow.problem.language.axis_names import AxisNames
from kacflow.problem.language.expressions import Scope
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.meshes import mesh_axes, read_cells
from kacflow.problem.parts import with_parts
from kacflow.problem.shapes import read_shape
from kacflow.problem.solids import is_generated, read_generated
from kacflow.problem.varying.deformation import Deformation

SYMMETRIES = {"cylindrical": 1, "spherical": 2}  # the power of the radius in a volume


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
        deformation: How the mesh follows a shape that varies. All else is then its reference.
        names: What the user calls the axes.
        is_backward: Whether the data are at the end of the user's time. See `clock`.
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
    deformation: Deformation | None = None
    names: AxisNames = field(default_factory=AxisNames)
    is_backward: bool = False

    def clock(self, times: Any) -> Any:
        """Turn the user's times into those of the equations, or those into the user's.

        With `[final]`, the one is the other reflected in the middle of the span.
        """
        return (self.time.low + self.time.high) - times if self.is_backward else times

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

    @property
    def solid_angle(self) -> float:
        """What multiplies the power of the radius in the volume element."""
        return (1.0, 2 * np.pi, 4 * np.pi)[self.radial_power]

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

    @property
    def shape_error(self) -> float:
        """The relative error with which a curved shape is held. No refinement removes it."""
        shape = self.region or self.part
        fitted = self.deformation.error if self.deformation else 0.0
        return fitted + (shape.shape_error if shape else 0.0)

    def sub_box(self, axes: tuple[str, ...]) -> "Domain":
        """Return the box of these axes alone, with no region, parts or symmetry."""
        periodic = tuple(axis for axis in axes if axis in self.periodic)
        return self.box({axis: self.intervals[axis] for axis in axes}, periodic)

    def box(self, intervals: dict[str, Interval], periodic: tuple[str, ...] = ()) -> "Domain":
        """Return another box, with the same time and the same names."""
        framing: dict[str, Any] = {"names": self.names, "is_backward": self.is_backward}
        return Domain(intervals, self.time, periodic, self.steady, **framing)


def read_axes(table: Table, data: DataFiles) -> tuple[str, ...]:
    """Return the axes of space. They are needed before the ranges, which may use parameters."""
    table.check_keys(DOMAIN_KEYS)
    if "dimensions" in table:
        for key in sorted(set(table.entries) - set(HYPERCUBE_KEYS)):
            raise table.error(
                key, "cannot be used with dimensions, which is for a hypercube or all of space."
            )
        count = replace(table, scope=Scope((), {})).count("dimensions", 1, limits.DIMENSIONS)
        return tuple(f"x[{index}]" for index in range(count))
    if "unbounded" in table:
        raise table.error("unbounded", "needs domain.dimensions, which may be 1.")
    for key in ("outline", "holes", "solids") if "mesh" in table else ():
        if key in table:
            raise table.error(key, "cannot be used with a mesh, which gives the whole shape.")
    if "solids" in table and "outline" in table:
        raise table.error("outline", "is a shape in x and y, and cannot be used with solids.")
    axes = AXES if is_generated(table) else tuple(axis for axis in AXES if axis in table)
    if "outline" in table or ("mesh" in table and not is_generated(table)):
        key = "mesh" if "mesh" in table else "outline"
        spanned = mesh_axes(table, data) if key == "mesh" else ("x", "y")
        if "z" in axes and "z" not in spanned:
            raise table.error(key, "is a shape in x and y, so the domain cannot have z.")
        axes = spanned
    if not axes:
        raise InputError("domain needs the range of at least one axis, such as x = [0, 1].")
    if "coordinates" in table and axes != AXES[: len(table.texts("coordinates"))]:
        raise table.error(
            "coordinates", "must name each axis of the shape, or else just those that have ranges."
        )
    return axes


def read_radial_power(table: Table) -> int:
    """Return the power of the radius in the volume element, which is 0 without a symmetry."""
    return SYMMETRIES[table.choice("symmetry", SYMMETRIES)] if "symmetry" in table else 0


def read_domain(
    table: Table, data: DataFiles, expressions: Iterable[str] = (), varies: bool = False
) -> Domain:
    """Read the `[domain]` table, with any shape or mesh file that it names.

    A mesh that is generated has cells that end where one of the `expressions` switches. A box in
    three dimensions is meshed too, if it is the reference of a shape that `varies`.
    """
    axes = read_axes(table, data)
    steady = "t" not in table
    time = Interval(0.0, 1.0) if steady else _read_interval(table, "t")
    is_backward = "final" in data.root and not steady
    framing: dict[str, Any] = {"names": data.axis_names, "is_backward": is_backward}
    if "dimensions" in table:
        if isinstance(table["x"], list) and any(isinstance(end, list) for end in table["x"]):
            raise table.error("x", "must be one range, which every component shares. Rescale them.")
        space = dict.fromkeys(axes, _read_interval(table, "x"))
        return Domain(space, time, (), steady, unbounded=_is_unbounded(table), **framing)
    named = table.texts("periodic") if "periodic" in table else ()
    for axis in named:
        if axis not in axes:
            raise table.error("periodic", f"names '{axis}', not an axis. {suggest(axis, axes)}")
    space = {axis: _read_interval(table, axis) for axis in axes if axis in table}
    if named and (key := next((k for k in ("outline", "mesh", "solids") if k in table), None)):
        shape = "solids" if key == "solids" else "an outline or a mesh"
        raise table.error("periodic", f"needs a box, and not {shape}.")
    if "holes" in table and axes not in (AXES[:2], AXES):
        raise table.error("holes", "need a domain in x and y, or in x, y and z.")
    if named and "holes" in table and axes == AXES:
        raise table.error("periodic", "cannot be used with holes in three dimensions.")
    shape_keys = _read_shape(table, data, space, expressions, varies)
    if shaped := shape_keys.get("region") or shape_keys.get("mesh"):
        is_cut_box = "holes" in table and "outline" not in table and axes != AXES
        space = space if is_cut_box else _bounding_box(shaped.bounds, space, table)
    periodic, power = tuple(axis for axis in axes if axis in named), read_radial_power(table)
    domain = Domain(space, time, periodic, steady, radial_power=power, **shape_keys, **framing)
    _check_symmetry(domain, table)
    parts = _read_parts(table.table("parts"), domain)
    if domain.part and parts:
        domain = replace(domain, part=with_parts(domain.part, parts))
    return replace(domain, parts=parts)


def _read_shape(
    table: Table,
    data: DataFiles,
    box: dict[str, Interval],
    expressions: Iterable[str],
    varies: bool,
) -> dict[str, Any]:
    """Return whichever of a domain's `region`, `mesh` and `part` it has."""
    if "scale" in table and "mesh" not in table and "solids" not in table:
        raise table.error("scale", "is for a mesh, a CAD file or solids, and there is none.")
    if is_generated(table, varies):
        corners = [(span.low, span.high) for span in box.values()]
        part = read_generated(table, data, corners, expressions, varies)
        return {"mesh": part.mesh, "part": part}
    data.generated = None
    if "mesh_size" in table:
        raise table.error(
            "mesh_size", "is for solids, holes in 3D or a CAD file, which are meshed."
        )
    if "mesh" in table:
        mesh, shape = read_cells(table, data)
        return {"mesh": mesh, "part" if isinstance(shape, Part) else "region": shape}
    return {"region": _read_region(table, data)} if "outline" in table or "holes" in table else {}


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
        if name in domain.region_names and domain.part:
            raise table.error(name, "has the name of a region.")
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
