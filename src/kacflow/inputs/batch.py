"""A batch of an operator's inputs, which can be evaluated on any level of the discretisation."""

from dataclasses import dataclass, field, replace

import numpy as np
from sympy import Expr

from kacflow.errors import InputError
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.random_fields import sample_input, sample_time_series
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import Called, function, names_in
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import DirichletNodes
from kacflow.spaces.choice import discretise
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.moving.nodes import on_moved_nodes
from kacflow.spaces.points import Points


@dataclass(frozen=True, eq=False)
class Inputs:
    """N samples of a problem's random inputs.

    `values` holds scalars (N,) and functions of space (N, *shape) by name, where a field's name
    stands for its initial value. `histories` holds the functions of time.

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
        """Sample every random input from its family, with functions on this level."""
        values = {
            name: sample_input(problem, name, shape, count, rng)
            for name in problem.random
            if name not in problem.time_inputs
        }
        histories = {
            name: sample_time_series(problem, name, count, rng) for name in problem.time_inputs
        }
        return cls(problem, count, values, histories)

    def __getitem__(self, rows: slice | np.ndarray) -> "Inputs":
        """Return some of the samples."""
        values = {name: array[rows] for name, array in self.values.items()}
        histories = {name: history[rows] for name, history in self.histories.items()}
        return Inputs(self.problem, len(np.arange(self.count)[rows]), values, histories)

    @property
    def discretisation(self) -> Discretisation:
        """The problem's discretisation, on whose levels the functions are."""
        return discretise(self.problem)

    @property
    def channel_names(self) -> tuple[str, ...]:
        """The names of the fields, and then of the random functions in the equations."""
        return (*self.problem.fields, *self.problem.coefficients)

    @property
    def shape(self) -> Shape:
        """The smallest shape that holds every function in the batch."""
        shapes = [array.shape[1:] for array in self.values.values() if array.ndim > 1]
        return max_shape((1,) * self.discretisation.ndim, *shapes)

    def scalar_parameters(self) -> np.ndarray:
        """Return (N, scalars): the random scalars in the equations."""
        columns = [self.values[name] for name in self.problem.scalar_inputs]
        return as_array(namespace_of(*columns).array(columns).reshape(len(columns), self.count).T)

    def at_times(self, times: np.ndarray) -> dict[str, np.ndarray]:
        """Return each function of time at these times, (N, times)."""
        return {name: history.at(times) for name, history in self.histories.items()}

    def evaluator(self, shape: Shape) -> Evaluator:
        """Return an evaluator of expressions of these inputs, at the initial time, on a level."""
        values = self.discretisation.broadcast_inputs(self.values, shape)
        return self.discretisation.evaluator(shape, values)

    def channels(self, shape: Shape) -> np.ndarray:
        """Return (N, channels, *shape), less any detail that this level cannot hold."""
        each = [self.channel(name, shape) for name in self.channel_names]
        return as_array(namespace_of(*each).stack(each, axis=1))

    def initial(self, shape: Shape) -> np.ndarray:
        """Return the fields' initial values, (N, fields, *shape)."""
        return np.stack([self.channel(name, shape) for name in self.problem.fields], axis=1)

    def initial_field(self, shape: Shape) -> Field:
        """Return the initial values as a field, (N, fields)."""
        return Field(Space(self.discretisation, shape), self.initial(shape))

    def channel(self, name: str, shape: Shape) -> np.ndarray:
        """Return one channel, (N, *shape). Raise `InputError` if its formula is not finite."""
        if name in self.values:
            array = self.values[name]
            array = array if array.ndim > 1 else array.reshape(-1, *[1] * len(shape))
            return self.discretisation.resize(array, shape)
        expression = self.problem.initial[name]
        used = {other: self.values[other] for other in names_in(expression) & set(self.values)}
        for index, call in enumerate(sorted(expression.atoms(Called), key=str)):
            key = f"call {index}"
            used[key] = self._evaluate_call(call, self.discretisation.oversampled_shape(shape))
            expression = expression.xreplace({call: function(key, self.problem.domain.axes)})
        if self.problem.deformation:
            expression, nodes = on_moved_nodes(expression, self.problem, shape, self.values, np)
            used |= nodes
        values = self.discretisation.project(expression, used, shape)
        if not np.isfinite(values).all():
            raise InputError(
                f"initial.{name} is not a finite real number everywhere in the domain."
            )
        return np.broadcast_to(values, (self.count, *shape))

    def _evaluate_call(self, call: Expr, shape: Shape) -> np.ndarray:
        """Return (N, *shape): a call such as f(1 - x), of a random function of one axis."""
        called, argument = call.args
        domain, axis = self.problem.domain, called.args[0].name
        span = domain.intervals[axis]
        if names_in(argument) - set(domain.axes) or self.discretisation.ndim < len(domain.axes):
            raise InputError(
                f"{called.name} can be called only in a box, on an expression of the coordinates."
            )
        nodes = self.discretisation.points(shape).meshgrid()
        along = np.broadcast_to(Evaluator(nodes)(argument), shape).ravel()
        is_outside = np.abs((along - span.low) / span.length - 0.5).max() > 0.5 + 1e-9
        if is_outside and axis not in domain.periodic:
            raise InputError(
                f"{called.name} is called outside {span.low:g} to {span.high:g}, where it is "
                "defined."
            )
        coordinates = {
            name: along if name == axis else np.full_like(along, other.low)
            for name, other in domain.intervals.items()
        }
        points = Points(domain, coordinates, scattered=True)
        return self.discretisation.interpolate(self.values[called.name], points).reshape(-1, *shape)

    def with_channels(self, channels: np.ndarray) -> "Inputs":
        """Return the same scalars and time series, with these channels, (N, channels, *shape)."""
        scalars = {name: self.values[name] for name in self.problem.scalar_inputs}
        functions = dict(zip(self.channel_names, channels.swapaxes(0, 1), strict=True))
        return replace(self, values=scalars | functions)

    def by_shape(self) -> list[slice]:
        """Return the runs of rows that one mesh serves: each row, where the shape is an input."""
        size = 1 if self.problem.deformation else self.count
        return [slice(first, first + size) for first in range(0, self.count, size)]

    def apply_dirichlet(
        self, values: np.ndarray, times: np.ndarray, nodes: DirichletNodes
    ) -> np.ndarray:
        """Set the prescribed values in solutions (N, times, fields, *points), and return them."""
        if self.problem.deformation:  # which points are on the boundary depends on the input
            return values
        used = {name: self.values[name] for name in nodes.names & set(self.values)}
        at_nodes = {
            n: self.discretisation.interpolate(v, nodes.points) if v.ndim > 1 else v
            for n, v in used.items()
        }
        return np.asarray(nodes.apply(values, at_nodes, times, self.at_times(times)))
