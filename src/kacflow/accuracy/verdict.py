"""One solution's error, from checks that share nothing with its training but the problem."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sympy import Expr

from kacflow.accuracy.classical import Classical, on_frames, solve_classically, with_fitted
from kacflow.accuracy.correction import Correction, correct
from kacflow.accuracy.intervals import Posterior, band_points
from kacflow.errors import InputError
from kacflow.methods.collocation.evidence import Evidence
from kacflow.methods.collocation.rows import Collocation, Language, Rows
from kacflow.methods.collocation.statement import Statement, rule_of
from kacflow.model.patchwork import Patchwork
from kacflow.networks.jets import Orders
from kacflow.problem.strong import floating_fields
from kacflow.problem.symbolic import reductions_in
from kacflow.space.places import Places, chosen, count_of, in_domain
from kacflow.space.points import Points

OUTPUT_NODES = 3000
_SAMPLE = 30_000
_CAUTIOUS = 6.0  # about how much a classical solve overstates its own error
_SURE = 3.0  # a classical solve decides alone if the gap is this many times its own error


@dataclass(frozen=True, eq=False)
class Verdict:
    statement: Statement
    model: Patchwork
    evidence: Evidence
    effort: float
    forward: Classical | None  # solved beforehand, where nothing is unknown
    second_try: Patchwork | None  # where the conditions do not settle the solution

    @cached_property
    def corrections(self) -> list[Correction]:
        observed = [] if self.statement.determined else self.evidence.rows(self.statement, None)
        local = [rows for rows in observed if not reductions_in(rows.terms[0])]
        return correct(self.statement, self.model, local, self.effort)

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

    def _responses(
        self, language: Language, rows: Rows
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The values, their changes (rows, 1 + latent values), and a second try's difference."""
        collocation = Collocation(language, [rows])
        linear = collocation.linearised(
            self.model.jets(collocation.places, language.orders), self.model.fitted
        )
        changes = np.einsum(
            "psf,psfc->cp",
            linear.slopes,
            self._changes(collocation.places, language.orders)[linear.points],
        )
        changes = np.stack(list(map(linear.summed, changes)), axis=1) + np.pad(
            linear.by_latent, [(0, 0), (1, 0)]
        )
        other = self.second_try
        again = (
            collocation.values(other.jets(collocation.places, language.orders), other.fitted)
            if other
            else linear.values
        )
        return linear.values, changes, again - linear.values

    @cached_property
    def posterior(self) -> Posterior | None:
        statement, fitted = self.statement, self.model.fitted
        if not statement.problem.observations:
            return None
        parts = [
            self._responses(statement.language, statement.observed(s))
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
            return solve_classically(with_fitted(problem, values), self.effort)
        except InputError:  # the fit may have left the range in which the problem is sound
            return None

    @cached_property
    def sample(self) -> Places:
        return in_domain(
            self.statement.problem.domain,
            _SAMPLE // (1 + len(self.model.fitted) // 8),
            np.random.default_rng(2),
        )

    def _own_errors(self, places: Places) -> tuple[np.ndarray, np.ndarray]:
        """(points, fields): the truth less the network; and the slopes by the latent values."""
        changes = self._changes(
            places, Orders.including([(0,) * len(self.model.trials[0].coordinates)])
        )[:, 0]
        if self.second_try:  # a solve that is not stable would only show its own rounding
            return self.second_try(places) - self.model(places), changes[..., 1:]
        problem = self.statement.problem
        floating = np.isin(problem.fields, floating_fields(problem))
        return changes[..., 0] - floating * _mean_at_each_time(changes[..., 0], places), changes[
            ..., 1:
        ]

    @cached_property
    def _sampled(self) -> tuple[np.ndarray, np.ndarray]:
        errors, slopes = self._own_errors(self.sample)
        return errors, _rms(self._uncertainty(slopes))

    @cached_property
    def _differences(self) -> np.ndarray | None:
        return self.classical.differences(self.model) if self.classical else None

    @cached_property
    def _solving_error(self) -> tuple[np.ndarray, bool]:
        """(fields,), with the unknowns as fitted; and whether the classical solve decided it."""
        estimate, classical = _rms(self._sampled[0]), self.classical
        if classical is None or self._differences is None:
            return estimate, False
        gap = _rms(classical.space.rms(self._differences))
        if np.all(gap >= _SURE * classical.error):
            return gap, True
        # An estimate above what the solve allows has failed, as it can at a singular corner.
        failed = ~(estimate <= gap + classical.error)
        fallback = np.hypot(gap, classical.error / _CAUTIOUS)
        return np.where(failed, fallback, np.maximum(estimate, gap - 1.5 * classical.error)), False

    @property
    def check(self) -> str:
        if self.second_try:
            return "a second network, trained from another start"
        if self._solving_error[1] and self.classical:
            return f"the {self.classical.solver} solver"
        return "a spline solve for the error that the residual drives"

    @cached_property
    def errors(self) -> np.ndarray:
        """Of the fields, and then of the outputs."""
        fields = (
            np.hypot(self._solving_error[0], self._sampled[1])
            + 1e-15 * self.magnitudes[: len(self._sampled[1])]
        )
        return np.append(fields, [error for error, _ in self._outputs])

    @cached_property
    def _outputs(self) -> list[tuple[float, np.ndarray]]:
        return list(map(self._output, self.statement.problem.outputs.values()))

    def _output(self, output: Expr) -> tuple[float, np.ndarray]:
        """Its error, with that of its quadrature; and some of its values."""
        problem, language = self.statement.problem, self.statement.language
        rows = Rows((output,), [chosen(self.sample, slice(12 if reductions_in(output) else 4000))])
        fine, coarse = (
            replace(language, rule=rule_of(problem, nodes))
            for nodes in (OUTPUT_NODES, OUTPUT_NODES // 3)
        )
        values, changes, again = self._responses(fine, rows)
        rougher = Collocation(coarse, [rows])
        quadrature = (
            rougher.values(self.model.jets(rougher.places, language.orders), self.model.fitted)
            - values
        )
        missed = max(1, np.max(self._solving_error[0] / (_rms(self._sampled[0]) + 1e-300)))
        parts = [
            again if self.second_try else missed * changes[:, 0],
            self._uncertainty(changes[:, 1:]),
            quadrature,
        ]
        return float(np.linalg.norm(list(map(_rms, parts))) + 1e-15 * _rms(values)), values

    @cached_property
    def values(self) -> list[np.ndarray]:
        return [*self.model(self.sample).T, *(values for _, values in self._outputs)]

    @cached_property
    def magnitudes(self) -> np.ndarray:
        return np.array(list(map(_rms, self.values))) + 1e-300

    @cached_property
    def variations(self) -> np.ndarray:
        """The deviation, or the change from the start if that is less. For a constant, its size."""
        domain = self.statement.problem.domain
        result = np.array(list(map(np.std, self.values)))
        if not domain.steady:
            change = _rms(
                self.model(self.sample) - self.model(self.sample | {"t": np.array(domain.time.low)})
            )
            result[: len(change)] = np.minimum(
                result[: len(change)], change + 1e-3 * result[: len(change)]
            )
        return np.where(result > 1e-9 * self.magnitudes, result, self.magnitudes)

    @cached_property
    def seen_errors(self) -> tuple[np.ndarray, Places]:
        """(points, fields) by the check that decided, and those points."""
        if not (self._solving_error[1] and self.classical and self._differences is not None):
            return self._sampled[0], self.sample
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


def _rms(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.mean(np.square(values), axis=0)))


def _mean_at_each_time(values: np.ndarray, places: Places) -> np.ndarray:
    times = places.get("t", np.zeros(len(values)))
    bins = np.digitize(times, np.linspace(times.min(), times.max(), 31)[1:-1])
    return np.stack(
        [(np.bincount(bins, own) / np.maximum(np.bincount(bins), 1))[bins] for own in values.T],
        axis=1,
    )
