"""Sobol indices from running sums, so that memory does not grow with the number of draws.

The estimators are Jansen's. Each compares results at two independent draws, A and B, with those at
A with one input from B. The whole variance is taken from the same differences, so the noise cancels
for an input that causes nearly all of it, as it does for one that causes nearly none.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from kacflow.defaults import sensitivity as defaults
from kacflow.studies.sensitivity.control import Control


@dataclass(frozen=True, eq=False)
class Indices:
    """One result's indices. They are NaN at a time when it varies by no more than its error.

    Attributes:
        value: The first-order and the total index, (2, inputs, times).
        low: The low ends of their intervals.
        high: The high ends.
        half_width: The part of those intervals that is due to sampling.
        mean: The result's mean, (times,).
        std: Its standard deviation over the inputs, (times,).
        error: The root mean square of its stated errors, (times,). NaN if none is stated.
    """

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    half_width: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    error: np.ndarray


class SobolSums:
    """The sums for one result in one replicate. A field's are averaged over its points."""

    def __init__(self, control: Control) -> None:
        self._control, self._count = control, 0
        self._sums: list[Any] = [0.0] * 6

    def add(self, fractions: np.ndarray, values: np.ndarray, errors: np.ndarray) -> None:
        """Add results (2 + inputs, draws, times, points), at A, at B and at each mixture.

        `fractions` (2 + inputs, draws, inputs) are their quantiles, and `errors` (draws, times)
        those stated at A.
        """
        fitted = self._control(np.concatenate(fractions)).reshape(values.shape)
        centre, is_stated = self._control.coefficients[0], np.isfinite(errors)
        sums = [
            *map(np.subtract, _sums(values - centre), _sums(fitted - centre)),
            np.square(errors, where=is_stated, out=np.zeros(errors.shape)).sum(axis=0),
            is_stated.sum(axis=0),
        ]
        self._sums = list(map(np.add, self._sums, sums))
        self._count += values.shape[1]

    def moments(self) -> tuple[np.ndarray, ...]:
        """Return the mean, the variance, the partial ones, their whole, and the square error."""
        offset, square, partial, whole = (each / self._count for each in self._sums[:4])
        beyond = (each.mean(axis=-1) for each in (offset, square - offset**2, partial, whole))
        exact = self._control.moments()
        return *map(np.add, (*exact, exact[1]), beyond), self._sums[4] / self._sums[5]


def _sums(centred: np.ndarray) -> list[np.ndarray]:
    from_a, from_b = (np.square(centred - centred[end]).sum(axis=1) / 2 for end in (0, 1))
    return [
        centred[:2].sum(axis=(0, 1)) / 2,
        np.square(centred[:2]).sum(axis=(0, 1)) / 2,
        np.stack([from_b[0] - from_b[2:], from_a[2:]]),
        from_b[0],
    ]


def indices_from(replicates: list[SobolSums]) -> Indices:
    """Pool the replicates, and widen their intervals by the surrogate's own error."""
    means, variances, partials, wholes, square_errors = map(
        np.array, zip(*(each.moments() for each in replicates), strict=True)
    )
    if partials.shape[2] == 1:  # a lone input causes everything
        partials = np.broadcast_to(wholes[:, None, None], partials.shape)
    mean, whole, count = means.mean(axis=0), wholes.mean(axis=0), len(replicates)
    std, error = np.sqrt(variances.mean(axis=0).clip(0)), np.sqrt(square_errors.mean(axis=0))
    varies = std > np.fmax(error, defaults.ROUNDING_RTOL * np.abs(mean))
    value = np.where(varies, partials.mean(axis=0) / whole, np.nan)
    residuals = (partials - value * wholes[:, None, None]) / whole  # of a ratio of means
    quantile = stdtrit(count - 1, (1 + defaults.CONFIDENCE) / 2)
    half_width = quantile * residuals.std(axis=0, ddof=1) / np.sqrt(count)

    # An index is the squared sine of an angle between the centred result and a space of
    # functions. An error turns the result by at most this angle.
    turn = np.arcsin(np.clip(np.nan_to_num(error / std), 0, 1))

    def end(sign: int) -> np.ndarray:
        angle = np.arcsin(np.sqrt(np.clip(value + sign * half_width, 0, 1))) + sign * turn
        return np.asarray(np.sin(np.clip(angle, 0, np.pi / 2)) ** 2)

    # The first-order index is at most the total one, which has less noise.
    value, low, high = (np.minimum(each, each[1]) for each in (value.clip(0, 1), end(-1), end(1)))
    return Indices(value, low, high, half_width, mean, std, error)
