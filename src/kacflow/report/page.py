"""The report: one HTML file that needs nothing else. Users' text is escaped in it."""

import base64
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib import colormaps

from kacflow.problem.problem import Problem
from kacflow.report import words
from kacflow.report.panels import Animation
from kacflow.report.typeset import typeset

_QUANTISATION_LEVELS = 2**16 - 1  # the last stands for no value


@dataclass(frozen=True, eq=False)
class ReportFigures:
    picture: bytes
    animations: list[Animation]


def render_report(problem: Problem, result: dict[str, Any], exhibits: ReportFigures) -> bytes:
    template = files("kacflow.report").joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    palettes = {
        name: colormaps[name](np.arange(256), bytes=True)[:, :3].tolist()
        for name in ("viridis", "RdBu_r")
    }
    text = environment.from_string(template).render(
        fields=problem.fields,
        equations=[typeset(equation) for equation in problem.equations],
        walls={name: list(map(typeset, equations)) for name, equations in problem.boundary.items()},
        stated=_problem_entries(problem),
        verdicts=[_error_sentence(problem, result, name) for name in result["error"]],
        rows=words.training_rows(result),
        picture=base64.b64encode(exhibits.picture).decode(),
        films=[_encode_animation(film, problem) for film in exhibits.animations],
        palettes=palettes,
    )
    return text.encode()


def _problem_entries(problem: Problem) -> dict[str, str]:
    """The other entries, as they were written."""

    def spelt(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {spelt(item)}" for key, item in value.items()) + "}"
        return str(value)[:300]

    tables = ("domain", "parameters", "initial", "observations", "outputs")
    return {
        f"{table}.{key}": spelt(value)
        for table in tables
        for key, value in problem.document.get(table, {}).items()
    }


def _error_sentence(problem: Problem, result: dict[str, Any], name: str) -> str:
    if (error := result["error"][name]) is None:
        return f"The error of {name} is unverified."
    share = words.with_percent(result["error_share"][name], ", which is {} of how much it varies")
    scope = "For a typical input, " if problem.random else ""
    return f"{scope}{name} is off by about {error:.2g} in its own units{share}."


def _encode_animation(film: Animation, problem: Problem) -> dict[str, Any]:
    fields = []
    for index, name in enumerate(problem.fields):
        views, cut = film.views(index)
        known = np.ma.masked_invalid(views)
        low, high = (known[1].min(), known[1].max()) if known[1].count() else (0, 1)
        gaps = np.abs(np.nan_to_num(views[2])).reshape(len(film.times), -1).max(axis=1)
        ranges = np.array([[(low, high)] * len(gaps)] * 2 + [np.outer(gaps, [-1, 1])], float)
        column = (..., *[None] * (views.ndim - 2))
        starts, spans = ranges[..., 0][column], np.ptp(ranges, axis=-1)[column]
        levels = np.clip((views - starts) / (spans + 1e-300), 0, 1) * (_QUANTISATION_LEVELS - 1)
        packed = np.nan_to_num(levels.round(), nan=_QUANTISATION_LEVELS).astype("<u2").tobytes()
        fields.append(
            {
                "name": name,
                "cut": cut,
                "ranges": ranges.tolist(),
                "levels": base64.b64encode(packed).decode(),
            }
        )
    domain = film.pixels.domain
    return {
        "title": film.title,
        "times": [] if domain.steady else film.times.tolist(),
        "shape": film.pixels.shape[:2],
        "spans": [[axis, span.low, span.high] for axis, span in domain.intervals.items()][:2],
        "fields": fields,
    }
