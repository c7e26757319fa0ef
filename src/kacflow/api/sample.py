"""Drawing inputs from a problem's own family."""

import numpy as np

from kacflow.api.arguments import ProblemLike, as_problem, check_output_size
from kacflow.errors import InputError
from kacflow.problem.problem import Problem
from kacflow.space.features import family_shape
from kacflow.space.grid import Grid, Shape, largest
from kacflow.space.inputs import Inputs

_FEWEST_POINTS = {1: 128, 2: 64, 3: 32}
_MOST_POINTS = {1: 4096, 2: 256**2, 3: 48**3}


def natural_shape(problem: Problem) -> Shape:
    """The problem's own grid, or else one that shows its inputs well."""
    dimensions = len(problem.domain.axes)
    return problem.settings.grid or largest(
        family_shape(problem, 1e-4, _MOST_POINTS[dimensions]),
        (_FEWEST_POINTS[dimensions],) * dimensions,
    )


def sample(problem: ProblemLike, count: int, *, seed: int = 0) -> dict[str, np.ndarray]:
    """`count` draws of each random value, with the coordinates: an input for `predict`."""
    problem = as_problem(problem)
    if not problem.random:
        raise InputError("Nothing in the problem is random, so there is nothing to draw.")
    if count < 1 or seed < 0:
        raise InputError("The number of draws must be at least 1, and the seed at least 0.")
    shape, axes = natural_shape(problem), problem.domain.axes
    sizes = dict(zip(axes, shape, strict=True))
    own_shapes = {name: [sizes[axis] for axis in r.of] for name, r in problem.random.items()}
    check_output_size(count, sum(int(np.prod(own)) for own in own_shapes.values()))
    drawn = Inputs.draw(problem, shape, count, np.random.default_rng(seed)).values
    arrays = {name: drawn[name].reshape(count, *own) for name, own in own_shapes.items()}
    return Grid.on(problem.domain, shape).coordinates() | arrays
