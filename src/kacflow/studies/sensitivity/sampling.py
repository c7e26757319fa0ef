"""Evaluating a surrogate on the draws that Sobol indices need."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import qmc

from kacflow.api.model import Model
from kacflow.api.sample import sample
from kacflow.api.solution import Solution
from kacflow.defaults import sensitivity as defaults
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.forms.lowering import lowered
from kacflow.spaces.choice import discretise
from kacflow.spaces.distributions import quantiles
from kacflow.spaces.field import Space
from kacflow.spaces.points import Points
from kacflow.studies.sensitivity.control import Control
from kacflow.studies.sensitivity.estimator import Indices, SobolSums, indices_from

_CHUNK_VALUES = 2**23
_Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Estimate:
    """Each result's indices, and the draws behind them.

    Attributes:
        indices: For each output, and then each field.
        cases: Batches of the first draws: their inputs, and their outputs at the last time.
        draws: The number of pairs of draws.
        untrusted: The share of them that were out of distribution.
    """

    indices: dict[str, Indices]
    cases: list[dict[str, np.ndarray]]
    draws: int
    untrusted: float


def estimate(
    model: Model, fixed: dict[str, float], times: np.ndarray | None, draws: int | None, seed: int
) -> Estimate:
    """Double the draws until there are `draws` or, by default, the intervals are narrow."""
    design, rng = _Design(model, fixed, times), np.random.default_rng(seed)
    rows = np.stack([_spread_points(model, rng) for _ in range(defaults.REPLICATES)])
    controls = design.fit_controls(rows, rng)
    replicates = [
        _Replicate(design, *each) for each in zip(rows, controls, rng.spawn(len(rows)), strict=True)
    ]
    # A field's intervals have the noise of its few points, which no more draws would remove.
    deciding, count = model.problem.outputs or model.problem.fields, defaults.FIRST_DRAWS
    spent = 0.0
    while True:
        # The first replicate of a round may compile, which says nothing of what more draws cost.
        replicates[0].extend_to(count)
        began = time.perf_counter()
        for replicate in replicates[1:]:
            replicate.extend_to(count)
        spent += (time.perf_counter() - began) * len(replicates) / (len(replicates) - 1)
        with np.errstate(all="ignore"):  # a result may not vary, or be unbounded
            indices = {n: indices_from([r.sums[n] for r in replicates]) for n in replicates[0].sums}
        done = count * len(replicates)
        widest = max(np.nan_to_num(indices[name].half_width[..., -1]).max() for name in deciding)
        is_late = 2 * spent > (defaults.MAX_SECONDS if widest > defaults.WIDE else defaults.SECONDS)
        is_narrow = widest <= defaults.HALF_WIDTH and done >= defaults.TABLE_CASES
        if (is_late or is_narrow) if draws is None else done >= draws:
            cases = [batch for replicate in replicates for batch in replicate.cases]
            return Estimate(indices, cases, done, sum(r.untrusted for r in replicates) / done)
        count *= 2


class _Design:
    """The inputs that vary, and the surrogate's results for draws of them."""

    def __init__(self, model: Model, fixed: dict[str, float], times: np.ndarray | None) -> None:
        self.model, self.fixed, self.times, self.problem = model, fixed, times, model.problem
        self.snapshots = 1 if times is None else len(times)
        self.free = [name for name in self.problem.random if name not in fixed]
        self.functions = [name for name, each in self.problem.random.items() if each.axes]

    def draw(self, fractions: np.ndarray, rng: np.random.Generator) -> tuple[_Arrays, _Arrays]:
        """Return what all N draws share, and each free input.

        Numbers are at the quantiles (N, inputs), and functions are drawn at random.
        """
        free = {
            name: quantiles(family, column)
            for name, column in zip(self.free, fractions.T, strict=True)
            if isinstance(family := self.problem.random[name].family, Uniform | Normal)
        }
        shared = {name: np.asarray(value) for name, value in self.fixed.items()}
        if self.functions:
            drawn = sample(self.problem, len(fractions), seed=int(rng.integers(2**62)))
            shared |= drawn.per_sample(False)
            for name in self.functions:
                if name in self.fixed:
                    shared[name] = np.full(drawn[name].shape[1:], self.fixed[name])
                else:
                    free[name] = drawn[name]
        return shared, free

    def predict(self, arrays: _Arrays, rows: np.ndarray) -> Solution:
        """Answer at points (points, axes). On a shape that varies, they move with it."""
        points: Any = Points.from_array(self.problem.domain, rows)
        return self.model.predict(arrays, times=self.times, at=points, fallback=False)

    def by_time(self, values: np.ndarray) -> np.ndarray:
        """Return a result as (N, times, points), whether or not it has those axes."""
        return values.reshape(len(values), self.snapshots, -1).astype(float)

    def fit_controls(self, rows: np.ndarray, rng: np.random.Generator) -> list[dict[str, Control]]:
        """Return each replicate's controls, at its points, from rows (replicates, points, axes)."""
        fractions = qmc.Sobol(len(self.free), seed=rng).random(defaults.CONTROL_DRAWS)
        shared, free = self.draw(fractions, rng)
        solution = self.predict(shared | free, np.concatenate(rows))
        is_number, controls = ~np.isin(self.free, self.functions), {}
        for name in (*self.problem.outputs, *self.problem.fields):
            control = Control.fit(fractions, self.by_time(solution[name]), is_number)
            table = control.coefficients
            parts = np.split(table, len(rows), -1) if table.shape[-1] > 1 else [table] * len(rows)
            controls[name] = [Control(control.degrees, part) for part in parts]
        return [{n: each[index] for n, each in controls.items()} for index in range(len(rows))]


class _Replicate:
    """An independent sequence of draws, and each result's sums over it."""

    def __init__(
        self,
        design: _Design,
        rows: np.ndarray,
        controls: dict[str, Control],
        rng: np.random.Generator,
    ) -> None:
        self._design, self._rows, self._rng = design, rows, rng
        self._sequence = qmc.Sobol(2 * len(design.free), seed=rng)
        self._count = self.untrusted = 0
        self.sums = {name: SobolSums(control) for name, control in controls.items()}
        self.cases: list[_Arrays] = []

    def extend_to(self, count: int) -> None:
        """Add draws until there are `count`, a power of two."""
        design = self._design
        each = defaults.CONTROL_DRAWS + defaults.POINTS * len(self.sums) * design.snapshots
        if design.functions:
            each += math.prod(design.model.operator.shape) + design.model.operator.scales.num_knots
        most = 2 ** int(np.log2(max(1, _CHUNK_VALUES // (each * (2 + len(design.free))))))
        while self._count < count:
            self._add(size := min(most, count - self._count))
            self._count += size

    def _add(self, count: int) -> None:
        design, inputs = self._design, len(self._design.free)
        pairs = np.concatenate(np.split(self._sequence.random(count), 2, axis=1))
        shared, free = design.draw(pairs, self._rng)
        # Which of the 2·count draws each input takes: at A, at B, and at each mixture.
        from_b = np.vstack([np.zeros(inputs), np.ones(inputs), np.eye(inputs)]).astype(int)
        chosen = count * from_b[:, None] + np.arange(count)[:, None]
        mixed = {name: free[name][chosen[..., i].ravel()] for i, name in enumerate(design.free)}
        solution = design.predict(shared | mixed, self._rows)
        for name, sums in self.sums.items():
            values, errors = (design.by_time(solution[key]) for key in (name, f"{name}_error"))
            values = values.reshape(-1, count, *values.shape[1:])
            with np.errstate(all="ignore"):  # a result may be unbounded
                sums.add(pairs[chosen, np.arange(inputs)], values, errors[:count, :, 0])
        self.untrusted += int((~solution["trusted"][:count]).sum())
        if self._count < defaults.TABLE_CASES // defaults.REPLICATES:
            columns = solution.cases(extremes=False).per_sample()
            self.cases.append({n: v[:count].reshape(count, -1)[:, -1] for n, v in columns.items()})


def _spread_points(model: Model, rng: np.random.Generator) -> np.ndarray:
    """Return random points (points, axes), which each stand for an equal share of the domain."""
    domain = model.problem.domain
    if domain.is_hypercube:
        return np.asarray(rng.uniform(*domain.side, (defaults.POINTS, len(domain.axes))))
    space = Space(discretise(lowered(model.problem)), model.operator.shape)
    ends = np.cumsum(space.weights)
    shares = (np.arange(defaults.POINTS) + rng.random(defaults.POINTS)) / defaults.POINTS
    return space.points.to_array()[np.searchsorted(ends[:-1], shares * ends[-1])]
