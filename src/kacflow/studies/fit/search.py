"""Finding the best fits from several starts, and the noise and the error that go with them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.optimize

from kacflow.defaults import fit as defaults
from kacflow.errors import InputError
from kacflow.studies.fit.compiled import Compiled
from kacflow.studies.fit.forward import Forward
from kacflow.studies.fit.likelihood import Likelihood, Linearisation, Noise
from kacflow.studies.fit.readings import Readings
from kacflow.studies.fit.surrogate_error import (
    StatedErrors,
    error_covariance,
    stated_errors,
    typical_errors,
    usual_slack,
)


@dataclass(frozen=True, eq=False)
class Search:
    """What the search found, under the likelihood that the posterior is to have.

    Attributes:
        best: The most probable vector.
        others: Fits from other starts, the likeliest first. They lie at other modes, or elsewhere
            along a ridge.
        noise: That of the readings.
        errors: The surrogate's, near the best fit.
        strict: The best fit if each noise that is given is believed, however large the misfit.
    """

    best: Linearisation
    others: list[Linearisation]
    noise: Noise
    errors: StatedErrors
    strict: Linearisation

    def nearest(self, readings: Readings) -> "Search":
        """Return what to show if nothing fits: the strict fit, beside the noise that was given."""
        given = readings.given_noise
        noise = replace(self.noise, std=np.where(np.isnan(given), self.noise.std, given))
        return replace(self, best=self.strict, noise=noise)


def search(forward: Forward, readings: Readings, rng: np.random.Generator, effort: int) -> Search:
    """Search the family. `effort` multiplies the number of starts.

    Raises:
        InputError: If a sensor lies outside every shape.
    """
    usual_slack(forward)  # now, while the model compiles on another thread
    model, (vectors, predicted) = forward.readings, _survey(forward, effort)
    if not (is_inside := np.isfinite(predicted)).all(axis=1).any():
        worst = np.arange(len(readings.values)) == is_inside.mean(axis=0).argmin()
        place = zip(
            axes := readings.problem.domain.axes, readings.along(axes)[worst][0], strict=True
        )
        raise InputError(
            f"The surrogate has no {readings.names_in(worst)} at "
            f"{', '.join(f'{axis} = {value:g}' for axis, value in place)} for any input that was "
            "tried. Is that sensor outside the shape?"
        )
    vectors, predicted = (each[is_inside.all(axis=1)] for each in (vectors, predicted))
    variances = np.bincount(readings.groups, predicted.var(axis=0)) / np.bincount(readings.groups)
    spread = np.sqrt(variances)[readings.groups] + 1e-9 * np.abs(readings.values).max() + 1e-150
    # A loose likelihood has fewer local minima, and no ridge too narrow to follow.
    errors, given = typical_errors(forward), readings.given_noise
    loose = Likelihood(readings.values, np.fmax(np.hypot(given, errors), defaults.LOOSE * spread))
    starts = _starts(
        forward, vectors, np.sum(((predicted - readings.values) / loose.std) ** 2, axis=1), effort
    )
    fits = _ranked([descend(model, loose, start, start) for start in starts])
    floor = defaults.NOISE_FLOOR * spread

    def independent(std: np.ndarray, share: float = defaults.FIRST_ERROR_SHARE) -> Likelihood:
        return Likelihood(readings.values, np.hypot(std, share * errors) + floor)

    first = _settle(model, readings, descend(model, loose, fits[0].vector), errors, independent)
    # The other fits must not gather where the surrogate's error happens to suit the readings.
    wary = independent(first.likelihood.std, defaults.FIRST_ERROR_SHARE * np.sqrt(len(errors)))
    fits = [descend(model, wary, fit.vector, fit.vector, defaults.REFIT_STEPS) for fit in fits]
    rival = _ranked([replace(fit, likelihood=first.likelihood) for fit in fits])[0]
    if rival.log_evidence > first.log_evidence + defaults.BETTER_EVIDENCE:
        first = descend(model, first.likelihood, rival.vector)
        first = _settle(model, readings, first, errors, independent)

    nearby = first.spread(rng.standard_normal((defaults.ERROR_DRAWS, len(first.vector))))
    stated = stated_errors(forward, nearby)
    rivals = np.column_stack([fit.predicted - first.predicted for fit in fits])
    factor, rest = error_covariance(readings, stated.likely, first.jacobian, rivals)

    def correlated(std: np.ndarray) -> Likelihood:
        return Likelihood(readings.values, np.sqrt(std**2 + rest) + floor, factor)

    noise = Noise.estimate(readings, first, stated.readings)
    best = strict = descend(model, correlated(noise.widened), first.vector)
    if (is_doubted := ~noise.is_given & ~np.isnan(given)).any():
        believed = correlated(np.where(is_doubted, given, noise.widened))
        strict = descend(model, believed, best.vector)
    others = _ranked([replace(fit, likelihood=best.likelihood) for fit in fits])
    return Search(best, others, noise, stated, strict)


@lru_cache(maxsize=1)
def _survey(forward: Forward, effort: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the family's centre and some of its vectors, and what the sensors would read."""
    affordable = defaults.SURVEY_SECONDS / forward.readings.seconds_each
    count = effort * int(np.clip(affordable, *defaults.SURVEY_DRAWS))
    vectors = np.random.default_rng(0).standard_normal((count, forward.coordinates.size))
    vectors[0] = 0
    return vectors, forward.readings.each(vectors)


def _affordable_starts(forward: Forward) -> float:
    each = defaults.STEPS_FROM_A_START * (forward.coordinates.size + 1)
    return defaults.SEARCH_SECONDS / (each * forward.readings.seconds_each)


def is_cheap(forward: Forward) -> bool:
    """Return whether a search has all the starts that it wants."""
    return _affordable_starts(forward) >= defaults.MAX_STARTS


def _starts(forward: Forward, vectors: np.ndarray, costs: np.ndarray, effort: int) -> np.ndarray:
    """Return as many as are affordable: the best of the survey, and a few that are not chosen."""
    count = effort * int(np.clip(_affordable_starts(forward), 1, defaults.MAX_STARTS))
    rows = [*np.argsort(costs)[: count - count // 4], *range(min(count // 4, len(costs)))]
    return vectors[list(dict.fromkeys(rows))]


def _ranked(fits: list[Linearisation]) -> list[Linearisation]:
    return sorted(fits, key=lambda fit: -fit.log_evidence)


def _settle(
    model: Compiled,
    readings: Readings,
    fit: Linearisation,
    errors: np.ndarray,
    likelihood_of: Callable[[np.ndarray], Likelihood],
) -> Linearisation:
    """Estimate the noise and fit again in turn, until neither changes."""
    # A loose fit's misfit says nothing against a noise that is given.
    std, given = Noise.estimate(readings, fit, errors).std, readings.given_noise
    likelihood = likelihood_of(np.where(np.isnan(given), std, given))
    for _ in range(defaults.NOISE_ROUNDS):
        fit = descend(model, likelihood, fit.vector)
        likelihood = likelihood_of(Noise.estimate(readings, fit, errors).std)
        if np.allclose(likelihood.std, fit.likelihood.std, defaults.NOISE_RTOL, 0):
            break
    return fit


def descend(
    model: Compiled,
    likelihood: Likelihood,
    start: np.ndarray,
    centre: np.ndarray | float = 0.0,
    steps: int = defaults.MAX_STEPS,
) -> Linearisation:
    """Minimise the misfit and the distance from `centre`, by SciPy's least squares."""
    identity, latest = np.eye(len(start)), dict[str, Any]()

    def residuals(step: np.ndarray) -> np.ndarray:
        latest["predicted"] = model(start + step)
        return np.append(likelihood.misfit(latest["predicted"]), start + step - centre)

    def jacobian(step: np.ndarray) -> np.ndarray:
        vector, predicted = start + step, latest["predicted"]
        slopes = model.slopes(vector, predicted, identity)
        latest["fit"] = Linearisation(likelihood, vector, predicted, slopes)
        return np.vstack([latest["fit"].whitened, identity])

    tolerance = defaults.COST_TOLERANCE / (len(likelihood.values) + len(start))
    scipy.optimize.least_squares(residuals, 0 * start, jacobian, ftol=tolerance, max_nfev=steps)
    fit: Linearisation = latest["fit"]
    return fit
