"""Draws from the posterior, by randomise-then-optimise with importance weights.

The whitened misfit and the vector, stacked, are standard normal under the posterior. A `Chart`
projects them on the tangent plane at one fit. A draw is the vector whose projection is a random
normal one, which SciPy's root finder gives, so it stays on a ridge however thin or curved that is.
Its density is known, so weights make the draws exact (Bardsley, Solonen, Haario and Laine, 2014).
A Markov chain would need a hundred times the evaluations to travel along such a ridge.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special

from kacflow.defaults import fit as defaults
from kacflow.studies.fit.compiled import Compiled
from kacflow.studies.fit.likelihood import Linearisation


@dataclass(frozen=True, eq=False)
class Posterior:
    """Equally likely standard normal vectors (draws, size). Some are repeats.

    Attributes:
        vectors: The draws.
        effective: How many independent draws they are worth.
        is_exact: Whether their weights were kept. If not, the posterior is only approximate.
    """

    vectors: np.ndarray
    effective: float
    is_exact: bool


@dataclass(frozen=True, eq=False)
class Chart:
    """The projection at one fit, in the directions that the readings inform."""

    model: Compiled
    fit: Linearisation

    @cached_property
    def _parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The projection's matrices for the readings and the vector, and its linear inverse."""
        left, sizes, right = self.fit.informed
        lengths = np.hypot(1, sizes)[:, None]
        of_readings = self.fit.likelihood.projector(left) * sizes[:, None] / lengths
        return of_readings, right / lengths, right * lengths

    def project(self, vector: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the projection (k,) of a vector and its misfit."""
        of_readings, of_vector, _ = self._parts
        return np.asarray(
            of_readings @ (predicted - self.fit.likelihood.values) + of_vector @ vector
        )

    def distance(self, vector: np.ndarray) -> float:
        """Return how far a vector is from the fit, in deviations of the linearised posterior."""
        step = vector - self.fit.vector
        _, sizes, right = self.fit.informed
        return float(np.hypot(np.linalg.norm(step), np.linalg.norm(sizes * (right @ step))))

    def guess(self, normal: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return the vector that has this projection if the model is linear.

        In the directions that are not informed, it is `normal`.
        """
        fit, right = self.fit, self.fit.informed[2]
        moved = (target - self.project(fit.vector, fit.predicted)) @ self._parts[1]
        return np.asarray(normal + (right @ (fit.vector - normal)) @ right + moved)

    def slopes(self, vector: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return (k, k): the projection's Jacobian, which is the identity at the fit."""
        of_readings, steps, _ = self._parts
        return np.asarray(
            of_readings @ self.model.slopes(vector, predicted, steps) + steps @ steps.T
        )

    def solve(self, guess: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the vector with this projection and its readings, or None if there is none."""
        steps, latest = self._parts[1], dict[str, Any]()
        # From here the finder's first trust region is wide, as it is in proportion to its start.
        origin = np.full(len(target), defaults.ROOT_REACH)

        def gap(point: np.ndarray) -> np.ndarray:
            if latest.get("point") != point.tobytes():
                vector = guess + (point - origin) @ steps
                predicted = self.model(vector)
                missed = np.nan_to_num(self.project(vector, predicted) - target, nan=1e12)
                if np.abs(missed).max(initial=0) < defaults.ROOT_TOLERANCE:
                    raise StopIteration(vector, predicted)
                latest.update(point=point.tobytes(), at=(vector, predicted), missed=missed)
            return np.array(latest["missed"])

        def jacobian(point: np.ndarray) -> np.ndarray:
            if (point == origin).all() and np.abs(gap(point)).max() < defaults.NEARLY_LINEAR:
                return np.eye(len(point))
            if latest.get("sloped") != point.tobytes():
                gap(point)
                latest.update(sloped=point.tobytes(), slopes=self.slopes(*latest["at"]))
            return np.array(latest["slopes"])

        try:
            gap(origin)
            options = {"maxfev": defaults.ROOT_STEPS, "diag": np.ones(len(target))}
            scipy.optimize.root(gap, origin, jac=jacobian, options=options)
        except StopIteration as found:
            return found.args[0], found.args[1]
        return None

    def draw(self, normal: np.ndarray, is_linear: bool, is_weighed: bool) -> tuple[Any, float]:
        """Return the draw that a standard normal vector gives, and its weight's logarithm."""
        _, sizes, right = self.fit.informed
        target = right @ normal
        guess = self.guess(normal, target)
        found = (guess, self.model(guess)) if is_linear else self.solve(guess, target)
        if found is None or not np.isfinite(found[1]).all():
            return guess, -np.inf
        if not is_weighed:
            return found[0], self.fit.log_evidence
        misfit, volume = self.fit.likelihood.misfit(found[1]), np.log(np.hypot(1, sizes)).sum()
        if not is_linear:
            target = self.project(*found)
            volume += np.linalg.slogdet(self.slopes(*found))[1] if len(sizes) else 0
        squares = misfit @ misfit + np.sum((right @ found[0]) ** 2) - target @ target
        return found[0], -squares / 2 - volume

    def reaches(self, other: Linearisation) -> bool:
        """Return whether its draws can lie at another fit, and are not far too few there."""
        target = self.project(other.vector, other.predicted)
        found = self.solve(self.guess(other.vector, target), target)
        if found is None or Chart(self.model, other).distance(found[0]) > defaults.SAME_FIT:
            return False
        # The cosine of the angle by which the posterior has turned, in each direction.
        ours, theirs = (
            np.linalg.qr(np.vstack([fit.whitened, np.eye(len(fit.vector))]))[0]
            for fit in (self.fit, other)
        )
        return bool(np.linalg.svd(ours.T @ theirs, compute_uv=False).min() > defaults.MIN_COSINE)


def sample(
    model: Compiled, fits: list[Linearisation], count: int, rng: np.random.Generator
) -> Posterior:
    """Return `count` draws, worth over half as many independent ones if that is affordable.

    The `fits` are the best one, and then others that may lie at other modes or along a ridge.
    """
    charts, best = _charts(model, fits), fits[0]
    shares = scipy.special.softmax([chart.fit.log_evidence for chart in charts])
    shares = (shares + defaults.EVEN_SHARE / len(charts)) / (1 + defaults.EVEN_SHARE)
    budget = defaults.SAMPLING_SECONDS * count / defaults.DRAWS

    def batch(size: int, is_linear: bool, is_weighed: bool) -> list[tuple[Any, float]]:
        """Each chart keeps the draws that are nearer to it than to any other."""
        draws = []
        halves = rng.standard_normal((size // 2, len(best.vector)))
        for normal, index in zip(
            np.vstack([halves, -halves]), _chosen(shares, size, rng), strict=True
        ):
            vector, weight = charts[index].draw(normal, is_linear, is_weighed)
            is_own = len(charts) == 1 or index == np.argmin([c.distance(vector) for c in charts])
            draws.append((vector, weight - np.log(shares[index]) if is_own else -np.inf))
        return draws

    draws = batch(defaults.PILOT_DRAWS, True, True)
    is_linear = _effective(_weights(draws)) > defaults.LINEAR_EFFICIENCY * len(draws)
    each = (len(best.informed[1]) + defaults.STEPS_TO_A_ROOT) * model.seconds_each
    is_weighed = is_linear or each * defaults.MIN_WEIGHED_DRAWS < budget
    draws, end = draws * is_linear, model.seconds + budget
    while len(draws) < defaults.MAX_TRIES * count:
        draws += batch(defaults.BATCH_DRAWS, is_linear, is_weighed)
        is_enough = _effective(_weights(draws)) > defaults.EFFICIENCY * count
        if is_enough or (model.seconds > end and len(draws) >= defaults.PILOT_DRAWS):
            break
    return _resampled(draws, best, count, is_weighed, rng)


def _charts(model: Compiled, fits: list[Linearisation]) -> list[Chart]:
    """Return a chart at the best fit, and at each likely one that no earlier chart reaches."""
    charts = [Chart(model, fits[0])]
    for fit in fits[1:]:
        is_likely = fit.log_evidence > fits[0].log_evidence - defaults.NEGLIGIBLE_EVIDENCE
        if is_likely and not any(chart.reaches(fit) for chart in charts):
            charts.append(Chart(model, fit))
    return charts


def _weights(draws: list[tuple[Any, float]], power: float = 1.0) -> np.ndarray:
    logarithms = np.array([weight for _, weight in draws])
    if not (is_finite := np.isfinite(logarithms)).any():
        return np.zeros(len(draws))
    return np.asarray(scipy.special.softmax(np.where(is_finite, power * logarithms, -np.inf)))


def _effective(weights: np.ndarray) -> float:
    return float(weights.any() and 1 / np.sum(weights**2))


def _chosen(shares: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return indices in a random order, each as nearly in its share as can be."""
    places = (rng.random() + np.arange(count)) / count
    return np.searchsorted(np.cumsum(shares)[:-1], rng.permutation(places))


def _resampled(
    draws: list[tuple[Any, float]],
    best: Linearisation,
    count: int,
    is_exact: bool,
    rng: np.random.Generator,
) -> Posterior:
    """Make the draws equally likely. Weights that would leave too few of them are flattened."""
    for power in 0.5 ** np.arange(8):
        if (effective := _effective(weights := _weights(draws, power))) >= defaults.MIN_EFFECTIVE:
            vectors = np.array([vector for vector, _ in draws])[_chosen(weights, count, rng)]
            return Posterior(vectors, min(effective, count), is_exact and power == 1)
    return Posterior(best.spread(rng.standard_normal((count, len(best.vector)))), count, False)
