"""The panels that every picture has: prediction, reference and their difference."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from kacflow.problem.domain import Domain
from kacflow.problem.hidden import as_stated
from kacflow.problem.outputs import varies_in_space
from kacflow.problem.problem import Problem
from kacflow.spaces.points import Points, inside_region

TITLES = ("prediction", "reference", "difference")
_PIXELS = {1: 600, 2: 112, 3: 32}  # along each side of a square, by the number of axes
_REGION_PIXELS = 200  # the same for a plane shape, whose holes must show
# A plane domain is drawn at its true shape, unless it is so many times longer than it is wide.
MAX_ASPECT_RATIO = 16
_WIDE_ASPECT_RATIO = 2  # from which a colour bar goes under its image
_SNAPSHOTS_ON_A_LINE = 4
# Pages store values as 16-bit levels, and this last level marks a point with no value.
_MISSING = 2**16 - 1


@dataclass(frozen=True, eq=False)
class Animation:
    """Snapshots of a prediction and its reference, on a grid of pixels.

    Both have shape (times, quantities, *pixels), and are NaN outside the domain. The quantities
    are the first of `shown_names`. `outline` has the lines (points, 2) around a plane shape.
    """

    title: str
    pixels: Points
    times: np.ndarray
    prediction: np.ndarray
    reference: np.ndarray
    outline: Sequence[np.ndarray] = ()

    def views(self, field: int) -> tuple[np.ndarray, str]:
        """Return one field's prediction, reference and difference, (3, times, *pixels).

        A domain with three axes is cut at the z where the last reference snapshot varies most.
        The text that comes with the views names that plane for a title, and is otherwise empty.
        """
        pair = self.prediction[:, field], self.reference[:, field]
        views = np.array([*pair, pair[0] - pair[1]])
        views[~(np.abs(views) < 1e100)] = np.nan
        if len(self.pixels.shape) < 3:
            return views, ""
        plane = int(views[1, -1].std(axis=(0, 1)).argmax())
        name = self.pixels.domain.names.name_of("z")
        return views[..., plane], f", {name} = {self.pixels.coordinates['z'][plane]:.3g}"


def shown_names(problem: Problem) -> list[str]:
    """Return the names of the fields, and of the outputs that are functions of position."""
    problem = as_stated(problem)
    outputs = {} if problem.domain.is_hypercube else problem.outputs
    return [*problem.fields, *(n for n, e in outputs.items() if varies_in_space(e, problem.domain))]


def pixel_grid(domain: Domain, is_shaped: bool = False) -> Points:
    """Return the centres of the pixels that cover a domain's bounding box.

    They are square, and finer, on a plane shape or if it `is_shaped`.
    """
    counts = np.full(len(domain.axes), _PIXELS[len(domain.axes)])
    if len(domain.axes) == 2 and (domain.region or is_shaped):
        ratio = np.clip(
            domain.lengths[0] / domain.lengths[1], 1 / MAX_ASPECT_RATIO, MAX_ASPECT_RATIO
        )
        counts = np.rint(_REGION_PIXELS * ratio ** np.array([0.5, -0.5])).astype(int)
    spans = zip(domain.intervals.items(), counts, strict=True)
    return Points(domain, {a: s.low + s.length * (np.arange(n) + 0.5) / n for (a, s), n in spans})


def rasterise(function: Callable[[Points], np.ndarray], pixels: Points) -> np.ndarray:
    """Evaluate a function of scattered points at the pixels that lie in the domain.

    The function returns (times, fields, points). The result is (times, fields, *pixels), and NaN
    outside the domain.
    """
    within = inside_region(pixels)
    values = function(Points.from_array(pixels.domain, pixels.to_array()[within]))
    image = np.full((*values.shape[:2], len(within)), np.nan)
    image[..., within] = values
    return image.reshape(*values.shape[:2], *pixels.shape)


def snapshot_indices(count: int, at_most: int) -> np.ndarray:
    """Return evenly spread indices among `count` snapshots, from the first to the last."""
    return np.unique(np.linspace(0, count - 1, at_most).round().astype(int))


def finite_range(values: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest finite value, or (0, 1) if there is none."""
    finite = values[np.isfinite(values)]
    return (finite.min(), finite.max()) if finite.size else (0, 1)


def colour_styles(views: np.ndarray) -> list[tuple[str, float, float]]:
    """Return a colour map and its ends for a prediction, its reference and their difference."""
    shared = ("viridis", *finite_range(views[1]))
    largest = np.abs(np.nan_to_num(views[2])).max()
    return [shared, shared, ("RdBu_r", -largest, largest)]


def quantise(values: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Return little-endian 16-bit levels. `ranges` (..., 2) go with the values' leading axes."""
    over_points = (..., *[None] * (values.ndim - ranges.ndim + 1))
    lows, widths = ranges[..., 0][over_points], np.ptp(ranges, axis=-1)[over_points]
    levels = np.clip((values - lows) / (widths + 1e-300), 0, 1) * (_MISSING - 1)
    return np.nan_to_num(levels.round(), nan=_MISSING).astype("<u2")


def plain_text(text: str) -> str:
    """Return a user's text as a label that Matplotlib neither hides for a "_" nor typesets."""
    return " " + text.replace("$", r"\$")


def new_figure(rows: int, title: str) -> tuple[Figure, np.ndarray]:
    """Return a titled figure and its panels, (rows, 4)."""
    figure = Figure(figsize=(15, 0.5 + 3.3 * rows))
    spacing = {"left": 0.055, "right": 0.99, "wspace": 0.36, "hspace": 0.4}
    heights = {"top": 1 - 0.7 / figure.get_figheight(), "bottom": 0.55 / figure.get_figheight()}
    figure.suptitle(title, y=1 - 0.1 / figure.get_figheight())
    return figure, figure.subplots(rows, 4, squeeze=False, gridspec_kw=spacing | heights)


def add_colour_bar(panel: Axes, colours: ScalarMappable, below: bool = False) -> None:
    """Add a colour bar within a panel's own room, so that it covers no label of any panel."""
    left, bottom, width, height = panel.get_position(original=True).bounds
    if below:
        panel.set_position((left, bottom + 0.35 * height, width, 0.65 * height))
        room = left, bottom + 0.08 * height, width, 0.05 * height
    else:
        panel.set_position((left, bottom, 0.76 * width, height))
        room = left + 0.83 * width, bottom + 0.08 * height, 0.04 * width, 0.76 * height
    side: Any = "horizontal" if below else "vertical"
    bar = panel.figure.colorbar(colours, cax=panel.figure.add_axes(room), orientation=side)
    bar.ax.locator_params(nbins=4 if below else 6)
    bar.ax.yaxis.set_offset_position("left")
    bar.formatter.set_powerlimits((-2, 4))  # type: ignore[attr-defined]


def finish_error_panel(panel: Axes, title: str, along: str) -> None:
    """Give a panel of errors a logarithmic axis, with room under them for the legend."""
    panel.set(title=title, xlabel=along, yscale="log")
    low, high = np.log10(panel.get_ylim())
    # Over two decades, the labels are powers of ten, which are short.
    panel.set_ylim(10 ** min(low - 0.45 * (high - low), high - 2.1), 10**high)
    panel.legend(fontsize="small", loc="lower right", markerscale=2)


def as_png(figure: Figure) -> bytes:
    """Return the contents of a figure's PNG file."""
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=100)
    return stream.getvalue()


def plot_comparison(panels: list[Axes], animation: Animation, field: int, name: str) -> None:
    """Draw one field's prediction, reference and difference in three panels.

    A domain with one axis shows a few snapshots as curves. Any other shows the last as an image.
    """
    if len(animation.pixels.shape) > 1:
        _plot_images(panels, animation, field, name)
        return
    shown = snapshot_indices(len(animation.times), _SNAPSHOTS_ON_A_LINE)
    views, _ = animation.views(field)
    _plot_lines(panels, animation.pixels, animation.times[shown], views[:, shown], name)


def _plot_lines(
    panels: list[Axes], pixels: Points, times: np.ndarray, views: np.ndarray, name: str
) -> None:
    ((axis, points),) = pixels.coordinates.items()
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(times)))
    for panel, title, view in zip(panels, TITLES, views, strict=True):
        for time, values, colour in zip(times, view, colours, strict=True):
            panel.plot(points, values, color=colour, linewidth=1.3, label=f"t = {time:.4g}")
        panel.set(title=f"{name}: {title}", xlabel=pixels.domain.names.name_of(axis))
    panels[0].set_ylim(panels[1].get_ylim())
    if not pixels.domain.steady:
        panels[0].legend(fontsize="small")
    panels[2].ticklabel_format(axis="y", scilimits=(-2, 3))


def _plot_images(panels: list[Axes], animation: Animation, field: int, name: str) -> None:
    domain = animation.pixels.domain
    views, cut = animation.views(field)
    planes = views[:, -1]
    where = ("" if domain.steady else f", t = {animation.times[-1]:.4g}") + cut
    (left, bottom), (width, height) = domain.origins[:2], domain.lengths[:2]
    styles = colour_styles(planes)
    extent = (left, left + width, bottom, bottom + height)
    for panel, title, plane, (colours, low, high) in zip(
        panels, TITLES, planes, styles, strict=True
    ):
        image = panel.imshow(plane.T, colours, vmin=low, vmax=high, origin="lower", extent=extent)
        is_true = 1 / MAX_ASPECT_RATIO <= width / height <= MAX_ASPECT_RATIO
        panel.set_aspect("equal" if is_true else "auto")
        curves = [curve.points for curve in domain.region.curves] if domain.region else []
        panel.add_collection(
            LineCollection([*curves, *animation.outline], colors="0.2", linewidths=0.8), False
        )
        add_colour_bar(panel, image, below=is_true and width / height > _WIDE_ASPECT_RATIO)
        across, up = map(domain.names.name_of, domain.axes[:2])
        panel.set(title=f"{name}: {title}{where}", xlabel=across, ylabel=up)
        panel.locator_params(nbins=3)
        if is_true and height / width > _WIDE_ASPECT_RATIO:  # it has room for only one label
            panel.set_xticks([middle := left + width / 2], [f"{middle:.3g}"])
