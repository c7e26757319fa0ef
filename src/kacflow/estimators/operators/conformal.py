"""An error bound for each input and time: a regression, times a conformal quantile."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kacflow.defaults import estimators as defaults
from kacflow.defaults.pilot import MIN_CALIBRATION_SAMPLES
from kacflow.numerics.namespace import as_array, namespace_of, take


@dataclass(frozen=True, eq=False)
class ConformalBound:
    """A bound on one field's error: exp(weights·features + intercept + the group's margin).

    It is cross-conformal prediction, with the residual of a ridge regression on log(error) as the
    score. The scores of one input's times are pooled although they are correlated, so its coverage
    is empirical and not guaranteed.
    """

    weights: np.ndarray  # (features,)
    intercept: float  # includes the quantile
    feature_min: np.ndarray  # (features,): the range in the calibration samples
    feature_max: np.ndarray
    group_margins: np.ndarray | None  # added to the logarithm, by group of times; None adds nothing

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        errors: np.ndarray,
        groups: np.ndarray,
        coverage: float = defaults.COVERAGE,
    ) -> "ConformalBound":
        """Fit the bound on calibration samples.

        The quantile is of cross-validated residuals, with all of an input's times in one fold. A
        group in which it holds too seldom gets a quantile of its own.

        Args:
            features: The regressors, (N, times, features).
            errors: The true errors, (N, times). They must be positive.
            groups: The number of each error's group, from zero, (N, times).
            coverage: The fraction of all the errors that the bound aims to cover.
        """
        log_errors, count = np.log(errors), len(errors)
        scores = np.empty_like(log_errors)
        for fold in range(defaults.CONFORMAL_FOLDS):
            held_out = np.arange(count) % defaults.CONFORMAL_FOLDS == fold
            weights, intercept = _ridge(features[~held_out], log_errors[~held_out])
            scores[held_out] = log_errors[held_out] - features[held_out] @ weights - intercept
        level = min(coverage * (count + 1) / count, 1)
        quantile = np.quantile(scores, level, method="higher")
        quantile = max(quantile, np.log(defaults.MIN_SAFETY_FACTOR))
        quantile += np.log(few_sample_factor(count))
        weights, intercept = _ridge(features, log_errors)
        return cls(
            weights,
            float(intercept + quantile),
            features.min(axis=(0, 1)),
            features.max(axis=(0, 1)),
            _group_margins(scores - quantile, groups),
        )

    @classmethod
    def unverified(cls, num_features: int) -> "ConformalBound":
        """Return a bound that is always NaN, for when there are too few samples to fit one."""
        zeros = np.zeros(num_features)
        return cls(np.full(num_features, np.nan), 0.0, zeros, zeros.copy(), None)

    def __call__(self, features: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return the bound (N, times), for features (N, times, features) and groups (N, times)."""
        return self.evaluate(namespace_of(features).moveaxis(features, -1, 0), groups)

    def evaluate(
        self, features: Iterable[np.ndarray], groups: np.ndarray, extrapolates: bool = True
    ) -> np.ndarray:
        """Return the bound, for each feature in turn. They and the groups broadcast to (N, times).

        Beyond the range of the calibration features, it may not shrink. It goes on growing if it
        `extrapolates`.
        """
        margin: np.ndarray | float = 0.0
        if self.group_margins is not None:
            margin = take(self.group_margins, groups.clip(0, len(self.group_margins) - 1))
        # Terms of one shape are added first, since most vary with the input or the time alone.
        sums: dict[tuple[int, ...], np.ndarray] = {}
        ranges = zip(self.weights, self.feature_min, self.feature_max, strict=True)
        for feature, (weight, low, high) in zip(features, ranges, strict=True):
            xp = namespace_of(feature)
            feature = feature if extrapolates else xp.clip(feature, low, high)
            term = weight * (xp.maximum(feature, low) if weight > 0 else xp.minimum(feature, high))
            sums[term.shape] = term + sums.get(term.shape, 0)
        logarithm = sum(sorted(sums.values(), key=np.size), self.intercept + margin)
        return as_array(namespace_of(logarithm).exp(logarithm))


def few_sample_factor(count: int) -> float:
    """Return the margin on errors that were measured on few samples, which miss the worst."""
    return float(np.sqrt(max(1, MIN_CALIBRATION_SAMPLES / count)))


def _group_margins(excess: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return what each group must add to the quantile, given the scores' excess over it."""
    margins = np.zeros(groups.max() + 2)  # the last is for any group beyond those in calibration
    for group in np.unique(groups):
        in_group = excess[groups == group]
        if np.sum(in_group > 0) > max(1, defaults.MAX_GROUP_MISCOVERAGE * len(in_group)):
            margins[group] = np.quantile(in_group, defaults.COVERAGE, method="higher")
    return margins


def _ridge(features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the weights and the intercept of a ridge regression on standardised features."""
    rows, values = features.reshape(-1, features.shape[-1]), targets.ravel()
    centre = rows.mean(axis=0)
    scale = np.maximum(rows.std(axis=0), defaults.MIN_FEATURE_STD)
    standard = (rows - centre) / scale
    normal = standard.T @ standard / len(rows) + defaults.RIDGE_PENALTY * np.eye(len(centre))
    weights = np.linalg.solve(normal, standard.T @ (values - values.mean()) / len(rows)) / scale
    return weights, float(values.mean() - centre @ weights)
