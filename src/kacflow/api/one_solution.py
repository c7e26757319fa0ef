"""One trained solution: a network that is a function of place and time."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.api.arguments import (
    ArraySource,
    Times,
    as_times,
    check_output_size,
    paths_in,
    split_components,
)
from kacflow.api.cells import cells_between
from kacflow.api.solution import DataVars
from kacflow.api.trained import TrainedModel
from kacflow.defaults.estimators import OUTPUT_NODES
from kacflow.errors import InputError
from kacflow.estimators.solutions.limited import within_limits
from kacflow.files.axes import is_grid
from kacflow.files.columns import Columns, match_name, unused_name
from kacflow.files.dimensions import POINT_DIM, VerbatimColumns
from kacflow.files.labelled import LabelledArrays
from kacflow.files.naming import Hints
from kacflow.inputs.reader import open_columns
from kacflow.methods.collocation.outputs import SolutionOutputs
from kacflow.methods.collocation.problem import complete_coordinates
from kacflow.methods.collocation.quadrature import reduction_rule
from kacflow.models.solution import TimeWindowedSolution
from kacflow.outputs.unbounded import stated_limits
from kacflow.problem.language.symbolic import reductions_in
from kacflow.problem.outputs import coordinates_of
from kacflow.problem.problem import Problem
from kacflow.problem.wording import in_users_words
from kacflow.spaces.points import Points, check_times, read_points
from kacflow.spaces.sampling import PointSet, count_points, select_points

_CHUNK_POINTS = 2**16


class OneSolution(TrainedModel):
    """A trained solution of one problem, such as a PINN: a function of place and time.

    `kacflow.train` and `kacflow.load` return one for a problem that has no random values.
    `model.predict(points)` evaluates it at a table or a grid of points, in float64.
    `model(coordinates)` is the same function in pure JAX. `model.result["error"]` states the
    error of each field and output over all of space and time.
    """

    @in_users_words
    def __call__(self, coordinates: Mapping[str, Any], *, outputs: bool = True) -> dict[str, Array]:
        """Evaluate the fields and the outputs, as a pure JAX function.

        It works under `jax.jit`, `vmap` and `grad`. It works in float32, or in float64 under
        `jax.enable_x64(True)`. It does not check that the points lie in the domain.

        Args:
            coordinates: An array for each axis, and for `t` unless the problem is steady. They
                broadcast against one another. On a hypercube, `x` may be `(..., dimensions)`.
            outputs: Whether to give the problem's `[outputs]`. An integral, a mean or a maximum
                costs a quadrature for each distinct time. Under `jax.jit`, only the results that
                are used are computed.

        Returns:
            Each field and output, by name, in physical units and the coordinates' common shape.

        Raises:
            InputError: If a coordinate is missing or unknown.
        """
        domain = self.problem.domain
        coordinates = domain.names.by_own_axis(coordinates) if domain.names else coordinates
        coordinates = split_components(coordinates, domain)
        if set(coordinates) != set(names := domain.coordinates):
            raise InputError(
                f"The solution is a function of {', '.join(names)}. Give each, by name."
            )
        return self._traced(
            {name: jnp.asarray(coordinates[name], float) for name in names}, outputs
        )

    def _traced(self, points: dict[str, Array], outputs: bool) -> dict[str, Array]:
        points = self._in_equation_time(points)
        values = self._network(points, jnp)
        fields = {field: values[..., index] for index, field in enumerate(self.problem.fields)}
        return fields | (self._compiled_outputs(points) if outputs and self.problem.outputs else {})

    def _with_errors(self, points: dict[str, Array]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the results at one traced point, and the errors that the run states for them."""
        stated = self.result["error"]
        errors = {name: np.array(stated.get(name), float) for name in self.problem.result_names}
        return self._traced(points, outputs=True), errors

    @in_users_words
    def predict(
        self, points: ArraySource, *, times: Times = None, hints: Hints | None = None
    ) -> LabelledArrays:
        """Evaluate the fields and the outputs at points of the domain, in float64.

        Args:
            points: The coordinates, as arrays by name or the path of a file: a table's rows, a
                grid's lines, or arrays that broadcast.
            times: Times at each of which to repeat the points, if those have none of their own.
            hints: How to read a file: its variables' names, units and order of axes.

        Returns:
            The coordinates, and each field and output at every point, by name. A table's other
            columns come back unchanged. Its `save` writes any supported format.

        Raises:
            InputError: If a coordinate is missing, a point lies outside the domain or the span of
                time, or the result is too large for memory.
        """
        problem, domain = self.problem, self.problem.domain
        table, verbatim = self._read_coordinates(points, times, hints or Hints())
        dimensions, shape = tuple(table.sizes), tuple(table.sizes.values())
        check_output_size(*shape, len(table) + len(self._result_names))
        flat = {name: table.broadcast(name).ravel() for name in domain.coordinates}
        read_points(flat, domain, scattered=True)
        check_times(flat.get("t"), domain)
        data_vars = {name: (table.dimensions[name], table[name]) for name in table}
        data_vars |= {n: (dimensions, v.reshape(shape)) for n, v in self._evaluate(flat).items()}
        scattered = not set(dimensions) & set(domain.axes)
        plotted = Points(domain, {axis: table[axis].ravel() for axis in domain.axes}, scattered)
        result = LabelledArrays(data_vars, partial(cells_between, plotted), domain.names.by_axis)
        result.verbatim = domain.names.by_name(verbatim)
        return result.add_sources([*problem.files, *paths_in(points)])

    @property
    def _result_names(self) -> tuple[str, ...]:
        return self.problem.result_names

    @cached_property
    def _network(self) -> TimeWindowedSolution:
        stored, notes = self._run.components, self.result.get("limits", {})
        return within_limits(stored["solution"], self.problem, notes, stored.get("level_shifts"))

    @cached_property
    def _outputs(self) -> SolutionOutputs:
        stored = self._run.components.get("output_meshes", ())
        quadrature = reduction_rule(self.problem, OUTPUT_NODES, stored)
        # Older runs kept no mesh. Their result has the single numbers that it gave in training.
        may_mesh = not stored and len(self.problem.domain.axes) == 2
        reported = self._run.result.get("outputs", {}) if may_mesh else {}
        constants = {
            name: reported[name]
            for name, output in self.problem.outputs.items()
            if isinstance(reported.get(name), float) and reductions_in(output)
        }
        constants |= stated_limits(self.result.get("unbounded", {}))
        return SolutionOutputs(self.problem, self._network, quadrature, constants)

    @cached_property
    def _compiled_outputs(self) -> Callable[[dict[str, Array]], dict[str, Array]]:
        def evaluate(points: dict[str, Array]) -> dict[str, Array]:
            with jax.default_matmul_precision("highest"):  # a GPU would round products to ten bits
                return {name: self._outputs(name, points, jnp) for name in self.problem.outputs}

        return jax.jit(evaluate)

    def _read_coordinates(
        self, points: ArraySource, times: Times, hints: Hints
    ) -> tuple[LabelledArrays, VerbatimColumns]:
        """Return the coordinates with a table's other columns, and those as they were written."""
        problem, domain = self.problem, self.problem.domain
        needed = domain.coordinates if times is None else domain.axes
        columns = open_columns(points, problem, hints, needed, "points")
        is_table = columns.line_numbers is not None
        if not is_table:
            columns = replace(columns, arrays=split_components(columns.arrays, domain))
        reserved = (*domain.coordinates, *self._result_names)
        if times is not None and any(match_name(t, columns.names, reserved) for t in ("t", "time")):
            raise InputError(f"{columns.source} has its own times. Leave out --times.")
        data_vars, verbatim = _coordinates_in(columns, needed, problem), VerbatimColumns()
        if is_table:
            data_vars, verbatim = _passthrough_columns(columns, data_vars, reserved)
        if times is not None:
            data_vars["t"] = ("t",), as_times(times, problem)
        return LabelledArrays(data_vars), verbatim

    def _evaluate(self, points: PointSet) -> dict[str, np.ndarray]:
        points = self._in_equation_time(points)
        fields = dict(zip(self.problem.fields, _in_chunks(self._network, points).T, strict=True))
        return fields | {name: self._evaluate_output(name, points) for name in self.problem.outputs}

    def _in_equation_time(self, points: dict[str, Any]) -> dict[str, Any]:
        return points | ({"t": self.problem.domain.clock(points["t"])} if "t" in points else {})

    def _evaluate_output(self, name: str, points: PointSet) -> np.ndarray:
        """Evaluate an output once for each value of the coordinates that it depends on."""
        problem, output = self.problem, self.problem.outputs[name]
        names = coordinates_of(output, problem.domain)
        rows = np.column_stack([np.zeros(count_points(points)), *(points[n] for n in names)])
        distinct, inverse = np.unique(rows, axis=0, return_inverse=True)
        coordinates = dict(zip(names, distinct.T[1:], strict=True))
        complete = complete_coordinates(problem, coordinates, output)
        return _in_chunks(partial(self._outputs, name), complete)[inverse]


def _in_chunks(function: Callable[[PointSet], np.ndarray], points: PointSet) -> np.ndarray:
    starts = range(0, count_points(points), _CHUNK_POINTS)
    chunks = (select_points(points, slice(first, first + _CHUNK_POINTS)) for first in starts)
    return np.concatenate([function(chunk) for chunk in chunks])


def _passthrough_columns(
    table: Columns, coordinates: DataVars, reserved: tuple[str, ...]
) -> tuple[DataVars, VerbatimColumns]:
    """Return every column in its place, as numbers and as it was written.

    A column that has one of the `reserved` names, those of the result, is renamed.
    """
    data_vars, verbatim = DataVars(), VerbatimColumns()
    for name in table.names:
        metadata, key = table.metadata_of(name), name
        assert metadata.cells is not None
        if name in coordinates:
            data_vars[name], verbatim[name] = coordinates[name], None
        if name in reserved and (name not in coordinates or metadata.unconverted is not None):
            key = unused_name(name, {*reserved, *table.names})
        data_vars.setdefault(key, ((POINT_DIM,), table.read_lossless(name)))
        clashes = metadata.heading in reserved and metadata.heading not in coordinates
        heading = key if clashes else metadata.heading
        if name in coordinates and heading.lower() == name:  # scripts look for x, and not X
            heading = name
        verbatim[key] = heading, metadata.cells
    return data_vars, verbatim


def _coordinates_in(columns: Columns, coordinates: tuple[str, ...], problem: Problem) -> DataVars:
    """Return the coordinates with their dimensions: a grid's lines, or arrays of one shape."""
    reserved = (*coordinates, *problem.result_names)
    found = {name: columns.find(name, reserved) for name in coordinates}
    arrays = {name: columns.read_finite(key) for name, key in found.items()}
    if is_grid(columns, found.values(), problem.fields):
        axes = [name for name in arrays if name != "t"]
        scattered = len(axes) > 1 and {columns.dimensions.get(a, a) for a in axes} == {(POINT_DIM,)}
        return {
            name: ((POINT_DIM if scattered and name != "t" else name,), values.ravel())
            for name, values in arrays.items()
        }
    if not columns.canonical_order:
        arrays = {name: values.squeeze() for name, values in arrays.items()}
    try:
        shape = np.broadcast_shapes(*(values.shape for values in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {values.shape}" for name, values in arrays.items())
        raise InputError(
            f"The coordinates must have one shape, or broadcast, and are {shapes}."
        ) from None
    dimensions = (POINT_DIM,) if len(shape) == 1 else tuple(f"axis_{i}" for i in range(len(shape)))
    return {name: (dimensions, np.broadcast_to(values, shape)) for name, values in arrays.items()}
