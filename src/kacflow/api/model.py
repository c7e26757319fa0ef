"""A trained model, as users hold it."""

import math
from collections.abc import Callable, Mapping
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
    paths_in,
)
from kacflow.api.prediction import Prediction
from kacflow.api.predictor import Predictor
from kacflow.api.solution import Solution
from kacflow.api.trained import TrainedModel
from kacflow.errors import InputError
from kacflow.files.naming import Hints
from kacflow.inputs.history import lagrange_stencils
from kacflow.inputs.reader import SampleReader
from kacflow.inputs.user_arrays import required_inputs
from kacflow.models.operator import Operator
from kacflow.runs import folder
from kacflow.spaces.boundary import DirichletNodes
from kacflow.spaces.choice import discretise


class Model(TrainedModel):
    """An operator. `predict` answers with an error. `model(inputs, t)` is the network alone."""

    def __init__(self, run: folder.Run) -> None:
        super().__init__(run)
        self.operator: Operator = jax.device_put(run.parts["operator"])
        self._discretisation = discretise(run.problem)
        self._points = self._discretisation.points(self.operator.shape)

    @property
    def coordinates(self) -> dict[str, np.ndarray]:
        """Where `model(inputs, t)` takes and gives functions: a grid's lines, or a mesh's nodes."""
        return self._points.coordinates | (
            {"t": self.operator.scales.knot_times} if self.problem.time_inputs else {}
        )

    @cached_property
    def _dirichlet_nodes(self) -> DirichletNodes:
        return DirichletNodes.from_points(self._points, self.problem)

    def __call__(self, inputs: Mapping[str, Any], t: Any = None) -> dict[str, Array]:
        """Each field, for one input on `model.coordinates`, at a time or a vector of times.

        It is a pure function, for `jax.jit`, `vmap` and `grad`. It states no error, and does
        not check that the input is like the family. Past the horizon it gives NaN.
        """
        problem, points = self.problem, self._points
        sizes = dict(zip(problem.domain.axes, points.shape, strict=False))
        knots = self.operator.scales.knot_times
        values: dict[Any, Any] = {"t": problem.domain.time.low}
        for name, of in required_inputs(problem, set(inputs)).items():
            of = tuple(sizes) if of and points.scattered and name not in problem.time_inputs else of
            array = jnp.asarray(inputs[name], float)
            expected = tuple((sizes | {"t": len(knots)})[axis] for axis in of)
            if array.shape != expected:
                raise InputError(
                    f"'{name}' has shape {array.shape}, and the model takes {expected}. Use "
                    "jax.vmap for a batch, or model.predict for another grid."
                )
            values[name] = (
                array
                if name in problem.time_inputs
                else array.reshape([sizes[axis] if axis in of else 1 for axis in sizes])
            )
        evaluate = self._discretisation.evaluator(points.shape, values, jnp)
        channels = [
            jnp.broadcast_to(
                values[n] if n in values else evaluate(problem.initial[n]), points.shape
            )
            for n in (*problem.fields, *problem.coefficients)
        ]
        numbers = jnp.concatenate(
            [
                jnp.zeros(0),
                *(values[name].ravel() for name in problem.scalar_inputs + problem.time_inputs),
            ]
        )
        if (t is None) != problem.domain.steady:
            raise InputError("Give a time t, unless the problem is steady.")
        times = jnp.asarray(problem.domain.time.high if t is None else t, float)
        histories = {}
        for name in problem.time_inputs:
            columns, weights = lagrange_stencils(knots, times.ravel(), xp=jnp)
            histories[name] = jnp.sum(values[name][columns] * weights, axis=-1)[None]
        fields = self.operator(jnp.stack(channels)[None], numbers[None], times.ravel())
        known = {
            name: jnp.broadcast_to(values[name], points.shape)[None]
            for name in self._dirichlet_nodes.names & set(problem.random) - set(histories)
        }
        fields = self._dirichlet_nodes.apply(fields, known, times.ravel(), histories, jnp)[0]
        shape = (*times.shape, *points.shape)
        return {name: fields[:, i].reshape(shape) for i, name in enumerate(problem.fields)}

    def predict(
        self,
        inputs: ArraySource,
        *,
        times: Times = None,
        at: ArraySource | None = None,
        fallback: bool = True,
        hints: Hints | None = None,
    ) -> Solution:
        """Solutions and their errors, for inputs on any grid.

        An input unlike the family has `trusted` false, and the classical solver answers it. With
        no `fallback` the network answers all the same, and the error is NaN.
        """
        return self.stream(inputs, times=times, at=at, fallback=fallback, hints=hints).collect()

    def stream(
        self,
        inputs: ArraySource | SampleReader,
        *,
        times: Times = None,
        at: ArraySource | None = None,
        fallback: bool = True,
        hints: Hints | None = None,
        progress: Callable[[int, int], None] = lambda done, count: None,
    ) -> Prediction:
        """`predict`, for more inputs than fit in memory: to iterate over, save or summarise."""
        problem, hints = self.problem, hints or Hints()
        members = (
            inputs
            if isinstance(inputs, SampleReader)
            else SampleReader.from_source(problem, inputs, hints)
        )
        given = members.points
        points = as_points(at, members, hints) or given or self._points
        predictor = Predictor(
            problem,
            self.operator,
            self._run.parts["error_model"],
            self.relative_error,
            as_times(times, problem),
            points,
            fallback,
            members.count,
        )
        check_output_size(*predictor.shape)
        return Prediction(members, predictor, progress, paths_in(inputs, at))

    @property
    def relative_error(self) -> float:
        """The least among the fields."""
        return min(self.result["error_share"][field] or math.inf for field in self.problem.fields)
