"""The Feynman-Kac step, with its expectation over the particles taken exactly.

For u_t = β·∇u + Lu + f, where L generates a Lévy process, u(x, t + Δt) = E[u(ξ, t) + ∫f] over
particles ξ that start at x. On a periodic box the mean over the process is the multiplier
exp(Δt·symbol). The drift is followed along characteristics by the midpoint rule, and Strang
splitting joins the two. The step is of second order, and has no limit from the grid's spacing.
"""

import jax.numpy as jnp
from jax import Array
from sympy import Expr

from kacflow.problem.forms import FeynmanKac, feynman_kac_forms
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import names_in, quantities
from kacflow.solvers.modal import Dynamics, ModalScheme, Step
from kacflow.space.evaluate import SpectralEvaluator
from kacflow.space.spline import look_up


def _expressions(problem: Problem) -> list[Expr]:
    return [part for form in feynman_kac_forms(problem) for part in (*form.drift, form.source)]


def _feeds_back(problem: Problem) -> bool:
    return any(names_in(part) & set(problem.fields) for part in _expressions(problem))


def _stepper(dynamics: Dynamics, dt: Array) -> Step:
    problem, grid = dynamics.problem, dynamics.grid
    forms = feynman_kac_forms(problem)
    half_walk = jnp.exp(dynamics.symbol * dt / 2)

    def carried(spectrum: Array, displacement: list[Array | None]) -> Array:
        if all(along is None for along in displacement):
            return spectrum
        moved = look_up(spectrum, displacement, grid)
        return grid.to_spectrum(moved, jnp)

    def half_drift(form: FeynmanKac, now: SpectralEvaluator) -> list[Array | None]:
        return [None if drift == 0 else now(drift) * dt / 2 for drift in form.drift]

    def half_source(form: FeynmanKac, now: SpectralEvaluator) -> Array | float:
        return 0.0 if form.source == 0 else now.spectrum(form.source) * dt / 2

    def predicted(form: FeynmanKac, spectrum: Array, now: SpectralEvaluator) -> Array:
        return carried(spectrum, half_drift(form, now)) + half_source(form, now)

    def transported(form: FeynmanKac, spectrum: Array, middle: SpectralEvaluator) -> Array:
        def drift_halfway(drift: Expr) -> Array:
            return look_up(middle.spectrum(drift), half_drift(form, middle), grid)

        displacement = [None if drift == 0 else dt * drift_halfway(drift) for drift in form.drift]
        source = half_source(form, middle)
        return carried(spectrum + source, displacement) + source

    def step(spectra: Array, time: Array) -> Array:
        spectra = halfway = half_walk * spectra
        if _feeds_back(problem):
            now = dynamics.at(time, spectra)
            halfway = jnp.stack([predicted(f, spectra[:, i], now) for i, f in enumerate(forms)], 1)
        middle = dynamics.at(time + dt / 2, halfway)
        moved = [transported(form, spectra[:, i], middle) for i, form in enumerate(forms)]
        return half_walk * jnp.stack(moved, axis=1)

    return step


def _operations(problem: Problem) -> float:
    passes = 2 if _feeds_back(problem) else 1
    needed = set().union(*map(quantities, _expressions(problem)))
    total = passes * len(needed)
    for form in feynman_kac_forms(problem):
        drifts = sum(drift != 0 for drift in form.drift)
        look_ups = drifts + passes if drifts else 0
        total += 0.5 + passes * (form.source != 0) + look_ups * (2 + 4**drifts / 5)
    return total


FEYNMAN_KAC = ModalScheme("feynman-kac", 2, _expressions, _stepper, _operations)
