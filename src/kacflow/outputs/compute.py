"""A problem's outputs, from fields on a grid or a mesh: in NumPy, or differentiably in JAX."""

import copy
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from sympy import Derivative, Expr

from kacflow.defaults import prediction as defaults
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.outputs.quadrature import point_of, quadrature_for
from kacflow.problem.language.symbolic import (
    At,
    FracLaplace,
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
from kacflow.spaces.backends import NUMPY, ArrayBackend, maximum, quotient_limits
from kacflow.spaces.choice import discretise
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.elements import Quadrature
from kacflow.spaces.evaluate import Evaluator, key_of
from kacflow.spaces.field import Field
from kacflow.spaces.grid import Shape
from kacflow.spaces.integration import integration_discretisation, integration_shape
from kacflow.spaces.points import Points
from kacflow.spaces.sampling import PointSet

_CHUNK_VALUES = 2**20


class InputBatch(Protocol):
    """What outputs need of N inputs. `Inputs` gives it in NumPy, and `TracedInputs` in JAX."""

    @property
    def problem(self) -> Problem:
        """The problem that they are inputs of."""

    @property
    def count(self) -> int:
        """N."""

    @property
    def values(self) -> Mapping[str, Any]:
        """Numbers (N,) and functions of place (N, ...), by name."""

    def channel(self, name: str, shape: Shape, /) -> Any:
        """Return a function of place, as (N, *shape)."""

    def at_times(self, times: Any, /) -> Mapping[str, Any]:
        """Return each function of time, as (N, times)."""


def check_output_expressions(problem: Problem) -> None:
    """Raise `InputError` if an output cannot be computed from snapshots of the fields."""
    discretisation = discretise(problem)
    available = {
        *problem.fields,
        *problem.scalar_inputs,
        *problem.time_inputs,
        *problem.coefficients,
    }
    for name, output in problem.outputs.items():
        if derivative_order(output, set(problem.fields), "t") > 0:
            raise InputError(
                f"outputs.{name} has a time derivative. Write what the equation gives for it."
            )
        if others := (names_in(output) & set(problem.random)) - available:
            raise InputError(
                f"outputs.{name} uses '{min(others)}', which only shapes an initial value."
            )
        for reduction in reductions_in(output):
            if isinstance(reduction, At):
                point_of(reduction, problem.domain)
            elif boundary_name_of(reduction):
                elements = discretisation.elements(discretisation.coarsest_shape)
                quadrature_for(reduction, problem, elements)


def check_tabulated_fields(problem: Problem, values: np.ndarray, axis: int) -> None:
    """Raise `InputError` if a field leaves the range in which a property of it is tabulated.

    The fields run along this `axis` of `values`.
    """
    for table in problem.tables:
        for index, argument in enumerate(table.args):
            if (name := getattr(argument, "name", None)) in problem.fields:
                field = np.take(values, problem.fields.index(name), axis)
                table.lookup.check_range(index, field.min(), field.max())


def with_outputs(inputs: InputBatch, solution: Field, times: np.ndarray) -> Field:
    """Append the problem's outputs to a solution (N, times, fields), as further fields.

    An output that is one number has that value at every node.
    """
    if not (expressions := list(inputs.problem.outputs.values())):
        return solution
    outputs = evaluate_outputs(inputs, solution, times, expressions)
    parts = [solution.coefficients, outputs.coefficients]
    return solution.with_coefficients(np.concatenate(parts, axis=2))


def evaluate_outputs(
    inputs: InputBatch,
    solution: Field,
    times: Any,
    expressions: list[Expr],
    numbers: Mapping[str, np.ndarray] | None = None,
    backend: ArrayBackend = NUMPY,
) -> Field:
    """Evaluate expressions of a solution and its inputs.

    Args:
        inputs: The N inputs.
        solution: Their fields, (N, times, fields).
        times: The times of the snapshots.
        expressions: They may have derivatives in space, and reductions such as `integral`.
        numbers: The values (N, times) of any further names in them.
        backend: NumPy's, or JAX's for traced arrays.

    Returns:
        A field (N, times, expressions), in the solution's space.
    """
    numbers = numbers or {}
    size = _chunk_size(inputs.problem, solution, expressions)
    if inputs.count <= size or not isinstance(inputs, Inputs):
        snapshots = _Snapshots(inputs, solution, times, numbers, backend)
        shape = (inputs.count, len(times), *solution.shape)
        with np.errstate(all="ignore"):
            each = [snapshots.evaluate(expression).reshape(shape) for expression in expressions]
        return solution.with_coefficients(backend.xp.stack(each, axis=2, dtype=float))
    values = np.empty((inputs.count, len(times), len(expressions), *solution.shape))
    for first in range(0, inputs.count, size):
        rows = slice(first, first + size)
        chunk_numbers = {name: array[rows] for name, array in numbers.items()}
        chunk = evaluate_outputs(inputs[rows], solution[rows], times, expressions, chunk_numbers)
        values[rows] = chunk.coefficients
    return solution.with_coefficients(values)


def is_algebraic(expression: Expr) -> bool:
    """Return whether an expression needs only the fields' values at a point, and reductions."""
    return not mask_reductions(expression).has(Derivative, FracLaplace)


def output_at(
    inputs: InputBatch,
    solution: Field,
    times: Any,
    output: Expr,
    points: Points,
    backend: ArrayBackend = NUMPY,
) -> Any:
    """Evaluate one output of a solution (N, times, fields), as (N, times, *points.shape).

    An algebraic output is computed from the fields at the points. A level that resolves u need not
    resolve exp(5u), so interpolating that from the nodes could be far off.
    """
    problem, xp = inputs.problem, backend.xp
    shape = (inputs.count, len(times), *points.shape)

    def interpolated(expression: Expr) -> Any:
        nodal = evaluate_outputs(inputs, solution, times, [expression], backend=backend)[:, :, 0]
        if varies_in_space(expression, problem.domain):
            return backend.interpolate(nodal.discretisation, nodal.coefficients, points)
        number = nodal.coefficients.reshape(*shape[:2], -1)[..., 0]
        return number.reshape(*shape[:2], *[1] * len(points.shape))

    if not (varies_in_space(output, problem.domain) and is_algebraic(output)):
        return xp.broadcast_to(interpolated(output), shape)
    scalars = names_in(output) & {"t", *problem.scalar_inputs}
    parts = (*quantities(output), *map(symbol, scalars))
    known = {key_of(part): interpolated(part) for part in parts}
    known |= {**points.meshgrid(), **quotient_limits(output, points.meshgrid())}
    return xp.broadcast_to(Evaluator(known, xp)(output), shape)


def with_outputs_on(inputs: InputBatch, solution: Field, times: np.ndarray, shape: Shape) -> Field:
    """Return `with_outputs` on another level, with the values that `output_at` gives there."""
    results = with_outputs(inputs, solution, times).resize(shape)
    problem, values = inputs.problem, results.coefficients
    for index, output in enumerate(problem.outputs.values(), len(problem.fields)):
        if varies_in_space(output, problem.domain) and is_algebraic(output):
            values = np.require(values, requirements="W")
            values[:, :, index] = output_at(inputs, solution, times, output, results.space.points)
    return results.with_coefficients(values)


def _chunk_size(problem: Problem, solution: Field, expressions: list[Expr]) -> int:
    """Return how many inputs to evaluate at once, which bounds the memory."""
    shape = solution.shape
    if any(thresholds_in(expression, problem) for expression in expressions):
        shape = threshold_shape(solution.discretisation, shape)
    return max(1, _CHUNK_VALUES // (math.prod(solution.coefficients.shape[1:3]) * math.prod(shape)))


def thresholds_in(expression: Expr, problem: Problem) -> set[Expr]:
    """Return the level sets: the functions of the fields whose sign an expression tests."""
    return {s.args[0] for s in expression.atoms(Step) if names_in(s) & set(problem.fields)}


def is_smooth_maximum(part: Expr) -> bool:
    """Return whether this is a maximum that is sought between the nodes.

    One across a jump is not, since interpolation would overshoot there.
    """
    return (
        isinstance(part, Maximum) and not boundary_name_of(part) and not part.args[0].has(Piecewise)
    )


def threshold_shape(discretisation: Discretisation, shape: Shape) -> Shape:
    """Return a level on which to integrate across a threshold, which cuts through the cells."""
    axes = len(discretisation.domain.axes)
    factor = (defaults.THRESHOLD_POINTS[axes] / math.prod(shape)) ** (1 / axes)
    if factor > defaults.MIN_THRESHOLD_REFINEMENT:
        return discretisation.scaled_shape(shape, factor)
    return shape


class _Snapshots:
    """Every input at every time, along one axis of `count` snapshots.

    `numbers` are (count,), by name or by reduction, and `functions` are (count, *shape).
    """

    def __init__(
        self,
        inputs: InputBatch,
        solution: Field,
        times: Any,
        numbers: Mapping[str, np.ndarray],
        backend: ArrayBackend,
    ) -> None:
        self.problem = problem = inputs.problem
        self.backend = backend
        self.xp = backend.xp
        self.discretisation = solution.discretisation
        self.shape = solution.shape
        self.count = inputs.count * len(times)

        self.numbers: dict[Any, Any] = {"t": self.xp.tile(times, inputs.count)}
        for name in problem.scalar_inputs:
            self.numbers[name] = inputs.values[name].repeat(len(times))
        for name, values in {**inputs.at_times(times), **numbers}.items():
            self.numbers[name] = values.ravel()

        self.functions: dict[str, Any] = {}
        for name in problem.coefficients:
            self.functions[name] = inputs.channel(name, self.shape).repeat(len(times), 0)
        for index, name in enumerate(problem.fields):
            self.functions[name] = solution.coefficients[:, :, index].reshape(-1, *self.shape)

    def evaluate(self, output: Expr) -> Any:
        """Return an output's nodal values, (count, *shape)."""
        for reduction in reductions_in(output):
            if reduction not in self.numbers:
                self.numbers[reduction] = self._suited_to(reduction)._reduce(reduction)
        if varies_in_space(output, self.problem.domain):
            return self._nodal_values(output)
        number = self.xp.broadcast_to(Evaluator(self.numbers, self.xp)(output), (self.count,))
        return self.xp.broadcast_to(self._as_column(number), (self.count, *self.shape))

    def _as_column(self, number: Any) -> Any:
        return number.reshape(-1, *[1] * len(self.shape))

    def _suited_to(self, reduction: Expr) -> "_Snapshots":
        """Return the snapshots on cells that follow the integrand's jumps, or that are fine."""
        aligned = self._transferred(
            integration_discretisation(reduction, self.discretisation, self.problem)
        )
        has_threshold = thresholds_in(mask_reductions(reduction.args[0]), self.problem)
        return aligned._refined if has_threshold else aligned

    def _transferred(self, discretisation: Discretisation) -> "_Snapshots":
        if discretisation is self.discretisation:
            return self
        moved = copy.copy(self)
        vars(moved).pop("_refined", None)
        moved.discretisation = discretisation
        moved.shape = integration_shape(discretisation, self.shape)
        nodes = discretisation.points(moved.shape)
        moved.functions = {n: self._interpolate(v, nodes) for n, v in self.functions.items()}
        return moved

    @cached_property
    def _refined(self) -> "_Snapshots":
        finer = copy.copy(self)
        finer.shape = threshold_shape(self.discretisation, self.shape)
        finer.functions = {
            name: self.backend.sample(self.discretisation, values, finer.shape)
            for name, values in self.functions.items()
        }
        return finer

    def _interpolate(self, values: Any, points: Points) -> Any:
        return self.backend.interpolate(self.discretisation, values, points)

    def _at_quadrature(self, quadrature: Quadrature, expression: Expr) -> Any:
        """Return (quadrature points, count)."""
        elements = self.discretisation.elements(self.shape)
        columns = {name: v.reshape(self.count, -1).T for name, v in self.functions.items()}
        values = self.backend.evaluate_at_quadrature(
            elements, quadrature, self.numbers, columns, expression
        )
        return self.xp.broadcast_to(values, (quadrature.weights.size, self.count))

    def _nodal_values(self, expression: Expr) -> Any:
        """Return (count, *shape). Derivatives and jumps are taken in the cells, and projected."""
        discretisation, shape = self.discretisation, self.shape
        if discretisation.is_spectral or not expression.has(Derivative, Piecewise):
            known = {key: self._as_column(v) for key, v in self.numbers.items()} | self.functions
            values = self.backend.evaluate_at_nodes(discretisation, shape, known, expression)
            return self.xp.broadcast_to(values, (self.count, *shape))
        elements = discretisation.elements(shape)
        in_cells = self._at_quadrature(elements.interior, expression)
        return self.backend.project(elements, in_cells).T.reshape(-1, *shape)

    def _at_point(self, expression: Expr, point: PointSet) -> Any:
        """Return (count,): the value at one point, which may come with the boundary's normal."""
        domain = self.problem.domain
        target = Points(domain, {axis: point[axis] for axis in domain.axes}, scattered=True)
        if not (is_algebraic(expression) or thresholds_in(expression, self.problem)):
            normals = {symbol(n): float(v[0]) for n, v in point.items() if n not in domain.axes}
            return self._interpolate(self._nodal_values(expression.xreplace(normals)), target)[:, 0]
        # Interpolating would smear a jump or a steep function, so it is applied afterwards.
        values = {
            key_of(part): self._interpolate(self._nodal_values(part), target)[:, 0]
            for part in quantities(expression)
            if not isinstance(part, Reduction)
        }
        evaluate = Evaluator(
            self.numbers | point | values | quotient_limits(expression, point), self.xp
        )
        return self.xp.broadcast_to(evaluate(expression), (self.count,))

    def _reduce(self, reduction: Expr) -> Any:
        """Return (count,): an integral, a mean, a maximum or a point value."""
        discretisation, domain = self.discretisation, self.problem.domain
        operand = reduction.args[0]
        if isinstance(reduction, At):
            return self._at_point(operand, point_of(reduction, domain))
        if is_smooth_maximum(reduction):
            finer = discretisation.oversampled_shape(self.shape)
            values = self.backend.sample(discretisation, self._nodal_values(operand), finer)
            return maximum(values.reshape(self.count, -1), 1, self.xp)
        if discretisation.is_spectral:
            values = self._nodal_values(operand).reshape(self.count, -1)
            if isinstance(reduction, Maximum):
                return maximum(values, 1, self.xp)
            volume = math.prod(domain.lengths) if isinstance(reduction, Total) else 1
            return values @ discretisation.weights(self.shape).ravel() * volume
        elements = discretisation.elements(self.shape)
        quadrature, weights = quadrature_for(reduction, self.problem, elements)
        values = self._at_quadrature(quadrature, operand)
        return maximum(values, 0, self.xp) if isinstance(reduction, Maximum) else weights @ values
