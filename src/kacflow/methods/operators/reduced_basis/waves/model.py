"""The projected wave equations, with the fewest modes, intervals and doublings that will do."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import numpy as np

from kacflow.cores import serial_blas
from kacflow.defaults import reduced_basis as basis_defaults
from kacflow.defaults import waves as defaults
from kacflow.inputs.batch import Inputs
from kacflow.methods.operators.reduced_basis.full_order import FullOrderModel
from kacflow.methods.operators.reduced_basis.task import BasisTask
from kacflow.methods.operators.reduced_basis.truncation import time_intervals
from kacflow.methods.operators.reduced_basis.waves.modes import WaveModes, solved_modes
from kacflow.models.galerkin.backbone import GalerkinBackbone, GalerkinModel
from kacflow.models.galerkin.propagator import Propagator
from kacflow.models.galerkin.system import GalerkinSystem
from kacflow.models.operator import Operator
from kacflow.problem.forms.matching import rate_fields
from kacflow.problem.hidden import hidden_fields
from kacflow.problem.language.symbolic import names_in, uses_time


@dataclass(frozen=True)
class _Size:
    """The modes of a model, its intervals of time, and the halvings that give its short step."""

    rank: int
    count: int
    depth: int


@dataclass(frozen=True, eq=False)
class _Projection:
    """The equations on some modes, with all their shapes (R, unknowns)."""

    system: GalerkinSystem
    shapes: np.ndarray
    algebraic: int


def wave_operator(task: BasisTask) -> tuple[Operator, dict[str, Any]]:
    """Make the solves, project and truncate. Return the operator, and its figures for the user."""
    task = _with_rates_at_rest(task)
    model = FullOrderModel(task, _initial_draws(task), defaults.MAX_INITIAL_MODES)
    with serial_blas():  # the solves take the cores, and the other matrices are too small to share
        trial = _Trial(model, modes := solved_modes(model))
        size, error = trial.smallest()
    projection = trial.projection(size.rank)
    system, shapes = projection.system, projection.shapes
    if projection.algebraic:
        lifts = shapes[system.rank :][: 2 * len(modes.lifts)]
        shapes = np.vstack([lifts * task.is_algebraic, shapes])
    network = GalerkinModel(system, trial.integrator(size), task.by_field(shapes))
    network = jax.tree.map(lambda array: np.ascontiguousarray(array, np.float32), network)
    weights = task.node_weights.astype(np.float32) if model.reads_channels else None
    backbone = GalerkinBackbone(
        network, weights, len(model.initial_shapes), task.input_names, task.scales
    )
    summary = {
        "modes": size.rank,
        "vectors": len(modes.tails),
        "solves": modes.solves,
        "rounds": modes.rounds,
        "snapshot_error": modes.error,
        "truncation_error": error if math.isfinite(error) else None,
    }
    return Operator(backbone, task.scales, task.shape), summary


def _with_rates_at_rest(task: BasisTask) -> BasisTask:
    """Give each rate the offset zero, and each hidden field a variation of its own size."""
    problem, scales = task.problem, task.scales
    rates = rate_fields(problem).values()
    shifts = tuple(0.0 if index in rates else each for index, each in enumerate(scales.shifts))
    is_hidden = np.isin(problem.fields, hidden_fields(problem))
    variations = np.where(is_hidden, scales.magnitudes[: len(is_hidden)], task.variations)
    return replace(task, scales=replace(scales, shifts=shifts), variations=variations)


def _initial_draws(task: BasisTask) -> Inputs:
    count = min(defaults.INITIAL_SAMPLES, defaults.MAX_INITIAL_VALUES // task.dofs.size)
    return Inputs.sample(task.problem, task.shape, count, task.rng)


class _Trial:
    """Runs models of different sizes on the same inputs and times."""

    def __init__(self, model: FullOrderModel, modes: WaveModes) -> None:
        self.model, self.modes, self.task = model, modes, model.task
        task, problem = self.task, self.task.problem
        draws = task.pool[-defaults.TRIAL_INPUTS :]
        self.inputs, self.start = task.values(draws), model.start(draws)
        self.times = (np.arange(defaults.TRIAL_TIMES) + 0.7) / defaults.TRIAL_TIMES
        if task.times is not None:
            self.times = task.scales.encode_times(task.times)
        unused = set(hidden_fields(problem)).difference(*map(names_in, problem.outputs.values()))
        self.metric = task.metric * np.resize(
            [f not in unused for f in problem.fields], len(task.metric)
        )
        self.projection, self.states = cache(self._projection), cache(self._states)

    def smallest(self) -> tuple[_Size, float]:
        """Return a size that no refinement would improve, and its error."""
        task, tails = self.task, self.modes.tails
        most = min(len(tails), task.max_modes)
        rank = int(np.clip(np.sum(tails > task.rtol / defaults.TAIL_MARGIN), 1, most))
        count, has_loads = (
            max(1, task.scales.num_knots - 1),
            any(map(uses_time, task.problem.terms)),
        )
        fewest = (
            max(defaults.MIN_INTERVALS, task.solver.features.time_divisions) if has_loads else 1
        )
        count *= math.ceil(min(fewest, basis_defaults.MAX_INTERVALS) / count)

        def deeper(size: _Size) -> _Size:
            return replace(size, depth=min(size.depth + 2, defaults.MAX_DEPTH))

        def shorter(size: _Size) -> _Size:
            is_allowed = has_loads and 2 * size.count <= basis_defaults.MAX_INTERVALS
            return replace(size, count=size.count * (1 + is_allowed))

        def richer(size: _Size) -> _Size:
            return replace(size, rank=min(most, math.ceil(defaults.RANK_GROWTH * size.rank)))

        size, errors = _Size(rank, count, defaults.MIN_DEPTH), []
        for refined, share in ((deeper, 0.2), (shorter, 0.5), (richer, 1)):
            size, error = self._settled(size, refined, share * task.rtol)
            errors.append(error)
        lost = tails[size.rank] if size.rank < len(tails) else 0
        return size, max(*errors, float(lost))

    def _settled(
        self, size: _Size, refined: Callable[[_Size], _Size], rtol: float
    ) -> tuple[_Size, float]:
        """Refine until that changes the answers by at most `rtol`. Return the change too."""
        error = 0.0
        while (finer := refined(size)) != size:
            if (error := self._distance(size, finer)) <= rtol:
                break
            size = finer
        return size, error

    def _distance(self, first: _Size, second: _Size) -> float:
        shapes = np.vstack([self.projection(each.rank).shapes for each in (first, second)])
        gaps = np.vstack([self.states(first), -self.states(second)]).T @ shapes * self.metric
        return float(np.nan_to_num(np.sqrt(np.sum(gaps**2) / len(gaps)), nan=np.inf))

    def _projection(self, rank: int) -> _Projection:
        modes, model = self.modes, self.model
        trial, test, algebraic = modes.leading(rank)
        shapes = np.vstack([trial, modes.lifts, modes.lift_rates, model.initial_shapes])
        system = model.project(test, shapes)
        # Each equation gets the size 1, which float32 can hold in any units.
        known = self.inputs.at_start()
        mass, stiffness = (
            np.abs(part(known, None, np)[:, : len(trial)]).max(axis=(1, 2))
            for part in (system.mass, system.stiffness)
        )
        sizes = np.where(np.arange(len(trial)) < len(trial) - algebraic, mass, stiffness)
        system = system.on_basis(np.diag(1 / sizes), np.eye(len(shapes)))
        return _Projection(system, shapes, algebraic)

    def integrator(self, size: _Size) -> Propagator:
        """Return the way to solve a model of this size."""
        depth = max(1, size.depth - int(math.log2(size.count)))
        intervals = time_intervals(self.task, size.count, graded=False)
        return Propagator(intervals, size.count, depth, self.projection(size.rank).algebraic)

    def _states(self, size: _Size) -> np.ndarray:
        """Return the shapes' coefficients, (R, times·inputs)."""
        system = self.projection(size.rank).system
        with np.errstate(all="ignore"):
            states = self.integrator(size)(system, self.inputs, self.start, self.times)
        return np.asarray(states.reshape(len(states), -1))
