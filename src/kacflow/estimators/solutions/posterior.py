"""What the observations say of the unknowns, by a forward solve that is not the network."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special

from kacflow.methods.collocation.evidence import (
    Hyperparameters,
    observation_scales,
    pooled_rms_misfit,
)
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.models.unknowns import Parameterisation

_PRIOR_STD = 10.0  # the prior's deviation of a latent value: a factor of 20,000, or ten guesses
_COLLINEARITY_TOL = (
    1e-3  # the information left in a combination of unknowns that cannot be separated
)
_BAND_POINTS = {1: 101, 2: 33}


@dataclass(frozen=True, eq=False)
class Posterior:
    """`misfits` are the forward solve less the readings; `slopes` are by the latent values."""

    statement: CollocationProblem
    evidence: Hyperparameters
    fitted: np.ndarray
    misfits: list[np.ndarray]
    jacobian: np.ndarray
    restart_difference: np.ndarray  # a further error in the latent values, from a second try

    @cached_property
    def _degrees_of_freedom(self) -> float:
        numbers = sum(
            8 if unknown.axes else 1 for unknown in self.statement.problem.unknowns.values()
        )
        return max(len(self.jacobian) - numbers, 0.5)

    @cached_property
    def noise(self) -> np.ndarray:
        """As given, unless the misfit is clearly larger."""
        problem = self.statement.problem
        estimated = pooled_rms_misfit(problem, self.misfits) * np.sqrt(
            len(self.jacobian) / self._degrees_of_freedom
        )
        given = np.array([series.noise or 0 for series in problem.observations])
        plausible = estimated <= given * (1 + 2 / np.sqrt(self._degrees_of_freedom))
        return np.asarray(
            np.maximum(
                np.where(plausible, given, estimated), 1e-10 * observation_scales(self.statement)
            )
        )

    @cached_property
    def _whitened(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the readings and of the prior: their values, and their slopes."""
        noise = np.repeat(self.noise, list(map(np.size, self.misfits)))
        prior = self.statement.context.latents.penalty_matrix(self.evidence.smoothing)
        values = np.append(np.concatenate(self.misfits) / noise, prior @ self.fitted)
        return values, np.vstack([self.jacobian / noise[:, None], prior])

    @cached_property
    def covariance_factor(self) -> np.ndarray:
        """Of the covariance: the latent values are uncertain by this, times white noise."""
        _, sizes, directions = np.linalg.svd(
            np.vstack([self._whitened[1], np.eye(len(self.fitted)) / _PRIOR_STD]),
            full_matrices=False,
        )
        return np.asarray(directions.T / sizes)

    @cached_property
    def gauss_newton_step(self) -> np.ndarray:
        """From the network's fit to the forward solve's own, within the bounds."""
        values, slopes = self._whitened
        rows = np.vstack([slopes, np.eye(len(self.fitted)) / _PRIOR_STD])
        wanted = np.append(-values, 0 * self.fitted)
        return np.asarray(
            scipy.optimize.lsq_linear(rows, wanted, tuple(self._bounds - self.fitted), "bvls").x
        )

    @property
    def _bounds(self) -> np.ndarray:
        return self.statement.context.latents.bounds(self.statement.problem)

    def unknowns(self) -> dict[str, dict[str, Any]]:
        return {
            name: self._summarise(latent)
            for name, latent in self.statement.context.latents.by_name.items()
        }

    def _summarise(self, latent: Parameterisation) -> dict[str, Any]:
        problem, part = self.statement.problem, latent.indices
        lines, basis = band_points(latent)
        estimated = any(series.noise is None for series in problem.observations)
        reach = scipy.special.stdtrit(self._degrees_of_freedom if estimated else 1e9, 0.975)
        z, shift = basis @ self.fitted[part], basis @ self.gauss_newton_step[part]
        margin = reach * np.hypot(
            np.linalg.norm(basis @ self.covariance_factor[part], axis=1),
            basis @ self.restart_difference[part],
        )
        low, high = self._bounds[:, latent.offset]
        ends = {
            "value": z,
            "low": z + np.minimum(shift, 0) - margin,
            "high": z + np.maximum(shift, 0) + margin,
        }
        shape = tuple(map(len, lines.values()))
        figures = {
            key: latent.decode(
                np.clip(
                    end,
                    max(low, -500) if latent.logarithmic else low,
                    min(high, 500) if latent.logarithmic else high,
                )
            )
            .reshape(shape)
            .tolist()
            for key, end in ends.items()
        }
        bound = (
            "low"
            if (self.fitted[part] <= low + 1e-9).any()
            else "high"
            if (self.fitted[part] >= high - 1e-9).any()
            else None
        )
        return (
            figures
            | {"on_bound": bound}
            | ({"at": {n: x.tolist() for n, x in lines.items()}} if lines else {})
        )

    def unidentifiable_groups(self) -> list[list[str]]:
        """Groups of which the data settle only a combination. One alone is not settled at all."""
        each = self.statement.context.latents.by_name
        # A function is represented by its level, which no smoothing restrains.
        columns = np.stack(
            [self._whitened[1][:, latent.indices].sum(axis=1) for latent in each.values()], axis=1
        )
        sizes = np.linalg.norm(columns, axis=0)
        groups = [[name] for name, size in zip(each, sizes, strict=True) if size < 0.1]
        names = np.array(list(each))[sizes >= 0.1]
        unit = (columns / (sizes + 1e-300))[:, sizes >= 0.1]
        energies, directions = np.linalg.eigh(unit.T @ unit)
        for energy, direction in zip(energies, directions.T, strict=True):
            spread = np.abs(direction) / sizes[sizes >= 0.1] / np.sqrt(max(energy, 1e-300))
            if energy < 1e-6 or (energy < _COLLINEARITY_TOL and spread.max() > 0.1):
                groups.append(names[np.abs(direction) > 0.05].tolist())
        return groups

    def observations(self) -> dict[str, dict[str, Any]]:
        rows = zip(self.statement.problem.observations, self.misfits, self.noise, strict=True)
        return {
            series.name: {
                "count": len(misfit),
                "misfit": float(np.sqrt(np.mean(misfit**2))),
                "noise": float(noise),
                "given_noise": series.noise,
            }
            for series, misfit, noise in rows
        }


def band_points(latent: Parameterisation) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """A grid's lines, and the basis on it."""
    lines = {
        n: np.linspace(s.breakpoints[0], s.breakpoints[-1], _BAND_POINTS[len(latent.coordinates)])
        for n, s in zip(latent.coordinates, latent.splines, strict=True)
    }
    if not lines:
        return lines, np.ones((1, 1))
    return lines, latent.basis(
        list(map(np.ravel, np.meshgrid(*lines.values(), indexing="ij"))), (0,) * len(lines)
    )
