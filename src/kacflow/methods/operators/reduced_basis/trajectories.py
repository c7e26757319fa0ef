"""A basis from the classical solver's own solves, where no one factorisation serves.

That is so if the equations are nonlinear, or are in time and have no decaying modes.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from kacflow.cores import thread_map
from kacflow.data.sizing import has_dear_solves
from kacflow.data.times import graded_times
from kacflow.defaults import reduced_basis as defaults
from kacflow.errors import SolveError
from kacflow.inputs.batch import Inputs
from kacflow.methods.operators.reduced_basis.full_order import FullOrderModel
from kacflow.methods.operators.reduced_basis.interpolation import Samples
from kacflow.methods.operators.reduced_basis.snapshots import Snapshots
from kacflow.methods.operators.reduced_basis.task import Basis, BasisTask, ordered_modes
from kacflow.models.galerkin.formulas import InputValues
from kacflow.solvers.count import record_solves
from kacflow.solvers.fem.assembly import Assembler
from kacflow.solvers.fem.sdirk import SDIRKStepper
from kacflow.solvers.fem.steady import steady_state
from kacflow.solvers.scheme import check_deadline
from kacflow.solvers.solver import Resolution


def solved_snapshots(model: FullOrderModel) -> Snapshots:
    """Solve draws that are far apart, until the basis holds new solves or the budget is spent."""
    task, steady = model.task, model.task.problem.domain.steady
    times = graded_times(task.problem, defaults.SNAPSHOTS, 0.3)
    steps, count = task.solver.min_steps(times), defaults.SOLVES_PER_ROUND
    if has_dear_solves(task.problem) and not steady:  # the modes need no accuracy in time
        steps, count = steps // 2, defaults.DEAR_HISTORIES_PER_ROUND
    resolution = Resolution(task.shape, steps)
    cost = count * task.solver.cost(resolution, times)
    order, basis = _far_apart(task), Basis.empty(task)
    drawn, solved, floor = list[int](), [], task.snapshot_rtol / defaults.SNAPSHOT_MARGIN
    rounds = 0
    for fetch in task.rounds(defaults.SOLVE_FRACTION * task.work_budget / cost):
        rounds += 1
        chosen = [next(order) for _ in range(count)]
        vectors = fetch(partial(_solve, task, task.draws[np.array(chosen)], times, resolution))
        is_finite = np.isfinite(vectors).all(axis=(1, 2))
        if not is_finite.any():
            raise SolveError("The solves that would give a reduced basis are not finite.")
        drawn += np.array(chosen)[is_finite].tolist()
        solved += list(new := vectors[is_finite])
        distances = basis.distances(
            task, (new[:, :1] if steady else new).reshape(-1, task.dofs.size)
        )
        error = float(np.sqrt(np.mean(distances**2)))
        basis = basis.extended(task, new.reshape(-1, task.dofs.size), floor, task.dofs.size)
        if error <= task.snapshot_rtol:
            break
    basis = _leading_modes(task, basis.or_constant(task), solved)
    inputs = task.draws[np.array(drawn)]
    modes = np.array([basis.coefficients(task, vectors) for vectors in solved])
    known, states = (
        _along_tangents(task, inputs, modes) if steady else _in_time(task, inputs, modes, times)
    )
    shapes = model.shapes(basis.modes)
    states = np.vstack(
        [states, model.lifts.weights(known), np.zeros((len(model.initial_shapes), states.shape[1]))]
    )
    system = model.project(basis.modes, shapes, Samples(known, states, shapes))
    return Snapshots(basis, system, states, rounds, rounds * count, error)


def _far_apart(task: BasisTask) -> Iterator[int]:
    """Yield the draws, each as far as it can be from those before it."""
    numbers = [values for values in task.draws.values.values() if values.ndim == 1]
    positions = np.argsort(np.argsort([*numbers, np.zeros(task.draws.count)])).T[
        :, : len(numbers) or 1
    ]
    distances = np.linalg.norm(positions - positions.mean(axis=0), axis=1)
    chosen, distances = int(distances.argmin()), np.full(len(positions), np.inf)
    while True:
        yield chosen
        distances = np.minimum(distances, np.linalg.norm(positions - positions[chosen], axis=1))
        chosen = int(distances.argmax())


def _leading_modes(task: BasisTask, basis: Basis, solved: list[np.ndarray]) -> Basis:
    """Return those of all the rounds together, as many as can be projected."""
    coefficients = np.hstack([basis.coefficients(task, vectors) for vectors in solved])
    combinations, sizes, fields = ordered_modes(coefficients, basis.fields)
    needed = np.sum(sizes > task.snapshot_rtol / defaults.SNAPSHOT_MARGIN)
    count = int(np.clip(needed, 1, defaults.MAX_NONLINEAR_VECTORS))
    return Basis(combinations[:, :count].T @ basis.modes, fields[:count])


def _solve(
    task: BasisTask, inputs: Inputs, times: np.ndarray, resolution: Resolution
) -> np.ndarray:
    """Return (N, vectors, unknowns): the snapshots, or a steady state and then its tangents."""
    if not task.problem.domain.steady:
        vectors = task.vectors(task.solver.march(inputs, times, resolution).solution.coefficients)
        return vectors.reshape(inputs.count, len(times), -1)
    record_solves(inputs.count)
    each = [inputs[row : row + 1] for row in range(inputs.count)]
    return np.array(list(thread_map(partial(_state_and_tangents, task), each)))


def _state_and_tangents(task: BasisTask, one: Inputs) -> np.ndarray:
    """Return a steady state, and its derivative along each input times the tangents' reach."""
    check_deadline(task.solver.deadline)
    dofs, names = task.dofs, task.problem.scalar_inputs
    stepper = SDIRKStepper(Assembler(one, task.shape))
    with np.errstate(all="ignore"):
        state, _ = steady_state(stepper)
        stepper.factorise(state, stepper.zero, 0, math.inf)  # it keeps Newton's preconditioner
    # Row 0 is the input itself.
    steps = defaults.DIFFERENCE_STEP * np.eye(len(names), 1 + len(names), 1)
    values = {
        name: scale.decode(scale.encode(one.values[name]) + step)
        for name, scale, step in zip(names, task.scales.parameters, steps, strict=True)
    }
    moved = Assembler(replace(one, count=1 + len(names), values=values), task.shape)
    states = state.repeat(moved.count, axis=0)
    states[:, dofs.is_dirichlet] = moved.dirichlet_values(0)
    residuals = moved.residual(states, 0 * states, 0) * ~dofs.is_dirichlet
    changes = stepper.inverse(residuals[:1] - residuals[1:], defaults.TANGENT_RTOL)
    tangents = np.nan_to_num(changes * defaults.TANGENT_REACH / defaults.DIFFERENCE_STEP)
    return np.asarray(np.vstack([state - task.offsets, tangents]) / task.units)


def _along_tangents(
    task: BasisTask, inputs: Inputs, modes: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return inputs part of the way from the solved ones to other draws, and their likely modes."""
    nearest, scales = np.arange(defaults.CANDIDATES) % inputs.count, task.scales
    solved, others = (
        scales.encode_parameters(each.scalar_parameters())
        for each in (inputs[nearest], task.draws[: len(nearest)])
    )
    ways = (others - solved) * (np.arange(len(nearest)) >= inputs.count)[:, None]
    states = modes[nearest, :, 0] + np.einsum("srp,sp->sr", modes[nearest, :, 1:], ways)
    numbers = solved + defaults.TANGENT_REACH * ways
    values = InputValues.decode(numbers, task.input_names, scales, np)
    return values.at(np.zeros(len(nearest))), states.T


def _in_time(
    task: BasisTask, inputs: Inputs, modes: np.ndarray, times: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the values and the modes' coefficients of every snapshot."""
    each = inputs[np.arange(inputs.count).repeat(len(times))]
    known = task.values(each).at(np.tile(task.scales.encode_times(times), inputs.count))
    return known, np.hstack(list(modes))
