"""One solution's picture: it, its check, and for an inverse problem the fit beside the data."""

import math
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from kacflow.estimators.solutions.a_posteriori import APosterioriEstimate
from kacflow.estimators.solutions.classical import evaluate_snapshots, snapshot_times
from kacflow.problem.observations import ObservationSeries
from kacflow.report.page import ReportFigures
from kacflow.report.panels import (
    Animation,
    as_png,
    new_figure,
    pixel_grid,
    plot_comparison,
    rasterise,
)

_MAX_SERIES = 6


def solution_figures(verdict: APosterioriEstimate, result: dict[str, Any]) -> ReportFigures:
    domain = verdict.statement.problem.domain
    pixels = pixel_grid(domain)
    times = snapshot_times(domain.time)[-1 if domain.steady else 0 :]
    film = Animation(
        f"Checked by {verdict.description}",
        pixels,
        times,
        rasterise(lambda points: evaluate_snapshots(verdict.model, points, times), pixels),
        rasterise(partial(verdict.reference, times=times), pixels),
    )
    return ReportFigures(_render_png(verdict, film, result), [film])


def scatter_figures(name: str, values: np.ndarray, errors: np.ndarray, check: str) -> ReportFigures:
    """For a domain with too many dimensions to draw."""
    figure, ((against, difference, spread, spare),) = new_figure(1, f"Checked by {check}")
    against.plot(values + errors, values, ".", markersize=3)
    against.set(title=f"{name}: prediction", xlabel="reference")
    difference.plot(values + errors, -errors, ".", markersize=3)
    difference.set(title=f"{name}: difference", xlabel="reference")
    spread.hist(np.nan_to_num(-errors, posinf=0, neginf=0), 30)
    spread.set(title=f"{name}: how the difference is spread")
    spare.set_visible(False)
    return ReportFigures(as_png(figure), [])


def _render_png(verdict: APosterioriEstimate, film: Animation, result: dict[str, Any]) -> bytes:
    problem = verdict.statement.problem
    fits = _fit_panels(verdict, result)
    figure, panels = new_figure(len(problem.fields) + math.ceil(len(fits) / 4), film.title)
    for index, (name, row) in enumerate(zip(problem.fields, panels, strict=False)):
        plot_comparison(row[:3], film, index, name)
        _plot_errors(row[3], verdict, index, name)
    for index, panel in enumerate(panels[len(problem.fields) :].flat):
        fits[index](panel) if index < len(fits) else panel.set_visible(False)
    return as_png(figure)


def _plot_errors(panel: Axes, verdict: APosterioriEstimate, index: int, name: str) -> None:
    """Along the time, or else along the first axis."""
    domain = verdict.statement.problem.domain
    along = domain.axes[0] if domain.steady else "t"
    errors, places = verdict.sampled_errors
    counts, ends = np.histogram(places[along], 40)
    squares = np.histogram(
        places[along], ends, weights=np.nan_to_num(errors[:, index]).clip(-1e100, 1e100) ** 2
    )[0]
    rounding = 1e-16 * verdict.normalisation.scales[index]
    sizes = np.sqrt(squares[counts > 0] / counts[counts > 0]) + rounding
    panel.plot(((ends[1:] + ends[:-1]) / 2)[counts > 0], sizes, label="by the check")
    if np.isfinite(verdict.errors[index]):
        panel.axhline(verdict.errors[index], linestyle="--", color="C3", label="stated")
    panel.set(title=f"{name}: root mean square error", xlabel=along, yscale="log")
    panel.legend(fontsize="small")


def _fit_panels(verdict: APosterioriEstimate, result: dict[str, Any]) -> list[Any]:
    if verdict.posterior is None:
        return []
    pairs = list(
        zip(verdict.statement.problem.observations, verdict.posterior.misfits, strict=True)
    )[:_MAX_SERIES]
    panels = [partial(_plot_observations, pairs, False), partial(_plot_observations, pairs, True)]
    return panels + [
        partial(_plot_confidence_band, name, fit)
        for name, fit in result.get("unknowns", {}).items()
        if "at" in fit
    ]


def _plot_observations(
    pairs: list[tuple[ObservationSeries, np.ndarray]], misfits: bool, panel: Axes
) -> None:
    for index, (series, misfit) in enumerate(pairs):
        along = max(
            series.coordinates,
            key=lambda name: len(np.unique(series.coordinates[name])),
            default="reading",
        )
        x = series.coordinates.get(along, np.arange(len(misfit)))
        label, order = (
            " " + series.name.replace("$", r"\$"),
            np.argsort(x),
        )  # a dollar would start mathematics
        panel.plot(
            x,
            -misfit if misfits else series.values,
            ".",
            color=f"C{index}",
            markersize=3,
            label=label,
        )
        if not misfits:
            alone = sum(np.ptp(values) > 0 for values in series.coordinates.values()) <= 1
            panel.plot(
                x[order],
                (series.values + misfit)[order],
                "-" if alone else "+",
                color="0.1",
                linewidth=0.8,
                markersize=3,
            )
    panel.set(
        title="readings less the forward solve" if misfits else "readings, and the forward solve",
        xlabel=along,
    )
    panel.legend(fontsize="small")


def _plot_confidence_band(name: str, fit: dict[str, Any], panel: Axes) -> None:
    (along, x), *others = fit["at"].items()
    if others:
        panel.figure.colorbar(
            panel.pcolormesh(x, others[0][1], np.transpose(fit["value"])), ax=panel
        )
        panel.set(title=f"{name}: fitted", xlabel=along, ylabel=others[0][0])
        return
    panel.fill_between(x, fit["low"], fit["high"], alpha=0.3, linewidth=0)
    panel.plot(x, fit["value"])
    panel.set(title=f"{name}: fitted, with its 95% band", xlabel=along)
