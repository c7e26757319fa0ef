"""An error bound for each input and time: a fitted indicator, times a conformal quantile."""

from dataclasses import dataclass

import numpy as np

COVERAGE = 0.975
_MIN_SAFETY_FACTOR = 1.7  # where errors hardly vary, inputs made on another grid still shift them
_MAX_MISCOVERAGE = 0.07  # the share of a group that may lie above the bound
_FOLDS = 10
_RIDGE = 0.02


@dataclass(frozen=True, eq=False)
class ConformalBound:
    """The logarithm of one field's error, as an affine function of clues to it."""

    weights: np.ndarray
    intercept: float  # includes the quantile
    feature_min: np.ndarray
    feature_max: np.ndarray
    group_margins: np.ndarray | None = None  # further logarithms, for each group of times

    @classmethod
    def fit(cls, clues: np.ndarray, errors: np.ndarray, groups: np.ndarray) -> "ConformalBound":
        """From clues (N, times, clues), and positive errors and their groups (N, times).

        The quantile is of cross-validated misfits, with all of an input's times in one fold.
        A group in which it holds too seldom gets a quantile of its own.
        """
        logarithms, count = np.log(errors), len(errors)
        misfits = np.empty_like(logarithms)
        for fold in range(_FOLDS):
            held = np.arange(count) % _FOLDS == fold
            weights, intercept = _ridge(clues[~held], logarithms[~held])
            misfits[held] = logarithms[held] - clues[held] @ weights - intercept
        quantile = np.quantile(misfits, min(COVERAGE * (count + 1) / count, 1), method="higher")
        quantile = max(quantile, np.log(_MIN_SAFETY_FACTOR))
        margins = np.zeros(groups.max() + 2)  # the last is for any group that was not seen
        for group in np.unique(groups):
            own = misfits[groups == group]
            if np.sum(own > quantile) > max(1, _MAX_MISCOVERAGE * len(own)):
                margins[group] = np.quantile(own, COVERAGE, method="higher") - quantile
        weights, intercept = _ridge(clues, logarithms)
        lowest, highest = clues.min(axis=(0, 1)), clues.max(axis=(0, 1))
        return cls(weights, float(intercept + quantile), lowest, highest, margins)

    @classmethod
    def unverified(cls, clues: int) -> "ConformalBound":
        """It gives NaN."""
        return cls(np.full(clues, np.nan), 0.0, np.zeros(clues), np.zeros(clues))

    def __call__(self, clues: np.ndarray, groups: np.ndarray) -> np.ndarray:
        # Beyond the clues that were seen, the bound may go on growing, and may not shrink.
        within = np.clip(clues, self.feature_min, self.feature_max)
        terms = np.maximum(clues * self.weights, within * self.weights)
        margin = 0 if self.group_margins is None else self.group_margins.take(groups, mode="clip")
        return np.asarray(np.exp(terms.sum(axis=-1) + self.intercept + margin))


def _ridge(clues: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, float]:
    rows, values = clues.reshape(-1, clues.shape[-1]), targets.ravel()
    # The floor keeps a clue that barely varies, as by rounding, from being given any weight.
    centre, scale = rows.mean(axis=0), np.maximum(rows.std(axis=0), 0.05)
    standard = (rows - centre) / scale
    normal = standard.T @ standard / len(rows) + _RIDGE * np.eye(len(centre))
    weights = np.linalg.solve(normal, standard.T @ (values - values.mean()) / len(rows)) / scale
    return weights, float(values.mean() - centre @ weights)
