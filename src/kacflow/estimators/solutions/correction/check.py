"""Whether a correction can be believed: the residuals that it leaves, away from its own points."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kacflow.defaults import estimators as defaults
from kacflow.estimators.solutions.correction.defect import DefectCorrection
from kacflow.estimators.solutions.correction.system import CorrectionSystem
from kacflow.methods.collocation.narrow_features import narrow_features
from kacflow.methods.collocation.problem import INTERFACE, ResidualTerm
from kacflow.methods.collocation.residuals import CollocationSystem
from kacflow.methods.collocation.spline_basis import TensorSplineBasis, cell_widths
from kacflow.spaces.sampling import PointSet, count_points, select_points

_POINTS = 1000  # for each term
_POINTS_AT_A_PEAK = 8


def check_residuals(system: CorrectionSystem, correction: DefectCorrection) -> DefectCorrection:
    """Return the correction with its `relative_residual`, and any reason to distrust it.

    The residuals are measured at fresh points, and at each narrow peak that no cell resolves.
    """
    rng = np.random.default_rng(3)
    worst, reason = 0.0, correction.unreliable_reason
    for term in system.terms:
        points = system.formulation.sample(term, system.span, _POINTS, rng)
        if not count_points(points):
            continue
        residuals = _relative_residuals(system, correction, term, points)
        worst = max(worst, float(np.quantile(residuals, 0.75, axis=1).max()))
        few = select_points(points, slice(_POINTS_AT_A_PEAK))
        for centre in _unresolved_peaks(system, correction.spline_space, term):
            peak = few | {name: np.full(count_points(few), x) for name, x in centre.items()}
            at_peak = _relative_residuals(system, correction, term, peak).max(axis=0)
            if np.median(at_peak) > defaults.PEAK_RESIDUAL_RATIO * residuals.mean():
                where = ", ".join(f"{name} = {x:.4g}" for name, x in centre.items())
                reason = reason or (
                    f"the feature at {where} is too narrow for the network and for its check. "
                    "Widen it, or shrink the domain"
                )
    if worst > defaults.MAX_RELATIVE_RESIDUAL:
        reason = reason or (
            "the residuals stay far from zero, even after a spline solve for the error. The "
            "problem may have no solution; if it has one, train for longer"
        )
    return replace(correction, relative_residual=worst, unreliable_reason=reason)


def _relative_residuals(
    system: CorrectionSystem, correction: DefectCorrection, term: ResidualTerm, points: PointSet
) -> np.ndarray:
    """Return the corrected solution's |residual| over its terms' size, (expressions, points)."""
    formulation, model = system.formulation, system.model
    collocation = CollocationSystem(formulation.context, [system.rows(term, points)])
    jets = model.jets(collocation.points, system.orders)
    jets += np.nan_to_num(correction.jets(collocation.points, system.orders)[..., 0])
    varying = np.abs(jets - formulation.scales.constant_jets(len(jets)))
    varying += np.median(varying, axis=0)  # a condition's own term vanishes where it holds
    linear = collocation.linearise(jets, model.unknown_values)
    sizes = linear.sum_by_row(np.sum(np.abs(linear.d_jets) * varying[linear.points], axis=(1, 2)))
    return collocation.split(np.nan_to_num(np.abs(linear.values) / np.maximum(sizes, 1)))[0]


def _unresolved_peaks(
    system: CorrectionSystem, basis: TensorSplineBasis, term: ResidualTerm
) -> Iterator[dict[str, float]]:
    """Yield the centre of each peak in the window that could lie between the Gauss points."""
    if term.kind == INTERFACE:
        return
    span = system.span

    def cell_width(name: str, x: float) -> float:
        return float(cell_widths(np.unique(basis.splines[name].breakpoints), np.array(x)))

    for expression in term.expressions:
        for peak in narrow_features(expression, system.formulation.problem):
            if not peak.is_peak or not span.low <= peak.centre.get("t", span.low) <= span.high:
                continue
            if any(
                cell_width(name, peak.centre[name]) > defaults.UNRESOLVED_PEAK_WIDTHS * width
                for name, width in peak.widths.items()
            ):
                yield peak.centre
