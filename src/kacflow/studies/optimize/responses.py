"""The readings from the surrogate, at any coordinates, and the errors that it states for them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kacflow.api.model import Model
from kacflow.defaults import optimize as defaults
from kacflow.errors import InputError
from kacflow.inputs.events import fixed_events
from kacflow.outputs.compute import check_output_expressions
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.forms.lowering import lowered
from kacflow.problem.language.symbolic import level_sets_in, names_in
from kacflow.report.words import describe_unbounded
from kacflow.studies.coordinates import InputCoordinates
from kacflow.studies.optimize.goals import Goal, Readings
from kacflow.studies.optimize.over_time import AtTime, Peak, Series, TimeIntegral


class Responses:
    """What the goals read, as a function of a vector of `coordinates`.

    Attributes:
        model: The operator, with the outputs that the goals add.
        problem: Its problem, as the solvers take it.
        used: The readings that the goals use.
        is_over_time: Whether a goal looks over all times.
        times: The user's increasing times, at which the surrogate is read.
        checked_times: Those and more, at which a solve is read.
        seconds: The nominal cost of reading the surrogate once.
    """

    def __init__(
        self, coordinates: InputCoordinates, readings: Readings, goals: Sequence[Goal]
    ) -> None:
        self.coordinates, self.readings, self._goals = coordinates, readings, goals
        trained, self._bounds = coordinates.model, coordinates.bounds
        self.model: Model = trained._with_outputs(readings.added) if readings.added else trained
        self.problem = lowered(self.model.problem)
        names = set().union(*(names_in(goal.value) for goal in goals))
        self.used = [name for name in readings.sources if name in names]
        self.is_over_time = any(goal.value.has(Peak, TimeIntegral) for goal in goals)
        if readings.added:
            check_output_expressions(self.problem)
        self.check_bounded(trained.result.get("unbounded", {}))
        self._choose_times()

    def _choose_times(self) -> None:
        """Set the times, and compile for them. A dear surrogate is read at fewer."""
        problem = self.problem
        has_free_history = bool(set(problem.time_inputs) & set(self.coordinates.free))
        intervals = defaults.TIME_INTERVALS if self.is_over_time else defaults.PLOTTED_INTERVALS
        if self.is_over_time and has_free_history:
            knots = len(self.model.coordinates["t"]) - 1
            most = max(1, defaults.MAX_TIME_INTERVALS // knots)
            intervals = knots * min(most, max(2, math.ceil(intervals / knots)))
        self.checked_times = self._spaced(intervals * (2 - has_free_history))
        program = self._lowered(self._spaced(intervals if self.is_over_time else 0))
        is_thinned = self.is_over_time and not has_free_history
        if (
            is_thinned
            and self._seconds(program) > defaults.TIME_COARSENING * defaults.CHEAP_SECONDS
        ):
            program = self._lowered(self._spaced(intervals // defaults.TIME_COARSENING))
        with jax.enable_x64(True):
            self._compiled = program.compile()
        self.seconds = self._seconds(self._compiled)
        self.checked_times = np.union1d(self.times, with_events(self.times, self.checked_times))

    def _seconds(self, program: jax.stages.Lowered | jax.stages.Compiled) -> float:
        analysis: Any = program.cost_analysis() or {}
        seconds = float(analysis.get("bytes accessed", 0) / defaults.BYTES_PER_SECOND)
        if self.problem.domain.is_hypercube or not self.used:
            return seconds
        operator = self.model.operator
        if operator.backbone.output_modes(operator.shape) is not None:
            return seconds
        return max(seconds, defaults.NODE_SECONDS * math.prod(operator.shape) * len(self.times))

    def _spaced(self, intervals: int) -> np.ndarray:
        """Return the end time, those that the goals name, and the ends of so many intervals."""
        domain = self.problem.domain
        named = [float(at.args[1]) for goal in self._goals for at in goal.value.atoms(AtTime)]
        times = np.union1d(named, [domain.clock(domain.time.high)])
        if domain.steady or not intervals:
            return times
        times = with_events(times, np.linspace(domain.time.low, domain.time.high, intervals + 1))
        if domain.is_hypercube:
            return times
        return with_events(times, domain.clock(fixed_events(self.problem, domain.time)))

    def _lowered(self, times: np.ndarray) -> jax.stages.Lowered:
        self.times = times
        with jax.enable_x64(True):  # JAX would not trace the same function for other times
            return jax.jit(lambda vector: self.traced(vector)).lower(self._bounds[0])

    @cached_property
    def has_thresholds(self) -> bool:
        """Whether a goal jumps, or a jump in the initial values moves. Neither has a gradient."""
        problem = self.problem
        outputs = [problem.outputs.get(self.readings.sources[name][0]) for name in self.used]
        parts = [*(goal.value for goal in self._goals), *outputs, *problem.initial.values()]
        levels = set().union(*(level_sets_in(part) for part in parts if part is not None))
        moving = {*self.coordinates.free, *problem.fields, *self.used}
        return any(names_in(level) & moving for level in levels)

    def check_bounded(self, notes: dict[str, Any]) -> None:
        """Raise `InputError` if a goal uses one of these unbounded outputs."""
        for name in (name for name in self.used if name in notes):
            raise InputError(f"{name} cannot be a goal. It is {describe_unbounded(notes[name])}")

    def numbers(self, vector: np.ndarray) -> dict[str, np.float64]:
        """Return the inputs that are numbers. One at an end of its range is exactly that."""
        numbers, (lowest, highest) = {}, self._bounds
        for name, declared in self.problem.random.items():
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

    def traced(self, vector: Any) -> dict[str, Any]:
        """Return the `used` readings (times,) and the input numbers, as a pure function."""
        inputs, readings = self.coordinates.inputs(vector), self.readings
        values = {name: value for name, value in inputs.items() if not np.ndim(value)}
        if self.used:
            at = {"x": np.array(readings.points)} if readings.points else None
            results = self.model(inputs, None if self.problem.domain.steady else self.times, at=at)
        for name in self.used:
            result, point = readings.sources[name]
            values[name] = jnp.reshape(results[result], (len(self.times), -1))[:, point or 0]
        return values

    def surrogate(self, vector: np.ndarray) -> Series:
        """Return the `used` readings, with no errors."""
        with jax.enable_x64(True):
            values = self._compiled(vector)
        readings = {name: np.asarray(values[name]) for name in self.used}
        return Series(self.times, readings | self.numbers(vector), {})

    def with_typical_errors(self, series: Series) -> Series:
        """Give readings the whole run's errors, which cost no prediction."""
        known, sources = self.model.result["error"], self.readings.sources
        errors = {name: known.get(sources[name][0]) or np.nan for name in self.used}
        return replace(series, errors={n: np.full(len(self.times), e) for n, e in errors.items()})

    def stated(self, vectors: Sequence[np.ndarray]) -> tuple[list[Series], np.ndarray]:
        """Return each vector's readings, with any stated errors, and whether it is trusted."""
        model, arrays = self.coordinates.model, self.arrays(vectors)
        times = None if self.problem.domain.steady else self.times
        answers = [model.predict(arrays, times=times, at=at, fallback=False) for at in self.places]
        cases = []
        for row, vector in enumerate(vectors):
            values, errors = {}, {}
            for name in self.readings.shown:
                result, point = self.readings.sources[name]
                values[name] = np.ravel(answers[point or 0][result][row])
                errors[name] = np.ravel(answers[point or 0][f"{result}_error"][row])
            cases.append(Series(self.times, {**values, **self.surrogate(vector).values}, errors))
        return cases, answers[0]["trusted"]

    @property
    def places(self) -> list[dict[str, np.ndarray] | None]:
        """Where to predict: each reading's point alone, since an error is over all that are asked.

        Where readings have no points, any one spares making a whole field for each time.
        """
        if self.readings.points:
            return [{"x": np.array([point])} for point in self.readings.points]
        if self.problem.deformation or self.problem.domain.is_hypercube:
            return [None]
        return [{axis: line[:1] for axis, line in self.model.result_coordinates.items()}]

    def arrays(self, vectors: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Return these vectors' inputs, as `predict` takes them."""
        arrays, rows = self.coordinates.arrays(np.array(vectors)), list(map(self.numbers, vectors))
        return arrays | {name: np.array([row[name] for row in rows]) for name in rows[0]}


def with_events(times: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Add the events that differ from these times by more than rounding."""
    rounding = 1e-12 * np.abs([*times, *events]).max()
    return np.union1d(times, events[np.abs(events[:, None] - times).min(axis=1) > rounding])
