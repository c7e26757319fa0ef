"""One solution's picture: it, its check, and for an inverse problem the fit beside the data."""

import math
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from kacflow.accuracy.classical import frame_times, on_frames
from kacflow.accuracy.verdict import Verdict
from kacflow.problem.observations import Series
from kacflow.report.page import Exhibits
from kacflow.report.panels import Film, as_png, at_pixels, compare_in, new_figure, pixels_of

_MOST_SERIES = 6


def exhibits(verdict: Verdict, result: dict[str, Any]) -> Exhibits:
    domain = verdict.statement.problem.domain
    pixels = pixels_of(domain)
    times = frame_times(domain.time)[-1 if domain.steady else 0 :]
    film = Film(
        f"Checked by {verdict.check}",
        pixels,
        times,
        at_pixels(lambda points: on_frames(verdict.model, points, times), pixels),
        at_pixels(partial(verdict.reference, times=times), pixels),
    )
    return Exhibits(_picture(verdict, film, result), [film])


def at_scattered_points(name: str, values: np.ndarray, errors: np.ndarray, check: str) -> Exhibits:
    """For a domain with too many dimensions to draw."""
    figure, ((against, difference, spread, spare),) = new_figure(1, f"Checked by {check}")
    against.plot(values + errors, values, ".", markersize=3)
    against.set(title=f"{name}: prediction", xlabel="reference")
    difference.plot(values + errors, -errors, ".", markersize=3)
    difference.set(title=f"{name}: difference", xlabel="reference")
    spread.hist(np.nan_to_num(-errors, posinf=0, neginf=0), 30)
    spread.set(title=f"{name}: how the difference is spread")
    spare.set_visible(False)
    return Exhibits(as_png(figure), [])


def _picture(verdict: Verdict, film: Film, result: dict[str, Any]) -> bytes:
    problem = verdict.statement.problem
    fits = _fit_panels(verdict, result)
    figure, panels = new_figure(len(problem.fields) + math.ceil(len(fits) / 4), film.title)
    for index, (name, row) in enumerate(zip(problem.fields, panels, strict=False)):
        compare_in(row[:3], film, index, name)
        _errors(row[3], verdict, index, name)
    for index, panel in enumerate(panels[len(problem.fields) :].flat):
        fits[index](panel) if index < len(fits) else panel.set_visible(False)
    return as_png(figure)


def _errors(panel: Axes, verdict: Verdict, index: int, name: str) -> None:
    """Along the time, or else along the first axis."""
    domain = verdict.statement.problem.domain
    along = domain.axes[0] if domain.steady else "t"
    errors, places = verdict.seen_errors
    counts, ends = np.histogram(places[along], 40)
    squares = np.histogram(
        places[along], ends, weights=np.nan_to_num(errors[:, index]).clip(-1e100, 1e100) ** 2
    )[0]
    rounding = 1e-16 * verdict.yardsticks.scales[index]
    sizes = np.sqrt(squares[counts > 0] / counts[counts > 0]) + rounding
    panel.plot(((ends[1:] + ends[:-1]) / 2)[counts > 0], sizes, label="by the check")
    if np.isfinite(verdict.errors[index]):
        panel.axhline(verdict.errors[index], linestyle="--", color="C3", label="stated")
    panel.set(title=f"{name}: root mean square error", xlabel=along, yscale="log")
    panel.legend(fontsize="small")


def _fit_panels(verdict: Verdict, result: dict[str, Any]) -> list[Any]:
    if verdict.posterior is None:
        return []
    pairs = list(
        zip(verdict.statement.problem.observations, verdict.posterior.misfits, strict=True)
    )[:_MOST_SERIES]
    panels = [partial(_readings, pairs, False), partial(_readings, pairs, True)]
    return panels + [
        partial(_band, name, fit) for name, fit in result.get("unknowns", {}).items() if "at" in fit
    ]


def _readings(pairs: list[tuple[Series, np.ndarray]], misfits: bool, panel: Axes) -> None:
    for index, (series, misfit) in enumerate(pairs):
        along = max(
            series.places, key=lambda name: len(np.unique(series.places[name])), default="reading"
        )
        x = series.places.get(along, np.arange(len(misfit)))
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
            alone = sum(np.ptp(values) > 0 for values in series.places.values()) <= 1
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


def _band(name: str, fit: dict[str, Any], panel: Axes) -> None:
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
