"""A polynomial in the inputs, as a control variate for Sobol indices.

Its own indices follow from its coefficients. So the draws need only measure how a result's differ,
which takes far fewer. The estimate is right however badly the polynomial fits.
"""

import math
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from kacflow.defaults import sensitivity as defaults
from kacflow.numerics.legendre import products


@dataclass(frozen=True, eq=False)
class Control:
    """Legendre polynomials in each input's quantile, from -1 to 1. The first term is constant."""

    degrees: np.ndarray  # (terms, inputs)
    coefficients: np.ndarray  # (terms, times, points)

    @classmethod
    def fit(cls, fractions: np.ndarray, values: np.ndarray, is_number: np.ndarray) -> "Control":
        """Fit results (N, times, points) at quantiles (N, inputs), in the inputs that are numbers.

        The degree is that with the least leave-one-out error.
        """
        flat, inputs = (
            np.nan_to_num(values, posinf=0, neginf=0).reshape(len(values), -1),
            len(is_number),
        )
        numbers, terms, fits = np.flatnonzero(is_number), [], []
        for degree in range(defaults.CONTROL_DEGREE + 1):
            if math.comb(len(numbers) + degree, degree) > len(values) / 2:
                break
            factors = combinations_with_replacement(numbers, degree)
            terms += [np.bincount(np.array(each, int), minlength=inputs) for each in factors]
            basis, triangle = np.linalg.qr(_terms(np.array(terms), fractions))
            weights = basis.T @ flat
            left_out = (flat - basis @ weights) / (1 - np.square(basis).sum(axis=1, keepdims=True))
            fits.append((np.square(left_out).sum(), np.linalg.solve(triangle, weights)))
        best = min(fits, key=lambda fit: fit[0])[1]
        return cls(np.array(terms[: len(best)]), best.reshape(-1, *values.shape[1:]))

    def __call__(self, fractions: np.ndarray) -> np.ndarray:
        """Return (N, times, points), at quantiles (N, inputs) from 0 to 1."""
        return np.tensordot(_terms(self.degrees, fractions), self.coefficients, 1)

    def moments(self) -> tuple[np.ndarray, ...]:
        """Return the exact mean, variance and partial variances, as `SobolSums.moments` does."""
        squares, has = np.square(self.coefficients[1:]).mean(axis=-1), self.degrees[1:] > 0
        alone = has & (has.sum(axis=1, keepdims=True) == 1)
        partial = np.stack([alone.T @ squares, has.T @ squares])
        return self.coefficients[0].mean(axis=-1), squares.sum(axis=0), partial


def _terms(degrees: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    return np.asarray(products(degrees, 2 * fractions - 1, degrees.max()).T)
