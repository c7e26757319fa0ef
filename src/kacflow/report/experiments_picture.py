"""The picture of a fit to several experiments: each one's readings, and the unknown functions."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from kacflow.estimators.solutions.joint import JointEstimate
from kacflow.report.page import ReportFigures
from kacflow.report.panels import Animation, as_png, new_figure, plain_text
from kacflow.report.solid import SolidAnimation
from kacflow.report.solution_picture import band_panels, reading_panels, solution_animations


def experiment_figures(joint: JointEstimate, result: dict[str, Any]) -> ReportFigures:
    """Return one picture of all the fits, and an animation of each experiment."""
    animations, solids = list[Animation](), list[SolidAnimation]()
    plots = list[Callable[[Axes], None]]()
    for name, estimate in joint.experiments.items():
        title = f"Experiment {name}, checked by {estimate.description}"
        flat, solid = solution_animations(estimate)
        animations += [replace(each, title=title) for each in flat]
        for each in solid:  # the viewer holds one shape
            if not solids or _is_same_shape(each, solids[0]):
                solids.append(replace(each, title=title))
        label = name + " (disagrees)" * (name in result["disagreeing"])
        plots += [partial(_labelled, label, plot) for plot in reading_panels(estimate)]
    plots += band_panels(result)
    figure, panels = new_figure(math.ceil(len(plots) / 4), "One fit to all the experiments")
    for index, panel in enumerate(panels.flat):
        if index < len(plots):
            plots[index](panel)
        else:
            panel.set_visible(False)
    return ReportFigures(as_png(figure), animations, solids)


def _is_same_shape(first: SolidAnimation, second: SolidAnimation) -> bool:
    return bool(first.solid.nodes.tobytes() == second.solid.nodes.tobytes())


def _labelled(label: str, plot: Callable[[Axes], None], panel: Axes) -> None:
    plot(panel)
    panel.set_title(f"{plain_text(label)}:\n{panel.get_title()}")
