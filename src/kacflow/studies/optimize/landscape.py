"""The goals as smooth functions of the coordinates: on the surrogate, and as solves correct it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

from kacflow.defaults import optimize as defaults
from kacflow.errors import InputError
from kacflow.problem.language.symbolic import Reduction, Total, symbol
from kacflow.studies.optimize.goals import Goal
from kacflow.studies.optimize.over_time import Series, SeriesEvaluator, branches
from kacflow.studies.optimize.responses import Responses
from kacflow.studies.optimize.solves import Solves

_KEPT_EVALUATIONS = 4 * defaults.SAMPLES


@dataclass(frozen=True, eq=False)
class Correction:
    """What is added to the surrogate, so that it agrees with a solve at `centre`.

    Attributes:
        centre: The vector that was solved, (size,).
        readings: The gap in each, (times,), and then any slopes of it, (size, times).
        goals: What is left in each goal's excess, such as a peak between the times, (goals,).
    """

    centre: np.ndarray
    readings: dict[str, tuple[np.ndarray, np.ndarray | None]]
    goals: np.ndarray

    @property
    def has_slopes(self) -> bool:
        """Whether it corrects the surrogate's slopes too."""
        return any(slopes is not None for _, slopes in self.readings.values())

    def with_slopes_of(self, other: "Correction") -> "Correction":
        """Return these gaps, with any slopes that another has."""
        if not other.has_slopes:
            return self
        readings = {
            name: (gap, other.readings[name][1]) for name, (gap, _) in self.readings.items()
        }
        return replace(self, readings=readings)

    def applied(self, values: dict[str, Any], vector: Any) -> dict[str, Any]:
        """Return the surrogate's values at this vector, corrected."""
        return values | {
            name: values[name] + gap + (0 if slopes is None else (vector - self.centre) @ slopes)
            for name, (gap, slopes) in self.readings.items()
        }


jax.tree_util.register_dataclass(Correction, ["centre", "readings", "goals"], [])


class Landscape:
    """Each goal's excess as the largest of several *rows*, in units of its spread.

    An equality has two rows: its excess, and the negative of that.

    Attributes:
        samples: Vectors throughout the family, (samples, size). The first is its centre.
        spreads: Each goal's standard deviation over those, in its own units, (goals,).
        slacks: How far each constraint may pass its limit by rounding, likewise. Most have none.
        owners: The index of each row's goal, (rows,).
        balls: The entries of each Gaussian function, and the largest norm that they may have.
        is_dear: Whether the surrogate takes so long to read that it is sampled less.
        is_small: Whether it is cheap, and the coordinates few, so that many starts are worthwhile.
        uncorrected: The correction that changes nothing.
    """

    def __init__(self, responses: Responses, goals: Sequence[Goal], seed: int) -> None:
        self.responses, self.goals, self.seed = responses, goals, seed
        coordinates, self.solves = responses.coordinates, Solves(responses)
        self.bounds, self.size = coordinates.bounds, coordinates.size
        self.balls = [
            (each.indices, scipy.stats.chi.ppf(defaults.FUNCTION_QUANTILE, len(each.modes)))
            for each in coordinates.free.values()
            if each.centre.ndim and not each.is_bounded
        ]
        self.uncorrected = Correction(np.zeros(self.size), {}, np.zeros(len(goals)))
        self._branches = [
            [goal.excess, -goal.excess] if goal.relation == "==" else branches(goal.excess)
            for goal in goals
        ]
        self._surrogate = lru_cache(_KEPT_EVALUATIONS)(
            lambda key: responses.surrogate(np.frombuffer(key))
        )
        self.is_dear = responses.seconds > defaults.CHEAP_SECONDS
        self.is_small = self.size <= defaults.MAX_DIFFERENCED_COORDINATES and not self.is_dear
        self._check_affordable()
        self.samples = self._sample()
        centre = self._unscaled(self.series(self.samples[0]).values, np)
        self.owners = np.repeat(np.arange(len(goals)), list(map(len, centre)))
        self.slacks = np.array(list(map(self._slack, goals)))
        self.spreads = np.fmax(list(map(self._spread, goals)), defaults.SLACK_SPREADS * self.slacks)

    def _check_affordable(self) -> None:
        responses = self.responses
        slopes = self.size if responses.is_over_time or responses.has_thresholds else 1
        if responses.seconds * slopes > defaults.MAX_GRADIENT_SECONDS:
            raise InputError(
                f"Searching {self.size} coordinates would take too long, since the goals need the "
                f"whole field at {len(responses.times)} times. Use a mean or a value at a point, "
                "as in maximum(mean(e, REGION), t); or name a few times, as in at(e, t=...); or "
                "hold some inputs with --set."
            )

    def _sample(self) -> np.ndarray:
        rng = np.random.default_rng(self.seed)
        count = defaults.DEAR_SAMPLES if self.is_dear else defaults.SAMPLES
        unit = scipy.stats.qmc.Sobol(self.size, seed=rng).random(count)
        samples = self.bounds[0] + unit * (self.bounds[1] - self.bounds[0])
        for entries, _ in self.balls:
            samples[:, entries] = scipy.stats.norm.ppf(unit[:, entries])
        samples[0] = 0
        return np.array(list(map(self.inside, samples)))

    def inside(self, vector: np.ndarray) -> np.ndarray:
        """Return the nearest vector of the family. An entry all but at an end is put on it."""
        vector = np.clip(vector, *self.bounds)
        for end in self.bounds:
            vector = np.where(np.abs(vector - end) < 1e-10, end, vector)
        for entries, radius in self.balls:
            vector[entries] /= max(1, np.linalg.norm(vector[entries]) / radius)
        return np.asarray(vector)

    def _spread(self, goal: Goal) -> float:
        values = np.array([self.series(each).value(goal.value) for each in self.samples])
        if not len(values := values[np.isfinite(values)]):
            raise InputError(f"'{goal.text}' is not a finite number for any input that was tried.")
        # A pole, as in 1/x, would make the deviation vast. Rounding is no spread at all.
        deviation, quartiles = values.std(), np.ptp(np.percentile(values, [25, 75]))
        spread = quartiles if deviation > 3 * quartiles > 1e-6 * deviation else deviation
        size = np.abs(np.median(values))
        return float(spread if spread > 1e-9 * size else size or 1)

    def _slack(self, goal: Goal) -> float:
        """Return the rounding of a value whose best is its limit, and is met by many inputs.

        So it is with `minimum(u) >= 0`, where a wall holds u at 0. No input has room inside that
        limit, and without a slack, rounding would decide which are feasible.
        """
        if goal.relation not in ("<=", ">=") or self.responses.has_thresholds:  # those are exact
            return 0.0
        slack = defaults.ROUNDING * (abs(goal.limit) or self._field_size(goal))
        excesses = np.array([self.series(each).value(goal.excess) for each in self.samples])
        return slack if (excesses <= slack).sum() > 1 and not (excesses < -slack).any() else 0.0

    def _field_size(self, goal: Goal) -> float:
        """Return the size of the field of which a goal is an extreme or a value, or else 0."""
        readings, problem = self.responses.readings, self.responses.problem
        outputs = readings.numbers | readings.added
        whole = goal.value.xreplace({symbol(name): each for name, each in outputs.items()})
        if len(found := whole.atoms(Reduction)) == 1 and not isinstance(one := found.pop(), Total):
            for index, field in enumerate(map(problem.field_function, problem.fields)):
                if one.args[0] in (field, -field) and whole.as_coeff_Mul()[0] in (1, -1):
                    scales = self.responses.model.operator.scales
                    return abs(scales.shifts[index]) + scales.magnitudes[index]
        return 0.0

    def series(self, vector: np.ndarray, correction: Correction | None = None) -> Series:
        """Return the surrogate's readings, with any correction."""
        series = self._surrogate(np.asarray(vector, float).tobytes())
        if correction is None or not correction.readings:
            return series
        return replace(series, values=correction.applied(dict(series.values), vector))

    def _unscaled(self, values: Any, xp: Any) -> list[Any]:
        evaluate = SeriesEvaluator(values, self.responses.times, xp)
        return [xp.hstack([xp.ravel(evaluate(b)) for b in each]) for each in self._branches]

    def rows(self, vector: np.ndarray, correction: Correction) -> np.ndarray:
        """Return (rows,). One that is not finite is vast, so that a search backs away from it."""
        rows = np.hstack(self._unscaled(self.series(vector, correction).values, np))
        rows = (rows + (correction.goals - self.slacks)[self.owners]) / self.spreads[self.owners]
        return np.where(np.isfinite(rows), rows, 1e10)

    def excesses(self, vector: np.ndarray, correction: Correction) -> np.ndarray:
        """Return (goals,): the largest row of each."""
        firsts = np.searchsorted(self.owners, np.arange(len(self.goals)))
        return np.asarray(np.maximum.reduceat(self.rows(vector, correction), firsts))

    def excesses_of(self, series: Series) -> np.ndarray:
        """Return (goals,): the same for a solve."""
        excesses = ([series.value(goal.excess) for goal in self.goals] - self.slacks) / self.spreads
        excesses = np.where(self.is_equality, np.abs(excesses), excesses)
        return np.where(np.isfinite(excesses), excesses, 1e10)

    @cached_property
    def is_equality(self) -> np.ndarray:
        """(goals,): whether each is one."""
        return np.array([goal.relation == "==" for goal in self.goals])

    def jacobian(self, vector: np.ndarray, correction: Correction) -> np.ndarray:
        """Return the rows' slopes, (rows, size)."""
        has_thresholds = self.responses.has_thresholds
        if self.size > defaults.MAX_DIFFERENCED_COORDINATES and not has_thresholds:
            with jax.enable_x64(True):
                slopes = np.asarray(self._differentiated(vector, correction))
            if np.isfinite(slopes).all():
                return np.asarray(slopes / self.spreads[self.owners, None])
        step = defaults.THRESHOLD_STEP if has_thresholds else defaults.DIFFERENCE_STEP
        columns = []
        for unit in np.eye(self.size):
            inwards = -unit if vector @ unit > 0 else unit
            ahead = vector + step * inwards
            behind = np.clip(vector - step * inwards, *self.bounds) if has_thresholds else vector
            change = self.rows(ahead, correction) - self.rows(behind, correction)
            columns.append(change / ((ahead - behind) @ unit))
        return np.transpose(columns)

    @cached_property
    def _differentiated(self) -> Callable[[np.ndarray, Correction], Any]:
        def rows(vector: Any, correction: Correction) -> Any:
            values = correction.applied(self.responses.traced(vector), vector)
            return jnp.hstack(self._unscaled(values, jnp))

        return jax.jit((jax.jacrev if len(self.owners) < self.size else jax.jacfwd)(rows))

    def correction(self, vectors: Sequence[np.ndarray], solves: Sequence[Series]) -> Correction:
        """Return what makes the surrogate agree with solves: at one vector, and any beside it."""
        times, readings = self.responses.times, {}
        own = [solved[np.isin(solved.times, times)] for solved in solves]
        steps = np.array(vectors)[1:] - vectors[0]
        for name in self.responses.used:
            pairs = zip(vectors, own, strict=True)
            gaps = np.array([s.values[name] - self.series(v).values[name] for v, s in pairs])
            gaps = np.where(np.isfinite(gaps), gaps, 0)
            slopes = np.linalg.pinv(steps) @ (gaps[1:] - gaps[0]) if len(steps) else None
            readings[name] = gaps[0], slopes
        left = (self.excesses_of(solves[0]) - self.excesses_of(own[0])) * self.spreads
        return Correction(vectors[0], readings, left * ~self.is_equality)
