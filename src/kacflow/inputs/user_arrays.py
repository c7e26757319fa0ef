"""A user's named arrays as a batch of inputs. Names and shapes are checked here, at the door."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.files.arrays import real_array
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.length_scales import family_shape
from kacflow.inputs.resampling import Interpolant, interpolate_to_space
from kacflow.problem.problem import Problem
from kacflow.spaces.choice import discretise
from kacflow.spaces.field import Field
from kacflow.spaces.grid import Shape
from kacflow.spaces.points import Points, read_coordinate, read_points

INTERPOLATION_SAFETY_FACTOR = (
    2.5  # from the likely error of resampling to one that is seldom exceeded
)


@dataclass(frozen=True, eq=False)
class ResampledInputs:
    inputs: Inputs
    points: Points | None  # where the user's values lie, if they gave coordinates
    interpolation_error: (
        np.ndarray
    )  # (N,): the likely error of resampling, as a share of how the input varies
    time_interpolation_error: np.ndarray  # the same, for its functions of time
    max_gap: float = 0.0  # the widest between the points, as a share of the domain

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
    """Functions with fewer points than `fine_enough` are filled in from the family's covariance.

    `rows` lists the members to keep.
    """
    domain, wanted = problem.domain, required_inputs(problem, set(arrays))
    for name, of in wanted.items():
        if missing := [axis for axis in of if axis not in arrays]:
            raise InputError(
                f"The input lacks the coordinate '{missing[0]}', which '{name}' needs."
            )
    coordinates = {
        axis: read_coordinate(arrays[axis], axis) for axis in domain.axes if axis in arrays
    }
    values = {name: real_array(arrays[name], f"The input '{name}'") for name in wanted}
    complete = len(coordinates) == len(domain.axes)
    scattered = complete and are_scattered(
        coordinates, [values[n] for n, of in wanted.items() if len(of) > 1]
    )
    points = read_points(
        coordinates, domain if complete else domain.sub_box((*coordinates,)), scattered
    )
    own = {
        name: points if scattered or of == domain.axes else points.with_domain(domain.sub_box(of))
        for name, of in wanted.items()
        if of and name not in problem.time_inputs
    }
    own |= {
        name: Points(domain, {"t": read_coordinate(arrays["t"], "t")})
        for name in problem.time_inputs
    }
    batches = {name: _with_batch_axis(name, array, own.get(name)) for name, array in values.items()}
    count = max((len(array) for array, batched in batches.values() if batched), default=1)
    if rows is not None:
        batches = {
            name: (a[rows] if batched else a, batched) for name, (a, batched) in batches.items()
        }
        count = len(rows)

    doubt, gap = np.zeros(count), 0.0
    histories, history_doubt = {}, np.zeros(count)
    for name in problem.time_inputs:
        array = np.broadcast_to(batches.pop(name)[0], (count, values.pop(name).shape[-1]))
        histories[name] = TimeSeries.read(own[name].coordinates["t"], array, name, domain.time)
        history_doubt = np.hypot(
            history_doubt,
            histories[name].interpolation_error(domain.time)
            / (array.std(axis=1) + 1e-9 * np.abs(array).max() + 1e-300),
        )
    for name, (array, _) in batches.items():
        if name in own:
            lifted = _resample_input(problem, name, array, own[name], fine_enough)
            array, gap = lifted.values, max(gap, lifted.max_gap)
            doubt = np.hypot(
                doubt,
                lifted.interpolation_error
                / (Field.from_array(discretise(problem), array).std() + 1e-300),
            )
        values[name] = np.broadcast_to(array, (count, *array.shape[1:]))
    return ResampledInputs(
        Inputs(problem, count, values, histories),
        points if complete else None,
        doubt,
        history_doubt,
        gap,
    )


def are_scattered(coordinates: Mapping[str, np.ndarray], functions: list[np.ndarray]) -> bool:
    """The functions' shapes decide. Where they cannot, a grid's lines run one way."""
    lengths = tuple(map(len, coordinates.values()))
    if len(lengths) == 1 or len(set(lengths)) > 1:
        return False
    for values in functions:
        if values.ndim > 2 or values.shape != lengths:
            return values.ndim <= 2 and values.shape[-1:] == lengths[:1]
    steps = [np.diff(along) for along in coordinates.values()]
    return not all((step > 0).all() or (step < 0).all() for step in steps)


def required_inputs(problem: Problem, given: set[str]) -> dict[str, tuple[str, ...]]:
    """Each input that is needed beside those given, with the axes that it is a function of."""
    axes, random = problem.domain.axes, problem.random
    wanted = {
        name: random[name].axes
        for name in (*problem.coefficients, *problem.scalar_inputs, *problem.time_inputs)
    }
    for field in problem.fields:
        shaping = problem.initial_inputs(field)
        if field in given and shaping and field not in random:
            wanted[field] = axes
        else:
            wanted |= {name: random[name].axes for name in shaping}
    for name in sorted(given - {*wanted, *axes, *["t"] * bool(problem.time_inputs)}):
        raise InputError(f"The input has '{name}', {_why_unexpected(problem, name, wanted)}")
    for name in wanted:
        if name not in given:
            shaped = [f for f in problem.fields if name in problem.initial_inputs(f) and f != name]
            instead = f" Give it, or else the initial '{shaped[0]}' itself." if shaped else ""
            raise InputError(f"The input lacks '{name}'.{instead}")
    return wanted


def _why_unexpected(problem: Problem, name: str, wanted: Mapping[str, object]) -> str:
    if name == "t":
        return "which would be ignored. Ask for times with --times."
    if name in problem.random:
        return "and also the initial field that it shapes. Give one or the other."
    if name in problem.fields:
        return f"but the problem's initial.{name} already fixes it, so it would be ignored."
    if name in problem.document.get("parameters", {}):
        return "which is not random in this problem, so it would be ignored."
    return f"which is not one of its inputs. {suggest(name, [*wanted, *problem.domain.axes])}"


def _with_batch_axis(
    name: str, array: np.ndarray, points: Points | None
) -> tuple[np.ndarray, bool]:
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
    discretisation, axes, of = discretise(problem), problem.domain.axes, points.domain.axes
    if np.prod(values.shape[1:]) > limits.GRID_POINTS // 4:
        raise InputError(f"'{name}' has more points than the limit of {limits.GRID_POINTS // 4}.")
    ignored = tuple(index for index, axis in enumerate(axes, 1) if axis not in of)
    gridded = discretisation.ndim == len(axes)

    @cache
    def examples() -> np.ndarray:
        shape = None if discretisation.is_spectral else fine_enough
        shape = shape or family_shape(
            problem, 1e-6, 513 if len(axes) == 1 else 2**14 if gridded else 4000
        )
        by_lines = gridded and not points.scattered
        count = 64 if by_lines and len(of) > 1 else min(4 * max(shape), 2048) if by_lines else 400
        drawn = Inputs.sample(problem, shape, count, np.random.default_rng(0))
        return drawn.channel(name, shape).mean(axis=ignored)

    helped = gridded or not ignored
    enough = fine_enough and tuple(
        n for n, axis in zip(fine_enough, axes, strict=False) if axis in of
    )
    lifted = interpolate_to_space(
        values,
        points,
        discretisation.subspace(of),
        f"the input '{name}'",
        *((examples, enough) if helped else ()),
    )
    extended = discretisation.extend(
        lifted.values, of, fine_enough or discretisation.coarsest_shape
    )
    return replace(lifted, values=extended)
