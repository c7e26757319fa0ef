"""The surrogate's error at the readings, as a Gaussian that many readings do not average away.

`predict` states its size alone. Of its variance for each quantity, one share varies smoothly in
space and time. The other looks just like a change in the inputs, so no readings can reveal it.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import scipy.linalg
from scipy.spatial.distance import cdist

from kacflow.api.solution import Solution
from kacflow.defaults import fit as defaults
from kacflow.problem.families import Normal, Uniform
from kacflow.studies.fit.forward import Forward
from kacflow.studies.fit.readings import Readings


@dataclass(frozen=True)
class StatedErrors:
    """What `predict` says of some inputs, in the units of each result.

    Attributes:
        readings: (readings,), a bound on the error at each.
        likely: (readings,), its root mean square, which is less by the bound's usual slack.
        outputs: (outputs, times), those of `Forward.outputs`.
        trusted: The share of the inputs that are like the family.
    """

    readings: np.ndarray
    likely: np.ndarray
    outputs: np.ndarray
    trusted: float


def typical_errors(forward: Forward) -> np.ndarray:
    """Return (readings,): the errors of the whole run, which serve until the inputs are found."""
    errors = forward.model.result["error"]
    typical = np.array([errors[name] or 0.0 for name in forward.quantities])
    return defaults.STATED_OVER_TYPICAL * typical


def stated_errors(forward: Forward, normals: np.ndarray) -> StatedErrors:
    """Return the root mean square of the errors that are stated for these vectors (N, size)."""
    layout, answer = forward.layout, _predict(forward, normals)

    def at_times(values: np.ndarray, wanted: np.ndarray | None) -> np.ndarray:
        return values if wanted is None else np.interp(wanted, answer["t"], values)

    bounds, weights = np.zeros((2, len(forward.quantities)))
    predicted = np.nan_to_num(forward.readings(normals[0]))
    for name in set(forward.quantities):
        rows = forward.quantities == name
        when = None if layout.times is None else layout.times[layout.indices[1, rows]]
        bounds[rows] = at_times(_rms_error(forward, answer, name), when)
        weights[rows] = usual_slack(forward)[name]
        is_field = answer[name].ndim > answer[f"{name}_error"].ndim
        if is_field and not forward.model.problem.domain.is_hypercube:
            # An error is a mean over space, and is larger where the solution stands out.
            values = np.ma.masked_invalid(np.atleast_2d(answer[name][0]))
            mean, std = (at_times(of(values, axis=1).filled(0), when) for of in (np.mean, np.std))
            prominence = np.abs(predicted[rows] - mean) / (std + 1e-300)
            bounds[rows] *= prominence.clip(1, defaults.MAX_PROMINENCE)
    of_outputs = [
        at_times(_rms_error(forward, answer, name), forward.output_times)
        for name in forward.output_names
    ]
    trusted = float(answer["trusted"].mean())
    return StatedErrors(bounds, bounds / weights, np.array(of_outputs), trusted)


def _predict(forward: Forward, normals: np.ndarray) -> Solution:
    """Predict all over the domain, at the outputs' times and at most of the readings'."""
    layout, times = forward.layout, None
    if layout.times is not None and forward.output_times is not None:
        times = np.union1d(spread_over(layout.times, defaults.ERROR_TIMES), forward.output_times)
    cases = np.linspace(0, layout.indices[0].max(), len(normals)).round().astype(int)
    arrays = forward.arrays(normals, cases)
    return forward.model.predict(arrays, times=times, at=_probes(forward), fallback=False)


def _rms_error(forward: Forward, answer: Solution, name: str) -> np.ndarray:
    """Return (times,): a result's stated error over the trusted inputs, or else the run's."""
    errors = np.ma.masked_invalid(answer[f"{name}_error"].reshape(len(answer["trusted"]), -1))
    typical = defaults.STATED_OVER_TYPICAL * (forward.model.result["error"][name] or 0.0)
    return np.asarray(np.sqrt((errors**2).mean(axis=0).filled(typical**2)))


@lru_cache(maxsize=1)
def usual_slack(forward: Forward) -> dict[str, float]:
    """Return how many times each quantity's stated error exceeds its measured one, on average."""
    shape = defaults.ERROR_DRAWS, forward.coordinates.size
    answer, slack = _predict(forward, np.random.default_rng(0).standard_normal(shape)), {}
    for name in set(forward.quantities):
        stated = np.sqrt(np.mean(_rms_error(forward, answer, name) ** 2))
        measured = forward.model.result["error"][name] or np.inf
        slack[name] = float(np.clip(stated / measured, 1, defaults.MAX_SLACK))
    return slack


def _probes(forward: Forward) -> dict[str, np.ndarray]:
    """Return points all over the domain. In many dimensions, errors are stated at the readings."""
    model, domain = forward.model, forward.model.problem.domain
    if domain.is_hypercube:
        return {a: spread_over(v, defaults.ERROR_POINTS) for a, v in forward.layout.points.items()}
    lines, rng = model.result_coordinates, np.random.default_rng(0)
    is_grid = domain.mesh is None and len(model.operator.shape) == len(domain.axes)
    shared = rng.random(defaults.ERROR_POINTS)
    places = {axis: rng.random(len(shared)) if is_grid else shared for axis in lines}
    return {axis: line[(places[axis] * len(line)).astype(int)] for axis, line in lines.items()}


def spread_over(rows: np.ndarray, most: int) -> np.ndarray:
    """Return all the rows, or so many of them, evenly from the first to the last."""
    return np.asarray(rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)])


def error_covariance(
    readings: Readings, errors: np.ndarray, jacobian: np.ndarray, rivals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return F (readings, rank) and v (readings,), for which the covariance is FFᵀ + diag(v).

    `jacobian` holds the readings' derivatives by the standard normal vector. `rivals` (readings,
    fits) are how other fits differ from the best.
    """
    places, factors, variances = _scaled_places(readings), [], np.zeros(len(errors))
    for name in dict.fromkeys(readings.quantities):
        rows = readings.quantities == name
        size = np.sqrt(np.mean(errors[rows] ** 2))
        smooth = _kernel_features(places[rows])
        left = np.maximum(1 - np.sum(smooth**2, axis=1), defaults.UNCORRELATED_SHARE)
        variances[rows] = defaults.SMOOTH_SHARE * errors[rows] ** 2 * left
        directions, sizes, _ = np.linalg.svd(jacobian[rows], full_matrices=False)
        mimicked = directions[:, sizes > size]
        each = defaults.MIMICKING_SHARE * rows.sum() / max(1, mimicked.shape[1])
        own = np.hstack(
            [
                np.sqrt(defaults.SMOOTH_SHARE) * errors[rows, None] * smooth,
                np.sqrt(each) * size * mimicked,
                _spurious(rivals[rows], directions, sizes, size * np.sqrt(rows.sum())),
            ]
        )
        factors.append(np.zeros((len(errors), own.shape[1])))
        factors[-1][rows] = own
    return np.hstack(factors), variances


def _spurious(
    rivals: np.ndarray, directions: np.ndarray, sizes: np.ndarray, norm: float
) -> np.ndarray:
    """Return the differences between fits that an error of this `norm` could have made.

    Along a ridge, or between mirror images, the surrogate's error is all that differs. It would
    otherwise pass for evidence.
    """
    real = directions[:, sizes > defaults.SPURIOUS_SIZE * norm]
    rest = rivals - real @ (real.T @ rivals)
    is_small = np.linalg.norm(rest, axis=0) < defaults.SPURIOUS_SIZE * norm
    return np.asarray(defaults.SPURIOUS_GAIN * rest[:, is_small])


def _scaled_places(readings: Readings) -> np.ndarray:
    """Return each reading's coordinates and settings, in lengths over which an error changes."""
    problem, domain = readings.problem, readings.problem.domain
    spans = [domain.ranges[name] for name in domain.coordinates]
    families = (problem.random[name].family for name in readings.settings)
    spans += [family.bounds for family in families if isinstance(family, Uniform | Normal)]
    lengths = defaults.ERROR_LENGTH * np.ptp(spans, axis=1)
    lengths[: len(domain.axes)] *= np.sqrt(len(domain.axes))
    return np.asarray(
        np.nan_to_num(readings.along((*domain.coordinates, *readings.settings))) / lengths
    )


def _kernel_features(places: np.ndarray) -> np.ndarray:
    """Return (readings, rank), whose products are exp(-distance), by Nyström's method."""
    distinct = np.random.default_rng(0).permutation(np.unique(places, axis=0))
    landmarks = distinct[: defaults.ERROR_LANDMARKS]
    gram = np.exp(-cdist(landmarks, landmarks)) + 1e-9 * np.eye(len(landmarks))
    across = np.exp(-cdist(landmarks, places))
    return np.asarray(scipy.linalg.solve_triangular(np.linalg.cholesky(gram), across, lower=True).T)
