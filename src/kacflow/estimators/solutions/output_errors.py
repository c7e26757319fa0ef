"""The error of one solution's outputs, from that of its fields and from their quadrature."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from sympy import Expr

from kacflow.defaults import estimators as defaults
from kacflow.estimators.solutions.field_errors import FieldErrors
from kacflow.methods.collocation.quadrature import reduction_rule
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualContext, ResidualRows
from kacflow.models.solution import TimeWindowedSolution
from kacflow.problem.language.symbolic import (
    Maximum,
    Piecewise,
    level_sets_in,
    names_in,
    reductions_in,
)
from kacflow.problem.outputs import coordinates_of, varies_in_space
from kacflow.spaces.norms import rms
from kacflow.spaces.points import Points
from kacflow.spaces.sampling import PointSet, count_points, select_points


class OutputEstimate(NamedTuple):
    """One output at a few points, and its error."""

    error: float  # the root mean square; NaN if it is unverified
    values: np.ndarray  # the network's
    corrected: np.ndarray  # the same with the defect correction, where that is to be believed


@dataclass(frozen=True, eq=False)
class OutputEvaluator:
    """An output of the network at some points. Its reductions use a rule of about `nodes` nodes."""

    context: ResidualContext
    expression: Expr
    model: TimeWindowedSolution
    points: PointSet
    nodes: int

    @cached_property
    def rows(self) -> CollocationSystem:
        """The output as one row for each point, which also reads the quadrature's points."""
        context = replace(self.context, quadrature=reduction_rule(self.context.problem, self.nodes))
        return CollocationSystem(context, [ResidualRows((self.expression,), [self.points])])

    @cached_property
    def jets(self) -> np.ndarray:
        """The network's derivatives at `rows.points`, (points, orders, fields)."""
        return self.model.jets(self.rows.points, self.context.orders)

    @cached_property
    def values(self) -> np.ndarray:
        """The output at each of `points`."""
        return self.rows.values(self.jets, self.model.unknown_values)

    def response(self, change: np.ndarray) -> np.ndarray:
        """Return how far `values` move if `jets` change by this much."""
        moved = self.rows.values(self.jets + change, self.model.unknown_values)
        return np.asarray(moved - self.values)

    def absolute_response(self, change: np.ndarray) -> np.ndarray:
        """Return the linear `response`, with no cancellation between the points that it reads."""
        linear = self.rows.linearise(self.jets, self.model.unknown_values)
        by_point = np.einsum("psf,psf->p", linear.d_jets, change[linear.points])
        return linear.sum_by_row(np.abs(by_point))

    def quadrature_error(self) -> float:
        """Return the largest root mean square change in `values` on coarser rules."""
        if not reductions_in(self.expression):
            return 0.0
        is_rough = self.expression.has(Piecewise, Maximum)
        fractions = defaults.COARSE_RULES_AT_JUMPS if is_rough else defaults.COARSE_RULES
        others = (replace(self, nodes=round(fraction * self.nodes)) for fraction in fractions)
        return max(float(rms(other.values - self.values)) for other in others)

    def switching_error(self, change: np.ndarray, gain: float) -> float:
        """Return what a `where` adds to the effect of this change in the jets.

        A small change flips the switch at none of the points, so it is magnified by the `gain`.
        The measure of the set that flips grows in proportion.
        """
        fields = set(self.context.problem.fields)
        if not any(names_in(level) & fields for level in level_sets_in(self.expression)):
            return 0.0
        flips = rms(self.response(gain * change) - gain * self.response(change))
        return float(flips / (gain if reductions_in(self.expression) else np.sqrt(gain)))


def estimate_outputs(fields: FieldErrors) -> list[OutputEstimate]:
    """Estimate the error of each of the problem's outputs, from that of the fields."""
    expressions = fields.pointwise.formulation.problem.outputs.values()
    with np.errstate(all="ignore"):
        return [_estimate(fields, index, output) for index, output in enumerate(expressions)]


def _estimate(fields: FieldErrors, index: int, expression: Expr) -> OutputEstimate:
    """Add in squares: the fields' effect, switches, quadrature, and the unknowns' uncertainty."""
    pointwise, context = fields.pointwise, fields.pointwise.formulation.context
    count = defaults.REDUCED_OUTPUT_POINTS if reductions_in(expression) else defaults.OUTPUT_POINTS
    count = count if coordinates_of(expression, context.problem.domain) else 1
    points = select_points(pointwise.sample_points, slice(count))
    output = OutputEvaluator(context, expression, fields.answer, points, defaults.OUTPUT_NODES)

    values, changes, error_jets = pointwise.responses(output.rows)
    if second := pointwise.second_model:
        error_jets = second.jets(output.rows.points, context.orders) - output.jets
        moved = output.rows.values(output.jets + error_jets, second.unknown_values) - values
    else:
        error_jets = fields.shortfall * error_jets
        if fields.answer is not pointwise.model:
            error_jets += pointwise.model.jets(output.rows.points, context.orders) - output.jets
            values = output.values
        moved = output.response(error_jets)
    relative_error = np.max(fields.total / fields.normalisation.scales)
    gain = max(1, defaults.SWITCH_PERTURBATION / relative_error)
    uncancelled = defaults.UNCANCELLED_FRACTION * rms(output.absolute_response(error_jets))
    effect = float(max(rms(moved), uncancelled))
    parts = [effect, output.switching_error(error_jets, gain), output.quadrature_error()]
    error = np.nan if pointwise.unreliable_reason else float(np.linalg.norm(parts))

    if compared := _classical_gap(fields, index, output):
        error = _confined(error, *compared, context.problem.domain.steady)
    error = np.hypot(error, rms(fields.uncertainty(changes[:, 1:]))) + 1e-15 * rms(values)
    corrected = values if pointwise.unreliable_reason or second else values + moved
    return OutputEstimate(float(error), values, corrected)


def _classical_gap(
    fields: FieldErrors, index: int, output: OutputEvaluator
) -> tuple[float, float] | None:
    """Return the output's gap to the classical solve's, and that one's own error.

    Both are root mean squares over the solve's times. None if there is no such solve.
    """
    classical, domain = fields.classical, output.context.problem.domain
    if not classical or classical.output_errors is None:
        return None
    varies = varies_in_space(output.expression, domain)
    count = count_points(output.points) if varies else len(classical.times)
    points = select_points(fields.pointwise.sample_points, slice(count))
    snapshots = np.arange(count) % len(classical.times)
    in_space = Points(domain, {axis: points[axis] for axis in domain.axes}, scattered=True)
    expected = classical.output_at(list(classical.problem.outputs)[index], in_space)
    expected = expected[snapshots, np.arange(count)] if varies else expected
    if not domain.steady:
        output = replace(output, points=points | {"t": classical.times[snapshots]})
    return float(rms(output.values - expected)), float(classical.output_errors[index])


def _confined(estimate: float, gap: float, solver_error: float, is_steady: bool) -> float:
    """Bring an estimate, which may be NaN, within what a classical solve allows.

    In time it is not lowered, since an output may be far off between the snapshots.
    """
    if not np.isfinite(gap + solver_error):
        return estimate
    if np.isnan(estimate):
        return gap + solver_error
    raised = max(estimate, gap - solver_error)
    return min(raised, gap + solver_error) if is_steady else raised
