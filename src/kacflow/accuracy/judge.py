"""Measuring the true error while training runs."""

import time
from dataclasses import dataclass, field

import numpy as np

from kacflow.accuracy.reference import Comparison, Reference, compare
from kacflow.model.operator import Operator
from kacflow.problem.problem import Problem
from kacflow.solvers.bulk import Solved
from kacflow.solvers.survey import Survey
from kacflow.space.measures import is_within

_SAVING_SECONDS = {1: 1.3, 2: 2.0, 3: 2.0}  # by the axes: to draw, write the run and exit
_CALIBRATING = 1.6  # times the cost of measuring, for each input


def meets_tolerance(problem: Problem, comparison: Comparison, margin: float = 1.0) -> bool:
    return is_within(problem, comparison.rms() / margin, comparison.typical_variation())


@dataclass
class HeldOutJudge:
    """Measures on the survey's members, so that choosing a model cannot flatter its calibration."""

    operator: Operator
    survey: Survey
    reference: Reference
    _latest: Comparison = field(init=False)
    _quickest: float = field(init=False, default=np.inf)
    _measurements: int = field(init=False, default=0)

    def measure(self, model: object) -> float:
        held_out = Solved(self.survey.inputs, self.survey.times, self.survey.best.values)
        began = time.monotonic()
        self._latest = compare(self.operator.with_network(model), [held_out])
        self._measurements += 1
        self._quickest = min(self._quickest, time.monotonic() - began)
        return float(self._latest.share()[: len(self.survey.problem.fields)].max())

    def satisfied(self, model: object) -> bool:
        problem = self.survey.problem
        if not meets_tolerance(problem, self._latest, margin=0.9):
            return False
        confirmed = compare(self.operator.with_network(model), self.reference.batches)
        return meets_tolerance(problem, confirmed, margin=0.9)

    def seconds_to_finish(self) -> float:
        compiled = self._measurements > 1
        each = self._quickest / self.survey.inputs.count if compiled else 0
        saving = _SAVING_SECONDS[len(self.survey.problem.domain.axes)]
        return saving + _CALIBRATING * each * self.reference.count
