"""What the observations say of the unknowns, by a forward solve that is not the network.

The posterior of the latent values is taken to be Gaussian about the fit (the Laplace
approximation), with the covariance (JᵀJ + I/σ²)⁻¹. J is the Jacobian of the readings over their
noise and of the smoothing penalty, and σ is the deviation of a vague prior.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special

from kacflow.defaults import estimators as defaults
from kacflow.estimators.solutions.pointwise import PointwiseError
from kacflow.methods.collocation.evidence import Hyperparameters, Readings
from kacflow.methods.collocation.residuals import CollocationSystem
from kacflow.models.solution import TimeWindowedSolution
from kacflow.models.unknowns import Parameterisation, UnknownsLayout
from kacflow.spaces.norms import rms

_MAX_LOGARITHM = 500  # whose exponential is still finite


@dataclass(frozen=True, eq=False)
class Posterior:
    """The inverse problem, linearised about the fitted latent values."""

    readings: Readings
    layout: UnknownsLayout
    bounds: np.ndarray  # (2, latent values)
    smoothing: np.ndarray  # the weight of each unknown's roughness
    fitted: np.ndarray  # (latent values,)
    misfits: list[np.ndarray]  # for each series: the forward solve less the readings
    jacobian: np.ndarray  # (readings, latent values): of the misfits
    restart_difference: np.ndarray  # a further error in the latent values, from a second network
    other_steps: Sequence[np.ndarray] = ()  # to other fits that the intervals must reach
    is_corrected: bool = False  # whether a number's `value` is the forward solve's fit

    @classmethod
    def linearise(cls, pointwise: PointwiseError, hyperparameters: Hyperparameters) -> "Posterior":
        """Build it from the corrected solution and its sensitivities at the readings."""
        formulation, fitted = pointwise.formulation, pointwise.model.unknown_values
        layout = formulation.context.latents
        return cls(
            Readings.of([formulation]),
            layout,
            layout.bounds(formulation.problem),
            hyperparameters.smoothing,
            fitted,
            *linearise_readings(pointwise),
            (pointwise.second_model or pointwise.model).unknown_values - fitted,
        )

    @cached_property
    def _degrees_of_freedom(self) -> float:
        unknowns = self.layout.by_name.values()
        used = sum(defaults.FUNCTION_DEGREES_OF_FREEDOM if u.coordinates else 1 for u in unknowns)
        return max(len(self.jacobian) - used, 0.5)

    @cached_property
    def _shares(self) -> np.ndarray:
        """For each series, the fraction of all the readings that have the same noise."""
        return self.readings.group_sums(self.readings.counts) / len(self.jacobian)

    @cached_property
    def noise(self) -> np.ndarray:
        """Each series' standard deviation: as declared, unless its misfit is clearly larger."""
        freedom, declared = self._degrees_of_freedom, self.readings.stated_noise
        estimated = self.readings.pooled_rms(self.misfits) * np.sqrt(len(self.jacobian) / freedom)
        is_plausible = estimated <= declared * (1 + 2 / np.sqrt(freedom * self._shares))
        rounding = 1e-10 * self.readings.scales
        return np.asarray(np.maximum(np.where(is_plausible, declared, estimated), rounding))

    @property
    def penalty(self) -> np.ndarray:
        """The matrix P of the smoothness prior ‖Pz‖²."""
        return self.layout.penalty_matrix(self.smoothing)

    @cached_property
    def _whitened(self) -> tuple[np.ndarray, np.ndarray]:
        """The values and the Jacobian of the misfits over their noise, and of the smoothing.

        Weights from several estimates of noise are themselves uncertain. Meier's (1953) factor on
        each variance allows for that.
        """
        freedom = np.maximum(self._degrees_of_freedom * self._shares, 1)
        is_estimated = self.noise != self.readings.stated_noise
        factors = np.sqrt(1 + is_estimated * 4 * (1 - self._shares) / freedom)
        noise = np.repeat(self.noise * factors, self.readings.counts)
        values = np.append(np.concatenate(self.misfits) / noise, self.penalty @ self.fitted)
        return values, np.vstack([self.jacobian / noise[:, None], self.penalty])

    @property
    def _jacobian_with_prior(self) -> np.ndarray:
        return np.vstack([self._whitened[1], np.eye(len(self.fitted)) / defaults.PRIOR_STD])

    @cached_property
    def covariance_factor(self) -> np.ndarray:
        """A matrix L for which LLᵀ is the covariance of the latent values."""
        _, sizes, directions = np.linalg.svd(self._jacobian_with_prior, full_matrices=False)
        return np.asarray(directions.T / sizes)

    @cached_property
    def gauss_newton_step(self) -> np.ndarray:
        """The step from the network's fit to the forward solve's own, within the bounds."""
        target = np.append(-self._whitened[0], 0 * self.fitted)
        bounds = tuple(self.bounds - self.fitted)
        solved = scipy.optimize.lsq_linear(self._jacobian_with_prior, target, bounds, "bvls")
        return np.asarray(solved.x)

    @property
    def _steps(self) -> np.ndarray:
        """The steps (latent values, fits) to each fit that the intervals reach."""
        return np.column_stack([self.gauss_newton_step, *self.other_steps])

    def propagate(
        self, sensitivities: np.ndarray, indices: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Return the error √(variance + bias²) of values with derivatives (..., latent values).

        They are by the latent values at these `indices`.
        """
        factor = np.linalg.qr(self.covariance_factor[indices].T)[1].T  # with fewer columns
        std = np.linalg.norm(sensitivities @ factor, axis=-1)
        return np.asarray(np.hypot(std, np.abs(sensitivities @ self._steps[indices]).max(axis=-1)))

    def findings(self) -> dict[str, Any]:
        """Return a single problem's entries of `result.json`."""
        fit = self.unknown_findings() if self.layout.by_name else {}
        return {"observations": self.observations()} | fit

    def unknown_findings(self) -> dict[str, Any]:
        """Return the entries of `result.json` on the unknowns."""
        unknowns = {name: self.summarise(name) for name in self.layout.by_name}
        return {"unknowns": unknowns, "inseparable": self.unidentifiable_groups()}

    def summarise(self, name: str) -> dict[str, Any]:
        """Return an unknown's `value`, its 95% interval `low` to `high`, and `on_bound`.

        For a function they are nested lists, on the grid whose lines are `at`.
        """
        unknown = self.layout.by_name[name]
        indices, fitted = unknown.indices, self.fitted[unknown.indices]
        lines, latent, basis = _on_band(unknown, fitted)
        shifts = basis @ self._steps[indices]
        std = np.linalg.norm(basis @ self.covariance_factor[indices], axis=1)
        restarted = _on_band(unknown, fitted + self.restart_difference[indices])[1]
        margin = self._t_quantile * np.hypot(std, restarted - latent)
        # One step towards the forward solve's fit is noisy at the ends of a function.
        is_moved = self.is_corrected and len(latent) == 1
        ends = {
            "value": latent + is_moved * shifts[:, 0],
            "low": latent + shifts.min(axis=1, initial=0) - margin,
            "high": latent + shifts.max(axis=1, initial=0) + margin,
        }
        low, high = unknown.network.limits if unknown.network else self.bounds[:, unknown.offset]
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
        is_estimated = any(series.noise is None for series in self.readings.series)
        freedom = self._degrees_of_freedom if is_estimated else 1e9
        return float(scipy.special.stdtrit(freedom, defaults.INTERVAL_QUANTILE))

    def unidentifiable_groups(self) -> list[list[str]]:
        """Return groups of unknowns of which the readings settle only a combination.

        An unknown that is alone in its group is not settled at all.
        """
        by_name, jacobian = self.layout.by_name, self._whitened[1]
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

    def observations(self, experiment: int = 0) -> dict[str, dict[str, Any]]:
        """Return each series' count, root mean square misfit, and noise as used and as declared."""
        rows = zip(self.readings.series, self.misfits, self.noise, strict=True)
        return {
            series.name: {
                "count": len(misfit),
                "misfit": float(rms(misfit)),
                "noise": float(noise),
                "given_noise": series.noise,
            }
            for series, misfit, noise in compress(rows, self.readings.owners == experiment)
        }


@dataclass(frozen=True, eq=False)
class MarginalPosterior:
    """What a posterior says of one experiment."""

    joint: Posterior
    experiment: int
    names: dict[str, str]  # each of its unknowns' name in the joint posterior

    @property
    def misfits(self) -> list[np.ndarray]:
        """For each of its series, the forward solve less the readings."""
        return list(compress(self.joint.misfits, self.joint.readings.owners == self.experiment))

    def propagate(self, sensitivities: np.ndarray) -> np.ndarray:
        """Return the error of values with derivatives (..., its latent values)."""
        return self.joint.propagate(sensitivities, self.joint.layout.select(self.names)[1])

    def findings(self) -> dict[str, Any]:
        """Return its entries of `result.json`: those of its series, and of its own unknowns."""
        own = {name: joint for name, joint in self.names.items() if name != joint}
        unknowns = {name: self.joint.summarise(joint) for name, joint in own.items()}
        return {"observations": self.joint.observations(self.experiment), "unknowns": unknowns}


def linearise_readings(pointwise: PointwiseError) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each series' misfits by the corrected solution, and their Jacobian together."""
    formulation, misfits = pointwise.formulation, []
    jacobians = [np.zeros((0, formulation.context.latents.size))]
    for series in formulation.problem.observations:
        rows = CollocationSystem(formulation.context, [formulation.observation_rows(series)])
        values, changes, _ = pointwise.responses(rows)
        misfits.append(np.nan_to_num(values + changes[:, 0]))
        jacobians.append(np.nan_to_num(changes[:, 1:]))
    return misfits, np.vstack(jacobians)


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
        coefficients = model.unknown_values[unknown.indices]
        lines, latent, _ = _on_band(unknown, coefficients)
        for field in lines.keys() - set(model.trial_functions[0].coordinates):
            ((low, high),) = unknown.spans  # which a solve may leave
            lines = {field: np.linspace(2 * low - high, 2 * high - low, 3 * len(latent) - 2)}
            latent = unknown.linearise_law(coefficients, lines[field], 0)[0]
        value = unknown.decode(latent).reshape(tuple(map(len, lines.values())))
        values[name] = lines | {"value": value} if lines else float(value)
    return values
