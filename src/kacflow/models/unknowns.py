"""An inverse problem's unknowns, as one latent vector of order one that is zero at the guesses."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import scipy.linalg
import sympy
from sympy import Expr

from kacflow.defaults import networks as defaults
from kacflow.defaults.collocation import COEFFICIENT_PRIOR_SCALE
from kacflow.networks.coefficient import CoefficientNetwork
from kacflow.numerics.bsplines import BSplineBasis
from kacflow.problem.language.symbolic import function, symbol
from kacflow.problem.problem import Problem


@dataclass(frozen=True, eq=False)
class Parameterisation:
    """One unknown, as guess·exp(z) if it is `logarithmic`, and else as guess + scale·z.

    The latent z is a number, or a function of the `coordinates`: the `network` if there is one, and
    else a tensor-product spline. Its coefficients start at `offset` in the latent vector.
    """

    name: str
    coordinates: tuple[str, ...]
    splines: tuple[BSplineBasis, ...]
    guess: float
    scale: float
    logarithmic: bool
    offset: int
    network: CoefficientNetwork | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of a spline's coefficients along each coordinate; () for a scalar."""
        if self.network:
            return (self.network.num_weights,)
        return tuple(splines.count for splines in self.splines)

    @property
    def indices(self) -> slice:
        """The place of its coefficients in the latent vector."""
        return slice(self.offset, self.offset + math.prod(self.shape))

    @property
    def spans(self) -> list[tuple[float, float]]:
        """The two ends of each coordinate."""
        if self.network:
            return [(low, high) for low, high in self.network.spans]
        return [(splines.breakpoints[0], splines.breakpoints[-1]) for splines in self.splines]

    @property
    def level(self) -> np.ndarray:
        """The change in the coefficients that adds 1 to z everywhere."""
        count = math.prod(self.shape)
        return np.eye(count)[-1] / self.network.gain if self.network else np.ones(count)

    def decode(self, z: Any, xp: Any = np) -> Any:
        """Map latent values to physical ones."""
        return self.guess * xp.exp(z) if self.logarithmic else self.guess + self.scale * z

    def encode(self, value: float) -> float:
        """Map a physical value to a latent one."""
        if self.logarithmic:
            return math.log(value / self.guess)
        return (value - self.guess) / self.scale

    def linearise(
        self, coefficients: np.ndarray, arguments: list[np.ndarray], orders: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a derivative of z (points,), and its Jacobian (points, coefficients)."""
        if self.network:
            return self.network.linearise(coefficients, arguments, orders)
        basis = self.basis(arguments, orders) if arguments else np.ones((1, 1))
        return basis @ coefficients, basis

    def extended(self, inside: Callable[[Any, int], Any], x: Any, order: int, xp: Any = np) -> Any:
        """Return a derivative of a function of a field, which may leave the span.

        It goes on in a straight line for as far again, and is then level. `inside` gives a
        derivative within the span, as (*x.shape, any).
        """
        ((low, high),) = self.spans
        within = xp.clip(x, low, high)
        beyond = (x - within)[..., None]
        if order:
            return inside(within, order) * (xp.abs(beyond) <= (high - low) * (order == 1))
        return inside(within, 0) + inside(within, 1) * xp.clip(beyond, low - high, high - low)

    def linearise_law(
        self, coefficients: np.ndarray, x: np.ndarray, order: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Do as `linearise` does, for a function of a field at its values x (points,)."""

        def inside(at: np.ndarray, order: int) -> np.ndarray:
            return np.column_stack(self.linearise(coefficients, [at], (order,)))

        both = self.extended(inside, np.nan_to_num(x), order)
        return both[:, 0], both[:, 1:]

    def basis(self, arguments: list[np.ndarray], orders: tuple[int, ...]) -> np.ndarray:
        """Return (points, coefficients): the splines' derivatives of these orders, at the points.

        `arguments` holds one array (points,) for each coordinate.
        """
        axes = zip(self.splines, arguments, orders, strict=True)
        factors = (splines.design_matrix(x, order) for splines, x, order in axes)
        return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), factors)

    def difference_matrix(self) -> np.ndarray:
        """Return the matrix that gives what the prior keeps small. It leaves the level free.

        That is a spline's second differences along each axis, or a network's change in weights.
        """
        if self.network:
            return COEFFICIENT_PRIOR_SCALE * np.eye(self.network.num_weights)[:-1]
        unit = np.eye(math.prod(self.shape)).reshape(*self.shape, -1)
        parts = [
            np.diff(unit, 2, axis=axis).reshape(-1, unit.shape[-1])
            for axis in range(len(self.coordinates))
        ]
        return np.vstack([np.zeros((0, unit.shape[-1])), *parts])


@dataclass(frozen=True, eq=False)
class UnknownsLayout:
    """The parameterisation of each unknown, in the order of the latent vector."""

    by_name: dict[str, Parameterisation]

    @classmethod
    def from_problem(cls, problem: Problem, scales: Mapping[str, float]) -> "UnknownsLayout":
        """Lay out a problem's unknowns. `scales` gives a size to those that are guessed as zero."""
        by_name, offset = {}, 0
        for name, unknown in problem.unknowns.items():
            spans = unknown.spans
            cells = defaults.UNKNOWN_SPLINE_CELLS[len(spans)] if spans else 0
            splines = tuple(
                BSplineBasis(np.linspace(*span, cells + 1), defaults.UNKNOWN_SPLINE_DEGREE)
                for span in spans
            )
            scale = abs(unknown.guess) or scales.get(name, 1.0)
            entry = Parameterisation(
                name, unknown.axes, splines, unknown.guess, scale, unknown.low > 0, offset
            )
            if unknown.is_network:
                limits = np.array([entry.encode(unknown.low), entry.encode(unknown.high)])
                ends = np.array(spans)
                entry = replace(entry, splines=(), network=CoefficientNetwork.create(ends, limits))
            by_name[name] = entry
            offset = by_name[name].indices.stop
        return cls(by_name)

    @property
    def size(self) -> int:
        """The length of the latent vector."""
        return max((entry.indices.stop for entry in self.by_name.values()), default=0)

    def select(self, names: Mapping[str, str]) -> tuple["UnknownsLayout", np.ndarray]:
        """Return the layout of some unknowns, and the indices here of its latent values.

        `names` maps each one's new name to its name here.
        """
        by_name, indices = {}, list[int]()
        for name, here in names.items():
            by_name[name] = replace(self.by_name[here], name=name, offset=len(indices))
            indices += range(self.size)[self.by_name[here].indices]
        return UnknownsLayout(by_name), np.array(indices, int)

    def substitutions(self) -> dict[Expr, Expr]:
        """Return the substitutions after which an unknown's name means its latent value."""
        symbols = {
            z: entry
            for name, entry in self.by_name.items()
            for z in (function(name, entry.coordinates), symbol(name))  # the second, in a `Law`
        }
        return {z: entry.decode(z, sympy) for z, entry in symbols.items()}

    def bounds(self, problem: Problem) -> np.ndarray:
        """Return the latent vector's bounds (2, size).

        A spline lies within its coefficients' bounds. A network clips its own output, and its level
        is bounded too, since no gradient would bring it back once all of it was clipped.
        """
        result = np.empty((2, self.size))
        for name, entry in self.by_name.items():
            unknown = problem.unknowns[name]
            result[:, entry.indices] = [
                [entry.encode(unknown.low)],
                [entry.encode(unknown.high)],
            ]
            if entry.network:
                result[:, entry.indices] /= entry.network.gain
                result[:, entry.offset : entry.indices.stop - 1] = [[-np.inf], [np.inf]]
        return result

    def penalty_matrix(self, smoothing: np.ndarray) -> np.ndarray:
        """Return the matrix P of the smoothness prior ‖Pz‖², given a weight for each unknown."""
        parts = (
            np.sqrt(weight) * entry.difference_matrix()
            for weight, entry in zip(smoothing, self.by_name.values(), strict=True)
        )
        return np.asarray(scipy.linalg.block_diag(np.zeros((0, 0)), *parts))
