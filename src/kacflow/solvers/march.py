"""Marching a scheme through time, at one resolution."""

import math
from dataclasses import dataclass

import numpy as np

from kacflow.cores import on_every_core
from kacflow.problem.problem import Problem
from kacflow.solvers.scheme import Leg, Scheme
from kacflow.space.base import Space
from kacflow.space.choice import space_of
from kacflow.space.features import Features
from kacflow.space.grid import Shape
from kacflow.space.inputs import Inputs

_FEWEST_DIVISIONS = 8


@dataclass(frozen=True)
class Resolution:
    """A shape, and about how many steps to take up to the last time."""

    shape: Shape
    steps: int


@dataclass(frozen=True, eq=False)
class Trajectories:
    values: np.ndarray  # (N, times, fields, *shape); NaN once any of a batch is lost
    lost_at: np.ndarray  # (N,): when each stopped being finite, or infinity


@dataclass(frozen=True, eq=False)
class Solver:
    """A scheme, for one problem's features."""

    scheme: Scheme
    problem: Problem
    features: Features

    @property
    def space(self) -> Space:
        return space_of(self.problem)

    def cost(self, resolution: Resolution, times: np.ndarray, sharing: int = 1) -> float:
        """Nominal seconds for one input."""
        legs = self._legs(times, resolution.steps)
        return self.scheme.cost(self.problem, resolution.shape, legs, sharing)

    def batch_size(self, shape: Shape) -> int:
        return self.scheme.batch_size(self.problem, shape)

    def march(self, inputs: Inputs, times: np.ndarray, resolution: Resolution) -> Trajectories:
        """Solve to each of the increasing `times`."""
        alike = (inputs.numbers() == inputs.numbers()[:1]).all()
        most = max(self.batch_size(resolution.shape), alike * self.scheme.sharing(self.problem))
        size = min(most, 2 ** math.ceil(math.log2(inputs.count)))
        padded = size * math.ceil(inputs.count / size) if self.scheme.compiles else inputs.count
        rows = np.minimum(np.arange(padded), inputs.count - 1)
        batches = [inputs[rows[first : first + size]] for first in range(0, padded, size)]
        legs = self._legs(times, resolution.steps)

        def solve(batch: Inputs) -> Trajectories:
            return self._march(batch, times, legs, resolution.shape)

        parts = list(on_every_core(solve, batches))
        values = np.concatenate([part.values for part in parts])
        lost_at = np.concatenate([part.lost_at for part in parts])
        return Trajectories(values[: inputs.count], lost_at[: inputs.count])

    def _march(
        self, inputs: Inputs, times: np.ndarray, legs: list[Leg], shape: Shape
    ) -> Trajectories:
        initial = inputs.initial(shape)
        values = np.full((inputs.count, len(times), *initial.shape[1:]), np.nan)
        values[:, times == self.problem.domain.time.low] = initial[:, None]
        lost_at = np.full(inputs.count, np.inf)
        for leg, (frame, lost_at) in zip(
            legs, self.scheme.advance(inputs, initial, legs), strict=True
        ):
            if np.isfinite(lost_at).any():
                break
            values[:, times == leg.stop] = frame[:, None]
        return Trajectories(values, lost_at)

    def fewest_steps(self, times: np.ndarray) -> int:
        """Enough to notice each feature in time, and for doubling to refine every leg."""
        span = self.problem.domain.time
        noticing = self.features.divisions * (times[-1] - span.low) / span.length
        return 2 * max(_FEWEST_DIVISIONS, len(self._legs(times, 1)), math.ceil(noticing))

    def _legs(self, times: np.ndarray, steps: int) -> list[Leg]:
        start = self.problem.domain.time.low
        switches = [t for t in self.features.switching_times if start < t < times[-1]]
        ends = np.unique([start, *times, *switches])
        shares = np.diff(ends) / (ends[-1] - start)
        # Short legs get more than their share, so times that crowd the start grade the steps.
        shares = np.maximum(shares, 0.5 / max(1, len(shares)))
        counts = np.maximum(1, np.rint(steps * shares)).astype(int)
        return list(map(Leg, ends[:-1].tolist(), ends[1:].tolist(), counts.tolist()))
