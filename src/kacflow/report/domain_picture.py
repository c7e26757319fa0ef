"""The picture that `check` draws: a domain's boundary by its conditions, and its regions."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kacflow.geometry.mesh import Mesh
from kacflow.report.panels import as_png, plain_text
from kacflow.report.raster import camera, rasterise_triangles
from kacflow.report.solid import simplices_of

_PIXELS = 560
_VIEWS = {"from above": (-1, -1, 1), "from below and behind": (1, 1, -1)}
_MAX_LABELS = 18
_UNNAMED = (0.85, 0.85, 0.85)


class Colouring(NamedTuple):
    """A label for each cell of a mesh."""

    title: str
    labels: Sequence[str]
    choices: np.ndarray  # (cells,): into the labels, or -1 for `otherwise`
    otherwise: str

    def colours(self) -> np.ndarray:
        """Return (labels + 1, 3). The last is for the cells that have no label."""
        palette = np.delete(colormaps["tab20"](np.r_[0:20:2, 1:20:2])[:, :3], [7, 17], axis=0)
        return np.vstack([palette[np.arange(len(self.labels)) % len(palette)], _UNNAMED])


def draw_domain(
    boundary: Mesh,
    conditions: Colouring,
    mesh: Mesh | None,
    regions: Colouring | None,
    axes: Sequence[str] = "xy",
) -> bytes:
    """Return a PNG. `conditions` label the cells of `boundary`, and `regions` those of `mesh`."""
    is_solid = boundary.points.shape[1] == 3
    rows = [conditions] + ([regions] if regions else [])
    figure = Figure(figsize=(14 if is_solid else 10, 4.4 * len(rows)))
    spacing = {"left": 0.06, "right": 0.99, "top": 0.93, "bottom": 0.08, "wspace": 0.08}
    panels = figure.subplots(len(rows), 2 + is_solid, squeeze=False, gridspec_kw=spacing)
    if is_solid:
        if mesh and regions:
            owners = mesh.cell_and_side(mesh.boundary_facets)[0]
            rows[1] = regions._replace(choices=regions.choices[owners])
        _plot_surfaces(panels, boundary, rows)
    else:
        _plot_plane(panels[0, 0], boundary, conditions)
        if mesh and regions:
            _plot_plane(panels[1, 0], mesh, regions)
        for panel in panels[:, 0]:
            panel.set(xlabel=axes[0], ylabel=axes[1])
    for panel, colouring in zip(panels[:, -1], rows, strict=True):
        _plot_legend(panel, colouring)
    return as_png(figure)


def _simplices(mesh: Mesh) -> np.ndarray:
    """Return (cells, simplices, corners, axes)."""
    return mesh.points[mesh.cells[:, simplices_of(mesh.element)]]


def _plot_surfaces(panels: np.ndarray, boundary: Mesh, rows: list[Colouring]) -> None:
    corners = _simplices(boundary)
    for column, (words, sides) in enumerate(_VIEWS.items()):
        raster = rasterise_triangles(corners.reshape(-1, 3, 3), camera(sides), _PIXELS)
        facets = raster.triangles // corners.shape[1]
        for panel, colouring in zip(panels[:, column], rows, strict=True):
            raster.show(panel, colouring.colours()[colouring.choices[facets]])
            panel.set_title(f"{colouring.title}, {words}")


def _plot_plane(panel: Axes, mesh: Mesh, colouring: Colouring) -> None:
    corners = _simplices(mesh)
    colours = colouring.colours()[colouring.choices].repeat(corners.shape[1], axis=0)
    shapes = list(corners.reshape(-1, *corners.shape[2:]))
    if mesh.element.dimension == 1:
        panel.add_collection(LineCollection(shapes, colors=colours, linewidths=3, capstyle="round"))
    else:
        panel.add_collection(PolyCollection(shapes, facecolors=colours, antialiaseds=False))
    panel.set(title=colouring.title, aspect="equal")
    panel.autoscale()


def _plot_legend(panel: Axes, colouring: Colouring) -> None:
    colours, labels = colouring.colours(), list(colouring.labels[:_MAX_LABELS])
    pairs = list(zip(colours, labels, strict=False))
    if (colouring.choices < 0).any():
        pairs.append((colours[-1], colouring.otherwise))
    handles = [
        Patch(color=colour, label=plain_text(textwrap.fill(label, 48, max_lines=3)))
        for colour, label in pairs
    ]
    more = len(colouring.labels) - len(labels)
    title = f"The colours repeat for {more} more" if more else None
    panel.legend(handles=handles, loc="center left", frameon=False, title=title)
    panel.set_axis_off()
