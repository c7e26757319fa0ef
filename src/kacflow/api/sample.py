"""Sampling inputs from a problem's own family."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from kacflow import limits
from kacflow.api.arguments import ProblemLike, as_problem, check_output_size
from kacflow.api.cells import cells_between
from kacflow.api.solution import DataVars, labelled_coordinates
from kacflow.defaults import prediction as defaults
from kacflow.errors import InputError
from kacflow.files.dimensions import POINT_DIM, SAMPLE_DIM, Dimensions
from kacflow.files.labelled import LabelledArrays
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import knot_times
from kacflow.inputs.length_scales import family_shape
from kacflow.problem.forms.parabolic import parabolic_form
from kacflow.problem.problem import Problem
from kacflow.spaces.choice import discretise
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.points import Points, mesh_points
from kacflow.spaces.queries import sample_parameters

_CHUNK_VALUES = 2**23


def sample(problem: ProblemLike, count: int, *, seed: int = 0) -> LabelledArrays:
    """Sample inputs from the problem's family, in the form that `predict` and `simulate` take.

    Args:
        problem: A `Problem`, the path of a problem file, or the name of an example.
        count: The number of samples.
        seed: The same seed gives the same samples.

    Returns:
        Each random value by name, with a leading axis of `count`, and the coordinates of the
        functions among them. Its `save` writes any supported format.

    Raises:
        InputError: If nothing in the problem is random, or the samples are too many for memory.
    """
    batches = sample_batches(as_problem(problem), count, seed)
    first = next(batches)
    check_output_size(count, sum(values[0].size for values in first.per_sample().values()))
    parts = [first, *batches]
    first.update({n: np.concatenate([part[n] for part in parts]) for n in first.per_sample()})
    return first


def sample_batches(problem: Problem, count: int, seed: int) -> Iterator[LabelledArrays]:
    """Yield the samples of `sample`, in batches that bound the memory."""
    problem = problem.alone()
    if not problem.random:
        raise InputError("Nothing in the problem is random, so there is nothing to sample.")
    if not 1 <= count <= limits.INPUTS or seed < 0:
        raise InputError(
            f"The number of samples must be from 1 to the limit of {limits.INPUTS}, and the seed "
            "at least 0."
        )
    rng = np.random.default_rng(seed)
    if problem.domain.is_hypercube:
        parabolic_form(problem)
        rows = sample_parameters(problem, 2 * count, rng)[::2]
        columns = zip(problem.random, rows.T, strict=True)
        numbers: DataVars = {name: ((SAMPLE_DIM,), column) for name, column in columns}
        yield LabelledArrays(numbers).add_sources(problem.files)
        return
    points, shape = default_points(problem)
    size = max(1, _CHUNK_VALUES // math.prod(shape))
    times: DataVars = {"t": (("t",), knot_times(problem))} if problem.time_inputs else {}
    # Coordinates would ask for answers at points that stay in place, many outside each shape.
    is_placed = not problem.deformation or _varies_in_space(problem)
    coordinates = labelled_coordinates(points) if is_placed else {}
    for first in range(0, count, size):
        batch = Inputs.sample(problem, shape, min(size, count - first), rng)
        values = {name: _at_points(batch, name, points) for name in problem.random}
        data_vars = times | coordinates | values
        arrays = LabelledArrays(data_vars, partial(cells_between, points, problem.contacts))
        yield arrays.add_sources(problem.files)


def default_points(problem: Problem) -> tuple[Points, Shape]:
    """Return points that resolve the problem's inputs, and a level of its space that is as fine.

    They are a mesh's nodes on a shape, and else an even grid: the problem's own, if it has one.
    Where no input varies in space, a domain's own mesh gives the points.
    """
    discretisation, domain = discretise(problem), problem.domain
    if domain.mesh and not _varies_in_space(problem):
        return mesh_points(domain), discretisation.any_shape
    if not domain.is_box:
        resolving = family_shape(problem, defaults.SAMPLE_RTOL_MESH, defaults.MAX_MESH_NODES)
        shape = max_shape(resolving, discretisation.fit_shape((defaults.MIN_MESH_NODES,)))
        return discretisation.points(shape), shape
    counts = problem.settings.grid or _default_counts(problem)
    lines = {
        axis: np.linspace(span.low, span.high, count, endpoint=axis not in domain.periodic)
        for (axis, span), count in zip(domain.intervals.items(), counts, strict=True)
    }
    resolved = tuple(math.ceil(n / 1.5) * (2 if len(counts) == 1 else 1) for n in counts)
    fine = discretisation.fit_shape(discretisation.shape_for_counts(resolved))
    return Points(domain, lines), counts if discretisation.is_spectral else fine


def _varies_in_space(problem: Problem) -> bool:
    return any(set(each.axes) & set(problem.domain.axes) for each in problem.random.values())


def _default_counts(problem: Problem) -> Shape:
    discretisation, axes = discretise(problem), len(problem.domain.axes)
    periodic = discretisation.is_spectral
    counts = (defaults.MIN_POINTS_PER_AXIS[axes] + (not periodic),) * axes
    if discretisation.ndim < axes:
        return counts
    max_points = defaults.MAX_POINTS[axes] // (1 if periodic else 3)
    return max_shape(counts, family_shape(problem, defaults.SAMPLE_RTOL_GRID, max_points))


def _at_points(batch: Inputs, name: str, points: Points) -> tuple[Dimensions, np.ndarray]:
    """Return one random value with its dimensions. On a grid it has only the axes it varies on."""
    if name in batch.histories:
        return (SAMPLE_DIM, "t"), batch.histories[name].values
    if not (axes := batch.problem.random[name].axes):
        return (SAMPLE_DIM,), batch.values[name]
    values = batch.discretisation.interpolate(batch.values[name], points)
    if points.scattered:
        return (SAMPLE_DIM, POINT_DIM), values
    index = (slice(None) if axis in axes else 0 for axis in points.coordinates)
    return (SAMPLE_DIM, *axes), values[..., *index]
