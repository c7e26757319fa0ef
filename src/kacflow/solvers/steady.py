"""A steady state on one mesh, by a damped Newton's method."""

import math

import numpy as np

from kacflow.errors import SolveError
from kacflow.solvers.scheme import NoSteadyStateError
from kacflow.solvers.sdirk import NEWTON_TOLERANCE, Stepper, line_search
from kacflow.solvers.weak import INTERIOR, WeakForm, has_fixed_matrices

_MOST_ITERATIONS, _MOST_HALVINGS = 100, 30
_ACROSS_KINKS = 1e-8  # of how a field varies


def steady_state(weak: WeakForm) -> tuple[np.ndarray, np.ndarray]:
    """The state (N, unknowns), and the size (N,) of its response to a fixed, smooth load.

    That response settles as the mesh is refined, unless the equations are singular.
    """
    stepper = Stepper(weak)
    guess = stepper.with_held(uniform_guess(weak), 0)
    weak.guard_poles(guess)
    state = _newton(stepper, guess)
    if state is None:  # a coefficient may vanish at the guess, or have a kink on the way
        sizes = np.abs(guess).max(axis=1, keepdims=True)
        raised = guess + np.where(sizes > 0, sizes, 1)
        state = _newton_across_kinks(stepper, stepper.with_held(raised, 0))
    if not (np.abs(state) < 1e150).all():
        raise SolveError(
            "The problem has no single steady state: its equations are singular. Check that the "
            "conditions fix each field."
        )
    if weak.is_past_a_pole(state, 0).any():
        raise NoSteadyStateError
    response = _response(stepper)
    if (physical := _nonnegative_instead(stepper, state, response)) is not None:
        state, response = physical, _response(stepper)
    return state, np.abs(response).max(axis=1)


def _nonnegative_instead(
    stepper: Stepper, state: np.ndarray, response: np.ndarray
) -> np.ndarray | None:
    """For one field whose state is unstable and not positive, as a population's must be.

    If zero lies below a solution and some level above one, there is a state between the two, to
    which the field would settle. Newton's method finds it from above.
    """
    weak, zero = stepper.weak, stepper.zero
    if stepper.linear or weak.layout.fields > 1 or np.any(stepper.held < 0):
        return None
    doubtful = (response.min(axis=1) < -0.1 * response.max(axis=1)) & (state.min(axis=1) <= 0)
    if not doubtful.any():
        return None
    doubtful &= (stepper.residual(zero, zero, 0) <= 0).all(axis=1)
    above, free = np.full(len(state), np.nan), ~weak.layout.is_held
    for level in np.geomspace(1e9, 1e-6, 31):
        falls = (stepper.residual(zero + level, zero, 0)[:, free] > 0).all(axis=1)
        above[falls & (level >= stepper.held.max(axis=1, initial=0))] = level
    if not (doubtful := doubtful & np.isfinite(above)).any():
        return None
    start = np.where(doubtful[:, None], above[:, None], state)
    return _newton(stepper, stepper.with_held(start, 0))


def _newton(stepper: Stepper, state: np.ndarray) -> np.ndarray | None:
    """Each step is shortened until the next correction is smaller."""
    zero = stepper.zero
    for _ in range(_MOST_ITERATIONS):
        stepper.weak.widen_ramps(state, 0)
        stepper.factorise(state, zero, 0, math.inf)
        change = stepper.inverse(stepper.residual(state, zero, 0))
        share = np.ones((len(state), 1))
        if not stepper.linear and not np.isfinite(change).all():
            break
        if stepper.linear or stepper.relative(change, state - change).max() < NEWTON_TOLERANCE:
            return state - change
        for _ in range(_MOST_HALVINGS):
            following = stepper.inverse(stepper.residual(state - share * change, zero, 0))
            better = np.linalg.norm(following, axis=1) <= np.linalg.norm(change, axis=1)
            if (done := better | (stepper.relative(change, state) < 1e-7)).all():
                break
            share[~done] /= 2
        state = state - share * change
    return None


def _newton_across_kinks(stepper: Stepper, state: np.ndarray) -> np.ndarray:
    def residual(state: np.ndarray) -> np.ndarray:
        return stepper.residual(state, stepper.zero, 0)

    for _ in range(3 * _MOST_ITERATIONS):
        stepper.weak.widen_ramps(state, 0)
        stepper.factorise(state, stepper.zero, 0, math.inf)
        change = stepper.inverse(left := residual(state))
        if not np.isfinite(size := stepper.relative(change, state).max()):
            break
        if size < _ACROSS_KINKS:
            return state
        state, _ = line_search(residual, state, change, left)
    raise NoSteadyStateError


def _response(stepper: Stepper) -> np.ndarray:
    layout, domain = stepper.layout, stepper.weak.problem.domain
    cells = layout.parts[INTERIOR]
    # A load with no symmetry, so that it excites every mode.
    phases = [(cells.columns[a] - span.low) / span.length for a, span in domain.space.items()]
    load = np.exp(sum((1 + math.sqrt(2 + i)) * phase for i, phase in enumerate(phases)))
    loads = (cells.integrals[0] @ load * np.sqrt(1 + np.arange(layout.fields))).ravel()
    return stepper.inverse(np.tile(loads * ~layout.is_held, (stepper.weak.count, 1)))


def uniform_guess(weak: WeakForm) -> np.ndarray:
    """For each field the mean of its held values, or else the level that balances best."""
    layout = weak.layout
    guess, held = np.zeros((weak.count, layout.size)), weak.held_values(0)
    owners = np.flatnonzero(layout.is_held) % layout.fields
    for field in range(layout.fields):
        own = guess[:, field :: layout.fields]
        if (owners == field).any():
            own[:] = held[:, owners == field].mean(axis=1, keepdims=True)
        elif not has_fixed_matrices(weak.problem):
            levels, imbalances = np.geomspace(1e-6, 1e9, 61), []
            for level in levels:
                own[:] = level
                imbalances.append(
                    weak.residual(guess, 0 * guess, 0)[:, field :: layout.fields].sum(axis=1)
                )
            own[:] = levels[np.argmin(np.nan_to_num(np.abs(imbalances), nan=np.inf), axis=0), None]
    return guess
