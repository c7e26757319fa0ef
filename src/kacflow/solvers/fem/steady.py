"""A steady state on one mesh, by a damped Newton's method."""

import math

import numpy as np

from kacflow.errors import SolveError
from kacflow.solvers.fem.assembly import INTERIOR, Assembler, has_constant_jacobian
from kacflow.solvers.fem.sdirk import NEWTON_TOLERANCE, SDIRKStepper, line_search
from kacflow.solvers.scheme import NoSteadyStateError

_MAX_ITERATIONS, _MAX_HALVINGS = 100, 30
_NONSMOOTH_RTOL = 1e-8  # of how a field varies


def steady_state(weak: Assembler) -> tuple[np.ndarray, np.ndarray]:
    """The state (N, unknowns), and the size (N,) of its response to a fixed, smooth load.

    That response settles as the mesh is refined, unless the equations are singular.
    """
    stepper = SDIRKStepper(weak)
    guess = stepper.apply_dirichlet(uniform_guess(weak), 0)
    weak.guard_poles(guess)
    state = _newton(stepper, guess)
    if state is None:  # a coefficient may vanish at the guess, or have a kink on the way
        sizes = np.abs(guess).max(axis=1, keepdims=True)
        raised = guess + np.where(sizes > 0, sizes, 1)
        state = _nonsmooth_newton(stepper, stepper.apply_dirichlet(raised, 0))
    if not (np.abs(state) < 1e150).all():
        raise SolveError(
            "The problem has no single steady state: its equations are singular. Check that the "
            "conditions fix each field."
        )
    if weak.is_past_a_pole(state, 0).any():
        raise NoSteadyStateError
    response = _load_response(stepper)
    if (physical := _nonnegative_state(stepper, state, response)) is not None:
        state, response = physical, _load_response(stepper)
    return state, np.abs(response).max(axis=1)


def _nonnegative_state(
    stepper: SDIRKStepper, state: np.ndarray, response: np.ndarray
) -> np.ndarray | None:
    """For one field whose state is unstable and not positive, as a population's must be.

    If zero lies below a solution and some level above one, there is a state between the two, to
    which the field would settle. Newton's method finds it from above.
    """
    weak, zero = stepper.assembler, stepper.zero
    if stepper.linear or weak.dofs.field_count > 1 or np.any(stepper.dirichlet_values < 0):
        return None
    doubtful = (response.min(axis=1) < -0.1 * response.max(axis=1)) & (state.min(axis=1) <= 0)
    if not doubtful.any():
        return None
    doubtful &= (stepper.residual(zero, zero, 0) <= 0).all(axis=1)
    above, free = np.full(len(state), np.nan), ~weak.dofs.is_dirichlet
    for level in np.geomspace(1e9, 1e-6, 31):
        falls = (stepper.residual(zero + level, zero, 0)[:, free] > 0).all(axis=1)
        above[falls & (level >= stepper.dirichlet_values.max(axis=1, initial=0))] = level
    if not (doubtful := doubtful & np.isfinite(above)).any():
        return None
    start = np.where(doubtful[:, None], above[:, None], state)
    return _newton(stepper, stepper.apply_dirichlet(start, 0))


def _newton(stepper: SDIRKStepper, state: np.ndarray) -> np.ndarray | None:
    """Each step is shortened until the next correction is smaller."""
    zero = stepper.zero
    for _ in range(_MAX_ITERATIONS):
        stepper.assembler.widen_ramps(state, 0)
        stepper.factorise(state, zero, 0, math.inf)
        change = stepper.inverse(stepper.residual(state, zero, 0))
        share = np.ones((len(state), 1))
        if not stepper.linear and not np.isfinite(change).all():
            break
        if (
            stepper.linear
            or stepper.relative_change(change, state - change).max() < NEWTON_TOLERANCE
        ):
            return state - change
        for _ in range(_MAX_HALVINGS):
            following = stepper.inverse(stepper.residual(state - share * change, zero, 0))
            better = np.linalg.norm(following, axis=1) <= np.linalg.norm(change, axis=1)
            if (done := better | (stepper.relative_change(change, state) < 1e-7)).all():
                break
            share[~done] /= 2
        state = state - share * change
    return None


def _nonsmooth_newton(stepper: SDIRKStepper, state: np.ndarray) -> np.ndarray:
    def residual(state: np.ndarray) -> np.ndarray:
        return stepper.residual(state, stepper.zero, 0)

    for _ in range(3 * _MAX_ITERATIONS):
        stepper.assembler.widen_ramps(state, 0)
        stepper.factorise(state, stepper.zero, 0, math.inf)
        change = stepper.inverse(left := residual(state))
        if not np.isfinite(size := stepper.relative_change(change, state).max()):
            break
        if size < _NONSMOOTH_RTOL:
            return state
        state, _ = line_search(residual, state, change, left)
    raise NoSteadyStateError


def _load_response(stepper: SDIRKStepper) -> np.ndarray:
    layout, domain = stepper.dofs, stepper.assembler.problem.domain
    cells = layout.quadratures[INTERIOR]
    # A load with no symmetry, so that it excites every mode.
    phases = [(cells.columns[a] - span.low) / span.length for a, span in domain.intervals.items()]
    load = np.exp(sum((1 + math.sqrt(2 + i)) * phase for i, phase in enumerate(phases)))
    loads = (cells.integrals[0] @ load * np.sqrt(1 + np.arange(layout.field_count))).ravel()
    return stepper.inverse(np.tile(loads * ~layout.is_dirichlet, (stepper.assembler.count, 1)))


def uniform_guess(weak: Assembler) -> np.ndarray:
    """For each field the mean of its held values, or else the level that balances best."""
    layout = weak.dofs
    guess, held = np.zeros((weak.count, layout.size)), weak.dirichlet_values(0)
    owners = np.flatnonzero(layout.is_dirichlet) % layout.field_count
    for field in range(layout.field_count):
        own = guess[:, field :: layout.field_count]
        if (owners == field).any():
            own[:] = held[:, owners == field].mean(axis=1, keepdims=True)
        elif not has_constant_jacobian(weak.problem):
            levels, imbalances = np.geomspace(1e-6, 1e9, 61), []
            for level in levels:
                own[:] = level
                imbalances.append(
                    weak.residual(guess, 0 * guess, 0)[:, field :: layout.field_count].sum(axis=1)
                )
            own[:] = levels[np.argmin(np.nan_to_num(np.abs(imbalances), nan=np.inf), axis=0), None]
    return guess
