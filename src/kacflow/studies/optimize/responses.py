"""The readings at any coordinates: from the surrogate, with its errors, and from a solver."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kacflow.api.arguments import equation_times
from kacflow.api.many_dimensions import PathPredictor
from kacflow.api.model import Model
from kacflow.defaults import optimize as defaults
from kacflow.defaults import prediction
from kacflow.errors import InputError
from kacflow.inputs.events import fixed_events, input_events
from kacflow.inputs.user_arrays import resample_inputs
from kacflow.outputs.compute import check_output_expressions
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.forms.lowering import lowered
from kacflow.problem.language.symbolic import level_sets_in, names_in
from kacflow.problem.settings import Tolerance
from kacflow.report.words import describe_unbounded
from kacflow.solvers import default_scheme
from kacflow.solvers.shapes import solve_on_shapes
from kacflow.spaces.points import Points
from kacflow.studies.coordinates import InputCoordinates
from kacflow.studies.optimize.goals import Goal, Readings
from kacflow.studies.optimize.over_time import AtTime, Peak, Series, TimeIntegral


class Responses:
    """What the goals read, as a function of a vector of `coordinates`.

    Attributes:
        times: The user's increasing times, at which the surrogate is read.
        solves: How many inputs have been solved classically.
    """

    def __init__(
        self, coordinates: InputCoordinates, readings: Readings, goals: Sequence[Goal]
    ) -> None:
        self.coordinates, self.readings, self.solves = coordinates, readings, 0
        self._trained = model = coordinates.model
        self._model: Model = model._with_outputs(readings.added) if readings.added else model
        self._problem = problem = lowered(self._model.problem)
        self._used = set().union(*(names_in(goal.value) for goal in goals))
        self._is_over_time = any(goal.value.has(Peak, TimeIntegral) for goal in goals)
        self._at = {"x": np.array(readings.points)} if readings.points else None
        if readings.added:
            check_output_expressions(problem)
        self._check_bounded(model.result.get("unbounded", {}))
        named = [float(part.args[1]) for goal in goals for part in goal.value.atoms(AtTime)]
        self.times = np.union1d(named, self._even_times())
        # Nothing tells an input which way it moves a threshold, or a jump in the initial values.
        outputs = [problem.outputs[name] for name in self._used & set(problem.outputs)]
        parts = [*(goal.value for goal in goals), *outputs, *problem.initial.values()]
        moving = {*coordinates.free, *problem.fields, *readings.sources}
        levels = set().union(*map(level_sets_in, parts))
        self.has_thresholds = any(names_in(level) & moving for level in levels)

    def _even_times(self) -> np.ndarray:
        problem, domain = self._problem, self._problem.domain
        if domain.steady:
            return np.array([domain.time.high])
        if not self._is_over_time:
            return np.linspace(domain.time.low, domain.time.high, defaults.FEW_TIMES)
        knots = len(self._model.coordinates["t"]) if problem.time_inputs else 0
        count = np.clip(2 * knots - 1, defaults.MIN_TIMES, max(knots, defaults.MAX_TIMES))
        times = np.linspace(domain.time.low, domain.time.high, count)
        if domain.is_hypercube:
            return times
        return _with_events(times, domain.clock(fixed_events(problem, domain.time)))

    def _check_bounded(self, notes: dict[str, Any]) -> None:
        for name in sorted(self._used.intersection(notes)):
            raise InputError(f"{name} cannot be a goal. It is {describe_unbounded(notes[name])}")

    def numbers(self, vector: np.ndarray) -> dict[str, np.float64]:
        """Return the inputs that are numbers. One at an end of its range is exactly that."""
        numbers, (lowest, highest) = {}, self._bounds
        for name, declared in self._problem.random.items():
            if not isinstance(declared.family, Uniform | Normal):
                continue
            if (free := self.coordinates.free.get(name)) is None:
                numbers[name] = np.float64(self.coordinates.fixed[name])
                continue
            (low, high), index = declared.family.bounds, free.indices.start
            value = min(max(float(free.value(vector)), low), high)
            value = low if vector[index] <= lowest[index] else value
            numbers[name] = np.float64(high if vector[index] >= highest[index] else value)
        return numbers

    @cached_property
    def _bounds(self) -> np.ndarray:
        return self.coordinates.bounds

    def traced(self, vector: Any) -> dict[str, Any]:
        """Return the surrogate's readings (times,) and the input numbers, as a pure function."""
        inputs, steady = self.coordinates.inputs(vector), self._problem.domain.steady
        numbers = {name: value for name, value in inputs.items() if not np.ndim(value)}
        if not self.readings.sources:
            return numbers
        results = self._model(inputs, None if steady else self.times, at=self._at)
        return numbers | {
            name: jnp.reshape(results[result], (len(self.times), -1))[:, point or 0]
            for name, (result, point) in self.readings.sources.items()
        }

    @cached_property
    def _compiled(self) -> Callable[[np.ndarray], dict[str, Any]]:
        return jax.jit(self.traced)

    def surrogate(self, vector: np.ndarray) -> Series:
        """Return the surrogate's readings, with no errors."""
        with jax.enable_x64(True):
            values = self._compiled(vector)
        readings = {name: np.asarray(values[name]) for name in self.readings.sources}
        return Series(self.times, readings | self.numbers(vector), {})

    def stated(self, vectors: Sequence[np.ndarray]) -> tuple[list[Series], np.ndarray]:
        """Return each vector's readings with their stated errors, and whether it is trusted."""
        model, arrays = self._trained, self._arrays(vectors)
        times = None if self._problem.domain.steady else self.times
        # An error is over all the points that are asked for, so each is asked for alone.
        places = [{"x": np.array([point])} for point in self.readings.points] or [self._any_point]
        answers = [model.predict(arrays, times=times, at=at, fallback=False) for at in places]
        cases = []
        for row, vector in enumerate(vectors):
            sources = ((name, *self.readings.sources[name]) for name in self.readings.shown)
            errors = {
                name: np.reshape(answers[point or 0][f"{result}_error"][row], -1)
                for name, result, point in sources
            }
            cases.append(Series(self.times, self.surrogate(vector).values, errors))
        return cases, answers[0]["trusted"]

    @property
    def _any_point(self) -> dict[str, np.ndarray] | None:
        """A place to predict at, so that no whole field is made for each time."""
        if self._problem.deformation or self._problem.domain.is_hypercube:
            return None
        return {axis: line[:1] for axis, line in self._trained.result_coordinates.items()}

    def _arrays(self, vectors: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        arrays, rows = self.coordinates.arrays(np.array(vectors)), list(map(self.numbers, vectors))
        return arrays | {name: np.array([row[name] for row in rows]) for name in rows[0]}

    def solved(self, vectors: Sequence[np.ndarray]) -> list[Series]:
        """Solve classically, at `times` and perhaps others. Each case has the solver's errors.

        Raises:
            InputError: If a goal turns out to be unbounded.
            SolveError: If there is no solution.
        """
        self.solves += len(vectors)
        rtol = min(prediction.MAX_FALLBACK_RTOL, self._trained.relative_error)
        rtol = max(defaults.MIN_SOLVE_RTOL, rtol / prediction.VERIFY_ACCURACY_RATIO)
        solve = self._by_paths if self._problem.domain.is_hypercube else self._on_a_mesh
        times, solves = solve(self._arrays(vectors), rtol)
        cases, names = [], self._problem.result_names
        for row, vector in enumerate(vectors):
            values: dict[str, Any] = self.numbers(vector)
            errors = {}
            for name, (result, point) in self.readings.sources.items():
                solved, index = solves[point or 0], names.index(result)
                values[name] = solved.values[row, :, index, 0]
                errors[name] = solved.errors[row, :, index]
            cases.append(Series(times, values, errors))
        return cases

    def _on_a_mesh(self, arrays: dict[str, np.ndarray], rtol: float) -> tuple[np.ndarray, list]:
        problem, domain, times = self._problem, self._problem.domain, self.times
        stream = self._model.stream(arrays, at=self._any_point)
        resampled = resample_inputs(problem, stream.samples.read(), self._model.operator.shape)
        if self._is_over_time:  # the search could not see between its own times
            times = np.union1d(times, (times[1:] + times[:-1]) / 2)
            events = np.concatenate(input_events(resampled.inputs, domain.time))
            times = _with_events(times, domain.clock(events))
        point = Points.from_array(domain, stream.predictor.points.to_array()[:1])
        solved = solve_on_shapes(
            default_scheme(problem),
            resampled,
            times if domain.steady else equation_times(times, problem),
            point,
            Tolerance(rtol, {}),
            defaults.SOLVE_SECONDS * resampled.inputs.count,
        )
        self._check_bounded(solved.unbounded)
        return times, [solved]

    def _by_paths(self, arrays: dict[str, np.ndarray], rtol: float) -> tuple[np.ndarray, list]:
        times, solves = None if self._problem.domain.steady else self.times, []
        for point in self.readings.points:
            predictor = self._model.stream(
                arrays, times=times, at={"x": np.array([point])}
            ).predictor
            assert isinstance(predictor, PathPredictor)
            solves.append(predictor.solve_to(arrays, rtol))
        return self.times, solves


def _with_events(times: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Add the times at which a load switches, since a peak is often there."""
    apart = np.abs(events[:, None] - times).min(axis=1) > 1e-9 * (times[-1] - times[0])
    return np.union1d(times, events[apart])
