"""How large each field is and how fast it varies, and the rates that its equation then has."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import collocation as defaults
from kacflow.errors import InputError
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualContext, ResidualRows
from kacflow.problem.backward import direction_advice
from kacflow.problem.forms.strong import residual, space_order
from kacflow.problem.initial import time_order
from kacflow.problem.language.symbolic import (
    derivative_order,
    symbol,
)
from kacflow.spaces.sampling import PointSet, count_points


@dataclass(frozen=True, eq=False)
class CharacteristicScales:
    """Each field is expected to be its shift, plus waves of about its amplitude."""

    context: ResidualContext
    shifts: np.ndarray  # (fields,), in their units
    amplitudes: np.ndarray  # (fields,)
    wavenumbers: np.ndarray  # (coordinates,), in radians per unit
    revision: int  # see `CollocationProblem.revision`

    @cached_property
    def lengths(self) -> np.ndarray:
        """The domain's extent along each coordinate."""
        return np.array([span.length for span in self.context.problem.domain.spans.values()])

    @property
    def lowest_wavenumbers(self) -> np.ndarray:
        """The wavenumbers of the longest waves that the domain holds."""
        return defaults.LOWEST_WAVENUMBER / self.lengths

    def typical_jets(self, wavenumbers: np.ndarray | None = None) -> np.ndarray:
        """Return the sizes (orders, fields) of the jets of waves, by default the longest."""
        k = self.lowest_wavenumbers if wavenumbers is None else wavenumbers
        by_order = np.prod(k ** np.array(self.context.orders.indices), axis=1)
        return np.outer(by_order, self.amplitudes)

    def constant_jets(self, count: int, offset: float = 0.0) -> np.ndarray:
        """Return jets at `count` points of constant fields, `offset` amplitudes above the shift."""
        jets = np.zeros((count, len(self.context.orders), len(self.shifts)))
        jets[:, 0] = self.shifts + offset * self.amplitudes
        return jets

    def row_scales(
        self, system: CollocationSystem, latent: np.ndarray, changes: np.ndarray
    ) -> np.ndarray:
        """Return how much each row changes, if the jets change by (points or 1, orders, fields).

        It is Σ|∂row/∂jet|·change, averaged over two typical states in case a row is nonlinear.
        """
        count, result = count_points(system.points), 0.0
        for offset in (-defaults.ROW_SCALE_OFFSET, defaults.ROW_SCALE_OFFSET):
            state = self.constant_jets(count) + offset * self.typical_jets()
            linear = system.linearise(state, latent)
            by_pair = changes[linear.points] if len(changes) > 1 else changes
            result += linear.sum_by_row((np.abs(linear.d_jets) * by_pair).sum(axis=(1, 2))) / 2
        return np.asarray(result)

    def coefficients(self, points: PointSet, offset: float = 1.0) -> np.ndarray:
        """Linearise the equations about constant fields: (equations, points, orders, fields)."""
        rows = ResidualRows(tuple(map(residual, self.context.problem.equations)), [points])
        state = self.constant_jets(count_points(points), offset)
        latent = np.zeros(self.context.latents.size)
        d_jets = CollocationSystem(self.context, [rows]).linearise(state, latent).d_jets
        return d_jets.reshape(*rows.shape, *d_jets.shape[1:])

    def jet_index(self, coordinate: str, order: int) -> int:
        """Return the position in a jet of the derivative of this order along one coordinate."""
        coordinates = self.context.problem.domain.coordinates
        index = tuple(order * (name == coordinate) for name in coordinates)
        return self.context.orders.indices.index(index)


def typical_coefficients(
    scales: CharacteristicScales, coefficients: np.ndarray, terms: Iterable[Expr]
) -> np.ndarray:
    """Take the mean over the first axis; or the median, where a radius's 1/x would swamp that."""
    powers = set().union(*(term.atoms(sympy.Pow) for term in terms))
    has_pole = any(power.base == symbol("x") and power.exp.is_negative for power in powers)
    means = coefficients.mean(axis=0)
    medians = np.median(coefficients, axis=0) if has_pole and scales.revision > 1 else means
    return np.asarray(np.where(medians > 0, medians, means))


def field_coefficients(
    scales: CharacteristicScales, points: PointSet, field: int, offset: float = 1.0
) -> np.ndarray:
    """Return the coefficients (points, orders, fields) of the equation that governs a field.

    That is the one with the field's rate, or else with its highest derivative.
    """
    problem = scales.context.problem
    name = {problem.fields[field]}
    orders = [
        (derivative_order(residual(e), name, "t"), derivative_order(residual(e), name))
        for e in problem.equations
    ]
    return np.asarray(scales.coefficients(points, offset)[orders.index(max(orders))])


def check_stable(scales: CharacteristicScales, interior: PointSet) -> None:
    """Refuse an evolution equation for one field whose short waves would grow ever faster."""
    problem, field = scales.context.problem, scales.context.problem.fields[0]
    if len(problem.fields) > 1 or not (in_time := time_order(field, problem.equations)):
        return
    coefficients = field_coefficients(scales, interior, 0, offset=0)[..., 0]
    inertia = coefficients[:, scales.jet_index("t", in_time)]
    for axis in problem.domain.axes:
        if (highest := space_order(problem, field, (axis,))) and highest % 2 == 0:
            damping = coefficients[:, scales.jet_index(axis, highest)] * inertia
            if ((-1) ** (highest // 2) * damping < 0).any():
                raise InputError(
                    f"{problem.equations[0].source.location} has no stable solution: the sign of "
                    f"{field}_{axis * highest} is that of a negative diffusivity or stiffness."
                    + direction_advice(problem.domain)
                    * (in_time == 1)
                )


def natural_wavenumbers(scales: CharacteristicScales, interior: PointSet) -> np.ndarray:
    """Return the wavenumbers (coordinates,) of the equations' own waves, whatever the data are."""
    without_data = replace(scales, wavenumbers=scales.lowest_wavenumbers)
    return with_natural_wavenumbers(without_data, interior)


def with_natural_wavenumbers(scales: CharacteristicScales, interior: PointSet) -> np.ndarray:
    """Raise the wavenumbers to the equations' own: Helmholtz's in space, dispersion's in time."""
    problem, wavenumbers = scales.context.problem, scales.wavenumbers.copy()
    for field, name in enumerate(problem.fields):
        coefficients = field_coefficients(scales, interior, field)
        if in_time := time_order(name, problem.equations):
            wavenumbers[-1] = max(wavenumbers[-1], _frequency(scales, coefficients, field, in_time))
            continue
        for axis, coordinate in enumerate(problem.domain.axes):
            if space_order(problem, name, (coordinate,)) == 2:
                orders = [0, scales.jet_index(coordinate, 2)]
                reaction, diffusion = coefficients[:, orders, field].mean(axis=0)
                if reaction * diffusion > 0:
                    wavenumbers[axis] = max(wavenumbers[axis], math.sqrt(reaction / diffusion))
    return wavenumbers


def wave_rates(scales: CharacteristicScales, coefficients: np.ndarray, field: int) -> np.ndarray:
    """Return what a unit wave of each field does to this one's highest time derivative.

    `coefficients` are of its equation. The result is (orders, fields), and 0 for orders in time.
    """
    problem, indices = scales.context.problem, np.array(scales.context.orders.indices)
    in_time = time_order(problem.fields[field], problem.equations)
    rates = typical_coefficients(scales, np.abs(coefficients), map(residual, problem.equations))
    rates = rates * scales.typical_jets(scales.wavenumbers) / scales.amplitudes
    rates[indices[:, -1] > 0] = 0
    mass = np.abs(coefficients[:, scales.jet_index("t", in_time), field]).mean()
    return np.asarray(rates / (mass or np.inf))


def _frequency(
    scales: CharacteristicScales, coefficients: np.ndarray, field: int, in_time: int
) -> float:
    """Return the angular frequency at which a field's time derivative balances its other terms."""
    rates = wave_rates(scales, coefficients, field) * scales.amplitudes / scales.amplitudes[field]
    if in_time == 1:  # even derivatives of the field itself only damp it
        rates[np.sum(scales.context.orders.indices, axis=1) % 2 == 0, field] = 0
    return float(rates.sum() ** (1 / in_time))


def growth_rate(scales: CharacteristicScales, interior: PointSet) -> float:
    """Return the fastest rate, per unit time, at which a reaction makes a small change grow."""
    problem, rates = scales.context.problem, [0.0]
    for field, name in enumerate(problem.fields):
        for offset in np.linspace(-1, 1, 5) if time_order(name, problem.equations) == 1 else ():
            coefficients = field_coefficients(scales, interior, field, offset)
            reaction, inertia = coefficients[:, [0, scales.jet_index("t", 1)], field].mean(axis=0)
            rates.append(-reaction / (inertia or np.inf))
    return max(rates)
