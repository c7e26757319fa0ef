"""The cells on which one solution's error is solved for."""

import numpy as np

from kacflow.defaults import estimators as defaults
from kacflow.methods.collocation.least_squares import normalise_rows
from kacflow.methods.collocation.narrow_features import NarrowFeature, narrow_features
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.methods.collocation.spline_basis import TensorSplineBasis, splines_along
from kacflow.models.solution import TimeWindowedSolution
from kacflow.problem.domain import Interval
from kacflow.problem.language.symbolic import Exp, names_in

# The cells' ends on one side of a narrow feature, in its half-widths.
_GRADING_OFFSETS = np.concatenate([[0, 0.5, 1, 1.5, 2, 3, 4], 6 * 2.0 ** np.arange(36)])


class AdaptiveMesh:
    """Tensor-product cells for one window of time.

    They crowd where the network is steep or its residual is large, and at narrow features.
    """

    def __init__(
        self, formulation: CollocationProblem, model: TimeWindowedSolution, span: Interval
    ) -> None:
        self.formulation, self.domain = formulation, formulation.window_domain(span)
        scales, interior = formulation.scales, formulation.residual_terms(False)[0]
        is_1d = len(self.domain.coordinates) == 1
        count = defaults.MESH_DENSITY_POINTS_1D if is_1d else defaults.MESH_DENSITY_POINTS
        self.points = formulation.sample(interior, span, count, np.random.default_rng(1))
        jets = model.jets(self.points, formulation.context.orders)
        rows = [ResidualRows(interior.expressions, [self.points])]
        rows = normalise_rows(scales, rows, model.unknown_values)
        collocation = CollocationSystem(formulation.context, rows)
        residuals = collocation.split(collocation.values(jets, model.unknown_values))[0]
        misfit = np.sqrt(np.abs(residuals).sum(axis=0))
        # A third of the cells are even, a third follow the gradient, and a third the residual.
        self.densities = {}
        for name in self.domain.coordinates:
            gradient = np.abs(jets[:, scales.jet_index(name, 1)] / scales.amplitudes).sum(axis=1)
            monitors = np.nan_to_num([gradient, misfit], posinf=0)
            self.densities[name] = 1 + sum(m / (m.mean() + 1e-300) for m in monitors)
        self.features = _refinement_features(formulation, model)

    def spline_space(self, count: int) -> TensorSplineBasis:
        """Return splines with `count` cells along each coordinate, and more at the features."""
        formulation, orders = self.formulation, self.formulation.context.orders
        extra = defaults.EXTRA_SPLINE_DEGREES[len(self.domain.coordinates)]
        degree = max(3, orders.degree + 1 + extra)
        splines = {}
        for order, name in zip(np.max(orders.indices, axis=0), self.domain.spans, strict=True):
            ends = self._cell_ends(name, order, count)
            splines[name] = splines_along(formulation, name, ends, degree)
        return TensorSplineBasis(splines, len(formulation.problem.fields))

    def _cell_ends(self, name: str, order: int, count: int) -> np.ndarray:
        """Return the cells' ends along a coordinate whose highest derivative has this order."""
        span = self.domain.spans[name]
        # The normal equations' condition number grows as the cells to twice the order, so rounding
        # limits both their number and their narrowness.
        cells = min(count, round(1.3 * 1e10 ** (1 / (2 * order))))
        min_width = span.length * 1e-7 ** (1 / max(order - 1, 0.7))
        levels = np.linspace(0, 1, cells + 1)[1:-1]
        inner = np.quantile(
            self.points[name], levels, weights=self.densities[name], method="inverted_cdf"
        )
        ends = np.unique([span.low, *inner, span.high])
        for feature in self.features:
            if name in feature.widths and len(ends) < cells + max(count, 40):
                width = max(feature.widths[name], min_width)
                ends = _grade_towards(ends, feature.centre[name], width)
        return ends


def _refinement_features(
    formulation: CollocationProblem, model: TimeWindowedSolution
) -> list[NarrowFeature]:
    """Return the narrow features of the expressions, and the boundary layers, films and holes."""
    problem, domain = formulation.problem, formulation.problem.domain
    layers = [
        f for f in model.trial_functions[0].features if isinstance(f, Exp) and len(names_in(f)) == 1
    ]
    found = [
        feature
        for expression in (*problem.terms, *problem.initial_conditions.values(), *layers)
        for feature in narrow_features(expression, problem)
    ]
    for axis, film in formulation.thin_layers:
        middle = film.low + film.length / 2
        found.append(NarrowFeature({axis: middle}, {axis: film.length / 4}, False))
    for curve in domain.region.curves if domain.region else ():
        size = float(np.ptp(curve.points, axis=0).max())
        if curve.centre and size < defaults.SMALL_CURVE_FRACTION * max(domain.lengths):
            centre = dict(zip("xy", curve.centre, strict=True))
            found.append(NarrowFeature(centre, dict.fromkeys("xy", size / 2), False))
    return found


def _grade_towards(ends: np.ndarray, centre: float, width: float) -> np.ndarray:
    """Add cells that double in size away from the centre, wherever those are the smaller."""
    graded = centre + width * np.concatenate([-_GRADING_OFFSETS[:0:-1], _GRADING_OFFSETS])
    spacing = np.gradient(graded)
    is_finer = spacing < np.interp(graded, (ends[1:] + ends[:-1]) / 2, np.diff(ends)) / 1.5
    is_clear = np.abs(graded[:, None] - ends).min(axis=1) > spacing / 3  # no slivers
    is_inside = (ends[0] < graded) & (graded < ends[-1])
    return np.union1d(ends, graded[is_finer & is_clear & is_inside])
