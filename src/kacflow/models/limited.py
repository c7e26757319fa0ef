"""An operator's answers within its problem's physical limits.

A constant is added to each conserved field, which gives it the integral of its initial value. The
fields and the outputs are then clipped to their bounds, wherever they are evaluated.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sympy import Expr

from kacflow.inputs.batch import Inputs
from kacflow.inputs.ranges import input_ranges
from kacflow.models.decoder import LatentDecoder
from kacflow.outputs.snapshots import InputBatch
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.ranges import Range, is_finite
from kacflow.problem.language.products import ProductSplitter
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.physical_limits import (
    LimitNotes,
    clipped,
    is_bounded,
    limit_notes,
    result_ranges,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.field import Field


@dataclass(frozen=True, eq=False)
class _LevelledDecoder(LatentDecoder):
    """Its latent has a further weight for each field, which adds a constant to that field."""

    @cached_property
    def _modes(self) -> np.ndarray:
        modes = LatentDecoder(self.operator, self.discretisation)._modes
        assert modes is not None
        levels = np.eye(modes.shape[1])[(..., *[None] * (modes.ndim - 2))]
        return np.vstack([modes, np.broadcast_to(levels, (len(levels), *modes.shape[1:]))])


@dataclass(frozen=True, eq=False)
class _NodalDecoder(LatentDecoder):
    """Its latent is the encoded fields, whatever the operator's is."""

    @cached_property
    def _modes(self) -> None:
        return None


@dataclass(frozen=True, eq=False)
class OperatorLimits:
    """Applies a run's limits to its operator's latent, in NumPy or in JAX.

    Attributes:
        problem: The problem that the operator solves.
        source: The decoder of the operator's own latent.
        notes: The limits to keep. A run that was saved without any has none.
    """

    problem: Problem
    source: LatentDecoder
    notes: LimitNotes

    @classmethod
    def of(cls, problem: Problem, source: LatentDecoder) -> "OperatorLimits":
        """Return every limit that can be proved for the problem, as a new run keeps them."""
        return cls(problem, source, limit_notes(problem))

    @cached_property
    def decoder(self) -> LatentDecoder:
        """The decoder of the latent that `conserve` returns."""
        if not self._conserved or self.source.basis is None:
            return self.source
        is_nodal = any(is_bounded(self.notes[name]) for name in self._conserved)
        kind = _NodalDecoder if is_nodal else _LevelledDecoder
        return kind(self.source.operator, self.source.discretisation)

    def ranges(self, inputs: InputBatch, times: Any, xp: Any = np) -> dict[str, Range]:
        """Return the bounds of fields and outputs, whose ends broadcast to (N, times)."""
        if not any(map(is_bounded, self.notes.values())):
            return {}
        assert isinstance(inputs, Inputs)
        return result_ranges(self.problem, self.notes, input_ranges(inputs, times, xp), xp)

    def conserve(
        self, latent: Any, inputs: InputBatch, ranges: Mapping[str, Range], xp: Any = np
    ) -> Any:
        """Return a latent for `decoder`, in which each conserved field has its initial mean."""
        if not self._conserved:
            return latent
        fields, scales = self.problem.fields, self.source.operator.scales
        latent, targets = xp.asarray(latent, float), self._initial_means(inputs, xp)
        if isinstance(self.decoder, _LevelledDecoder):
            means = latent @ self._mode_means[:-1] + self._mode_means[-1]
            levels = [
                (targets.get(name, means[..., i]) - means[..., i]) / scales.magnitudes[i]
                for i, name in enumerate(fields)
            ]
            return xp.concatenate([latent, xp.stack(levels, axis=-1)], axis=-1)
        nodal, weights = self.source.field(latent, xp).coefficients, self.source.space.weights
        each = list(xp.moveaxis(nodal.reshape(*nodal.shape[:3], -1), 2, 0))
        for name, target in targets.items():
            index = fields.index(name)
            each[index] = _with_mean(each[index], weights.ravel(), target, ranges.get(name), xp)
        return scales.encode(xp.stack(each, axis=2).reshape(nodal.shape), weights.ndim)

    def clip_fields(self, values: Any, ranges: Mapping[str, Range], xp: Any = np) -> Any:
        """Clip fields (N, times, fields, *points) to their bounds. NumPy does it in place."""
        fields = self.problem.fields
        if xp is not np and ranges:
            each = (clipped(values[:, :, i], ranges.get(n), xp) for i, n in enumerate(fields))
            return xp.stack(list(each), axis=2)
        for index, name in enumerate(fields if ranges else ()):
            clipped(values[:, :, index], ranges.get(name), in_place=True)
        return values

    def clip_outputs(self, outputs: list[Any], ranges: Mapping[str, Range], xp: Any = np) -> list:
        """Return the problem's outputs, each (N, times, ...), within their bounds."""
        named = zip(self.problem.outputs, outputs, strict=False)
        return [clipped(values, ranges.get(name), xp) for name, values in named]

    def clip_results(self, values: np.ndarray, inputs: InputBatch, times: np.ndarray) -> None:
        """Clip a solver's fields and outputs (N, times, results, *points), in place."""
        # A shape that was meshed afresh may reach places for which nothing was proved.
        ranges = {} if self.problem.deformation else self.ranges(inputs, times)
        for index, name in enumerate(self.problem.result_names):
            clipped(values[:, :, index], ranges.get(name), in_place=True)

    @cached_property
    def _conserved(self) -> list[str]:
        return [name for name, note in self.notes.items() if note.get("conserved")]

    @cached_property
    def _mode_means(self) -> np.ndarray:
        """The mean of each of the operator's modes and then of its shift, (rank + 1, fields)."""
        assert self.source.basis is not None
        return self.source.basis.modes.mean()

    def _initial_means(self, inputs: InputBatch, xp: Any) -> dict[str, Any]:
        """Return the mean of each conserved field's initial value, (N, 1)."""
        means, space = {}, self.source.space
        for name in self._conserved:
            terms = self._separated[name]
            if terms is None or name in inputs.values:
                nodal = inputs.channel(name, space.shape)
                mean = nodal.reshape(len(nodal), -1) @ space.weights.ravel()
            else:
                evaluate = Evaluator(inputs.values, xp)
                mean = sum(evaluate(weight) * of_shape for weight, of_shape in terms)
            means[name] = xp.broadcast_to(mean, (inputs.count,))[:, None]
        return means

    @cached_property
    def _separated(self) -> dict[str, list[tuple[Expr, float]] | None]:
        """Each initial value as numbers times fixed shapes, with the shapes' means; or None."""
        problem, space = self.problem, self.source.space
        numbers = {name for name, declared in problem.random.items() if not declared.axes}

        def separated(value: Expr) -> list[tuple[Expr, float]] | None:
            if not names_in(value) <= {*numbers, *problem.domain.axes}:
                return None
            products = ProductSplitter(set(problem.domain.axes), numbers)(value)
            if products is None:
                return None
            return [(weight, mean_of(shape)) for (weight, _), shape in products.items()]

        def mean_of(shape: Expr) -> float:
            values = space.discretisation.project(shape, {}, space.shape)
            return float(Field(space, np.broadcast_to(values, (1, *space.shape))).mean()[0])

        return {name: separated(problem.initial[name]) for name in self._conserved}


def _with_mean(values: Any, weights: Any, target: Any, limits: Range | None, xp: Any) -> Any:
    """Return nodal values (N, times, nodes) with this mean, (N, 1), and within any limits."""
    values = values + (target - values @ weights)[..., None]
    if limits is None:
        return values
    values = clipped(values, limits, xp)
    # What clipping added is taken from each value, in proportion to its distance from the bound.
    mean = values @ weights
    bound = xp.where(mean > target, *limits)
    is_room = is_finite(bound) & (abs(mean - bound) > abs(mean - target))
    bound = xp.where(is_room, bound, 0.0)
    factor = xp.where(is_room, (target - mean) / xp.where(is_room, mean - bound, 1.0), 0.0)
    return values + factor[..., None] * (values - bound[..., None])
