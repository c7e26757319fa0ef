"""Initial values that satisfy the equations which have no time derivative."""

import math
from functools import lru_cache

import numpy as np

from kacflow.defaults import fem as defaults
from kacflow.errors import SolveError
from kacflow.problem.forms.flux import multipliers
from kacflow.problem.forms.matching import evolving_fields
from kacflow.problem.language.symbolic import uses_time
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.continuation import Equations, newton
from kacflow.solvers.fem.sdirk import SDIRKStepper
from kacflow.solvers.fem.terms import jacobian_terms


def consistent_state(stepper: SDIRKStepper, state: np.ndarray, time: float) -> np.ndarray:
    """Return the state (N, unknowns) just after this time, by an implicit step of almost no length.

    That solves for the algebraic fields, and projects a velocity on its constraint. The multiplier
    is then the impulse that did so, and a second step gives its true value.

    Raises:
        SolveError: If those equations have no solution.
    """
    problem = stepper.assembler.problem
    span = problem.domain.time.length
    state = _euler_step(stepper, state, time, defaults.PROJECTION_STEP * span)
    if indices := multipliers(problem):
        is_multiplier = np.isin(np.arange(state.shape[1]) % len(problem.fields), indices)
        start = time + defaults.PROJECTION_STEP * span
        later = _euler_step(stepper, state * ~is_multiplier, start, defaults.MULTIPLIER_STEP * span)
        state = np.where(is_multiplier, later, state)
    return state


@lru_cache(maxsize=32)
def has_jumping_rates(problem: Problem) -> bool:
    """Return whether a switch may make a field jump whose rate is in another's equation."""
    return any(map(uses_time, problem.terms)) and any(
        term.wrt_rate and not evolving_fields(problem)[term.field]
        for term in jacobian_terms(problem)
    )


def _euler_step(stepper: SDIRKStepper, base: np.ndarray, start: float, dt: float) -> np.ndarray:
    time = max(start + dt, math.nextafter(start, math.inf))
    enthalpy_change = stepper.enthalpy_change(base)

    def residual(state: np.ndarray) -> np.ndarray:
        storage = {field: change / dt for field, change in enthalpy_change(state).items()}
        return stepper.residual(state, (state - base) / dt, time, storage)

    def factorise(state: np.ndarray) -> None:
        stepper.assembler.widen_ramps(state, time)
        stepper.factorise(state, (state - base) / dt, time, dt)

    guess = stepper.apply_dirichlet(base, time)
    limits = defaults.MAX_STEADY_ITERATIONS, defaults.MAX_HALVINGS
    if stepper.linear:
        factorise(guess)
        state = guess - stepper.inverse(residual(guess))
    else:
        state = newton(stepper, Equations(residual, factorise), guess, stepper.newton_rtol, *limits)
    if state is None or not (np.abs(state) < 1e150).all():
        fields = np.array(stepper.assembler.problem.fields)[stepper.is_algebraic]
        time = stepper.assembler.problem.domain.clock(start)
        raise SolveError(
            f"At t = {time:.3g}, the equations with no time derivative have no single solution "
            f"for {', '.join(fields)}. Check their conditions, or put a guess under [initial]."
        )
    return state
