"""A classical solve of one solution's problem, as a second opinion."""

import time
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kacflow.errors import InputError
from kacflow.model.patchwork import Patchwork
from kacflow.problem.documents import changed
from kacflow.problem.domain import Interval
from kacflow.problem.problem import Problem
from kacflow.solvers import default_scheme
from kacflow.solvers.march import Solver
from kacflow.solvers.posed import ObliqueWallError
from kacflow.solvers.refine import refine, starting_resolution
from kacflow.solvers.scheme import WorkLimitError
from kacflow.space.base import Space
from kacflow.space.derived import check_derivable, check_tabulated_fields, with_outputs
from kacflow.space.features import find_features
from kacflow.space.inputs import Inputs
from kacflow.space.points import Points
from kacflow.training.budget import Budget

FRAMES = 10
_SHARE = 0.012  # of the effort, for the finest solve
_MOST_SECONDS = 0.1  # as a share of the budget, after which the solver stops
_STEP_CONTROL = 1e-4  # of how the fields vary
_FINEST = 1e-8  # of how the fields vary


def frame_times(span: Interval) -> np.ndarray:
    return span.low + span.length * (np.arange(FRAMES) + 0.5) / FRAMES


@dataclass(frozen=True, eq=False)
class Classical:
    solver: str
    space: Space
    times: np.ndarray
    values: np.ndarray  # (times, fields, *shape)
    error: np.ndarray  # (fields,)
    problem: Problem
    coarser: tuple[np.ndarray, ...]  # the values of the solves that the error is from

    @property
    def points(self) -> Points:
        return self.space.points(self.space.shape_of(self.values))

    def differences(self, model: Patchwork) -> np.ndarray:
        """The network, less this."""
        return on_frames(model, self.points, self.times) - self.values

    def gap(self, model: Patchwork) -> np.ndarray:
        return np.asarray(np.sqrt(np.mean(self.space.rms(self.differences(model)) ** 2, axis=0)))

    def variation(self) -> np.ndarray:
        spread, means = self.space.spread(self.values), self.space.mean(self.values)
        return np.asarray(np.sqrt(np.mean(spread**2, axis=0) + means.var(axis=0)) + 1e-300)

    @cached_property
    def outputs(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The outputs' means over space (times, outputs), and their errors (outputs,)."""
        try:
            check_derivable(self.problem)
        except InputError:
            return None
        inputs, first = Inputs(self.problem, 1, {}), len(self.problem.fields)
        means = [
            self.space.mean(with_outputs(inputs, values[None], self.times))[0, :, first:]
            for values in (*self.coarser, self.values)
        ]
        changes = np.abs(np.diff(means, axis=0)).sum(axis=0)
        return means[-1], 2 * np.sqrt(np.mean(changes**2, axis=0))


def on_frames(model: Patchwork, points: Points, times: np.ndarray) -> np.ndarray:
    """(times, fields, *points)."""
    return np.array([np.moveaxis(model(points.mesh() | {"t": t}), -1, 0) for t in times])


def solve_classically(problem: Problem, budget: Budget) -> Classical | None:
    """As well as a small share of the effort buys. None if no solver can, for that.

    It raises SolveError if the solver applies and finds no solution.
    """
    scheme, effort = default_scheme(problem), budget.effort
    inputs = Inputs(problem, 1, {})
    domain = problem.domain
    try:
        scheme.check(problem)
    except InputError:
        return None
    deadline = time.monotonic() + budget.deadline(_MOST_SECONDS) - budget.started
    solver = Solver(scheme, problem, find_features(inputs), _STEP_CONTROL, deadline)
    times = np.array([domain.time.high]) if domain.steady else frame_times(domain.time)
    space = solver.space
    start = starting_resolution(solver, inputs, times, 1)
    try:
        scheme.check_inputs(inputs, start.shape)
    except ObliqueWallError:
        return None
    if solver.cost(start, times) > 2 * _SHARE * effort:
        return None
    try:
        refined = refine(
            solver,
            inputs,
            times,
            start,
            lambda v: _FINEST * space.spread(v).max(axis=1, keepdims=True),
            _SHARE * effort,
        )
    except WorkLimitError:
        return None
    check_tabulated_fields(problem, refined.values, axis=2)
    return Classical(
        scheme.name,
        space,
        times,
        refined.values[0],
        np.sqrt(np.mean(refined.error[0] ** 2, axis=0)),
        problem,
        tuple(values[0] for values in refined.last_three[:2]),
    )


def with_fitted(problem: Problem, values: dict[str, dict[str, np.ndarray] | float]) -> Problem:
    """The forward problem. A function is given as its lines by coordinate, and its `value`."""
    changes: dict[str, object] = {}
    for name, value in values.items():
        unknown = problem.unknowns[name]
        table = {"values": value, "variable": "value", "of": unknown.of, "interpolate": "cubic"}
        changes[unknown.place] = table if unknown.of else value
    document = changed(problem.document, changes)
    del document["observations"]
    return Problem(problem.folder, **document)
