"""Drawing inputs from a problem's own family."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from kacflow import limits
from kacflow.api.arguments import ProblemLike, as_problem, check_output_size
from kacflow.api.solution import Parts, labelled_coordinates
from kacflow.errors import InputError
from kacflow.files.labelled import MEMBER, POINT, Dimensions, Labelled
from kacflow.problem.problem import Problem
from kacflow.space.choice import space_of
from kacflow.space.features import family_shape
from kacflow.space.grid import Shape, largest
from kacflow.space.history import knot_times
from kacflow.space.inputs import Inputs
from kacflow.space.periodic import Periodic
from kacflow.space.points import Points, triangles_between

_FEWEST_POINTS = {1: 128, 2: 64, 3: 32}
_MOST_POINTS = {1: 4096, 2: 256**2, 3: 48**3}
_FEWEST_NODES, _MOST_NODES = 1200, 5000  # of a mesh of triangles
_VALUES_AT_ONCE = 2**23


def natural_points(problem: Problem) -> tuple[Points, Shape]:
    """The problem's own grid, or else points that show its inputs well; and a shape as fine."""
    space, domain = space_of(problem), problem.domain
    axes = len(domain.axes)
    if domain.region:
        shape = largest(family_shape(problem, 1e-3, _MOST_NODES), space.fit((_FEWEST_NODES,)))
        return space.points(shape), shape
    counts, periodic = problem.settings.grid, isinstance(space, Periodic)
    if counts is None:
        counts = (_FEWEST_POINTS[axes] + (not periodic),) * axes
        if space.dimensions == axes:
            counts = largest(
                counts, family_shape(problem, 1e-4, _MOST_POINTS[axes] // (1 if periodic else 3))
            )
    lines = {
        axis: np.linspace(span.low, span.high, count, endpoint=axis not in domain.periodic)
        for (axis, span), count in zip(domain.space.items(), counts, strict=True)
    }
    fine = space.fit(
        space.noticing(tuple(math.ceil(n / 1.5) * (2 if axes == 1 else 1) for n in counts))
    )
    return Points(domain, lines), counts if periodic else fine


def sample(problem: ProblemLike, count: int, *, seed: int = 0) -> Labelled:
    """`count` draws of each random value, with the coordinates: an input for `predict`."""
    batches = draws(as_problem(problem), count, seed)
    first = next(batches)
    check_output_size(count, sum(values[0].size for values in first.of_members().values()))
    parts = [first, *batches]
    first.update(
        {name: np.concatenate([part[name] for part in parts]) for name in first.of_members()}
    )
    return first


def draws(problem: Problem, count: int, seed: int) -> Iterator[Labelled]:
    """A few at a time."""
    if not problem.random:
        raise InputError("Nothing in the problem is random, so there is nothing to draw.")
    if not 1 <= count <= limits.INPUTS or seed < 0:
        raise InputError(
            f"The number of draws must be from 1 to the limit of {limits.INPUTS}, and the seed at "
            "least 0."
        )
    (points, shape), rng = natural_points(problem), np.random.default_rng(seed)
    size = max(1, _VALUES_AT_ONCE // math.prod(shape))
    times: Parts = {"t": (("t",), knot_times(problem))} if problem.histories else {}
    for first in range(0, count, size):
        batch = Inputs.draw(problem, shape, min(size, count - first), rng)
        parts = {name: _at_points(batch, name, points) for name in problem.random}
        yield Labelled(
            times | labelled_coordinates(points) | parts, partial(triangles_between, points)
        ).read_from(problem.files)


def _at_points(batch: Inputs, name: str, points: Points) -> tuple[Dimensions, np.ndarray]:
    if name in batch.histories:
        return (MEMBER, "t"), batch.histories[name].values
    if not (of := batch.problem.random[name].of):
        return (MEMBER,), batch.values[name]
    whole = batch.space.at(batch.values[name], points)
    if points.scattered:
        return (MEMBER, POINT), whole
    return (MEMBER, *of), whole[(..., *(slice(None) if a in of else 0 for a in points.coordinates))]
