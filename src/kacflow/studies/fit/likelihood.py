"""The misfit in standard deviations, its linearisation, and the noise that it shows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.special

from kacflow.defaults import fit as defaults
from kacflow.defaults.estimators import INTERVAL_QUANTILE
from kacflow.studies.fit.readings import Readings


@dataclass(frozen=True, eq=False)
class Likelihood:
    """Readings `values` that are off by a Gaussian of covariance FFᵀ + diag(std²)."""

    values: np.ndarray
    std: np.ndarray
    factor: np.ndarray | None = None

    @cached_property
    def _shrinking(self) -> tuple[np.ndarray, np.ndarray]:
        if self.factor is None:
            return np.zeros((len(self.std), 0)), np.zeros((0, len(self.std)))
        directions, sizes, _ = np.linalg.svd(self.factor / self.std[:, None], full_matrices=False)
        kept = sizes > defaults.NEGLIGIBLE_SIZE
        return directions[:, kept], (directions * (1 - 1 / np.hypot(1, sizes))).T[kept]

    def whiten(self, changes: np.ndarray) -> np.ndarray:
        """Map changes (readings, ...) to those in which the errors are standard normal."""
        directions, removed = self._shrinking
        scaled = (changes.T / self.std).T
        return np.asarray(scaled - directions @ (removed @ scaled))

    def projector(self, directions: np.ndarray) -> np.ndarray:
        """Return the matrix that whitens, and then takes parts along these (readings, k)."""
        return np.asarray(self.whiten(directions * self.std[:, None]).T / self.std)

    def misfit(self, predicted: np.ndarray) -> np.ndarray:
        """Return the whitened difference (readings,) between predictions and the readings."""
        return self.whiten(predicted - self.values)


@dataclass(frozen=True, eq=False)
class Linearisation:
    """The model about one standard normal `vector`, and the Gaussian posterior that it implies."""

    likelihood: Likelihood
    vector: np.ndarray
    predicted: np.ndarray  # (readings,)
    jacobian: np.ndarray  # (readings, size)

    @cached_property
    def misfit(self) -> np.ndarray:
        """The whitened misfit here."""
        return self.likelihood.misfit(self.predicted)

    @cached_property
    def whitened(self) -> np.ndarray:
        """The misfit's Jacobian."""
        return self.likelihood.whiten(self.jacobian)

    @cached_property
    def informed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its singular triplets, (readings, k), (k,) and (k, size), that move the misfit at all."""
        left, sizes, right = np.linalg.svd(self.whitened, full_matrices=False)
        kept = sizes > defaults.NEGLIGIBLE_SIZE
        return left[:, kept], sizes[kept], right[kept]

    @cached_property
    def leverages(self) -> np.ndarray:
        """(readings,): the share of each that the fit can absorb."""
        left, sizes, _ = self.informed
        return np.asarray(left**2 @ (sizes**2 / (1 + sizes**2)))

    @cached_property
    def log_evidence(self) -> float:
        """The logarithm of the posterior's mass, if the model is linear, up to a constant."""
        left, sizes, _ = self.informed
        at_centre = self.misfit - self.whitened @ self.vector
        along = left.T @ at_centre
        least = np.sum((at_centre - left @ along) ** 2) + np.sum(along**2 / (1 + sizes**2))
        return float(-least / 2 - np.sum(np.log(np.hypot(1, sizes))))

    def spread(self, normals: np.ndarray) -> np.ndarray:
        """Map standard normal vectors (N, size) to the Gaussian's, about `vector`."""
        _, sizes, right = self.informed
        shrunk = normals @ right.T * (1 - 1 / np.hypot(1, sizes))
        return np.asarray(self.vector + normals - shrunk @ right)


@dataclass(frozen=True, eq=False)
class Noise:
    """The noise of each reading, which is shared within each of `Readings.groups`.

    Attributes:
        scatter: What the misfit alone shows.
        freedom: The degrees of freedom behind that: the group's readings less those that the fit
            absorbs.
        is_given: Whether the noise is given, and is enough to explain the misfit.
        std: The given noise where it is, and elsewhere the scatter.
    """

    scatter: np.ndarray
    freedom: np.ndarray
    is_given: np.ndarray
    std: np.ndarray

    @classmethod
    def estimate(cls, readings: Readings, fit: Linearisation, errors: np.ndarray) -> "Noise":
        """Estimate it from a best fit, where the surrogate has these `errors`."""

        def pooled(values: np.ndarray) -> np.ndarray:
            return np.asarray(np.bincount(readings.groups, values)[readings.groups])

        # The leverages must be by reading, which whitening with correlations would mix.
        given, counts = readings.given_noise, pooled(np.ones(len(errors)))
        plain = Likelihood(readings.values, fit.likelihood.std)
        freedom = pooled(
            1 - Linearisation(plain, fit.vector, fit.predicted, fit.jacobian).leverages
        )
        counted = np.maximum(freedom, defaults.MIN_FREEDOM)
        scatter = np.sqrt(pooled((fit.predicted - readings.values) ** 2) / counted)
        expected = np.sqrt(given**2 + pooled(errors**2) / np.minimum(counted, counts))
        is_given = scatter <= expected * (1 + 2 / np.sqrt(counted))
        return cls(scatter, freedom, is_given, np.where(is_given, given, scatter))

    @property
    def widened(self) -> np.ndarray:
        """`std`, with an estimate raised so that a normal interval is as wide as Student's."""
        freedom = np.maximum(self.freedom, defaults.MIN_FREEDOM)
        ratio = scipy.special.stdtrit(freedom, INTERVAL_QUANTILE)
        ratio /= scipy.special.ndtri(INTERVAL_QUANTILE)
        return np.where(self.is_given, self.std, ratio * self.std)
