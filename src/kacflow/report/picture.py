"""A run's picture: prediction, reference, their difference, and error against time."""

import io
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kacflow.accuracy.reference import Comparison
from kacflow.problem.problem import Problem
from kacflow.space.base import Space
from kacflow.space.choice import space_of
from kacflow.space.points import Points, inside

_TITLES = ("prediction", "reference", "difference")
_PIXELS = {1: 800, 2: 160, 3: 48}


@dataclass(frozen=True, eq=False)
class Example:
    """One held-out input. Values are (times, fields, *shape), and errors (times, fields)."""

    times: np.ndarray
    prediction: np.ndarray
    reference: np.ndarray
    error: np.ndarray
    stated: np.ndarray


def draw(problem: Problem, example: Example, comparison: Comparison) -> bytes:
    """A PNG with one row for each field."""
    rows, axes, space = len(problem.fields), len(problem.domain.axes), space_of(problem)
    centres = (np.arange(_PIXELS[axes]) + 0.5) / _PIXELS[axes]
    pixels = Points(
        space.domain, {a: s.low + s.length * centres for a, s in space.domain.space.items()}
    )
    frames = (
        np.linspace(0, len(example.times) - 1, 4).round().astype(int)
        if axes == 1
        else np.array([-1])
    )
    prediction, reference = _at_pixels(
        space, [example.prediction[frames], example.reference[frames]], pixels
    )
    figure = Figure(figsize=(15, 0.5 + 3.3 * rows))
    spacing = {"left": 0.055, "right": 0.99, "wspace": 0.36, "hspace": 0.4}
    heights = {"top": 1 - 0.7 / figure.get_figheight(), "bottom": 0.55 / figure.get_figheight()}
    panels = figure.subplots(rows, 4, squeeze=False, gridspec_kw=spacing | heights)
    for index, (name, row) in enumerate(zip(problem.fields, panels, strict=True)):
        views = tuple(view[:, index] for view in (prediction, reference, prediction - reference))
        (_lines if axes == 1 else _images)(row[:3], pixels, example.times[frames], views, name)
        _errors(row[3], example, comparison, index, name)
    figure.suptitle(
        f"The input of median error, among {len(comparison.error)} that training never saw",
        y=1 - 0.1 / figure.get_figheight(),
    )
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=100)
    return stream.getvalue()


def _at_pixels(space: Space, functions: list[np.ndarray], pixels: Points) -> list[np.ndarray]:
    """NaN outside the domain."""
    if space.domain.region is None:
        return [space.at(values, pixels) for values in functions]
    within = inside(pixels)
    shown, images = Points.from_list(space.domain, pixels.listed()[within]), []
    for values in functions:
        image = np.full((*values.shape[:2], len(within)), np.nan)
        image[..., within] = space.at(values, shown)
        images.append(image.reshape(*values.shape[:2], *pixels.shape))
    return images


def _lines(
    panels: list[Axes], pixels: Points, times: np.ndarray, views: tuple[np.ndarray, ...], name: str
) -> None:
    ((axis, points),) = pixels.coordinates.items()
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(times)))
    for panel, title, view in zip(panels, _TITLES, views, strict=True):
        for time, values, colour in zip(times, view, colours, strict=True):
            panel.plot(points, values, color=colour, linewidth=1.3, label=f"t = {time:.4g}")
        panel.set(title=f"{name}: {title}", xlabel=axis)
    panels[0].set_ylim(panels[1].get_ylim())
    panels[0].legend(fontsize="small")
    panels[2].ticklabel_format(axis="y", scilimits=(-2, 3))


def _images(
    panels: list[Axes], pixels: Points, times: np.ndarray, views: tuple[np.ndarray, ...], name: str
) -> None:
    domain, planes, where = pixels.domain, [view[-1] for view in views], f"t = {times[-1]:.4g}"
    if len(domain.axes) == 3:
        liveliest = int(planes[1].std(axis=(0, 1)).argmax())
        planes = [plane[..., liveliest] for plane in planes]
        where += f", z = {pixels.coordinates['z'][liveliest]:.3g}"
    (left, bottom), (width, height) = domain.origins[:2], domain.lengths[:2]
    field, gap = (
        ("viridis", np.nanmin(planes[1]), np.nanmax(planes[1])),
        np.abs(np.nan_to_num(planes[2])).max(),
    )
    styles, extent = (
        (field, field, ("RdBu_r", -gap, gap)),
        (left, left + width, bottom, bottom + height),
    )
    for panel, title, plane, (colours, low, high) in zip(
        panels, _TITLES, planes, styles, strict=True
    ):
        image = panel.imshow(plane.T, colours, vmin=low, vmax=high, origin="lower", extent=extent)
        panel.set_aspect("equal" if 0.2 <= width / height <= 5 else "auto")
        for curve in domain.region.curves if domain.region else ():
            panel.plot(*curve.points.T, color="0.2", linewidth=0.8, clip_on=False)
        panel.figure.colorbar(image, ax=panel, pad=0.02)
        panel.set(title=f"{name}: {title}, {where}", xlabel=domain.axes[0], ylabel=domain.axes[1])


def _errors(panel: Axes, example: Example, comparison: Comparison, index: int, name: str) -> None:
    tiny = 1e-9 * comparison.typical_variation()[index]
    others = comparison.times.ravel(), comparison.error[..., index].ravel() + tiny
    panel.plot(*others, ".", color="0.75", markersize=2, label="measured, all inputs")
    panel.plot(
        example.times, example.error[:, index] + tiny, color="C0", label="measured, this input"
    )
    panel.plot(
        example.times, example.stated[:, index], "--", color="C3", label="stated, this input"
    )
    panel.set(title=f"{name}: root mean square error", xlabel="t", yscale="log")
    panel.legend(fontsize="small")
