"""Answering a batch of inputs: by the network with its error, or by the solver for an outsider."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kacflow.accuracy.calibration import Calibration
from kacflow.accuracy.membership import departure, out_of_range
from kacflow.accuracy.novelty import Seen
from kacflow.api.solution import Batch
from kacflow.model.operator import Operator
from kacflow.model.readout import Readout
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance
from kacflow.solvers import default_scheme
from kacflow.solvers.family import has_positive_diffusivity
from kacflow.solvers.solve import Answers, solve
from kacflow.space.choice import space_of
from kacflow.space.derived import with_outputs
from kacflow.space.given import Given, read_given
from kacflow.space.grid import largest
from kacflow.space.points import Points
from kacflow.space.walls import Pins

_VALUES_AT_ONCE = 2**21
# Distances from a family, as shares of how it varies: what resampling and a table's digits explain,
# and beyond that, what the stated error covers.
_DOUBT, _ROUNDING, _JUST_INSIDE = 3.0, 1e-4, 2e-3


@dataclass(frozen=True, eq=False)
class Predictor:
    problem: Problem
    operator: Operator
    calibration: Calibration
    error_share: float
    times: np.ndarray
    points: Points
    fallback: bool
    count: int  # of the inputs in all

    @cached_property
    def _readout(self) -> Readout:
        return Readout(self.operator, space_of(self.problem))

    @cached_property
    def _write(self) -> Callable[[np.ndarray, np.ndarray], object]:
        return self._readout.at(self.points, frames=self.count * len(self.times))

    @cached_property
    def _pins(self) -> Pins:
        return Pins.among(self.points, self.problem)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one input's values."""
        return (len(self.times), len(self.problem.answers), *self.points.shape)

    def batches(self, arrays: dict[str, np.ndarray]) -> Iterator[Batch]:
        given = read_given(self.problem, arrays, fine_enough=self.operator.shape)
        for name, history in given.inputs.histories.items():
            history.check_reaches(self.times.max(), name)
        widest = max(
            math.prod(largest(self.operator.shape, given.inputs.shape)),
            math.prod(self.points.shape),
        )
        size = 2 ** int(np.log2(max(1, _VALUES_AT_ONCE // (widest * math.prod(self.shape[:2])))))
        for first in range(0, given.inputs.count, size):
            batch = self._by_network(given[first : first + size])
            if self.fallback and not batch.trusted.all():
                answers = self.solved(arrays, first + np.flatnonzero(~batch.trusted), 2)
                batch.values[~batch.trusted], batch.errors[~batch.trusted] = (
                    answers.values,
                    answers.errors,
                )
                batch.notes["unmet"] = int(not answers.met)
            yield batch

    def start(self, arrays: dict[str, np.ndarray]) -> np.ndarray | None:
        """(N, 1, fields + outputs, *points): the initial values, unless the problem is steady."""
        if self.problem.domain.steady:
            return None
        shape, time = self.operator.shape, np.array([self.problem.domain.time.low])
        inputs = read_given(self.problem, arrays, fine_enough=shape).inputs
        initial = inputs.initial(largest(shape, inputs.shape))[:, None]
        return inputs.space.at(np.nan_to_num(with_outputs(inputs, initial, time)), self.points)

    def solved(self, arrays: dict[str, np.ndarray], rows: np.ndarray, better: float) -> Answers:
        """Classically, and so many times `better` than the network."""
        # The family is no guide to an outsider, so an even grid is taken as it stands.
        given = read_given(self.problem, arrays, rows=rows)
        tolerance = Tolerance(max(1e-7, min(1e-2, self.error_share) / better), {})
        return solve(default_scheme(self.problem), given, self.times, self.points, tolerance)

    def _by_network(self, given: Given) -> Batch:
        operator = self.operator
        calibration = self.calibration
        times = self.times
        inputs = given.inputs
        values = np.empty((inputs.count, *self.shape))
        with np.errstate(all="ignore"):  # an outsider may overflow; it is not trusted
            seen = Seen.by(operator, inputs)
            latent = operator.on_host(seen.channels, seen.numbers, times)
            doubt = np.hypot(given.doubt, given.history_doubt) + seen.lost
            strictness = calibration.sensitivity.amplification(operator.scales)
            explained = (_DOUBT * doubt + _ROUNDING) / strictness
            outside = np.maximum(departure(inputs, operator.shape, strictness) - explained, 0)
            errors = calibration.stated_error(self._readout, seen, given, times, latent, outside)
            objections = calibration.novelty.objections(seen) | {
                "parameters": out_of_range(inputs),
                "no such member": ~(outside <= _JUST_INSIDE / strictness),
                "time past the horizon": np.full(
                    len(latent), operator.scales.encode_times(times.max()) > 1 + 1e-6
                ),
                "sign of a coefficient": ~has_positive_diffusivity(inputs, seen.channels),
                "finite answer": ~np.isfinite(latent.reshape(len(latent), -1).sum(axis=1)),
            }
            if self.problem.outputs:
                values = inputs.space.at(
                    with_outputs(inputs, self._readout.values(latent), times), self.points
                )
            else:
                self._write(latent, values)
        trusted = ~np.any(list(objections.values()), axis=0)
        errors[~trusted] = np.nan
        if not trusted.all():  # such as a negative permeability, which no answer would be right for
            default_scheme(self.problem).check_inputs(inputs[~trusted], operator.shape)
        notes = {trait: int(unlike.sum()) for trait, unlike in objections.items()}
        values = inputs.pinned(values, times, self._pins)
        return Batch(
            self.problem, self.points, times, values, errors, trusted, notes | {"unmet": 0}
        )
