"""Turning a user's named arrays into a batch of inputs. Names and shapes are checked here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from kacflow import limits
from kacflow.defaults import inputs as defaults
from kacflow.errors import InputError, suggest
from kacflow.files.arrays import real_array
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.length_scales import family_shape
from kacflow.inputs.resampling import Interpolant, interpolate_to_space
from kacflow.numerics.namespace import namespace_of
from kacflow.problem.problem import Problem
from kacflow.spaces.choice import discretise
from kacflow.spaces.field import Field
from kacflow.spaces.grid import Shape
from kacflow.spaces.points import Points, read_coordinate, read_points


@dataclass(frozen=True, eq=False)
class ResampledInputs:
    """A user's inputs in the problem's discretisation, and the error of resampling them."""

    inputs: Inputs
    points: Points | None  # where the user's values lie, if they gave coordinates
    # (N,): the likely error of resampling in space, relative to the input's standard deviation.
    interpolation_error: np.ndarray
    time_interpolation_error: np.ndarray  # the same, for its functions of time
    max_gap: float = 0.0  # the widest gap between the points, as a fraction of the domain

    @classmethod
    def on_nodes(cls, inputs: Inputs) -> "ResampledInputs":
        """Return inputs that needed no resampling in space. Their histories are still samples."""
        error = zeros = np.zeros(inputs.count)
        for history in inputs.histories.values():
            own = history.relative_interpolation_error(inputs.problem.domain.time)
            error = namespace_of(own).hypot(error, own)
        return cls(inputs, None, zeros, error)

    def __getitem__(self, rows: slice | np.ndarray) -> "ResampledInputs":
        return replace(
            self,
            inputs=self.inputs[rows],
            interpolation_error=self.interpolation_error[rows],
            time_interpolation_error=self.time_interpolation_error[rows],
        )


def resample_inputs(
    problem: Problem,
    arrays: Mapping[str, object],
    fine_enough: Shape | None = None,
    rows: np.ndarray | None = None,
) -> ResampledInputs:
    """Check a user's arrays, and resample them into the problem's discretisation.

    Args:
        problem: The problem whose inputs they are.
        arrays: The coordinates and the inputs by name. An input with no leading axis of samples
            serves for every sample.
        fine_enough: A level that resolves the family, such as a surrogate's. Functions with fewer
            points are filled in from the family's covariance.
        rows: The indices of the samples to keep, if not all.

    Raises:
        InputError: An array is missing, unexpected, of the wrong shape or too sparse.
    """
    domain, required = problem.domain, required_inputs(problem, set(arrays))
    for name, axes in required.items():
        if missing := [axis for axis in axes if axis not in arrays]:
            raise InputError(
                f"The input lacks the coordinate '{missing[0]}', which '{name}' needs."
            )
    coordinates = {
        axis: read_coordinate(arrays[axis], axis) for axis in domain.axes if axis in arrays
    }
    values = {name: real_array(arrays[name], f"The input '{name}'") for name in required}
    points, points_of = _locate_inputs(problem, required, coordinates, values)
    for name in problem.time_inputs:
        points_of[name] = Points(domain, {"t": read_coordinate(arrays["t"], "t")})
    values, count = _as_batches(values, points_of, rows)

    histories = {}
    for name in problem.time_inputs:
        array = _repeat(values.pop(name), count)
        times = points_of[name].coordinates["t"]
        histories[name] = TimeSeries.read(times, array, name, domain.time)

    error, max_gap = np.zeros(count), 0.0
    for name, array in values.items():
        if name in points_of:
            interpolant = _resample_input(problem, name, array, points_of[name], fine_enough)
            array, max_gap = interpolant.values, max(max_gap, interpolant.max_gap)
            scale = Field.from_array(discretise(problem), array).std() + 1e-300
            error = np.hypot(error, interpolant.interpolation_error / scale)
        values[name] = _repeat(array, count)
    resampled = ResampledInputs.on_nodes(Inputs(problem, count, values, histories))
    return replace(resampled, points=points, interpolation_error=error, max_gap=max_gap)


def _locate_inputs(
    problem: Problem,
    required: Mapping[str, tuple[str, ...]],
    coordinates: Mapping[str, np.ndarray],
    values: Mapping[str, np.ndarray],
) -> tuple[Points | None, dict[str, Points]]:
    """Return the user's points, if every axis has a coordinate, and those of each function."""
    domain = problem.domain
    complete = len(coordinates) == len(domain.axes)
    multivariate = [values[name] for name, axes in required.items() if len(axes) > 1]
    scattered = complete and are_scattered(coordinates, multivariate)
    covered = domain if complete else domain.sub_box((*coordinates,))
    points = read_points(coordinates, covered, scattered)
    points_of = {}
    for name, axes in required.items():
        if axes and name not in problem.time_inputs:
            if problem.deformation:
                raise InputError(f"'{name}' must be a formula, since the shape is an input.")
            has_all = scattered or axes == domain.axes
            points_of[name] = points if has_all else points.with_domain(domain.sub_box(axes))
    return points if complete else None, points_of


def _as_batches(
    values: Mapping[str, np.ndarray], points_of: Mapping[str, Points], rows: np.ndarray | None
) -> tuple[dict[str, np.ndarray], int]:
    """Return each input with a leading axis, of length 1 if it had none, and the sample count."""
    batches, counts = {}, []
    for name, array in values.items():
        batches[name], is_batch = _with_batch_axis(name, array, points_of.get(name))
        if is_batch:
            counts.append(len(array))
            batches[name] = array if rows is None else array[rows]
    return batches, max(counts, default=1) if rows is None else len(rows)


def _repeat(batch: np.ndarray, count: int) -> np.ndarray:
    return np.broadcast_to(batch, (count, *batch.shape[1:]))


def are_scattered(coordinates: Mapping[str, np.ndarray], functions: list[np.ndarray]) -> bool:
    """Return whether the coordinates list single points, and not the lines of a grid.

    The functions' shapes decide. Where they cannot, coordinates that are all monotonic are a grid.
    """
    lengths = tuple(map(len, coordinates.values()))
    if len(lengths) == 1 or len(set(lengths)) > 1:
        return False
    for values in functions:
        if values.ndim > 2 or values.shape != lengths:
            return values.ndim <= 2 and values.shape[-1:] == lengths[:1]
    steps = [np.diff(along) for along in coordinates.values()]
    return not all((step > 0).all() or (step < 0).all() for step in steps)


def required_inputs(problem: Problem, provided: set[str]) -> dict[str, tuple[str, ...]]:
    """Return each input that must be given, with the axes that it is a function of.

    A field's initial value may be provided in place of the random inputs that shape it.

    Raises:
        InputError: The names `provided` lack one of them, or include one that would be ignored.
    """
    axes, random = problem.domain.axes, problem.random
    required = {
        name: random[name].axes
        for name in (*problem.coefficients, *problem.scalar_inputs, *problem.time_inputs)
    }
    for field in problem.fields:
        shaping = problem.initial_inputs(field)
        if field in provided and shaping and field not in random:
            required[field] = axes
        else:
            required |= {name: random[name].axes for name in shaping}
    for name in sorted(provided - {*required, *axes, *["t"] * bool(problem.time_inputs)}):
        raise InputError(f"The input has '{name}', {_why_unexpected(problem, name, required)}")
    for name in required:
        if name not in provided:
            shaped = [f for f in problem.fields if name in problem.initial_inputs(f) and f != name]
            instead = f" Give it, or else the initial '{shaped[0]}' itself." if shaped else ""
            raise InputError(f"The input lacks '{name}'.{instead}")
    return required


def _why_unexpected(problem: Problem, name: str, required: Mapping[str, object]) -> str:
    if name == "t":
        return "which would be ignored. Ask for times with --times."
    if name in problem.random:
        return "and also the initial field that it shapes. Give one or the other."
    if name in problem.fields:
        return f"but the problem's initial.{name} already fixes it, so it would be ignored."
    if name in problem.document.get("parameters", {}):
        return "which is not random in this problem, so it would be ignored."
    return f"which is not one of its inputs. {suggest(name, [*required, *problem.domain.axes])}"


def _with_batch_axis(
    name: str, array: np.ndarray, points: Points | None
) -> tuple[np.ndarray, bool]:
    """Return the array with a leading axis of samples, and whether it had one already."""
    shape = points.shape if points else ()
    if array.shape == shape:
        return array[None], False
    if array.shape[1:] == shape:
        return array, True
    expected = ", ".join(["N", *map(str, shape)]) if shape else "N,"
    source = f", from the lengths of {', '.join(points.coordinates)}" if points else ""
    raise InputError(
        f"The input '{name}' has shape {array.shape}, and needs ({expected}){source}. "
        "The leading N may be left out."
    )


def _resample_input(
    problem: Problem, name: str, values: np.ndarray, points: Points, fine_enough: Shape | None
) -> Interpolant:
    """Resample one function along its own axes, and extend it along the others."""
    discretisation = discretise(problem)
    all_axes, axes = problem.domain.axes, points.domain.axes
    if np.prod(values.shape[1:]) > limits.GRID_POINTS // 4:
        raise InputError(f"'{name}' has more points than the limit of {limits.GRID_POINTS // 4}.")
    prior, sub_shape = None, None
    # On triangles, samples of the family cannot be averaged along an axis that it ignores.
    if discretisation.ndim == len(all_axes) or axes == all_axes:
        prior = cache(lambda: _sample_prior(problem, name, points, fine_enough))
        sub_shape = fine_enough and tuple(
            size for size, axis in zip(fine_enough, all_axes, strict=False) if axis in axes
        )
    subspace, label = discretisation.subspace(axes), f"the input '{name}'"
    interpolant = interpolate_to_space(values, points, subspace, label, prior, sub_shape)
    shape = fine_enough or discretisation.coarsest_shape
    return replace(interpolant, values=discretisation.extend(interpolant.values, axes, shape))


def _sample_prior(
    problem: Problem, name: str, points: Points, fine_enough: Shape | None
) -> np.ndarray:
    """Return seeded samples of an input, as functions of the axes that the points have."""
    discretisation = discretise(problem)
    all_axes, axes = problem.domain.axes, points.domain.axes
    is_grid = discretisation.ndim == len(all_axes)
    if fine_enough and not discretisation.is_spectral:
        shape = fine_enough
    elif len(all_axes) == 1:
        shape = family_shape(problem, defaults.PRIOR_RTOL, defaults.MAX_PRIOR_POINTS_1D)
    else:
        max_points = defaults.MAX_PRIOR_GRID_POINTS if is_grid else defaults.MAX_PRIOR_MESH_NODES
        shape = family_shape(problem, defaults.PRIOR_RTOL, max_points)
    if points.scattered or not is_grid:
        count = defaults.PRIOR_SAMPLES_SCATTERED
    elif len(axes) > 1:
        count = defaults.PRIOR_SAMPLES_ON_GRID
    else:
        count = min(defaults.PRIOR_SAMPLES_PER_POINT_1D * max(shape), defaults.MAX_PRIOR_SAMPLES_1D)
    samples = Inputs.sample(problem, shape, count, np.random.default_rng(0))
    ignored = tuple(index for index, axis in enumerate(all_axes, 1) if axis not in axes)
    return samples.channel(name, shape).mean(axis=ignored)
