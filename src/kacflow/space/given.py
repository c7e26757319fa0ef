"""A user's named arrays as a batch of inputs. Names and shapes are checked here, at the door."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.files.arrays import real_array
from kacflow.problem.problem import Problem
from kacflow.space.features import family_shape
from kacflow.space.grid import Shape
from kacflow.space.inputs import Inputs
from kacflow.space.measures import spread
from kacflow.space.points import Points, read_coordinate, read_points
from kacflow.space.resample import lift

DOUBT_MARGIN = 2.5  # from the likely error of resampling to one that is seldom exceeded


@dataclass(frozen=True, eq=False)
class Given:
    inputs: Inputs
    points: Points | None  # where the user's values lie, if they gave coordinates
    doubt: np.ndarray  # (N,): the likely error of resampling, as a share of how the input varies

    def __getitem__(self, rows: slice | np.ndarray) -> "Given":
        return Given(self.inputs[rows], self.points, self.doubt[rows])


def read_given(
    problem: Problem, arrays: Mapping[str, object], fine_enough: Shape | None = None
) -> Given:
    """Axes with fewer points than `fine_enough` are filled in from the family's covariance."""
    axes = problem.domain.axes
    wanted = wanted_inputs(problem, set(arrays))
    for name, of in wanted.items():
        if missing := [axis for axis in of if axis not in arrays]:
            raise InputError(
                f"The input lacks the coordinate '{missing[0]}', which '{name}' needs."
            )
    coordinates = {a: read_coordinate(arrays[a], a, problem.domain) for a in axes if a in arrays}
    batches = {
        name: _with_batch_axis(name, arrays[name], {axis: coordinates[axis] for axis in of})
        for name, of in wanted.items()
    }
    counts = {name: len(array) for name, (array, batched) in batches.items() if batched}
    if len(set(counts.values())) > 1:
        sizes = ", ".join(f"{count} of '{name}'" for name, count in counts.items())
        raise InputError(f"The input's arrays must have as many members each, and have {sizes}.")
    count = max(counts.values(), default=1)

    values, doubt = {}, np.zeros(count)
    for name, (array, _) in batches.items():
        if wanted[name]:
            array, share = _lifted(problem, name, wanted[name], array, coordinates, fine_enough)
            doubt = np.hypot(doubt, share)
        values[name] = np.broadcast_to(array, (count, *array.shape[1:]))
    complete = len(coordinates) == len(axes)
    points = read_points(coordinates, problem.domain, scattered=False) if complete else None
    return Given(Inputs(problem, count, values), points, doubt)


def wanted_inputs(problem: Problem, given: set[str]) -> dict[str, tuple[str, ...]]:
    """Each input that is needed beside those given, with the axes that it is a function of."""
    axes, random = problem.domain.axes, problem.random
    wanted = {name: random[name].of for name in (*problem.coefficients, *problem.numbers)}
    for field in problem.fields:
        shaping = problem.shaping(field)
        if field in given and shaping and field not in random:
            wanted[field] = axes
        else:
            wanted |= {name: random[name].of for name in shaping}
    for name in sorted(given - {*wanted, *axes}):
        raise InputError(f"The input has '{name}', {_why_unwanted(problem, name, wanted)}")
    for name in wanted:
        if name not in given:
            shaped = [f for f in problem.fields if name in problem.shaping(f) and f != name]
            instead = f" Give it, or else the initial '{shaped[0]}' itself." if shaped else ""
            raise InputError(f"The input lacks '{name}'.{instead}")
    return wanted


def _why_unwanted(problem: Problem, name: str, wanted: Mapping[str, object]) -> str:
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
    name: str, values: object, coordinates: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, bool]:
    array = real_array(values, f"The input '{name}'")
    shape = tuple(map(len, coordinates.values()))
    if array.shape == shape:
        return array[None], False
    if array.shape[1:] == shape:
        return array, True
    expected = ", ".join(["N", *map(str, shape)]) if shape else "N,"
    source = f", from the lengths of {', '.join(coordinates)}" if shape else ""
    raise InputError(
        f"The input '{name}' has shape {array.shape}, and needs ({expected}){source}. "
        "The leading N may be left out."
    )


def _lifted(
    problem: Problem,
    name: str,
    of: tuple[str, ...],
    values: np.ndarray,
    coordinates: Mapping[str, np.ndarray],
    fine_enough: Shape | None,
) -> tuple[np.ndarray, np.ndarray]:
    domain = problem.domain
    ignored = tuple(index for index, axis in enumerate(domain.axes, 1) if axis not in of)

    @cache
    def examples() -> np.ndarray:
        shape = family_shape(problem, 1e-6, 512 if len(domain.axes) == 1 else 2**14)
        count = 4 * max(shape) if len(of) == 1 else 64
        drawn = Inputs.draw(problem, shape, count, np.random.default_rng(0))
        return drawn.channel(name, shape).mean(axis=ignored)

    if np.prod(values.shape[1:]) > limits.GRID_POINTS // 4:
        raise InputError(f"'{name}' has more points than the limit of {limits.GRID_POINTS // 4}.")
    own = replace(domain, space={axis: domain.space[axis] for axis in of})
    enough = fine_enough and tuple(fine_enough[domain.axes.index(axis)] for axis in of)
    lifted, doubt = lift(values, coordinates, own, f"the input '{name}'", examples, enough)
    return np.expand_dims(lifted, ignored), doubt / (spread(lifted, len(of)) + 1e-300)
