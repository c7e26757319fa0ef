"""What the observations say of the unknowns, by a forward solve that is not the network."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special

from kacflow.methods.collocation.evidence import Evidence, observed_sizes, scatter
from kacflow.methods.collocation.statement import Statement
from kacflow.model.latent import Latent

_VAGUE = 10.0  # the prior's deviation of a latent value: a factor of 20,000, or ten guesses
_TANGLED = 1e-3  # the information left in a combination of unknowns that cannot be separated
_BAND_POINTS = {1: 101, 2: 33}


@dataclass(frozen=True, eq=False)
class Posterior:
    """`misfits` are the forward solve less the readings; `slopes` are by the latent values."""

    statement: Statement
    evidence: Evidence
    fitted: np.ndarray
    misfits: list[np.ndarray]
    slopes: np.ndarray
    doubt: np.ndarray  # a further error in the latent values, from a second try

    @cached_property
    def _freedom(self) -> float:
        numbers = sum(
            8 if unknown.of else 1 for unknown in self.statement.problem.unknowns.values()
        )
        return max(len(self.slopes) - numbers, 0.5)

    @cached_property
    def noise(self) -> np.ndarray:
        """As given, unless the misfit is clearly larger."""
        problem = self.statement.problem
        estimated = scatter(problem, self.misfits) * np.sqrt(len(self.slopes) / self._freedom)
        given = np.array([series.noise or 0 for series in problem.observations])
        plausible = estimated <= given * (1 + 2 / np.sqrt(self._freedom))
        return np.asarray(
            np.maximum(
                np.where(plausible, given, estimated), 1e-10 * observed_sizes(self.statement)
            )
        )

    @cached_property
    def _whitened(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the readings and of the prior: their values, and their slopes."""
        noise = np.repeat(self.noise, list(map(np.size, self.misfits)))
        prior = self.statement.language.latents.penalty(self.evidence.smoothing)
        values = np.append(np.concatenate(self.misfits) / noise, prior @ self.fitted)
        return values, np.vstack([self.slopes / noise[:, None], prior])

    @cached_property
    def root(self) -> np.ndarray:
        """Of the covariance: the latent values are uncertain by this, times white noise."""
        _, sizes, directions = np.linalg.svd(
            np.vstack([self._whitened[1], np.eye(len(self.fitted)) / _VAGUE]), full_matrices=False
        )
        return np.asarray(directions.T / sizes)

    @cached_property
    def shift(self) -> np.ndarray:
        """From the network's fit to the forward solve's own, within the bounds."""
        values, slopes = self._whitened
        rows = np.vstack([slopes, np.eye(len(self.fitted)) / _VAGUE])
        wanted = np.append(-values, 0 * self.fitted)
        return np.asarray(
            scipy.optimize.lsq_linear(rows, wanted, tuple(self._bounds - self.fitted), "bvls").x
        )

    @property
    def _bounds(self) -> np.ndarray:
        return self.statement.language.latents.bounds(self.statement.problem)

    def unknowns(self) -> dict[str, dict[str, Any]]:
        return {
            name: self._described(latent)
            for name, latent in self.statement.language.latents.each.items()
        }

    def _described(self, latent: Latent) -> dict[str, Any]:
        problem, part = self.statement.problem, latent.part
        lines, basis = band_points(latent)
        estimated = any(series.noise is None for series in problem.observations)
        reach = scipy.special.stdtrit(self._freedom if estimated else 1e9, 0.975)
        z, shift = basis @ self.fitted[part], basis @ self.shift[part]
        margin = reach * np.hypot(
            np.linalg.norm(basis @ self.root[part], axis=1), basis @ self.doubt[part]
        )
        low, high = self._bounds[:, latent.first]
        ends = {
            "value": z,
            "low": z + np.minimum(shift, 0) - margin,
            "high": z + np.maximum(shift, 0) + margin,
        }
        shape = tuple(map(len, lines.values()))
        figures = {
            key: latent.value(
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

    def inseparable(self) -> list[list[str]]:
        """Groups of which the data settle only a combination. One alone is not settled at all."""
        each = self.statement.language.latents.each
        # A function is represented by its level, which no smoothing restrains.
        columns = np.stack(
            [self._whitened[1][:, latent.part].sum(axis=1) for latent in each.values()], axis=1
        )
        sizes = np.linalg.norm(columns, axis=0)
        groups = [[name] for name, size in zip(each, sizes, strict=True) if size < 0.1]
        names = np.array(list(each))[sizes >= 0.1]
        unit = (columns / (sizes + 1e-300))[:, sizes >= 0.1]
        energies, directions = np.linalg.eigh(unit.T @ unit)
        for energy, direction in zip(energies, directions.T, strict=True):
            spread = np.abs(direction) / sizes[sizes >= 0.1] / np.sqrt(max(energy, 1e-300))
            if energy < 1e-6 or (energy < _TANGLED and spread.max() > 0.1):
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


def band_points(latent: Latent) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """A grid's lines, and the basis on it."""
    lines = {
        n: np.linspace(s.ends[0], s.ends[-1], _BAND_POINTS[len(latent.of)])
        for n, s in zip(latent.of, latent.splines, strict=True)
    }
    if not lines:
        return lines, np.ones((1, 1))
    return lines, latent.basis(
        list(map(np.ravel, np.meshgrid(*lines.values(), indexing="ij"))), (0,) * len(lines)
    )
