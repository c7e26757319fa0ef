"""Measuring an operator's true error while it trains."""

import time
from dataclasses import dataclass, field

import numpy as np

from kacflow.data.dataset import SolvedBatch
from kacflow.data.pilot import PilotStudy
from kacflow.defaults import pilot as defaults
from kacflow.defaults.sliders import SLIDER_SECONDS
from kacflow.estimators.operators.metrics import ErrorMetrics, measure_errors
from kacflow.models.operator import Operator
from kacflow.outputs.thresholds import output_level_sets
from kacflow.problem.families import are_numbers_alone
from kacflow.spaces.norms import is_within_tolerance


def meets_tolerance(pilot: PilotStudy, metrics: ErrorMetrics, margin: float = 1.0) -> bool:
    """Return whether the errors are within this fraction of the problem's tolerance.

    A field that is rightly constant meets any relative tolerance, if its error is finite.
    """
    errors = metrics.rms()
    counts = np.isfinite(metrics.relative_error(pilot.reference.zero_fields)) | ~np.isfinite(errors)
    variations = np.where(counts, metrics.typical_variation(), np.inf)
    return is_within_tolerance(pilot.problem, errors / margin, variations)


@dataclass
class OperatorValidator:
    """Measures on the pilot's samples, and confirms a tolerance on the validation set.

    It never sees the samples that calibrate the error, so it cannot flatter them.
    """

    operator: Operator
    pilot: PilotStudy
    validation: list[SolvedBatch]
    calibration_snapshots: int  # how many there are, which sets the time that calibration takes
    _last_metrics: ErrorMetrics = field(init=False)
    _min_seconds: float = field(init=False, default=np.inf)
    _measurements: int = field(init=False, default=0)

    def validate(self, model: object) -> float:
        """Return the largest relative error of any field, on the pilot's samples."""
        began, zero = time.monotonic(), self.pilot.reference.zero_fields
        self._last_metrics = measure_errors(self.operator.with_network(model), [self.pilot.solved])
        self._measurements += 1
        self._min_seconds = min(self._min_seconds, time.monotonic() - began)
        if not np.isfinite(self._last_metrics.rms()[: len(zero)]).all():
            return np.inf
        return float(np.nanmax([0, *self._last_metrics.relative_error(zero)[: len(zero)]]))

    def meets_tolerance(self, model: object) -> bool:
        """Return whether it is met on the pilot's samples, and then on the validation set."""
        if not meets_tolerance(self.pilot, self._last_metrics, defaults.STOPPING_MARGIN):
            return False
        metrics = measure_errors(self.operator.with_network(model), self.validation)
        return meets_tolerance(self.pilot, metrics, defaults.CONFIRMATION_MARGIN)

    def seconds_to_finish(self) -> float:
        """Return the time to calibrate and save, from that of the quickest validation."""
        problem, is_compiled = self.pilot.problem, self._measurements > 1
        per_snapshot = self._min_seconds / self._last_metrics.times.size if is_compiled else 0
        per_snapshot *= 1 + 2 * len(output_level_sets(problem))
        calibrating = defaults.ERROR_MODEL_COST * per_snapshot * self.calibration_snapshots
        saving = defaults.OPERATOR_SAVING_SECONDS[len(problem.domain.axes)]
        return calibrating + saving + SLIDER_SECONDS * are_numbers_alone(problem.random)
