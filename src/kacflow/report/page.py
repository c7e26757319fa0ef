"""The report: one HTML file that needs nothing else. Users' text is escaped in it."""

import base64
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib import colormaps

from kacflow.problem.backward import reflected
from kacflow.problem.language.expressions import Equation
from kacflow.problem.problem import Problem
from kacflow.report import viewer, words
from kacflow.report.panels import MAX_ASPECT_RATIO, Animation, finite_range, quantise, shown_names
from kacflow.report.solid import SolidAnimation
from kacflow.report.templates import problem_entries, render
from kacflow.report.typeset import typeset


@dataclass(frozen=True, eq=False)
class ReportFigures:
    """What a report shows of a run: its picture as a PNG, and any animations."""

    picture: bytes
    animations: list[Animation]
    solids: list[SolidAnimation] = field(default_factory=list)  # of one solid, to turn and cut


def render_report(
    problem: Problem,
    result: dict[str, Any],
    figures: ReportFigures,
    sliders: dict[str, Any] | str | None = None,
) -> bytes:
    """Return the contents of a run's report.html, in UTF-8.

    `sliders` is what `encode_sliders` gives, or a sentence that says why there are none.
    """
    palettes = {
        name: colormaps[name](np.arange(256), bytes=True)[:, :3].tolist()
        for name in ("viridis", "RdBu_r")
    }

    def show(equation: Equation) -> tuple[Any, str]:
        # Vectors of any length have no typeset form that is clearer than their text.
        if problem.domain.is_hypercube:
            return None, equation.source.text
        return typeset(reflected(equation, problem.domain), problem.domain.names)

    has_part = figures.solids or (isinstance(sliders, dict) and "solid" in sliders["scene"])
    return render(
        "page.html",
        fields=problem.fields,
        solid_names=figures.solids and shown_names(problem)[: figures.solids[0].reference.shape[1]],
        max_aspect_ratio=MAX_ASPECT_RATIO,
        equations=[show(equation) for equation in problem.equations],
        is_surrogate=bool(problem.random),
        boundaries={
            problem.domain.names.name_of(name): list(map(show, conditions))
            for name, conditions in problem.boundary.items()
            if not problem.experiments  # whose conditions are among the entries
        },
        entries=problem_entries(problem),
        errors=[_error_sentence(problem, result, name) for name in result["error"]],
        rows=words.training_rows(result),
        experiments=words.experiment_rows(result),
        picture=base64.b64encode(figures.picture).decode(),
        animations=[_encode_animation(animation, problem) for animation in figures.animations],
        palettes=palettes,
        sliders=sliders,
        viewer=figures.solids and viewer.encode_viewer(figures.solids),
        library=has_part and viewer.library(),
    )


def _error_sentence(problem: Problem, result: dict[str, Any], name: str) -> str:
    if sentence := words.unbounded_sentences(result).get(name):
        return sentence
    if (error := result["error"][name]) is None:
        return f"The error of {name} is unverified."
    relative = words.with_percent(result["error_share"][name], ", a relative error of {}")
    scope = "For a typical input, " if problem.random else ""
    scope += "In the worst experiment, " * bool(problem.experiments)
    return f"{scope}{name} is off by about {error:.2g} in its own units{relative}."


def _encode_animation(animation: Animation, problem: Problem) -> dict[str, Any]:
    """Return an animation as the plain data that the page's script draws."""
    fields = []
    for index, name in enumerate(shown_names(problem)[: animation.reference.shape[1]]):
        views, cut = animation.views(index)
        ranges = _colour_ranges(views)
        levels = base64.b64encode(quantise(views, ranges).tobytes()).decode()
        fields.append({"name": name, "cut": cut, "ranges": ranges.tolist(), "levels": levels})
    domain = animation.pixels.domain
    spans = domain.names.by_name(domain.intervals)
    return {
        "title": animation.title,
        "times": [] if domain.steady else animation.times.tolist(),
        "shape": animation.pixels.shape[:2],
        "spans": [[axis, span.low, span.high] for axis, span in spans.items()][:2],
        "fields": fields,
    }


def _colour_ranges(views: np.ndarray) -> np.ndarray:
    """Return the lowest and highest value to show of each view at each time, (3, times, 2).

    The prediction and the reference share the reference's range over all times. The difference
    has a range about zero for each snapshot.
    """
    snapshots = views.shape[1]
    shared = np.tile(finite_range(views[1]), (snapshots, 1))
    largest = np.abs(np.nan_to_num(views[2])).reshape(snapshots, -1).max(axis=1)
    return np.array([shared, shared, np.outer(largest, [-1, 1])], float)
