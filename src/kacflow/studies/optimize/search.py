"""Minimising on the surrogate: by SLSQP from several starts, and by evolution across thresholds."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.spatial

from kacflow.defaults import optimize as defaults
from kacflow.studies.optimize.landscape import Correction, Landscape


@dataclass(frozen=True, eq=False)
class Aim:
    """To minimise the largest weighted distance of some goals' excesses from their origins.

    That is one objective, or a point of a front, or the worst violation. Each array is (goals,), in
    spreads.

    Attributes:
        weights: 0 for a goal that is not minimised.
        origins: From where each is measured.
        caps: The largest excess that each may have: infinite, unless it is held.
    """

    weights: np.ndarray
    origins: np.ndarray
    caps: np.ndarray

    @classmethod
    def of(cls, landscape: Landscape, objective: int) -> "Aim":
        """Return the aim of one objective, under all the constraints."""
        caps = np.array([np.inf if goal.is_objective else 0 for goal in landscape.goals])
        return cls(np.eye(len(caps))[objective], np.zeros(len(caps)), caps)

    @property
    def nearest(self) -> "Aim":
        """The aim of coming as near as possible to all the caps."""
        is_held = np.isfinite(self.caps)
        return Aim(1.0 * is_held, np.where(is_held, self.caps, 0), np.full_like(self.caps, np.inf))

    def merit(self, excesses: np.ndarray) -> float:
        """Return what is minimised."""
        return float((self.weights * (excesses - self.origins))[self.weights > 0].max())

    def violation(self, excesses: np.ndarray) -> float:
        """Return how far the worst goal is over its cap, or 0."""
        return float((excesses - self.caps).max(initial=0))


class Optimum(NamedTuple):
    """Where a search ended, and its `Aim.merit` and `Aim.violation` there."""

    vector: np.ndarray
    merit: float
    violation: float

    @property
    def is_feasible(self) -> bool:
        """Whether the caps hold, to rounding."""
        return self.violation <= defaults.FEASIBLE

    def ties(self, other: "Optimum", within: float = defaults.TIE) -> bool:
        """Return whether another is as good, or if they are not feasible as near."""
        if self.is_feasible != other.is_feasible:
            return False
        gap = self.merit - other.merit if self.is_feasible else self.violation - other.violation
        return abs(gap) <= within


def best_of(optima: Sequence[Optimum]) -> Optimum:
    """Return the best that is feasible, or else the nearest. Of those that tie, the first."""
    if not (feasible := [each for each in optima if each.is_feasible]):
        return min(optima, key=lambda each: each.violation)
    least = min(each.merit for each in feasible)
    return next(each for each in feasible if each.merit <= least + defaults.TIE)


class _EndedError(Exception):
    """Stops SLSQP at a vector. Older releases of SciPy let no callback do that."""


@dataclass(frozen=True, eq=False)
class Search:
    """One aim on the corrected surrogate. A correction with slopes is followed only so far."""

    landscape: Landscape
    aim: Aim
    correction: Correction

    def assess(self, vector: np.ndarray) -> Optimum:
        """Return how good a vector is."""
        excesses = self.landscape.excesses(vector, self.correction)
        return Optimum(vector, self.aim.merit(excesses), self.aim.violation(excesses))

    def ranked_samples(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples from best to worst, and whether each beats all its neighbours."""
        samples = self.landscape.samples
        scores = [
            each.merit + defaults.VIOLATION_WEIGHT * each.violation
            for each in map(self.assess, samples)
        ]
        ranked = samples[np.argsort(scores, kind="stable")]
        count = min(2 * self.landscape.size + 2, len(ranked) // 8)
        neighbours = scipy.spatial.KDTree(ranked).query(ranked, count + 1)[1]
        return ranked, neighbours.min(axis=1) == np.arange(len(ranked))

    def starts(self) -> np.ndarray:
        """Return the centre, then the best sample of each basin, and then the best of the rest."""
        ranked, is_lowest = self.ranked_samples()
        ranked = np.vstack([ranked[is_lowest], ranked[~is_lowest]])
        ordered = np.vstack([self.landscape.samples[0], ranked[ranked.any(axis=1)]])
        return ordered[: defaults.STARTS if self.landscape.is_small else defaults.FEW_STARTS]

    def run(self, starts: Sequence[np.ndarray] | np.ndarray) -> list[Optimum]:
        """Return the optimum from each start. If none is feasible, the nearest from each."""
        optima = self._from_each(starts)
        if best_of(optima).is_feasible:
            return optima
        nearest = replace(self, aim=self.aim.nearest)._from_each(starts)
        optima = [self.assess(each.vector) for each in nearest]
        if (best := best_of(optima)).is_feasible:
            optima += self._from_each([best.vector])
        return optima

    def _from_each(self, starts: Sequence[np.ndarray] | np.ndarray) -> list[Optimum]:
        optima = list[Optimum]()
        for start in starts:
            optima.append(self.descend(np.clip(start, *self._bounds), optima))
        if self.landscape.responses.has_thresholds:
            optima.append(self._evolve([each.vector for each in optima]))
        return optima

    @cached_property
    def _bounds(self) -> np.ndarray:
        radius = defaults.TRUST_RADIUS if self.correction.has_slopes else np.inf
        reach = self.correction.centre + np.array([[-radius], [radius]])
        return np.asarray(np.clip(reach, *self.landscape.bounds))

    def descend(self, start: np.ndarray, known: Sequence[Optimum] = ()) -> Optimum:
        """Minimise from one start. It ends early beside an optimum that is known, or at a kink."""
        path, size = [self.assess(start)], self.landscape.size

        def watch(x: np.ndarray) -> None:
            path.append(self.assess(np.clip(x[:size], *self._bounds)))
            for other in known:
                if np.abs(other.vector - x[:size]).max() < defaults.SAME_OPTIMUM:
                    raise _EndedError(other.vector)
            recent = [each[1:] for each in path[-defaults.STALLED_ITERATIONS :]]
            # A sum of squares may end far below its spread.
            least = defaults.TIE * np.clip(abs(path[-1].merit), defaults.AGREEMENT, 1)
            if len(path) > len(recent) and np.ptp(recent, axis=0).max() < least:
                raise _EndedError(self.landscape.inside(path[-1].vector))

        iterations = defaults.ITERATIONS + defaults.ITERATIONS_PER_COORDINATE * size
        options = {"options": {"maxiter": iterations, "ftol": defaults.SEARCH_TOLERANCE}}
        try:
            vector = self._minimise(start, defaults.OBJECTIVE_FACTOR, options | {"callback": watch})
        except _EndedError as ended:
            (vector,) = ended.args
        if not (end := self.assess(vector)).is_feasible:  # it may have stopped just outside
            distance = (lambda x: (x - vector) @ (x - vector) / 2, lambda x: x - vector)
            options["options"]["maxiter"] = defaults.RESTORING_ITERATIONS
            end = best_of([end, self.assess(self._slsqp(*distance, vector, options))])
        return best_of([end, path[0]])

    def approach(self, start: np.ndarray, iterations: int, scale: float) -> np.ndarray:
        """Take a few steps towards an optimum or the caps, to gain about `scale` spreads."""
        search = self
        if self.assess(start).violation > defaults.CLEAR_GAPS * scale:
            search = replace(self, aim=self.aim.nearest)
        options = {"options": {"maxiter": iterations, "ftol": defaults.POLISH_TOLERANCE}}
        return search._minimise(start, 1 / scale, options)

    def _minimise(self, start: np.ndarray, factor: float, options: dict) -> np.ndarray:
        """Run SLSQP on the merit times a factor. If it has several rows, a variable bounds them."""
        owners, level = self.landscape.owners, self.assess(start).merit
        weights, origins = self.aim.weights[owners], self.aim.origins[owners]
        top = np.flatnonzero(weights)

        def distances(x: np.ndarray) -> np.ndarray:
            return np.asarray(factor * ((weights * (self._rows(x) - origins))[top] - level))

        def slopes(x: np.ndarray) -> np.ndarray:
            return np.asarray(factor * weights[top, None] * self._jacobian(x)[top])

        if len(top) == 1:
            return self._slsqp(lambda x: distances(x)[0], lambda x: slopes(x)[0], start, options)
        last = np.eye(len(start) + 1)[-1]
        below = {
            "type": "ineq",
            "fun": lambda x: x[-1] - distances(x),
            "jac": lambda x: last - slopes(x),
        }
        return self._slsqp(lambda x: x[-1], lambda x: last, np.append(start, 0), options, below)

    def _slsqp(
        self, function: Callable, slope: Callable, start: np.ndarray, options: dict, *more: dict
    ) -> np.ndarray:
        size = self.landscape.size
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Values in x were outside bounds")
            result = scipy.optimize.minimize(
                function,
                start,
                jac=slope,
                method="SLSQP",
                bounds=[*self._bounds.T, *[(None, None)] * (len(start) - size)],
                constraints=[*self._constraints, *more],
                **options,
            )
        return self.landscape.inside((result.x if np.isfinite(result.x).all() else start)[:size])

    @cached_property
    def _constraints(self) -> list[dict]:
        landscape, owners = self.landscape, self.landscape.owners
        caps, is_equality = self.aim.caps[owners], landscape.is_equality[owners]
        is_first = np.diff(owners, prepend=-1) > 0
        kinds = {"ineq": ~is_equality, "eq": is_equality & is_first}
        constraints = [
            {
                "type": kind,
                "fun": lambda x, rows: caps[rows] - self._rows(x)[rows],
                "jac": lambda x, rows: -self._jacobian(x)[rows],
                "args": (np.flatnonzero(chosen & np.isfinite(caps)),),
            }
            for kind, chosen in kinds.items()
            if np.isfinite(caps[chosen]).any()
        ]
        return constraints + [
            {"type": "ineq", "fun": _room_in_ball, "jac": _slope_of_room, "args": ball}
            for ball in landscape.balls
        ]

    def _rows(self, x: np.ndarray) -> np.ndarray:
        return self._kept[0](np.clip(x[: self.landscape.size], *self._bounds).tobytes())

    def _jacobian(self, x: np.ndarray) -> np.ndarray:
        size = self.landscape.size
        slopes = self._kept[1](np.clip(x[:size], *self._bounds).tobytes())
        return np.pad(slopes, [(0, 0), (0, len(x) - size)])

    @cached_property
    def _kept(self) -> list[Callable[[bytes], np.ndarray]]:
        """The rows and their slopes. The objective and each constraint ask at the same vector."""
        return [
            lru_cache(2)(lambda key, of=of: of(np.frombuffer(key), self.correction))
            for of in (self.landscape.rows, self.landscape.jacobian)
        ]

    def _evolve(self, known: list[np.ndarray]) -> Optimum:
        """Search with no slopes, from these vectors and the best samples."""
        landscape, aim = self.landscape, self.aim
        population = np.vstack([*known, *self.ranked_samples()[0]])[: defaults.POPULATION]
        is_held = np.isfinite(aim.caps)
        caps = (aim.caps + defaults.EVOLVED_EQUALITY * landscape.is_equality)[is_held]

        def held(vector: np.ndarray) -> np.ndarray:
            return np.asarray(
                landscape.excesses(landscape.inside(vector), self.correction)[is_held]
            )

        result = scipy.optimize.differential_evolution(
            lambda vector: self.assess(landscape.inside(vector)).merit,
            self._bounds.T,
            maxiter=defaults.GENERATIONS,
            tol=0,
            atol=defaults.AGREEMENT,
            seed=landscape.seed,
            polish=False,
            init=np.clip(population, *self._bounds),
            constraints=[scipy.optimize.NonlinearConstraint(held, -np.inf, caps)] * bool(len(caps)),
        )
        return self.descend(landscape.inside(result.x))


def _room_in_ball(x: np.ndarray, entries: slice, radius: float) -> float:
    return float(1 - x[entries] @ x[entries] / radius**2)


def _slope_of_room(x: np.ndarray, entries: slice, radius: float) -> np.ndarray:
    slope = np.zeros_like(x)
    slope[entries] = -2 * x[entries] / radius**2
    return slope
