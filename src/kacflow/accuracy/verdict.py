"""One solution's error, from checks that share nothing with its training but the problem."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sympy import Expr

from kacflow.accuracy.classical import Classical, on_frames, solve_classically, with_fitted
from kacflow.accuracy.correction import Correction, correct
from kacflow.accuracy.intervals import Posterior, band_points
from kacflow.accuracy.output_errors import Output, rms
from kacflow.accuracy.yardsticks import Yardsticks
from kacflow.errors import InputError, SolveError
from kacflow.methods.collocation.evidence import Evidence
from kacflow.methods.collocation.rows import Collocation
from kacflow.methods.collocation.singular import undetermined_field
from kacflow.methods.collocation.statement import Statement
from kacflow.model.patchwork import Patchwork
from kacflow.networks.jets import Orders
from kacflow.problem.outputs import coordinates_of, varies_in_space
from kacflow.problem.strong import floating_fields
from kacflow.problem.symbolic import reductions_in
from kacflow.problem.traits import is_linear
from kacflow.space.places import Places, chosen, count_of, in_domain, joined
from kacflow.space.points import Points
from kacflow.training.budget import Budget

OUTPUT_NODES = 3000
_SAMPLE = 30_000
_SURE = 3.0  # a classical solve decides alone if the gap is this many times its own error
_LATEST = 0.95  # the share of the seconds after which no further Newton step starts
_FLIPPING = 0.02  # the share of a field's variation that flips a switch at enough points to count


@dataclass(frozen=True, eq=False)
class Verdict:
    statement: Statement
    model: Patchwork
    evidence: Evidence
    budget: Budget
    forward: Classical | None  # solved beforehand, where nothing is unknown
    second_try: Patchwork | None  # where the conditions do not settle the solution

    @cached_property
    def corrections(self) -> list[Correction]:
        observed = [] if self.statement.determined else self.evidence.rows(self.statement, None)
        local = [rows for rows in observed if not reductions_in(rows.terms[0])]
        return correct(
            self.statement, self.model, local, self.budget.effort, self.budget.deadline(_LATEST)
        )

    @property
    def _doubt(self) -> str | None:
        return None if self.second_try else self.corrections[-1].doubt

    @cached_property
    def failure(self) -> str | None:
        """Why the network cannot stand as the solution, whatever the size of its stated error."""
        problem = self.statement.problem
        if self._doubt and not self.classical:
            return f"The error cannot be verified: {self._doubt}."
        if self._doubt or not problem.domain.steady or problem.observations or self.second_try:
            return None
        if is_linear(problem):  # which was tested before training
            return None
        (correction,), orders = self.corrections, self.statement.language.orders
        field = undetermined_field(
            self.statement, lambda places: correction.corrected(places, orders), correction.leftover
        )
        return field and (
            f"The problem is singular at the network's answer: {field} can change with no effect "
            "on the residuals, so there is no solution or more than one. Add a condition that "
            f"holds {field}, or move the coefficients away from the critical value."
        )

    def _changes(self, places: Places, orders: Orders) -> np.ndarray:
        """(points, orders, fields, 1 + latent values): the corrections, and the slopes."""
        times = places.get("t", np.zeros(count_of(places)))
        windows = np.searchsorted([c.span.high for c in self.corrections[:-1]], times)
        result = np.empty(
            (
                len(times),
                len(orders),
                len(self.statement.problem.fields),
                1 + len(self.model.fitted),
            )
        )
        for window in np.unique(windows):
            result[windows == window] = self.corrections[window].jets(
                chosen(places, windows == window), orders, slice(None)
            )
        return result

    def _responses(self, collocation: Collocation) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' values, their changes (rows, 1 + latent values), and the fields' own."""
        orders = collocation.language.orders
        linear = collocation.linearised(
            self.model.jets(collocation.places, orders), self.model.fitted
        )
        own = self._changes(collocation.places, orders)
        changes = np.einsum("psf,psfc->cp", linear.slopes, own[linear.points])
        changes = np.stack(list(map(linear.summed, changes)), axis=1)
        return linear.values, changes + np.pad(linear.by_latent, [(0, 0), (1, 0)]), own[..., 0]

    @cached_property
    def posterior(self) -> Posterior | None:
        statement, fitted = self.statement, self.model.fitted
        if not statement.problem.observations:
            return None
        parts = [
            self._responses(Collocation(statement.language, [statement.observed(s)]))
            for s in statement.problem.observations
        ]
        misfits = [values + changes[:, 0] for values, changes, _ in parts]
        slopes = np.vstack([changes[:, 1:] for _, changes, _ in parts])
        doubt = self.second_try.fitted - fitted if self.second_try else 0 * fitted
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
        if self.posterior is None or not len(self.model.fitted):
            return np.zeros(slopes.shape[:-1])
        return np.asarray(
            np.hypot(
                np.linalg.norm(slopes @ self.posterior.root, axis=-1), slopes @ self.posterior.shift
            )
        )

    @cached_property
    def classical(self) -> Classical | None:
        problem = self.statement.problem
        if not problem.unknowns or not self.statement.determined:
            return self.forward
        values: dict[str, Any] = {}
        for name, latent in self.model.latents.each.items():
            lines, basis = band_points(latent)
            value = latent.value(basis @ self.model.fitted[latent.part]).reshape(
                tuple(map(len, lines.values()))
            )
            values[name] = lines | {"value": value} if lines else float(value)
        try:
            return solve_classically(with_fitted(problem, values), self.budget)
        except (InputError, SolveError):  # the fit may have left the range in which it is sound
            return None

    @cached_property
    def sample(self) -> Places:
        return in_domain(
            self.statement.problem.domain,
            _SAMPLE // (1 + len(self.model.fitted) // 8),
            np.random.default_rng(2),
        )

    @cached_property
    def _quadrature(self) -> tuple[Places, np.ndarray]:
        """Points that crowd into thin layers as the cells do, and weights that sum to one."""
        domain, rng = self.statement.problem.domain, np.random.default_rng(2)
        count = count_of(self.sample) // len(self.corrections)
        places, volumes = zip(
            *(c.quadrature(domain, count, rng) for c in self.corrections), strict=True
        )
        return joined(*places), np.concatenate(volumes) / sum(map(np.sum, volumes))

    def _own_errors(
        self, places: Places, weights: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """(points, fields): the truth less the network; and the slopes by the latent values."""
        changes = self._changes(
            places, Orders.including([(0,) * len(self.model.trials[0].coordinates)])
        )[:, 0]
        errors, slopes = changes[..., 0], changes[..., 1:]
        if self.second_try:  # a solve that is not stable would only show its own rounding
            return self.second_try(places) - self.model(places), slopes
        problem = self.statement.problem
        if (floating := np.isin(problem.fields, floating_fields(problem))).any():
            errors = errors - floating * _mean_at_each_time(errors, places, weights)
        return errors, slopes

    @cached_property
    def _sampled(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """At the quadrature's points: the errors; their size; and that of the uncertainty."""
        places, weights = self._quadrature
        errors, slopes = self._own_errors(places, weights)
        with np.errstate(over="ignore"):
            return errors, _rms(errors, weights), _rms(self._uncertainty(slopes), weights)

    @cached_property
    def _differences(self) -> np.ndarray | None:
        return self.classical.differences(self.model) if self.classical else None

    @cached_property
    def _solving_error(self) -> tuple[np.ndarray, bool]:
        """(fields,), with the unknowns as fitted; and whether the classical solve decided it."""
        estimate, classical = self._sampled[1], self.classical
        estimate = estimate * np.nan if self._doubt else estimate
        if classical is None or self._differences is None:
            return estimate, False
        gap = _rms(classical.space.rms(self._differences))
        unseen = self._between_frames(classical.times, estimate)
        if np.all(gap >= _SURE * classical.error):
            return np.hypot(gap, unseen), True
        # An estimate above what the solve allows has failed, as it can at a singular corner.
        most = np.hypot(gap + classical.error, unseen)
        return np.fmin(np.maximum(estimate, gap - classical.error), most), bool(self._doubt)

    def _between_frames(self, times: np.ndarray, estimate: np.ndarray) -> np.ndarray:
        """(fields,): the part of the error that comes and goes between the solve's frames."""
        if self.statement.problem.domain.steady:
            return np.zeros(len(estimate))
        places, weights = self._quadrature
        frames = places | {"t": np.resize(times, len(weights))}
        seen = _rms(self._own_errors(frames, weights)[0], weights)
        return np.asarray(np.sqrt(np.fmax(estimate**2 - (2 * seen) ** 2, 0)))

    @property
    def check(self) -> str:
        if self.second_try:
            return "a second network, trained from another start"
        if self._solving_error[1] and self.classical:
            return f"the {self.classical.solver} solver"
        return "a spline solve for the error that the residual drives"

    @cached_property
    def _field_errors(self) -> np.ndarray:
        rounding = 1e-15 * _rms(self.model(self.sample))
        return np.asarray(np.hypot(self._solving_error[0], self._sampled[2]) + rounding)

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
        language = self.statement.language
        varies = coordinates_of(expression, language.problem.domain)
        count = 1 if not varies else 12 if reductions_in(expression) else 4000
        output = Output(
            language, expression, self.model, chosen(self.sample, slice(count)), OUTPUT_NODES
        )
        values, changes, own = self._responses(output.rows)
        if other := self.second_try:
            own = other.jets(output.rows.places, language.orders) - output.jets
            moved = output.rows.values(output.jets + own, other.fitted) - values
        else:
            own = own * max(1, np.max(self._solving_error[0] / (self._sampled[1] + 1e-300)))
            moved = output.moved(own)
        gain = max(1, _FLIPPING / np.max(self._field_errors / self._of_fields.scales))
        parts = [rms(moved), output.switching_error(own, gain), output.quadrature_error()]
        error = np.nan if self._doubt else float(np.linalg.norm(parts))
        if solved := self._solved_output(index, output):
            gap, own_error = solved
            error = gap + own_error if np.isnan(error) else max(error, gap - own_error)
        error = np.hypot(error, rms(self._uncertainty(changes[:, 1:]))) + 1e-15 * rms(values)
        return float(error), values, values if self._doubt or other else values + moved

    def _solved_output(self, index: int, output: Output) -> tuple[float, float] | None:
        """For one number at each time: its gap to the classical solve's, and that one's error."""
        classical, domain = self.classical, self.statement.problem.domain
        if not classical or varies_in_space(output.expression, domain) or not classical.outputs:
            return None
        places = chosen(self.sample, slice(len(classical.times)))
        places |= {} if domain.steady else {"t": classical.times}
        values, errors = classical.outputs
        return rms(replace(output, places=places).values - values[:, index]), float(errors[index])

    @cached_property
    def output_values(self) -> list[np.ndarray]:
        return [values for _, values, _ in self._outputs]

    @cached_property
    def _of_fields(self) -> Yardsticks:
        """From the check's own solution, since a wrong network may vary by any amount."""
        domain, (places, weights) = self.statement.problem.domain, self._quadrature
        first = places | ({} if domain.steady else {"t": np.full(len(weights), domain.time.low)})
        truth, start = self.model(places), self.model(first)
        is_missed = self._doubt or np.any(self._sampled[1] < self._solving_error[0] / 2)
        if is_missed and (classical := self.classical):
            points = Points(domain, {axis: places[axis] for axis in domain.axes}, scattered=True)
            frames = np.resize(np.arange(len(classical.times)), len(weights))
            truth = classical.space.at(classical.values, points)[frames, :, np.arange(len(frames))]
        elif not self._doubt and not self.second_try:
            truth = truth + np.nan_to_num(self._sampled[0])
            start = start + np.nan_to_num(self._own_errors(first, weights)[0])
        errors, amplitudes = self._field_errors, self.statement.sizes.amplitudes
        with np.errstate(over="ignore"):
            return Yardsticks.of_fields(
                truth, None if domain.steady else start, weights, errors, amplitudes
            )

    @cached_property
    def yardsticks(self) -> Yardsticks:
        """Of the fields, and then of the outputs."""
        return self._of_fields.with_outputs([(truth, error) for error, _, truth in self._outputs])

    @cached_property
    def seen_errors(self) -> tuple[np.ndarray, Places]:
        """(points, fields) by the check that decided, and those points."""
        if not (self._solving_error[1] and self.classical and self._differences is not None):
            return self._sampled[0], self._quadrature[0]
        points, times = self.classical.points, self.classical.times
        places = dict(
            zip(points.coordinates, np.tile(points.listed(), (len(times), 1)).T, strict=True)
        )
        places |= {name: times.repeat(len(points.listed())) for name in self.sample if name == "t"}
        return np.moveaxis(self._differences, 1, -1).reshape(count_of(places), -1), places

    def largest(self) -> list[tuple[float, dict[str, float]]]:
        """For each field, the largest error that the check saw, and its place."""
        errors, places = self.seen_errors
        rows = np.nan_to_num(np.abs(errors)).argmax(axis=0)
        return [
            (abs(float(errors[row, i])), {n: float(v[row]) for n, v in places.items()})
            for i, row in enumerate(rows)
        ]

    def reference(self, points: Points, times: np.ndarray) -> np.ndarray:
        """(times, fields, points): the check's own solution, at some of `frame_times`."""
        if self._solving_error[1] and self.classical:
            return self.classical.space.at(
                self.classical.values[
                    np.searchsorted(self.classical.times, times).clip(
                        max=len(self.classical.times) - 1
                    )
                ],
                points,
            )
        steady = points.domain.steady
        frames = [
            points.coordinates | ({} if steady else {"t": np.full(points.shape, time)})
            for time in times
        ]
        return on_frames(self.model, points, times) + np.array(
            [self._own_errors(places)[0].T for places in frames]
        )


def _rms(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    return np.asarray(np.sqrt(np.average(np.square(values), axis=0, weights=weights)))


def _mean_at_each_time(
    values: np.ndarray, places: Places, weights: np.ndarray | None
) -> np.ndarray:
    times = places.get("t", np.zeros(len(values)))
    weights = np.ones(len(values)) if weights is None else weights
    bins = np.digitize(times, np.linspace(times.min(), times.max(), 31)[1:-1])
    totals = np.bincount(bins, weights) + 1e-300
    return np.stack([(np.bincount(bins, weights * own) / totals)[bins] for own in values.T], axis=1)
