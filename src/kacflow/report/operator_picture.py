"""An operator's picture: prediction, reference, their difference, and error against time."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from kacflow.estimators.operators.metrics import ErrorMetrics
from kacflow.problem.problem import Problem
from kacflow.report.page import ReportFigures
from kacflow.report.panels import (
    Animation,
    as_png,
    new_figure,
    pixel_grid,
    plot_comparison,
    rasterise,
)
from kacflow.spaces.field import Field

_MAX_SNAPSHOTS = 12


@dataclass(frozen=True, eq=False)
class HeldOutSample:
    """One held-out input. Fields and errors are (times, fields)."""

    times: np.ndarray
    prediction: Field
    reference: Field
    error: np.ndarray
    estimated_error: np.ndarray


def operator_figures(
    problem: Problem, median: HeldOutSample, worst: HeldOutSample, comparison: ErrorMetrics
) -> ReportFigures:
    among = f"among {len(comparison.error)} that training never saw"
    films = [
        _animation(problem, median, f"The input of median error, {among}"),
        _animation(problem, worst, f"The worst case, {among}"),
    ]
    return ReportFigures(_render_png(problem, films[0], median, comparison), films)


def _animation(problem: Problem, example: HeldOutSample, title: str) -> Animation:
    pixels = pixel_grid(problem.domain)
    frames = np.unique(np.linspace(0, len(example.times) - 1, _MAX_SNAPSHOTS).round().astype(int))
    prediction, reference = (
        rasterise(field[frames].at, pixels) if problem.domain.region else field[frames].at(pixels)
        for field in (example.prediction, example.reference)
    )
    return Animation(title, pixels, example.times[frames], prediction, reference)


def _render_png(
    problem: Problem, film: Animation, example: HeldOutSample, comparison: ErrorMetrics
) -> bytes:
    """A PNG with one row for each field."""
    figure, panels = new_figure(len(problem.fields), film.title)
    for index, (name, row) in enumerate(zip(problem.fields, panels, strict=True)):
        plot_comparison(row[:3], film, index, name)
        _plot_errors(row[3], example, comparison, index, name, problem.domain.steady)
    return as_png(figure)


def _plot_errors(
    panel: Axes,
    example: HeldOutSample,
    comparison: ErrorMetrics,
    index: int,
    name: str,
    steady: bool,
) -> None:
    tiny = 1e-9 * comparison.typical_variation()[index]
    measured, own = comparison.error[..., index].ravel() + tiny, example.error[:, index] + tiny
    along, own_along, stated = (
        comparison.times.ravel(),
        example.times,
        example.estimated_error[:, index],
    )
    if steady:
        along, measured = np.linspace(0, 100, len(measured)), np.sort(measured)
        own_along, own, stated = np.array([0, 100]), own.repeat(2), stated.repeat(2)
    panel.plot(along, measured, ".", color="0.75", markersize=2, label="measured, all inputs")
    panel.plot(own_along, own, color="C0", label="measured, this input")
    panel.plot(own_along, stated, "--", color="C3", label="stated, this input")
    label = "% of inputs with a smaller error" if steady else "t"
    panel.set(title=f"{name}: root mean square error", xlabel=label, yscale="log")
    panel.legend(fontsize="small")
