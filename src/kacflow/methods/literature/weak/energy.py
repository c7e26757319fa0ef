"""The energy of a symmetric problem, as a sum of squares and a remainder."""

from dataclasses import dataclass, replace

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation.least_squares import NetworkLeastSquares
from kacflow.methods.collocation.residuals import ResidualRows
from kacflow.methods.literature.weak.form import WeakForm, WeakQuadrature, quadrature_points
from kacflow.problem.language.symbolic import Larger, partial_derivative
from kacflow.spaces.elements import Quadrature

_ROOT_OFFSET = 1e3  # times the remainder, so that the root is nearly straight


def check_symmetric(balance: WeakForm) -> None:
    inside, unknown = balance.formulation.interior, balance.unknown

    def vanishes(expression: Expr, scale: float) -> bool:
        return all(
            np.abs(balance.evaluate_at_offset(expression, inside, o)).max() * scale < 1e-9
            for o in (0.3, 0.9)
        )

    amplitude = balance.formulation.scales.amplitudes[0]
    drifts = [
        *(partial_derivative(balance.sink, slope) for slope in balance.gradient),
        *(partial_derivative(c, unknown) for c in balance.advective_flux),
    ]
    skew = balance.conductivity - balance.conductivity.T
    if not all(vanishes(drift, balance.length_scale) for drift in drifts) or not all(
        vanishes(k, 1) for k in skew
    ):
        raise InputError(
            "The problem has no energy, since it has a drift. Use --method variational."
        )
    if not all(vanishes(partial_derivative(k, unknown), amplitude) for k in balance.conductivity):
        raise InputError(
            "The problem has no energy, since its conductivity depends on the field. Use "
            "--method variational."
        )
    longest = max(balance.problem.domain.lengths)
    reaction, on_walls = min_reaction_coefficients(balance)
    if on_walls < 0 or reaction * longest**2 < -bool(balance.dirichlet) * np.pi**2 / 4:
        raise InputError(
            "The energy may have no minimum, since the field drives its own source. Use --method "
            "variational."
        )


def min_reaction_coefficients(balance: WeakForm) -> tuple[float, float]:
    """By the field: of the sink, for the conductivity there; and of the walls' losses."""
    unknown, statement = balance.unknown, balance.formulation
    reaction = (
        partial_derivative(balance.sink, unknown)
        * len(balance.gradient)
        / balance.conductivity.trace()
    )
    walls = [
        balance.evaluate_at_offset(
            partial_derivative(loss, unknown), statement.boundary[name]
        ).min()
        for name, loss in balance.boundary_fluxes.items()
    ]
    return float(balance.evaluate_at_offset(reaction, statement.interior).min()), float(
        min(walls, default=0)
    )


def energy_rows(
    balance: WeakForm, rule: WeakQuadrature, stiffness: float
) -> tuple[list[ResidualRows], list[ResidualRows]]:
    """Twice the energy is the squares of the first rows, plus twice the sum of the second."""
    gradient = sympy.Matrix(balance.gradient)
    weights = rule.interior.weights.ravel() / balance.energy_scale
    rooted = balance.conductivity.cholesky(hermitian=False).T @ gradient
    squares = [
        ResidualRows(tuple(rooted), [quadrature_points(rule.interior)], np.sqrt(weights)),
        *balance.penalty_rows(rule, stiffness),
    ]
    sink = balance.sink.xreplace(dict.fromkeys(balance.gradient, sympy.Integer(0)))
    remainders = []
    parts: list[tuple[Quadrature, Expr, Expr]] = [
        (rule.interior, sink, balance.advective_flux.dot(gradient))
    ]
    parts += [
        (rule.boundary[name], loss, 0)
        for name, loss in balance.boundary_fluxes.items()
        if name in rule.boundary
    ]
    for part, rate, more in parts:
        root, remainder = _split_potential(balance, rate)
        own, places = part.weights.ravel() / balance.energy_scale, quadrature_points(part)
        if root != 0:
            squares.append(ResidualRows((root,), [places], np.sqrt(own)))
        remainders.append(ResidualRows((remainder + more,), [places], own))
    return squares, remainders


def _split_potential(balance: WeakForm, rate: Expr) -> tuple[Expr, Expr]:
    """The integral of a rate over the field, as half a square and a remainder."""
    unknown = balance.unknown
    shift = sympy.Float(balance.formulation.scales.shifts[0])
    change, slope = unknown - shift, partial_derivative(rate, unknown)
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
class EnergyLeastSquares:
    """The squares of the first rows, plus twice `pulls` times all the rows.

    That second part goes under a root, on a pedestal, so that it is one more square.
    """

    rows: NetworkLeastSquares
    num_squared: int
    linear_weights: np.ndarray
    offset: float = _ROOT_OFFSET

    def with_offset_for(self, weights: np.ndarray) -> "EnergyLeastSquares":
        """With a pedestal for a step from these weights."""
        remainder = abs(self.linear_weights @ self.rows.residuals(weights))
        return replace(self, offset=_ROOT_OFFSET * max(1, remainder))

    @property
    def bounds(self) -> np.ndarray:
        return self.rows.bounds

    def _combine(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.append(
                values[: self.num_squared], np.sqrt(self.offset + 2 * self.linear_weights @ values)
            )

    def residuals(self, weights: np.ndarray) -> np.ndarray:
        return self._combine(self.rows.residuals(weights))

    def jacobian(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, jacobian = self.rows.jacobian(weights)
        residuals = self._combine(values)
        jacobian[self.num_squared] = self.linear_weights @ jacobian / residuals[-1]
        return residuals, jacobian[: self.num_squared + 1]
