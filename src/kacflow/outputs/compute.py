"""The problem's outputs, from fields that are held on a grid or a mesh."""

import copy
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from sympy import Derivative, Expr

from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.outputs.quadrature import point_of, quadrature_for
from kacflow.problem.language.symbolic import (
    At,
    Maximum,
    Piecewise,
    Reduction,
    Step,
    Total,
    boundary_name_of,
    derivative_order,
    mask_reductions,
    names_in,
    quantities,
    reductions_in,
    symbol,
)
from kacflow.problem.outputs import varies_in_space
from kacflow.problem.problem import Problem
from kacflow.spaces.choice import discretise
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.elements import ElementEvaluator, Quadrature
from kacflow.spaces.evaluate import Evaluator, key_of
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape
from kacflow.spaces.integration import integration_discretisation, integration_shape
from kacflow.spaces.points import Points
from kacflow.spaces.sampling import PointSet

_CHUNK_VALUES = 2**20
_THRESHOLD_POINTS = {1: 4096, 2: 20_000, 3: 20_000}


def check_output_expressions(problem: Problem) -> None:
    discretisation = discretise(problem)
    for name, output in problem.outputs.items():
        if derivative_order(output, set(problem.fields), "t") > 0:
            raise InputError(
                f"outputs.{name} has a time derivative. Write what the equation gives for it."
            )
        if others := names_in(output) & set(problem.random) - {
            *problem.fields,
            *problem.scalar_inputs,
            *problem.time_inputs,
            *problem.coefficients,
        }:
            raise InputError(
                f"outputs.{name} uses '{min(others)}', which only shapes an initial value."
            )
        for reduction in reductions_in(output):
            if isinstance(reduction, At):
                point_of(reduction, problem.domain)
            elif boundary_name_of(reduction):
                quadrature_for(
                    reduction, problem, discretisation.elements(discretisation.coarsest_shape)
                )


def check_tabulated_fields(problem: Problem, values: np.ndarray, axis: int) -> None:
    """Refuse a solution that has left the range in which a property is tabulated."""
    for table in problem.tables:
        for index, argument in enumerate(table.args):
            if (name := getattr(argument, "name", None)) in problem.fields:
                own = np.take(values, problem.fields.index(name), axis)
                table.lookup.check_range(index, own.min(), own.max())


def with_outputs(inputs: Inputs, solution: Field, times: np.ndarray) -> Field:
    """Return (N, times, fields + outputs). An output that is one number is the same everywhere."""
    if not (expressions := list(inputs.problem.outputs.values())):
        return solution
    parts = solution, evaluate_outputs(inputs, solution, times, expressions)
    return solution.with_coefficients(np.concatenate([p.coefficients for p in parts], axis=2))


def evaluate_outputs(
    inputs: Inputs,
    solution: Field,
    times: np.ndarray,
    expressions: list[Expr],
    numbers: Mapping[str, np.ndarray] | None = None,
) -> Field:
    """Return (N, times, expressions), from the fields and any further `numbers` (N, times)."""
    problem, discretisation = inputs.problem, inputs.discretisation
    shape, values = solution.shape, solution.coefficients
    tests = any(thresholds_in(expression, problem) for expression in expressions)
    points = math.prod(threshold_shape(discretisation, shape) if tests else shape)
    size = max(1, _CHUNK_VALUES // (math.prod(values.shape[1:3]) * points))
    derived = np.empty((*values.shape[:2], len(expressions), *shape))
    for first in range(0, inputs.count, size):
        rows = slice(first, first + size)
        frames = _Snapshots(inputs[rows], solution[rows], times)
        frames.numbers |= {name: array[rows].ravel() for name, array in (numbers or {}).items()}
        for index, expression in enumerate(expressions):
            with np.errstate(all="ignore"):
                derived[rows, :, index] = frames.output(expression).reshape(-1, len(times), *shape)
    return solution.with_coefficients(derived)


def thresholds_in(expression: Expr, problem: Problem) -> set[Expr]:
    """The functions of the fields whose sign it tests."""
    return {s.args[0] for s in expression.atoms(Step) if names_in(s) & set(problem.fields)}


def is_smooth_maximum(part: Expr) -> bool:
    """Whether it is sought between the nodes. Across a jump, interpolation would overshoot."""
    return (
        isinstance(part, Maximum) and not boundary_name_of(part) and not part.args[0].has(Piecewise)
    )


def threshold_shape(discretisation: Discretisation, shape: Shape) -> Shape:
    """One on which to integrate across a threshold, which cuts through the cells."""
    axes = len(discretisation.domain.axes)
    factor = (_THRESHOLD_POINTS[axes] / math.prod(shape)) ** (1 / axes)
    return discretisation.scaled_shape(shape, factor) if factor > 1.2 else shape


class _Snapshots:
    """Every input and time, along one axis."""

    def __init__(self, inputs: Inputs, solution: Field, times: np.ndarray) -> None:
        self.problem, self.discretisation = inputs.problem, inputs.discretisation
        self.shape, values = solution.shape, solution.coefficients
        self.count, problem = inputs.count * len(times), inputs.problem
        self.numbers: dict[Any, Any] = {
            n: inputs.values[n].repeat(len(times)) for n in problem.scalar_inputs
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
            if reduction not in self.numbers:
                tests = thresholds_in(mask_reductions(reduction.args[0]), self.problem)
                frames = self._on_space(
                    integration_discretisation(reduction, self.discretisation, self.problem)
                )
                self.numbers[reduction] = (frames._refined if tests else frames)._reduce(reduction)
        if varies_in_space(output, self.problem.domain):
            return self._nodal_values(output)
        number = np.broadcast_to(Evaluator(self.numbers)(output), self.count)
        return np.broadcast_to(
            number.reshape(-1, *[1] * len(self.shape)), (self.count, *self.shape)
        )

    def _on_space(self, discretisation: Discretisation) -> "_Snapshots":
        if discretisation is self.discretisation:
            return self
        moved = copy.copy(self)
        vars(moved).pop("_refined", None)
        moved.discretisation, moved.shape = (
            discretisation,
            integration_shape(discretisation, self.shape),
        )
        points = discretisation.points(moved.shape)
        moved.functions = {
            n: self.discretisation.interpolate(v, points) for n, v in self.functions.items()
        }
        return moved

    @cached_property
    def _refined(self) -> "_Snapshots":
        finer = copy.copy(self)
        finer.shape = threshold_shape(self.discretisation, self.shape)
        finer.functions = {
            n: self.discretisation.sample(v, finer.shape) for n, v in self.functions.items()
        }
        return finer

    def _at_quadrature(self, part: Quadrature, expression: Expr) -> np.ndarray:
        functions = {
            name: values.reshape(self.count, -1).T for name, values in self.functions.items()
        }
        values = ElementEvaluator(
            self.discretisation.elements(self.shape), part, self.numbers, functions
        )(expression)
        return np.broadcast_to(values, (part.weights.size, self.count))

    def _nodal_values(self, expression: Expr, known: PointSet | None = None) -> np.ndarray:
        """Derivatives and jumps are taken within the cells, and projected onto the nodes."""
        if known:
            expression = expression.xreplace(
                {
                    symbol(name): float(value[0])
                    for name, value in known.items()
                    if name not in self.problem.domain.axes
                }
            )
        if self.discretisation.is_spectral or not expression.has(Derivative, Piecewise):
            numbers = {
                key: value.reshape(-1, *[1] * len(self.shape))
                for key, value in self.numbers.items()
            }
            values = self.discretisation.evaluator(self.shape, numbers | self.functions)(expression)
            return np.broadcast_to(values, (self.count, *self.shape))
        elements = self.discretisation.elements(self.shape)
        return elements.project(self._at_quadrature(elements.interior, expression)).T.reshape(
            -1, *self.shape
        )

    def _at_point(self, expression: Expr, place: PointSet, point: Points) -> np.ndarray:
        values = {
            key_of(part): self.discretisation.interpolate(self._nodal_values(part), point)[:, 0]
            for part in quantities(expression)
            if not isinstance(part, Reduction)
        }
        return np.broadcast_to(Evaluator(self.numbers | place | values)(expression), self.count)

    def _reduce(self, reduction: Expr) -> np.ndarray:
        discretisation, domain, inner = self.discretisation, self.problem.domain, reduction.args[0]
        if isinstance(reduction, At):
            place = point_of(reduction, domain)
            point = Points(domain, {axis: place[axis] for axis in domain.axes}, scattered=True)
            if thresholds_in(inner, self.problem):  # between nodes, a jump would be smeared
                return self._at_point(inner, place, point)
            return discretisation.interpolate(self._nodal_values(inner, place), point)[:, 0]
        if is_smooth_maximum(reduction):
            finer = discretisation.sample(
                self._nodal_values(inner), discretisation.oversampled_shape(self.shape)
            )
            return np.asarray(finer.reshape(self.count, -1).max(axis=1))
        if discretisation.is_spectral:
            if isinstance(reduction, Maximum):
                return np.asarray(self._nodal_values(inner).reshape(self.count, -1).max(axis=1))
            return Field(Space(discretisation, self.shape), self._nodal_values(inner)).mean() * (
                math.prod(domain.lengths) if isinstance(reduction, Total) else 1
            )
        part, weights = quadrature_for(reduction, self.problem, discretisation.elements(self.shape))
        values = self._at_quadrature(part, inner)
        return np.asarray(
            values.max(axis=0) if isinstance(reduction, Maximum) else weights @ values
        )
