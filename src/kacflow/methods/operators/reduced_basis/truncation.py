"""The fewest modes, and the fewest intervals of time, that meet the error aimed at.

The untruncated system is already small, so it answers many inputs in place of the solver.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from kacflow import limits
from kacflow.data.times import graded_times, switch_times_of
from kacflow.defaults import reduced_basis as defaults
from kacflow.errors import SolveError
from kacflow.inputs.bands import Sweep
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import CAUSAL
from kacflow.methods.operators.reduced_basis.coverage import leniency
from kacflow.methods.operators.reduced_basis.full_order import FullOrderModel
from kacflow.methods.operators.reduced_basis.snapshots import Snapshots
from kacflow.methods.operators.reduced_basis.supremizers import with_supremizers
from kacflow.methods.operators.reduced_basis.task import BasisTask, ordered_modes
from kacflow.models.galerkin.backbone import GalerkinModel, Integrator
from kacflow.models.galerkin.formulas import Formula
from kacflow.models.galerkin.intervals import TimeIntervals
from kacflow.models.galerkin.modal import DecayingModes
from kacflow.models.galerkin.steady import SteadyState
from kacflow.models.galerkin.stepping import ImplicitSteps
from kacflow.models.galerkin.system import GalerkinSystem
from kacflow.problem.forms.flux import is_coupled, multipliers
from kacflow.problem.forms.matching import constrained_fields
from kacflow.problem.forms.properties import algebraic_fields
from kacflow.problem.language.symbolic import TIME, ZERO, names_in
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.projectable import has_decaying_modes, switch_levels
from kacflow.solvers.fem.superposable import continues_past_span, formulas_of_time


def truncate(model: FullOrderModel, snapshots: Snapshots) -> tuple[GalerkinModel, float]:
    """Return the truncated model in float32, and its error against the untruncated one."""
    task, extremes = model.task, len(snapshots.solved)
    trial = _Trial(model, snapshots, _trial_inputs(task, snapshots.solved))
    whole, (truth, count) = trial.whole, trial.finite_states(defaults.MIN_ANSWERED)
    if not (is_finite := np.isfinite(truth).all(axis=(0, 1))).any():
        raise SolveError(
            "The projected equations have no finite solution. Use --method supervised."
        )
    weights = 1 / leniency(truth, extremes)[is_finite]
    ordered = _Ordering.fit(snapshots, truth[..., is_finite] * weights, len(model.lifts.arrays))

    def error(states: np.ndarray, reference: np.ndarray) -> float:
        gaps = np.linalg.norm((states - reference)[..., is_finite], axis=0) * weights
        rms = np.sqrt(np.mean(np.nan_to_num(gaps, nan=np.inf) ** 2, axis=0))
        return float(max(np.sqrt(np.mean(rms**2)), rms.max() / defaults.WORST_SAMPLE_FACTOR))

    most = min(len(ordered.fields), task.max_modes)
    rank = min(most, max(1, int(np.sum(ordered.tails > task.rtol))))
    # Time comes first, since more modes would not mend the error of too few intervals.
    candidate, coarsest = trial.candidate(ordered, rank), count
    states = trial.states(candidate, count)
    knots = task.scales.num_knots - 1
    while 0 < 2 * max(count, knots) <= trial.max_count:
        if error(states, finer := trial.states(candidate, 2 * count)) <= task.rtol:
            break
        count, states = 2 * count, finer
    # A system's many modes make each step dear, so they are judged on the fewest steps.
    judged = coarsest if is_coupled(task.problem) else count
    truth = truth if judged == coarsest else trial.states(whole, judged)
    states = states if judged == count else trial.states(candidate, judged)
    tried = [(error(states, truth), candidate)]
    while tried[-1][0] > task.rtol and rank < most:
        candidate = trial.candidate(ordered, rank := min(most, rank + 1 + rank // 12))
        tried.append((error(trial.states(candidate, judged), truth), candidate))
    found, best = min(tried, key=lambda each: each[0])
    shapes = best.trial.T @ model.shapes(snapshots.basis.modes)
    if trial.kinds[best.fields].any():
        lifts = shapes[best.system.rank :][: trial.lift_count]
        shapes = np.vstack([lifts * task.is_algebraic, shapes])
    integrator = trial.integrator(best, max(count, knots))
    result = GalerkinModel(best.system, integrator, task.by_field(shapes))
    return jax.tree.map(lambda array: np.ascontiguousarray(array, np.float32), result), found


def _trial_inputs(task: BasisTask, solved: tuple[int, ...]) -> Inputs:
    """Return those that were solved in full, which are the hardest, and then random draws."""
    pool, ordinary = (task.pool, task.corner_count) if solved else (task.draws, 0)
    if not task.problem.domain.steady:
        is_modal = has_decaying_modes(task.problem)
        ordinary = pool.count - (defaults.MODAL_SAMPLES if is_modal else defaults.STEPPED_SAMPLES)
    return pool[np.array([*solved, *range(ordinary, pool.count)])]


def answer_candidates(model: FullOrderModel, snapshots: Snapshots) -> np.ndarray:
    """Return the untruncated system's modes (rank, times, N) for the task's candidates."""
    trial = _Trial(model, snapshots, model.task.candidates)
    return trial.finite_states(defaults.MIN_ANSWERED_CANDIDATES)[0][: snapshots.system.rank]


@dataclass(frozen=True, eq=False)
class _Ordering:
    """The untruncated modes, combined in the order of their use to the family.

    Attributes:
        combinations: The new modes as columns, (rank, rank).
        fields: The field of each.
        extension: The modes (rank, lifts) that extend each lift smoothly into the domain.
        mean: The new modes' mean coefficients.
        tails: The root mean square of what is lost with each mode and those after it.
    """

    combinations: np.ndarray
    fields: np.ndarray
    extension: np.ndarray
    mean: np.ndarray
    tails: np.ndarray

    @classmethod
    def fit(cls, snapshots: Snapshots, states: np.ndarray, lift_count: int) -> "_Ordering":
        rank, states = snapshots.system.rank, states.reshape(len(states), -1)
        modes, lifts = states[:rank], states[rank : rank + lift_count]
        sizes = np.linalg.norm(lifts, axis=1) + 1e-300
        # Lifts that nearly move together would get huge extensions, which then cancel.
        extension = np.linalg.lstsq(lifts.T / sizes, modes.T, rcond=1e-3)[0].T / sizes
        rest = modes - extension @ lifts
        combinations, values, fields = ordered_modes(rest, snapshots.basis.fields)
        tails = np.sqrt(np.cumsum(values[::-1] ** 2)[::-1] / rest.shape[1])
        if snapshots.supremizers is not None:
            combinations, fields, origins = with_supremizers(
                combinations, fields, snapshots.supremizers, snapshots.basis.fields
            )
            tails = tails[origins]
        return cls(combinations, fields, extension, combinations.T @ rest.mean(axis=1), tails)


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A system, the map (R, R') from its states to the untruncated ones, and its mean modes."""

    system: GalerkinSystem
    trial: np.ndarray
    fields: np.ndarray
    mean: np.ndarray


class _Trial:
    """Runs candidate systems on the same inputs and times."""

    def __init__(self, model: FullOrderModel, snapshots: Snapshots, draws: Inputs) -> None:
        self.task, self.snapshots = model.task, snapshots
        task, problem = model.task, model.task.problem
        self.is_modal, self.kinds = has_decaying_modes(problem), _field_kinds(problem)
        self.max_count = defaults.MAX_INTERVALS if self.is_modal else defaults.MAX_STEPS
        self.inputs, self.start = task.values(draws), model.start(draws)
        graded = task.scales.encode_times(graded_times(problem, defaults.SNAPSHOTS // 2, 0.2))
        even = (np.arange(defaults.SNAPSHOTS // 2) + 0.7) / (defaults.SNAPSHOTS // 2)
        self.times = graded if problem.domain.steady else np.union1d(graded, even)
        if task.times is not None:
            self.times = task.scales.encode_times(task.times)
        self.lift_count = len(model.lifts.arrays)

    @cached_property
    def whole(self) -> _Candidate:
        """The untruncated system. Its lifts are extended, so Newton's method starts smoothly."""
        ordered = _Ordering.fit(self.snapshots, self.snapshots.states, self.lift_count)
        return self.candidate(ordered, len(ordered.fields))

    @property
    def first_count(self) -> int:
        """The fewest even intervals, which end at every knot. A steady problem has none."""
        task, knots = self.task, max(1, self.task.scales.num_knots - 1)
        if task.problem.domain.steady:
            return 0
        count = 1 if self.is_modal else defaults.MIN_STEPS
        if formulas_of_time(task.problem):
            count = max(count, min(task.solver.features.time_divisions, self.max_count))
        count = knots * math.ceil(count / knots)
        # The modes can be judged on steps that pass over a rough history's knots.
        return count if self.is_modal or count <= self.max_count else defaults.ROUGH_TRIAL_STEPS

    def candidate(self, ordered: _Ordering, rank: int) -> _Candidate:
        """Return the system on the leading modes, scaled and turned so that float32 suits it."""
        system, whole = self.snapshots.system, self.snapshots.system.rank
        trial = np.delete(np.eye(system.size), np.s_[rank:whole], axis=1)
        # Multipliers have no diagonal, so an elimination with no pivoting must reach them last.
        order = np.argsort(self.kinds[ordered.fields[:rank]], kind="stable")
        trial[:whole, :rank] = ordered.combinations[:, order]
        trial[:whole, rank : rank + self.lift_count] = ordered.extension
        first = _Candidate(
            system.on_basis(trial[:whole, :rank], trial),
            trial,
            ordered.fields[order],
            ordered.mean[order],
        )
        # Where the mean matrix is diagonal, rounding cannot mix the stiff modes with the soft.
        mean, turn = np.nanmean(self._jacobians(first), axis=-1), np.eye(trial.shape[1])
        for own in (np.flatnonzero(first.fields == index) for index in np.unique(first.fields)):
            turn[np.ix_(own, own)] = np.linalg.eigh(np.nan_to_num(mean + mean.T)[np.ix_(own, own)])[
                1
            ]
        test = turn[:rank, :rank] / (np.nanmax(np.abs(mean)) or 1)
        return _Candidate(
            first.system.on_basis(test, turn),
            trial @ turn,
            first.fields,
            first.mean @ turn[:rank, :rank],
        )

    def _jacobians(self, candidate: _Candidate) -> np.ndarray:
        known = self.inputs.at(np.linspace(0, 1, self.inputs.count))
        modes = candidate.mean[:, None].repeat(self.inputs.count, axis=1)
        return np.asarray(
            candidate.system.jacobian(known, candidate.system.state(modes, known, np), np)
        )

    def integrator(self, candidate: _Candidate, count: int) -> Integrator:
        """Return the way to solve a system, with `count` even intervals of time."""
        if not count:
            blocks = (
                self._jacobians(candidate)
                * (candidate.fields == candidate.fields[:, None])[..., None]
            )
            return SteadyState(candidate.mean, _is_definite(blocks))
        intervals = time_intervals(self.task, count, graded=not self.is_modal)
        if not self.is_modal:
            kinds = self.kinds[candidate.fields]
            return ImplicitSteps(intervals, int(np.sum(kinds > 0)), int(np.sum(kinds == 3)))
        system, shift = candidate.system, 1.0
        stiffness = self._jacobians(candidate)
        mass = system.mass(self.inputs.at_start(), None, np)[:, : system.rank]
        while not _is_definite(stiffness + shift / 2 * mass):  # some mode grows
            if (shift := 2 * shift) > 1e3:
                raise SolveError("Some mode of the equations grows past any number in this time.")
        return DecayingModes(intervals, shift)

    def finite_states(self, fraction: float) -> tuple[np.ndarray, int]:
        """Return the untruncated answers, with intervals enough for this fraction to be finite."""
        count = self.first_count
        while True:
            states = self.states(self.whole, count)
            is_enough = np.mean(np.isfinite(states).all(axis=(0, 1))) > fraction
            if is_enough or not 0 < 2 * count <= self.max_count:
                return states, count
            count *= 2

    def states(self, candidate: _Candidate, count: int) -> np.ndarray:
        """Return a system's answers as untruncated states, (R, times, inputs)."""
        integrate = self.integrator(candidate, count)
        with np.errstate(all="ignore"):
            states = integrate(candidate.system, self.inputs, self.start, self.times)
        states = np.tensordot(candidate.trial, states, 1)
        if self.task.times is not None or not (
            self.is_modal and continues_past_span(self.task.problem)
        ):
            return states
        return np.hstack([states, self._late_states(candidate) / self._late_sizes])

    def _late_states(self, candidate: _Candidate) -> np.ndarray:
        """Return its answers past the span under a slow sweep, which the modes must hold too."""
        scales, inputs, span = self.task.scales, self.inputs, self.task.problem.domain.time
        sweep = Sweep.over(span, 1, limits.HORIZONS)
        knots = scales.encode_times(sweep.series.times)
        times = scales.encode_times(sweep.times[sweep.times > span.high])[::2]
        # Each input's own first value sets the amplitude of its sweep.
        histories = {
            name: scale.decode(sweep.series.values.T * scale.encode(values[0]))
            for (name, values), scale in zip(
                inputs.histories.items(), scales.histories, strict=True
            )
        }
        integrate = self.integrator(candidate, 1)
        assert not isinstance(integrate, SteadyState)
        intervals = TimeIntervals(knots, (), np.zeros(1), False)
        swept = replace(inputs, histories=histories, knots=(knots, CAUSAL))
        with np.errstate(all="ignore"):
            states = replace(integrate, intervals=intervals)(
                candidate.system, swept, self.start, times
            )
            states = np.tensordot(candidate.trial, states, 1)
        # A mode that grows overflows. The error under such histories is measured, and says so.
        return np.where(np.abs(states) < defaults.MAX_LATE_STATE, states, 0)

    @cached_property
    def _late_sizes(self) -> np.ndarray:
        """(times, inputs): what makes the error of a late answer relative, since it may be huge."""
        sizes = np.linalg.norm(self._late_states(self.whole), axis=0)
        return np.where(sizes > 0, np.maximum(np.maximum.accumulate(sizes), 1), np.inf)


def _field_kinds(problem: Problem) -> np.ndarray:
    """Return (fields,): 0 for one with a time derivative, and 1 for one that is algebraic.

    A multiplier has 2 if it constrains fields of the second kind, and 3 if of the first.
    """
    kinds = np.zeros(len(problem.fields), int)
    kinds[algebraic_fields(problem)] = 1
    for index in multipliers(problem):
        kinds[index] = 2 if kinds[list(constrained_fields(problem)[index])].any() else 3
    return kinds


def _is_definite(matrices: Any) -> bool:
    try:
        np.linalg.cholesky(matrices.T + matrices.T.mT)
    except np.linalg.LinAlgError:
        return False
    return True


def time_intervals(task: BasisTask, count: int, graded: bool) -> TimeIntervals:
    """Return even intervals, cut at each switch. If `graded`, short ones follow every jump."""
    scales, problem = task.scales, task.problem
    delays = np.zeros(1)
    if graded:  # the last of them is about as long as the even ones
        steps = defaults.GRADED_STEPS
        delays = (np.arange(steps) / steps) ** 3 * steps / (3 * count)
    jumps = scales.encode_times(np.array([scales.start_time, *switch_times_of(problem)]))
    events = scales.encode_times(np.array(task.solver.features.switching_times))
    ends = np.concatenate([np.linspace(0, 1, count + 1), events, (jumps[:, None] + delays).ravel()])
    ends = np.unique(ends.clip(0, 1))
    ends = ends[np.diff(ends, append=2) > 1e-7]
    ends[0] = 0
    switches = [
        Formula.of(-level.xreplace({TIME: ZERO}) / slope)
        for level in sorted(switch_levels(problem), key=str)
        if {"t"} < names_in(level) <= {"t", *problem.scalar_inputs}
        and (slope := level.diff(TIME)) != 0
        and not slope.has(TIME)
    ]
    return TimeIntervals(ends, tuple(switches), delays, len(ends) == count + 1 and not switches)
