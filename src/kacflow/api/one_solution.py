"""One trained solution, as users hold it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.accuracy.verdict import OUTPUT_NODES
from kacflow.api.arguments import Arrays, Times, as_times, check_output_size, files_among
from kacflow.api.solution import Parts
from kacflow.api.trained import Trained
from kacflow.errors import InputError
from kacflow.files.arranged import is_a_grid
from kacflow.files.columns import Columns, match_name, unused_name
from kacflow.files.labelled import POINT, Labelled, Verbatim
from kacflow.files.naming import Hints
from kacflow.methods.collocation.rows import Collocation, Language, Rows
from kacflow.methods.collocation.statement import anywhere, rule_of
from kacflow.model.patchwork import Patchwork
from kacflow.problem.outputs import coordinates_of
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import reductions_in
from kacflow.space.members import opened
from kacflow.space.places import Places, chosen, count_of
from kacflow.space.points import Points, check_times, read_points, triangles_between

_POINTS_AT_ONCE = 2**16


class OneSolution(Trained):
    """`result["error"]` is its error over space and time."""

    @property
    def _network(self) -> Patchwork:
        return self._run.parts["solution"]

    def __call__(self, coordinates: Mapping[str, Any]) -> dict[str, Array]:
        """Each field, at coordinates that broadcast: a pure function, in JAX's precision."""
        coordinates = by_component(coordinates, self.problem)
        if set(coordinates) != set(names := self.problem.domain.coordinates):
            raise InputError(
                f"The solution is a function of {', '.join(names)}. Give each, by name."
            )
        values = self._network({name: jnp.asarray(coordinates[name], float) for name in names}, jnp)
        return {field: values[..., index] for index, field in enumerate(self.problem.fields)}

    def predict(
        self, points: Arrays, *, times: Times = None, hints: Hints | None = None
    ) -> Labelled:
        """At a table's rows, a grid's lines, or arrays that broadcast; for each of any `times`."""
        problem, domain = self.problem, self.problem.domain
        used = domain.coordinates if times is None else domain.axes
        columns = opened(points, problem, hints or Hints(), used, "points")
        if columns.lines is None:
            columns = replace(columns, arrays=by_component(columns.arrays, problem))
        taken = (*domain.coordinates, *problem.answers)
        if times is not None and any(match_name(t, columns.names, taken) for t in ("t", "time")):
            raise InputError(f"{columns.origin} has its own times. Leave out --times.")
        parts, verbatim = _coordinates_in(columns, used, problem), Verbatim()
        if columns.lines is not None:
            parts, verbatim = _passed_through(columns, parts, taken)
        table = Labelled(
            parts | ({} if times is None else {"t": (("t",), as_times(times, problem))})
        )
        dimensions, shape = tuple(table.sizes), tuple(table.sizes.values())
        check_output_size(*shape, len(table) + len(problem.answers))
        places = {name: table.spread(name).ravel() for name in domain.coordinates}
        read_points(places, domain, scattered=True)
        check_times(places.get("t"), domain)
        answers = {
            name: (dimensions, values.reshape(shape))
            for name, values in self._answers(places).items()
        }
        drawn = Points(
            domain,
            {axis: table[axis].ravel() for axis in domain.axes},
            not set(dimensions) & set(domain.axes),
        )
        result = Labelled(
            {n: (table.dimensions[n], table[n]) for n in table} | answers,
            partial(triangles_between, drawn),
        )
        result.verbatim = verbatim
        return result.read_from([*problem.files, *files_among(points)])

    def _answers(self, places: Places) -> dict[str, np.ndarray]:
        parts = [
            self._network(chosen(places, slice(i, i + _POINTS_AT_ONCE)))
            for i in range(0, count_of(places), _POINTS_AT_ONCE)
        ]
        fields = dict(zip(self.problem.fields, np.concatenate(parts).T, strict=True))
        return fields | {name: self._output(name, places) for name in self.problem.outputs}

    @cached_property
    def _language(self) -> Language:
        problem = self.problem
        return Language.of(
            problem, self._network.latents, problem.outputs.values(), rule_of(problem, OUTPUT_NODES)
        )

    def _output(self, name: str, places: Places) -> np.ndarray:
        """Once for each value of the coordinates that it depends on."""
        problem, output = self.problem, self.problem.outputs[name]
        names = coordinates_of(output, problem.domain)
        distinct, owners = np.unique(
            np.column_stack([np.zeros(count_of(places)), *(places[n] for n in names)]),
            axis=0,
            return_inverse=True,
        )
        own = anywhere(problem, dict(zip(names, distinct.T[1:], strict=True)), output)
        parts = []
        size = 8 if reductions_in(output) else _POINTS_AT_ONCE
        for first in range(0, count_of(own), size):
            rows = Collocation(
                self._language, [Rows((output,), [chosen(own, slice(first, first + size))])]
            )
            parts.append(
                rows.values(
                    self._network.jets(rows.places, self._language.orders), self._network.fitted
                )
            )
        return np.asarray(np.concatenate(parts)[owners])


def by_component(arrays: Mapping[str, Any], problem: Problem) -> Mapping[str, Any]:
    """Where x is a vector, it may come as one array (..., dimensions)."""
    axes = problem.domain.axes
    if not problem.domain.is_hypercube or "x" not in arrays:
        return arrays
    whole = arrays["x"] if isinstance(arrays["x"], Array) else np.asarray(arrays["x"])
    if whole.shape[-1:] != (len(axes),):
        raise InputError(f"'x' has shape {whole.shape}, and needs (points, {len(axes)}).")
    others = {name: values for name, values in arrays.items() if name != "x"}
    return others | {axis: whole[..., index] for index, axis in enumerate(axes)}


def _passed_through(
    table: Columns, coordinates: Parts, taken: tuple[str, ...]
) -> tuple[Parts, Verbatim]:
    """Every column in its place, as numbers and as it was written. `taken` are our own names."""
    parts, verbatim = Parts(), Verbatim()
    for name in table.names:
        about, key = table.about(name), name
        assert about.cells is not None
        if name in coordinates:
            parts[name], verbatim[name] = coordinates[name], None
        if name in taken and (name not in coordinates or about.unconverted is not None):
            key = unused_name(name, {*taken, *table.names})
        parts.setdefault(key, ((POINT,), table.unchanged(name)))
        clashes = about.heading in taken and about.heading not in coordinates
        heading = key if clashes else about.heading
        if name in coordinates and heading.lower() == name:  # scripts look for x, and not X
            heading = name
        verbatim[key] = heading, about.cells
    return parts, verbatim


def _coordinates_in(columns: Columns, coordinates: tuple[str, ...], problem: Problem) -> Parts:
    found = {name: columns.find(name, (*coordinates, *problem.answers)) for name in coordinates}
    given = {name: columns.whole(key) for name, key in found.items()}
    if is_a_grid(columns, found.values(), problem.fields):
        space = [name for name in given if name != "t"]
        shared = len(space) > 1 and {columns.dimensions.get(name, name) for name in space} == {
            (POINT,)
        }
        return {
            name: ((POINT if shared and name != "t" else name,), values.ravel())
            for name, values in given.items()
        }
    if not columns.own_order:
        given = {name: values.squeeze() for name, values in given.items()}
    try:
        shape = np.broadcast_shapes(*(values.shape for values in given.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {values.shape}" for name, values in given.items())
        raise InputError(
            f"The coordinates must have one shape, or broadcast, and are {shapes}."
        ) from None
    own = (POINT,) if len(shape) == 1 else tuple(f"axis_{index}" for index in range(len(shape)))
    return {name: (own, np.broadcast_to(values, shape)) for name, values in given.items()}
