"""A trained model, as users hold it."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.accuracy.calibration import Calibration
from kacflow.accuracy.novelty import Seen
from kacflow.api.arguments import Arrays, Times, as_arrays, as_points, as_times, check_output_size
from kacflow.api.solution import Solution
from kacflow.api.trained import Trained
from kacflow.errors import InputError
from kacflow.model.operator import Operator
from kacflow.model.readout import Readout
from kacflow.problem.settings import Tolerance
from kacflow.runs import folder
from kacflow.solvers import default_scheme
from kacflow.solvers.family import has_positive_diffusivity
from kacflow.solvers.solve import solve
from kacflow.space.choice import space_of
from kacflow.space.derived import with_outputs
from kacflow.space.given import Given, read_given, wanted_inputs
from kacflow.space.grid import largest
from kacflow.space.history import stencils
from kacflow.space.walls import Pins

_VALUES_AT_ONCE = 2**22


class Model(Trained):
    """An operator. `predict` answers with an error. `model(inputs, t)` is the network alone."""

    def __init__(self, run: folder.Run) -> None:
        super().__init__(run)
        self.operator: Operator = jax.device_put(run.parts["operator"])
        self._calibration: Calibration = run.parts["calibration"]
        self._space = space_of(run.problem)
        self._points = self._space.points(self.operator.shape)
        self._readout = Readout(self.operator, self._space)

    @property
    def coordinates(self) -> dict[str, np.ndarray]:
        """Where `model(inputs, t)` takes and gives functions: a grid's lines, or a mesh's nodes."""
        return self._points.coordinates | (
            {"t": self.operator.scales.knot_times} if self.problem.histories else {}
        )

    @cached_property
    def _pins(self) -> Pins:
        return Pins.among(self._points, self.problem)

    def __call__(self, inputs: Mapping[str, Any], t: Any = None) -> dict[str, Array]:
        """Each field, for one input on `model.coordinates`, at a time or a vector of times.

        It is a pure function, for `jax.jit`, `vmap` and `grad`. It states no error, and does
        not check that the input is like the family. Past the horizon it gives NaN.
        """
        problem, points = self.problem, self._points
        sizes = dict(zip(problem.domain.axes, points.shape, strict=False))
        knots = self.operator.scales.knot_times
        values: dict[Any, Any] = {"t": problem.domain.time.low}
        for name, of in wanted_inputs(problem, set(inputs)).items():
            of = tuple(sizes) if of and points.scattered and name not in problem.histories else of
            array, expected = (
                jnp.asarray(inputs[name], float),
                tuple((sizes | {"t": len(knots)})[axis] for axis in of),
            )
            if array.shape != expected:
                raise InputError(
                    f"'{name}' has shape {array.shape}, and the model takes {expected}. Use "
                    "jax.vmap for a batch, or model.predict for another grid."
                )
            values[name] = (
                array
                if name in problem.histories
                else array.reshape([sizes[axis] if axis in of else 1 for axis in sizes])
            )
        evaluate = self._space.evaluator(points.shape, values, jnp)
        channels = [
            jnp.broadcast_to(
                values[n] if n in values else evaluate(problem.initial[n]), points.shape
            )
            for n in (*problem.fields, *problem.coefficients)
        ]
        numbers = jnp.concatenate(
            [jnp.zeros(0), *(values[name].ravel() for name in problem.numbers + problem.histories)]
        )
        if (t is None) != problem.domain.steady:
            raise InputError("Give a time t, unless the problem is steady.")
        times, histories = jnp.asarray(problem.domain.time.high if t is None else t, float), {}
        for name in problem.histories:
            columns, weights = stencils(knots, times.ravel(), xp=jnp)
            histories[name] = jnp.sum(values[name][columns] * weights, axis=-1)[None]
        fields = self.operator(jnp.stack(channels)[None], numbers[None], times.ravel())
        known = {
            name: jnp.broadcast_to(values[name], points.shape)[None]
            for name in self._pins.names & set(problem.random) - set(histories)
        }
        fields = self._pins.apply(fields, known, times.ravel(), histories, jnp)[0]
        shape = (*times.shape, *points.shape)
        return {name: fields[:, i].reshape(shape) for i, name in enumerate(problem.fields)}

    def predict(
        self,
        inputs: Arrays,
        *,
        times: Times = None,
        at: Arrays | None = None,
        fallback: bool = True,
    ) -> Solution:
        """Solutions and their errors, for inputs on any grid.

        An input unlike the family has `trusted` false, and the classical solver answers it. With
        no `fallback` the network answers all the same, and the error is NaN.
        """
        problem, arrays = self.problem, as_arrays(inputs)
        given = read_given(problem, arrays, fine_enough=self._points.shape)
        times = as_times(times, problem)
        for name, history in given.inputs.histories.items():
            history.check_reaches(times.max(), name)
        points = as_points(at, given.points, problem, lambda: self._points)
        shape = (given.inputs.count, len(times), len(problem.answers), *points.shape)
        check_output_size(*shape)
        values, errors = np.empty(shape), np.empty(shape[:3])
        trusted, reasons = np.empty(len(values), bool), Counter[str]()
        widest = math.prod(largest(self._points.shape, given.inputs.shape))
        size = 2 ** int(np.log2(max(1, _VALUES_AT_ONCE // (widest * math.prod(shape[1:3])))))
        write = self._readout.at(points, frames=len(values) * len(times))
        for first in range(0, len(values), size):
            rows = slice(first, first + size)
            latent, errors[rows], objections = self._by_network(given[rows], times)
            with np.errstate(all="ignore"):
                if problem.outputs:
                    whole = with_outputs(given.inputs[rows], self._readout.values(latent), times)
                    values[rows] = self._space.at(whole, points)
                else:
                    write(latent, values[rows])
            trusted[rows] = ~np.any(list(objections.values()), axis=0)
            reasons.update({trait: int(unlike.sum()) for trait, unlike in objections.items()})
        values = given.inputs.pinned(values, times, Pins.among(points, problem))
        errors[~trusted] = np.nan
        if not trusted.all():  # such as a negative permeability, which no answer would be right for
            default_scheme(problem).check_inputs(given.inputs[~trusted], self.operator.shape)
        notes: dict[str, Any] = {"unlike_the_family": dict(+reasons)}
        if fallback and not trusted.all():
            # The family is no guide to an outsider, so an even grid is taken as it stands.
            outsiders, scheme = read_given(problem, arrays, rows=~trusted), default_scheme(problem)
            answers = solve(scheme, outsiders, times, points, self._fallback_tolerance())
            values[~trusted], errors[~trusted] = answers.values, answers.errors
            notes["fallback"] = {"solver": scheme.name, "tolerance_met": answers.met}
        return Solution(problem, points, times, values, errors, trusted, notes)

    def _by_network(
        self, given: Given, times: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        operator, calibration = self.operator, self._calibration
        late = operator.scales.encode_times(times.max()) > 1 + 1e-6
        with np.errstate(all="ignore"):  # an outsider may overflow; it is not trusted
            seen = Seen.by(operator, given.inputs)
            objections = calibration.novelty.objections(seen)
            latent = operator.on_host(seen.channels, seen.numbers, times)
            errors = calibration.stated_error(self._readout, seen, given, times, latent)
            objections["time past the horizon"] = np.full(len(latent), late)
            objections["sign of a coefficient"] = ~has_positive_diffusivity(
                given.inputs, seen.channels
            )
            objections["finite answer"] = ~np.isfinite(latent.reshape(len(latent), -1).sum(axis=1))
            return latent, errors, objections

    def _fallback_tolerance(self) -> Tolerance:
        return Tolerance(max(1e-7, min(1e-2, self.error_share) / 2), {})

    @property
    def error_share(self) -> float:
        """The least among the fields."""
        return min(self.result["error_share"][field] or math.inf for field in self.problem.fields)
