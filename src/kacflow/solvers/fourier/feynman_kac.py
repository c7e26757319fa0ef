"""The Feynman-Kac step, with its expectation over the particles taken exactly.

For u_t = β·∇u + Lu + f, where L generates a Lévy process, u(x, t + Δt) = E[u(ξ, t) + ∫f] over
particles ξ that start at x. On a periodic box the mean over the process is the multiplier
exp(Δt·symbol). The drift is followed along characteristics by the midpoint rule, and Strang
splitting joins the two. The step is of second order, and has no limit from the grid's spacing.
"""

import jax.numpy as jnp
from jax import Array
from sympy import Expr

from kacflow.problem.forms.semilinear import FeynmanKacForm, feynman_kac_forms
from kacflow.problem.language.symbolic import names_in, quantities
from kacflow.problem.problem import Problem
from kacflow.solvers.fourier.scheme import ModalDynamics, ModalScheme, StepFunction
from kacflow.spaces.evaluate import SpectralEvaluator
from kacflow.spaces.fourier.splines import interpolate_displaced


def _expressions(problem: Problem) -> list[Expr]:
    return [part for form in feynman_kac_forms(problem) for part in (*form.drift, form.source)]


def _depends_on_fields(problem: Problem) -> bool:
    return any(names_in(part) & set(problem.fields) for part in _expressions(problem))


def _make_step(dynamics: ModalDynamics, dt: Array) -> StepFunction:
    """Return the Strang step: half of the process, the drift and the source, and the other half."""
    problem, grid = dynamics.problem, dynamics.grid
    forms = feynman_kac_forms(problem)
    half_propagator = jnp.exp(dynamics.symbol * dt / 2)

    def advect(spectrum: Array, displacement: list[Array | None]) -> Array:
        if all(along is None for along in displacement):
            return spectrum
        moved = interpolate_displaced(spectrum, displacement, grid)
        return grid.to_spectrum(moved, jnp)

    def half_drift(form: FeynmanKacForm, now: SpectralEvaluator) -> list[Array | None]:
        return [None if drift == 0 else now(drift) * dt / 2 for drift in form.drift]

    def half_source(form: FeynmanKacForm, now: SpectralEvaluator) -> Array | float:
        return 0.0 if form.source == 0 else now.spectrum(form.source) * dt / 2

    def predict_midpoint(form: FeynmanKacForm, spectrum: Array, now: SpectralEvaluator) -> Array:
        return advect(spectrum, half_drift(form, now)) + half_source(form, now)

    def transport(form: FeynmanKacForm, spectrum: Array, middle: SpectralEvaluator) -> Array:
        def drift_halfway(drift: Expr) -> Array:
            return interpolate_displaced(middle.spectrum(drift), half_drift(form, middle), grid)

        displacement = [None if drift == 0 else dt * drift_halfway(drift) for drift in form.drift]
        source = half_source(form, middle)
        return advect(spectrum + source, displacement) + source

    def step(spectra: Array, time: Array) -> Array:
        spectra = halfway = half_propagator * spectra
        if _depends_on_fields(problem):
            now = dynamics.evaluator(time, spectra)
            halfway = jnp.stack(
                [predict_midpoint(f, spectra[:, i], now) for i, f in enumerate(forms)], 1
            )
        middle = dynamics.evaluator(time + dt / 2, halfway)
        moved = [transport(form, spectra[:, i], middle) for i, form in enumerate(forms)]
        return half_propagator * jnp.stack(moved, axis=1)

    return step


def _operation_count(problem: Problem) -> float:
    """Return the work of a step in real FFTs. A cubic interpolation reads 4^axes points."""
    passes = 2 if _depends_on_fields(problem) else 1
    needed = set().union(*map(quantities, _expressions(problem)))
    total = passes * len(needed)
    for form in feynman_kac_forms(problem):
        drifts = sum(drift != 0 for drift in form.drift)
        interpolations = drifts + passes if drifts else 0
        total += 0.5 + passes * (form.source != 0) + interpolations * (2 + 4**drifts / 5)
    return total


FEYNMAN_KAC = ModalScheme("feynman-kac", 2, _expressions, _make_step, _operation_count)
