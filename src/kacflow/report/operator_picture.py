"""A surrogate's picture: the prediction, the reference, their difference, and the error."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from matplotlib.axes import Axes

from kacflow.estimators.operators.metrics import ErrorMetrics
from kacflow.geometry.mesh import Mesh
from kacflow.inputs.batch import Inputs
from kacflow.outputs.compute import fields_at, output_at
from kacflow.problem.domain import Domain, Interval
from kacflow.problem.hidden import as_stated
from kacflow.problem.problem import Problem
from kacflow.report.page import ReportFigures
from kacflow.report.panels import (
    Animation,
    as_png,
    finish_error_panel,
    new_figure,
    pixel_grid,
    rasterise,
    shown_names,
    snapshot_indices,
)
from kacflow.report.solid import Solid, SolidAnimation, solid_of
from kacflow.report.solid_picture import plot_views
from kacflow.report.words import counted
from kacflow.solvers.fem.expandable import uses_few_solves
from kacflow.spaces.field import Field
from kacflow.spaces.moving.nodes import moved_points
from kacflow.spaces.points import Points

_MAX_SNAPSHOTS = 12  # in an animation


@dataclass(frozen=True, eq=False)
class HeldOutSample:
    """A sample that the surrogate was not trained on, with its measured and stated errors.

    The two fields have the leading shape (times, fields), and the root mean square errors are
    (times, fields + outputs). `inputs` is a batch of one.
    """

    inputs: Inputs
    times: np.ndarray
    prediction: Field
    reference: Field
    error: np.ndarray
    estimated_error: np.ndarray

    def values(self, field: Field, shown: np.ndarray, points: Points) -> np.ndarray:
        """Return (times, quantities, *points.shape): `shown_names`, at some of the snapshots."""
        problem, arguments = (
            self.inputs.problem,
            (self.inputs, field[None, shown], self.times[shown]),
        )
        count = len(as_stated(problem).fields)
        outputs = (problem.outputs[name] for name in shown_names(problem)[count:])
        each = [output_at(*arguments, output, points)[0, :, None] for output in outputs]
        return np.concatenate([fields_at(*arguments, points)[0, :, :count], *each], axis=1)

    @cached_property
    def mesh(self) -> Mesh:
        """The domain's mesh on this sample's own shape, where that is an input."""
        problem = self.inputs.problem
        assert problem.deformation and problem.domain.mesh
        numbers = {name: float(self.inputs.values[name][0]) for name in problem.deformation.names}
        return problem.deformation.moved(problem.domain.mesh, numbers)

    @property
    def box(self) -> Domain:
        """The box around that `mesh`."""
        domain = self.inputs.problem.domain
        ends = zip(domain.axes, self.mesh.bounds.tolist(), strict=True)
        return domain.box({axis: Interval(*each) for axis, each in ends})

    @property
    def stated_times(self) -> np.ndarray:
        """The user's times of the snapshots."""
        return np.asarray(self.inputs.problem.domain.clock(self.times))


def operator_figures(
    problem: Problem, median: HeldOutSample, worst: HeldOutSample, metrics: ErrorMetrics
) -> ReportFigures:
    """Return the picture of the median sample, and animations of it and of the worst one.

    `metrics` holds the measured errors of all the held-out samples.
    """
    among = f"among {counted(len(metrics.error), 'held-out sample')}"
    samples = {
        f"The sample with the median error, {among}": median,
        f"The sample with the largest error, {among}": worst,
    }
    domain, animations, solids = problem.domain, [], []
    if not domain.part:
        animations = [_animation(problem, sample, title) for title, sample in samples.items()]
    if len(domain.axes) == 3:
        solid = solid_of(problem)
        count = 1 if problem.deformation else None  # the page has one shape
        shown = list(samples.items())[:count]
        solids = [_solid_animation(solid, sample, title) for title, sample in shown]
    picture = _render_png(problem, animations[0] if animations else solids[0], median, metrics)
    return ReportFigures(picture, animations, solids)


def _solid_animation(solid: Solid, sample: HeldOutSample, title: str) -> SolidAnimation:
    shown = snapshot_indices(len(sample.times), _MAX_SNAPSHOTS)
    prediction, reference = (
        sample.values(field, shown, solid.points).reshape(len(shown), -1, len(solid.nodes))
        for field in (sample.prediction, sample.reference)
    )
    if moved := moved_points(sample.inputs.problem, solid.points, sample.inputs.values, np):
        solid = replace(solid, points=Points(sample.box, {a: v[0] for a, v in moved.items()}, True))
    return SolidAnimation(title, solid, sample.stated_times[shown], prediction, reference)


def _animation(problem: Problem, sample: HeldOutSample, title: str) -> Animation:
    shown = snapshot_indices(len(sample.times), _MAX_SNAPSHOTS)
    if problem.deformation:
        return _animation_on_own_shape(sample, shown, title)
    pixels = pixel_grid(problem.domain)
    prediction, reference = (
        rasterise(partial(sample.values, field, shown), pixels)
        if problem.domain.region
        else sample.values(field, shown, pixels)
        for field in (sample.prediction, sample.reference)
    )
    return Animation(title, pixels, sample.stated_times[shown], prediction, reference)


def _animation_on_own_shape(sample: HeldOutSample, shown: np.ndarray, title: str) -> Animation:
    pixels, mesh = pixel_grid(sample.box, is_shaped=True), sample.mesh
    points = replace(Points.from_array(sample.inputs.problem.domain, pixels.to_array()), fixed=True)
    prediction, reference = (
        sample.values(field, shown, points).reshape(len(shown), -1, *pixels.shape)
        for field in (sample.prediction, sample.reference)
    )
    outline = []
    if len(pixels.shape) == 2:
        outline = list(mesh.facet_mesh(mesh.boundary_facets).map(np.linspace(0, 1, 9)[:, None]))
    return Animation(title, pixels, sample.stated_times[shown], prediction, reference, outline)


def _render_png(
    problem: Problem,
    animation: Animation | SolidAnimation,
    sample: HeldOutSample,
    metrics: ErrorMetrics,
) -> bytes:
    """Return a PNG with one row for each field, and for each output that is one too."""
    figure, panels = new_figure(len(shown_names(problem)), animation.title)
    for index, (name, row) in enumerate(zip(shown_names(problem), panels, strict=True)):
        plot_views(row[:3], animation, index, name)
        _plot_errors(row[3], sample, metrics, problem.result_names.index(name), name, problem)
    return as_png(figure)


def _plot_errors(
    panel: Axes,
    sample: HeldOutSample,
    metrics: ErrorMetrics,
    index: int,
    name: str,
    problem: Problem,
) -> None:
    """Draw the errors against time or, for a steady problem, against their percentile."""
    # An error of exactly zero has no place on a logarithmic axis.
    floor = 1e-9 * metrics.typical_variation()[index]
    all_x = problem.domain.clock(metrics.times.ravel())
    all_errors = metrics.error[..., index].ravel() + floor
    x, measured = sample.stated_times, sample.error[:, index] + floor
    stated, steady = sample.estimated_error[:, index], problem.domain.steady
    if steady:
        all_x, all_errors = np.linspace(0, 100, len(all_errors)), np.sort(all_errors)
        x, measured, stated = np.array([0, 100]), measured.repeat(2), stated.repeat(2)
    panel.plot(all_x, all_errors, ".", color="0.75", markersize=2, label="measured, all samples")
    panel.plot(x, measured, color="C0", label="measured, this sample")
    # The reference may be on the model's own mesh, whose error is then stated and not measured.
    shares_mesh = problem.domain.mesh is not None or uses_few_solves(problem)
    label = "stated, with the mesh's own error" if shares_mesh else "stated, this sample"
    panel.plot(x, stated, "--", color="C3", label=label)
    label = "% of samples with a smaller error" if steady else "t"
    finish_error_panel(panel, f"{name}: root mean square error", label)
