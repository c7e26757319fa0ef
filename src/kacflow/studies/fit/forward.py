"""The surrogate as a map from the vector of free inputs to the readings, and its stated error."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.api.arguments import as_points
from kacflow.api.model import Model
from kacflow.defaults import fit as defaults
from kacflow.errors import InputError
from kacflow.files.naming import Hints
from kacflow.inputs.history import TimeSeries, lagrange_stencils
from kacflow.models.galerkin.knots import reach_of
from kacflow.problem.outputs import varies_in_space
from kacflow.spaces.points import check_times
from kacflow.studies.arguments import fixed_inputs
from kacflow.studies.coordinates import InputCoordinates
from kacflow.studies.fit.compiled import Compiled
from kacflow.studies.fit.readings import Readings

_MAX_GRID_VALUES = 2**24  # of cases, times and points, all of which the model answers


@dataclass(frozen=True, eq=False)
class Layout:
    """The distinct cases, times and points of the readings, and which of them each one has.

    A *case* is a set of values of the numbers that the table gives for each row.
    """

    cases: dict[str, np.ndarray]
    times: np.ndarray | None
    points: dict[str, np.ndarray]
    indices: np.ndarray  # (3, readings)

    @classmethod
    def of(cls, readings: Readings, model: Model) -> "Layout":
        """Find them. A reading that needs no time or point gets one that is valid."""
        domain = model.problem.domain
        nodes = domain.names.by_own_axis(model.result_coordinates)
        spare: tuple[Any, ...] = (0.0, [domain.time.high], [nodes[axis][0] for axis in domain.axes])
        found = []
        for names, other in zip((readings.settings, ("t",), domain.axes), spare, strict=True):
            rows = readings.along(names)
            given = rows[~np.isnan(rows).any(axis=1)]
            rows = np.where(np.isnan(rows), given[0] if len(given) else other, rows)
            distinct, indices = np.unique(rows, axis=0, return_inverse=True)
            found.append((dict(zip(names, distinct.T, strict=True)), indices.ravel()))
        (cases, times, points), each = zip(*found, strict=True)
        if np.prod(sizes := np.max(each, axis=1) + 1.0) > _MAX_GRID_VALUES:
            raise InputError(
                "The readings have {:.0f} cases, {:.0f} times and {:.0f} points, and the surrogate "
                "would answer every combination. Keep fewer, or round them.".format(*sizes)
            )
        as_points(points, domain, Hints())
        return cls(cases, None if domain.steady else times["t"], points, np.array(each))


@dataclass(eq=False)
class Forward:
    """A model at the readings of one layout. Its vectors are standard normal under the family.

    Attributes:
        coordinates: The free inputs. Those that the table gives are fixed in it, and replaced here.
        layout: Where the readings are.
        quantities: (readings,), the field or the output that each one is of.
        histories: The functions of time that the table gives, and their `t`.
    """

    coordinates: InputCoordinates
    layout: Layout
    quantities: np.ndarray
    histories: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        """The surrogate."""
        return self.coordinates.model

    @cached_property
    def readings(self) -> Compiled:
        """Maps a vector to what the sensors would read, (readings,)."""
        layout, problem = self.layout, self.model.problem
        names = list(dict.fromkeys(self.quantities.tolist()))
        case, time, point = layout.indices
        count, has_outputs = time.max() + 1, not set(names) <= set(problem.fields)

        def of_case(inputs: dict[str, Any]) -> dict[str, Array]:
            results = self.model(inputs, layout.times, at=layout.points, outputs=has_outputs)
            return {name: results[name].reshape(count, -1) for name in names}

        def predicted(normal: Array) -> Array:
            inputs, values = self._inputs(normal), jnp.zeros(len(case))
            if layout.cases:
                results = jax.vmap(lambda own: of_case(inputs | own))(layout.cases)
            else:
                results = {name: each[None] for name, each in of_case(inputs).items()}
            for name, grid in results.items():
                (rows,) = np.nonzero(self.quantities == name)
                own = point[rows] * (grid.shape[-1] > 1)
                values = values.at[rows].set(grid[case[rows], time[rows], own])
            return values

        return Compiled(predicted, self.coordinates.size)

    @cached_property
    def output_names(self) -> list[str]:
        """The outputs that are one finite number at each time, unless the cases differ in them."""
        problem, unbounded = self.model.problem, self.model.result.get("unbounded", {})
        names = [n for n, e in problem.outputs.items() if not varies_in_space(e, problem.domain)]
        return [] if self.layout.indices[0].any() else [n for n in names if n not in unbounded]

    @cached_property
    def output_times(self) -> np.ndarray | None:
        """Even times over the span, or over as much as the table's histories cover."""
        span = self.model.problem.domain.time
        if self.layout.times is None:
            return None
        end = min(self.histories.get("t", [np.inf])[-1], max(span.high, self.layout.times[-1]))
        return np.linspace(span.low, end, defaults.OUTPUT_TIMES)

    @cached_property
    def outputs(self) -> Compiled:
        """Maps a vector to those outputs, (outputs, times)."""

        def predicted(normal: Array) -> Array:
            inputs = self._inputs(normal) | {name: v[0] for name, v in self.layout.cases.items()}
            results = self.model(inputs, self.output_times, at=self.layout.points)
            return jnp.stack([results[name].ravel() for name in self.output_names])

        return Compiled(predicted, self.coordinates.size)

    def arrays(self, normals: np.ndarray, cases: np.ndarray) -> dict[str, np.ndarray]:
        """Return what `predict` takes, for vectors (N, size) and the index (N,) of their cases."""
        arrays = self.coordinates.arrays(self.coordinates.from_normal(normals, np))
        arrays |= {name: values[cases] for name, values in self.layout.cases.items()}
        return self._with_histories(arrays)

    def _inputs(self, normal: Array) -> dict[str, Any]:
        inputs = self.coordinates.inputs(self.coordinates.from_normal(normal))
        if not self.histories or reach_of(self.model.operator):
            return self._with_histories(inputs)
        knots, given = self.model.coordinates["t"], dict(self.histories)
        columns, weights = lagrange_stencils(given.pop("t"), knots)
        return inputs | {n: np.sum(values[columns] * weights, -1) for n, values in given.items()}

    def _with_histories(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Put in the table's histories, and take the others to the same times."""
        if not self.histories:
            return inputs
        columns, weights = lagrange_stencils(self.model.coordinates["t"], self.histories["t"])
        names = self.model.problem.time_inputs
        moved = {name: (inputs[name][..., columns] * weights).sum(axis=-1) for name in names}
        return inputs | moved | self.histories


def forward_map(model: Model, readings: Readings, fixed: Mapping[str, Any] | None) -> Forward:
    """Return the model at these readings. The latest is kept, so that more data need no compiling.

    Raises:
        InputError: If the model cannot answer where or when they are, or no input is left to fit.
    """
    problem, layout = model.problem, Layout.of(readings, model)
    fixed, histories = dict(fixed or {}), readings.histories
    functions = {name: fixed.pop(name) for name in list(fixed) if np.ndim(fixed[name])}
    given = {name: 0.0 for name in histories if name in problem.time_inputs}
    given |= {name: float(values[0]) for name, values in layout.cases.items()}
    for name in (fixed_inputs(problem, fixed) | functions).keys() & given.keys():
        raise InputError(f"'{name}' is both set and a column of the readings. Keep one.")
    for name, values in layout.cases.items():
        for value in values.min(), values.max():
            fixed_inputs(problem, {name: value})
    held: dict[str, Any] = fixed_inputs(problem, fixed | given) | functions
    if held.keys() >= problem.random.keys():
        raise InputError("Every input is set, so nothing is left to study. Use `predict`.")
    for name in set(readings.quantities) & set(model.result.get("unbounded", {})):
        raise InputError(f"The output '{name}' is unbounded, so it cannot be fitted to.")
    _check_times(model, layout.times, histories, held)
    arrays = layout.cases, layout.times, layout.points, layout.indices, readings.quantities
    leaves, tree = jax.tree.flatten((arrays, histories, held))
    key = id(model), tree, [np.asarray(leaf).tobytes() for leaf in leaves]
    if (latest := _LATEST[:]) and latest[0][0] == key:
        return latest[0][1]
    forward = Forward(InputCoordinates.of(model, held), layout, readings.quantities, histories)
    _ = forward.readings, forward.output_names and forward.outputs  # compile side by side
    _LATEST[:] = [(key, forward)]
    return forward


_LATEST: list[tuple[object, Forward]] = []


def _check_times(
    model: Model, times: np.ndarray | None, histories: dict[str, np.ndarray], held: dict[str, Any]
) -> None:
    """Refuse times that the model does not answer, or that the table's histories do not cover."""
    problem, domain = model.problem, model.problem.domain
    if times is None or not histories:
        return check_times(times, domain)
    name = next(name for name in histories if name != "t")
    given = TimeSeries.read(histories["t"], histories[name][None], name, domain.time)
    given.check_covers(domain.time.high if problem.is_backward else times[-1], name)
    is_long = reach_of(model.operator) > 1 and held.keys() >= set(problem.time_inputs)
    return check_times(times.clip(max=domain.time.high) if is_long else times, domain)
