"""Whether an input lies inside a family that has a finite description.

Such a family is made of numbers in ranges: its parameters, and the weights of its sines. The
nearest member is found by least squares within those ranges.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from kacflow.inputs.batch import Inputs
from kacflow.inputs.random_fields import sine_basis
from kacflow.problem.families import Normal, SineSeries, Uniform
from kacflow.problem.language.symbolic import level_sets_in
from kacflow.problem.problem import Problem
from kacflow.spaces.distributions import family_bounds
from kacflow.spaces.grid import Shape

_CANDIDATES, _RESTARTS, _CONTROL_SAMPLES = 512, 12, 48
_MAX_ITERATIONS = 25
_DIFFERENCE_STEP = 2e-4  # of a range, for a slope
_SEARCH_RTOL = 1e-4  # of how the functions vary
_VALUES_PER_BATCH = 2**20


def out_of_range(inputs: Inputs) -> np.ndarray:
    """(N,): whether any number that was given lies beyond its family's range."""
    result = np.zeros(inputs.count, bool)
    for name, declared in inputs.problem.random.items():
        if name in inputs.values and isinstance(declared.family, Uniform | Normal):
            (low, high), values = family_bounds(declared.family), inputs.values[name]
            result |= ~((values >= low - 1e-6 * abs(low)) & (values <= high + 1e-6 * abs(high)))
    return result


def distance_to_family(inputs: Inputs, shape: Shape, strictness: float = 1) -> np.ndarray:
    """(N,): the distance from the nearest member, as a share of how the family's functions vary.

    It is zero for whatever has no finite description. Fields are compared on `shape`, and the
    search is `strictness` times closer than usual.
    """
    problem, parts = inputs.problem, [np.zeros(inputs.count)]
    for name, declared in problem.random.items():
        if not isinstance(family := declared.family, SineSeries):
            continue
        if history := inputs.histories.get(name):
            phases = (history.times - problem.domain.time.low) / problem.domain.time.length
            waves = np.sin(2 * np.pi * np.outer(np.arange(1, family.modes + 1), phases))
            parts.append(_distance_to_sines(history.values, waves, family))
        elif name in inputs.values:
            own = inputs.discretisation.shape_of(inputs.values[name])
            waves = sine_basis(problem, name, own)
            values = inputs.discretisation.resize(
                inputs.values[name], inputs.discretisation.shape_of(waves)
            )
            parts.append(_distance_to_sines(values, waves, family))
    given = tuple(f for f in problem.fields if f in inputs.values and f not in problem.random)
    if shaped := _parametric_fields(problem, given, frozenset(inputs.values), shape):
        parts.append(shaped.distance(inputs, strictness))
    return np.asarray(np.max(parts, axis=0))


def _distance_to_sines(values: np.ndarray, waves: np.ndarray, family: SineSeries) -> np.ndarray:
    rows, waves = values.reshape(len(values), -1), waves.reshape(len(waves), -1)
    if rows.shape[1] <= 2 * family.modes + 1:  # too few points to tell the weights
        return np.zeros(len(rows))
    weights = np.clip(rows @ np.linalg.pinv(waves, 1e-8), 0, 1)
    return np.asarray(np.sqrt(np.mean((rows - weights @ waves) ** 2, axis=1) / (family.modes / 6)))


@lru_cache(maxsize=8)
def _parametric_fields(
    problem: Problem, fields: tuple[str, ...], given: frozenset[str], shape: Shape
) -> "_ParametricFields | None":
    def is_finite(name: str) -> bool:
        return isinstance(problem.random[name].family, Uniform | Normal | SineSeries)

    fields = tuple(field for field in fields if all(map(is_finite, problem.initial_inputs(field))))
    names = [
        n
        for n in problem.random
        if n not in given and any(n in problem.initial_inputs(f) for f in fields)
    ]
    return _ParametricFields(problem, fields, tuple(names), shape) if names else None


@dataclass(frozen=True, eq=False)
class _ParametricFields:
    """Initial fields that were given in place of the random values that shape them."""

    problem: Problem
    fields: tuple[str, ...]
    names: tuple[str, ...]
    shape: Shape

    @cached_property
    def _widths(self) -> list[int]:
        return [getattr(self.problem.random[name].family, "modes", 1) for name in self.names]

    @property
    def count(self) -> int:
        return sum(self._widths)

    def _samples(self, inputs: Inputs, shares: np.ndarray) -> np.ndarray:
        """(N, fields, points), for each input's own shares (N, count) of the ranges."""
        values = {name: array for name, array in inputs.values.items() if name not in self.fields}
        for name, own in zip(
            self.names, np.split(shares, np.cumsum(self._widths), 1), strict=False
        ):
            if isinstance(family := self.problem.random[name].family, Uniform | Normal):
                low, high = family_bounds(family)
                values[name] = (
                    low * (high / low) ** own[:, 0]
                    if family.logarithmic
                    else low + (high - low) * own[:, 0]
                )
            else:
                values[name] = np.tensordot(own, sine_basis(self.problem, name, self.shape), 1)
        return self._flatten(Inputs(self.problem, len(shares), values))

    def _flatten(self, inputs: Inputs) -> np.ndarray:
        channels = [inputs.channel(field, self.shape) for field in self.fields]
        return np.stack(channels, axis=1).reshape(inputs.count, len(self.fields), -1)

    def distance(self, inputs: Inputs, strictness: float) -> np.ndarray:
        """(N,), less what the search leaves of true members. So those are not turned away."""
        near = _SEARCH_RTOL / strictness
        size = max(1, _VALUES_PER_BATCH // (math.prod(self.shape) * (1 + self.count)))
        batches = (inputs[first : first + size] for first in range(0, inputs.count, size))
        found = np.concatenate([self._search(batch, _RESTARTS, near) for batch in batches])
        if found.max() <= near:
            return found
        shares = np.random.default_rng(1).random((_CONTROL_SAMPLES, self.count))
        trials = inputs[np.arange(_CONTROL_SAMPLES) % inputs.count]
        members = self._samples(trials, shares).reshape(
            _CONTROL_SAMPLES, len(self.fields), *self.shape
        )
        trials.values.update(zip(self.fields, members.swapaxes(0, 1), strict=True))
        missed = self._search(trials, _RESTARTS // 2, near).max()
        return np.asarray(
            np.maximum(found - (1.5 * missed + self._jump_resolution**0.5) / strictness, 0)
        )

    @cached_property
    def _jump_resolution(self) -> float:
        """As a share of an axis, if the fields jump: no grid tells where a jump is more closely."""
        jumps = any(level_sets_in(self.problem.initial[field]) for field in self.fields)
        return jumps * math.prod(self.shape) ** (-1 / len(self.problem.domain.axes))

    def _search(self, inputs: Inputs, tries: int, near: float) -> np.ndarray:
        """From the nearest of many members, and then from the next nearest while that fails."""
        starts = np.random.default_rng(0).random((_CANDIDATES, self.count))
        members = self._samples(inputs[np.arange(_CANDIDATES) % inputs.count], starts)
        sizes = members.std(axis=(0, 2))[:, None] * math.sqrt(members[0].size) + 1e-300
        wanted, members = (
            (v / sizes).reshape(len(v), -1) for v in (self._flatten(inputs), members)
        )
        offsets = members - (centre := members.mean(axis=0))
        nearest = np.argsort(np.sum(offsets**2, axis=1) / 2 - (wanted - centre) @ offsets.T, axis=1)

        def misfit(rows: np.ndarray, shares: np.ndarray) -> np.ndarray:
            tried = self._samples(inputs[rows], shares) / sizes
            return np.asarray(tried.reshape(len(rows), -1) - wanted[rows])

        result, enough = np.full(inputs.count, np.inf), near + self._jump_resolution**0.5
        for rank in np.arange(tries) ** 2:
            if len(rows := np.flatnonzero(result > enough)):
                own = _levenberg_marquardt(
                    misfit,
                    rows,
                    starts[nearest[rows, rank]],
                    max(_DIFFERENCE_STEP, 4 * self._jump_resolution),
                    near,
                )
                result[rows] = np.minimum(result[rows], own)
        return result


def _levenberg_marquardt(
    misfit: Callable[[np.ndarray, np.ndarray], np.ndarray],
    rows: np.ndarray,
    shares: np.ndarray,
    nudge: float,
    near: float,
) -> np.ndarray:
    """(rows,): the least misfit from these starts, by Levenberg and Marquardt's method."""
    left, damping, count = misfit(rows, shares), np.full(len(rows), 1e-3), shares.shape[1]
    for _ in range(_MAX_ITERATIONS):
        sizes = np.linalg.norm(left, axis=1)
        if not len(going := np.flatnonzero((sizes > near / 10) & (damping < 1e3))):
            break
        nudges = np.where(shares[going] > 0.5, -nudge, nudge)[:, :, None]
        nudged = (shares[going, None] + nudges * np.eye(count)).reshape(-1, count)
        changes = misfit(rows[going].repeat(count), nudged).reshape(len(going), count, -1)
        slopes = (changes - left[going, None]) / nudges
        tried = _step_within_bounds(shares[going], left[going], slopes, damping[going])
        after = misfit(rows[going], tried)
        better = np.linalg.norm(after, axis=1) < 0.999 * sizes[going]
        shares[going[better]], left[going[better]] = tried[better], after[better]
        damping[going] *= np.where(better, 0.1, 30)
    return np.asarray(np.linalg.norm(left, axis=1))


def _step_within_bounds(
    shares: np.ndarray, misfit: np.ndarray, slopes: np.ndarray, damping: np.ndarray
) -> np.ndarray:
    """A share that presses against 0 or 1 stays there."""
    uphill = np.einsum("nkp,np->nk", slopes, misfit)
    free = ~(((shares <= 0) & (uphill > 0)) | ((shares >= 1) & (uphill < 0)))
    gram = (slopes @ slopes.mT) * free[:, :, None] * free[:, None]
    identity = np.eye(shares.shape[1])
    gram += identity * (damping[:, None, None] * gram + 1e-12)
    return np.clip(shares - np.linalg.solve(gram, (uphill * free)[..., None])[..., 0], 0, 1)
