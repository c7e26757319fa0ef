"""A trained surrogate for a family of inputs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.api.arguments import (
    ArraySource,
    Times,
    as_points,
    as_times,
    check_output_size,
    equation_times,
    in_users_order,
    paths_in,
)
from kacflow.api.prediction import BatchPredictor, Prediction
from kacflow.api.predictor import Predictor
from kacflow.api.solution import Solution
from kacflow.api.trained import StatedAnswer, TrainedModel
from kacflow.defaults import prediction as defaults
from kacflow.errors import InputError
from kacflow.estimators.operators.assessment import assess
from kacflow.files.naming import Hints
from kacflow.inputs.reader import SampleReader
from kacflow.inputs.traced import TracedInputs, input_shapes
from kacflow.inputs.user_arrays import ResampledInputs
from kacflow.models.decoder import LatentDecoder
from kacflow.models.function import HORIZON_RTOL, ModelFunction
from kacflow.models.galerkin.knots import given_knots
from kacflow.models.native import reads_any_grid
from kacflow.models.operator import Operator
from kacflow.outputs.released import keep_released_outputs
from kacflow.problem.hidden import without_hidden
from kacflow.problem.wording import in_users_words
from kacflow.runs import folder
from kacflow.spaces.choice import discretise
from kacflow.spaces.moving.nodes import moved_points
from kacflow.spaces.points import Points, mesh_points, read_points

_CACHED_FUNCTIONS = 8  # sets of points for which the model function stays compiled


class Model(TrainedModel):
    """A trained operator: a surrogate that solves one problem for any input in its family.

    `kacflow.train` and `kacflow.load` return one for a problem that has random values. There are
    two ways to use it:

    - `model.predict(inputs)` takes many inputs on any grid, states an error for each, and hands
      those that are out of distribution to the classical solver.
    - `model(inputs, t, at=points)` is the surrogate alone, as a pure JAX function of one input.

    Attributes:
        operator: The network and its scales.
    """

    def __init__(self, run: folder.Run) -> None:
        super().__init__(run)
        if not run.components["error_model"].has_consistent_fluxes:
            keep_released_outputs(run.problem)
        self.operator: Operator = jax.device_put(run.components["operator"])
        self._float32_decoder = LatentDecoder(self.operator, discretise(run.problem))
        self._nodes = self._float32_decoder.space.points
        self._functions: dict[object, ModelFunction] = {}

    @property
    def coordinates(self) -> dict[str, np.ndarray]:
        """Where `model(inputs, t)` takes functions.

        There is a vector for each axis: a grid's lines, or the coordinates of a mesh's nodes. If
        an input is a function of time, `t` has the times at which it is taken.
        """
        domain, lines = self.problem.domain, self._nodes.coordinates
        if self.problem.time_inputs:
            knots = domain.clock(self.operator.scales.knot_times)
            lines = lines | {"t": in_users_order(knots, domain)}
        return domain.names.by_name(lines)

    @property
    def result_coordinates(self) -> dict[str, np.ndarray]:
        """Where the model answers unless it is given other points, as a vector for each axis.

        On a mesh file they are its own points, in its order, and on solids or CAD the nodes of
        order 2. Otherwise they are those of `coordinates`. Where the shape is an input, these are
        the reference shape's.
        """
        return self.problem.domain.names.by_name(self._default_points.coordinates)

    @property
    def relative_error(self) -> float:
        """The measured error as a fraction of how a field varies: the least among the fields."""
        return min(self.result["error_share"][field] or math.inf for field in self.problem.fields)

    @property
    def _input_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape in which a call takes each random input, in the problem's order."""
        problem, operator = self._run.problem, self.operator
        names, knots = set(problem.random), operator.scales.num_knots
        shapes = input_shapes(problem, names, operator.shape, knots)
        return {name: shapes[name] for name in problem.random}

    @in_users_words
    def __call__(
        self,
        inputs: Mapping[str, Any],
        t: Any = None,
        *,
        at: ArraySource | None = None,
        outputs: bool = True,
        native: bool = False,
    ) -> dict[str, Array]:
        """Evaluate the fields and the outputs for one input, as a pure JAX function.

        It works under `jax.jit`, `vmap` and `grad`, and is differentiable in every input and in
        `t`. It works in float32, or in float64 throughout under `jax.enable_x64(True)`. It states
        no error, and does not check that the input is like the family: `predict` does both. A
        threshold, or the position of a jump, has a zero derivative.

        Args:
            inputs: One value of each random input, by name, in physical units: a number, or a
                function's values on `model.coordinates`. An initial field may replace the
                parameters that shape it. A reduced basis also takes its histories at any other
                times, given as the constant `t`.
            t: A time, or an array of times. A steady problem takes none. Outside the problem's
                span of time the results are NaN, unless the histories go on past it and the
                equations are linear with steady coefficients.
            at: Scattered points: a vector for each axis, by name, or a file of them. They are
                constants, so they cannot be traced or differentiated. The default is
                `model.result_coordinates`.
            outputs: False leaves the outputs out. Under `jax.jit`, unused ones cost nothing anyway.
            native: Whether the network itself runs at `at`, in place of having its answer
                interpolated there. For an `fno`, `at` is then the lines of a grid, even or not, and
                the input's functions are given on that grid. A `deeponet` takes them as usual.

        Returns:
            Each field and each of the problem's `[outputs]`, by name, in physical units. A field
            has the shape `(*t.shape, *points)`, and an output that is one number `t.shape`. Where
            the shape is an input, a point of `at` that is outside it gives NaN. Without `at`, the
            points move with the shape, and the results have their coordinates too.

        Raises:
            InputError: If an input is missing, unknown or of the wrong shape, or if a point is
                traced or lies outside the domain, or if the network cannot run `native` there.
        """
        problem, operator = self._run.problem, self.operator
        if (t is None) != problem.domain.steady:
            raise InputError("Give a time t, unless the problem is steady.")
        times = jnp.asarray(problem.domain.time.high if t is None else t, float)
        if native and reads_any_grid(operator) and isinstance(at, Mapping):
            points = self._read_grid(at)
        else:
            points = as_points(at, problem.domain, Hints()) or self._default_points
        function = self._function_at(points, times.dtype == np.float64, native)
        traced = self._traced_inputs(inputs, function)
        arrays = function(traced, problem.domain.clock(times.ravel()), outputs)
        return self._by_name(arrays, times.shape, traced, points)

    def _with_errors(
        self, inputs: Mapping[str, Any], t: Any, points: Points, float32_network: bool
    ) -> StatedAnswer:
        """Answer one traced input at a time, by the lines that `predict` runs."""
        problem, span = self._run.problem, self.problem.domain.time
        times: Any = problem.domain.clock(t[None])
        function = self._function_at(points, t.dtype == np.float64, False, math.inf)
        if float32_network:  # the model's own float32 decoder must not be traced in float64 too
            function = replace(function, decoder=replace(self._float32_decoder))
        traced = self._traced_inputs(inputs, function)
        within = abs((times - span.low) / span.length - 0.5)[0] <= 0.5 + HORIZON_RTOL
        times = jnp.where(within, jnp.maximum(times, span.low), times)
        error_model = self._run.components["error_model"]
        answer = assess(function, error_model, ResampledInputs.on_nodes(traced), times)
        results = self._by_name(
            function.traced_results(answer.latent, traced, times), (), traced, points
        )
        errors = dict(zip(problem.result_names, answer.errors[0, 0], strict=True))
        return results, errors, within & answer.trusted[0]

    def _traced_inputs(self, inputs: Mapping[str, Any], function: ModelFunction) -> TracedInputs:
        """Return a user's input as the equations take it."""
        problem = self._run.problem
        knots = given_knots(self.operator, problem, inputs)
        traced = TracedInputs.from_arrays(problem, inputs, function.input_shape, knots)
        histories = {
            name: replace(history, values=in_users_order(history.values, problem.domain))
            for name, history in traced.histories.items()
        }
        return replace(traced, histories=histories)

    def _by_name(
        self, arrays: list[Array], shape: tuple[int, ...], inputs: TracedInputs, points: Points
    ) -> dict[str, Array]:
        """Name the model function's results for times of this shape, and add any moved points."""
        problem = self._run.problem
        results = {
            name: values.reshape(shape + values.shape[1:])
            for name, values in zip(problem.result_names, arrays, strict=False)
        }
        positions = moved_points(problem, points, inputs.values, jnp)
        moved = problem.domain.names.by_name({axis: v[0] for axis, v in positions.items()})
        return without_hidden(problem, results) | moved

    def predict(
        self,
        inputs: ArraySource,
        *,
        times: Times = None,
        at: ArraySource | None = None,
        fallback: bool = True,
        native: bool = False,
        hints: Hints | None = None,
    ) -> Solution:
        """Solve for many inputs, and state the error of each answer.

        The network runs in float64 for up to 16 inputs, so that finite differences of the result
        are accurate, and in float32 for more. The two agree to float32's rounding.

        Args:
            inputs: Arrays by name, or the path of a file. Each random input has an optional
                leading axis of N samples. Functions come with their coordinates, and may lie on
                any grid or at scattered points.
            times: The times of the snapshots. The default is 11 even times over the problem's span.
            at: Scattered points at which to answer: a vector for each axis, by name, or a file of
                them. The default is the inputs' own points, or else `model.result_coordinates`.
            fallback: Whether the classical solver answers an input that is out of distribution.
                If false, the network answers it, and its stated error is NaN. Either way, its
                `trusted` is false.
            native: Whether the network itself runs at the points of the answer, as an `fno` can on
                any grid and a `deeponet` anywhere. Otherwise it runs on the nodes of training, and
                inputs and answers are resampled. Its distance from that answer is added to the
                stated error.
            hints: How to read the files: their variables' names, units and order of axes.

        Returns:
            Each field and output as `(N, times, *points)`, its `NAME_error` as `(N, times)`, and
            `trusted` as `(N,)`. See `Solution`.

        Raises:
            InputError: If the inputs, times or points are invalid, or the result is too large for
                memory. `stream` takes any number of inputs.
            SolveError: If the fallback's solution blows up.
        """
        return self.stream(
            inputs, times=times, at=at, fallback=fallback, native=native, hints=hints
        ).collect()

    @in_users_words
    def stream(
        self,
        inputs: ArraySource | SampleReader,
        *,
        times: Times = None,
        at: ArraySource | None = None,
        fallback: bool = True,
        native: bool = False,
        hints: Hints | None = None,
        progress: Callable[[int, int], None] = lambda done, count: None,
    ) -> Prediction:
        """Predict lazily, a batch at a time, for more inputs than fit in memory.

        Args:
            inputs: As for `predict`. A file is read a batch at a time.
            times: As for `predict`.
            at: As for `predict`.
            fallback: As for `predict`.
            native: As for `predict`.
            hints: As for `predict`.
            progress: Called after each batch, with the number of inputs done and the total.

        Returns:
            A `Prediction` to iterate over, save, summarise or verify. Nothing is solved until then.

        Raises:
            InputError: If the inputs' names or shapes, the times or the points are invalid.
        """
        problem, hints = self._run.problem, hints or Hints()
        if isinstance(inputs, SampleReader):
            samples = inputs
        else:
            samples = SampleReader.from_source(problem, inputs, hints)
        input_points = samples.points
        points = (
            as_points(at, problem.domain, hints, samples) or input_points or self._default_points
        )
        times = as_times(times, problem)
        predictor = self._predictor(
            equation_times(times, problem), points, fallback, samples.count, native
        )
        check_output_size(*predictor.shape)
        return Prediction(samples, predictor, times, progress, paths_in(inputs, at))

    def _predictor(
        self, times: np.ndarray, points: Points, fallback: bool, count: int, native: bool
    ) -> BatchPredictor:
        float64 = count <= defaults.MAX_FLOAT64_INPUTS
        function = self._function_at(points, float64, native, count * len(times))
        error_model = self._run.components["error_model"]
        return Predictor(function, error_model, self.relative_error, times, fallback)

    @property
    def _default_points(self) -> Points:
        """A mesh's own points, or the operator's nodes if it was trained on other cells."""
        domain = self.problem.domain
        is_on_mesh = domain.mesh is not None and discretise(self._run.problem).is_nested
        return mesh_points(domain) if is_on_mesh else self._nodes

    @cached_property
    def _float64_decoder(self) -> LatentDecoder:
        return LatentDecoder(self.operator.in_float64(), discretise(self._run.problem))

    def _decoder(self, float64: bool) -> LatentDecoder:
        return self._float64_decoder if float64 else self._float32_decoder

    def _read_grid(self, lines: Mapping[str, Any]) -> Points:
        """Return the grid with these lines, each of which is checked as a set of points."""
        domain = self.problem.domain
        lines = domain.names.by_own_axis(lines)
        for name, line in lines.items():
            known = domain.sub_box((name,)) if name in domain.axes else domain
            as_points({name: line}, known, Hints())
        return read_points(lines, domain, scattered=False)

    def _function_at(
        self, points: Points, float64: bool, native: bool, snapshots: float = 1
    ) -> ModelFunction:
        """Return the model function at these points. The latest few are kept, compiled."""
        lines, decoder = points.coordinates, self._decoder(float64)
        by_nodes = decoder.basis_for(snapshots) is None
        key = (
            float64,
            native,
            by_nodes,
            points.shape,
            points.mesh,
            points.fixed,
            *(line.tobytes() for line in lines.values()),
        )
        function = self._functions.pop(key, None)
        if function is None:
            # The user may change their arrays later.
            lines = {axis: line.copy() for axis, line in lines.items()}
            points = replace(points, coordinates=lines)
            notes = self.result.get("unbounded", {}), self.result.get("limits", {})
            problem = self._run.problem
            function = ModelFunction(problem, decoder, points, snapshots, native, *notes)
        self._functions[key] = function
        for oldest in list(self._functions)[:-_CACHED_FUNCTIONS]:
            self._functions.pop(oldest, None)
        return function
