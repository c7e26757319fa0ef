"""Decoding an operator's latent: into fields, their values at points, or their norms.

Where the latent holds the coefficients of a basis, a linear map is applied to that basis, once.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from sympy import Expr

from kacflow.defaults import prediction as defaults
from kacflow.models.operator import Operator
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.outputs.compute import output_at
from kacflow.outputs.modal import ModalBasis, ModalOutputs, is_modal
from kacflow.outputs.snapshots import InputBatch
from kacflow.problem.problem import Problem
from kacflow.spaces.backends import NUMPY, ArrayBackend
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.field import Field, Space
from kacflow.spaces.points import Points


@dataclass(frozen=True, eq=False)
class LatentDecoder:
    """Turns an operator's latent (N, times, ...) into functions in physical units."""

    operator: Operator
    discretisation: Discretisation

    @property
    def space(self) -> Space:
        """The space in which the operator takes and gives functions."""
        return Space(self.discretisation, self.operator.shape)

    @cached_property
    def _modes(self) -> np.ndarray | None:
        """The latent's basis, (rank, fields, *shape). It is found on the host, even under `jit`."""
        backbone = jax.tree.map(np.asarray, self.operator.backbone)
        modes = backbone.output_modes(self.operator.shape)
        return None if modes is None else np.asarray(modes, dtype=float)

    @cached_property
    def basis(self) -> ModalBasis | None:
        """The latent's modes in physical units, or None if the latent is the fields."""
        modes, scales, ndim = self._modes, self.operator.scales, self.discretisation.ndim
        if modes is None:
            return None
        shift = scales.decode(np.zeros_like(modes[:1]), ndim)
        values = np.vstack([scales.decode(modes, ndim, shifted=False), shift])
        return ModalBasis(Field(self.space, values))

    def basis_for(self, snapshots: float) -> ModalBasis | None:
        """Return the basis, if for this many snapshots it is quicker than going by the nodes."""
        is_large = self._modes is not None and len(self._modes) > defaults.MAX_EAGER_MODES
        return None if is_large and snapshots < len(self._modes) else self.basis  # type: ignore[arg-type]

    def needs_nodes(self, problem: Problem, snapshots: float) -> bool:
        """Return whether any result takes the fields at every node, for each snapshot."""
        are_modal = (is_modal(o, problem, self.discretisation) for o in problem.outputs.values())
        return bool(problem.deformation) or not (self.basis_for(snapshots) and all(are_modal))

    def outputs(
        self,
        latent: Any,
        inputs: InputBatch,
        times: Any,
        outputs: Iterable[Expr],
        points: Points,
        snapshots: float = math.inf,
        backend: ArrayBackend = NUMPY,
    ) -> list[Any]:
        """Return each output as (N, times, *points.shape), or (N, times) if it is one number."""
        basis, nodal, results = self.basis_for(snapshots), None, []
        has_tables = basis and not inputs.problem.deformation
        modal = (
            ModalOutputs(basis, latent, inputs, times, backend) if basis and has_tables else None
        )
        for output in outputs:
            if modal and is_modal(output, inputs.problem, self.discretisation):
                results.append(modal(output, points))
            else:
                nodal = nodal or self.field(latent, backend.xp)
                results.append(output_at(inputs, nodal, times, output, points, backend))
        return results

    def field(self, latent: Any, xp: Any = np) -> Field:
        """Return the fields (N, times, fields), whose coefficients are arrays of `xp`."""
        encoded = latent if self._modes is None else xp.tensordot(latent, self._modes, 1)
        values = self.operator.scales.decode(encoded, self.discretisation.ndim)
        return Field(self.space, xp.asarray(values))

    def point_writer(
        self, points: Points, snapshots: float
    ) -> Callable[[np.ndarray, np.ndarray], object]:
        """Return `write(latent, out)`, which puts the fields at these points into `out`.

        `out` is contiguous, and (N, times, fields, *points.shape). `snapshots` is about how many
        snapshots will be written in all. Where the modes are interpolated, each call is one matrix
        product.
        """
        if not (basis := self.basis_for(snapshots)):
            return lambda latent, out: np.copyto(out, self.field(latent).at(points))
        table = basis.fields_at(points)
        matrix = table.reshape(len(table), -1)

        def write(latent: np.ndarray, out: np.ndarray) -> None:
            rows = np.ones((latent.shape[0] * latent.shape[1], len(matrix)))
            rows[:, :-1] = latent.reshape(len(rows), -1)
            np.matmul(rows, matrix, out=out.reshape(len(rows), -1))

        return write

    def rms_norms(self, latent: np.ndarray) -> np.ndarray:
        """Return (2, N, times, fields): the RMS of the encoded fields and second differences."""
        xp = namespace_of(latent)
        if xp is not np or not np.isfinite(latent.sum()):
            latent = xp.where(xp.isfinite(latent), latent, 0)
        if self._modes is None:
            encoded = Field(self.space, latent)
            return as_array(xp.stack([encoded.rms(), encoded.second_differences().rms()]))
        return as_array(xp.stack([_quadratic_norms(latent, gram) for gram in self._gram_matrices]))

    def std(self, latent: np.ndarray) -> np.ndarray:
        """Return (N, times, fields): the fields' standard deviations over space."""
        if self._modes is None:
            return self.field(latent, namespace_of(latent)).std()
        return self._in_units(_quadratic_norms(latent, self._covariances))

    def distance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return (N, times, fields): the RMS difference between two latents' fields."""
        xp = namespace_of(first, second)
        if self._modes is None:
            return self.field(first, xp).distance(self.field(second, xp))
        gap = xp.asarray(first, float) - second
        return self._in_units(_quadratic_norms(gap, self._gram_matrices[0]))

    def _in_units(self, norms: np.ndarray) -> np.ndarray:
        scales = self.operator.scales
        return as_array(norms * np.array(scales.magnitudes[: scales.num_fields]))

    @cached_property
    def _covariances(self) -> np.ndarray:
        """The Gram matrices of the modes less their means, (fields, rank, rank)."""
        assert self._modes is not None
        means = Field(self.space, self._modes).mean().T
        return np.asarray(self._gram_matrices[0] - means[:, :, None] * means[:, None])

    @cached_property
    def _gram_matrices(self) -> np.ndarray:
        """Those of the modes and of their second differences, (2, fields, rank, rank)."""
        assert self._modes is not None
        both = np.array([self._modes, self.discretisation.second_differences(self._modes)])
        flat = both.reshape(*both.shape[:3], -1).swapaxes(1, 2)
        return np.asarray(flat * self.space.weights.ravel() @ flat.mT)


def _quadratic_norms(latent: np.ndarray, grams: np.ndarray) -> np.ndarray:
    """Return (N, times, fields), from each field's Gram matrix of the modes."""
    xp = namespace_of(latent)
    rows = xp.asarray(latent.reshape(-1, latent.shape[-1]), float)
    squares = xp.einsum("fnr,nr->nf", rows @ grams, rows)
    return as_array(xp.sqrt(xp.maximum(squares, 0)).reshape(*latent.shape[:2], -1))
