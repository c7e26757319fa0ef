"""The readings from a classical solver, or in many dimensions from paths."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kacflow.api.arguments import equation_times
from kacflow.defaults import optimize as defaults
from kacflow.defaults import prediction
from kacflow.errors import InputError, SolveError
from kacflow.inputs.events import input_events
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.inputs.user_arrays import ResampledInputs, resample_inputs
from kacflow.outputs.compute import evaluate_outputs
from kacflow.problem.settings import Tolerance
from kacflow.solvers import default_scheme
from kacflow.solvers.shapes import moves_to, solve_on_shapes
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.points import Points
from kacflow.studies.optimize.over_time import Series
from kacflow.studies.optimize.responses import Responses, with_events


class Level(NamedTuple):
    """A solver at one resolution, and its nominal seconds for one input."""

    solver: Solver
    resolution: Resolution
    seconds: float


@dataclass(eq=False)
class Solves:
    """Solves the problem at vectors of the coordinates.

    Attributes:
        count: How many vectors it has solved.
        has_searched: Whether it has stood in for the surrogate, by `on_level`.
    """

    responses: Responses
    count: int = field(default=0, init=False)
    has_searched: bool = field(default=False, init=False)

    @property
    def _rtol(self) -> float:
        rtol = min(prediction.MAX_FALLBACK_RTOL, self.responses.coordinates.model.relative_error)
        return max(defaults.MIN_SOLVE_RTOL, rtol / prediction.VERIFY_ACCURACY_RATIO)

    def refined(self, vector: np.ndarray, max_seconds: float) -> tuple[Series, Level | None]:
        """Return the readings with the solver's own errors, and any level that serves others too.

        They are at the surrogate's times and others. No level takes over `max_seconds`, which are
        nominal, unless no error could be stated without it.

        Raises:
            InputError: If a goal turns out to be unbounded.
            SolveError: If there is no solution.
        """
        responses, problem = self.responses, self.responses.problem
        self.count += 1
        if problem.domain.is_hypercube:
            times, level, solves = responses.times, None, self._by_paths(vector)
        else:
            times, level, *solves = self._on_a_mesh(vector, max_seconds)
        values: dict[str, Any] = responses.numbers(vector)
        errors = {}
        for name, (result, point) in responses.readings.sources.items():
            solved, index = solves[point or 0], problem.result_names.index(result)
            values[name], errors[name] = solved.values[0, :, index, 0], solved.errors[0, :, index]
        return Series(times, values, errors), level

    def on_level(self, vectors: Sequence[np.ndarray], level: Level) -> list[Series]:
        """Solve once each, with no errors. On one level, the readings are smooth in the inputs."""
        responses, problem, names = self.responses, self.responses.problem, self.responses.used
        self.count, self.has_searched = self.count + len(vectors), True
        inputs = self._resampled(vectors)[0].inputs
        times, order = np.unique(self._in_equations(responses.times), return_inverse=True)
        solution = level.solver.march(inputs, times, level.resolution).solution
        outputs = evaluate_outputs(inputs, solution, times, [problem.outputs[n] for n in names])
        rows = outputs.coefficients.reshape(len(vectors), len(times), -1)[:, order]
        return [
            Series(responses.times, dict(zip(names, row.T, strict=True)) | responses.numbers(v), {})
            for v, row in zip(vectors, rows, strict=True)
        ]

    def _in_equations(self, times: np.ndarray) -> np.ndarray:
        problem = self.responses.problem
        return times if problem.domain.steady else equation_times(times, problem)

    def _resampled(self, vectors: Sequence[np.ndarray]) -> tuple[ResampledInputs, Points]:
        """Return the inputs, and some point of every shape."""
        responses, problem = self.responses, self.responses.problem
        stream = responses.model.stream(responses.arrays(vectors), at=responses.places[0])
        resampled = resample_inputs(problem, stream.samples.read(), responses.model.operator.shape)
        return resampled, Points.from_array(problem.domain, stream.predictor.points.to_array()[:1])

    def _on_a_mesh(
        self, vector: np.ndarray, max_seconds: float
    ) -> tuple[np.ndarray, Level | None, Any]:
        responses, problem = self.responses, self.responses.problem
        (resampled, point), domain = self._resampled([vector]), problem.domain
        times, scheme = responses.checked_times, default_scheme(problem)
        if responses.is_over_time:
            events = input_events(resampled.inputs, domain.time)[0]
            times = with_events(times, domain.clock(events))
        asked, tolerance = self._in_equations(times), Tolerance(self._rtol, {})
        try:
            solved = solve_on_shapes(scheme, resampled, asked, point, tolerance, max_seconds)
        except (InputError, SolveError) as fault:
            raise SolveError(
                f"The surrogate's optimum cannot be verified. {fault} Keep the search away from "
                "such inputs with a constraint."
            ) from fault
        responses.check_bounded(solved.unbounded)
        if not moves_to(resampled.inputs).all():  # its mesh was made for this input alone
            return times, None, solved
        solver = Solver(scheme, problem, find_feature_scales(resampled.inputs), self._rtol)
        seconds = solver.cost(solved.finest, np.sort(asked))
        seconds += scheme.overhead(problem) * solved.finest.steps * (not domain.steady)
        return times, Level(solver, solved.finest, seconds), solved

    def _by_paths(self, vector: np.ndarray) -> list[Any]:
        responses, arrays = self.responses, self.responses.arrays([vector])
        times = None if responses.problem.domain.steady else responses.times
        places = responses.places[: len(responses.readings.points)]
        streams = (responses.model.stream(arrays, times=times, at=at) for at in places)
        return [stream.predictor.solve_to(arrays, self._rtol) for stream in streams]
