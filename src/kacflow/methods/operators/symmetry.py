"""More solutions for no more solves, from a box's symmetries."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from kacflow.data.pilot import PilotStudy
from kacflow.methods.operators.training_set import TrainingSet
from kacflow.problem.families import GaussianField
from kacflow.problem.forms.properties import is_linear

SymmetryTransform = Callable[[np.ndarray], np.ndarray]


def find_symmetries(survey: PilotStudy) -> list[SymmetryTransform]:
    """The reflections and the exchange of axes that hold, where solutions are scarce."""
    scarce = survey.problem.domain.steady and not is_linear(survey.problem)
    return (
        [turn for turn in _candidate_transforms(survey) if _is_equivariant(turn, survey)]
        if scarce
        else []
    )


def augment(data: TrainingSet, turns: list[SymmetryTransform]) -> Iterator[TrainingSet]:
    """The data, under each combination of the turns. They share its memory."""
    if not turns:
        yield data
        return
    for image in augment(data, turns[1:]):
        yield image
        yield replace(image, channels=turns[0](image.channels), values=turns[0](image.values))


def _candidate_transforms(survey: PilotStudy) -> list[SymmetryTransform]:
    """Those that leave the family as it is."""
    problem, shape = survey.problem, survey.shape
    axes = problem.domain.axes
    families = [r.family for r in problem.random.values() if r.axes]
    stationary = [family for family in families if isinstance(family, GaussianField)]
    if len(shape) < len(axes) or len(stationary) < len(families) or not families:
        return []
    swaps = [
        partial(np.swapaxes, axis1=i - len(axes), axis2=j - len(axes))
        for i, j in combinations(range(len(axes)), 2)
        if shape[i] == shape[j]
        and all(f.lengths.get(axes[i]) == f.lengths.get(axes[j]) for f in stationary)
    ]
    return [*(partial(np.flip, axis=-1 - i) for i in range(len(axes))), *swaps[:1]]


def _is_equivariant(turn: SymmetryTransform, survey: PilotStudy) -> bool:
    """Whether turned inputs give the turned solutions, to rounding."""
    inputs = survey.inputs
    resolution = replace(survey.reference.resolution, shape=survey.shape)
    plain, turned = (
        survey.solver.march(members, survey.times, resolution).solution
        for members in (inputs, inputs.with_channels(turn(inputs.channels(survey.shape))))
    )
    expected = plain.with_coefficients(turn(plain.coefficients))
    return bool(np.all(turned.distance(expected) <= 1e-7 * plain.std()))
