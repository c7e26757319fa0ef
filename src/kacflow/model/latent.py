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

from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import function
from kacflow.space.bsplines import Splines

_CELLS = {1: 24, 2: 8}  # along each coordinate of an unknown function
_DEGREE = 4


@dataclass(frozen=True, eq=False)
class Latent:
    """The value is guess·exp(z) if `logarithmic`, and else guess + scale·z."""

    name: str
    of: tuple[str, ...]
    splines: tuple[Splines, ...]
    guess: float
    scale: float
    logarithmic: bool
    first: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(splines.count for splines in self.splines)

    @property
    def part(self) -> slice:
        return slice(self.first, self.first + math.prod(self.shape))

    def value(self, z: Any, xp: Any = np) -> Any:
        return self.guess * xp.exp(z) if self.logarithmic else self.guess + self.scale * z

    def of_value(self, value: float) -> float:
        return (
            math.log(value / self.guess) if self.logarithmic else (value - self.guess) / self.scale
        )

    def basis(self, arguments: list[np.ndarray], orders: tuple[int, ...]) -> np.ndarray:
        """(points, coefficients), for a derivative of these orders."""
        each = (s.dense(x, n) for s, x, n in zip(self.splines, arguments, orders, strict=True))
        return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), each)

    def roughness(self) -> np.ndarray:
        """The second differences of the coefficients, along each axis."""
        unit = np.eye(math.prod(self.shape)).reshape(*self.shape, -1)
        parts = [
            np.diff(unit, 2, axis=axis).reshape(-1, unit.shape[-1]) for axis in range(len(self.of))
        ]
        return np.vstack([np.zeros((0, unit.shape[-1])), *parts])


@dataclass(frozen=True, eq=False)
class Latents:
    each: dict[str, Latent]

    @classmethod
    def of(cls, problem: Problem, scales: Mapping[str, float]) -> "Latents":
        """`scales` gives a size to those that are guessed as zero."""
        each, first = {}, 0
        for name, unknown in problem.unknowns.items():
            spans = [problem.domain.spans[axis] for axis in unknown.of]
            splines = tuple(
                Splines(np.linspace(s.low, s.high, _CELLS[len(spans)] + 1), _DEGREE) for s in spans
            )
            scale = abs(unknown.guess) or scales.get(name, 1.0)
            each[name] = Latent(
                name, unknown.of, splines, unknown.guess, scale, unknown.low > 0, first
            )
            first = each[name].part.stop
        return cls(each)

    @property
    def count(self) -> int:
        return max((latent.part.stop for latent in self.each.values()), default=0)

    def replacements(self) -> dict[Expr, Expr]:
        """After which an unknown's name means its latent value."""
        symbols = {function(name, latent.of): latent for name, latent in self.each.items()}
        return {z: latent.value(z, sympy) for z, latent in symbols.items()}

    def bounds(self, problem: Problem) -> np.ndarray:
        """(2, count). A spline lies within the bounds of its coefficients."""
        result = np.empty((2, self.count))
        for name, latent in self.each.items():
            unknown = problem.unknowns[name]
            result[:, latent.part] = [
                [latent.of_value(unknown.low)],
                [latent.of_value(unknown.high)],
            ]
        return result

    def penalty(self, smoothing: np.ndarray) -> np.ndarray:
        """Rows whose squares are the prior, for a weight of each unknown."""
        parts = (
            np.sqrt(weight) * latent.roughness()
            for weight, latent in zip(smoothing, self.each.values(), strict=True)
        )
        return np.asarray(scipy.linalg.block_diag(np.zeros((0, 0)), *parts))
