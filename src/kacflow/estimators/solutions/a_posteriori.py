"""One solution's error, from checks that share nothing with its training but the problem."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sympy import Expr

from kacflow.errors import InputError, SolveError
from kacflow.estimators.solutions.classical import (
    ClassicalSolution,
    evaluate_snapshots,
    forward_problem,
    solve_classically,
)
from kacflow.estimators.solutions.correction import DefectCorrection, solve_corrections
from kacflow.estimators.solutions.normalisation import Normalisation
from kacflow.estimators.solutions.output_errors import OutputEvaluator, rms
from kacflow.estimators.solutions.posterior import Posterior, band_points
from kacflow.methods.collocation.evidence import Hyperparameters
from kacflow.methods.collocation.null_space import undetermined_field
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import CollocationSystem
from kacflow.models.solution import TimeWindowedSolution
from kacflow.networks.jets import MultiIndexSet
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.forms.strong import nullspace_fields
from kacflow.problem.language.symbolic import reductions_in
from kacflow.problem.outputs import coordinates_of, varies_in_space
from kacflow.spaces.field import Field
from kacflow.spaces.points import Points
from kacflow.spaces.sampling import (
    PointSet,
    concat_points,
    count_points,
    sample_interior,
    select_points,
)
from kacflow.training.budget import Budget

OUTPUT_NODES = 3000
_SAMPLE_POINTS = 30_000
_DECISIVE_RATIO = 3.0  # a classical solve decides alone if the gap is this many times its own error
_DEADLINE_FRACTION = 0.95  # the share of the seconds after which no further Newton step starts
_SWITCH_PERTURBATION = (
    0.02  # the share of a field's variation that flips a switch at enough points to count
)


@dataclass(frozen=True, eq=False)
class APosterioriEstimate:
    statement: CollocationProblem
    model: TimeWindowedSolution
    evidence: Hyperparameters
    budget: Budget
    forward: ClassicalSolution | None  # solved beforehand, where nothing is unknown
    second_model: TimeWindowedSolution | None  # where the conditions do not settle the solution

    @cached_property
    def corrections(self) -> list[DefectCorrection]:
        observed = (
            [] if self.statement.determined else self.evidence.data_rows(self.statement, None)
        )
        local = [rows for rows in observed if not reductions_in(rows.terms[0])]
        return solve_corrections(
            self.statement,
            self.model,
            local,
            self.budget.work_budget,
            self.budget.deadline(_DEADLINE_FRACTION),
        )

    @property
    def _unreliable_reason(self) -> str | None:
        return None if self.second_model else self.corrections[-1].unreliable_reason

    @cached_property
    def failure(self) -> str | None:
        """Why the network cannot stand as the solution, whatever the size of its stated error."""
        problem = self.statement.problem
        if self._unreliable_reason and not self.classical:
            return f"The error cannot be verified: {self._unreliable_reason}."
        if (
            self._unreliable_reason
            or not problem.domain.steady
            or problem.observations
            or self.second_model
        ):
            return None
        if is_linear(problem):  # which was tested before training
            return None
        (correction,), orders = self.corrections, self.statement.context.orders
        field = undetermined_field(
            self.statement,
            lambda places: correction.corrected_jets(places, orders),
            correction.relative_residual,
        )
        return field and (
            f"The problem is singular at the network's answer: {field} can change with no effect "
            "on the residuals, so there is no solution or more than one. Add a condition that "
            f"holds {field}, or move the coefficients away from the critical value."
        )

    def _correction_jets(self, places: PointSet, orders: MultiIndexSet) -> np.ndarray:
        """(points, orders, fields, 1 + latent values): the corrections, and the slopes."""
        times = places.get("t", np.zeros(count_points(places)))
        windows = np.searchsorted([c.span.high for c in self.corrections[:-1]], times)
        result = np.empty(
            (
                len(times),
                len(orders),
                len(self.statement.problem.fields),
                1 + len(self.model.unknown_values),
            )
        )
        for window in np.unique(windows):
            result[windows == window] = self.corrections[window].jets(
                select_points(places, windows == window), orders, slice(None)
            )
        return result

    def _responses(
        self, collocation: CollocationSystem
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' values, their changes (rows, 1 + latent values), and the fields' own."""
        orders = collocation.context.orders
        linear = collocation.linearise(
            self.model.jets(collocation.points, orders), self.model.unknown_values
        )
        own = self._correction_jets(collocation.points, orders)
        changes = np.einsum("psf,psfc->cp", linear.d_jets, own[linear.points])
        changes = np.stack(list(map(linear.sum_by_row, changes)), axis=1)
        return linear.values, changes + np.pad(linear.d_unknowns, [(0, 0), (1, 0)]), own[..., 0]

    @cached_property
    def posterior(self) -> Posterior | None:
        statement, fitted = self.statement, self.model.unknown_values
        if not statement.problem.observations:
            return None
        parts = [
            self._responses(CollocationSystem(statement.context, [statement.observation_rows(s)]))
            for s in statement.problem.observations
        ]
        misfits = [values + changes[:, 0] for values, changes, _ in parts]
        slopes = np.vstack([changes[:, 1:] for _, changes, _ in parts])
        doubt = self.second_model.unknown_values - fitted if self.second_model else 0 * fitted
        return Posterior(
            statement,
            self.evidence,
            fitted,
            list(map(np.nan_to_num, misfits)),
            np.nan_to_num(slopes),
            doubt,
        )

    def _uncertainty(self, slopes: np.ndarray) -> np.ndarray:
        """What the unknowns' own error does to values with these slopes (..., latent values)."""
        if self.posterior is None or not len(self.model.unknown_values):
            return np.zeros(slopes.shape[:-1])
        return np.asarray(
            np.hypot(
                np.linalg.norm(slopes @ self.posterior.covariance_factor, axis=-1),
                slopes @ self.posterior.gauss_newton_step,
            )
        )

    @cached_property
    def classical(self) -> ClassicalSolution | None:
        problem = self.statement.problem
        if not problem.unknowns or not self.statement.determined:
            return self.forward
        values: dict[str, Any] = {}
        for name, latent in self.model.unknowns.by_name.items():
            lines, basis = band_points(latent)
            value = latent.decode(basis @ self.model.unknown_values[latent.indices]).reshape(
                tuple(map(len, lines.values()))
            )
            values[name] = lines | {"value": value} if lines else float(value)
        try:
            return solve_classically(forward_problem(problem, values), self.budget)
        except (InputError, SolveError):  # the fit may have left the range in which it is sound
            return None

    @cached_property
    def sample_points(self) -> PointSet:
        return sample_interior(
            self.statement.problem.domain,
            _SAMPLE_POINTS // (1 + len(self.model.unknown_values) // 8),
            np.random.default_rng(2),
        )

    @cached_property
    def _quadrature(self) -> tuple[PointSet, np.ndarray]:
        """Points that crowd into thin layers as the cells do, and weights that sum to one."""
        domain, rng = self.statement.problem.domain, np.random.default_rng(2)
        count = count_points(self.sample_points) // len(self.corrections)
        places, volumes = zip(
            *(c.quadrature(domain, count, rng) for c in self.corrections), strict=True
        )
        return concat_points(*places), np.concatenate(volumes) / sum(map(np.sum, volumes))

    def _pointwise_errors(
        self, places: PointSet, weights: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """(points, fields): the truth less the network; and the slopes by the latent values."""
        changes = self._correction_jets(
            places, MultiIndexSet.closure([(0,) * len(self.model.trial_functions[0].coordinates)])
        )[:, 0]
        errors, slopes = changes[..., 0], changes[..., 1:]
        if self.second_model:  # a solve that is not stable would only show its own rounding
            return self.second_model(places) - self.model(places), slopes
        problem = self.statement.problem
        if (floating := np.isin(problem.fields, nullspace_fields(problem))).any():
            errors = errors - floating * _mean_at_each_time(errors, places, weights)
        return errors, slopes

    @cached_property
    def _quadrature_errors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """At the quadrature's points: the errors; their size; and that of the uncertainty."""
        places, weights = self._quadrature
        errors, slopes = self._pointwise_errors(places, weights)
        with np.errstate(over="ignore"):
            return errors, _rms(errors, weights), _rms(self._uncertainty(slopes), weights)

    @cached_property
    def _differences(self) -> Field | None:
        return self.classical.differences(self.model) if self.classical else None

    @cached_property
    def _forward_error(self) -> tuple[np.ndarray, bool]:
        """(fields,), with the unknowns as fitted; and whether the classical solve decided it."""
        estimate, classical = self._quadrature_errors[1], self.classical
        estimate = estimate * np.nan if self._unreliable_reason else estimate
        if classical is None or self._differences is None:
            return estimate, False
        gap = _rms(self._differences.rms())
        unseen = self._error_between_snapshots(classical.times, estimate)
        if np.all(gap >= _DECISIVE_RATIO * classical.error):
            return np.hypot(gap, unseen), True
        # An estimate above what the solve allows has failed, as it can at a singular corner.
        most = np.hypot(gap + classical.error, unseen)
        return np.fmin(np.maximum(estimate, gap - classical.error), most), bool(
            self._unreliable_reason
        )

    def _error_between_snapshots(self, times: np.ndarray, estimate: np.ndarray) -> np.ndarray:
        """(fields,): the part of the error that comes and goes between the solve's frames."""
        if self.statement.problem.domain.steady:
            return np.zeros(len(estimate))
        places, weights = self._quadrature
        frames = places | {"t": np.resize(times, len(weights))}
        seen = _rms(self._pointwise_errors(frames, weights)[0], weights)
        return np.asarray(np.sqrt(np.fmax(estimate**2 - (2 * seen) ** 2, 0)))

    @property
    def description(self) -> str:
        if self.second_model:
            return "a second network, trained from another start"
        if self._forward_error[1] and self.classical:
            return f"the {self.classical.solver} solver"
        return "a spline solve for the error that the residual drives"

    @cached_property
    def _field_errors(self) -> np.ndarray:
        rounding = 1e-15 * _rms(self.model(self.sample_points))
        return np.asarray(np.hypot(self._forward_error[0], self._quadrature_errors[2]) + rounding)

    @cached_property
    def errors(self) -> np.ndarray:
        """Of the fields, and then of the outputs. NaN where it is unverified."""
        return np.append(self._field_errors, [error for error, _, _ in self._outputs])

    @cached_property
    def _outputs(self) -> list[tuple[float, np.ndarray, np.ndarray]]:
        with np.errstate(all="ignore"):
            outputs = self.statement.problem.outputs.values()
            return [self._output(index, output) for index, output in enumerate(outputs)]

    def _output(self, index: int, expression: Expr) -> tuple[float, np.ndarray, np.ndarray]:
        """Its error; some of its values; and those values as the check has them."""
        language = self.statement.context
        varies = coordinates_of(expression, language.problem.domain)
        count = 1 if not varies else 12 if reductions_in(expression) else 4000
        output = OutputEvaluator(
            language,
            expression,
            self.model,
            select_points(self.sample_points, slice(count)),
            OUTPUT_NODES,
        )
        values, changes, own = self._responses(output.rows)
        if other := self.second_model:
            own = other.jets(output.rows.points, language.orders) - output.jets
            moved = output.rows.values(output.jets + own, other.unknown_values) - values
        else:
            own = own * max(
                1, np.max(self._forward_error[0] / (self._quadrature_errors[1] + 1e-300))
            )
            moved = output.response(own)
        gain = max(
            1, _SWITCH_PERTURBATION / np.max(self._field_errors / self._field_normalisation.scales)
        )
        parts = [rms(moved), output.switching_error(own, gain), output.quadrature_error()]
        error = np.nan if self._unreliable_reason else float(np.linalg.norm(parts))
        if solved := self._classical_output_gap(index, output):
            gap, own_error = solved
            error = gap + own_error if np.isnan(error) else max(error, gap - own_error)
        error = np.hypot(error, rms(self._uncertainty(changes[:, 1:]))) + 1e-15 * rms(values)
        return float(error), values, values if self._unreliable_reason or other else values + moved

    def _classical_output_gap(
        self, index: int, output: OutputEvaluator
    ) -> tuple[float, float] | None:
        """For one number at each time: its gap to the classical solve's, and that one's error."""
        classical, domain = self.classical, self.statement.problem.domain
        if not classical or varies_in_space(output.expression, domain) or not classical.outputs:
            return None
        places = select_points(self.sample_points, slice(len(classical.times)))
        places |= {} if domain.steady else {"t": classical.times}
        values, errors = classical.outputs
        return rms(replace(output, points=places).values - values[:, index]), float(errors[index])

    @cached_property
    def output_values(self) -> list[np.ndarray]:
        return [values for _, values, _ in self._outputs]

    @cached_property
    def _field_normalisation(self) -> Normalisation:
        """From the check's own solution, since a wrong network may vary by any amount."""
        domain, (places, weights) = self.statement.problem.domain, self._quadrature
        first = places | ({} if domain.steady else {"t": np.full(len(weights), domain.time.low)})
        truth, start = self.model(places), self.model(first)
        is_missed = self._unreliable_reason or np.any(
            self._quadrature_errors[1] < self._forward_error[0] / 2
        )
        if is_missed and (classical := self.classical):
            points = Points(domain, {axis: places[axis] for axis in domain.axes}, scattered=True)
            frames = np.resize(np.arange(len(classical.times)), len(weights))
            truth = classical.solution.at(points)[frames, :, np.arange(len(frames))]
        elif not self._unreliable_reason and not self.second_model:
            truth = truth + np.nan_to_num(self._quadrature_errors[0])
            start = start + np.nan_to_num(self._pointwise_errors(first, weights)[0])
        errors, amplitudes = self._field_errors, self.statement.scales.amplitudes
        with np.errstate(over="ignore"):
            return Normalisation.from_fields(
                truth, None if domain.steady else start, weights, errors, amplitudes
            )

    @cached_property
    def normalisation(self) -> Normalisation:
        """Of the fields, and then of the outputs."""
        return self._field_normalisation.with_outputs(
            [(truth, error) for error, _, truth in self._outputs]
        )

    @cached_property
    def sampled_errors(self) -> tuple[np.ndarray, PointSet]:
        """(points, fields) by the check that decided, and those points."""
        if not (self._forward_error[1] and self.classical and self._differences is not None):
            return self._quadrature_errors[0], self._quadrature[0]
        points, times = self.classical.points, self.classical.times
        places = dict(
            zip(points.coordinates, np.tile(points.to_array(), (len(times), 1)).T, strict=True)
        )
        places |= {
            name: times.repeat(len(points.to_array())) for name in self.sample_points if name == "t"
        }
        errors = np.moveaxis(self._differences.coefficients, 1, -1)
        return errors.reshape(count_points(places), -1), places

    def max_errors(self) -> list[tuple[float, dict[str, float]]]:
        """For each field, the largest error that the check saw, and its place."""
        errors, places = self.sampled_errors
        rows = np.nan_to_num(np.abs(errors)).argmax(axis=0)
        return [
            (abs(float(errors[row, i])), {n: float(v[row]) for n, v in places.items()})
            for i, row in enumerate(rows)
        ]

    def reference(self, points: Points, times: np.ndarray) -> np.ndarray:
        """(times, fields, points): the check's own solution, at some of `frame_times`."""
        if self._forward_error[1] and self.classical:
            known = self.classical.times
            nearest = np.searchsorted(known, times).clip(max=len(known) - 1)
            return self.classical.solution[nearest].at(points)
        steady = points.domain.steady
        frames = [
            points.coordinates | ({} if steady else {"t": np.full(points.shape, time)})
            for time in times
        ]
        return evaluate_snapshots(self.model, points, times) + np.array(
            [self._pointwise_errors(places)[0].T for places in frames]
        )


def _rms(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    return np.asarray(np.sqrt(np.average(np.square(values), axis=0, weights=weights)))


def _mean_at_each_time(
    values: np.ndarray, places: PointSet, weights: np.ndarray | None
) -> np.ndarray:
    times = places.get("t", np.zeros(len(values)))
    weights = np.ones(len(values)) if weights is None else weights
    bins = np.digitize(times, np.linspace(times.min(), times.max(), 31)[1:-1])
    totals = np.bincount(bins, weights) + 1e-300
    return np.stack([(np.bincount(bins, weights * own) / totals)[bins] for own in values.T], axis=1)
