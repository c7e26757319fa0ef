"""Time steps made of a mean over particles: the paper's Euler step, and one of second order."""

from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.methods.operators.particles.processes import field_processes
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import DirichletNodes
from kacflow.spaces.choice import discretise
from kacflow.spaces.grid import Shape
from kacflow.stochastic.process import Coefficients

# The fields, the inputs and `t` by name, in physical units. Each broadcasts against (N, *shape).
Values = dict[Any, Any]


class ParticleMean(Protocol):
    """The expectation of a field over the particles from each node."""

    def __call__(
        self, index: int, field: Array, motion: Coefficients, values: Values, dt: Array, key: Array
    ) -> Array:
        """Return (N, *shape) for the field of this `index`. `values` give the boundary's data."""

    def displaced(self, field: Array, displacement: Array) -> Array:
        """Return the field (N, *shape) at each node plus `displacement` (..., axes)."""


class ParticleStep(eqx.Module):
    """Euler's step, which is the paper's. It is a `bootstrap.TimeStepper`."""

    mean: ParticleMean
    problem: Problem = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)

    def __call__(self, values: Values, dt: Array, key: Array) -> Array:
        """Return the fields (N, fields, *shape) a time `dt` later."""
        # The paper reads the drift and the source at the end of the step.
        dt = jnp.asarray(dt)
        at_end = values | {"t": values["t"] + dt}
        evaluate, fields = self._evaluator(at_end), []
        for index, process in enumerate(field_processes(self.problem)):
            field, field_key = values[self.problem.fields[index]], jax.random.fold_in(key, index)
            mean = self.mean(index, field, process.motion(evaluate), at_end, dt, field_key)
            fields.append(mean + dt * evaluate(process.source))
        return jnp.stack(fields, axis=1)

    def march(self, values: Values, duration: Array, steps: Array, key: Array) -> Array:
        """Return the fields (N, fields, *shape) after so many equal steps."""
        dt = duration / steps

        def advance(index: Array, fields: Array) -> Array:
            now = values | self._named(fields) | {"t": values["t"] + index * dt}
            return self(now, dt, jax.random.fold_in(key, index)).astype(fields.dtype)

        start = jnp.stack([values[name] for name in self.problem.fields], axis=1)
        return jnp.asarray(jax.lax.fori_loop(0, steps, advance, start))

    def _evaluator(self, values: Values) -> Evaluator:
        return discretise(self.problem).evaluator(self.shape, values, jnp)

    def _named(self, fields: Array) -> Values:
        return {name: fields[:, index] for index, name in enumerate(self.problem.fields)}


class MidpointStep(ParticleStep):
    """A step that reads the coefficients at its middle, and the source at both ends of each path.

    It has weak order two, but for a diffusivity that varies and a layer at the boundary.
    """

    def __call__(self, values: Values, dt: Array, key: Array) -> Array:
        """Return the fields (N, fields, *shape) a time `dt` later."""
        dt, (half_key, whole_key) = jnp.asarray(dt), jax.random.split(key)
        middle = values | {"t": values["t"] + dt / 2}
        if any(p.names & set(self.problem.fields) for p in field_processes(self.problem)):
            middle |= self._named(super().__call__(values, dt / 2, half_key))
        evaluate, fields = self._evaluator(middle), []
        for index, process in enumerate(field_processes(self.problem)):
            motion, source = process.motion(evaluate), dt / 2 * evaluate(process.source)
            if set().union(*map(names_in, process.drift)) - {"t", *self.problem.scalar_inputs}:
                motion = motion._replace(drift=self._drift_halfway(motion, dt))
            # A term such as u/x² has no value on an axis, where the field is prescribed anyway.
            source = jnp.where(jnp.isnan(source), 0, source)
            field = values[self.problem.fields[index]] + source
            field_key = jax.random.fold_in(whole_key, index)
            fields.append(self.mean(index, field, motion, middle, dt, field_key) + source)
        return self._with_prescribed_values(fields, values | {"t": values["t"] + dt})

    def _drift_halfway(self, motion: Coefficients, dt: Array) -> Array:
        """Return the drift at the middle of each path. Next to a pole, it is that at the node."""
        drift = jnp.asarray(motion.drift)
        drift = jnp.broadcast_to(drift, np.broadcast_shapes(drift.shape, (1, *self.shape, 1)))
        shift = dt[..., None] / 2 * drift
        parts = [self.mean.displaced(part, shift) for part in jnp.moveaxis(drift, -1, 0)]
        halfway = jnp.stack(parts, axis=-1)
        return jnp.where(jnp.isfinite(halfway), halfway, drift)

    def _with_prescribed_values(self, fields: list[Array], values: Values) -> Array:
        nodes, evaluate = discretise(self.problem).points(self.shape), self._evaluator(values)
        for index, flat, value in DirichletNodes.from_points(nodes, self.problem).constraints:
            mask = np.isin(np.arange(np.prod(self.shape)), flat).reshape(self.shape)
            fields[index] = jnp.where(mask, evaluate(value), fields[index])
        return jnp.stack(fields, axis=1)
