"""The picture of a solution in many dimensions: slices of it, and its errors."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from kacflow.estimators.paths.slices import Slices
from kacflow.problem.problem import Problem
from kacflow.report.page import ReportFigures
from kacflow.report.panels import add_colour_bar, as_png, finish_error_panel, new_figure
from kacflow.spaces.queries import times_of

_MAX_ROWS = 4
_LINES = (("along the diagonal", "every x[i]"), ("through the centre", "x[0]"))


def slice_figures(problem: Problem, slices: Slices) -> ReportFigures:
    """Return a picture with a row for the field and for each of the first few outputs."""
    values = zip(problem.random, slices.parameters, strict=True)
    where = ", ".join(f"{name} = {value:.3g}" for name, value in values)
    title = f"Slices of the network{f' at {where}' if where else ''}. The dots are from paths."
    names = problem.result_names[:_MAX_ROWS]
    figure, panels = new_figure(len(names), title)
    for index, (name, row) in enumerate(zip(names, panels, strict=True)):
        _plot_lines(row[:2], problem, slices, index, name)
        _plot_plane(row[2], problem, slices, index, name)
        _plot_errors(row[3], problem, slices, index, name)
    return ReportFigures(as_png(figure), [])


def _plot_lines(panels: Any, problem: Problem, slices: Slices, index: int, name: str) -> None:
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(slices.elapsed)))
    for line, (panel, (title, label)) in enumerate(zip(panels, _LINES, strict=True)):
        for row, time in enumerate(times_of(slices.elapsed, problem)):
            style = {"color": colours[row], "linewidth": 1.3}
            panel.plot(
                slices.along, slices.lines[row, line, :, index], label=f"t = {time:.4g}", **style
            )
            panel.plot(
                slices.checked, slices.checks[row, line, :, index], "o", markersize=4, **style
            )
        panel.set(title=f"{name} {title}", xlabel=label)
    if not problem.domain.steady:
        panels[0].legend(fontsize="small")


def _plot_plane(panel: Axes, problem: Problem, slices: Slices, index: int, name: str) -> None:
    if slices.plane is None:
        panel.set_visible(False)
        return
    low, high = problem.domain.side
    image = panel.imshow(slices.plane[..., index].T, origin="lower", extent=(low, high, low, high))
    add_colour_bar(panel, image)
    when = "" if problem.domain.steady else f", t = {times_of(slices.elapsed, problem)[-1]:.4g}"
    panel.set(title=f"{name} through the centre{when}", xlabel="x[0]", ylabel="x[1]")


def _plot_errors(panel: Axes, problem: Problem, slices: Slices, index: int, name: str) -> None:
    queries, steady = slices.queries, problem.domain.steady
    along = queries.points.mean(axis=1) if steady else times_of(queries.elapsed, problem)
    measured, stated = np.abs(slices.errors[:, index]), slices.stated[:, index]
    # An error of exactly zero has no place on a logarithmic axis.
    floor = 1e-3 * np.mean(np.nan_to_num(stated, posinf=0)) or 1e-30
    panel.plot(along, stated + floor, ".", color="C3", markersize=2, label="stated")
    panel.plot(along, measured + floor, ".", color="C0", markersize=2, label="measured by paths")
    finish_error_panel(panel, f"{name}: error at single points", "mean of x" if steady else "t")
