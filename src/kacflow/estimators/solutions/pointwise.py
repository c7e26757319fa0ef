"""One solution's error at any point, from its defect corrections or from a second network."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kacflow.estimators.solutions.correction.defect import DefectCorrection
from kacflow.methods.collocation.activation import has_kinks, is_first_order
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import CollocationSystem
from kacflow.methods.collocation.trial.edges import reentrant_edges
from kacflow.models.solution import TimeWindowedSolution
from kacflow.networks.jets import MultiIndexSet
from kacflow.problem.forms.strong import nullspace_fields
from kacflow.problem.language.symbolic import symbol
from kacflow.spaces.sampling import PointSet, concat_points, count_points, select_points

_TIME_BINS = 30  # within each of which a field that has no fixed level loses its mean error


@dataclass(frozen=True, eq=False)
class _CorrectedSolution(TimeWindowedSolution):
    """A network whose `jets` have a correction added."""

    correction: Callable[[PointSet, MultiIndexSet], np.ndarray]

    def jets(self, points: PointSet, orders: MultiIndexSet) -> np.ndarray:
        return np.asarray(super().jets(points, orders) + self.correction(points, orders)[..., 0])


@dataclass(frozen=True, eq=False)
class PointwiseError:
    """The truth less the network, and the solution's sensitivities to the unknowns."""

    formulation: CollocationProblem
    model: TimeWindowedSolution
    corrections: list[DefectCorrection]  # one for each window of time
    second_model: TimeWindowedSolution | None  # where the conditions do not settle the solution
    sample_points: PointSet  # uniformly random; the quadrature has about as many

    @property
    def unreliable_reason(self) -> str | None:
        """Why this may be far from the true error. None if there is no reason to think so."""
        problem = self.formulation.problem
        if has_kinks(problem.settings) and not is_first_order(problem):
            return (
                "a ReLU network has no residual of second order, and no classical solve was "
                'affordable. Train for longer, or use activation = "swish"'
            )
        if self.second_model:
            return None
        if problem.domain.part and reentrant_edges(problem.domain.part):
            return (
                "beside a re-entrant edge of a part, a small residual proves nothing, and no "
                "classical solve was affordable. Train for longer, or use `kacflow simulate`"
            )
        return self.corrections[-1].unreliable_reason

    @property
    def corrected(self) -> TimeWindowedSolution:
        """A solution whose `jets` are this check's best guess at the true ones."""
        model = self.model
        parts = model.trial_functions, model.network, model.weights, model.unknowns
        return self.second_model or _CorrectedSolution(*parts, model.unknown_values, self._jets)

    @cached_property
    def quadrature(self) -> tuple[PointSet, np.ndarray]:
        """Points that crowd into thin layers as the cells do, and weights that sum to one."""
        domain, rng = self.formulation.problem.domain, np.random.default_rng(2)
        count = count_points(self.sample_points) // len(self.corrections)
        rules = [correction.quadrature(domain, count, rng) for correction in self.corrections]
        points, volumes = zip(*rules, strict=True)
        return concat_points(*points), np.concatenate(volumes) / sum(map(np.sum, volumes))

    def at(
        self, points: PointSet, weights: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the errors (points, fields), and sensitivities (points, fields, latent values).

        A field that is known only up to a constant, such as a pressure, has its mean error at each
        time removed, by the points' `weights`.
        """
        values_only = MultiIndexSet.closure([(0,) * len(self.model.trial_functions[0].coordinates)])
        columns = self._jets(points, values_only)[:, 0]
        errors, sensitivities = columns[..., 0], columns[..., 1:]
        singular, unknowns = self.model.trial_functions[0].singular, self.model.unknowns.by_name
        for name, unknown in unknowns.items() if singular else ():
            slopes = [part.diff(symbol(name)) for part in singular]
            sensitivities[..., unknown.offset] += self.model.closed_forms(slopes, points)
        if self.second_model:  # a solve that is not stable would only show its own rounding
            return self.second_model(points) - self.model(points), sensitivities
        problem = self.formulation.problem
        if (floating := np.isin(problem.fields, nullspace_fields(problem))).any():
            errors = errors - floating * _mean_at_each_time(errors, points, weights)
        return errors, sensitivities

    def responses(
        self, collocation: CollocationSystem
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Linearise some rows about the network.

        Returns:
            The rows' values (rows,); their changes (rows, 1 + latent values), under the correction
            and then for each latent value; and the correction's jets at their points.
        """
        points, orders = collocation.points, collocation.context.orders
        linear = collocation.linearise(self.model.jets(points, orders), self.model.unknown_values)
        jets = self._jets(points, orders)
        by_column = np.einsum("psf,psfc->cp", linear.d_jets, jets[linear.points])
        through_fields = np.stack(list(map(linear.sum_by_row, by_column)), axis=1)
        direct = np.pad(linear.d_unknowns, [(0, 0), (1, 0)])
        return linear.values, through_fields + direct, jets[..., 0]

    def _jets(self, points: PointSet, orders: MultiIndexSet) -> np.ndarray:
        """Return every column of the corrections, (points, orders, fields, 1 + latent values)."""
        times = points.get("t", np.zeros(count_points(points)))
        windows = np.searchsorted([c.span.high for c in self.corrections[:-1]], times)
        fields, columns = len(self.formulation.problem.fields), 1 + len(self.model.unknown_values)
        result = np.empty((len(times), len(orders), fields, columns))
        for window in np.unique(windows):
            within = select_points(points, windows == window)
            result[windows == window] = self.corrections[window].jets(within, orders, slice(None))
        return result


def _mean_at_each_time(
    values: np.ndarray, points: PointSet, weights: np.ndarray | None
) -> np.ndarray:
    """Return, for each point, the mean of the values (points, fields) in its bin of time."""
    times = points.get("t", np.zeros(len(values)))
    weights = np.ones(len(values)) if weights is None else weights
    bins = np.digitize(times, np.linspace(times.min(), times.max(), _TIME_BINS + 1)[1:-1])
    totals = np.bincount(bins, weights) + 1e-300
    means = [np.bincount(bins, weights * column) / totals for column in values.T]
    return np.stack(means, axis=1)[bins]
