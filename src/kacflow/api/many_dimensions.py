"""The trained models of a domain with `dimensions`, and their predictor."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.api.arguments import ArraySource, as_points, diagonal_points, parameter_rows
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.api.solution import SolutionBatch
from kacflow.api.trained import StatedAnswer, TrainedModel
from kacflow.defaults import paths as defaults
from kacflow.defaults import prediction
from kacflow.errors import InputError
from kacflow.estimators.operators.membership import out_of_range
from kacflow.estimators.paths.monte_carlo import PathSolve, PathSolver
from kacflow.estimators.paths.prediction import StatedSolution, error_over
from kacflow.files.naming import Hints
from kacflow.inputs.batch import Inputs
from kacflow.models.function import HORIZON_RTOL
from kacflow.models.point_outputs import point_outputs
from kacflow.numerics.namespace import namespace_of
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance
from kacflow.runs import folder
from kacflow.spaces.points import Points
from kacflow.spaces.queries import Queries, elapsed_of
from kacflow.spaces.sampling import PointSet

_CHUNK_VALUES = 2**21


def _stated(run: folder.Run) -> StatedSolution:
    with jax.ensure_compile_time_eval():  # it is kept, and may first be needed under `jit`
        solution = jax.device_put(run.components["solution"])
    limits = run.result.get("limits", {})
    return StatedSolution(
        solution, point_outputs(run.problem), run.components["error_model"], limits
    )


def _elapsed(times: Any, problem: Problem, xp: Any) -> Any:
    """Return the time that has elapsed at the user's times, or NaN outside the problem's span."""
    if problem.domain.steady:
        return xp.ones_like(times)
    elapsed, length = elapsed_of(times, problem), problem.domain.time.length
    is_within = abs(elapsed / length - 0.5) <= 0.5 + HORIZON_RTOL
    return xp.where(is_within, xp.where(elapsed < 0, 0, elapsed), np.nan)


def _out_of_range(problem: Problem, parameters: np.ndarray) -> np.ndarray:
    values = dict(zip(problem.random, parameters.T, strict=True))
    return out_of_range(Inputs(problem, len(parameters), values))


def _violations(problem: Problem, parameters: Any, values: np.ndarray) -> dict[str, np.ndarray]:
    """Return which inputs (N,) fail each test, given their results (N, times, results, points)."""
    return {
        "parameters": _out_of_range(problem, parameters),
        "finite answer": ~namespace_of(values).isfinite(values[:, :, 0]).all(axis=(1, 2)),
    }


class PathSolution(OneSolution):
    """One solution in many dimensions. `predict` also gives `NAME_error`, at each point."""

    @cached_property
    def _stated(self) -> StatedSolution:
        return _stated(self._run)

    @property
    def _result_names(self) -> tuple[str, ...]:
        names = self.problem.result_names
        return (*names, *(f"{name}_error" for name in names))

    def _queries(self, points: Mapping[str, Any], xp: Any) -> tuple[Queries, tuple[int, ...]]:
        domain = self.problem.domain
        *components, times = xp.broadcast_arrays(
            *(points[a] for a in domain.axes), points.get("t", 0.0)
        )
        positions = xp.stack(components, axis=-1).reshape(-1, len(components))
        return Queries(
            positions, _elapsed(times.ravel(), self.problem, xp), positions[:, :0]
        ), times.shape

    def _traced(self, points: dict[str, Array], outputs: bool) -> dict[str, Array]:
        queries, shape = self._queries(points, jnp)
        results = self._stated(queries, outputs).T
        return {
            n: v.reshape(shape) for n, v in zip(self.problem.result_names, results, strict=False)
        }

    def _with_errors(self, points: dict[str, Array]) -> tuple[dict[str, Any], dict[str, Any]]:
        names, queries = self.problem.result_names, self._queries(points, jnp)[0]
        values, errors = (each[0] for each in self._stated.with_errors(queries))
        return dict(zip(names, values, strict=True)), dict(zip(names, errors, strict=True))

    def _evaluate(self, points: PointSet) -> dict[str, np.ndarray]:
        results = np.concatenate(self._stated.with_errors(self._queries(points, np)[0]), axis=1)
        return dict(zip(self._result_names, results.T, strict=True))


class PathModel(Model):
    """A surrogate in many dimensions, for any values of the random numbers."""

    def __init__(self, run: folder.Run) -> None:
        TrainedModel.__init__(self, run)
        self.stated = _stated(run)
        self._nodes = diagonal_points(run.problem.domain)

    @property
    def coordinates(self) -> dict[str, np.ndarray]:
        """The points at which it answers unless `at` says otherwise: along the main diagonal."""
        return self._nodes.coordinates

    @property
    def _input_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.problem.random, ())

    def __call__(
        self,
        inputs: Mapping[str, Any],
        t: Any = None,
        *,
        at: ArraySource | None = None,
        outputs: bool = True,
        native: bool = False,
    ) -> dict[str, Array]:
        """Evaluate the field and the outputs, as `Model.__call__` says. It is always `native`."""
        problem = self.problem
        if set(inputs) != set(problem.random) or any(map(jnp.ndim, inputs.values())):
            raise InputError(f"Give one number for each of {', '.join(problem.random)}, by name.")
        if (t is None) != problem.domain.steady:
            raise InputError("Give a time t, unless the problem is steady.")
        times = jnp.asarray(0 if t is None else t, float)
        points = (as_points(at, problem.domain, Hints()) or self._nodes).to_array()
        results = self.stated(self._queries(inputs, times, points), outputs)
        by_result = results.T.reshape(-1, *times.shape, len(points))
        return dict(zip(problem.result_names, by_result, strict=False))

    def _queries(self, inputs: Mapping[str, Any], times: Array, points: np.ndarray) -> Queries:
        parameters = jnp.stack([jnp.asarray(inputs[name], float) for name in self.problem.random])
        return Queries(
            jnp.tile(points, (times.size, 1)),
            jnp.repeat(_elapsed(times.ravel(), self.problem, jnp), len(points)),
            jnp.tile(parameters, (times.size * len(points), 1)),
        )

    def _with_errors(
        self, inputs: Mapping[str, Any], t: Any, points: Points, float32_network: bool
    ) -> StatedAnswer:
        names, rows = self.problem.result_names, points.to_array()
        queries = self._queries(inputs, t, rows)
        values, bounds = (each.T for each in self.stated.with_errors(queries))
        violations = _violations(self.problem, queries.parameters[:1], values[None, None])
        trusted = ~jnp.stack(list(violations.values())).any()
        errors = error_over(rows, bounds)
        return dict(zip(names, values, strict=True)), dict(zip(names, errors, strict=True)), trusted

    def _predictor(
        self, times: np.ndarray, points: Points, fallback: bool, count: int, native: bool
    ) -> "PathPredictor":
        return PathPredictor(
            self.problem, self.stated, self.relative_error, times, points, fallback
        )


@dataclass(frozen=True, eq=False)
class PathPredictor:
    """Answers batches of inputs at fixed times and points, as `Predictor` does for a grid."""

    problem: Problem
    stated: StatedSolution
    relative_error: float
    times: np.ndarray
    points: Points
    fallback: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input's results: (times, fields + outputs, points)."""
        return (len(self.times), len(self.problem.result_names), *self.points.shape)

    def at_verified_points(self) -> tuple["PathPredictor", np.ndarray]:
        """Return a predictor at a few of the points, which paths can check, and their weights."""
        rows = self.points.to_array()
        rows = rows[:: math.ceil(len(rows) / defaults.VERIFIED_POINTS)]
        points = Points.from_array(self.problem.domain, rows)
        return replace(self, points=points), np.full(len(rows), 1 / len(rows))

    def batches(self, arrays: dict[str, np.ndarray]) -> Iterator[SolutionBatch]:
        """Answer a user's arrays, in order, in batches that bound the memory."""
        table, size = (
            parameter_rows(self.problem, arrays),
            max(1, _CHUNK_VALUES // math.prod(self.shape)),
        )
        for first in range(0, len(table), size):
            rows = table[first : first + size]
            values, errors = self._answer(rows, self.problem.domain.clock(self.times))
            violations = _violations(self.problem, rows, values)
            trusted = ~np.any(list(violations.values()), axis=0)
            errors[~trusted] = np.nan
            notes = {name: int(each.sum()) for name, each in violations.items()} | {"unmet": 0}
            if self.fallback and not trusted.all():
                solved = self._solve(rows[~trusted], prediction.SIMULATE_RTOL_PARTICLES)
                values[~trusted], errors[~trusted] = solved.values, solved.errors
                notes["unmet"] = int(not solved.converged)
            yield SolutionBatch(
                self.problem, self.points, self.times, values, errors, trusted, notes
            )

    def initial_values(self, arrays: dict[str, np.ndarray]) -> np.ndarray | None:
        """Return the results where the data are given, (N, 1, results, points); None if steady."""
        problem, start = self.problem, np.array([self.problem.start_time])
        return (
            None
            if problem.domain.steady
            else self._answer(parameter_rows(problem, arrays), start)[0]
        )

    def solve_classically(
        self, arrays: dict[str, np.ndarray], rows: np.ndarray, accuracy_ratio: float
    ) -> PathSolve:
        """Solve these rows by paths, `accuracy_ratio` times as accurately as the surrogate."""
        chosen = {name: values[rows] for name, values in arrays.items()}
        return self.solve_to(chosen, self.relative_error / accuracy_ratio)

    def solve_to(self, arrays: dict[str, np.ndarray], rtol: float) -> PathSolve:
        """Solve a user's arrays by paths, to this relative error."""
        parameters = parameter_rows(self.problem, arrays)
        return self._solve(parameters, rtol, not _out_of_range(self.problem, parameters).any())

    def _answer(self, parameters: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.stated.on_grid(
            parameters, _elapsed(times, self.problem, np), self.points.to_array()
        )

    def _solve(self, parameters: np.ndarray, rtol: float, from_network: bool = False) -> PathSolve:
        return PathSolver(
            self.problem,
            _elapsed(self.problem.domain.clock(self.times), self.problem, np),
            self.points.to_array(),
            Tolerance(rtol, {}),
            prediction.DEFAULT_PARTICLE_STEPS,
            self.stated.solution if from_network else None,
        ).solve(parameters)
