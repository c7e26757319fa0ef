"""Whether an input lies inside a family that has a finite description.

Such a family is made of numbers in ranges: its parameters, and the weights of its sines. The
family's nearest input is found by least squares within those ranges. The search works in unit
coordinates, which run from 0 to 1 across each range.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from kacflow.defaults import estimators as defaults
from kacflow.inputs.batch import Inputs
from kacflow.inputs.random_fields import sine_basis
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.problem.families import Normal, SineSeries, Uniform
from kacflow.problem.language.symbolic import level_sets_in
from kacflow.problem.problem import Problem
from kacflow.spaces.grid import Shape
from kacflow.spaces.norms import rms

_VALUES_PER_BATCH = 2**20


def out_of_range(inputs: Inputs) -> np.ndarray:
    """Return which inputs (N,) have a parameter that is beyond its family's range, or is NaN."""
    result = np.zeros(inputs.count, bool)
    for name, declared in inputs.problem.random.items():
        if name in inputs.values and isinstance(declared.family, Uniform | Normal):
            low, high = declared.family.bounds
            values = inputs.values[name]
            result = result | ~(
                (values >= low - 1e-6 * abs(low)) & (values <= high + 1e-6 * abs(high))
            )
    return result


def distance_to_family(inputs: Inputs, shape: Shape, strictness: float = 1) -> np.ndarray:
    """Return each input's distance (N,) from the family, relative to how its functions vary.

    It is zero for whatever has no finite description. Fields are compared on `shape`, and the
    search is `strictness` times closer than usual.
    """
    problem, discretisation = inputs.problem, inputs.discretisation
    distances = [np.zeros(inputs.count)]
    for name, declared in problem.random.items():
        if not isinstance(family := declared.family, SineSeries):
            continue
        if history := inputs.histories.get(name):
            span = problem.domain.time
            phases = (problem.domain.clock(history.times) - span.low) / span.length
            waves = np.sin(2 * np.pi * np.outer(np.arange(1, family.modes + 1), phases))
            distances.append(_distance_to_sines(history.values, waves, family))
        elif name in inputs.values:
            waves = sine_basis(problem, name, discretisation.shape_of(inputs.values[name]))
            values = discretisation.resize(inputs.values[name], discretisation.shape_of(waves))
            distances.append(_distance_to_sines(values, waves, family))
    fields = tuple(f for f in problem.fields if f in inputs.values and f not in problem.random)
    if parametric := _parametric_fields(problem, fields, frozenset(inputs.values), shape):
        distances.append(parametric.distance(inputs, strictness))
    return as_array(namespace_of(*distances).stack(distances).max(axis=0))


def _distance_to_sines(values: np.ndarray, waves: np.ndarray, family: SineSeries) -> np.ndarray:
    """Return the relative distance (N,) from the sums of `waves` with weights in [0, 1]."""
    rows, waves = values.reshape(len(values), -1), waves.reshape(len(waves), -1)
    if rows.shape[1] <= 2 * family.modes + 1:  # too few points to tell the weights
        return np.zeros(len(rows))
    weights = (rows @ np.linalg.pinv(waves, 1e-8)).clip(0, 1)
    typical = math.sqrt(family.modes / 6)  # each mode has the mean square 1/3 · 1/2
    return rms(rows - weights @ waves, axis=1) / typical


@lru_cache(maxsize=8)
def _parametric_fields(
    problem: Problem, fields: tuple[str, ...], supplied: frozenset[str], shape: Shape
) -> "_ParametricFields | None":
    """Return those of the initial fields whose finite description was not all `supplied`."""

    def is_finite(name: str) -> bool:
        return isinstance(problem.random[name].family, Uniform | Normal | SineSeries)

    fields = tuple(field for field in fields if all(map(is_finite, problem.initial_inputs(field))))
    needed = {name for field in fields for name in problem.initial_inputs(field)}
    names = tuple(name for name in problem.random if name in needed - supplied)
    return _ParametricFields(problem, fields, names, shape) if names else None


@dataclass(frozen=True, eq=False)
class _ParametricFields:
    """Initial fields that a user supplied in place of the random values, `names`, behind them."""

    problem: Problem
    fields: tuple[str, ...]
    names: tuple[str, ...]
    shape: Shape

    @cached_property
    def _widths(self) -> list[int]:
        return [getattr(self.problem.random[name].family, "modes", 1) for name in self.names]

    @property
    def dimension(self) -> int:
        """The number of unit coordinates."""
        return sum(self._widths)

    def _fields_at(self, inputs: Inputs, coordinates: np.ndarray) -> np.ndarray:
        """Return the family's fields (N, fields, points) at unit coordinates (N, dimension).

        Any other random values are those of `inputs`.
        """
        values = {name: array for name, array in inputs.values.items() if name not in self.fields}
        blocks = np.split(coordinates, np.cumsum(self._widths)[:-1], axis=1)
        for name, block in zip(self.names, blocks, strict=True):
            family = self.problem.random[name].family
            if not isinstance(family, Uniform | Normal):
                values[name] = np.tensordot(block, sine_basis(self.problem, name, self.shape), 1)
                continue
            low, high = family.bounds
            if family.logarithmic:
                values[name] = low * (high / low) ** block[:, 0]
            else:
                values[name] = low + (high - low) * block[:, 0]
        return self._flatten(Inputs(self.problem, len(coordinates), values))

    def _flatten(self, inputs: Inputs) -> np.ndarray:
        channels = [inputs.channel(field, self.shape) for field in self.fields]
        return np.stack(channels, axis=1).reshape(inputs.count, len(self.fields), -1)

    def distance(self, inputs: Inputs, strictness: float) -> np.ndarray:
        """Return the relative distances (N,), less what the search leaves of true inputs.

        So an input of the family is not turned away because the search missed it.
        """
        rtol = defaults.SEARCH_RTOL / strictness
        size = max(1, _VALUES_PER_BATCH // (math.prod(self.shape) * (1 + self.dimension)))
        batches = (inputs[first : first + size] for first in range(0, inputs.count, size))
        found = np.concatenate([self._search(b, defaults.SEARCH_RESTARTS, rtol) for b in batches])
        if found.max() <= rtol:
            return found
        missed = self._search(self._controls(inputs), defaults.SEARCH_RESTARTS // 2, rtol).max()
        forgiven = defaults.SEARCH_MISS_FACTOR * missed + self._jump_resolution**0.5
        return np.asarray(np.maximum(found - forgiven / strictness, 0))

    def _controls(self, inputs: Inputs) -> Inputs:
        """Return inputs like these, with fields that are known to be of the family."""
        count = defaults.SEARCH_CONTROL_SAMPLES
        coordinates = np.random.default_rng(1).random((count, self.dimension))
        controls = inputs[np.arange(count) % inputs.count]
        fields = self._fields_at(controls, coordinates).reshape(count, -1, *self.shape)
        controls.values.update(zip(self.fields, fields.swapaxes(0, 1), strict=True))
        return controls

    @cached_property
    def _jump_resolution(self) -> float:
        """The fraction of an axis to which the grid locates a jump; zero if there is no jump."""
        jumps = any(level_sets_in(self.problem.initial[field]) for field in self.fields)
        return jumps * math.prod(self.shape) ** (-1 / len(self.problem.domain.axes))

    def _search(self, inputs: Inputs, restarts: int, rtol: float) -> np.ndarray:
        """Return the least relative distances (N,) that a search with restarts finds.

        It starts from the nearest of many candidates, and from farther ones while it fails.
        """
        count = defaults.SEARCH_CANDIDATES
        starts = np.random.default_rng(0).random((count, self.dimension))
        candidates = self._fields_at(inputs[np.arange(count) % inputs.count], starts)
        scales = candidates.std(axis=(0, 2))[:, None] * math.sqrt(candidates[0].size) + 1e-300

        def scaled(fields: np.ndarray) -> np.ndarray:
            return np.asarray((fields / scales).reshape(len(fields), -1))

        targets, candidates = scaled(self._flatten(inputs)), scaled(candidates)
        centre = candidates.mean(axis=0)
        offsets = candidates - centre
        # Half the squared distance, less a term that is the same for every candidate.
        remoteness = np.sum(offsets**2, axis=1) / 2 - (targets - centre) @ offsets.T
        nearest = np.argsort(remoteness, axis=1)

        def misfit(rows: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
            return np.asarray(scaled(self._fields_at(inputs[rows], coordinates)) - targets[rows])

        step = max(defaults.SEARCH_DIFFERENCE_STEP, 4 * self._jump_resolution)
        close_enough = rtol + self._jump_resolution**0.5
        result = np.full(inputs.count, np.inf)
        for rank in np.arange(restarts) ** 2:
            if len(rows := np.flatnonzero(result > close_enough)):
                found = _levenberg_marquardt(misfit, rows, starts[nearest[rows, rank]], step, rtol)
                result[rows] = np.minimum(result[rows], found)
        return result


def _levenberg_marquardt(
    misfit: Callable[[np.ndarray, np.ndarray], np.ndarray],
    rows: np.ndarray,
    coordinates: np.ndarray,
    difference_step: float,
    rtol: float,
) -> np.ndarray:
    """Minimise each row's misfit over the unit box, and return the least norms, (rows,).

    Args:
        misfit: Maps rows (n,) and their coordinates (n, dimension) to residuals (n, points).
        rows: The independent problems, which are solved together.
        coordinates: The starts, (rows, dimension). They are overwritten.
        difference_step: The step of the finite differences.
        rtol: A row is finished when its norm is a tenth of this.
    """
    residuals = misfit(rows, coordinates)
    damping = np.full(len(rows), 1e-3)
    dimension = coordinates.shape[1]
    for _ in range(defaults.SEARCH_ITERATIONS):
        sizes = np.linalg.norm(residuals, axis=1)
        if not len(active := np.flatnonzero((sizes > rtol / 10) & (damping < 1e3))):
            break
        current = coordinates[active]
        steps = np.where(current > 0.5, -difference_step, difference_step)[:, :, None]  # inwards
        shifted = (current[:, None] + steps * np.eye(dimension)).reshape(-1, dimension)
        moved = misfit(rows[active].repeat(dimension), shifted).reshape(len(active), dimension, -1)
        jacobian = (moved - residuals[active, None]) / steps
        trial = _step_within_bounds(current, residuals[active], jacobian, damping[active])
        after = misfit(rows[active], trial)
        better = np.linalg.norm(after, axis=1) < 0.999 * sizes[active]
        coordinates[active[better]] = trial[better]
        residuals[active[better]] = after[better]
        damping[active] *= np.where(better, 0.1, 30)
    return np.asarray(np.linalg.norm(residuals, axis=1))


def _step_within_bounds(
    coordinates: np.ndarray, residuals: np.ndarray, jacobian: np.ndarray, damping: np.ndarray
) -> np.ndarray:
    """Take a damped Gauss-Newton step. A coordinate that presses against 0 or 1 stays there."""
    gradient = np.einsum("nkp,np->nk", jacobian, residuals)
    free = ~(((coordinates <= 0) & (gradient > 0)) | ((coordinates >= 1) & (gradient < 0)))
    gram = (jacobian @ jacobian.mT) * free[:, :, None] * free[:, None]
    gram += np.eye(coordinates.shape[1]) * (damping[:, None, None] * gram + 1e-12)
    step = np.linalg.solve(gram, (gradient * free)[..., None])[..., 0]
    return np.asarray(np.clip(coordinates - step, 0, 1))
