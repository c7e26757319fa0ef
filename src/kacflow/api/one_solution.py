"""One trained solution, as users hold it."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.accuracy.verdict import OUTPUT_NODES
from kacflow.api.arguments import Arrays, Times, as_arrays, as_times, check_output_size
from kacflow.api.trained import Trained
from kacflow.errors import InputError
from kacflow.files.arrays import write_arrays
from kacflow.files.columns import Columns, match_name
from kacflow.files.formats import check_destination, read_columns
from kacflow.files.tables import write_table
from kacflow.methods.collocation.rows import Collocation, Language, Rows
from kacflow.methods.collocation.statement import anywhere, rule_of
from kacflow.model.patchwork import Patchwork
from kacflow.problem.outputs import coordinates_of
from kacflow.problem.symbolic import reductions_in
from kacflow.space.places import Places, chosen, count_of
from kacflow.space.points import check_times, read_points

_POINTS_AT_ONCE = 2**16


class Readings(Mapping[str, np.ndarray]):
    """Columns by name: those that were given, and then each field and output."""

    def __init__(self, columns: dict[str, np.ndarray]) -> None:
        self._columns = columns

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def save(self, path: str | Path) -> None:
        check_destination(path := Path(path), (".csv", ".npz"))
        if path.suffix.lower() == ".csv":
            write_table(path, {name: values.ravel() for name, values in self.items()})
        else:
            write_arrays(
                path, {n: v.astype(str) if v.dtype == object else v for n, v in self.items()}
            )


class OneSolution(Trained):
    """`result["error"]` is its error over space and time."""

    @property
    def _network(self) -> Patchwork:
        return self._run.parts["solution"]

    def __call__(self, coordinates: Mapping[str, Any]) -> dict[str, Array]:
        """Each field, at coordinates that broadcast: a pure function, in JAX's precision."""
        if set(coordinates) != set(names := self.problem.domain.coordinates):
            raise InputError(
                f"The solution is a function of {', '.join(names)}. Give each, by name."
            )
        values = self._network({name: jnp.asarray(coordinates[name], float) for name in names}, jnp)
        return {field: values[..., index] for index, field in enumerate(self.problem.fields)}

    def predict(self, points: Arrays, *, times: Times = None) -> Readings:
        """At a table's rows, or at arrays that broadcast. `times` repeats them for each time."""
        problem, domain = self.problem, self.problem.domain
        columns = (
            read_columns(Path(points), domain.coordinates)
            if isinstance(points, str | Path)
            else Columns("The input", as_arrays(points))
        )
        taken = (*domain.coordinates, *problem.answers)
        if times is not None and match_name("t", columns.names, taken):
            raise InputError(f"{columns.origin} has its own times. Leave out --times.")
        found = {
            n: columns.find(n, taken)
            for n in (domain.coordinates if times is None else domain.axes)
        }
        given = {name: columns.whole(key) for name, key in found.items()}
        for key in columns.names if columns.lines is not None else ():
            if key not in found.values():
                given[f"{key}_given" if key in problem.answers else key] = columns.words.get(
                    key, columns.arrays[key]
                )
        if times is not None:
            given = {name: values[None] for name, values in given.items()}
            given["t"] = as_times(times, problem).reshape(
                -1, *[1] * max(v.ndim - 1 for v in given.values())
            )
        try:
            given = dict(zip(given, np.broadcast_arrays(*given.values()), strict=True))
        except ValueError:
            shapes = ", ".join(f"{name} {values.shape}" for name, values in given.items())
            raise InputError(
                f"The coordinates must have one shape, or broadcast, and are {shapes}."
            ) from None
        places, shape = (
            {name: given[name].ravel() for name in domain.coordinates},
            given[domain.axes[0]].shape,
        )
        check_output_size(count_of(places), len(problem.answers))
        read_points(places, domain, scattered=True)
        check_times(places.get("t"), domain)
        return Readings(
            given | {name: values.reshape(shape) for name, values in self._answers(places).items()}
        )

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
        own, parts = anywhere(problem, dict(zip(names, distinct.T[1:], strict=True)), output), []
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
