"""The problem's outputs, from fields that are held on a grid or a mesh."""

import math
from typing import Any

import numpy as np
from sympy import Derivative, Expr

from kacflow.errors import InputError
from kacflow.problem.outputs import varies_in_space
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import (
    At,
    Maximum,
    Piecewise,
    Total,
    names_in,
    order,
    piece_of,
    reductions_in,
    symbol,
)
from kacflow.space.choice import space_of
from kacflow.space.elements import ElementEvaluator, Quadrature
from kacflow.space.evaluate import Evaluator
from kacflow.space.grid import Shape
from kacflow.space.inputs import Inputs
from kacflow.space.periodic import Periodic
from kacflow.space.places import Places
from kacflow.space.points import Points
from kacflow.space.rules import point_of, quadrature_for

_VALUES_AT_ONCE = 2**20


def check_derivable(problem: Problem) -> None:
    space = space_of(problem)
    for name, output in problem.outputs.items():
        if order(output, set(problem.fields), "t") > 0:
            raise InputError(
                f"outputs.{name} has a time derivative. Write what the equation gives for it."
            )
        if others := names_in(output) & set(problem.random) - {
            *problem.fields,
            *problem.numbers,
            *problem.histories,
            *problem.coefficients,
        }:
            raise InputError(
                f"outputs.{name} uses '{min(others)}', which only shapes an initial value."
            )
        for reduction in reductions_in(output):
            if isinstance(reduction, At):
                point_of(reduction, problem.domain)
            elif piece_of(reduction):
                quadrature_for(reduction, problem, space.elements(space.coarsest))


def check_tabulated_fields(problem: Problem, values: np.ndarray, axis: int) -> None:
    """Refuse a solution that has left the range in which a property is tabulated."""
    for table in problem.tables:
        for index, argument in enumerate(table.args):
            if (name := getattr(argument, "name", None)) in problem.fields:
                own = np.take(values, problem.fields.index(name), axis)
                table.lookup.check_reach(index, own.min(), own.max())


def with_outputs(inputs: Inputs, values: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(N, times, fields + outputs, *shape). An output that is one number is the same everywhere."""
    problem, space = inputs.problem, inputs.space
    if not problem.outputs:
        return values
    shape = space.shape_of(values)
    size = max(1, _VALUES_AT_ONCE // values[0].size)
    derived = np.empty((*values.shape[:2], len(problem.outputs), *shape))
    for first in range(0, inputs.count, size):
        rows = slice(first, first + size)
        frames = _Frames(inputs[rows], values[rows], times)
        for index, output in enumerate(problem.outputs.values()):
            with np.errstate(all="ignore"):
                derived[rows, :, index] = frames.output(output).reshape(-1, len(times), *shape)
    return np.concatenate([values, derived], axis=2)


class _Frames:
    """Every input and time, along one axis."""

    def __init__(self, inputs: Inputs, values: np.ndarray, times: np.ndarray) -> None:
        self.problem, self.space = inputs.problem, inputs.space
        self.shape: Shape = self.space.shape_of(values)
        self.count, problem = inputs.count * len(times), inputs.problem
        self.numbers: dict[Any, Any] = {
            n: inputs.values[n].repeat(len(times)) for n in problem.numbers
        }
        self.numbers |= {name: values.ravel() for name, values in inputs.at_times(times).items()}
        self.numbers["t"] = np.tile(times, inputs.count)
        self.functions = {
            n: inputs.channel(n, self.shape).repeat(len(times), 0) for n in problem.coefficients
        }
        self.functions |= {
            n: values[:, :, i].reshape(-1, *self.shape) for i, n in enumerate(problem.fields)
        }

    def output(self, output: Expr) -> np.ndarray:
        for reduction in reductions_in(output):
            self.numbers[reduction] = self._reduced(reduction)
        if varies_in_space(output, self.problem.domain):
            return self._function(output)
        number = np.broadcast_to(Evaluator(self.numbers)(output), self.count)
        return np.broadcast_to(
            number.reshape(-1, *[1] * len(self.shape)), (self.count, *self.shape)
        )

    def _in(self, part: Quadrature, expression: Expr) -> np.ndarray:
        functions = {
            name: values.reshape(self.count, -1).T for name, values in self.functions.items()
        }
        values = ElementEvaluator(self.space.elements(self.shape), part, self.numbers, functions)(
            expression
        )
        return np.broadcast_to(values, (part.weights.size, self.count))

    def _function(self, expression: Expr, known: Places | None = None) -> np.ndarray:
        """Derivatives and jumps are taken within the cells, and projected onto the nodes."""
        if known:
            expression = expression.xreplace(
                {
                    symbol(name): float(value[0])
                    for name, value in known.items()
                    if name not in self.problem.domain.axes
                }
            )
        if isinstance(self.space, Periodic) or not expression.has(Derivative, Piecewise):
            numbers = {
                key: value.reshape(-1, *[1] * len(self.shape))
                for key, value in self.numbers.items()
            }
            values = self.space.evaluator(self.shape, numbers | self.functions)(expression)
            return np.broadcast_to(values, (self.count, *self.shape))
        elements = self.space.elements(self.shape)
        return elements.project(self._in(elements.interior, expression)).T.reshape(-1, *self.shape)

    def _reduced(self, reduction: Expr) -> np.ndarray:
        space, domain, inner = self.space, self.problem.domain, reduction.args[0]
        if isinstance(reduction, At):
            place = point_of(reduction, domain)
            point = Points(domain, {axis: place[axis] for axis in domain.axes}, scattered=True)
            return space.at(self._function(inner, place), point)[:, 0]
        if isinstance(reduction, Maximum) and not piece_of(reduction):
            finer = space.sample(self._function(inner), space.oversampled(self.shape))
            return np.asarray(finer.reshape(self.count, -1).max(axis=1))
        if isinstance(space, Periodic):
            return space.mean(self._function(inner)) * (
                math.prod(domain.lengths) if isinstance(reduction, Total) else 1
            )
        part, weights = quadrature_for(reduction, self.problem, space.elements(self.shape))
        values = self._in(part, inner)
        return np.asarray(
            values.max(axis=0) if isinstance(reduction, Maximum) else weights @ values
        )
