"""The root mean square error of one solution's fields, from whichever check is the better."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kacflow.defaults import estimators as defaults
from kacflow.estimators.solutions.classical import ClassicalSolution, evaluate_snapshots
from kacflow.estimators.solutions.limited import conserving_shifts, within_limits
from kacflow.estimators.solutions.normalisation import Normalisation
from kacflow.estimators.solutions.pointwise import PointwiseError
from kacflow.estimators.solutions.posterior import Posterior
from kacflow.models.solution import TimeWindowedSolution
from kacflow.problem.physical_limits import limit_notes
from kacflow.spaces.field import Field
from kacflow.spaces.norms import rms
from kacflow.spaces.points import Points
from kacflow.spaces.sampling import PointSet, count_points


class _AtQuadrature(NamedTuple):
    errors: np.ndarray  # (points, fields)
    rms: np.ndarray  # (fields,)
    uncertainty: np.ndarray  # (fields,): the root mean square effect of the unknowns' own error


class _ForwardError(NamedTuple):
    rms: np.ndarray  # (fields,)
    decided_by: ClassicalSolution | None  # None if the pointwise error decided it


@dataclass(frozen=True, eq=False)
class FieldErrors:
    """Combines the pointwise error, a classical solve and the uncertainty of the unknowns.

    Norms are over space and time, with the shape (fields,), in the fields' units.
    """

    pointwise: PointwiseError
    posterior: Posterior | None
    classical: ClassicalSolution | None

    @cached_property
    def shifts(self) -> np.ndarray | None:
        """What conserves the network's integrals, as `LimitedSolution` has it."""
        problem = self.pointwise.formulation.problem
        return conserving_shifts(self.pointwise.model, problem, limit_notes(problem))

    @cached_property
    def answer(self) -> TimeWindowedSolution:
        """The network within the problem's physical limits. It is this whose errors are stated."""
        problem = self.pointwise.formulation.problem
        return within_limits(self.pointwise.model, problem, limit_notes(problem), self.shifts)

    @cached_property
    def total(self) -> np.ndarray:
        """The stated error, √(forward² + uncertainty²). NaN where it is unverified."""
        rounding = 1e-15 * rms(self.pointwise.model(self.pointwise.sample_points), axis=0)
        return np.asarray(np.hypot(self._forward.rms, self._at_quadrature.uncertainty) + rounding)

    @property
    def deciding_solve(self) -> ClassicalSolution | None:
        """The classical solve, if the stated error rests on that and not on the pointwise error."""
        return self._forward.decided_by

    @property
    def shortfall(self) -> float:
        """How many times the forward error exceeds the pointwise error, at worst; at least 1."""
        return float(max(1, np.max(self._forward.rms / (self._at_quadrature.rms + 1e-300))))

    def uncertainty(self, sensitivities: np.ndarray) -> np.ndarray:
        """Return the effect of the unknowns' error, for sensitivities (..., latent values)."""
        if self.posterior is None or not sensitivities.shape[-1]:
            return np.zeros(sensitivities.shape[:-1])
        return self.posterior.propagate(sensitivities)

    @cached_property
    def _at_quadrature(self) -> _AtQuadrature:
        points, weights = self.pointwise.quadrature
        errors, sensitivities = self.pointwise.at(points, weights)
        if self.answer is not self.pointwise.model:
            errors = errors + (self.pointwise.model(points) - self.answer(points))
        with np.errstate(over="ignore"):
            uncertainty = rms(self.uncertainty(sensitivities), weights, axis=0)
            return _AtQuadrature(errors, rms(errors, weights, axis=0), uncertainty)

    @cached_property
    def _differences(self) -> Field:
        assert self.classical is not None
        return self.classical.differences(self.answer)

    @cached_property
    def _forward(self) -> _ForwardError:
        """The error with the unknowns taken as fitted.

        A classical solve whose gap to the network is well above its own error decides alone.
        Otherwise it confines the pointwise estimate to gap ± its error.
        """
        classical, is_unreliable = self.classical, bool(self.pointwise.unreliable_reason)
        estimate = self._at_quadrature.rms * (np.nan if is_unreliable else 1)
        if classical is None:
            return _ForwardError(estimate, None)
        gap = rms(self._differences.rms(), axis=0)
        between = self._error_between_snapshots(classical.times, estimate)
        if np.all(gap >= defaults.DECISIVE_RATIO * classical.error):
            return _ForwardError(np.hypot(gap, between), classical)
        # An estimate above what the solve allows has failed, as it can at a singular corner.
        upper = np.hypot(gap + classical.error, between)
        confined = np.fmin(np.maximum(estimate, gap - classical.error), upper)
        return _ForwardError(confined, classical if is_unreliable else None)

    def _error_between_snapshots(self, times: np.ndarray, estimate: np.ndarray) -> np.ndarray:
        """Return the part of the estimate that comes and goes between snapshots at these times."""
        if self.pointwise.formulation.problem.domain.steady:
            return np.zeros(len(estimate))
        points, weights = self.pointwise.quadrature
        errors, _ = self.pointwise.at(points | {"t": np.resize(times, len(weights))}, weights)
        visible = defaults.BETWEEN_SNAPSHOTS_RATIO * rms(errors, weights, axis=0)
        return np.asarray(np.sqrt(np.fmax(estimate**2 - visible**2, 0)))

    @cached_property
    def normalisation(self) -> Normalisation:
        """The fields' scales, from the check's solution: a wrong network may vary by any amount."""
        pointwise, formulation = self.pointwise, self.pointwise.formulation
        domain, (points, weights) = formulation.problem.domain, pointwise.quadrature
        initial = points | ({} if domain.steady else {"t": np.full(len(weights), domain.time.low)})
        truth, start = self.answer(points), pointwise.model(initial)
        is_unreliable = bool(pointwise.unreliable_reason)
        is_missed = is_unreliable or np.any(self._at_quadrature.rms < self._forward.rms / 2)
        if is_missed and self.classical:
            in_space = Points(domain, {axis: points[axis] for axis in domain.axes}, scattered=True)
            rows = np.arange(len(weights))
            truth = self.classical.solution.at(in_space)[rows % len(self.classical.times), :, rows]
        elif not is_unreliable and not pointwise.second_model:
            truth = truth + np.nan_to_num(self._at_quadrature.errors)
            start = start + np.nan_to_num(pointwise.at(initial, weights)[0])
        errors, amplitudes = self.total, formulation.scales.amplitudes
        with np.errstate(over="ignore"):
            return Normalisation.from_fields(
                truth, None if domain.steady else start, weights, errors, amplitudes
            )

    @cached_property
    def sampled(self) -> tuple[np.ndarray, PointSet]:
        """Errors (points, fields) by the check that decided, up to their sign; and those points."""
        if (classical := self.deciding_solve) is None:
            return self._at_quadrature.errors, self.pointwise.quadrature[0]
        nodes, times = classical.points.to_array(), classical.times
        columns = np.tile(nodes, (len(times), 1)).T
        points = dict(zip(classical.points.coordinates, columns, strict=True))
        if "t" in self.pointwise.sample_points:
            points["t"] = times.repeat(len(nodes))
        errors = np.moveaxis(self._differences.coefficients, 1, -1)
        return errors.reshape(count_points(points), -1), points

    def reference(self, points: Points, times: np.ndarray) -> np.ndarray:
        """Return the deciding check's solution (times, fields, points), at `snapshot_times`."""
        if classical := self.deciding_solve:
            return classical.levelled_with(self.pointwise.model)[classical.rows(times)].at(points)
        errors = []
        for time in times:
            when = {} if points.domain.steady else {"t": np.full(points.shape, time)}
            errors.append(self.pointwise.at(points.coordinates | when)[0].T)
        return np.asarray(evaluate_snapshots(self.pointwise.model, points, times) + errors)
