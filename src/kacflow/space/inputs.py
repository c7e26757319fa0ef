"""A batch of an operator's inputs, which can be held at any fineness."""

from dataclasses import dataclass, field, replace

import numpy as np
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import Called, function, names_in
from kacflow.space.base import Space
from kacflow.space.choice import space_of
from kacflow.space.draws import draw, draw_history
from kacflow.space.evaluate import Evaluator
from kacflow.space.grid import Shape, largest
from kacflow.space.history import History
from kacflow.space.points import Points
from kacflow.space.walls import Pins


@dataclass(frozen=True, eq=False)
class Inputs:
    """Numbers (N,) and functions (N, *shape) by name. A field's name is its initial value.

    The *channels* are the fields' initial values, and then the equations' random functions.
    """

    problem: Problem
    count: int
    values: dict[str, np.ndarray]
    histories: dict[str, History] = field(default_factory=dict)

    @classmethod
    def draw(cls, problem: Problem, shape: Shape, count: int, rng: np.random.Generator) -> "Inputs":
        values = {
            n: draw(problem, n, shape, count, rng)
            for n in problem.random
            if n not in problem.histories
        }
        return cls(
            problem,
            count,
            values,
            {n: draw_history(problem, n, count, rng) for n in problem.histories},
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
    def space(self) -> Space:
        return space_of(self.problem)

    @property
    def channel_names(self) -> tuple[str, ...]:
        return (*self.problem.fields, *self.problem.coefficients)

    @property
    def shape(self) -> Shape:
        """The one that holds every function given."""
        given = [array.shape[1:] for array in self.values.values() if array.ndim > 1]
        return largest((1,) * self.space.dimensions, *given)

    def numbers(self) -> np.ndarray:
        """(N, numbers): the random numbers in the equations."""
        columns = [self.values[name] for name in self.problem.numbers]
        return np.array(columns).reshape(len(columns), self.count).T

    def at_times(self, times: np.ndarray) -> dict[str, np.ndarray]:
        """(N, times) for each history."""
        return {name: history.at(times) for name, history in self.histories.items()}

    def evaluator(self, shape: Shape) -> Evaluator:
        """Evaluates expressions of these inputs, at the initial time, as (N, *shape)."""
        return self.space.evaluator(shape, self.space.laid_on(self.values, shape))

    def channels(self, shape: Shape) -> np.ndarray:
        """(N, channels, *shape), with the detail that does not fit dropped."""
        return np.stack([self.channel(name, shape) for name in self.channel_names], axis=1)

    def initial(self, shape: Shape) -> np.ndarray:
        """(N, fields, *shape)."""
        return np.stack([self.channel(name, shape) for name in self.problem.fields], axis=1)

    def channel(self, name: str, shape: Shape) -> np.ndarray:
        if name in self.values:
            array = self.values[name]
            array = array if array.ndim > 1 else array.reshape(-1, *[1] * len(shape))
            return self.space.resize(array, shape)
        expression = self.problem.initial[name]
        used = {other: self.values[other] for other in names_in(expression) & set(self.values)}
        for index, call in enumerate(sorted(expression.atoms(Called), key=str)):
            used[f"call {index}"] = self._called(call, self.space.oversampled(shape))
            expression = expression.xreplace(
                {call: function(f"call {index}", self.problem.domain.axes)}
            )
        values = self.space.represent(expression, used, shape)
        if not np.isfinite(values).all():
            raise InputError(
                f"initial.{name} is not a finite real number everywhere in the domain."
            )
        return np.broadcast_to(values, (self.count, *shape))

    def _called(self, call: Expr, shape: Shape) -> np.ndarray:
        """A random function of one axis, at the values that an expression takes on this shape."""
        (called, argument), domain = call.args, self.problem.domain
        axis, span = called.args[0].name, domain.space[called.args[0].name]
        if names_in(argument) - set(domain.axes) or self.space.dimensions < len(domain.axes):
            raise InputError(
                f"{called.name} can be called only in a box, on an expression of the coordinates."
            )
        along = np.broadcast_to(Evaluator(self.space.points(shape).mesh())(argument), shape).ravel()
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
            for name, s in domain.space.items()
        }
        return self.space.at(self.values[called.name], Points(domain, places, True)).reshape(
            -1, *shape
        )

    def with_channels(self, channels: np.ndarray) -> "Inputs":
        """The same numbers, with these functions."""
        numbers = {name: self.values[name] for name in self.problem.numbers}
        functions = dict(zip(self.channel_names, channels.swapaxes(0, 1), strict=True))
        return replace(self, values=numbers | functions)

    def pinned(self, values: np.ndarray, times: np.ndarray, pins: Pins) -> np.ndarray:
        """Solutions at some points, with the exact value wherever a wall holds one."""
        used = {name: self.values[name] for name in pins.names & set(self.values)}
        known = {n: self.space.at(v, pins.points) if v.ndim > 1 else v for n, v in used.items()}
        return np.asarray(pins.apply(values, known, times, self.at_times(times)))
