"""A classical solve of one solution's problem, as a second opinion."""

import time
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.models.solution import TimeWindowedSolution
from kacflow.outputs.compute import check_output_expressions, check_tabulated_fields, with_outputs
from kacflow.problem.documents import apply_changes
from kacflow.problem.domain import Interval
from kacflow.problem.problem import Problem
from kacflow.solvers import default_scheme
from kacflow.solvers.fem.well_posed import ObliqueBoundaryError
from kacflow.solvers.refine import refine, starting_resolution
from kacflow.solvers.scheme import WorkLimitError
from kacflow.solvers.solver import Solver
from kacflow.spaces.field import Field
from kacflow.spaces.points import Points
from kacflow.training.budget import Budget

CLASSICAL_SNAPSHOTS = 10
_BUDGET_FRACTION = 0.012  # of the effort, for the finest solve
_DEADLINE_FRACTION = 0.1  # as a share of the budget, after which the solver stops
_STEP_RTOL = 1e-4  # of how the fields vary
_REFINEMENT_RTOL = 1e-8  # of how the fields vary


def snapshot_times(span: Interval) -> np.ndarray:
    return span.low + span.length * (np.arange(CLASSICAL_SNAPSHOTS) + 0.5) / CLASSICAL_SNAPSHOTS


@dataclass(frozen=True, eq=False)
class ClassicalSolution:
    solver: str
    times: np.ndarray
    solution: Field  # (times, fields)
    error: np.ndarray  # (fields,)
    problem: Problem
    coarse_solutions: tuple[Field, ...]  # the solves that the error is from

    @property
    def points(self) -> Points:
        return self.solution.space.points

    def differences(self, model: TimeWindowedSolution) -> Field:
        """The network, less this."""
        values = evaluate_snapshots(model, self.points, self.times)
        return self.solution.with_coefficients(values - self.solution.coefficients)

    def rms_difference(self, model: TimeWindowedSolution) -> np.ndarray:
        return np.asarray(np.sqrt(np.mean(self.differences(model).rms() ** 2, axis=0)))

    def variation(self) -> np.ndarray:
        spread, means = self.solution.std(), self.solution.mean()
        return np.asarray(np.sqrt(np.mean(spread**2, axis=0) + means.var(axis=0)) + 1e-300)

    @cached_property
    def outputs(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The outputs' means over space (times, outputs), and their errors (outputs,)."""
        try:
            check_output_expressions(self.problem)
        except InputError:
            return None
        inputs, first = Inputs(self.problem, 1, {}), len(self.problem.fields)
        means = [
            with_outputs(inputs, solution[None], self.times).mean()[0, :, first:]
            for solution in (*self.coarse_solutions, self.solution)
        ]
        changes = np.abs(np.diff(means, axis=0)).sum(axis=0)
        return means[-1], 2 * np.sqrt(np.mean(changes**2, axis=0))


def evaluate_snapshots(
    model: TimeWindowedSolution, points: Points, times: np.ndarray
) -> np.ndarray:
    """(times, fields, *points)."""
    return np.array([np.moveaxis(model(points.meshgrid() | {"t": t}), -1, 0) for t in times])


def solve_classically(problem: Problem, budget: Budget) -> ClassicalSolution | None:
    """As well as a small share of the effort buys. None if no solver can, for that.

    It raises SolveError if the solver applies and finds no solution.
    """
    scheme, effort = default_scheme(problem), budget.work_budget
    inputs = Inputs(problem, 1, {})
    domain = problem.domain
    try:
        scheme.check(problem)
    except InputError:
        return None
    deadline = time.monotonic() + budget.deadline(_DEADLINE_FRACTION) - budget.start_time
    solver = Solver(scheme, problem, find_feature_scales(inputs), _STEP_RTOL, deadline)
    times = np.array([domain.time.high]) if domain.steady else snapshot_times(domain.time)
    start = starting_resolution(solver, inputs, times, 1)
    try:
        scheme.check_inputs(inputs, start.shape)
    except ObliqueBoundaryError:
        return None
    if solver.cost(start, times) > 2 * _BUDGET_FRACTION * effort:
        return None
    try:
        refined = refine(
            solver,
            inputs,
            times,
            start,
            lambda solution: _REFINEMENT_RTOL * solution.std().max(axis=1, keepdims=True),
            _BUDGET_FRACTION * effort,
        )
    except WorkLimitError:
        return None
    check_tabulated_fields(problem, refined.solution.coefficients, axis=2)
    return ClassicalSolution(
        scheme.name,
        times,
        refined.solution[0],
        np.sqrt(np.mean(refined.error[0] ** 2, axis=0)),
        problem,
        tuple(values[0] for values in refined.last_three[:2]),
    )


def forward_problem(problem: Problem, values: dict[str, dict[str, np.ndarray] | float]) -> Problem:
    """The forward problem. A function is given as its lines by coordinate, and its `value`."""
    changes: dict[str, object] = {}
    for name, value in values.items():
        unknown = problem.unknowns[name]
        table = {"values": value, "variable": "value", "of": unknown.axes, "interpolate": "cubic"}
        changes[unknown.location] = table if unknown.axes else value
    document = apply_changes(problem.document, changes)
    del document["observations"]
    return Problem(problem.folder, **document)
