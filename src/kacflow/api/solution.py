"""What `predict` and `simulate` return."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kacflow.files.labelled import POINT_DIM, SAMPLE_DIM, Dimensions, LabelledArrays
from kacflow.files.tables.pivot import SampleLabels
from kacflow.problem.outputs import varies_in_space
from kacflow.problem.problem import Problem
from kacflow.spaces.points import Points, delaunay_triangles

DataVars = dict[str, tuple[Dimensions, np.ndarray]]


def dimensions_of(points: Points) -> Dimensions:
    return (POINT_DIM,) if points.scattered else tuple(points.coordinates)


def labelled_coordinates(points: Points) -> DataVars:
    return {a: ((POINT_DIM if points.scattered else a,), v) for a, v in points.coordinates.items()}


@dataclass(frozen=True, eq=False)
class SolutionBatch:
    """Some inputs' answers. The outputs count as further fields."""

    problem: Problem
    points: Points
    times: np.ndarray
    values: np.ndarray  # (N, times, fields, *points)
    errors: np.ndarray  # (N, times, fields)
    trusted: np.ndarray
    notes: dict[str, Any] = field(default_factory=dict)

    def data_vars(self, suffix: str, values: np.ndarray, of_each: bool = True) -> DataVars:
        """(N, times, fields, ...) by name, without the axes that a problem or an output lacks."""
        problem, parts = self.problem, {}
        for index, name in enumerate(problem.result_names[: values.shape[2]]):
            output, own = problem.outputs.get(name), values[:, :, index]
            varies = output is None or varies_in_space(output, problem.domain)
            kept = [of_each, not problem.domain.steady, *[varies] * (own.ndim - 2)]
            dimensions = zip((SAMPLE_DIM, "t", *dimensions_of(self.points)), kept, strict=False)
            parts[name + suffix] = (
                tuple(dimension for dimension, keep in dimensions if keep),
                np.asarray(own[tuple(slice(None) if keep else 0 for keep in kept)]),
            )
        return parts


class Solution(LabelledArrays):
    """Arrays by name: the coordinates, `t`, each field and output, its `NAME_error`, and `trusted`.

    `notes` says how they were found, as plain data.
    """

    def __init__(self, batch: SolutionBatch, parts: DataVars, notes: dict[str, Any]) -> None:
        times: DataVars = {} if batch.problem.domain.steady else {"t": (("t",), batch.times)}
        super().__init__(
            times | labelled_coordinates(batch.points) | parts,
            partial(delaunay_triangles, batch.points),
        )
        self.notes = notes
        self.add_sources(batch.problem.files)

    @classmethod
    def of(
        cls, batch: SolutionBatch, notes: dict[str, Any], more: DataVars | None = None
    ) -> "Solution":
        parts = (
            batch.data_vars("", batch.values)
            | batch.data_vars("_error", batch.errors)
            | (more or {})
        )
        return cls(batch, parts | {"trusted": ((SAMPLE_DIM,), batch.trusted)}, notes)

    def with_labels(self, labels: SampleLabels | None) -> "Solution":
        """With any labels that a table gave its inputs."""
        if labels is not None:
            self[SAMPLE_DIM], self.dimensions[SAMPLE_DIM] = labels.values, (SAMPLE_DIM,)
            self.verbatim[SAMPLE_DIM] = SAMPLE_DIM, labels.cells
        return self
