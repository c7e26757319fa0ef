"""The energy of a symmetric problem, as a sum of squares and a remainder."""

from dataclasses import dataclass, replace

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation.rows import Rows
from kacflow.methods.collocation.squares import NetworkSquares
from kacflow.methods.weak.balance import Balance, Rule, places_of
from kacflow.problem.symbolic import Larger, partial
from kacflow.space.elements import Quadrature

_PEDESTAL = 1e3  # times the remainder, so that the root is nearly straight


def check_symmetric(balance: Balance) -> None:
    inside, unknown = balance.statement.inside, balance.unknown

    def vanishes(expression: Expr, scale: float) -> bool:
        return all(
            np.abs(balance.at_a_level(expression, inside, o)).max() * scale < 1e-9
            for o in (0.3, 0.9)
        )

    amplitude = balance.statement.sizes.amplitudes[0]
    drifts = [
        *(partial(balance.sink, slope) for slope in balance.gradient),
        *(partial(c, unknown) for c in balance.carried),
    ]
    skew = balance.conductivity - balance.conductivity.T
    if not all(vanishes(drift, balance.length) for drift in drifts) or not all(
        vanishes(k, 1) for k in skew
    ):
        raise InputError(
            "The problem has no energy, since it has a drift. Use --method variational."
        )
    if not all(vanishes(partial(k, unknown), amplitude) for k in balance.conductivity):
        raise InputError(
            "The problem has no energy, since its conductivity depends on the field. Use "
            "--method variational."
        )
    longest = max(balance.problem.domain.lengths)
    reaction, on_walls = least_slopes(balance)
    if on_walls < 0 or reaction * longest**2 < -bool(balance.held) * np.pi**2 / 4:
        raise InputError(
            "The energy may have no minimum, since the field drives its own source. Use --method "
            "variational."
        )


def least_slopes(balance: Balance) -> tuple[float, float]:
    """By the field: of the sink, for the conductivity there; and of the walls' losses."""
    unknown, statement = balance.unknown, balance.statement
    reaction = partial(balance.sink, unknown) * len(balance.gradient) / balance.conductivity.trace()
    walls = [
        balance.at_a_level(partial(loss, unknown), statement.walls[name]).min()
        for name, loss in balance.losses.items()
    ]
    return float(balance.at_a_level(reaction, statement.inside).min()), float(min(walls, default=0))


def energy_rows(balance: Balance, rule: Rule, stiffness: float) -> tuple[list[Rows], list[Rows]]:
    """Twice the energy is the squares of the first rows, plus twice the sum of the second."""
    gradient = sympy.Matrix(balance.gradient)
    weights = rule.interior.weights.ravel() / balance.energy
    rooted = balance.conductivity.cholesky(hermitian=False).T @ gradient
    squares = [
        Rows(tuple(rooted), [places_of(rule.interior)], np.sqrt(weights)),
        *balance.penalties(rule, stiffness),
    ]
    sink = balance.sink.xreplace(dict.fromkeys(balance.gradient, sympy.Integer(0)))
    remainders = []
    parts: list[tuple[Quadrature, Expr, Expr]] = [
        (rule.interior, sink, balance.carried.dot(gradient))
    ]
    parts += [
        (rule.walls[name], loss, 0) for name, loss in balance.losses.items() if name in rule.walls
    ]
    for part, rate, more in parts:
        root, remainder = _split(balance, rate)
        own, places = part.weights.ravel() / balance.energy, places_of(part)
        if root != 0:
            squares.append(Rows((root,), [places], np.sqrt(own)))
        remainders.append(Rows((remainder + more,), [places], own))
    return squares, remainders


def _split(balance: Balance, rate: Expr) -> tuple[Expr, Expr]:
    """The integral of a rate over the field, as half a square and a remainder."""
    unknown = balance.unknown
    shift = sympy.Float(balance.statement.sizes.shifts[0])
    change, slope = unknown - shift, partial(rate, unknown)
    curvature = Larger(slope.xreplace({unknown: shift}), 0)
    nodes, weights = np.polynomial.legendre.leggauss(6 if slope.has(unknown) else 1)
    mean = sympy.Add(
        *(
            w / 2 * rate.xreplace({unknown: shift + (1 + s) / 2 * change})
            for s, w in zip(nodes, weights, strict=True)
        )
    )
    return sympy.sqrt(curvature) * change, change * (mean - curvature * change / 2)


@dataclass(frozen=True, eq=False)
class Energy:
    """The squares of the first rows, plus twice `pulls` times all the rows.

    That second part goes under a root, on a pedestal, so that it is one more square.
    """

    rows: NetworkSquares
    squared: int
    pulls: np.ndarray
    pedestal: float = _PEDESTAL

    def near(self, weights: np.ndarray) -> "Energy":
        """With a pedestal for a step from these weights."""
        remainder = abs(self.pulls @ self.rows.residuals(weights))
        return replace(self, pedestal=_PEDESTAL * max(1, remainder))

    @property
    def bounds(self) -> np.ndarray:
        return self.rows.bounds

    def _mixed(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.append(
                values[: self.squared], np.sqrt(self.pedestal + 2 * self.pulls @ values)
            )

    def residuals(self, weights: np.ndarray) -> np.ndarray:
        return self._mixed(self.rows.residuals(weights))

    def jacobian(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, jacobian = self.rows.jacobian(weights)
        residuals = self._mixed(values)
        jacobian[self.squared] = self.pulls @ jacobian / residuals[-1]
        return residuals, jacobian[: self.squared + 1]
