"""Data augmentation by the symmetries of a box: more solutions for no more solves."""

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


def find_symmetries(pilot: PilotStudy) -> list[SymmetryTransform]:
    """Return the reflections, and at most one exchange of axes, that map solutions to solutions.

    It looks only in steady nonlinear problems, whose solutions are scarce.
    """
    if not pilot.problem.domain.steady or is_linear(pilot.problem):
        return []
    candidates = _candidate_transforms(pilot)
    return [transform for transform in candidates if _is_equivariant(transform, pilot)]


def augment(data: TrainingSet, transforms: list[SymmetryTransform]) -> Iterator[TrainingSet]:
    """Yield the data under each combination of the transforms, as views of its memory."""
    if not transforms:
        yield data
        return
    first, *others = transforms
    for variant in augment(data, others):
        yield variant
        yield replace(variant, channels=first(variant.channels), values=first(variant.values))


def _candidate_transforms(pilot: PilotStudy) -> list[SymmetryTransform]:
    """Return the transforms that leave the distribution of the inputs unchanged."""
    problem, shape = pilot.problem, pilot.shape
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


def _is_equivariant(transform: SymmetryTransform, pilot: PilotStudy) -> bool:
    """Return whether transformed inputs give the transformed solutions, to rounding."""
    inputs = pilot.inputs
    resolution = replace(pilot.reference.resolution, shape=pilot.shape)
    plain, transformed = (
        pilot.solver.march(samples, pilot.times, resolution).solution
        for samples in (inputs, inputs.with_channels(transform(inputs.channels(pilot.shape))))
    )
    expected = plain.with_coefficients(transform(plain.coefficients))
    return bool(np.all(transformed.distance(expected) <= 1e-7 * plain.std()))
