"""What `predict` and `simulate` return."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kacflow.files.labelled import MEMBER, POINT, Dimensions, Labelled
from kacflow.files.pivot import Labels
from kacflow.problem.outputs import varies_in_space
from kacflow.problem.problem import Problem
from kacflow.space.points import Points, triangles_between

Parts = dict[str, tuple[Dimensions, np.ndarray]]


def dimensions_of(points: Points) -> Dimensions:
    return (POINT,) if points.scattered else tuple(points.coordinates)


def labelled_coordinates(points: Points) -> Parts:
    return {a: ((POINT if points.scattered else a,), v) for a, v in points.coordinates.items()}


@dataclass(frozen=True, eq=False)
class Batch:
    """Some inputs' answers. The outputs count as further fields."""

    problem: Problem
    points: Points
    times: np.ndarray
    values: np.ndarray  # (N, times, fields, *points)
    errors: np.ndarray  # (N, times, fields)
    trusted: np.ndarray
    notes: dict[str, Any] = field(default_factory=dict)

    def named(self, suffix: str, values: np.ndarray, of_each: bool = True) -> Parts:
        """(N, times, fields, ...) by name, without the axes that a problem or an output lacks."""
        problem, parts = self.problem, {}
        for index, name in enumerate(problem.answers[: values.shape[2]]):
            output, own = problem.outputs.get(name), values[:, :, index]
            varies = output is None or varies_in_space(output, problem.domain)
            kept = [of_each, not problem.domain.steady, *[varies] * (own.ndim - 2)]
            dimensions = zip((MEMBER, "t", *dimensions_of(self.points)), kept, strict=False)
            parts[name + suffix] = (
                tuple(dimension for dimension, keep in dimensions if keep),
                np.asarray(own[tuple(slice(None) if keep else 0 for keep in kept)]),
            )
        return parts


class Solution(Labelled):
    """Arrays by name: the coordinates, `t`, each field and output, its `NAME_error`, and `trusted`.

    `notes` says how they were found, as plain data.
    """

    def __init__(self, batch: Batch, parts: Parts, notes: dict[str, Any]) -> None:
        times: Parts = {} if batch.problem.domain.steady else {"t": (("t",), batch.times)}
        super().__init__(
            times | labelled_coordinates(batch.points) | parts,
            partial(triangles_between, batch.points),
        )
        self.notes = notes
        self.read_from(batch.problem.files)

    @classmethod
    def of(cls, batch: Batch, notes: dict[str, Any], more: Parts | None = None) -> "Solution":
        parts = batch.named("", batch.values) | batch.named("_error", batch.errors) | (more or {})
        return cls(batch, parts | {"trusted": ((MEMBER,), batch.trusted)}, notes)

    def labelled(self, labels: Labels | None) -> "Solution":
        """With any labels that a table gave its inputs."""
        if labels is not None:
            self[MEMBER], self.dimensions[MEMBER] = labels.values, (MEMBER,)
            self.verbatim[MEMBER] = MEMBER, labels.cells
        return self
