"""A few samples of a family, marched through the whole span by the particles.

They take the place of the pilot's solutions in planning: they give the time step, the scales, the
rollout's steps and the bases.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from kacflow.data.pilot import PilotStudy
from kacflow.data.times import time_weights
from kacflow.defaults import particles as defaults
from kacflow.defaults.regression import MAX_TARGET_ERROR
from kacflow.errors import SolveError
from kacflow.inputs.batch import Inputs
from kacflow.methods.operators.particles.processes import field_processes
from kacflow.methods.operators.particles.step import ParticleStep
from kacflow.spaces.field import Field, Space
from kacflow.spaces.norms import snapshot_scales

_march = jax.jit(ParticleStep.march)


class StepChoice(NamedTuple):
    """A number of equal steps in the span, and the relative error that they leave."""

    steps: int
    error: float


@dataclass(frozen=True, eq=False)
class ParticlePilot:
    """Marches batches of a family's samples to the pilot's times, on the surrogate's grid."""

    stepper: ParticleStep
    pilot: PilotStudy

    def sample(self, rng: np.random.Generator) -> Inputs:
        """Return a batch of inputs. All have one size, so that the march is compiled once."""
        if self.shares_parameters:
            return self.pilot.sample(defaults.PILOT_GROUP_SIZE, rng, defaults.PILOT_GROUP_SIZE)
        return self.pilot.sample(defaults.PILOT_SAMPLES[len(self.pilot.shape)], rng)

    @property
    def shares_parameters(self) -> bool:
        """Whether particles cost so much that a batch has one value of each parameter."""
        return len(self.pilot.problem.domain.axes) > 1 and not self.pilot.discretisation.is_spectral

    def _has_many_parameters(self, inputs: Inputs) -> bool:
        return any(np.ptp(inputs.values[name]) for name in self.pilot.problem.scalar_inputs)

    def march(self, inputs: Inputs, steps: int, at: np.ndarray | None = None) -> Field:
        """Return the fields (N, times, fields, *shape), with at least so many steps in the span.

        The times are those `at`, or else the pilot's.
        """
        at = self.pilot.times if at is None else at
        problem, shape, span = self.pilot.problem, self.pilot.shape, self.pilot.problem.domain.time
        is_shared = self.shares_parameters and not self._has_many_parameters(inputs)
        column, rows = (-1, *[1] * len(shape)), slice(1 if is_shared else None)
        channels = np.moveaxis(inputs.channels(shape), 1, 0)
        values: dict[Any, Any] = dict(zip(inputs.channel_names, channels, strict=True))
        values |= {n: inputs.values[n][rows].reshape(column) for n in problem.scalar_inputs}
        snapshots, times, fewest = [], [span.low, *at], defaults.MIN_SPAN_STEPS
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

    def choose_steps(
        self, inputs: Inputs, rtol: float, affordable: float, max_error: float = MAX_TARGET_ERROR
    ) -> StepChoice:
        """Double the steps in the span until their error is within `rtol`, or stops falling.

        They go beyond what is `affordable` only while their error is above `max_error`.

        Raises:
            SolveError: The targets would blow up, or be too wrong to train on.
        """
        processes, scalars = field_processes(self.pilot.problem), self.pilot.problem.scalar_inputs
        is_uniform = all(p.source == 0 and p.names <= set(scalars) for p in processes)
        if is_uniform and self.pilot.discretisation.is_spectral:
            return StepChoice(1, 0.0)  # a step of any length is exact
        if self.shares_parameters and scalars:
            inputs = self.pilot.inputs  # one value of a parameter says little about the family
        fewest, needed = defaults.MIN_SPAN_STEPS, self.pilot.solver.features.effective_divisions
        steps = fewest * math.ceil(max(needed, 1) / fewest)
        coarse, last_change, error = self.march(inputs, steps), math.inf, math.inf
        limit: float = defaults.MAX_SPAN_STEPS
        while 2 * steps <= limit:
            fine = self.march(inputs, 2 * steps)
            change = self._relative_change(inputs, coarse, fine)
            # On a coarse mesh, short steps lose to the error of reading the field so often.
            if defaults.STALL_RTOL > change > last_change:
                return StepChoice(steps, change)
            gain = min(max(last_change / change, 2), 4) if change > 0 and last_change < 1 else 2
            error = change / (gain - 1) * self._lengthening ** math.log2(gain)
            if change <= rtol:
                return StepChoice(steps, gain * error)
            steps, coarse, last_change = 2 * steps, fine, change
            limit = affordable * (1 if error <= max_error else defaults.UNAFFORDABLE_STEP_FACTOR)
            limit = limit if change < 1 else defaults.MAX_SPAN_STEPS
        if not error <= MAX_TARGET_ERROR:
            found = f"are {error:.0%} wrong" if error < 1 else "blow up"
            raise SolveError(
                f"The particles' targets {found} even with {steps} steps in the span, so nothing "
                "was trained. Use --method supervised."
            )
        return StepChoice(steps, error)

    def rough_steps(self, inputs: Inputs, fine: Field, steps: int, fewest: int) -> int:
        """Double the `fewest` steps until their fields resemble the `fine` ones of `steps`."""
        rough = max(fewest, defaults.MIN_SPAN_STEPS)
        while rough < steps:
            if self._relative_change(inputs, self.march(inputs, rough), fine) < defaults.BASIS_RTOL:
                break
            rough *= 2
        return rough

    @property
    def _lengthening(self) -> float:
        """How much longer equal steps are than those of `march`, which must end at snapshots."""
        span = self.pilot.problem.domain.time
        gaps = defaults.MIN_SPAN_STEPS * np.diff([span.low, *self.pilot.times]) / span.length
        return float(gaps.sum() / np.sum(gaps**2 / np.maximum(np.ceil(gaps), 1)))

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
