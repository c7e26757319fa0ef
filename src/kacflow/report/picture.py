"""A run's picture: prediction, reference, their difference, and error against time."""

import io
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kacflow.accuracy.reference import Comparison
from kacflow.problem.problem import Problem
from kacflow.space import fourier
from kacflow.space.grid import Grid, largest

_TITLES = ("prediction", "reference", "difference")


@dataclass(frozen=True, eq=False)
class Example:
    """One held-out input. Values are (times, fields, *grid), and errors (times, fields)."""

    times: np.ndarray
    prediction: np.ndarray
    reference: np.ndarray
    error: np.ndarray
    stated: np.ndarray


def draw(problem: Problem, example: Example, comparison: Comparison) -> bytes:
    """A PNG with one row for each field."""
    rows, dimensions = len(problem.fields), len(problem.domain.axes)
    shape = largest(
        example.reference.shape[2:], ({1: 512, 2: 128, 3: 48}[dimensions],) * dimensions
    )
    grid = Grid.on(problem.domain, shape)
    shown = [0, *np.linspace(0, len(example.times) - 1, 4).round().astype(int)[1:]]
    frames = shown if dimensions == 1 else [-1]
    figure = Figure(figsize=(15, 0.5 + 3.3 * rows))
    spacing = {"left": 0.055, "right": 0.99, "wspace": 0.36, "hspace": 0.4}
    heights = {"top": 1 - 0.7 / figure.get_figheight(), "bottom": 0.55 / figure.get_figheight()}
    panels = figure.subplots(rows, 4, squeeze=False, gridspec_kw=spacing | heights)
    for index, (name, row) in enumerate(zip(problem.fields, panels, strict=True)):
        prediction, reference = (
            fourier.resize(values[frames, index], shape)
            for values in (example.prediction, example.reference)
        )
        views = (prediction, reference, prediction - reference)
        (_lines if dimensions == 1 else _images)(row[:3], grid, example.times[frames], views, name)
        _errors(row[3], example, comparison, index, name)
    figure.suptitle(
        f"The input of median error, among {len(comparison.error)} that training never saw",
        y=1 - 0.1 / figure.get_figheight(),
    )
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=100)
    return stream.getvalue()


def _lines(
    panels: list[Axes], grid: Grid, times: np.ndarray, views: tuple[np.ndarray, ...], name: str
) -> None:
    ((axis, points),) = grid.coordinates().items()
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(times)))
    for panel, title, view in zip(panels, _TITLES, views, strict=True):
        for time, values, colour in zip(times, view, colours, strict=True):
            panel.plot(points, values, color=colour, linewidth=1.3, label=f"t = {time:.2g}")
        panel.set(title=f"{name}: {title}", xlabel=axis)
    panels[0].set_ylim(panels[1].get_ylim())
    panels[0].legend(fontsize="small", loc="upper right")
    panels[2].ticklabel_format(axis="y", scilimits=(-2, 3))


def _images(
    panels: list[Axes], grid: Grid, times: np.ndarray, views: tuple[np.ndarray, ...], name: str
) -> None:
    planes, where = [view[-1] for view in views], f"t = {times[-1]:.3g}"
    if len(grid.shape) == 3:
        liveliest = int(planes[1].std(axis=(0, 1)).argmax())
        planes = [plane[..., liveliest] for plane in planes]
        where += f", {grid.axes[2]} = {grid.coordinates()[grid.axes[2]][liveliest]:.3g}"
    (left, bottom), (width, height) = grid.origins[:2], grid.lengths[:2]
    field, gap = ("viridis", planes[1].min(), planes[1].max()), np.abs(planes[2]).max()
    styles = (field, field, ("RdBu_r", -gap, gap))
    for panel, title, plane, (colours, low, high) in zip(
        panels, _TITLES, planes, styles, strict=True
    ):
        extent = (left, left + width, bottom, bottom + height)
        image = panel.imshow(
            plane.T, colours, vmin=low, vmax=high, origin="lower", extent=extent, aspect="auto"
        )
        panel.figure.colorbar(image, ax=panel, pad=0.02)
        panel.set(title=f"{name}: {title}, {where}", xlabel=grid.axes[0], ylabel=grid.axes[1])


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
