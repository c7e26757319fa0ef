"""Drawing inputs from a problem's own family."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from kacflow import limits
from kacflow.api.arguments import ProblemLike, as_problem, check_output_size
from kacflow.api.solution import DataVars, labelled_coordinates
from kacflow.errors import InputError
from kacflow.files.labelled import POINT_DIM, SAMPLE_DIM, Dimensions, LabelledArrays
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import knot_times
from kacflow.inputs.length_scales import family_shape
from kacflow.problem.problem import Problem
from kacflow.spaces.choice import discretise
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.points import Points, delaunay_triangles

_MIN_POINTS = {1: 128, 2: 64, 3: 32}
_MAX_POINTS = {1: 4096, 2: 256**2, 3: 48**3}
_MIN_NODES, _MAX_NODES = 1200, 5000  # of a mesh of triangles
_CHUNK_VALUES = 2**23


def default_points(problem: Problem) -> tuple[Points, Shape]:
    """The problem's own grid, or else points that show its inputs well; and a shape as fine."""
    discretisation, domain = discretise(problem), problem.domain
    axes = len(domain.axes)
    if domain.region:
        shape = max_shape(
            family_shape(problem, 1e-3, _MAX_NODES), discretisation.fit_shape((_MIN_NODES,))
        )
        return discretisation.points(shape), shape
    counts, periodic = problem.settings.grid, discretisation.is_spectral
    if counts is None:
        counts = (_MIN_POINTS[axes] + (not periodic),) * axes
        if discretisation.ndim == axes:
            counts = max_shape(
                counts, family_shape(problem, 1e-4, _MAX_POINTS[axes] // (1 if periodic else 3))
            )
    lines = {
        axis: np.linspace(span.low, span.high, count, endpoint=axis not in domain.periodic)
        for (axis, span), count in zip(domain.intervals.items(), counts, strict=True)
    }
    fine = discretisation.fit_shape(
        discretisation.shape_for_counts(
            tuple(math.ceil(n / 1.5) * (2 if axes == 1 else 1) for n in counts)
        )
    )
    return Points(domain, lines), counts if periodic else fine


def sample(problem: ProblemLike, count: int, *, seed: int = 0) -> LabelledArrays:
    """`count` draws of each random value, with the coordinates: an input for `predict`."""
    batches = sample_batches(as_problem(problem), count, seed)
    first = next(batches)
    check_output_size(count, sum(values[0].size for values in first.per_sample().values()))
    parts = [first, *batches]
    first.update(
        {name: np.concatenate([part[name] for part in parts]) for name in first.per_sample()}
    )
    return first


def sample_batches(problem: Problem, count: int, seed: int) -> Iterator[LabelledArrays]:
    """A few at a time."""
    if not problem.random:
        raise InputError("Nothing in the problem is random, so there is nothing to draw.")
    if not 1 <= count <= limits.INPUTS or seed < 0:
        raise InputError(
            f"The number of draws must be from 1 to the limit of {limits.INPUTS}, and the seed at "
            "least 0."
        )
    (points, shape), rng = default_points(problem), np.random.default_rng(seed)
    size = max(1, _CHUNK_VALUES // math.prod(shape))
    times: DataVars = {"t": (("t",), knot_times(problem))} if problem.time_inputs else {}
    for first in range(0, count, size):
        batch = Inputs.sample(problem, shape, min(size, count - first), rng)
        parts = {name: _at_points(batch, name, points) for name in problem.random}
        yield LabelledArrays(
            times | labelled_coordinates(points) | parts, partial(delaunay_triangles, points)
        ).add_sources(problem.files)


def _at_points(batch: Inputs, name: str, points: Points) -> tuple[Dimensions, np.ndarray]:
    if name in batch.histories:
        return (SAMPLE_DIM, "t"), batch.histories[name].values
    if not (of := batch.problem.random[name].axes):
        return (SAMPLE_DIM,), batch.values[name]
    whole = batch.discretisation.interpolate(batch.values[name], points)
    if points.scattered:
        return (SAMPLE_DIM, POINT_DIM), whole
    return (SAMPLE_DIM, *of), whole[
        (..., *(slice(None) if a in of else 0 for a in points.coordinates))
    ]
