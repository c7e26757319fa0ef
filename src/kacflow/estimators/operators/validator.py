"""Measuring the true error while training runs."""

import time
from dataclasses import dataclass, field

import numpy as np

from kacflow.data.generate import SolvedBatch
from kacflow.data.pilot import PilotStudy
from kacflow.estimators.operators.metrics import ErrorMetrics, measure_errors
from kacflow.models.operator import Operator
from kacflow.outputs.thresholds import output_level_sets
from kacflow.spaces.norms import is_within_tolerance

_SAVING_SECONDS = {1: 1.3, 2: 2.0, 3: 2.0}  # by the axes: to draw, write the run and exit
_ERROR_MODEL_COST = 1.6  # times the cost of measuring, for each frame
_CONFIRMATION_MARGIN = 0.8  # of the tolerance, since other draws will decide whether it was met


def meets_tolerance(survey: PilotStudy, comparison: ErrorMetrics, margin: float = 1.0) -> bool:
    varies = np.isfinite(comparison.relative_error(survey.reference.zero_fields)) | ~np.isfinite(
        comparison.rms()
    )
    variations = np.where(varies, comparison.typical_variation(), np.inf)
    return is_within_tolerance(survey.problem, comparison.rms() / margin, variations)


@dataclass
class OperatorValidator:
    """Measures on the survey's members, and confirms a tolerance on the `validation` draws.

    It never sees the draws that calibrate the error, so it cannot flatter them.
    """

    operator: Operator
    pilot: PilotStudy
    validation: list[SolvedBatch]
    calibration_snapshots: int
    _last_metrics: ErrorMetrics = field(init=False)
    _min_seconds: float = field(init=False, default=np.inf)
    _measurements: int = field(init=False, default=0)

    def validate(self, model: object) -> float:
        held_out = SolvedBatch(self.pilot.inputs, self.pilot.times, self.pilot.reference.solution)
        began, zero = time.monotonic(), self.pilot.reference.zero_fields
        self._last_metrics = measure_errors(self.operator.with_network(model), [held_out])
        self._measurements += 1
        self._min_seconds = min(self._min_seconds, time.monotonic() - began)
        if not np.isfinite(self._last_metrics.rms()[: len(zero)]).all():
            return np.inf
        return float(np.nanmax([0, *self._last_metrics.relative_error(zero)[: len(zero)]]))

    def meets_tolerance(self, model: object) -> bool:
        if not meets_tolerance(self.pilot, self._last_metrics, margin=0.9):
            return False
        confirmed = measure_errors(self.operator.with_network(model), self.validation)
        return meets_tolerance(self.pilot, confirmed, margin=_CONFIRMATION_MARGIN)

    def seconds_to_finish(self) -> float:
        compiled = self._measurements > 1
        each = self._min_seconds / self._last_metrics.times.size if compiled else 0
        each *= 1 + 2 * len(output_level_sets(self.pilot.problem))
        saving = _SAVING_SECONDS[len(self.pilot.problem.domain.axes)]
        return saving + _ERROR_MODEL_COST * each * self.calibration_snapshots
