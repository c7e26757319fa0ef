"""A classical solve of one solution's problem, as a second opinion."""

import time
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kacflow.defaults import estimators as defaults
from kacflow.defaults.collocation import COSTLY_CHECK_FRACTION
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.methods.collocation.trial.corners import velocity_jumps
from kacflow.models.solution import TimeWindowedSolution
from kacflow.outputs.compute import check_output_expressions, check_tabulated_fields, output_at
from kacflow.outputs.unbounded import UnboundedNotes
from kacflow.problem.documents import apply_changes
from kacflow.problem.domain import Interval
from kacflow.problem.forms.strong import nullspace_fields
from kacflow.problem.problem import Problem
from kacflow.solvers import default_scheme
from kacflow.solvers.fem.well_posed import ObliqueBoundaryError
from kacflow.solvers.output_errors import RefinedOutputs
from kacflow.solvers.refine import RefinementResult, refine, starting_resolution
from kacflow.solvers.scheme import WorkLimitError
from kacflow.solvers.singularities.search import family_notes
from kacflow.solvers.solver import Solver
from kacflow.spaces.field import Field
from kacflow.spaces.norms import pooled_std, rms
from kacflow.spaces.points import Points
from kacflow.training.budget import Budget


def snapshot_times(span: Interval) -> np.ndarray:
    """Return the times of the classical solve: the midpoints of equal parts of the span."""
    count = defaults.CLASSICAL_SNAPSHOTS
    return span.low + span.length * (np.arange(count) + 0.5) / count


@dataclass(frozen=True, eq=False)
class ClassicalSolution:
    """A solve on a grid or a mesh, with the error that its refinement suggests."""

    solver: str  # the scheme's name
    times: np.ndarray
    solution: Field  # (times, fields)
    error: np.ndarray  # (fields,): the root mean square over space and time
    problem: Problem
    output_errors: np.ndarray | None  # (outputs,), likewise; None if it can compute none
    unbounded: UnboundedNotes

    @property
    def points(self) -> Points:
        """The nodes of the solve."""
        return self.solution.space.points

    def rows(self, times: np.ndarray) -> np.ndarray:
        """Return the positions of some of its times."""
        return np.searchsorted(self.times, times).clip(max=len(self.times) - 1)

    def differences(self, model: TimeWindowedSolution) -> Field:
        """Return the network less this solution, (times, fields), at its nodes.

        A field that is fixed only up to a constant, as a pressure is, loses its mean difference.
        """
        gaps = self._gaps(model)
        levels = self._free_levels(gaps)[(..., *[None] * len(gaps.shape))]
        return gaps.with_coefficients(gaps.coefficients - levels)

    def levelled_with(self, model: TimeWindowedSolution) -> Field:
        """Return the solution (times, fields), with the network's value for any free constant."""
        levels = self._free_levels(self._gaps(model))[(..., *[None] * len(self.solution.shape))]
        return self.solution.with_coefficients(self.solution.coefficients + levels)

    def _gaps(self, model: TimeWindowedSolution) -> Field:
        gaps = evaluate_snapshots(model, self.points, self.times) - self.solution.coefficients
        return self.solution.with_coefficients(np.where(self._is_near_jump, 0, gaps))

    def _free_levels(self, gaps: Field) -> np.ndarray:
        is_free = np.isin(self.problem.fields, nullspace_fields(self.problem))
        return np.where(is_free, gaps.mean(), 0)

    @cached_property
    def _is_near_jump(self) -> np.ndarray:
        """Mark the nodes beside a corner at which a prescribed velocity jumps."""
        if not (jumps := [corner.position for corner in velocity_jumps(self.problem)]):
            return np.zeros((), bool)
        distances = np.abs(np.subtract.outer(self.points.to_array() @ [1, 1j], jumps)).min(axis=1)
        radius = defaults.VELOCITY_JUMP_RADIUS * max(self.problem.domain.lengths)
        return np.asarray(distances.reshape(self.solution.shape) < radius)

    def rms_difference(self, model: TimeWindowedSolution) -> np.ndarray:
        """Return the root mean square of `differences` over space and time, (fields,)."""
        return rms(self.differences(model).rms(), axis=0)

    def output_at(self, name: str, points: Points) -> np.ndarray:
        """Evaluate an output as (times, *points.shape), or as (times,) if it is one number.

        Any unknowns in it have their fitted values.
        """
        inputs, output = Inputs(self.problem, 1, {}), self.problem.outputs[name]
        return np.asarray(output_at(inputs, self.solution[None], self.times, output, points)[0])

    def variation(self) -> np.ndarray:
        """Return the standard deviation over space and time, (fields,). It is never zero.

        It is an upper bound on the variation, since it ignores the change from the start.
        """
        return np.asarray(pooled_std(self.solution.mean(), self.solution.std(), axis=0) + 1e-300)


def _assess_outputs(refined: RefinementResult) -> tuple[np.ndarray | None, UnboundedNotes]:
    """Return the outputs' errors and which are unbounded, if a solve can compute the outputs."""
    inputs, times = refined.hierarchy.inputs, refined.hierarchy.times
    try:
        check_output_expressions(inputs.problem)
    except InputError:
        return None, {}
    if not inputs.problem.outputs:
        return None, {}
    errors = RefinedOutputs(inputs, times, defaults.CLASSICAL_REFINEMENT_RTOL).errors(refined)
    return defaults.CLASSICAL_OUTPUT_SAFETY_FACTOR * rms(errors[0], axis=0), family_notes(refined)


def evaluate_snapshots(
    model: TimeWindowedSolution, points: Points, times: np.ndarray
) -> np.ndarray:
    """Return the network's values, (times, fields, *points)."""
    return np.array([np.moveaxis(model(points.meshgrid() | {"t": t}), -1, 0) for t in times])


def solve_classically(problem: Problem, budget: Budget) -> ClassicalSolution | None:
    """Solve as accurately as a small part of the budget allows. None if no solver can, for that.

    Raises:
        SolveError: The solver applies, and finds no solution.
    """
    scheme, domain = default_scheme(problem), problem.domain
    inputs = Inputs(problem, 1, {})
    is_costly = domain.part or (len(problem.fields) > 1 and not scheme.is_spectral)
    fraction = COSTLY_CHECK_FRACTION if is_costly else defaults.CLASSICAL_BUDGET_FRACTION
    max_cost = fraction * budget.work_budget
    try:
        scheme.check(problem)
    except InputError:
        return None
    seconds = budget.deadline(defaults.CLASSICAL_DEADLINE_FRACTION) - budget.start_time
    deadline = time.monotonic() + seconds
    features = find_feature_scales(inputs)
    solver = Solver(scheme, problem, features, defaults.CLASSICAL_STEP_RTOL, deadline)
    times = np.array([domain.time.high]) if domain.steady else snapshot_times(domain.time)
    start = starting_resolution(solver, inputs, times, 1)
    try:
        scheme.check_inputs(inputs, start.shape)
    except ObliqueBoundaryError:
        return None
    if solver.cost(start, times) > 2 * max_cost:
        return None

    def allowed_error(solution: Field) -> np.ndarray:
        largest_std = solution.std().max(axis=1, keepdims=True)
        return np.asarray(defaults.CLASSICAL_REFINEMENT_RTOL * largest_std)

    try:
        refined = refine(solver, inputs, times, start, allowed_error, max_cost)
    except WorkLimitError:
        return None
    check_tabulated_fields(problem, refined.solution.coefficients, axis=2)
    return ClassicalSolution(
        scheme.name,
        times,
        refined.solution[0],
        rms(refined.error[0], axis=0),
        problem,
        *_assess_outputs(refined),
    )


def forward_problem(problem: Problem, values: dict[str, dict[str, np.ndarray] | float]) -> Problem:
    """Return the problem with these values for its unknowns, and without its observations.

    A function is given as a grid: its lines by coordinate, and its `value` on them.
    """
    changes: dict[str, object] = {}
    for name, value in values.items():
        unknown = problem.unknowns[name]
        if isinstance(value, dict) and "t" in value:
            value = value | {"t": problem.domain.clock(value["t"])}
        table = {"values": value, "variable": "value", "of": unknown.axes, "interpolate": "cubic"}
        changes[unknown.location] = table if unknown.axes else value
    document = apply_changes(problem.document, changes)
    del document["observations"]
    return Problem(problem.folder, **document)
