"""Drawing inputs from a problem's own family."""

import math

import numpy as np

from kacflow.api.arguments import ProblemLike, as_problem, check_output_size
from kacflow.errors import InputError
from kacflow.problem.problem import Problem
from kacflow.space.choice import space_of
from kacflow.space.features import family_shape
from kacflow.space.grid import Shape, largest
from kacflow.space.history import knot_times
from kacflow.space.inputs import Inputs
from kacflow.space.periodic import Periodic
from kacflow.space.points import Points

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


def sample(problem: ProblemLike, count: int, *, seed: int = 0) -> dict[str, np.ndarray]:
    """`count` draws of each random value, with the coordinates: an input for `predict`."""
    problem = as_problem(problem)
    if not problem.random:
        raise InputError("Nothing in the problem is random, so there is nothing to draw.")
    if count < 1 or seed < 0:
        raise InputError("The number of draws must be at least 1, and the seed at least 0.")
    (points, shape), space, rng = (
        natural_points(problem),
        space_of(problem),
        np.random.default_rng(seed),
    )
    check_output_size(
        count, sum(math.prod(points.shape) if r.of else 1 for r in problem.random.values())
    )

    def at_points(name: str, values: np.ndarray) -> np.ndarray:
        if not (of := problem.random[name].of):
            return values
        whole = space.at(values, points)
        return (
            whole
            if points.scattered
            else whole[(..., *(slice(None) if a in of else 0 for a in points.coordinates))]
        )

    size = max(1, _VALUES_AT_ONCE // math.prod(shape))
    batches = (
        Inputs.draw(problem, shape, min(size, count - first), rng)
        for first in range(0, count, size)
    )
    parts = [
        {name: at_points(name, values) for name, values in batch.values.items()}
        | {name: history.values for name, history in batch.histories.items()}
        for batch in batches
    ]
    return (
        points.coordinates
        | ({"t": knot_times(problem)} if problem.histories else {})
        | {name: np.concatenate([part[name] for part in parts]) for name in problem.random}
    )
