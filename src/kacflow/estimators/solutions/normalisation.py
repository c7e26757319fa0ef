"""The denominators that turn one solution's errors into shares."""

from dataclasses import dataclass

import numpy as np

_ROUNDING = 1e-10  # of a field's size
_GROSS_ERROR = 0.2  # of its typical size: an error that fails even a field that is rightly constant


@dataclass(frozen=True, eq=False)
class Normalisation:
    """One of each for every field, and then every output. NaN where it is zero or rounding."""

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
        """From the true values (points, fields), those at the start, and the points' weights.

        The variation is the deviation, or the change from the start if that is less and not zero.
        """
        level = weights @ values

        def size(part: np.ndarray) -> np.ndarray:
            typical, peak = np.sqrt(weights @ part**2), np.abs(part).max(axis=0)
            # The check leaves some of the error in its solution, so a zero is never exact.
            is_zero = (peak < 1e-3 * amplitudes) & (typical < 10 * errors)
            is_zero |= (peak < 0.02 * amplitudes) & (typical < errors / 4)
            return np.where(is_zero | (typical <= _ROUNDING * np.abs(level)), np.nan, typical)

        variations = size(values - level)
        if at_start is not None:
            change = size(values - at_start)
            variations = np.where(change < variations, change, variations)
        is_far_off = np.isnan(variations) & (errors > _GROSS_ERROR * amplitudes)
        variations = np.where(is_far_off, np.maximum(amplitudes, errors), variations)
        return cls(variations, size(values), amplitudes)

    def with_outputs(self, outputs: list[tuple[np.ndarray, float]]) -> "Normalisation":
        """From each one's true values and its error. One that does not vary has its own size."""
        variations, magnitudes = list(self.variations), list(self.magnitudes)
        for values, error in outputs:
            size, deviation = np.sqrt(np.mean(values**2)), np.std(values)
            least = max(2 * error, _ROUNDING * size)
            magnitudes.append(size if size > least else np.nan)
            variations.append(deviation if deviation > least else magnitudes[-1])
        return Normalisation(np.array(variations), np.array(magnitudes), self.amplitudes)

    @property
    def scales(self) -> np.ndarray:
        """(fields,): what a tolerance is a share of. For a constant field, its typical size."""
        variations = self.variations[: len(self.amplitudes)]
        return np.where(np.isnan(variations), self.amplitudes, variations)
