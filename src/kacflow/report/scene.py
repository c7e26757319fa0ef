"""The points at which a page evaluates a model, and how they are joined to draw it."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kacflow.defaults import sliders as defaults
from kacflow.problem.problem import Problem
from kacflow.report.packing import pack, pack_whole
from kacflow.report.solid import grid_solid, simplices_of, solid_of
from kacflow.report.viewer import encode_solid
from kacflow.spaces.field import Space
from kacflow.spaces.points import Points


@dataclass(frozen=True, eq=False)
class Scene:
    """Points, and as plain data any `triangles` of a plane mesh or the `solid` of a part.

    With neither, they are a plane grid, or in order along a curve. Where the shape is an input,
    they are on the reference shape.
    """

    points: Points
    cells: dict[str, Any] = field(default_factory=dict)

    def encode(self) -> dict[str, Any]:
        """Return it as the plain data that plots.js draws."""
        domain, lines = self.points.domain, list(self.points.coordinates.values())
        if domain.is_hypercube:
            diagonal = {"axes": ["x"], "title": "every x[i], along the diagonal"}
            return diagonal | {"bounds": [domain.side], "lines": [pack(lines[0])]}
        bounds = [[span.low, span.high] for span in domain.intervals.values()]
        return self.cells | {
            "axes": list(map(domain.names.name_of, domain.axes)),
            "bounds": domain.deformation.bounds.tolist() if domain.deformation else bounds,
            "lines": None if domain.deformation else list(map(pack, lines)),
            "is_grid": not self.points.scattered,
        }


def scene_of(problem: Problem, space: Space) -> Scene:
    """Return a scene that shows what a field in this space can hold."""
    domain, nodes = problem.domain, space.points
    if len(domain.axes) == 1 or not nodes.scattered:
        lines = {
            axis: _drawn_line(np.union1d(line, [span.low, span.high]), len(domain.axes))
            for (axis, span), line in zip(
                domain.intervals.items(), nodes.coordinates.values(), strict=True
            )
        }
        grid = Points(domain, lines, nodes.scattered)
        return Scene(grid, {"solid": encode_solid(grid_solid(grid))} if len(lines) == 3 else {})
    if len(domain.axes) == 3:
        solid = solid_of(problem, defaults.MAX_TETRAHEDRA)
        return Scene(solid.points, {"solid": encode_solid(solid)})
    elements = space.discretisation.elements(space.shape)
    if elements.node_count > defaults.MAX_PLANE_NODES:
        elements = elements.of_order(1)
        nodes = Points.from_array(domain, elements.nodes)
    triangles = elements.cell_nodes[:, simplices_of(elements.element)]
    return Scene(nodes, {"triangles": pack_whole(triangles)})


def _drawn_line(line: np.ndarray, axes: int) -> np.ndarray:
    """Divide each gap evenly, or take fewer points, so that a graded mesh stays graded."""
    (fewest, most), gaps = defaults.GRID_GAPS[axes], len(line) - 1
    count = min(gaps * math.ceil(fewest / gaps), most)
    return np.interp(np.linspace(0, gaps, count + 1), np.arange(gaps + 1), line)
