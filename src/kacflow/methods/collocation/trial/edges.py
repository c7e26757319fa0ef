"""The re-entrant edges of a 3D part, along which a solution's gradient is unbounded."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kacflow.defaults import collocation as defaults
from kacflow.geometry.part import Part

_STATIONS = 40  # along an edge's line, at which its surroundings are probed
_DIGITS = 6  # of the part's size, to which two edges' lines must agree to be one


class Edge(NamedTuple):
    """A line on which two faces meet at an inner angle well over 180°."""

    origin: np.ndarray  # (3,)
    frame: np.ndarray  # (3, 3): unit vectors out of the part, across that, and along the line
    angle: float  # between the faces, through the part
    faces: np.ndarray  # (2, 3): a point on each
    straight_length: float  # of the part's edge on this line; a curved edge has none

    def clearance(self, part: Part) -> float:
        """Return how far the half-plane that leaves the whole line outwards misses the part."""
        outward, _, along = self.frame
        extent = (part.surface.points - self.origin) @ along
        stations = extent.min() + np.ptp(extent) * (np.arange(_STATIONS) + 0.5) / _STATIONS
        steps = np.ptp(part.mesh.bounds, axis=1).max() * np.geomspace(1e-3, 2, 200)
        probes = self.origin + steps[:, None, None] * outward + stations[:, None] * along
        blocked = part.contains(probes.reshape(-1, 3)).reshape(len(steps), -1).max(axis=1)
        return 0.0 if blocked[0] else float(steps[blocked.argmax() if blocked.any() else -1])


@lru_cache(maxsize=4)
def reentrant_edges(part: Part) -> list[Edge]:
    """Return one edge for each line, with the longest first."""
    surface, element = part.surface, part.surface.element
    sides = np.flatnonzero(surface.opposite_facets > np.arange(surface.opposite_facets.size))
    facets, which = surface.cell_and_side(np.stack([sides, surface.opposite_facets[sides]]))
    local = element.on_facets(element.facet.centre)[which, 0]
    normals = np.stack(list(map(part.facet_normals, local, facets)))
    middles, jacobians = surface.map_each(local[0], facets[0])
    into_first = np.einsum("pad,pd->pa", jacobians, element.centre - local[0])
    turn = np.arccos(np.sum(normals[0] * normals[1], axis=1).clip(-1, 1))
    angles = np.pi + turn * np.sign(np.sum(into_first * normals[1], axis=1))
    ends = surface.points[surface.cells[facets[0, :, None], element.facet_corners[which[0]]]]
    size, lines = np.ptp(part.mesh.bounds, axis=1).max(), dict[bytes, Edge]()
    for index in np.flatnonzero(angles > np.radians(defaults.MIN_EDGE_ANGLE)):
        (first, last), outward = ends[index], normals[:, index].sum(axis=0)
        length = float(np.linalg.norm(last - first))
        along, outward = (last - first) / length, outward / (np.linalg.norm(outward) + 1e-300)
        is_straight = np.linalg.norm(middles[index] - (first + last) / 2) < 10.0**-_DIGITS * length
        foot = (first - (first @ along) * along) / size
        key = (np.r_[foot, outward, np.outer(along, along).ravel()].round(_DIGITS) + 0).tobytes()
        lines[key] = Edge(
            first,
            np.array([outward, np.cross(along, outward), along]),
            float(angles[index]),
            surface.map(element.centre, facets[:, index])[:, 0],
            length * bool(is_straight) + (lines[key].straight_length if key in lines else 0),
        )
    return sorted(lines.values(), key=lambda edge: -edge.straight_length)
