"""Unknowns as one vector of numbers of order one, which is zero at the guesses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import scipy.linalg
import sympy
from sympy import Expr

from kacflow.numerics.bsplines import BSplineBasis
from kacflow.problem.language.symbolic import function
from kacflow.problem.problem import Problem

_CELLS = {1: 24, 2: 8}  # along each coordinate of an unknown function
_DEGREE = 4


@dataclass(frozen=True, eq=False)
class Parameterisation:
    """The value is guess·exp(z) if `logarithmic`, and else guess + scale·z."""

    name: str
    coordinates: tuple[str, ...]
    splines: tuple[BSplineBasis, ...]
    guess: float
    scale: float
    logarithmic: bool
    offset: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(splines.count for splines in self.splines)

    @property
    def indices(self) -> slice:
        return slice(self.offset, self.offset + math.prod(self.shape))

    def decode(self, z: Any, xp: Any = np) -> Any:
        return self.guess * xp.exp(z) if self.logarithmic else self.guess + self.scale * z

    def encode(self, value: float) -> float:
        return (
            math.log(value / self.guess) if self.logarithmic else (value - self.guess) / self.scale
        )

    def basis(self, arguments: list[np.ndarray], orders: tuple[int, ...]) -> np.ndarray:
        """(points, coefficients), for a derivative of these orders."""
        each = (
            s.design_matrix(x, n) for s, x, n in zip(self.splines, arguments, orders, strict=True)
        )
        return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), each)

    def difference_matrix(self) -> np.ndarray:
        """The second differences of the coefficients, along each axis."""
        unit = np.eye(math.prod(self.shape)).reshape(*self.shape, -1)
        parts = [
            np.diff(unit, 2, axis=axis).reshape(-1, unit.shape[-1])
            for axis in range(len(self.coordinates))
        ]
        return np.vstack([np.zeros((0, unit.shape[-1])), *parts])


@dataclass(frozen=True, eq=False)
class UnknownsLayout:
    by_name: dict[str, Parameterisation]

    @classmethod
    def from_problem(cls, problem: Problem, scales: Mapping[str, float]) -> "UnknownsLayout":
        """`scales` gives a size to those that are guessed as zero."""
        each, first = {}, 0
        for name, unknown in problem.unknowns.items():
            spans = [problem.domain.spans[axis] for axis in unknown.axes]
            splines = tuple(
                BSplineBasis(np.linspace(s.low, s.high, _CELLS[len(spans)] + 1), _DEGREE)
                for s in spans
            )
            scale = abs(unknown.guess) or scales.get(name, 1.0)
            each[name] = Parameterisation(
                name, unknown.axes, splines, unknown.guess, scale, unknown.low > 0, first
            )
            first = each[name].indices.stop
        return cls(each)

    @property
    def size(self) -> int:
        return max((latent.indices.stop for latent in self.by_name.values()), default=0)

    def substitutions(self) -> dict[Expr, Expr]:
        """After which an unknown's name means its latent value."""
        symbols = {
            function(name, latent.coordinates): latent for name, latent in self.by_name.items()
        }
        return {z: latent.decode(z, sympy) for z, latent in symbols.items()}

    def bounds(self, problem: Problem) -> np.ndarray:
        """(2, count). A spline lies within the bounds of its coefficients."""
        result = np.empty((2, self.size))
        for name, latent in self.by_name.items():
            unknown = problem.unknowns[name]
            result[:, latent.indices] = [
                [latent.encode(unknown.low)],
                [latent.encode(unknown.high)],
            ]
        return result

    def penalty_matrix(self, smoothing: np.ndarray) -> np.ndarray:
        """Rows whose squares are the prior, for a weight of each unknown."""
        parts = (
            np.sqrt(weight) * latent.difference_matrix()
            for weight, latent in zip(smoothing, self.by_name.values(), strict=True)
        )
        return np.asarray(scipy.linalg.block_diag(np.zeros((0, 0)), *parts))
