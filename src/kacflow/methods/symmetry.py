"""More solutions for no more solves, from a box's symmetries."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from kacflow.methods.trajectories import TrainingSet, most_in_memory
from kacflow.problem.families import Gaussian
from kacflow.solvers.survey import Survey

Turn = Callable[[np.ndarray], np.ndarray]


def with_images(data: TrainingSet, survey: Survey) -> TrainingSet:
    """And its images under each reflection or exchange of axes that the problem has."""
    for turn in _candidates(survey):
        if 2 * len(data.times) <= most_in_memory(survey, 1 + data.times.shape[1]) and _holds(
            turn, survey
        ):
            data += replace(data, channels=turn(data.channels), values=turn(data.values))
    return data


def _candidates(survey: Survey) -> list[Turn]:
    """Those that leave the family as it is."""
    problem, shape = survey.problem, survey.shape
    axes, families = problem.domain.axes, [r.family for r in problem.random.values() if r.of]
    stationary = [family for family in families if isinstance(family, Gaussian)]
    if len(shape) < len(axes) or len(stationary) < len(families) or not families:
        return []
    swaps = [
        partial(np.swapaxes, axis1=i - len(axes), axis2=j - len(axes))
        for i, j in combinations(range(len(axes)), 2)
        if shape[i] == shape[j]
        and all(f.lengths.get(axes[i]) == f.lengths.get(axes[j]) for f in stationary)
    ]
    return [*(partial(np.flip, axis=-1 - i) for i in range(len(axes))), *swaps[:1]]


def _holds(turn: Turn, survey: Survey) -> bool:
    """Whether turned inputs give the turned solutions, to rounding."""
    inputs, resolution = survey.inputs, replace(survey.best.resolution, shape=survey.shape)
    plain, turned = (
        survey.solver.march(members, survey.times, resolution).values
        for members in (inputs, inputs.with_channels(turn(inputs.channels(survey.shape))))
    )
    return bool(np.all(survey.space.rms(turned - turn(plain)) <= 1e-7 * survey.space.spread(plain)))
