"""Fresh members of the family, solved accurately, to measure a network against.

The training targets come from another solver or a coarser mesh, so their own error counts too.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from kacflow.errors import InputError, SolveError
from kacflow.model.operator import Operator
from kacflow.model.readout import Readout
from kacflow.solvers.bulk import Quota, Solved, solve_family
from kacflow.solvers.frames import graded_times, time_weights
from kacflow.solvers.survey import FRAMES, Survey, Tuned
from kacflow.space.derived import with_outputs
from kacflow.space.events import input_events
from kacflow.space.inputs import Inputs
from kacflow.space.measures import shares_of, variation
from kacflow.training.budget import Budget

FEWEST_DRAWS, MOST_DRAWS = 50, 200
_VALIDATION_DRAWS = 32
_SHARE = 0.12  # of the effort; with the survey and the calibration itself, about a fifth
_ROUNDING = 1e-9
_NEAR_EVENTS = 16  # further frames, where inputs switch at times of their own
_MOST_BYTES = 600 * 2**20


@dataclass(frozen=True, eq=False)
class Comparison:
    """A network's answers beside the truth.

    Arrays are (N, times, fields) unless noted, and the outputs count as further fields.
    """

    times: np.ndarray  # (N, times)
    error: np.ndarray
    largest: np.ndarray
    magnitude: np.ndarray  # the truth's root mean square
    variation: np.ndarray  # (N, fields)
    level: np.ndarray  # (N, fields): the truth's mean over space and time
    weights: np.ndarray  # (N, times): the share of the time span that each frame stands for

    @classmethod
    def of(cls, solved: Solved, answer: np.ndarray) -> "Comparison":
        space, count = solved.inputs.space, solved.inputs.count
        truth, answer = (
            with_outputs(solved.inputs, v, solved.times) for v in (solved.values, answer)
        )
        shape, span = space.shape_of(answer), space.domain.time
        with np.errstate(all="ignore"):  # a network that diverged is measured too
            between = space.resize(answer, space.shape_of(truth)) - truth
            # Users ask for the model's own points and for others. The error must hold at both.
            error = np.maximum(space.rms(between), space.rms(space.sample(between, shape)))
        largest = np.abs(between).reshape(*error.shape, -1).max(axis=-1)
        weights = np.tile(time_weights(span, solved.times), (count, 1))
        initial = with_outputs(
            solved.inputs, solved.inputs.initial(shape)[:, None], np.array([span.low])
        )
        varies = variation(space, truth, np.nan_to_num(initial[:, 0]), weights)
        level = np.sum(space.mean(truth) * weights[..., None], axis=1)
        times = np.tile(solved.times, (count, 1))
        return cls(times, error, largest, space.rms(truth), varies, level, weights)

    @classmethod
    def joined(cls, parts: list["Comparison"]) -> "Comparison":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.sum(values * self.weights[..., None], axis=1).mean(axis=0))

    def rms(self) -> np.ndarray:
        """(fields,): over inputs, time and space, in each field's units."""
        return np.sqrt(self._mean(self.error**2))

    def typical_variation(self) -> np.ndarray:
        """Within one solution; or between solutions, for what is one number in each."""
        within = np.sqrt(np.mean(self.variation**2, axis=0))
        size = np.sqrt(self._mean(self.magnitude**2))
        between = np.maximum(within, self.level.std(axis=0))
        return np.asarray(np.where(within > _ROUNDING * size, within, between) + 1e-300)

    def share(self, zero: np.ndarray) -> np.ndarray:
        """The error over the variation. `zero` (fields,) marks the fields that are rightly zero."""
        size = np.sqrt(self._mean(self.magnitude**2))
        return shares_of(self.rms(), self.typical_variation(), size, zero)

    def relative_l2(self, zero: np.ndarray) -> np.ndarray:
        """For a field, the mean over inputs and times that papers report.

        An output may pass through zero, so it has the ratio of the root mean squares.
        """
        size = np.sqrt(self._mean(self.magnitude**2))
        seen = self.magnitude > _ROUNDING * size
        ratios = np.divide(self.error, self.magnitude, out=np.zeros_like(self.error), where=seen)
        whole = shares_of(self.rms(), size, size, zero)
        means = self._mean(ratios) / (self._mean(seen) + 1e-300)
        return np.where((np.arange(len(size)) < len(zero)) & np.isfinite(whole), means, whole)


@dataclass(frozen=True, eq=False)
class Reference:
    batches: list[Solved]
    error: np.ndarray  # its own, at the survey's times, for each field
    origin: dict[str, object]

    @property
    def count(self) -> int:
        return sum(batch.inputs.count for batch in self.batches)


def latent_of(operator: Operator, solved: Solved) -> np.ndarray:
    inputs = solved.inputs
    return operator.on_host(
        inputs.channels(operator.shape), operator.scales.numbers_of(inputs), solved.times
    )


def compare(operator: Operator, batches: list[Solved]) -> Comparison:
    readout = Readout(operator, batches[0].inputs.space)
    return Comparison.joined(
        [Comparison.of(b, readout.values(latent_of(operator, b))) for b in batches]
    )


def held_out(solved: Solved, survey: Survey) -> Reference:
    """The user's own solutions, which are taken as exact."""
    batches = [solved[first : first + 16] for first in range(0, solved.inputs.count, 16)]
    return Reference(
        batches, np.zeros((len(survey.times), len(survey.problem.fields))), {"solver": None}
    )


def reference_solver(survey: Survey, budget: Budget) -> Tuned:
    allowance = _SHARE * budget.effort
    solver = survey.tune(
        survey.solver.scheme,
        survey.reach / (3 if survey.solver.scheme.compiles else 5),
        allowance / FEWEST_DRAWS,
    )
    if not solver.stable:
        raise SolveError(
            f"The {solver.solver.scheme.name} solver finds no stable resolution for this problem."
        )
    if (
        budget.steps is None
        and budget.planned is None
        and (needed := FEWEST_DRAWS * solver.cost) > budget.seconds
    ):
        raise InputError(
            f"{budget.seconds:g} seconds are too few: the {FEWEST_DRAWS} solves that calibrate "
            f"the error take about {needed:.0f} alone. Try --seconds {5 * needed:.0f}."
        )
    return solver


def solve_reference(
    survey: Survey, solver: Tuned, budget: Budget, rng: np.random.Generator
) -> Reference:
    """The draws that calibrate the error. They take no part in training, or in stopping it."""
    frames = len(survey.times) + _NEAR_EVENTS * bool(survey.solver.features.input_events)
    size = 8 * frames * len(survey.problem.fields) * np.prod(solver.resolution.shape)
    count = min(_SHARE * budget.effort / solver.cost, _MOST_BYTES / size)
    quota = Quota(int(np.clip(count, FEWEST_DRAWS, MOST_DRAWS)), FEWEST_DRAWS, budget.deadline(0.3))
    batches = solve_family(survey, solver, partial(_draw_times, survey), quota, rng)
    return Reference(list(batches), solver.error, solver.summary())


def solve_validation(
    survey: Survey, solver: Tuned, budget: Budget, rng: np.random.Generator
) -> list[Solved]:
    """Further draws, on which to decide that a tolerance is met."""
    quota = Quota(_VALIDATION_DRAWS, _VALIDATION_DRAWS // 4, budget.deadline(0.4))
    return list(solve_family(survey, solver, partial(_draw_times, survey), quota, rng))


def _draw_times(survey: Survey, inputs: Inputs, rng: np.random.Generator) -> np.ndarray:
    """The error peaks around a switch, so some times lie close to the inputs' own."""
    span, times = (
        survey.problem.domain.time,
        graded_times(survey.problem, FRAMES, rng.uniform(0.1, 0.9)),
    )
    if not survey.solver.features.input_events:
        return times
    events = np.concatenate([rng.uniform(span.low, span.high, 1), *input_events(inputs, span)])
    offsets = rng.choice([-1, 1], _NEAR_EVENTS) * 10 ** rng.uniform(-4, -1.7, _NEAR_EVENTS)
    shares = (rng.choice(events, _NEAR_EVENTS) - span.low) / span.length + offsets
    return np.sort([*times, *span.low + span.length * (1 - np.abs(1 - np.abs(shares)))])
