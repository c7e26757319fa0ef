"""The energy of a symmetric problem, as a sum of squares and a remainder.

The weak form is the first variation of E(u) = ∫ ∇u·K∇u/2 + c·∇u + S(u) dx + ∫ Q(u) ds, where S
and Q are the integrals over u of the sink and the outflow.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import literature as defaults
from kacflow.errors import InputError
from kacflow.methods.collocation.least_squares import NetworkLeastSquares
from kacflow.methods.collocation.residuals import ResidualRows
from kacflow.methods.literature.weak.scaled_form import (
    ScaledWeakForm,
    WeakQuadrature,
    quadrature_points,
)
from kacflow.problem.forms.flux import without_gradients
from kacflow.problem.forms.weak import dot
from kacflow.problem.language.symbolic import ZERO, Larger, partial_derivative


def check_symmetric(form: ScaledWeakForm) -> None:
    """Raise `InputError` unless the weak form has an energy, and that is bounded below."""
    points, unknown = form.formulation.interior, form.unknown

    def vanishes(expression: Expr, scale: float) -> bool:
        values = (form.evaluate_at_offset(expression, points, offset) for offset in (0.3, 0.9))
        return all(np.abs(each).max() * scale < 1e-9 for each in values)

    drifts = [partial_derivative(form.terms.sink, derivative) for derivative in form.gradient]
    drifts += [partial_derivative(component, unknown) for component in form.terms.advective_flux]
    has_drift = not all(vanishes(drift, form.length_scale) for drift in drifts)
    if has_drift or not all(vanishes(k, 1) for k in form.conductivity - form.conductivity.T):
        raise InputError(
            "The problem has no energy, since it has a drift. Use --method variational."
        )
    amplitude = form.formulation.scales.amplitudes[0]
    if not all(vanishes(partial_derivative(k, unknown), amplitude) for k in form.conductivity):
        raise InputError(
            "The problem has no energy, since its conductivity depends on the field. Use "
            "--method variational."
        )
    # Diffusion offsets a negative reaction up to about the lowest eigenvalue of a rod of length L
    # with one Dirichlet end, which is (π/2L)².
    lowest_eigenvalue = np.pi**2 / 4 if form.dirichlet else 0
    reaction, transfer = min_reaction_coefficients(form)
    if transfer < 0 or reaction * max(form.problem.domain.lengths) ** 2 < -lowest_eigenvalue:
        raise InputError(
            "The energy may have no minimum, since the field drives its own source. Use --method "
            "variational."
        )


def min_reaction_coefficients(form: ScaledWeakForm) -> tuple[float, float]:
    """Return the minima of d(sink)/du over the local conductivity, and of d(outflow)/du."""
    unknown, formulation = form.unknown, form.formulation
    reaction = partial_derivative(form.terms.sink, unknown)
    relative = reaction * len(form.gradient) / form.conductivity.trace()
    in_interior = form.evaluate_at_offset(relative, formulation.interior)
    on_boundary = [
        form.evaluate_at_offset(partial_derivative(outflow, unknown), formulation.boundary[name])
        for name, outflow in form.outflow.items()
    ]
    return float(in_interior.min()), float(min(map(np.min, on_boundary), default=0))


def energy_rows(
    form: ScaledWeakForm, rule: WeakQuadrature, penalty: float
) -> tuple[list[ResidualRows], list[ResidualRows]]:
    """Return rows r and s with 2E = Σ r² + 2 Σ s, where E includes the Dirichlet penalty.

    E is in units of the energy scale.
    """
    weights = rule.interior.weights.ravel() / form.energy_scale
    root_flux = form.conductivity.cholesky(hermitian=False).T @ sympy.Matrix(form.gradient)
    squares = [
        ResidualRows(tuple(root_flux), [quadrature_points(rule.interior)], np.sqrt(weights)),
        *form.penalty_rows(rule, penalty),
    ]
    sink = without_gradients(form.terms.sink, form.problem)
    parts = [(rule.interior, sink, dot(form.terms.advective_flux, form.gradient))]
    parts += [
        (rule.boundary[name], outflow, ZERO)
        for name, outflow in form.outflow.items()
        if name in rule.boundary
    ]
    remainders = []
    for quadrature, rate, advective_energy in parts:
        root, remainder = _split_potential(form, rate)
        points = quadrature_points(quadrature)
        weights = quadrature.weights.ravel() / form.energy_scale
        if root != 0:
            squares.append(ResidualRows((root,), [points], np.sqrt(weights)))
        remainders.append(ResidualRows((remainder + advective_energy,), [points], weights))
    return squares, remainders


def count_rows(row_sets: list[ResidualRows]) -> int:
    """Return the number of scalar rows in these sets."""
    return sum(math.prod(rows.shape) for rows in row_sets)


def _split_potential(form: ScaledWeakForm, rate: Expr) -> tuple[Expr, Expr]:
    """Return r and s with r²/2 + s = ∫ rate du, taken from the field's typical value."""
    unknown = form.unknown
    shift = sympy.Float(form.formulation.scales.shifts[0])
    change, derivative = unknown - shift, partial_derivative(rate, unknown)
    curvature = Larger(derivative.xreplace({unknown: shift}), 0)
    count = defaults.POTENTIAL_POINTS if derivative.has(unknown) else 1
    terms = (
        weight / 2 * rate.xreplace({unknown: shift + (1 + node) / 2 * change})
        for node, weight in zip(*np.polynomial.legendre.leggauss(count), strict=True)
    )
    mean_rate = sympy.Add(*terms)
    return sympy.sqrt(curvature) * change, change * (mean_rate - curvature * change / 2)


@dataclass(frozen=True, eq=False)
class EnergyLeastSquares:
    """The energy ‖r₁‖² + 2pᵀr as least squares, by appending the residual √(C + 2pᵀr) to r₁.

    Attributes:
        rows: All the rows, r.
        num_squared: How many of the first rows make up r₁.
        linear_weights: The vector p, (rows,).
        offset: The constant C, which keeps the root real and nearly straight.
    """

    rows: NetworkLeastSquares
    num_squared: int
    linear_weights: np.ndarray
    offset: float = defaults.ROOT_OFFSET

    def with_offset_for(self, weights: np.ndarray) -> "EnergyLeastSquares":
        """Return the same energy, with C large enough for a step from these weights."""
        remainder = abs(self.linear_weights @ self.rows.residuals(weights))
        return replace(self, offset=defaults.ROOT_OFFSET * max(1, remainder))

    @property
    def bounds(self) -> np.ndarray:
        """Return the lower and upper bounds on the weights, (2, weights)."""
        return self.rows.bounds

    def _combine(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            root = np.sqrt(self.offset + 2 * self.linear_weights @ values)
        return np.append(values[: self.num_squared], root)

    def residuals(self, weights: np.ndarray) -> np.ndarray:
        """Return r₁ and the root, (num_squared + 1,). The root is NaN if C is too small."""
        return self._combine(self.rows.residuals(weights))

    def jacobian(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the residuals, and their Jacobian (residuals, weights)."""
        values, jacobian = self.rows.jacobian(weights)
        residuals = self._combine(values)
        jacobian[self.num_squared] = self.linear_weights @ jacobian / residuals[-1]
        return residuals, jacobian[: self.num_squared + 1]
