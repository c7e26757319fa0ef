"""The plots on a fit's page: the readings against the fit, and the posterior."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kacflow.report.panels import plain_text
from kacflow.report.words import Summary
from kacflow.studies.fit.summary import Fitted

_MAX_ROWS = 6
_MAX_PAIRED = 6
_MAX_TRACES = 10
_SHOWN_DRAWS = 4


def draw_plots(fitted: Fitted, summary: Summary) -> Iterator[tuple[str, Figure]]:
    """Yield each plot after its caption."""
    yield (
        "Left: the readings, as dots, and the best fit. Right: the readings less the fit. The grey "
        "band should hold about 95% of them.",
        _readings(fitted),
    )
    numbers = {name: fitted.input(name) for name in fitted.forward.coordinates.numbers}
    if numbers:
        yield (
            "The posterior of each number, with its value and 95% interval, and the draws of each "
            "pair. A thin line of draws means that only a combination is settled.",
            _pairs(dict(list(numbers.items())[:_MAX_PAIRED]), summary["unknowns"]),
        )
    if others := list(numbers)[_MAX_PAIRED:]:
        yield "The other numbers.", _each(fitted, {n: summary["unknowns"][n] for n in others})
    if functions := {n: fit for n, fit in summary["unknowns"].items() if "at" in fit}:
        yield "Each function, with its 95% band at each point.", _each(fitted, functions)
    if summary["outputs"]:
        caption = "The outputs. Their 95% intervals include the surrogate's error in them."
        yield caption, _each(fitted, summary["outputs"])


def _readings(fitted: Fitted) -> Figure:
    readings, search = fitted.readings, fitted.search
    names = list(dict.fromkeys(readings.quantities.tolist()))[:_MAX_ROWS]
    figure = Figure(figsize=(11, 0.3 + 2.8 * len(names)), layout="constrained")
    band = 2 * np.hypot(search.noise.std, search.errors.readings)
    for name, (left, right) in zip(
        names, figure.subplots(len(names), 2, squeeze=False), strict=True
    ):
        (rows,) = np.nonzero(readings.quantities == name)
        label, along, traces = _traces(fitted, rows)
        size = np.clip(100 / np.sqrt(len(rows)), 1, 6)
        for legend, own in traces.items():
            own = own[np.argsort(along[own])]
            x, values, fit = (
                along[own],
                readings.values[rows[own]],
                search.best.predicted[rows[own]],
            )
            is_line = label != "reading" and len(np.unique(x)) > 3
            (dots,) = left.plot(x, values, ".", markersize=size, label=plain_text(legend))
            style = "-" if is_line else "_"
            left.plot(x, fit, style, color="k", markersize=14, linewidth=0.8, zorder=3)
            right.plot(x, values - fit, ".", markersize=size, color=dots.get_color())
        order = np.argsort(along)
        right.vlines(along[order], -band[rows[order]], band[rows[order]], "0.9", lw=6, zorder=0)
        right.axhline(0, color="0.5", linewidth=0.6)
        for panel, text in ((left, name), (right, f"{name}: reading less fit")):
            panel.set(xlabel=plain_text(label), ylabel=plain_text(text))
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=label == "reading", min_n_ticks=1))
        if len(traces) > 1:
            left.legend(fontsize="small", frameon=False, markerscale=6 / size)
    return figure


def _traces(fitted: Fitted, rows: np.ndarray) -> tuple[str, np.ndarray, dict[str, np.ndarray]]:
    """Choose the coordinate to plot these readings along, and part them by the other ones."""
    readings, domain = fitted.readings, fitted.readings.problem.domain
    keys = (*domain.coordinates[::-1], *readings.settings)
    places = np.nan_to_num(readings.along(keys)[rows])
    counts = np.array([len(np.unique(column)) for column in places.T])
    labels, best = [domain.names.name_of(key) for key in keys], int(counts.argmax())
    others = [index for index in np.flatnonzero(counts > 1)[::-1] if index != best]
    distinct, trace = np.unique(places[:, others], axis=0, return_inverse=True)
    if counts[best] == 1 or len(distinct) > min(_MAX_TRACES, len(rows) / 2):
        return "reading", 1.0 + np.arange(len(rows)), {"": np.arange(len(rows))}
    traces = {}
    for index, place in enumerate(distinct):
        (own,) = np.nonzero(trace.ravel() == index)
        legend = ", ".join(f"{labels[i]} = {v:.4g}" for i, v in zip(others, place, strict=True))
        column = readings.names_in(rows[own])
        traces[legend if len(distinct) > len(set(readings.owners[rows])) else column] = own
    return labels[best], places[:, best], traces


def _pairs(draws: dict[str, np.ndarray], fits: Summary) -> Figure:
    count = len(draws)
    side = min(11, 2.4 + 1.5 * count)
    figure = Figure(figsize=(side, 0.8 * side))
    margins = {"left": 0.95 / side, "bottom": 0.9 / side, "right": 0.98, "top": 0.97}
    grid, names = (
        figure.add_gridspec(count, count, wspace=0.14, hspace=0.08, **margins),
        list(draws),
    )
    for row, column in np.transpose(np.tril_indices(count)).tolist():
        panel, (x, y) = figure.add_subplot(grid[row, column]), (names[column], names[row])
        if row == column:
            _histogram(panel, draws[x][1:], fits[x])
        else:
            panel.plot(draws[x][1:], draws[y][1:], ".", markersize=2, alpha=0.4)
            panel.plot(draws[x][0], draws[y][0], "k+")
            panel.yaxis.set_major_locator(MaxNLocator(3))
        low, high = draws[x].min(), draws[x].max()
        panel.set_xlim(low - 0.05 * (high - low), high + 0.05 * (high - low))
        panel.xaxis.set_major_locator(MaxNLocator(3, min_n_ticks=1))
        is_last, is_first = row == count - 1, column == 0 and row > 0
        panel.tick_params(labelbottom=is_last, labelleft=is_first, labelsize=8)
        panel.xaxis.offsetText.set_visible(is_last)
        panel.yaxis.offsetText.set_visible(is_first)
        panel.set(xlabel=plain_text(x) * int(is_last), ylabel=plain_text(y) * int(is_first))
    return figure


def _histogram(panel: Axes, draws: np.ndarray, fit: Summary) -> None:
    if np.ptp(draws) > 1e-12 * np.abs(draws).max():
        panel.hist(draws, 30, histtype="stepfilled", alpha=0.7)
    panel.axvspan(fit["low"], fit["high"], color="0.9", zorder=0)
    panel.axvline(fit["value"], color="k", linewidth=1)
    panel.set_yticks([])


def _each(fitted: Fitted, fits: Summary) -> Figure:
    """Plot each number's histogram, each curve's band, and each field's map and width."""
    count = sum(1 + (len(fit.get("at", ())) > 1) for fit in fits.values())
    columns = min(count, 2 if any("at" in fit for fit in fits.values()) else 4)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(min(11, 5.5 * columns), 2.9 * rows), layout="constrained")
    panels = (figure.add_subplot(rows, columns, 1 + index) for index in range(count))
    for name, fit in fits.items():
        draws = (fitted.outputs[name] if name in fitted.outputs else fitted.input(name))[1:]
        if "at" not in fit:
            _histogram(panel := next(panels), draws.ravel(), fit)
            panel.set(xlabel=plain_text(name))
            panel.xaxis.set_major_locator(MaxNLocator(4))
        elif len(fit["at"]) == 1:
            ((axis, line),), panel = fit["at"].items(), next(panels)
            panel.fill_between(line, fit["low"], fit["high"], alpha=0.3, linewidth=0)
            panel.plot(line, draws[:_SHOWN_DRAWS].T, color="C0", linewidth=0.4)
            panel.plot(line, fit["value"], "k", linewidth=1.2)
            panel.set(xlabel=plain_text(axis), ylabel=plain_text(name))
        else:
            width = np.subtract(fit["high"], fit["low"])
            _map(next(panels), fit["at"], np.array(fit["value"]), name)
            _map(next(panels), fit["at"], width, f"{name}: the band's width")
    return figure


def _map(panel: Axes, lines: dict[str, Any], values: np.ndarray, title: str) -> None:
    """Colour a function of two or three axes over the first two."""
    (x_name, x), (y_name, y), *_ = lines.items()
    colours: Any
    if values.ndim == 1:
        colours = panel.scatter(x, y, c=values, s=12, linewidths=0)
    else:
        section = values if values.ndim == 2 else values[..., values.shape[2] // 2]
        colours = panel.pcolormesh(x, y, section.T, shading="gouraud")
    panel.set(xlabel=plain_text(x_name), ylabel=plain_text(y_name), title=plain_text(title))
    panel.figure.colorbar(colours, ax=panel)
