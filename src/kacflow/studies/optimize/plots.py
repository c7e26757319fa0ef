"""The plots on the page of `optimize`."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from kacflow.problem.families import Normal, Uniform
from kacflow.studies.optimize.designs import Design
from kacflow.studies.optimize.goals import Goal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SURROGATE, _SOLVED, _LIMIT = "tab:blue", "tab:orange", "tab:red"
_COLUMNS = 4
_MAX_GOALS = 5  # rows of profiles


def draw(chosen: Design, cases: Mapping[str, Design]) -> Iterator[tuple[str, "Figure"]]:
    """Yield each plot after its caption."""
    responses, goals = chosen.landscape.responses, chosen.landscape.goals
    coordinates, starts = responses.coordinates, [d for d in cases.values() if d is not chosen]
    has_front = len(goals) > 1 and goals[1].is_objective and chosen.is_feasible
    if has_front:
        yield "The Pareto front, with stated errors.", _front(list(cases.values()))
    for first in range(0, len(coordinates.numbers), _COLUMNS):
        yield (
            "Each goal as one input moves and the others stay. The dot is the classical solve, and "
            "shading shows where a constraint fails.",
            _profiles(chosen, coordinates.numbers[first : first + _COLUMNS]),
        )
    if functions := [name for name in coordinates.free if name not in coordinates.numbers]:
        yield "The functions that were chosen.", _functions(chosen, functions)
    histories = {f"{name}(t)" for name in responses.problem.time_inputs}
    results = [name for name in responses.used if name not in histories][:_MAX_GOALS]
    if results and chosen.check and len(chosen.check.series.times) > 1:
        yield "What the goals read, through time.", _through_time(chosen, results)
    if not has_front:
        yield "Where the search from each start ended, on the surrogate.", _starts(chosen, starts)


def _panels(count: int, columns: int, width: float = 2.7, **sharing: Any) -> tuple["Figure", Any]:
    from matplotlib.figure import Figure

    columns = min(columns, count)
    rows = math.ceil(count / columns)
    size = min(11, 1 + width * columns), 0.6 + 0.75 * min(width, 5) * rows
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False, **sharing)
    for spare in panels.flat[count:]:
        spare.remove()
    for panel in panels.flat[:count]:
        panel.locator_params(nbins=4)
        panel.ticklabel_format(useOffset=False)
    return figure, panels


def _label(text: str) -> str:
    from kacflow.report.panels import plain_text

    return plain_text(text if len(text) <= 32 else f"{text[:31]}…")


def _profiles(design: Design, names: tuple[str, ...]) -> "Figure":
    responses, goals, check = design.landscape.responses, design.landscape.goals, design.check
    assert check
    shown = list(dict.fromkeys(goal.text for goal in goals))[:_MAX_GOALS]
    figure, panels = _panels(len(shown) * len(names), len(names), sharex="col", sharey="row")
    for column, name in zip(panels.T, names, strict=True):
        vectors, values = design.profiles[name]
        along = np.array([responses.numbers(vector)[name] for vector in vectors])
        over = [_over(goal, each) for goal, each in zip(goals, values.T, strict=True)]
        for panel, text in zip(column, shown, strict=True):
            index = next(index for index, goal in enumerate(goals) if goal.text == text)
            panel.plot(along, values[:, index], color=_SURROGATE)
            panel.plot(design.inputs[name], check.series.value(goals[index].value), "o", c=_SOLVED)
            for goal in (each for each in goals if each.text == text and not each.is_objective):
                panel.axhline(goal.limit, color=_LIMIT, linestyle="--", linewidth=1)
            _shade(panel, along, np.max(over, axis=0))
        family = responses.readings.problem.random[name].family
        if isinstance(family, Uniform | Normal) and family.logarithmic:
            column[-1].set_xscale("log")
            column[-1].set_xticks(
                ticks := np.geomspace(*family.bounds, 3), map("{:.3g}".format, ticks)
            )
            column[-1].minorticks_off()
        column[-1].set_xlabel(_label(name))
    for panel, text in zip(panels[:, 0], shown, strict=True):
        spread = next(
            s for g, s in zip(goals, design.landscape.spreads, strict=True) if g.text == text
        )
        if np.ptp(limits := panel.get_ylim()) < 0.01 * spread:  # or rounding would fill the panel
            panel.set_ylim(np.mean(limits) - spread / 2, np.mean(limits) + spread / 2)
        panel.set_ylabel(_label(text))
    return figure


def _over(goal: Goal, values: np.ndarray) -> np.ndarray:
    """Return how far an inequality is over its limit, in units of its change along the line."""
    if goal.is_objective or goal.relation == "==":
        return np.full(len(values), -np.inf)
    excess = np.nan_to_num(goal.sign * (values - goal.limit), nan=1, posinf=1, neginf=-1)
    return np.asarray(excess / (np.abs(excess).max() + 1e-300))


def _shade(panel: Any, along: np.ndarray, over: np.ndarray) -> None:
    if np.isfinite(over).all():
        fine = np.linspace(along[0], along[-1], 400)
        fails, whole = np.interp(fine, along, over) > 0, panel.get_xaxis_transform()
        panel.fill_between(fine, 0, 1, where=fails, transform=whole, color=_LIMIT, alpha=0.1, lw=0)


def _functions(design: Design, names: list[str]) -> "Figure":
    coordinates = design.landscape.responses.coordinates
    figure, panels = _panels(len(names), 2, width=4.5)
    for panel, name in zip(panels.flat, names, strict=False):
        nodes, values = coordinates.nodes(name), design.inputs[name]
        axes, lines = list(nodes), list(nodes.values())
        if len(axes) == 1:
            panel.plot(lines[0], values, color=_SURROGATE)
        else:
            is_grid = values.ndim > 1
            x, y, *_ = np.meshgrid(*lines, indexing="ij") if is_grid else lines
            size = np.clip(6e4 / values.size, 1, 200)
            dots = panel.scatter(x.ravel(), y.ravel(), size, values.ravel(), marker="s", lw=0)
            figure.colorbar(dots, label=_label(name))
        panel.set(xlabel=_label(axes[0]), ylabel=_label([*axes, name][1]))
    return figure


def _through_time(design: Design, names: list[str]) -> "Figure":
    responses, stated, check = design.landscape.responses, design.stated, design.check
    assert check
    figure, panels = _panels(len(names), 2, width=4.5)
    for panel, name in zip(panels.flat, names, strict=False):
        panel.plot(
            check.series.times, check.series.values[name], c=_SOLVED, label="classical solve"
        )
        style = "--" if responses.is_over_time else "o"
        panel.plot(stated.times, stated.values[name], style, color=_SURROGATE, label="surrogate")
        panel.set(xlabel="t", ylabel=_label(name))
    panels.flat[0].legend()
    return figure


def _starts(chosen: Design, ends: list[Design]) -> "Figure":
    assert chosen.check
    goals = chosen.landscape.goals
    goal = goals[0 if chosen.is_feasible else int(chosen.check.holds.argmin())]
    figure, panels = _panels(1, 1, width=3.6)
    panel, numbers = panels[0, 0], np.arange(1, len(ends) + 1)
    values = np.array([end.stated.value(goal.value) for end in ends])
    errors = np.nan_to_num([end.stated.error(goal.value) for end in ends])
    for is_feasible, marker, label in ((True, "o", "feasible"), (False, "x", "not feasible")):
        if (rows := np.array([end.is_feasible == is_feasible for end in ends])).any():
            panel.errorbar(numbers[rows], values[rows], errors[rows], fmt=marker, label=label)
    panel.axhline(chosen.check.series.value(goal.value), color=_SOLVED, label="classical solve")
    panel.set(xlabel="start", ylabel=_label(goal.text), xticks=numbers)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    return figure


def _front(points: list[Design]) -> "Figure":
    goals = points[0].landscape.goals[:2]
    figure, panels = _panels(1, 1, width=6)
    panel = panels[0, 0]
    x, y = np.array([[point.stated.value(goal.value) for point in points] for goal in goals])
    dx, dy = np.nan_to_num([[point.stated.error(goal.value) for point in points] for goal in goals])
    panel.errorbar(x, y, dy, dx, "o", color=_SURROGATE, markersize=4, label="surrogate")
    checks = [point.check for point in points if point.check]
    solved = [[check.series.value(goal.value) for check in checks] for goal in goals]
    panel.plot(*solved, "D", color=_SOLVED, fillstyle="none", ms=10, label="classical solve")
    for number, place in enumerate(zip(x, y, strict=True), 1):
        panel.annotate(str(number), place, (7, 5), textcoords="offset points", fontsize="x-small")
    panel.set(xlabel=_label(goals[0].text), ylabel=_label(goals[1].text))
    panel.locator_params(nbins=8)
    panel.legend()
    return figure
