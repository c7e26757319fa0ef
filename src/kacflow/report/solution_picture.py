"""One solution's picture: the network beside its check, and any fit beside its readings."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from kacflow.estimators.solutions.a_posteriori import APosterioriEstimate
from kacflow.estimators.solutions.classical import evaluate_snapshots, snapshot_times
from kacflow.problem.backward import reflected
from kacflow.problem.observations import ObservationSeries
from kacflow.report.page import ReportFigures
from kacflow.report.panels import (
    Animation,
    add_colour_bar,
    as_png,
    finish_error_panel,
    new_figure,
    pixel_grid,
    plain_text,
    rasterise,
    shown_names,
)
from kacflow.report.solid import SolidAnimation, solid_of
from kacflow.report.solid_picture import plot_views
from kacflow.spaces.points import Points

_MAX_SERIES = 6  # of readings, in one panel
_ERROR_BINS = 40


def solution_figures(estimate: APosterioriEstimate, result: dict[str, Any]) -> ReportFigures:
    """Return the picture and the animation of one solution, against its error's reference."""
    animations, solids = solution_animations(estimate)
    picture = _render_png(estimate, animations[0] if animations else solids[0], result)
    return ReportFigures(picture, animations, solids)


def solution_animations(
    estimate: APosterioriEstimate,
) -> tuple[list[Animation], list[SolidAnimation]]:
    """Return the solution beside its check: on pixels unless it is a part, and in 3D as a solid."""
    problem = estimate.formulation.problem
    domain, title = problem.domain, f"The solution, checked by {estimate.description}"
    times = snapshot_times(domain.time)[-1 if domain.steady else 0 :]
    animations, solids, stated = [], [], domain.clock(times)
    if not domain.part:
        pixels = pixel_grid(domain)
        prediction, reference = np.split(rasterise(partial(_snapshots, estimate, times), pixels), 2)
        animations = [Animation(title, pixels, stated, prediction, reference)]
    if len(domain.axes) == 3:
        solid = solid_of(problem)
        nodes = Points.from_array(domain, solid.nodes)
        solids = [
            SolidAnimation(title, solid, stated, *np.split(_snapshots(estimate, times, nodes), 2))
        ]
    return animations, solids


def _snapshots(estimate: APosterioriEstimate, times: np.ndarray, points: Points) -> np.ndarray:
    """Return (2·times, `shown_names`, points): the network's values, and then the check's."""
    problem = estimate.formulation.problem
    fields = [evaluate_snapshots(estimate.answer, points, times), estimate.reference(points, times)]
    outputs = [
        estimate.output_snapshots(name, points, times)[:, :, None]
        for name in shown_names(problem)[len(problem.fields) :]
    ]
    return np.concatenate(np.concatenate([fields, *outputs], axis=2))


def _render_png(
    estimate: APosterioriEstimate, animation: Animation | SolidAnimation, result: dict[str, Any]
) -> bytes:
    """Return a PNG with a row for each of `shown_names`, and then any fit to readings."""
    names = shown_names(estimate.formulation.problem)
    fits = [*reading_panels(estimate), *band_panels(result)]
    figure, panels = new_figure(len(names) + math.ceil(len(fits) / 4), animation.title)
    for index, (name, row) in enumerate(zip(names, panels, strict=False)):
        plot_views(row[:3], animation, index, name)
        _plot_errors(row[3], estimate, name, *_local_errors(estimate, animation, index))
    for index, panel in enumerate(panels[len(names) :].flat):
        if index < len(fits):
            fits[index](panel)
        else:
            panel.set_visible(False)
    return as_png(figure)


def _local_errors(
    estimate: APosterioriEstimate, animation: Animation | SolidAnimation, index: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return one row's errors, their times or else first coordinates, and the quantity's scale."""
    problem = estimate.formulation.problem
    along = problem.domain.axes[0] if problem.domain.steady else "t"
    if index < len(problem.fields):
        errors, points = estimate.sampled_errors
        positions = problem.domain.clock(points[along])
        return errors[:, index], positions, estimate.normalisation.scales[index]
    shown = animation.solid.points if isinstance(animation, SolidAnimation) else animation.pixels
    reference = animation.reference[:, index].reshape(len(animation.times), -1)
    errors = animation.prediction[:, index].reshape(reference.shape) - reference
    positions = animation.times[:, None] if along == "t" else shown.to_array()[:, 0]
    known = np.isfinite(errors)
    scale = np.abs(reference[known]).max(initial=0) or 1
    return errors[known], np.broadcast_to(positions, errors.shape)[known], float(scale)


def _plot_errors(
    panel: Axes,
    estimate: APosterioriEstimate,
    name: str,
    errors: np.ndarray,
    positions: np.ndarray,
    scale: float,
) -> None:
    """Draw the error in bins of time or, for a steady problem, of the first axis."""
    problem = estimate.formulation.problem
    along = problem.domain.names.name_of(problem.domain.axes[0]) if problem.domain.steady else "t"
    squares = np.nan_to_num(errors).clip(-1e100, 1e100) ** 2
    counts, edges = np.histogram(positions, _ERROR_BINS)
    sums, _ = np.histogram(positions, edges, weights=squares)
    centres, filled = (edges[1:] + edges[:-1]) / 2, counts > 0
    # An error of exactly zero has no place on a logarithmic axis.
    floor = 1e-16 * scale
    panel.plot(
        centres[filled], np.sqrt(sums[filled] / counts[filled]) + floor, label="measured, locally"
    )
    if np.isfinite(stated := estimate.errors[problem.result_names.index(name)]):
        panel.axhline(stated, linestyle="--", color="C3", label="stated, overall")
    finish_error_panel(panel, f"{name}: root mean square error", along)


def reading_panels(estimate: APosterioriEstimate) -> list[Callable[[Axes], None]]:
    """Return functions that draw the readings and their misfits, or none if there are none."""
    if estimate.posterior is None or not estimate.posterior.misfits:
        return []
    problem = estimate.formulation.problem
    observations = [
        replace(series, coordinates=problem.domain.names.by_name(series.coordinates))
        for series in reflected(problem.observations, problem.domain)
    ]
    pairs = list(zip(observations, estimate.posterior.misfits, strict=True))[:_MAX_SERIES]
    return [partial(_plot_readings, pairs), partial(_plot_misfits, pairs)]


def band_panels(result: dict[str, Any]) -> list[Callable[[Axes], None]]:
    """Return a function to draw each unknown function."""
    return [
        partial(_plot_confidence_band, plain_text(name), fit)
        for name, fit in result.get("unknowns", {}).items()
        if "at" in fit
    ]


def _plot_readings(pairs: list[tuple[ObservationSeries, np.ndarray]], panel: Axes) -> None:
    """Draw each series with the forward solve. Its misfits are the solve minus the readings."""
    for index, (series, misfit) in enumerate(pairs):
        x = _plot_series(panel, series, series.values, f"C{index}")
        order = np.argsort(x)
        # Readings that vary in several coordinates lie on no one curve.
        is_curve = sum(np.ptp(values) > 0 for values in series.coordinates.values()) <= 1
        fitted, style = series.values + misfit, "-" if is_curve else "+"
        panel.plot(x[order], fitted[order], style, color="0.1", linewidth=0.8, markersize=3)
    panel.set_title("readings and the forward solve")
    panel.legend(fontsize="small")


def _plot_misfits(pairs: list[tuple[ObservationSeries, np.ndarray]], panel: Axes) -> None:
    for index, (series, misfit) in enumerate(pairs):
        _plot_series(panel, series, -misfit, f"C{index}")
    panel.set_title("readings minus the forward solve")
    panel.legend(fontsize="small")


def _plot_series(
    panel: Axes, series: ObservationSeries, values: np.ndarray, colour: str
) -> np.ndarray:
    """Draw values against the series' coordinate with the most distinct values, and return it."""
    coordinates = series.coordinates
    along = max(coordinates, key=lambda name: len(np.unique(coordinates[name])), default="reading")
    x = coordinates.get(along, np.arange(len(values)))
    label = plain_text(series.name)
    panel.plot(x, values, ".", color=colour, markersize=3, label=label)
    panel.set_xlabel(along)
    return x


def _plot_confidence_band(name: str, fit: dict[str, Any], panel: Axes) -> None:
    """Draw an unknown function: with its 95% band if it has one axis, and else as an image."""
    (along, x), *others = fit["at"].items()
    if others:
        add_colour_bar(panel, panel.pcolormesh(x, others[0][1], np.transpose(fit["value"])))
        panel.set(title=f"{name}: fitted", xlabel=along, ylabel=others[0][0])
        return
    panel.fill_between(x, fit["low"], fit["high"], alpha=0.3, linewidth=0)
    panel.plot(x, fit["value"])
    panel.set(title=f"{name}: fitted, with its 95% band", xlabel=along)
