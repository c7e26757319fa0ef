"""Measuring the true error while training runs."""

import time
from dataclasses import dataclass, field

import numpy as np

from kacflow.accuracy.reference import Comparison, compare
from kacflow.model.operator import Operator
from kacflow.solvers.bulk import Solved
from kacflow.solvers.survey import Survey
from kacflow.space.measures import is_within
from kacflow.space.thresholds import tested_levels

_SAVING_SECONDS = {1: 1.3, 2: 2.0, 3: 2.0}  # by the axes: to draw, write the run and exit
_CALIBRATING = 1.6  # times the cost of measuring, for each frame
_CONFIRMED = 0.8  # of the tolerance, since other draws will decide whether it was met


def meets_tolerance(survey: Survey, comparison: Comparison, margin: float = 1.0) -> bool:
    varies = np.isfinite(comparison.share(survey.best.zero)) | ~np.isfinite(comparison.rms())
    variations = np.where(varies, comparison.typical_variation(), np.inf)
    return is_within(survey.problem, comparison.rms() / margin, variations)


@dataclass
class HeldOutJudge:
    """Measures on the survey's members, and confirms a tolerance on the `validation` draws.

    It never sees the draws that calibrate the error, so it cannot flatter them.
    """

    operator: Operator
    survey: Survey
    validation: list[Solved]
    calibration_frames: int
    _latest: Comparison = field(init=False)
    _quickest: float = field(init=False, default=np.inf)
    _measurements: int = field(init=False, default=0)

    def measure(self, model: object) -> float:
        held_out = Solved(self.survey.inputs, self.survey.times, self.survey.best.values)
        began, zero = time.monotonic(), self.survey.best.zero
        self._latest = compare(self.operator.with_network(model), [held_out])
        self._measurements += 1
        self._quickest = min(self._quickest, time.monotonic() - began)
        if not np.isfinite(self._latest.rms()[: len(zero)]).all():
            return np.inf
        return float(np.nanmax([0, *self._latest.share(zero)[: len(zero)]]))

    def satisfied(self, model: object) -> bool:
        if not meets_tolerance(self.survey, self._latest, margin=0.9):
            return False
        confirmed = compare(self.operator.with_network(model), self.validation)
        return meets_tolerance(self.survey, confirmed, margin=_CONFIRMED)

    def seconds_to_finish(self) -> float:
        compiled = self._measurements > 1
        each = self._quickest / self._latest.times.size if compiled else 0
        each *= 1 + 2 * len(tested_levels(self.survey.problem))
        saving = _SAVING_SECONDS[len(self.survey.problem.domain.axes)]
        return saving + _CALIBRATING * each * self.calibration_frames
