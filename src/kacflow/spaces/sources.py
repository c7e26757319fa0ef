"""Where a concentrated source lies in a mesh, and the quadrature rule that integrates its delta."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import sources as defaults
from kacflow.errors import InputError
from kacflow.geometry.mesh import Mesh, left_inverse, stretch
from kacflow.geometry.zero_sets import Functions, Simplices, delta_quadrature, split_at, trace_zeros
from kacflow.problem.domain import Domain
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import names_in, normal, symbol
from kacflow.problem.sources import Support
from kacflow.spaces.elements import FiniteElements, Quadrature


@lru_cache(maxsize=256)
def _gradients(support: Support, axes: tuple[str, ...]) -> tuple[Expr, ...]:
    return tuple(level.diff(symbol(axis)) for level in support.levels for axis in axes)


@lru_cache(maxsize=256)
def _is_flat(support: Support, axes: tuple[str, ...]) -> bool:
    return not names_in(sympy.Tuple(*_gradients(support, axes))) & set(axes)


def is_point(support: Support, domain: Domain) -> bool:
    """Return whether it is one point in the domain, whose position linear equations give."""
    is_flat = _is_flat(support, domain.axes)
    return is_flat and not support.piece and len(support.levels) == len(domain.axes)


def _positions(
    support: Support, domain: Domain, known: Mapping[str, Any], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a point's position (count, axes), wrapped into the box, and its deltas' integral."""
    centre, axes = domain.bounds.mean(axis=1), domain.axes
    evaluate = Evaluator({**known, **dict(zip(axes, centre, strict=True))})
    levels, slopes = (
        np.stack([np.broadcast_to(evaluate(part), count) for part in parts], axis=1)
        for parts in (support.levels, _gradients(support, axes))
    )
    slopes = slopes.reshape(count, len(axes), len(axes))
    offsets = -np.einsum("nal,nl->na", left_inverse(slopes), levels)
    offsets -= np.rint(offsets / domain.lengths) * domain.lengths * np.isin(axes, domain.periodic)
    return centre + offsets, 1 / stretch(slopes)


def point_rule(
    support: Support, elements: FiniteElements, known: Mapping[str, Any], count: int
) -> Quadrature:
    """Return a rule with a row for each of `count` places of a point. One outside has no weight."""
    points, weights = _positions(support, elements.domain, known, count)
    found = elements.mesh.locate(points)
    weights = weights * (found.distance <= defaults.OUTSIDE * max(elements.domain.lengths))
    return _rule(elements, found.cells, found.local, points[:, None], weights[:, None])


def _rule(
    elements: FiniteElements,
    cells: np.ndarray,
    local: np.ndarray,
    points: np.ndarray,
    weights: np.ndarray,
) -> Quadrature:
    """Return the rule of points (rows, points, axes), which are `local` (rows·points, axes)."""
    mesh, domain, table = elements.mesh, elements.domain, elements.element.tabulate(local)
    jacobians = mesh.map_each(local, cells.repeat(points.shape[1]))[1]
    if domain.has_symmetry_axis:  # where the strength is divided by the weight
        points[..., 0] = np.maximum(points[..., 0], 1e-14 * domain.intervals["x"].high)
    return Quadrature(
        axes=domain.axes,
        node_count=elements.node_count,
        mesh=mesh,
        reference=table.reshape(len(table), *weights.shape, -1).swapaxes(0, 1),
        cells=cells,
        sides=np.arange(len(cells)),
        nodes=elements.cell_nodes[cells],
        inverse_jacobians=left_inverse(jacobians).reshape(*points.shape, -1),
        weights=weights * np.abs(points[..., 0]) ** domain.radial_power,
        points=dict(zip(domain.axes, np.moveaxis(points, -1, 0), strict=True)),
        middles=points.mean(axis=1),
    )


@dataclass(frozen=True, eq=False)
class PlacedSupport:
    """A support, for one input at one time.

    Attributes:
        known: The numbers that its position depends on, by name.
        facets: Those of the mesh's boundary that are on its piece, if it has one.
        jumps: Level-set functions on whose zeros its strength may jump.
    """

    support: Support
    domain: Domain
    mesh: Mesh
    known: Mapping[str, Any] = field(default_factory=dict)
    facets: np.ndarray | None = None
    jumps: Sequence[Expr] = ()

    def _functions(self, expressions: Sequence[Expr]) -> Functions:
        def values(points: np.ndarray) -> np.ndarray:
            position = dict(zip(self.domain.axes, np.moveaxis(points, -1, 0), strict=True))
            evaluate = Evaluator({**self.known, **position})
            return np.stack([evaluate(each) + 0 * points[..., 0] for each in expressions], axis=-1)

        return values

    def slopes(self, points: np.ndarray) -> np.ndarray:
        """Return the levels' gradients (..., levels, axes) at points (..., axes)."""
        flat = self._functions(_gradients(self.support, self.domain.axes))(points)
        return flat.reshape(*points.shape[:-1], len(self.support.levels), points.shape[-1])

    def levels(self, points: np.ndarray) -> np.ndarray:
        """Return the levels (..., levels), of the source's image within any periodic span."""
        return self._functions(self.support.levels)(points + self._periods)

    @cached_property
    def _is_flat(self) -> bool:
        return _is_flat(self.support, self.domain.axes)

    @cached_property
    def _periods(self) -> np.ndarray:
        """The whole periods (axes,) by which a flat source lies beyond the box."""
        domain = self.domain
        if not (domain.periodic and self._is_flat):
            return np.zeros(len(domain.axes))
        centre = domain.bounds.mean(axis=1)
        offset = np.linalg.pinv(self.slopes(centre)) @ -self._functions(self.support.levels)(centre)
        wraps = np.isin(domain.axes, domain.periodic)
        return np.asarray(np.rint(offset / domain.lengths) * domain.lengths * wraps)

    @cached_property
    def _cells(self) -> Mesh:
        return self.mesh if self.facets is None else self.mesh.facet_mesh(self.facets)

    @cached_property
    def _traced(self) -> Simplices:
        """The support, moved off the facets to whichever side leaves most of it in the domain."""
        mesh, size = self._cells, max(self.domain.lengths)
        count, lattice = len(self.support.levels), 1 if self._is_flat else defaults.CURVED_LATTICE
        if is_point(self.support, self.domain):
            found = mesh.locate(_positions(self.support, self.domain, self.known, 1)[0])
            is_inside = found.distance <= defaults.OUTSIDE * size
            return Simplices(found.cells[is_inside], found.local[is_inside, None])
        corners = mesh.points[mesh.corners[:: 1 + len(mesh.cells) // 64]]
        steepness = np.nanmean(np.linalg.norm(self.slopes(corners), axis=-1), axis=(0, 1))
        extent = max(size, 0.1 * np.abs(self.domain.bounds).max())
        shifts = defaults.SHIFT * extent * steepness * np.sqrt([2, 3, 5])[:count]

        def shifted(signs: tuple[int, ...]) -> Simplices:
            return trace_zeros(mesh, lambda at: self.levels(at) + shifts * signs, lattice)

        tried = list(map(shifted, product((1, -1), repeat=count)))
        measures = [np.nansum(self._weighted(each, 2)[1]) for each in tried]
        if not self._is_flat and count < mesh.element.dimension:
            self._check_inside(measures)
        best = tried[int(np.argmax(np.greater(measures, (1 - 1e-4) * max(measures))))]
        return split_at(mesh, best, [self._functions([level]) for level in self.jumps])

    def _check_inside(self, measures: list[float]) -> None:
        if min(measures) < 0.98 * max(measures):
            raise InputError(
                f"{self.support} runs along a curved boundary, or its argument only touches zero. "
                "Write a source on a boundary as a flux under [boundary], and a point as "
                "delta(x - a)*delta(y - b)."
            )

    def _weighted(self, simplices: Simplices, degree: int) -> tuple[np.ndarray, np.ndarray]:
        if not len(simplices.cells):
            return np.zeros((0, 1, len(self.domain.axes))), np.zeros((0, 1))
        return delta_quadrature(self._cells, simplices, self.levels, self.slopes, degree)

    @property
    def vertices(self) -> np.ndarray:
        """The corners of its points, segments or triangles, (simplices, corners, axes)."""
        return self._traced.vertices(self._cells)

    def rule(self, elements: FiniteElements) -> Quadrature | None:
        """Return the rule for ∫f·Πδ on the mesh's elements. None if the support misses the mesh.

        Raises:
            InputError: If a level has no slope at its zeros.
        """
        mesh, domain = self.mesh, self.domain
        degree = (2 * elements.order + 1) if mesh.element.is_simplex else 3 * elements.order
        points, weights = self._weighted(self._traced, degree)
        if not (is_kept := ~(weights.sum(axis=1) <= 1e-9 * weights.max(initial=0))).any():
            return None
        points, weights, cells = points[is_kept], weights[is_kept], self._traced.cells[is_kept]
        self._check_regular(points, weights)
        if self.facets is not None:
            cells, sides = mesh.cell_and_side(self.facets[cells])
        flat, owners = points.reshape(-1, points.shape[2]), cells.repeat(points.shape[1])
        local = mesh.pair(flat, np.arange(len(flat)), owners).local
        rule = _rule(elements, cells, local, points, weights)
        if self.facets is None:
            return rule
        normals = np.einsum(
            "fd,fpda->afp", mesh.element.facet_normals[sides], rule.inverse_jacobians
        )
        normals /= np.linalg.norm(normals, axis=0)
        named = {normal(axis).name: n for axis, n in zip(domain.axes, normals, strict=True)}
        return replace(rule, points=rule.points | named)

    def _check_regular(self, points: np.ndarray, weights: np.ndarray) -> None:
        """Refuse a level that does not cross zero with a slope, as x^2 and abs(x) do not."""
        if self._is_flat and np.isfinite(weights).all():
            return
        step = 1e-6 * max(self.domain.lengths)
        for index, slope in enumerate(np.moveaxis(self.slopes(points), -2, 0)):
            size = np.linalg.norm(slope, axis=-1, keepdims=True)
            ahead, behind = (self.levels(points + s * slope / size) for s in (step, -step))
            rise = (ahead - behind)[..., index] / (2 * step * size[..., 0])
            if not (np.isfinite(weights).all() and np.mean(np.abs(rise - 1) < 0.1) > 0.9):
                raise InputError(
                    f"{self.support} has no meaning: each argument must cross zero with a slope. "
                    "For a point, write delta(x - a)*delta(y - b)."
                )
