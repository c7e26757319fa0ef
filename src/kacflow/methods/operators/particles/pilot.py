"""A few samples of a family, marched through the whole span by the particles.

They take the place of the pilot's solutions in planning: they give the time step, the scales, the
rollout's steps and the bases.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from kacflow.data.pilot import PilotStudy
from kacflow.data.times import time_weights
from kacflow.defaults import particles as defaults
from kacflow.errors import SolveError
from kacflow.inputs.batch import Inputs
from kacflow.methods.operators.particles.processes import field_processes
from kacflow.methods.operators.particles.step import ParticleStep
from kacflow.spaces.field import Field, Space
from kacflow.spaces.norms import snapshot_scales

_march = jax.jit(ParticleStep.march)


@dataclass(frozen=True, eq=False)
class ParticlePilot:
    """Marches batches of a family's samples to the pilot's times, on the surrogate's grid."""

    stepper: ParticleStep
    pilot: PilotStudy

    def sample(self, rng: np.random.Generator) -> Inputs:
        """Return a batch of inputs. All have one size, so that the march is compiled once."""
        if self._shares_parameters:
            return self.pilot.sample(defaults.PILOT_GROUP_SIZE, rng, defaults.PILOT_GROUP_SIZE)
        return self.pilot.sample(defaults.PILOT_SAMPLES[len(self.pilot.shape)], rng)

    @property
    def _shares_parameters(self) -> bool:
        """Whether particles cost so much that a batch has one value of each parameter."""
        return len(self.pilot.problem.domain.axes) > 1 and not self.pilot.discretisation.is_spectral

    def march(self, inputs: Inputs, steps: int) -> Field:
        """Return the fields (N, times, fields, *shape), with at least so many steps in the span."""
        problem, shape, span = self.pilot.problem, self.pilot.shape, self.pilot.problem.domain.time
        column, rows = (-1, *[1] * len(shape)), slice(1 if self._shares_parameters else None)
        channels = np.moveaxis(inputs.channels(shape), 1, 0)
        values: dict[Any, Any] = dict(zip(inputs.channel_names, channels, strict=True))
        values |= {n: inputs.values[n][rows].reshape(column) for n in problem.scalar_inputs}
        snapshots, times, fewest = [], [span.low, *self.pilot.times], defaults.MIN_SPAN_STEPS
        for index, (start, end) in enumerate(pairwise(times)):
            # Twice the steps must halve even those between close snapshots.
            count = math.ceil(fewest * (end - start) / span.length) * math.ceil(steps / fewest)
            values = {n: np.asarray(v, "f4") for n, v in values.items()}
            values["t"] = np.full(1, start, "f4").reshape(column)
            key = np.array([steps, index], np.uint32)
            fields = np.asarray(_march(self.stepper, values, np.float32(end - start), count, key))
            values |= dict(zip(problem.fields, np.moveaxis(fields, 1, 0), strict=True))
            snapshots.append(fields)
        return Field(Space(self.pilot.discretisation, shape), np.stack(snapshots, 1).astype(float))

    def choose_steps(self, inputs: Inputs, rtol: float, max_steps: float) -> int:
        """Double the steps in the span until their error is within `rtol`, or stops falling.

        Raises:
            SolveError: The fields blow up with any number of steps.
        """
        processes, scalars = field_processes(self.pilot.problem), self.pilot.problem.scalar_inputs
        is_uniform = all(p.source == 0 and p.names <= set(scalars) for p in processes)
        if is_uniform and self.pilot.discretisation.is_spectral:
            return 1  # a step of any length is exact
        fewest, needed = defaults.MIN_SPAN_STEPS, self.pilot.solver.features.effective_divisions
        steps = fewest * math.ceil(max(needed, 1) / fewest)
        coarse, last_change = self.march(inputs, steps), math.inf
        while 2 * steps <= (max_steps if last_change < 1 else defaults.MAX_SPAN_STEPS):
            fine = self.march(inputs, 2 * steps)
            change = self._relative_change(inputs, coarse, fine)
            # On a coarse mesh, short steps lose to the error of reading the field so often.
            if change <= rtol or defaults.STALL_RTOL > change > last_change:
                return steps
            steps, coarse, last_change = 2 * steps, fine, change
        if not np.isfinite(coarse.coefficients).all():
            raise SolveError(
                f"The particles' solution blows up even with {steps} steps, so the equation is too "
                "stiff for it. Use --method supervised."
            )
        return steps

    def _relative_change(self, inputs: Inputs, coarse: Field, fine: Field) -> float:
        weights = time_weights(self.pilot.problem.domain.time, self.pilot.times)
        with np.errstate(all="ignore"):
            scales = snapshot_scales(fine, inputs.initial_field(self.pilot.shape))
            changes = coarse.distance(fine) / (scales + 1e-5 * fine.rms() + 1e-300)
        return float(np.nan_to_num(changes.mean(axis=0).max(axis=-1) @ weights, nan=math.inf))

    def as_study(self, inputs: Inputs, marched: Field) -> PilotStudy:
        """Return the pilot study, with these samples and their fields in place of its own."""
        reference = self.pilot.reference
        resolution = replace(reference.resolution, shape=self.pilot.shape)
        reference = replace(reference, resolution=resolution, solution=marched)
        return replace(self.pilot, inputs=inputs, reference=reference)
