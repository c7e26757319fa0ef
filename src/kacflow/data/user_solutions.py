"""The user's own inputs and solutions, as datasets."""

from typing import NamedTuple

import numpy as np

from kacflow.data.dataset import Batch, Dataset, SolvedBatch
from kacflow.data.pilot import PilotStudy
from kacflow.defaults import pilot as defaults
from kacflow.errors import InputError
from kacflow.files.axes import OrderedArrays
from kacflow.files.naming import Hints
from kacflow.inputs.reader import SampleReader, open_columns
from kacflow.inputs.resampling import interpolate_to_space
from kacflow.inputs.user_arrays import ResampledInputs, resample_inputs
from kacflow.problem.hidden import hidden_fields
from kacflow.problem.problem import Problem
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape
from kacflow.spaces.points import check_times


class UserData(NamedTuple):
    """The user's solutions on the surrogate's grid, shuffled and split."""

    training: SolvedBatch
    calibration: SolvedBatch


def read_user_data(pilot: PilotStudy) -> UserData:
    """Read `training.inputs` and `training.solutions`, and hold a fifth of them out.

    Raises:
        InputError: They are too few, or the two files disagree.
    """
    problem, settings, hints = pilot.problem, pilot.problem.settings, Hints()
    if hidden := hidden_fields(problem):
        raise InputError(
            f"training.solutions lack {hidden[0]}, which the model learns too. Leave them out, or "
            "make it a field with an equation of its own, as in u_t = v."
        )
    samples = SampleReader.from_source(problem, problem.folder / str(settings.inputs), hints)
    if samples.count < defaults.MIN_USER_SAMPLES:
        raise InputError(
            f"{samples.file.source} has {samples.count} inputs, and training needs at least "
            f"{defaults.MIN_USER_SAMPLES}."
        )
    columns = open_columns(problem.folder / str(settings.solutions), problem, hints, problem.fields)
    solutions = samples.match_solutions(columns, hints)
    resampled = resample_inputs(problem, samples.with_points_of(solutions).read(), pilot.shape)
    times, values = _resample_solutions(resampled, solutions, pilot.shape)
    order = np.random.default_rng(0).permutation(resampled.inputs.count)
    solution = Field(Space(pilot.discretisation, pilot.shape), values)
    solved = SolvedBatch(resampled.inputs[order], times, solution[order])
    held_out = min(len(order) // defaults.HELD_OUT_DIVISOR, defaults.MAX_HELD_OUT)
    return UserData(solved[held_out:], solved[:held_out])


def user_dataset(batches: list[Batch], pilot: PilotStudy) -> Dataset[Batch]:
    """Return the dataset of these batches of the user's solutions, which are taken as exact."""
    no_error = np.zeros((len(pilot.times), len(pilot.problem.fields)))
    return Dataset(batches, no_error, {"solver": None})


def _resample_solutions(
    resampled: ResampledInputs, solutions: OrderedArrays, shape: Shape
) -> tuple[np.ndarray, np.ndarray]:
    """Return the times after the start, and the solutions then, as (N, times, fields, *shape)."""
    inputs, points = resampled.inputs, resampled.points
    problem, discretisation = inputs.problem, inputs.discretisation
    assert points is not None
    times, by_field = _snapshot_times(problem, solutions), []
    for field in problem.fields:
        snapshots = solutions.read(field).reshape(-1, *points.shape)
        label = f"the solution '{field}'"
        lifted = interpolate_to_space(snapshots, points, discretisation, label, None, shape).values
        on_grid = discretisation.resize(lifted, shape)
        by_field.append(on_grid.reshape(inputs.count, len(times), 1, *shape))
    values = np.concatenate(by_field, axis=2)
    if times[0] != problem.domain.time.low:
        return times, values
    initial = inputs.initial_field(shape)
    first = initial.with_coefficients(values[:, 0])
    mismatch = first.distance(initial) / (initial.rms() + first.rms() + 1e-300)
    if np.median(mismatch) > defaults.INITIAL_MISMATCH_RTOL:
        raise InputError(
            f"The first snapshots in {solutions.source} are not the inputs' initial values. Are "
            "they in the same order?"
        )
    return times[1:], values[:, 1:]


def _snapshot_times(problem: Problem, solutions: OrderedArrays) -> np.ndarray:
    span = problem.domain.time
    if problem.domain.steady:
        return np.array([span.high])
    times = solutions.coordinates["t"]
    check_times(times, problem.domain)
    if (np.diff(times) <= 0).any() or times[-1] < span.high - 1e-6 * span.length:
        raise InputError(
            f"The times in {solutions.source} must rise, and reach the problem's last, t = "
            f"{span.high:g}."
        )
    return times
