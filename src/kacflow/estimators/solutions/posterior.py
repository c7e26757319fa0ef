"""What the observations say of the unknowns, by a forward solve that is not the network.

The posterior of the latent values is taken to be Gaussian about the fit (the Laplace
approximation), with the covariance (JᵀJ + I/σ²)⁻¹. J is the Jacobian of the readings over their
noise and of the smoothing penalty, and σ is the deviation of a vague prior.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special

from kacflow.defaults import estimators as defaults
from kacflow.estimators.solutions.pointwise import PointwiseError
from kacflow.methods.collocation.evidence import (
    Hyperparameters,
    observation_scales,
    pooled_rms_misfit,
)
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import CollocationSystem
from kacflow.models.solution import TimeWindowedSolution
from kacflow.models.unknowns import Parameterisation
from kacflow.spaces.norms import rms

_MAX_LOGARITHM = 500  # whose exponential is still finite


@dataclass(frozen=True, eq=False)
class Posterior:
    """The inverse problem, linearised about the fitted latent values."""

    formulation: CollocationProblem
    hyperparameters: Hyperparameters
    fitted: np.ndarray  # (latent values,)
    misfits: list[np.ndarray]  # for each series: the forward solve less the readings
    jacobian: np.ndarray  # (readings, latent values): of the misfits
    restart_difference: np.ndarray  # a further error in the latent values, from a second network

    @classmethod
    def linearise(cls, pointwise: PointwiseError, hyperparameters: Hyperparameters) -> "Posterior":
        """Build it from the corrected solution and its sensitivities at the readings."""
        formulation, fitted = pointwise.formulation, pointwise.model.unknown_values
        misfits, jacobians = [], []
        for series in formulation.problem.observations:
            rows = CollocationSystem(formulation.context, [formulation.observation_rows(series)])
            values, changes, _ = pointwise.responses(rows)
            misfits.append(np.nan_to_num(values + changes[:, 0]))
            jacobians.append(np.nan_to_num(changes[:, 1:]))
        difference = (pointwise.second_model or pointwise.model).unknown_values - fitted
        return cls(formulation, hyperparameters, fitted, misfits, np.vstack(jacobians), difference)

    @cached_property
    def _degrees_of_freedom(self) -> float:
        unknowns = self.formulation.problem.unknowns.values()
        used = sum(defaults.FUNCTION_DEGREES_OF_FREEDOM if u.axes else 1 for u in unknowns)
        return max(len(self.jacobian) - used, 0.5)

    @cached_property
    def noise(self) -> np.ndarray:
        """Each series' standard deviation: as declared, unless its misfit is clearly larger."""
        problem, freedom = self.formulation.problem, self._degrees_of_freedom
        estimated = pooled_rms_misfit(problem, self.misfits) * np.sqrt(len(self.jacobian) / freedom)
        declared = np.array([series.noise or 0 for series in problem.observations])
        is_plausible = estimated <= declared * (1 + 2 / np.sqrt(freedom))
        rounding = 1e-10 * observation_scales(self.formulation)
        return np.asarray(np.maximum(np.where(is_plausible, declared, estimated), rounding))

    @cached_property
    def _whitened(self) -> tuple[np.ndarray, np.ndarray]:
        """The values and the Jacobian of the misfits over their noise, and of the smoothing."""
        noise = np.repeat(self.noise, list(map(np.size, self.misfits)))
        penalty = self.formulation.context.latents.penalty_matrix(self.hyperparameters.smoothing)
        values = np.append(np.concatenate(self.misfits) / noise, penalty @ self.fitted)
        return values, np.vstack([self.jacobian / noise[:, None], penalty])

    @property
    def _jacobian_with_prior(self) -> np.ndarray:
        return np.vstack([self._whitened[1], np.eye(len(self.fitted)) / defaults.PRIOR_STD])

    @property
    def _bounds(self) -> np.ndarray:
        return self.formulation.context.latents.bounds(self.formulation.problem)

    @cached_property
    def covariance_factor(self) -> np.ndarray:
        """A matrix L for which LLᵀ is the covariance of the latent values."""
        _, sizes, directions = np.linalg.svd(self._jacobian_with_prior, full_matrices=False)
        return np.asarray(directions.T / sizes)

    @cached_property
    def gauss_newton_step(self) -> np.ndarray:
        """The step from the network's fit to the forward solve's own, within the bounds."""
        target = np.append(-self._whitened[0], 0 * self.fitted)
        bounds = tuple(self._bounds - self.fitted)
        solved = scipy.optimize.lsq_linear(self._jacobian_with_prior, target, bounds, "bvls")
        return np.asarray(solved.x)

    def propagate(self, sensitivities: np.ndarray) -> np.ndarray:
        """Return the error √(variance + bias²) of values with derivatives (..., latent values)."""
        std = np.linalg.norm(sensitivities @ self.covariance_factor, axis=-1)
        return np.asarray(np.hypot(std, sensitivities @ self.gauss_newton_step))

    def unknowns(self) -> dict[str, dict[str, Any]]:
        """Return each unknown's `value`, its 95% interval `low` to `high`, and `on_bound`.

        For a function they are nested lists, on the grid whose lines are `at`.
        """
        by_name = self.formulation.context.latents.by_name
        return {name: self._summarise(unknown) for name, unknown in by_name.items()}

    def _summarise(self, unknown: Parameterisation) -> dict[str, Any]:
        indices, fitted = unknown.indices, self.fitted[unknown.indices]
        lines, latent, basis = _on_band(unknown, fitted)
        shift = basis @ self.gauss_newton_step[indices]
        std = np.linalg.norm(basis @ self.covariance_factor[indices], axis=1)
        restarted = _on_band(unknown, fitted + self.restart_difference[indices])[1]
        margin = self._t_quantile * np.hypot(std, restarted - latent)
        ends = {
            "value": latent,
            "low": latent + np.minimum(shift, 0) - margin,
            "high": latent + np.maximum(shift, 0) + margin,
        }
        low, high = unknown.network.limits if unknown.network else self._bounds[:, unknown.offset]
        limit = _MAX_LOGARITHM if unknown.logarithmic else np.inf
        shape = tuple(map(len, lines.values()))
        summary: dict[str, Any] = {}
        for key, end in ends.items():
            clipped = np.clip(end, max(low, -limit), min(high, limit))
            summary[key] = unknown.decode(clipped).reshape(shape).tolist()
        summary["on_bound"] = None
        bounded = latent if unknown.network else fitted
        if (bounded <= low + 1e-9).any():
            summary["on_bound"] = "low"
        elif (bounded >= high - 1e-9).any():
            summary["on_bound"] = "high"
        if lines:
            summary["at"] = {name: line.tolist() for name, line in lines.items()}
        return summary

    @property
    def _t_quantile(self) -> float:
        """An interval's half-width in deviations: Student's t, or normal if all noise is known."""
        is_estimated = any(series.noise is None for series in self.formulation.problem.observations)
        freedom = self._degrees_of_freedom if is_estimated else 1e9
        return float(scipy.special.stdtrit(freedom, defaults.INTERVAL_QUANTILE))

    def unidentifiable_groups(self) -> list[list[str]]:
        """Return groups of unknowns of which the readings settle only a combination.

        An unknown that is alone in its group is not settled at all.
        """
        by_name, jacobian = self.formulation.context.latents.by_name, self._whitened[1]
        # A function is represented by its level, which no smoothing restrains.
        columns = np.stack([jacobian[:, u.indices] @ u.level for u in by_name.values()], axis=1)
        names, sizes = np.array(list(by_name)), np.linalg.norm(columns, axis=0)
        groups = [[name] for name in names[sizes < defaults.MIN_SENSITIVITY].tolist()]
        felt = sizes >= defaults.MIN_SENSITIVITY
        unit = columns[:, felt] / sizes[felt]
        eigenvalues, directions = np.linalg.eigh(unit.T @ unit)
        for eigenvalue, weights in zip(eigenvalues, np.abs(directions.T), strict=True):
            stds = weights / sizes[felt] / np.sqrt(max(eigenvalue, 1e-300))
            is_loose = stds.max() > defaults.COLLINEAR_LATENT_STD
            limit = defaults.COLLINEAR_EIGENVALUE if is_loose else defaults.SINGULAR_EIGENVALUE
            if eigenvalue < limit:
                groups.append(names[felt][weights > defaults.MIN_GROUP_WEIGHT].tolist())
        return groups

    def observations(self) -> dict[str, dict[str, Any]]:
        """Return each series' count, root mean square misfit, and noise as used and as declared."""
        rows = zip(self.formulation.problem.observations, self.misfits, self.noise, strict=True)
        return {
            series.name: {
                "count": len(misfit),
                "misfit": float(rms(misfit)),
                "noise": float(noise),
                "given_noise": series.noise,
            }
            for series, misfit, noise in rows
        }


def _on_band(
    unknown: Parameterisation, coefficients: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Return the lines of the grid on which an unknown is reported, and its latent value there.

    Last is its Jacobian, (grid points, coefficients). A number has no lines, and one point.
    """
    lines = {
        name: np.linspace(*span, defaults.BAND_POINTS[len(unknown.coordinates)])
        for name, span in zip(unknown.coordinates, unknown.spans, strict=True)
    }
    grid = list(map(np.ravel, np.meshgrid(*lines.values(), indexing="ij")))
    return lines, *unknown.linearise(coefficients, grid, (0,) * len(lines))


def fitted_values(model: TimeWindowedSolution) -> dict[str, dict[str, np.ndarray] | float]:
    """Return the model's unknowns in their own units, as `forward_problem` takes them."""
    values: dict[str, dict[str, np.ndarray] | float] = {}
    for name, unknown in model.unknowns.by_name.items():
        lines, latent, _ = _on_band(unknown, model.unknown_values[unknown.indices])
        value = unknown.decode(latent).reshape(tuple(map(len, lines.values())))
        values[name] = lines | {"value": value} if lines else float(value)
    return values
