"""A batch of an operator's inputs, which can be laid on any grid."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sympy import Expr

from kacflow import limits
from kacflow.errors import InputError
from kacflow.problem.problem import Problem
from kacflow.space import fourier
from kacflow.space.draws import draw
from kacflow.space.evaluate import Evaluator
from kacflow.space.grid import Grid, Shape, largest


@dataclass(frozen=True, eq=False)
class Inputs:
    """Numbers (N,) and functions (N, *even grid) by name. A field's name is its initial value.

    The *channels* are the fields' initial values, and then the equations' random functions.
    """

    problem: Problem
    count: int
    values: dict[str, np.ndarray]

    @classmethod
    def draw(cls, problem: Problem, shape: Shape, count: int, rng: np.random.Generator) -> "Inputs":
        random = problem.random.items()
        return cls(
            problem, count, {n: draw(r, problem.domain, shape, count, rng) for n, r in random}
        )

    def __getitem__(self, rows: slice | np.ndarray) -> "Inputs":
        values = {name: array[rows] for name, array in self.values.items()}
        return Inputs(self.problem, len(np.arange(self.count)[rows]), values)

    @property
    def channel_names(self) -> tuple[str, ...]:
        return (*self.problem.fields, *self.problem.coefficients)

    @property
    def shape(self) -> Shape:
        """The grid that holds every function given."""
        given = [array.shape[1:] for array in self.values.values() if array.ndim > 1]
        return largest((1,) * len(self.problem.domain.axes), *given)

    def numbers(self) -> np.ndarray:
        """(N, numbers): the random numbers in the equations."""
        columns = [self.values[name] for name in self.problem.numbers]
        return np.array(columns).reshape(len(columns), self.count).T

    def evaluator(self, shape: Shape) -> Evaluator:
        """Evaluates expressions of these inputs, at the initial time, as (N, *shape)."""
        values: dict[str | Expr, Any] = {"t": np.float64(self.problem.domain.time.low)}
        for name, array in self.values.items():
            is_function = array.ndim > 1
            values[name] = (
                fourier.resize(array, shape)
                if is_function
                else array.reshape(-1, *[1] * len(shape))
            )
        return Evaluator(Grid.on(self.problem.domain, shape), values)

    def channels(self, shape: Shape) -> np.ndarray:
        """(N, channels, *shape), with the modes that do not fit dropped."""
        return np.stack([self.channel(name, shape) for name in self.channel_names], axis=1)

    def initial(self, shape: Shape) -> np.ndarray:
        """(N, fields, *shape)."""
        return np.stack([self.channel(name, shape) for name in self.problem.fields], axis=1)

    def channel(self, name: str, shape: Shape) -> np.ndarray:
        if name in self.values:
            array = self.values[name]
            array = array if array.ndim > 1 else array.reshape(-1, *[1] * len(shape))
            return fourier.resize(array, shape)
        fine = largest(self.shape, oversampled(shape))
        values = np.broadcast_to(
            self.evaluator(fine)(self.problem.initial[name]), (self.count, *fine)
        )
        if not np.isfinite(values).all():
            raise InputError(
                f"initial.{name} is not a finite real number everywhere in the domain."
            )
        return fourier.resize(values, shape)

    def with_channels(self, channels: np.ndarray) -> "Inputs":
        """The same numbers, with these functions."""
        numbers = {name: self.values[name] for name in self.problem.numbers}
        functions = dict(zip(self.channel_names, channels.swapaxes(0, 1), strict=True))
        return replace(self, values=numbers | functions)


def oversampled(shape: Shape) -> Shape:
    """Where to evaluate an expression, so that little aliases onto a grid of this shape."""
    finer = tuple(math.ceil(size * {1: 4, 2: 2, 3: 1.5}[len(shape)]) for size in shape)
    return largest(shape, fourier.quick_shape(finer, limits.GRID_POINTS))
