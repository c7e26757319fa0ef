"""The rates of Theorem 0.1 of the MCNP paper, measured on the steps that `pino` and `mcnp` take.

usage: python benchmarks/theorem.py

The equation is u_t = κ·u_xx + β·u_x on a circle of length 2π, from a few sine waves. Each row is
the RMS error of one step's target, and the slope of its logarithm against that of one setting.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from kacflow import Problem
from kacflow.methods.literature.pino import SpectralStep
from kacflow.methods.operators import mcnp
from kacflow.spaces.grid import Grid

KAPPA, BETA, POINTS, DRAWS = 0.1, 1.0, 16, 32
MODES, HEIGHTS = np.array([1, 2, 3]), np.array([1.0, 0.5, 0.25])
X = 2 * np.pi * np.arange(POINTS) / POINTS


class Rate(NamedTuple):
    """Errors at some values of a setting, and the slope that theory gives them."""

    step: str
    setting: str
    values: Sequence[float]
    errors: list[float]
    theory: float | None  # None is faster than any power

    @property
    def slope(self) -> float:
        """The slope of the line that fits the logarithms."""
        return float(np.polyfit(np.log(self.values), np.log(self.errors), 1)[0])


def exact(t: float, kappa: float, beta: float) -> np.ndarray:
    """Return the solution at the grid's points."""
    return (HEIGHTS * np.exp(-kappa * MODES**2 * t)) @ np.sin(np.outer(MODES, X + beta * t))


def step_error(
    make: Callable[[Problem], Callable], dt: float, kappa: float = KAPPA, **training: int
) -> float:
    """Return the RMS error over the points and over draws of the noise, for one stepper."""
    # `pino` takes constant coefficients exactly, which would leave no error to measure. A drift
    # that names the time is stepped explicitly, as the theorem's is.
    problem = Problem(
        fields=["u"],
        equations=[f"u_t = {kappa}*u_xx + {BETA}*(1 + 1e-30*t)*u_x"],
        domain={"x": [0, 2 * np.pi], "t": [0, 1], "periodic": ["x"]},
        initial={"u": {"random": "sines", "modes": len(MODES)}},
        training=training,
    )
    stepper, keys = make(problem), jax.random.split(jax.random.key(0), DRAWS)
    values = {"u": exact(0, kappa, BETA)[None].astype("f4"), "t": np.zeros((1, 1), "f4")}
    targets = _targets(stepper, values, np.float32(dt), keys)
    return float(np.sqrt(np.mean((targets - exact(dt, kappa, BETA)) ** 2)))


@jax.jit
def _targets(stepper: Callable, values: dict, dt: jax.Array, keys: jax.Array) -> jax.Array:
    return jax.vmap(lambda key: stepper(values, dt, key))(keys)


def _pino(problem: Problem) -> Callable:
    return SpectralStep(problem, Grid.from_domain(problem.domain, (POINTS,)))


def _independent(problem: Problem) -> Callable:
    return mcnp.euler_step(problem, (POINTS,), lattice=False)


def _lattice(problem: Problem) -> Callable:
    return mcnp.euler_step(problem, (POINTS,), lattice=True)


def _default(problem: Problem) -> Callable:
    return mcnp.midpoint_step(problem, (POINTS,))


def pino_against_dt() -> Rate:
    """Bound 1: the explicit step's error is of second order."""
    steps = (0.0125, 0.025, 0.05)
    return Rate("pino", "Δt", steps, [step_error(_pino, dt) for dt in steps], 2)


def independent_against_dt() -> Rate:
    """Bound 2's noise grows as the particles' spread does. There is no term in Δt²."""
    steps = (0.0125, 0.025, 0.05)
    errors = [step_error(_independent, dt, particles=16, upsampling=64) for dt in steps]
    return Rate("mcnp, independent", "Δt", steps, errors, 0.5)


def independent_against_particles() -> Rate:
    """Bound 2's noise falls as the root of M."""
    counts = (8, 128)
    errors = [step_error(_independent, 0.2, particles=m, upsampling=64) for m in counts]
    return Rate("mcnp, independent", "M", counts, errors, -0.5)


def lattice_against_grid() -> Rate:
    """Bound 2's first term, half a cell of the upsampled grid. The lattice leaves it alone."""
    factors = (4, 64)
    errors = [step_error(_lattice, 1.0, particles=16, upsampling=f) for f in factors]
    return Rate("mcnp, lattice", "H", [POINTS * factor for factor in factors], errors, -1)


def lattice_against_particles() -> Rate:
    """The default step reads the series itself, so it has no H, and its noise falls as e^(-M²)."""
    counts = (4, 6, 8)
    errors = [step_error(_default, 0.2, particles=m) for m in counts]
    return Rate("mcnp, default", "M", counts, errors, None)


def default_against_dt() -> Rate:
    """With constant coefficients the default step is exact, to rounding, at any length."""
    steps = (0.01, 0.1, 1.0)
    return Rate("mcnp, default", "Δt", steps, [step_error(_default, dt) for dt in steps], 0)


def main() -> None:
    """Print the rates as a Markdown table."""
    print("| Step | Against | At | Errors | Slope | In theory |\n|---|---|---|---|---|---|")
    for measure in (
        pino_against_dt,
        independent_against_dt,
        independent_against_particles,
        lattice_against_grid,
        lattice_against_particles,
        default_against_dt,
    ):
        rate = measure()
        values = ", ".join(f"{value:g}" for value in rate.values)
        errors = ", ".join(f"{error:.1e}" for error in rate.errors)
        theory = {None: "faster than any power", 0: "no error"}.get(rate.theory, rate.theory)
        slope = "" if rate.theory == 0 else f"{rate.slope:.2f}"
        print(f"| {rate.step} | {rate.setting} | {values} | {errors} | {slope} | {theory} |")


if __name__ == "__main__":
    main()
