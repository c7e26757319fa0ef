"""The method itself: what it accepts, the error that it aims at, and its plan."""

from dataclasses import replace
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.cores import serial_blas
from kacflow.defaults import reduced_basis as defaults
from kacflow.defaults.histories import MAX_SWEEP_INTERVALS
from kacflow.methods.operators import regression
from kacflow.methods.operators.method import (
    OperatorMethod,
    OperatorPlan,
    OperatorTask,
    PrebuiltModel,
)
from kacflow.methods.operators.reduced_basis.full_order import FullOrderModel
from kacflow.methods.operators.reduced_basis.interpolation import Site
from kacflow.methods.operators.reduced_basis.snapshots import greedy_snapshots
from kacflow.methods.operators.reduced_basis.task import BasisTask, basis_task
from kacflow.methods.operators.reduced_basis.trajectories import solved_snapshots
from kacflow.methods.operators.reduced_basis.truncation import truncate
from kacflow.methods.operators.reduced_basis.waves.model import wave_operator
from kacflow.models.galerkin.backbone import GalerkinBackbone
from kacflow.models.galerkin.knots import longest_interval
from kacflow.models.operator import Operator
from kacflow.models.scales import Scales
from kacflow.problem.families import GaussianField, SineSeries
from kacflow.problem.forms.flux import multipliers
from kacflow.problem.forms.matching import has_waves
from kacflow.problem.forms.weak import INTERIOR
from kacflow.problem.initial import time_order
from kacflow.problem.language.symbolic import ONE
from kacflow.problem.problem import Problem
from kacflow.solvers.fem import projectable


def build_operator(task: BasisTask) -> tuple[Operator, dict[str, Any]]:
    """Make the solves, project and truncate. Return the operator, and its figures for the user."""
    task = replace(
        task, scales=replace(_at_rest(task), history_degree=_history_degree(task.problem))
    )
    if has_waves(task.problem):
        return wave_operator(task)
    problem, model = task.problem, FullOrderModel(task)
    is_direct = problem.domain.steady and not projectable.is_nonlinear(problem)
    is_direct |= projectable.has_decaying_modes(problem)
    with serial_blas():  # the solves take the cores, and the other matrices are too thin to share
        snapshots = (greedy_snapshots if is_direct else solved_snapshots)(model)
        network, error = truncate(model, snapshots)
    weights = task.node_weights.astype(np.float32) if model.reads_channels else None
    backbone = GalerkinBackbone(
        network, weights, len(model.initial_shapes), task.input_names, task.scales
    )
    backbone = replace(backbone, reach=_reach(backbone, problem))
    summary = {
        "modes": network.system.rank,
        "vectors": snapshots.system.rank,
        "solves": snapshots.solves,
        "rounds": snapshots.rounds,
        "snapshot_error": snapshots.error if np.isfinite(snapshots.error) else None,
        "truncation_error": error if np.isfinite(error) else None,
    }
    return Operator(backbone, task.scales, task.shape), summary


def _reach(backbone: GalerkinBackbone, problem: Problem) -> float:
    """Return the spans of time that it answers on a history's own knots, or 0 with no history."""
    if not projectable.answers_past_span(problem):
        return float(bool(problem.time_inputs))
    return min(float(limits.HORIZONS), MAX_SWEEP_INTERVALS * longest_interval(backbone, problem))


def _history_degree(problem: Problem) -> int:
    """Return a higher degree for smooth histories, whose interpolation is most of the error."""
    families = (problem.random[name].family for name in problem.time_inputs)
    is_smooth = all(
        isinstance(each, SineSeries)
        or (isinstance(each, GaussianField) and each.smoothness is None)
        for each in families
    )
    return defaults.SMOOTH_HISTORY_DEGREE if is_smooth else Scales.history_degree


def _at_rest(task: BasisTask) -> Scales:
    """Return scales whose offsets are the fields' values at rest, where the problem shows them.

    The rise over 25 °C then needs no mode for the 25, and its error is in proportion to it.
    """
    shifts, scales = list(task.scales.shifts), task.scales
    for index, field in enumerate(task.problem.fields):
        rest = _resting_value(task, index)
        # Such a field has no initial shape, so its rate is measured from its offset.
        starts_there = task.is_algebraic[index] and time_order(field, task.problem.equations)
        if rest is not None and (
            starts_there
            or abs(rest - shifts[index]) < defaults.MAX_OFFSET * scales.magnitudes[index]
        ):
            shifts[index] = rest
    return replace(scales, shifts=tuple(shifts))


def _resting_value(task: BasisTask, field: int) -> float | None:
    """Return a uniform initial value, or that of the surroundings, or a prescribed one."""
    problem = task.problem
    if not problem.domain.steady and (initial := problem.initial[problem.fields[field]]).is_number:
        return float(initial)
    sums: dict[Any, np.ndarray] = {}
    for term in projectable.projected_terms(problem):
        part = term.integrand
        is_exchange = (
            part.region != INTERIOR
            and part.region in problem.boundary.keys() & task.dofs.quadratures
        )
        if (
            is_exchange
            and (part.field, term.mixed) == (field, ONE)
            and term.trial in (None, (field, 0, False))
        ):
            total = Site.of_region(task, part.region).values(part.value).sum()
            sums.setdefault((part.region, term.weight), np.zeros(2))[int(term.trial is None)] += (
                total
            )
    surroundings = [float(f"{-load / loss:.12g}") for loss, load in sums.values() if loss]
    prescribed = [float(v) for _, index, v in task.dofs.dirichlet if index == field and v.is_number]
    return next(iter(prescribed + surroundings), None)


def _check(problem: Problem) -> None:
    regression.check_operator(problem, None, "--method supervised")
    projectable.check_projectable(problem)


def _preview(task: OperatorTask) -> dict[str, Any]:
    problem = task.pilot.problem
    if projectable.has_decaying_modes(problem):
        reason = (
            "the equations are linear with steady coefficients, so a few modes are exact in time"
        )
    elif has_waves(problem):
        reason = "the waves are linear with steady coefficients, so their modes are exact in time"
    elif problem.domain.steady and not projectable.is_nonlinear(problem):
        reason = "the equations are linear, and their inputs are a few numbers"
    else:
        reason = "the equations project on the modes of a few solves"
    return {"network": projectable.NETWORK, "reason": reason, "grid": list(task.pilot.shape)}


def _plan(task: OperatorTask) -> OperatorPlan:
    is_nonlinear = projectable.is_nonlinear(task.pilot.problem)
    most = defaults.NONLINEAR_RTOL if is_nonlinear else defaults.LINEAR_RTOL
    most = defaults.CONSTRAINED_RTOL if multipliers(task.pilot.problem) else most
    basis = basis_task(task, most, defaults.SOLVE_DEADLINE, defaults.MAX_MODES)
    operator, summary = build_operator(basis)
    choices = _preview(task) | {"basis": summary | {"aim": basis.snapshot_rtol}}
    model = operator.backbone.network
    return OperatorPlan(operator, PrebuiltModel(model, model.system.rank), choices)


REDUCED_BASIS = OperatorMethod(
    name=projectable.METHOD,
    networks=(projectable.NETWORK,),
    settings=("modes",),
    step_seconds=0.01,
    check=_check,
    preview=_preview,
    plan=_plan,
)
