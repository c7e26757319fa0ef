"""One trained solution, as users hold it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.api.arguments import ArraySource, Times, as_times, check_output_size, paths_in
from kacflow.api.solution import DataVars
from kacflow.api.trained import TrainedModel
from kacflow.errors import InputError
from kacflow.estimators.solutions.a_posteriori import OUTPUT_NODES
from kacflow.files.axes import is_grid
from kacflow.files.columns import Columns, match_name, unused_name
from kacflow.files.labelled import POINT_DIM, LabelledArrays, VerbatimColumns
from kacflow.files.naming import Hints
from kacflow.inputs.reader import open_columns
from kacflow.methods.collocation.problem import complete_coordinates, reduction_rule
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualContext, ResidualRows
from kacflow.models.solution import TimeWindowedSolution
from kacflow.problem.language.symbolic import reductions_in
from kacflow.problem.outputs import coordinates_of
from kacflow.problem.problem import Problem
from kacflow.spaces.points import Points, check_times, delaunay_triangles, read_points
from kacflow.spaces.sampling import PointSet, count_points, select_points

_CHUNK_POINTS = 2**16


class OneSolution(TrainedModel):
    """`result["error"]` is its error over space and time."""

    @property
    def _network(self) -> TimeWindowedSolution:
        return self._run.parts["solution"]

    def __call__(self, coordinates: Mapping[str, Any]) -> dict[str, Array]:
        """Each field, at coordinates that broadcast: a pure function, in JAX's precision."""
        coordinates = split_components(coordinates, self.problem)
        if set(coordinates) != set(names := self.problem.domain.coordinates):
            raise InputError(
                f"The solution is a function of {', '.join(names)}. Give each, by name."
            )
        values = self._network({name: jnp.asarray(coordinates[name], float) for name in names}, jnp)
        return {field: values[..., index] for index, field in enumerate(self.problem.fields)}

    def predict(
        self, points: ArraySource, *, times: Times = None, hints: Hints | None = None
    ) -> LabelledArrays:
        """At a table's rows, a grid's lines, or arrays that broadcast; for each of any `times`."""
        problem, domain = self.problem, self.problem.domain
        used = domain.coordinates if times is None else domain.axes
        columns = open_columns(points, problem, hints or Hints(), used, "points")
        if columns.line_numbers is None:
            columns = replace(columns, arrays=split_components(columns.arrays, problem))
        taken = (*domain.coordinates, *problem.result_names)
        if times is not None and any(match_name(t, columns.names, taken) for t in ("t", "time")):
            raise InputError(f"{columns.source} has its own times. Leave out --times.")
        parts, verbatim = _coordinates_in(columns, used, problem), VerbatimColumns()
        if columns.line_numbers is not None:
            parts, verbatim = _passthrough_columns(columns, parts, taken)
        table = LabelledArrays(
            parts | ({} if times is None else {"t": (("t",), as_times(times, problem))})
        )
        dimensions, shape = tuple(table.sizes), tuple(table.sizes.values())
        check_output_size(*shape, len(table) + len(problem.result_names))
        places = {name: table.broadcast(name).ravel() for name in domain.coordinates}
        read_points(places, domain, scattered=True)
        check_times(places.get("t"), domain)
        answers = {
            name: (dimensions, values.reshape(shape))
            for name, values in self._evaluate(places).items()
        }
        drawn = Points(
            domain,
            {axis: table[axis].ravel() for axis in domain.axes},
            not set(dimensions) & set(domain.axes),
        )
        result = LabelledArrays(
            {n: (table.dimensions[n], table[n]) for n in table} | answers,
            partial(delaunay_triangles, drawn),
        )
        result.verbatim = verbatim
        return result.add_sources([*problem.files, *paths_in(points)])

    def _evaluate(self, places: PointSet) -> dict[str, np.ndarray]:
        parts = [
            self._network(select_points(places, slice(i, i + _CHUNK_POINTS)))
            for i in range(0, count_points(places), _CHUNK_POINTS)
        ]
        fields = dict(zip(self.problem.fields, np.concatenate(parts).T, strict=True))
        return fields | {name: self._evaluate_output(name, places) for name in self.problem.outputs}

    @cached_property
    def _residual_context(self) -> ResidualContext:
        problem = self.problem
        return ResidualContext.of(
            problem,
            self._network.unknowns,
            problem.outputs.values(),
            reduction_rule(problem, OUTPUT_NODES),
        )

    def _evaluate_output(self, name: str, places: PointSet) -> np.ndarray:
        """Once for each value of the coordinates that it depends on."""
        problem, output = self.problem, self.problem.outputs[name]
        names = coordinates_of(output, problem.domain)
        distinct, owners = np.unique(
            np.column_stack([np.zeros(count_points(places)), *(places[n] for n in names)]),
            axis=0,
            return_inverse=True,
        )
        own = complete_coordinates(problem, dict(zip(names, distinct.T[1:], strict=True)), output)
        parts = []
        size = 8 if reductions_in(output) else _CHUNK_POINTS
        for first in range(0, count_points(own), size):
            rows = CollocationSystem(
                self._residual_context,
                [ResidualRows((output,), [select_points(own, slice(first, first + size))])],
            )
            parts.append(
                rows.values(
                    self._network.jets(rows.points, self._residual_context.orders),
                    self._network.unknown_values,
                )
            )
        return np.asarray(np.concatenate(parts)[owners])


def split_components(arrays: Mapping[str, Any], problem: Problem) -> Mapping[str, Any]:
    """Where x is a vector, it may come as one array (..., dimensions)."""
    axes = problem.domain.axes
    if not problem.domain.is_hypercube or "x" not in arrays:
        return arrays
    whole = arrays["x"] if isinstance(arrays["x"], Array) else np.asarray(arrays["x"])
    if whole.shape[-1:] != (len(axes),):
        raise InputError(f"'x' has shape {whole.shape}, and needs (points, {len(axes)}).")
    others = {name: values for name, values in arrays.items() if name != "x"}
    return others | {axis: whole[..., index] for index, axis in enumerate(axes)}


def _passthrough_columns(
    table: Columns, coordinates: DataVars, taken: tuple[str, ...]
) -> tuple[DataVars, VerbatimColumns]:
    """Every column in its place, as numbers and as it was written. `taken` are our own names."""
    parts, verbatim = DataVars(), VerbatimColumns()
    for name in table.names:
        about, key = table.metadata_of(name), name
        assert about.cells is not None
        if name in coordinates:
            parts[name], verbatim[name] = coordinates[name], None
        if name in taken and (name not in coordinates or about.unconverted is not None):
            key = unused_name(name, {*taken, *table.names})
        parts.setdefault(key, ((POINT_DIM,), table.read_lossless(name)))
        clashes = about.heading in taken and about.heading not in coordinates
        heading = key if clashes else about.heading
        if name in coordinates and heading.lower() == name:  # scripts look for x, and not X
            heading = name
        verbatim[key] = heading, about.cells
    return parts, verbatim


def _coordinates_in(columns: Columns, coordinates: tuple[str, ...], problem: Problem) -> DataVars:
    found = {
        name: columns.find(name, (*coordinates, *problem.result_names)) for name in coordinates
    }
    given = {name: columns.read_finite(key) for name, key in found.items()}
    if is_grid(columns, found.values(), problem.fields):
        discretisation = [name for name in given if name != "t"]
        shared = len(discretisation) > 1 and {
            columns.dimensions.get(name, name) for name in discretisation
        } == {(POINT_DIM,)}
        return {
            name: ((POINT_DIM if shared and name != "t" else name,), values.ravel())
            for name, values in given.items()
        }
    if not columns.canonical_order:
        given = {name: values.squeeze() for name, values in given.items()}
    try:
        shape = np.broadcast_shapes(*(values.shape for values in given.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {values.shape}" for name, values in given.items())
        raise InputError(
            f"The coordinates must have one shape, or broadcast, and are {shapes}."
        ) from None
    own = (POINT_DIM,) if len(shape) == 1 else tuple(f"axis_{index}" for index in range(len(shape)))
    return {name: (own, np.broadcast_to(values, shape)) for name, values in given.items()}
