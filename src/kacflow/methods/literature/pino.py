"""PINO: the two losses of `mcnp`, with a pseudo-spectral step in place of the particles."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from kacflow.errors import InputError
from kacflow.methods.operators import bootstrap
from kacflow.methods.operators.method import OperatorMethod, OperatorPlan, OperatorTask
from kacflow.problem.forms.semilinear import semilinear_forms
from kacflow.problem.problem import Problem
from kacflow.spaces.choice import discretise
from kacflow.spaces.evaluate import SpectralEvaluator
from kacflow.spaces.grid import Grid


class SpectralStep(eqx.Module):
    """Lawson's Euler step, u ← exp(Δt·L)(u + Δt·N(u)), which takes the linear terms L exactly."""

    problem: Problem = eqx.field(static=True)
    grid: Grid = eqx.field(static=True)

    def __call__(self, values: dict[Any, Any], dt: Array, key: Array) -> Array:
        """Return the fields (N, fields, *shape) a time `dt` later."""
        evaluate = SpectralEvaluator(self.grid, values, xp=jnp)
        fields = []
        for form in semilinear_forms(self.problem):
            rate = sum(
                evaluate(term.coefficient) * evaluate.fourier_symbol(term.quantity)
                for term in form.linear
            )
            explicit = values[form.field] + dt * evaluate(form.remainder_rhs)
            spectrum = jnp.exp(dt * rate) * self.grid.to_spectrum(explicit, jnp)
            fields.append(self.grid.to_values(spectrum, jnp))
        return jnp.stack(fields, axis=1)


def _check(problem: Problem) -> None:
    bootstrap.check(problem)
    if not discretise(problem).is_spectral:
        raise InputError(
            "It needs a problem that the spectral solver can take, so at least a periodic box and "
            "constant diffusion. Use --method feynman-kac."
        )


def _plan(task: OperatorTask) -> OperatorPlan:
    problem = task.pilot.problem
    grid = Grid.from_domain(problem.domain, task.pilot.shape)
    return bootstrap.plan(task, SpectralStep(problem, grid), {})


PINO = OperatorMethod(
    "pino", bootstrap.NETWORKS, bootstrap.SETTINGS, 0.01, _check, bootstrap.preview, _plan
)
