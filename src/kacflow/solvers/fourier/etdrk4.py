"""The exponential Runge-Kutta integrator of fourth order (Cox and Matthews), on Fourier modes.

The linear terms are integrated exactly, and the remainder pseudo-spectrally. It shares no
numerics with the Feynman-Kac step, which it therefore can check.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.problem.forms.semilinear import explicit_rhs
from kacflow.problem.language.symbolic import quantities
from kacflow.problem.problem import Problem
from kacflow.solvers.fourier.scheme import ModalDynamics, ModalScheme, StepFunction
from kacflow.spaces.grid import Grid, mode_numbers


def _phi_functions(z: Array) -> list[Array]:
    """Return φ₁, φ₂ and φ₃, where φₖ(z) = Σ zⁿ/(n + k)!. Their closed forms cancel near zero."""
    small = jnp.abs(z) < 0.5
    near, far = jnp.where(small, z, 0), jnp.where(small, 1, z)
    third = jnp.polyval(jnp.array([1 / math.factorial(n) for n in range(14, 2, -1)]), near)
    series = [1 + near * (0.5 + near * third), 0.5 + near * third, third]
    closed = [jnp.exp(far)]
    for k in range(3):
        closed.append((closed[-1] - 1 / math.factorial(k)) / far)
    return [jnp.where(small, a, b) for a, b in zip(series, closed[1:], strict=True)]


def _dealiasing_filter(grid: Grid) -> np.ndarray:
    """Return Hou and Li's smooth filter, which keeps more modes than the two-thirds rule."""
    pairs = zip(mode_numbers(grid.shape), grid.shape, strict=True)
    return np.exp(-36 * sum((2 * mode / size) ** 36 for mode, size in pairs))


def _make_step(dynamics: ModalDynamics, dt: Array) -> StepFunction:
    rates = explicit_rhs(dynamics.problem)
    z = dynamics.symbol * dt
    half = jnp.exp(z / 2)
    if all(rate == 0 for rate in rates):
        return lambda spectra, time: half * half * spectra
    dealias = _dealiasing_filter(dynamics.grid)
    half_phi = dealias * dt / 2 * _phi_functions(z / 2)[0]
    phi1, phi2, phi3 = (dealias * dt * phi for phi in _phi_functions(z))
    first, middle, last = phi1 - 3 * phi2 + 4 * phi3, 2 * phi2 - 4 * phi3, 4 * phi3 - phi2

    def remainder(spectra: Array, time: Array) -> Array:
        now = dynamics.evaluator(time, spectra)
        return jnp.stack([jnp.broadcast_to(now.spectrum(r), spectra[:, 0].shape) for r in rates], 1)

    def step(spectra: Array, time: Array) -> Array:
        at_start = remainder(spectra, time)
        halfway = half * spectra + half_phi * at_start
        at_half = remainder(halfway, time + dt / 2)
        corrected = remainder(half * spectra + half_phi * at_half, time + dt / 2)
        at_end = remainder(half * halfway + half_phi * (2 * corrected - at_start), time + dt)
        linear = half * half * spectra
        return linear + first * at_start + middle * (at_half + corrected) + last * at_end

    return step


def _operation_count(problem: Problem) -> float:
    """Return the work of a step in real FFTs: four stages, each transforming there and back."""
    rates = [rate for rate in explicit_rhs(problem) if rate != 0]
    return 1 + 4 * (len(set().union(*map(quantities, rates))) + 1.5 * len(rates))


SPECTRAL = ModalScheme("spectral", 4, explicit_rhs, _make_step, _operation_count)
