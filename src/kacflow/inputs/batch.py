"""A batch of an operator's inputs, which can be held at any fineness."""

from dataclasses import dataclass, field, replace

import numpy as np
from sympy import Expr

from kacflow.errors import InputError
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.random_fields import sample_input, sample_time_series
from kacflow.problem.language.symbolic import Called, function, names_in
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import DirichletNodes
from kacflow.spaces.choice import discretise
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.points import Points


@dataclass(frozen=True, eq=False)
class Inputs:
    """Numbers (N,) and functions (N, *shape) by name. A field's name is its initial value.

    The *channels* are the fields' initial values, and then the equations' random functions.
    """

    problem: Problem
    count: int
    values: dict[str, np.ndarray]
    histories: dict[str, TimeSeries] = field(default_factory=dict)

    @classmethod
    def sample(
        cls, problem: Problem, shape: Shape, count: int, rng: np.random.Generator
    ) -> "Inputs":
        values = {
            n: sample_input(problem, n, shape, count, rng)
            for n in problem.random
            if n not in problem.time_inputs
        }
        return cls(
            problem,
            count,
            values,
            {n: sample_time_series(problem, n, count, rng) for n in problem.time_inputs},
        )

    def __getitem__(self, rows: slice | np.ndarray) -> "Inputs":
        values = {name: array[rows] for name, array in self.values.items()}
        return Inputs(
            self.problem,
            len(np.arange(self.count)[rows]),
            values,
            {n: h[rows] for n, h in self.histories.items()},
        )

    @property
    def discretisation(self) -> Discretisation:
        return discretise(self.problem)

    @property
    def channel_names(self) -> tuple[str, ...]:
        return (*self.problem.fields, *self.problem.coefficients)

    @property
    def shape(self) -> Shape:
        """The one that holds every function given."""
        given = [array.shape[1:] for array in self.values.values() if array.ndim > 1]
        return max_shape((1,) * self.discretisation.ndim, *given)

    def numbers(self) -> np.ndarray:
        """(N, numbers): the random numbers in the equations."""
        columns = [self.values[name] for name in self.problem.scalar_inputs]
        return np.array(columns).reshape(len(columns), self.count).T

    def at_times(self, times: np.ndarray) -> dict[str, np.ndarray]:
        """(N, times) for each history."""
        return {name: history.at(times) for name, history in self.histories.items()}

    def evaluator(self, shape: Shape) -> Evaluator:
        """Evaluates expressions of these inputs, at the initial time, as (N, *shape)."""
        return self.discretisation.evaluator(
            shape, self.discretisation.broadcast_inputs(self.values, shape)
        )

    def channels(self, shape: Shape) -> np.ndarray:
        """(N, channels, *shape), with the detail that does not fit dropped."""
        return np.stack([self.channel(name, shape) for name in self.channel_names], axis=1)

    def initial(self, shape: Shape) -> np.ndarray:
        """(N, fields, *shape)."""
        return np.stack([self.channel(name, shape) for name in self.problem.fields], axis=1)

    def initial_field(self, shape: Shape) -> Field:
        """Return the initial values as a field, (N, fields)."""
        return Field(Space(self.discretisation, shape), self.initial(shape))

    def channel(self, name: str, shape: Shape) -> np.ndarray:
        if name in self.values:
            array = self.values[name]
            array = array if array.ndim > 1 else array.reshape(-1, *[1] * len(shape))
            return self.discretisation.resize(array, shape)
        expression = self.problem.initial[name]
        used = {other: self.values[other] for other in names_in(expression) & set(self.values)}
        for index, call in enumerate(sorted(expression.atoms(Called), key=str)):
            used[f"call {index}"] = self._evaluate_call(
                call, self.discretisation.oversampled_shape(shape)
            )
            expression = expression.xreplace(
                {call: function(f"call {index}", self.problem.domain.axes)}
            )
        values = self.discretisation.project(expression, used, shape)
        if not np.isfinite(values).all():
            raise InputError(
                f"initial.{name} is not a finite real number everywhere in the domain."
            )
        return np.broadcast_to(values, (self.count, *shape))

    def _evaluate_call(self, call: Expr, shape: Shape) -> np.ndarray:
        """A random function of one axis, at the values that an expression takes on this shape."""
        (called, argument), domain = call.args, self.problem.domain
        axis, span = called.args[0].name, domain.intervals[called.args[0].name]
        if names_in(argument) - set(domain.axes) or self.discretisation.ndim < len(domain.axes):
            raise InputError(
                f"{called.name} can be called only in a box, on an expression of the coordinates."
            )
        along = np.broadcast_to(
            Evaluator(self.discretisation.points(shape).meshgrid())(argument), shape
        ).ravel()
        if (
            axis not in domain.periodic
            and np.abs((along - span.low) / span.length - 0.5).max() > 0.5 + 1e-9
        ):
            raise InputError(
                f"{called.name} is called outside {span.low:g} to {span.high:g}, where it is "
                "defined."
            )
        places = {
            name: along if name == axis else np.full_like(along, s.low)
            for name, s in domain.intervals.items()
        }
        return self.discretisation.interpolate(
            self.values[called.name], Points(domain, places, True)
        ).reshape(-1, *shape)

    def with_channels(self, channels: np.ndarray) -> "Inputs":
        """The same numbers, with these functions."""
        numbers = {name: self.values[name] for name in self.problem.scalar_inputs}
        functions = dict(zip(self.channel_names, channels.swapaxes(0, 1), strict=True))
        return replace(self, values=numbers | functions)

    def apply_dirichlet(
        self, values: np.ndarray, times: np.ndarray, pins: DirichletNodes
    ) -> np.ndarray:
        """Solutions at some points, with the exact value wherever a wall holds one."""
        used = {name: self.values[name] for name in pins.names & set(self.values)}
        known = {
            n: self.discretisation.interpolate(v, pins.points) if v.ndim > 1 else v
            for n, v in used.items()
        }
        return np.asarray(pins.apply(values, known, times, self.at_times(times)))
