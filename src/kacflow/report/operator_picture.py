"""An operator's picture: prediction, reference, their difference, and error against time."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from kacflow.accuracy.reference import Comparison
from kacflow.problem.problem import Problem
from kacflow.report.page import Exhibits
from kacflow.report.panels import Film, as_png, at_pixels, compare_in, new_figure, pixels_of
from kacflow.space.choice import space_of

_MOST_FRAMES = 12


@dataclass(frozen=True, eq=False)
class Example:
    """One held-out input. Values are (times, fields, *shape), and errors (times, fields)."""

    times: np.ndarray
    prediction: np.ndarray
    reference: np.ndarray
    error: np.ndarray
    stated: np.ndarray


def exhibits(problem: Problem, median: Example, worst: Example, comparison: Comparison) -> Exhibits:
    among = f"among {len(comparison.error)} that training never saw"
    films = [
        _film(problem, median, f"The input of median error, {among}"),
        _film(problem, worst, f"The worst case, {among}"),
    ]
    return Exhibits(_picture(problem, films[0], median, comparison), films)


def _film(problem: Problem, example: Example, title: str) -> Film:
    space, pixels = space_of(problem), pixels_of(problem.domain)
    frames = np.unique(np.linspace(0, len(example.times) - 1, _MOST_FRAMES).round().astype(int))
    prediction, reference = (
        at_pixels(partial(space.at, values[frames]), pixels)
        if problem.domain.region
        else space.at(values[frames], pixels)
        for values in (example.prediction, example.reference)
    )
    return Film(title, pixels, example.times[frames], prediction, reference)


def _picture(problem: Problem, film: Film, example: Example, comparison: Comparison) -> bytes:
    """A PNG with one row for each field."""
    figure, panels = new_figure(len(problem.fields), film.title)
    for index, (name, row) in enumerate(zip(problem.fields, panels, strict=True)):
        compare_in(row[:3], film, index, name)
        _errors(row[3], example, comparison, index, name, problem.domain.steady)
    return as_png(figure)


def _errors(
    panel: Axes, example: Example, comparison: Comparison, index: int, name: str, steady: bool
) -> None:
    tiny = 1e-9 * comparison.typical_variation()[index]
    measured, own = comparison.error[..., index].ravel() + tiny, example.error[:, index] + tiny
    along, own_along, stated = comparison.times.ravel(), example.times, example.stated[:, index]
    if steady:
        along, measured = np.linspace(0, 100, len(measured)), np.sort(measured)
        own_along, own, stated = np.array([0, 100]), own.repeat(2), stated.repeat(2)
    panel.plot(along, measured, ".", color="0.75", markersize=2, label="measured, all inputs")
    panel.plot(own_along, own, color="C0", label="measured, this input")
    panel.plot(own_along, stated, "--", color="C3", label="stated, this input")
    label = "% of inputs with a smaller error" if steady else "t"
    panel.set(title=f"{name}: root mean square error", xlabel=label, yscale="log")
    panel.legend(fontsize="small")
