"""The denominators that turn one solution's errors into relative errors."""

from dataclasses import dataclass

import numpy as np

from kacflow.defaults import estimators as defaults
from kacflow.spaces import norms

_ROUNDING = 1e-10  # of a field's size; one solution is computed in float64


@dataclass(frozen=True, eq=False)
class Normalisation:
    """The variation and the root mean square of each field, and then of each output.

    They are in the fields' units, and NaN where they are zero or rounding.
    """

    variations: np.ndarray
    magnitudes: np.ndarray
    amplitudes: np.ndarray  # the typical sizes that the problem's terms suggest; of the fields only

    @classmethod
    def from_fields(
        cls,
        values: np.ndarray,
        at_start: np.ndarray | None,
        weights: np.ndarray,
        errors: np.ndarray,
        amplitudes: np.ndarray,
    ) -> "Normalisation":
        """Measure the fields at scattered points of space and time.

        Args:
            values: The best estimate of the true values, (points, fields).
            at_start: The values at the same positions at the initial time; None if steady.
            weights: The points' quadrature weights.
            errors: The network's root mean square errors, (fields,).
            amplitudes: The fields' expected sizes, (fields,).
        """
        mean = norms.mean(values, weights, axis=0)

        def size(part: np.ndarray) -> np.ndarray:
            rms, peak = norms.rms(part, weights, axis=0), np.abs(part).max(axis=0)
            is_zero = rms <= _ROUNDING * np.abs(mean)
            # The check leaves some of the error in its solution, so a zero is never exact.
            for fraction, ratio in defaults.ZERO_TESTS:
                is_zero |= norms.is_zero(rms, errors, peak < fraction * amplitudes, ratio)
            return np.where(is_zero, np.nan, rms)

        variations = size(values - mean)
        if at_start is not None:
            variations = norms.variation_from(variations, size(values - at_start))
        is_far_off = np.isnan(variations) & (errors > defaults.GROSS_ERROR * amplitudes)
        variations = np.where(is_far_off, np.maximum(amplitudes, errors), variations)
        return cls(variations, size(values), amplitudes)

    def with_outputs(self, outputs: list[tuple[np.ndarray, float]]) -> "Normalisation":
        """Append outputs, each given as its true values and its error.

        For one that does not vary, its size stands for its variation.
        """
        variations, magnitudes = list(self.variations), list(self.magnitudes)
        for values, error in outputs:
            size, std = float(norms.rms(values)), np.std(values)
            noise = max(defaults.ZERO_OUTPUT_RATIO * error, _ROUNDING * size)
            magnitudes.append(size if size > noise else np.nan)
            variations.append(std if std > noise else magnitudes[-1])
        return Normalisation(np.array(variations), np.array(magnitudes), self.amplitudes)

    @property
    def scales(self) -> np.ndarray:
        """What a relative tolerance multiplies, (fields,). For a constant field, its amplitude."""
        variations = self.variations[: len(self.amplitudes)]
        return np.where(np.isnan(variations), self.amplitudes, variations)
