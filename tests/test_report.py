"""The parts of a run's picture and report page that need no training."""

import base64
import json
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from problems import periodic

from kacflow import Problem
from kacflow.report.page import ReportFigures, render_report
from kacflow.report.panels import (
    Animation,
    finish_error_panel,
    new_figure,
    pixel_grid,
    plot_comparison,
)
from kacflow.report.typeset import typeset

RESULT = json.loads((Path(__file__).parent / "runs/1-operator/result.json").read_text())


def page_of(problem, *animations, **changes):
    return render_report(problem, RESULT | changes, ReportFigures(b"", list(animations))).decode()


def test_a_page_states_the_error_or_that_it_is_unverified():
    problem = periodic("u_t = u_xx")
    page = page_of(problem)
    assert "<h1>A solution for u</h1>" in page
    assert "u is off by about 3.3e-05 in its own units, a relative error of 0.014%." in page
    assert "The error of u is unverified." in page_of(problem, error={"u": None})


def test_a_page_holds_an_animation_to_sixteen_bits_and_marks_missing_values():
    problem = periodic("u_t = u_xx")
    pixels, times = pixel_grid(problem.domain), np.array([0.0, 1.0])
    reference = np.outer([1, 0.5], np.sin(7 * pixels.coordinates["x"]))[:, None]
    prediction = 0.9 * reference
    prediction[1, 0, 5] = np.inf
    page = page_of(problem, Animation("title", pixels, times, prediction, reference))
    (field,) = json.loads(re.search(r"animations = (.*), palettes", page)[1])[0]["fields"]
    levels = np.frombuffer(base64.b64decode(field["levels"]), "<u2").reshape(3, 2, -1)
    low, high = np.moveaxis(field["ranges"], -1, 0)[..., None]
    decoded = np.where(levels == 65535, np.inf, low + (high - low) * levels / 65534)
    expected = np.array([prediction, reference, prediction - reference])[:, :, 0]
    np.testing.assert_allclose(decoded, expected, atol=2 / 65534)


def test_three_dimensions_are_cut_where_the_reference_varies_most():
    pixels = pixel_grid(periodic("u_t = u_xx", axes="xyz").domain)
    x, z = pixels.coordinates["x"], pixels.coordinates["z"]
    values = np.einsum("x,y,z->xyz", x, np.ones_like(x), np.exp(-((z - z[20]) ** 2)))[None, None]
    views, cut = Animation("title", pixels, np.zeros(1), 2 * values, values).views(0)
    assert cut == ", z = 0.641"
    np.testing.assert_allclose(views[2], values[:, 0, ..., 20])


def test_images_share_the_references_colours_and_centre_the_difference():
    pixels = pixel_grid(periodic("u_t = u_xx", axes="xy").domain)
    reference = np.linspace(1, 3, np.prod(pixels.shape)).reshape(1, 1, *pixels.shape)
    reference[0, 0, 4, 4] = np.nan
    panels = new_figure(1, "title")[1][0, :3]
    plot_comparison(panels, Animation("", pixels, np.ones(1), 2 * reference, reference), 0, "u")
    assert [panel.images[0].get_clim() for panel in panels] == [(1, 3), (1, 3), (-3, 3)]
    assert panels[2].get_title() == "u: difference, t = 1"


@pytest.mark.parametrize(
    ("width", "height", "size"), [(1, 1, -0.0021), (1200, 1000, 123456.7), (9, 1, 3e-8), (1, 5, 1)]
)
def test_no_colour_bar_label_or_legend_covers_another(width, height, size):
    domain = {"x": [0, width], "y": [0, height]}
    problem = Problem(
        fields=["u"], equations=["laplace(u) = 1"], domain=domain, boundary={"rest": "u = 0"}
    )
    pixels = pixel_grid(problem.domain)
    reference = size * np.linspace(1, 3, np.prod(pixels.shape)).reshape(1, 1, *pixels.shape)
    figure, (row,) = new_figure(1, "title")
    plot_comparison(row[:3], Animation("", pixels, np.ones(1), 2 * reference, reference), 0, "u")
    (line,) = row[3].plot([2e-4, 6e-4, 3e-3], label="measured")
    finish_error_panel(row[3], "u: root mean square error", "t")
    figure.draw_without_rendering()
    boxes = [panel.get_tightbbox() for panel in figure.axes]
    assert len(boxes) == 7
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert not row[3].get_legend().get_window_extent().overlaps(line.get_window_extent())


def test_an_equation_with_values_by_region_is_shown_as_it_was_written(in_process):
    assert typeset(Problem.load("heat-sink").equations[0]) == (None, "div(k*grad(T)) + q = 0")


@pytest.mark.parametrize(("terms", "is_typeset"), [(2, True), (90, False)])
def test_only_a_short_equation_is_typeset(terms, is_typeset):
    text = "u_t = u_xx + " + " + ".join(f"exp({k + 1}*u)*x" for k in range(terms))
    mathml, written = typeset(periodic(text).equations[0])
    assert written == text
    assert (mathml is not None) == is_typeset
