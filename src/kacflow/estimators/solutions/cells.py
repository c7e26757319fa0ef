"""The cells on which one solution's error is solved for."""

import numpy as np

from kacflow.methods.collocation.least_squares import normalise_rows
from kacflow.methods.collocation.narrow_features import NarrowFeature, narrow_features
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.methods.collocation.spline_basis import TensorSplineBasis, splines_along
from kacflow.models.solution import TimeWindowedSolution
from kacflow.problem.domain import Interval
from kacflow.problem.language.symbolic import Exp, names_in

_EXTRA_DEGREES = {1: 4, 2: 1, 3: 0, 4: 0}  # by the number of coordinates
# Distances from a narrow feature, in its half-widths.
_GRADING_OFFSETS = np.concatenate([[0, 0.5, 1, 1.5, 2, 3, 4], 6 * 2.0 ** np.arange(36)])


class AdaptiveMesh:
    """They crowd where the solution is steep or the residual is large, and at narrow features."""

    def __init__(
        self, statement: CollocationProblem, model: TimeWindowedSolution, span: Interval
    ) -> None:
        self.statement, self.domain = statement, statement.window_domain(span)
        inside = statement.residual_terms(later=False)[0]
        count = 20_000 if len(self.domain.coordinates) > 1 else 100_000
        self.points = statement.sample(inside, span, count, np.random.default_rng(1))
        jets = model.jets(self.points, statement.context.orders)
        rows = CollocationSystem(
            statement.context,
            normalise_rows(
                statement.scales,
                [ResidualRows(inside.expressions, [self.points])],
                model.unknown_values,
            ),
        )
        misfit = np.sqrt(np.abs(rows.split(rows.values(jets, model.unknown_values))[0]).sum(axis=0))
        self.densities = {}
        for name in self.domain.coordinates:
            slopes = np.abs(
                jets[:, statement.scales.jet_index(name, 1)] / statement.scales.amplitudes
            )
            clues = np.nan_to_num([slopes.sum(axis=1), misfit], posinf=0)
            self.densities[name] = 1 + sum(clue / (clue.mean() + 1e-300) for clue in clues)
        self.features = _refinement_features(statement, model)

    def spline_space(self, count: int) -> TensorSplineBasis:
        """With this many cells along each coordinate, and up to as many more at the features."""
        statement, splines = self.statement, {}
        orders = statement.context.orders
        degree = max(3, orders.degree + 1 + _EXTRA_DEGREES[len(self.domain.coordinates)])
        for highest, (name, span) in zip(
            np.max(orders.indices, axis=0), self.domain.spans.items(), strict=True
        ):
            # The normal equations' condition grows as the cells to twice the order.
            cells = min(count, round(1.3 * 1e10 ** (1 / (2 * highest))))
            ends = np.quantile(
                self.points[name],
                np.linspace(0, 1, cells + 1)[1:-1],
                weights=self.densities[name],
                method="inverted_cdf",
            )
            ends = np.unique([span.low, *ends, span.high])
            least = span.length * 1e-7 ** (1 / max(highest - 1, 0.7))
            for feature in self.features:
                if name in feature.widths and len(ends) < cells + max(count, 40):
                    ends = _grade_towards(
                        ends, feature.centre[name], max(feature.widths[name], least)
                    )
            splines[name] = splines_along(statement, name, ends, degree)
        return TensorSplineBasis(splines, len(statement.problem.fields))


def _refinement_features(
    statement: CollocationProblem, model: TimeWindowedSolution
) -> list[NarrowFeature]:
    """Those of the problem's expressions; and its boundary layers, films and small holes."""
    problem, domain = statement.problem, statement.problem.domain
    layers = [
        f for f in model.trial_functions[0].features if isinstance(f, Exp) and len(names_in(f)) == 1
    ]
    found = [
        feature
        for expression in (*problem.terms, *problem.initial_conditions.values(), *layers)
        for feature in narrow_features(expression, problem)
    ]
    for axis, film in statement.thin_layers:
        found.append(
            NarrowFeature({axis: film.low + film.length / 2}, {axis: film.length / 4}, False)
        )
    for curve in domain.region.curves if domain.region else ():
        low, high = curve.points.min(axis=0), curve.points.max(axis=0)
        if (size := float(np.max(high - low))) < 0.02 * max(domain.lengths) and curve.centre:
            centre = dict(zip("xy", curve.centre, strict=True))
            found.append(NarrowFeature(centre, dict.fromkeys("xy", size / 2), False))
    return found


def _grade_towards(ends: np.ndarray, centre: float, width: float) -> np.ndarray:
    """With cells that double in size away from the centre, wherever those are the smaller."""
    ladder = centre + width * np.concatenate([-_GRADING_OFFSETS[:0:-1], _GRADING_OFFSETS])
    own = np.gradient(ladder)
    finer = own < np.interp(ladder, (ends[1:] + ends[:-1]) / 2, np.diff(ends)) / 1.5
    clear = np.abs(ladder[:, None] - ends).min(axis=1) > own / 3
    return np.union1d(ends, ladder[finer & clear & (ends[0] < ladder) & (ladder < ends[-1])])
