"""The projected equations: M·ẋ + A·x + f = 0, with each of M, A and f a short weighted sum.

A *state* x (R, B) holds the coefficients of three kinds of shape: the `rank` modes, which vanish
where a value is prescribed; the lifts, which carry the prescribed values; and the shapes of the
initial values, which count only at the start. There is one equation for each mode.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import equinox as eqx
import numpy as np

from kacflow.models.galerkin.formulas import Formula, Values
from kacflow.networks.layers import Weights
from kacflow.numerics.small_systems import multiply


class Coefficient(eqx.Module):
    """The weights of L terms, from a formula at m points. One of the inputs alone has L = m = 1.

    Attributes:
        formula: Its symbols `place i` and `probe i` stand for the rows of `places` and `probes`.
        slopes: Its derivative by each probe.
        places: The functions of position in it, (P, m).
        probes: The matrices (U, m, R) from a state to the fields and gradients in it.
        offsets: What is added to those, (U, m).
        mixing: From its values to the weights, (L, m).
    """

    formula: Formula = eqx.field(static=True)
    slopes: tuple[Formula, ...] = eqx.field(static=True)
    places: Weights
    probes: Weights
    offsets: Weights
    mixing: Weights

    @classmethod
    def uniform(cls, formula: Formula) -> "Coefficient":
        """Return the weight of one term, which depends on no place and no field."""
        none = np.zeros((0, 1))
        return cls(formula, (), none, np.zeros((0, 1, 0)), none, np.ones((1, 1)))

    def __call__(self, known: Values, state: Any, xp: Any) -> Any:
        """Return (L, ..., B or 1), with as many axes after the first as `known["t"]` has."""
        values = self._evaluate(self.formula, known, state, xp)
        return (
            values * self.mixing[0, 0]
            if self.mixing.size == 1
            else xp.tensordot(self.mixing, values, 1)
        )

    def derivative(self, known: Values, state: Any, rank: int, xp: Any) -> Any:
        """Return the weights' derivatives by the modes' coefficients, (L, rank, B)."""
        return sum(
            xp.tensordot(
                self.mixing[:, None] * probe[:, :rank].T, self._evaluate(slope, known, state, xp), 1
            )
            for slope, probe in zip(self.slopes, self.probes, strict=True)
        )

    def _evaluate(self, formula: Formula, known: Values, state: Any, xp: Any) -> Any:
        column = (self.mixing.shape[1], *[1] * known["t"].ndim)
        values = {f"place {i}": self.places[i].reshape(column) for i in range(len(self.places))}
        for i in range(len(self.probes)):
            values[f"probe {i}"] = self.probes[i] @ state + self.offsets[i][:, None]
        result = xp.asarray(formula({**known, **values}, xp), known["t"].dtype)
        return xp.broadcast_to(result, np.broadcast_shapes(result.shape, column))

    def on_basis(self, trial: np.ndarray) -> "Coefficient":
        """Return it for states y, where x = trial·y."""
        return replace(self, probes=self.probes @ trial) if len(self.probes) else self


def weights_of(coefficients: tuple[Coefficient, ...], known: Values, state: Any, xp: Any) -> Any:
    """Return all their weights, (Q, ..., B or 1)."""
    parts = [xp.zeros((0, *[1] * known["t"].ndim), known["t"].dtype)]
    parts += [coefficient(known, state, xp) for coefficient in coefficients]
    batch = np.broadcast_shapes(*(part.shape[1:] for part in parts))
    return xp.concatenate([xp.broadcast_to(part, (len(part), *batch)) for part in parts])


def stacked(parts: list[Any], xp: Any, axis: int = 0) -> Any:
    """Concatenate arrays along an axis, and broadcast the axes after it."""
    after = np.broadcast_shapes(*(part.shape[axis + 1 :] for part in parts))
    return xp.concatenate([xp.broadcast_to(p, (*p.shape[: axis + 1], *after)) for p in parts], axis)


class Expansion(eqx.Module):
    """A matrix as Σ weight·term. `terms` is (Q, rank, R), or (Q, rank, 1) for a load."""

    coefficients: tuple[Coefficient, ...]
    terms: Weights

    def __call__(self, known: Values, state: Any, xp: Any) -> Any:
        """Return the matrices, (rank, columns, B or 1)."""
        return xp.tensordot(self.terms, weights_of(self.coefficients, known, state, xp), (0, 0))

    def derivative(self, known: Values, state: Any, operand: Any, xp: Any) -> Any:
        """Return the derivative (rank, rank, B) of matrix·operand through the weights, or 0."""
        ends = np.cumsum([0, *(len(each.mixing) for each in self.coefficients)])
        total = 0
        for coefficient, (first, last) in zip(self.coefficients, pairwise(ends), strict=True):
            if coefficient.slopes:
                applied = xp.tensordot(self.terms[first:last], operand, 1)
                slopes = coefficient.derivative(known, state, self.terms.shape[1], xp)
                left, right = (each.transpose(2, 0, 1) for each in (applied, slopes))
                total = total + (left.mT @ right).transpose(1, 2, 0)
        return total

    def on_basis(self, test: np.ndarray, trial: np.ndarray, is_load: bool = False) -> "Expansion":
        """Return it for the equations testᵀ·r, in states y where x = trial·y."""
        terms = test.T @ self.terms
        coefficients = tuple(each.on_basis(trial) for each in self.coefficients)
        return Expansion(coefficients, terms if is_load else terms @ trial)


class GalerkinSystem(eqx.Module):
    """The small system, in encoded time.

    Attributes:
        lifts: They give the lifts' coefficients.
        initial: They give those of the initial shapes, unless the initial fields are inputs.
    """

    stiffness: Expansion
    mass: Expansion
    load: Expansion
    lifts: tuple[Coefficient, ...]
    initial: tuple[Coefficient, ...]

    @property
    def rank(self) -> int:
        """The number of modes."""
        return int(self.stiffness.terms.shape[1])

    @property
    def size(self) -> int:
        """The length of a state."""
        return int(self.stiffness.terms.shape[2])

    @property
    def is_linear(self) -> bool:
        """Whether no weight depends on the state."""
        parts = self.stiffness, self.mass, self.load
        return not any(each.slopes for part in parts for each in part.coefficients)

    def state(self, modes: Any, known: Values, xp: Any) -> Any:
        """Return the state after the start that has these modes' coefficients, (R, ..., B)."""
        lifts = weights_of(self.lifts, known, None, xp)
        rest = xp.zeros((self.size - len(modes) - len(lifts), *[1] * known["t"].ndim), modes.dtype)
        return stacked([modes, lifts, rest], xp)

    def residual(self, known: Values, state: Any, xp: Any) -> Any:
        """Return A·x + f, (rank, B)."""
        return (
            multiply(self.stiffness(known, state, xp), state, xp)
            + self.load(known, state, xp)[:, 0]
        )

    def jacobian(self, known: Values, state: Any, xp: Any) -> Any:
        """Return the residual's derivative by the modes' coefficients, (rank, rank, B or 1)."""
        matrix = self.stiffness(known, state, xp)[:, : self.rank]
        if self.is_linear:
            return matrix
        by_load = self.load.derivative(known, state, xp.ones_like(state[:1]), xp)
        return matrix + self.stiffness.derivative(known, state, state, xp) + by_load

    def on_basis(self, test: np.ndarray, trial: np.ndarray) -> "GalerkinSystem":
        """Return the equations testᵀ·r, in states y where x = trial·y. The other shapes stay."""
        return replace(
            self,
            stiffness=self.stiffness.on_basis(test, trial),
            mass=self.mass.on_basis(test, trial),
            load=self.load.on_basis(test, trial, is_load=True),
        )
