"""The error of a linear reduced basis under histories unlike the family's: larger, rougher, longer.

The calibrated bound covers the family. By linearity, what a history has beyond that in each band of
time scales adds an error of its own. A sweep through the bands, solved on another level than the
model's, measures how much.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kacflow.data.dataset import SolvedBatch
from kacflow.data.pilot import PilotStudy
from kacflow.defaults import histories as defaults
from kacflow.estimators.operators.metrics import ErrorMetrics
from kacflow.estimators.operators.ood import channels_of
from kacflow.inputs.bands import Sweep, band_amplitudes
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.methods.context import TrainingContext
from kacflow.models.decoder import LatentDecoder
from kacflow.models.galerkin.knots import KnottedInputs, reach_of
from kacflow.models.limited import OperatorLimits
from kacflow.models.operator import Operator
from kacflow.models.scales import Scales
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.problem.forms.properties import is_linear
from kacflow.solvers.fem.convolution import solves_by_convolution
from kacflow.solvers.fem.projectable import answers_past_span, has_decaying_modes
from kacflow.solvers.fem.superposable import formulas_of_time, is_superposable
from kacflow.solvers.scheme import WorkLimitError
from kacflow.solvers.solver import Resolution
from kacflow.spaces.field import Field
from kacflow.spaces.norms import interpolate_profile, rms

_UNBOUNDED = 1e100  # an error that is not finite, and still gives zero times zero


@dataclass(frozen=True, eq=False)
class HistoryBound:
    """What a history adds to the calibrated error. Amplitudes are in standard deviations.

    Attributes:
        lags: Each band's time scale, (bands,).
        covered: The amplitudes that the calibrated bound covers, (histories, bands).
        gains: The error for an amplitude of 1, (bands, fields + outputs).
        late_times: The end of the span, and increasing times after it.
        late_errors: The error that the other loads add by those times, (times, fields + outputs).
        largest: The largest deviation that is trusted. It is huge if the loads are linear.
    """

    lags: np.ndarray
    covered: np.ndarray
    gains: np.ndarray
    late_times: np.ndarray
    late_errors: np.ndarray
    largest: float

    @classmethod
    def measure(cls, context: TrainingContext, operator: Operator) -> "HistoryBound | None":
        """Solve some sweeps, or return None if the operator takes only its family's histories."""
        pilot, work_budget = context.pilot, context.budget.work_budget
        problem, scales, span = pilot.problem, operator.scales, pilot.problem.domain.time
        if not reach_of(operator):  # its problem may have no weak form to ask about
            return None
        is_measurable = has_decaying_modes(problem) or answers_past_span(problem)
        if not (is_superposable(problem) and is_measurable):
            return None
        sweep, linear = Sweep.over(span, scales.num_knots, reach_of(operator)), is_linear(problem)
        amplitude = defaults.LINEAR_SWEEP_AMPLITUDE if linear else defaults.SWEEP_AMPLITUDE
        solve = partial(_solve_sweeps, pilot, scales, sweep, amplitude, work_budget)
        solved = context.store.fetch("sweeps", solve)
        if not np.array_equal(solved.times, sweep.times.ravel()):  # it resumed with other intervals
            solved = solve()
        swept, still = np.split(_errors(operator, solved), 2)
        bands = np.arange(len(sweep.lags))
        own = band_amplitudes(sweep.series, span.low, sweep.lags, sweep.times.ravel())
        own = rms(own.reshape(*sweep.times.shape, -1)[bands, :, bands], axis=1)
        errors = rms(swept.reshape(len(swept), *sweep.times.shape, -1), axis=2).max(axis=0)
        is_late = sweep.times.ravel() > span.high
        # A load such as a current's square has a mean, which no band of the history shows.
        late = np.maximum.accumulate((still if linear else swept).max(axis=0)[is_late])
        family = Inputs.sample(problem, pilot.shape, defaults.BAND_SAMPLES, context.rng("bands"))
        deviations = _deviations(family, scales)
        end = np.array([span.high])
        typical = [
            rms(band_amplitudes(d, span.low, sweep.lags, end), axis=(0, 1)) for d in deviations
        ]
        return cls(
            sweep.lags,
            defaults.COVERED_AMPLITUDE * np.array(typical),
            defaults.SWEEP_SAFETY_FACTOR * errors / (amplitude * own[:, None]),
            np.append(span.high, sweep.times.ravel()[is_late]),
            defaults.SWEEP_SAFETY_FACTOR * np.vstack([0 * swept[0, :1], late]),
            _UNBOUNDED if linear else defaults.MAX_NONLINEAR_DEVIATION,
        )

    def added_error(
        self, decoder: LatentDecoder, inputs: Inputs, times: np.ndarray, latent: np.ndarray
    ) -> np.ndarray:
        """Return (N, times, fields + outputs), or NaN where it is not small beside the answer."""
        scales, xp = decoder.operator.scales, namespace_of(latent)
        amplitudes, largest = self.amplitudes(scales, inputs, times)
        pairs = zip(amplitudes, self.covered, strict=True)
        squares = sum(xp.maximum(each**2 - covered**2, 0) for each, covered in pairs)
        # A gain that was not measured is huge, and must stay finite in this precision.
        huge = float(np.finfo(amplitudes[0].dtype).max)
        late = interpolate_profile(times, self.late_times, np.minimum(self.late_errors, huge))
        added = xp.sqrt(squares @ np.minimum(self.gains**2, huge) + late**2)
        sizes = decoder.rms_norms(latent)[0].max(axis=1, keepdims=True, initial=1)
        magnitudes = np.array(scales.magnitudes[: scales.num_fields])
        allowed = defaults.MAX_ADDED_ERROR * sizes * magnitudes
        is_small = (added[..., : scales.num_fields] <= allowed).all(axis=-1, keepdims=True)
        is_known = largest[:, None, None] <= min(self.largest, huge)
        return as_array(xp.where(is_small & is_known, added, np.nan))

    def amplitudes(
        self, scales: Scales, inputs: Inputs, times: np.ndarray
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Return each history's amplitudes (N, times, bands), and the largest deviation (N,)."""
        deviations = _deviations(inputs, scales)
        sizes = [abs(each.values).max(axis=1) for each in deviations]
        return (
            [band_amplitudes(each, scales.start_time, self.lags, times) for each in deviations],
            namespace_of(*sizes).stack(sizes).max(axis=0),
        )


def _deviations(inputs: Inputs, scales: Scales) -> list[TimeSeries]:
    """Return each history's departure from its family's mean, in standard deviations."""
    pairs = zip(inputs.histories.values(), scales.histories, strict=True)
    return [TimeSeries(history.times, scale.encode(history.values)) for history, scale in pairs]


def _solve_sweeps(
    pilot: PilotStudy, scales: Scales, sweep: Sweep, amplitude: float, work_budget: float
) -> SolvedBatch:
    """Solve some of the pilot's samples under the sweep, and the same under the mean history."""
    resolution, count = _affordable(pilot, defaults.SWEEP_FRACTION * work_budget)
    amplitudes, times = np.repeat([amplitude, 0], count)[:, None], sweep.times.ravel()
    histories = {}
    for index, (name, scale) in enumerate(
        zip(pilot.problem.time_inputs, scales.histories, strict=True)
    ):
        # Signs that differ between the samples keep two histories from always cancelling.
        signs = (-1) ** (np.arange(2 * count)[:, None] % count >> index & 1)
        values = scale.decode(signs * amplitudes * sweep.series.values)
        histories[name] = TimeSeries(sweep.series.times, values)
    inputs = replace(pilot.inputs[np.arange(2 * count) % count], histories=histories)
    features = find_feature_scales(inputs, times[-1])
    if not formulas_of_time(pilot.problem):
        features = replace(features, time_divisions=0)
    solver, refinement = replace(pilot.solver, features=features, deadline=math.inf), 1
    if not solves_by_convolution(pilot.problem):  # a controller would labour at every knot
        solver, refinement = replace(solver, rtol=None), defaults.SWEEP_REFINEMENT
    knots = sweep.series.times[1:]  # each step must end at the next
    steps = max(solver.min_steps(knots), refinement * len(knots))
    resolution = replace(resolution, steps=steps)
    try:
        solved = solver.march(inputs, knots, resolution)
    except WorkLimitError:  # no error is then known, so nothing beyond the family is trusted
        unknown = np.nan * inputs.initial(pilot.shape)[:, None].repeat(len(times), axis=1)
        return SolvedBatch(inputs, times, Field.from_array(pilot.discretisation, unknown))
    return SolvedBatch(inputs, times, solved.solution[:, np.searchsorted(knots, times)])


def _errors(operator: Operator, solved: SolvedBatch) -> np.ndarray:
    """Return the operator's errors on the histories' own knots, (N, times, fields + outputs)."""
    inputs, decoder = solved.inputs, LatentDecoder(operator, solved.inputs.discretisation)
    with np.errstate(all="ignore"):
        latent = KnottedInputs(operator, inputs, solved.times).latent(channels_of(operator, inputs))
        limits = OperatorLimits.of(inputs.problem, decoder)
        errors = ErrorMetrics.from_latent(solved, limits, latent).error
        return np.asarray(np.fmin(errors, _UNBOUNDED))


def _affordable(pilot: PilotStudy, seconds: float) -> tuple[Resolution, int]:
    """Return the finest solved level, other than the model's, that these nominal seconds buy.

    Also returns the samples to solve. A coarser level than the model's overstates its error.
    """
    solved = sorted(pilot.reference.hierarchy.finite_solves(), key=lambda r: math.prod(r.shape))
    others = [each for each in solved if each.shape != pilot.shape] or solved

    factor = (
        defaults.SWEEP_COST if has_decaying_modes(pilot.problem) else defaults.STEPPED_SWEEP_COST
    )

    def count(resolution: Resolution) -> int:
        cost = 2 * factor * pilot.solver.cost(resolution, pilot.times)
        return min(int(seconds / cost), pilot.inputs.count)

    fewest = min(2, pilot.inputs.count)
    chosen = next((each for each in reversed(others) if count(each) >= fewest), others[0])
    return chosen, max(count(chosen), fewest)
