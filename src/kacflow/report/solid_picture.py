"""A part's prediction, reference and difference, at its true shape and with a corner cut away."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from kacflow.report.panels import TITLES, Animation, add_colour_bar, colour_styles, plot_comparison
from kacflow.report.raster import camera, rasterise_triangles
from kacflow.report.solid import SolidAnimation

_PIXELS = 400
_MIN_CUT = 0.02  # of the part's length along an axis
# The edges that a plane crosses, as two triangles, by how many corners (1 to 3) are below it.
_CROSSED = np.array(
    [
        [[(0, 1), (0, 2), (0, 3)], [(0, 1), (0, 1), (0, 1)]],
        [[(0, 2), (0, 3), (1, 3)], [(0, 2), (1, 3), (1, 2)]],
        [[(0, 3), (1, 3), (2, 3)], [(0, 3), (0, 3), (0, 3)]],
    ]
)


def plot_views(
    panels: list[Axes], animation: Animation | SolidAnimation, field: int, name: str
) -> None:
    """Draw one field's prediction, reference and difference in three panels, on any domain."""
    if isinstance(animation, SolidAnimation):
        _plot_solid(panels, animation, field, name)
    else:
        plot_comparison(panels, animation, field, name)


def _plot_solid(panels: list[Axes], animation: SolidAnimation, field: int, name: str) -> None:
    """Draw the last snapshot in three panels. The cut goes through the reference's extreme."""
    solid, views = animation.solid, animation.views(field)[:, -1]
    domain, reference = solid.points.domain, np.nan_to_num(views[1])
    extreme = solid.nodes[np.abs(reference - np.median(reference)).argmax(), :2]
    (low, high), lengths = domain.bounds[:2].T, np.array(domain.lengths[:2])
    sides = np.where(extreme > (low + high) / 2, 1.0, -1.0)
    # Just off the node, so that no face of the part lies in the cut.
    cut = extreme - 1e-4 * sides * lengths
    table = np.column_stack([solid.nodes, views.T])
    parts = [table[solid.triangles]]
    is_cut = (np.minimum(cut - low, high - cut) > _MIN_CUT * lengths).all()
    if is_cut:
        parts += [section(table, solid.tetrahedra, axis, cut[axis]) for axis in (0, 1)]
    triangles = np.concatenate(parts)

    def is_removed(points: np.ndarray) -> np.ndarray:
        return np.asarray(((points[:, :2] - cut) * sides > 1e-6 * lengths).all(axis=1))

    view = camera((sides[0], sides[1], 1))
    raster = rasterise_triangles(triangles[..., :3], view, _PIXELS, is_removed if is_cut else None)
    when = "" if domain.steady else f", t = {animation.times[-1]:.4g}"
    for index, (colours, least, most) in enumerate(colour_styles(views)):
        panel, scale = panels[index], ScalarMappable(Normalize(least, most), colours)
        add_colour_bar(panel, scale)
        # It has no ticks, so it takes their room.
        left, bottom, width, height = panel.get_position().bounds
        panel.set_position((left - 0.2 * width, bottom, 1.24 * width, height))
        raster.show(panel, scale.to_rgba(raster.interpolate(triangles[..., 3 + index])))
        panel.set_title(f"{name}: {TITLES[index]}{when}")
    size = " × ".join(f"{length:.3g}" for length in domain.lengths)
    place = domain.names.reworded(f"x = {extreme[0]:.3g}, y = {extreme[1]:.3g}")
    note = f"Size {size}" + f"\nCut at {place}" * int(is_cut)
    panels[0].text(0.22, 0.02, note, size="small", va="top", transform=panels[0].transAxes)


def section(table: np.ndarray, tetrahedra: np.ndarray, axis: int, at: float) -> np.ndarray:
    """Return (triangles, 3, columns): where a plane across an axis meets the tetrahedra.

    `table` (nodes, columns) has the positions, and then any values to interpolate.
    """
    below = (table[:, axis] <= at)[tetrahedra].sum(axis=1)
    crossed, below = (each[(below > 0) & (below < 4)] for each in (tetrahedra, below))
    rising = np.take_along_axis(crossed, table[crossed, axis].argsort(axis=1), 1)
    edges = rising[np.arange(len(rising))[:, None, None, None], _CROSSED[below - 1]]
    start, end = table[edges[..., 0]], table[edges[..., 1]]
    shares = (at - start[..., axis]) / (end[..., axis] - start[..., axis])
    return np.asarray(start + shares[..., None] * (end - start)).reshape(-1, 3, table.shape[1])
