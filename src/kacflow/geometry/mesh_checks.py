"""Finding the faults of a mesh that would give a wrong answer, and saying where they are.

Cells that are the right way out, and that meet their neighbours from opposite sides, cover each
point as often as the boundary winds around it. So a point just outside a boundary facet is covered
only where bodies overlap, or touch without being joined. That test needs the boundary alone.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from kacflow.defaults import meshes as defaults
from kacflow.errors import InputError
from kacflow.geometry.mesh import Mesh, left_inverse
from kacflow.numerics.box_tree import BoxTree
from kacflow.numerics.reference_elements import SIMPLICES, ReferenceElement, reference_element

_CHUNK_JACOBIANS = 2**17
_CHUNK_RAYS = 2**12
_JOIN = (
    "Nothing would flow between them. Make them share their nodes (in Gmsh, by BooleanFragments "
    "or Coherence; in Abaqus, by merging the instances), or move them apart."
)


def describe_point(point: np.ndarray) -> str:
    """Return text such as "x = 1, y = 0.5"."""
    return ", ".join(f"{axis} = {value:.6g}" for axis, value in zip("xyz", point, strict=False))


def oriented(mesh: Mesh) -> tuple[Mesh, np.ndarray]:
    """Renumber the cells whose Jacobian is negative at the centre, and return which they were."""
    element = mesh.element
    is_mirrored = _shape_ratios(mesh, element.centre)[:, 0] < 0
    mirror = element.nodes_at(element.nodes[:, [1, 0, 2][: element.dimension]])
    cells = np.where(is_mirrored[:, None], mesh.cells[:, mirror], mesh.cells)
    return replace(mesh, cells=cells), is_mirrored


def check_mesh(mesh: Mesh, is_mirrored: np.ndarray, labels: np.ndarray, source: str) -> None:
    """Raise `InputError` at the first fault of an `oriented` mesh.

    `labels` (cells,) are the file's numbers for the cells, and `source` names the file.
    """
    checker = _Checker(mesh, labels, source)
    checker.check_shapes()
    checker.check_neighbours(is_mirrored)
    checker.check_bodies()


class _Skin(NamedTuple):
    """The boundary as straight simplices."""

    corners: np.ndarray  # (simplices, axes, axes)
    normals: np.ndarray  # (simplices, axes): outward, of length 1
    widths: np.ndarray  # (simplices,): the least height of each
    cells: np.ndarray  # (simplices,)


class _Checker:
    def __init__(self, mesh: Mesh, labels: np.ndarray, source: str) -> None:
        self.mesh, self.labels, self.source = mesh, labels, source
        facets = np.flatnonzero(mesh.opposite_facets > np.arange(len(mesh.opposite_facets)))
        self.facets = np.stack([facets, mesh.opposite_facets[facets]])  # (2, shared facets)
        self.neighbours = mesh.cell_and_side(self.facets)[0]

    def name(self, cell: int) -> str:
        centre = self.mesh.points[self.mesh.corners[cell]].mean(axis=0)
        return f"element {self.labels[cell]}, at {describe_point(centre)},"

    def refuse(self, cells: np.ndarray, fault: str, advice: str) -> None:
        """Raise if there are any such cells."""
        if count := len(np.unique(self.labels[cells])):
            others = f" So {'is 1 other' if count == 2 else f'are {count - 1} others'}."
            raise InputError(
                f"{self.source} is broken: {self.name(cells[0])} is {fault}."
                f"{others * (count > 1)} {advice}"
            )

    def check_shapes(self) -> None:
        mesh, element = self.mesh, self.mesh.element
        is_flat = _shape_ratios(mesh, element.centre)[:, 0] < defaults.FLAT_RATIO
        self.refuse(np.flatnonzero(is_flat), "flat", "Mesh that place again.")
        if mesh.order == 1 and element.is_simplex:
            return
        curved = np.flatnonzero(~mesh.is_affine)
        lattice = reference_element(mesh.cell_type, 2 * mesh.order).nodes
        ratios = _shape_ratios(replace(mesh, cells=mesh.cells[curved]), lattice)
        self.refuse(
            curved[ratios.min(axis=1) < -defaults.FLAT_RATIO],
            "inverted in part: its Jacobian changes sign",
            "Mesh that place more finely"
            + ", or set Mesh.HighOrderOptimize in Gmsh" * (mesh.order > 1)
            + ".",
        )

    def check_neighbours(self, is_mirrored: np.ndarray) -> None:
        mesh, pairs = self.mesh, self.neighbours
        keys = np.sort(mesh.facet_keys)
        if len(crowded := keys[2:][keys[2:] == keys[:-2]]):
            cells = mesh.cell_and_side(np.flatnonzero(mesh.facet_keys == crowded[0]))[0]
            raise self.overlap(cells[-1], "has a side that two others have too")
        turns = _facet_turns(mesh)[self.facets]
        is_folded = turns[0] == turns[1]
        differ = is_mirrored[pairs[0]] != is_mirrored[pairs[1]]
        # In the plane, the order of the nodes only says which way a surface faces.
        suspects = pairs[:, differ & (is_folded | (mesh.element.dimension == 3))].ravel()
        is_odd = is_mirrored != (is_mirrored.mean() > 0.5)
        self.refuse(
            suspects[is_odd[suspects]],
            "inverted",
            "Its nodes are in the wrong order, or one has moved through the opposite side.",
        )
        if is_folded.any():
            first, second = pairs[:, is_folded.argmax()]
            raise self.overlap(first, f"lies on element {self.labels[second]}")

    def overlap(self, cell: int, fault: str) -> InputError:
        return InputError(f"{self.source} is broken: its cells overlap: {self.name(cell)} {fault}.")

    def check_bodies(self) -> None:
        mesh, skin, bodies = self.mesh, _skin(self.mesh), self.mesh.bodies
        size = float(np.linalg.norm(np.ptp(skin.corners, axis=(0, 1))))
        searches = [(defaults.GAP_WITHIN_BODY, None)]
        for share, owners in searches + [(defaults.GAP_BETWEEN_BODIES, bodies)] * bool(
            bodies.any()
        ):
            gaps = np.minimum(share * size, defaults.GAP_OF_FACET * skin.widths)
            covered = np.flatnonzero(_windings(skin, gaps, owners) > 0)
            if len(covered):
                raise self.explain(skin, covered, gaps)
        body_at = np.empty(len(mesh.points), int)
        body_at[mesh.corners] = bodies[:, None]
        if len(shared := mesh.corners[body_at[mesh.corners] != bodies[:, None]]):
            raise InputError(
                f"{self.source} has bodies that only seem to touch: they share a node at "
                f"{describe_point(mesh.points[shared[0]])}, but no side. {_JOIN}"
            )

    def explain(self, skin: _Skin, covered: np.ndarray, gaps: np.ndarray) -> InputError:
        """Say why there is a cell just outside these simplices of the skin."""
        covered = covered[:: 1 + len(covered) // _CHUNK_RAYS]
        axes, centres = skin.normals.shape[1], skin.corners[covered].mean(axis=1)
        points = skin.corners.reshape(-1, axes)
        surface = Mesh(SIMPLICES[axes - 1], 1, points, np.arange(len(points)).reshape(-1, axes))
        near = surface.cells_near(centres, float(gaps[covered].max()))
        own = covered[near.rows]
        is_facing = (skin.normals[own] * skin.normals[near.cells]).sum(axis=1) < -0.9
        is_facing &= (near.distance <= gaps[own]) & (skin.cells[own] != skin.cells[near.cells])
        if not is_facing.any():
            return self.overlap(
                skin.cells[covered[0]],
                "is inside other cells. Cut the bodies by each other before meshing (in Gmsh, by "
                "BooleanFragments)",
            )
        pair = is_facing.argmax()
        first, second, gap = own[pair], near.cells[pair], near.distance[pair]
        apart = KDTree(skin.corners[second]).query(skin.corners[first])[0]
        if gap > defaults.FLAT_RATIO * skin.widths[first]:
            fault = f"are {gap:.2g} apart"
        elif apart.max() <= gaps[first]:
            fault = "have nodes in the same places, which are not merged"
        else:
            fault = "have sides that lie on each other and do not match, as at a hanging node"
        return InputError(
            f"{self.source} has bodies that only seem to touch: at "
            f"{describe_point(centres[near.rows[pair]])}, elements {self.labels[skin.cells[first]]}"
            f" and {self.labels[skin.cells[second]]} {fault}. {_JOIN}"
        )


def _shape_ratios(mesh: Mesh, local: np.ndarray) -> np.ndarray:
    """Return (cells, points): about the height over the width, with the Jacobian's sign."""
    ratios, step = np.empty((len(mesh.cells), len(local))), 1 + _CHUNK_JACOBIANS // len(local)
    for start in range(0, len(ratios), step):
        rows = np.ascontiguousarray(mesh.jacobians(local, np.s_[start : start + step]).T)
        if len(rows) == 2:
            minors = np.array([[rows[1, 1], -rows[1, 0]]])
        else:
            minors = np.array([np.cross(rows[i - 2], rows[i - 1], axis=0) for i in range(3)])
        sizes = np.sqrt((rows**2).sum(axis=(0, 1)) * (minors**2).sum(axis=(0, 1)))
        determinants = (rows[0] * minors[0]).sum(axis=0)
        ratios[start : start + step] = (determinants / np.where(sizes > 0, sizes, 1)).T
    return ratios


def _normals(corners: np.ndarray) -> np.ndarray:
    """Return (..., axes) for simplices (..., axes, axes), as long as their edges' product."""
    edges = corners[..., 1:, :] - corners[..., :1, :]
    if corners.shape[-1] == 2:
        return np.asarray(edges[..., 0, ::-1] * (1, -1))
    return np.cross(edges[..., 0, :], edges[..., 1, :])


def _outward(element: ReferenceElement) -> np.ndarray:
    """Return (sides,): 1 where the first corners of a side give the outward normal, or else -1."""
    corners = element.linear.nodes[element.facet_corners[:, : element.dimension]]
    return np.asarray(np.sign((_normals(corners) * (corners[:, 0] - element.centre)).sum(axis=1)))


def _facet_turns(mesh: Mesh) -> np.ndarray:
    """Return (facets,): whether the corners' numbers rise when one goes round from outside."""
    turns = []
    for side, sign in zip(mesh.element.facet_corners, _outward(mesh.element), strict=True):
        ring = mesh.cells[:, side[[0, 1, 3, 2]] if len(side) == 4 else side]
        if len(side) == 2:
            rises = ring[:, 0] < ring[:, 1]
        else:
            rows, lowest = np.arange(len(ring)), ring.argmin(axis=1)
            rises = ring[rows, lowest + 1 - len(side)] < ring[rows, lowest - 1]
        turns.append(rises == (sign > 0))
    return np.stack(turns, axis=1).ravel()


def _skin(mesh: Mesh) -> _Skin:
    cells, sides = mesh.cell_and_side(mesh.boundary_facets)
    pieces = mesh.element.facet.linear_cells
    if pieces.shape[1] == 4:
        pieces = pieces[:, [[0, 1, 2], [3, 2, 1]]].reshape(-1, 3)
    nodes = mesh.facet_mesh(mesh.boundary_facets).cells[:, pieces]
    corners = mesh.points[nodes.reshape(-1, pieces.shape[1])]
    normals = _normals(corners) * _outward(mesh.element)[sides].repeat(len(pieces))[:, None]
    sizes = np.linalg.norm(normals, axis=1)
    longest = np.linalg.norm(corners - np.roll(corners, 1, axis=1), axis=2).max(axis=1)
    widths = sizes / longest if corners.shape[1] == 3 else sizes
    normals /= np.where(sizes > 0, sizes, 1)[:, None]
    return _Skin(corners, normals, widths, cells.repeat(len(pieces)))


def _windings(skin: _Skin, gaps: np.ndarray, bodies: np.ndarray | None) -> np.ndarray:
    """Return (simplices,): how many cells cover the point that is `gaps` outside each.

    With the `bodies` of the cells, only those of other bodies count.
    """
    axes = skin.normals.shape[1]
    # Rays run along the last axis of a frame with which no edge of a real mesh lines up.
    frame = np.linalg.qr(np.sin(np.arange(1, axes**2 + 1) ** 2).reshape(axes, axes))[0]
    corners, normals = (skin.corners - skin.corners[0, 0]) @ frame, skin.normals @ frame
    starts = corners.mean(axis=1) + gaps[:, None] * normals
    edges, shadows = corners[:, 1:] - corners[:, :1], corners[..., :-1]
    inverses = left_inverse(edges[..., :-1].mT)
    tree, windings = BoxTree(shadows.min(axis=1), shadows.max(axis=1)), np.zeros(len(starts))
    for first in range(0, len(starts), _CHUNK_RAYS):
        rays, hits = tree.query(starts[first : first + _CHUNK_RAYS, :-1], 0)
        offsets = starts[first + rays] - corners[hits, 0]
        local = np.einsum("pda,pa->pd", inverses[hits], offsets[:, :-1])
        crosses = (local.min(axis=1) >= 0) & (local.sum(axis=1) <= 1)
        crosses &= (local * edges[hits, :, -1]).sum(axis=1) > offsets[:, -1]
        if bodies is not None:
            crosses &= bodies[skin.cells[first + rays]] != bodies[skin.cells[hits]]
        np.add.at(windings, first + rays[crosses], np.sign(normals[hits[crosses], -1]))
    return windings
