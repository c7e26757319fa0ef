"""How large each field is, and how fast it varies, as far as the problem's own terms tell.

Nothing is solved. The residuals are linearised about constant fields, and their terms balanced.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import collocation as defaults
from kacflow.errors import InputError
from kacflow.methods.collocation.narrow_features import narrow_features
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualContext, ResidualRows
from kacflow.problem.forms.strong import residual, space_order
from kacflow.problem.initial import time_order
from kacflow.problem.language.symbolic import (
    derivative_order,
    normal,
    partial_derivative,
    quantities,
    symbol,
)
from kacflow.spaces.sampling import PointSet, count_points, select_points

_FEW_POINTS = 16  # enough for a search that evaluates a block many times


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


def estimate_scales(
    context: ResidualContext, blocks: dict[str, ResidualRows], interior: PointSet, revision: int
) -> CharacteristicScales:
    """Estimate the scales from one-term blocks for the equations, conditions and observations.

    Raises:
        InputError: If a block, which is named by its key, is not finite; or if short waves would
            grow without bound.
    """
    count = len(context.problem.fields)
    scales = CharacteristicScales(context, np.zeros(count), np.ones(count), np.zeros(0), revision)
    scales = replace(scales, wavenumbers=scales.lowest_wavenumbers)
    scales = replace(scales, shifts=_shifts(scales, blocks))
    scales = replace(scales, wavenumbers=_data_wavenumbers(scales, blocks))
    scales = replace(scales, amplitudes=_amplitudes(scales, blocks, interior))
    _check_stable(scales, interior)
    return replace(scales, wavenumbers=_with_natural_wavenumbers(scales, interior))


def _is_observed(block: ResidualRows) -> bool:
    return np.ndim(block.target) > 0


def _linearise_at_shifts(
    scales: CharacteristicScales, block: ResidualRows
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows where fields equal their shifts, and typical |∂row/∂jet| (orders, fields)."""
    system = CollocationSystem(scales.context, [block])
    state = scales.constant_jets(count_points(system.points))
    linear = system.linearise(state, np.zeros(scales.context.latents.size))
    by_pair = _typical_coefficients(scales, np.abs(linear.d_jets), block.terms)
    return linear.values, by_pair * len(linear.d_jets) / len(linear.values)


def _values_at_shifts(scales: CharacteristicScales, block: ResidualRows) -> np.ndarray:
    """Return the rows where the fields equal their shifts: what the data alone leave over."""
    system = CollocationSystem(scales.context, [block])
    state = scales.constant_jets(count_points(system.points))
    return system.values(state, np.zeros(scales.context.latents.size))


def _typical_coefficients(
    scales: CharacteristicScales, coefficients: np.ndarray, terms: Iterable[Expr]
) -> np.ndarray:
    """Take the mean over the first axis; or the median, where a radius's 1/x would swamp that."""
    powers = set().union(*(term.atoms(sympy.Pow) for term in terms))
    has_pole = any(power.base == symbol("x") and power.exp.is_negative for power in powers)
    means = coefficients.mean(axis=0)
    medians = np.median(coefficients, axis=0) if has_pole and scales.revision > 1 else means
    return np.asarray(np.where(medians > 0, medians, means))


def _shifts(scales: CharacteristicScales, blocks: dict[str, ResidualRows]) -> np.ndarray:
    """Return each field's mean prescribed value, or else the level that suits its conditions."""
    problem, shifts = scales.context.problem, scales.shifts.copy()
    functions = list(map(problem.field_function, problem.fields))
    for index, function in enumerate(functions):
        prescribed, others = [], []
        for block in blocks.values():
            (term,) = block.terms
            if quantities(term) & set(functions) != {function}:
                continue
            is_algebraic = derivative_order(term, set(problem.fields)) == 0
            if is_algebraic and (factor := partial_derivative(term, function)).is_Number:
                prescribed.append(np.mean(-_values_at_shifts(scales, block) / float(factor)))
            else:
                others.append(block)
        if prescribed:
            shifts[index] = np.nan_to_num(np.mean(prescribed))
        elif others and problem.domain.steady:
            shifts[index] = _balancing_level(scales, others, index)
    return shifts


def _balancing_level(scales: CharacteristicScales, blocks: list[ResidualRows], field: int) -> float:
    """Search, over 15 decades of either sign, for the constant that leaves the least residual."""
    levels = np.append(0, np.outer(np.geomspace(1e-6, 1e9, 76), [1, -1]))
    thinned = [
        replace(block, sides=[select_points(block.sides[0], slice(_FEW_POINTS))])
        for block in blocks
        if not _is_observed(block)
    ]
    system = CollocationSystem(scales.context, thinned)
    jets = scales.constant_jets(count_points(system.points))
    latent = np.zeros(scales.context.latents.size)
    imbalances = []
    for level in levels:
        jets[:, 0, field] = level
        imbalances.append(np.abs(system.values(jets, latent)).sum())
    return float(levels[np.nan_to_num(imbalances, nan=np.inf).argmin()])


def _data_wavenumbers(scales: CharacteristicScales, blocks: dict[str, ResidualRows]) -> np.ndarray:
    """Return the highest wavenumbers in the sources, the initial values and the boundary data."""
    domain, wavenumbers = scales.context.problem.domain, scales.wavenumbers.copy()
    for name, block in blocks.items():
        (points,), values = block.sides, _values_at_shifts(scales, block)
        if not np.isfinite(values).all():
            # The shift itself may be singular, as zero is for log(u), so try an arbitrary other.
            elsewhere = replace(scales, shifts=scales.shifts + 0.37)
            if not np.isfinite(_values_at_shifts(elsewhere, block)).all():
                raise InputError(f"{name} is not a finite real number everywhere.")
            continue
        std = values.std()
        if _is_observed(block) or std <= 1e-9 * np.abs(values).max():
            continue
        if np.mean(((values - values.mean()) / std) ** 4) > defaults.MAX_KURTOSIS:
            continue
        for axis, (coordinate, span) in enumerate(domain.spans.items()):
            if len(np.unique(points[coordinate])) > 2:
                step = 1e-6 * span.length
                moved = replace(block, sides=[points | {coordinate: points[coordinate] + step}])
                gradients = np.nan_to_num(np.abs(_values_at_shifts(scales, moved) - values) / step)
                typical = np.quantile(gradients, defaults.GRADIENT_QUANTILE)
                wavenumbers[axis] = max(wavenumbers[axis], typical / std)
    return wavenumbers


def _amplitudes(
    scales: CharacteristicScales, blocks: dict[str, ResidualRows], interior: PointSet
) -> np.ndarray:
    """Return the amplitudes that balance the data; or for a field with none, the other fields."""
    unit_jets = scales.typical_jets(scales.wavenumbers)
    amplitudes = _forced_amplitudes(scales, blocks, interior)
    amplitudes[amplitudes < 1e-9 * np.abs(scales.shifts)] = 0
    for _ in amplitudes:  # each pass follows the coupling one field further
        coefficients = replace(scales, amplitudes=amplitudes).coefficients(interior)
        responses = np.sum(np.abs(coefficients).mean(axis=1) * unit_jets, axis=1)
        driven = responses @ amplitudes
        for field in np.flatnonzero(amplitudes == 0).tolist():
            usable = (responses[:, field] > 0) & (driven > 0)
            amplitudes[field] = min(driven[usable] / responses[usable, field], default=0)
    fallback = np.where(scales.shifts != 0, np.abs(scales.shifts), 1)
    return np.where(amplitudes > 0, amplitudes, fallback)


def _forced_amplitudes(
    scales: CharacteristicScales, blocks: dict[str, ResidualRows], interior: PointSet
) -> np.ndarray:
    """Balance each block's data with the field that has its highest derivative. Others get 0."""
    amplitudes = np.zeros(len(scales.shifts))
    equations = {equation.source.location for equation in scales.context.problem.equations}
    # Materials in series conduct as their harmonic mean does.
    leading = np.abs(scales.coefficients(interior)[:, :, -1]).sum(axis=0)
    poor = np.quantile(leading, defaults.CONTRAST_QUANTILE, axis=0) + 1e-300
    contrast = np.nan_to_num(np.clip(leading.mean(axis=0) / poor, 1, defaults.MAX_CONTRAST))
    for name, block in blocks.items():
        values, coefficients = _linearise_at_shifts(scales, block)
        jets = scales.typical_jets(_wavenumbers_near(scales, block))
        responses = coefficients[0] + np.sum(coefficients[1:] * jets[1:], axis=0) / contrast
        orders = np.flatnonzero(coefficients.sum(axis=1))
        if not (len(orders) and np.isfinite(values).all()):
            continue
        field = int(coefficients[orders[-1]].argmax())
        if name in equations:
            forcing = np.abs(values).mean()
        else:
            forcing = math.sqrt(values.std() * np.abs(values).max()) + abs(values.mean())
        forcing = max(forcing, _mean_of_peaks(scales, block) if scales.revision > 1 else 0)
        amplitudes[field] = max(amplitudes[field], forcing / responses[field])
    return amplitudes


def _wavenumbers_near(scales: CharacteristicScales, block: ResidualRows) -> np.ndarray:
    """Return the wavenumbers beside a block's points.

    A flux through a small hole, such as a well, drives a field over about the hole's size.
    """
    domain, (points,) = scales.context.problem.domain, block.sides
    extent = max(np.ptp(points[axis]) for axis in domain.axes)
    is_boundary = normal(domain.axes[0]).name in points and not _is_observed(block)
    is_small = 0 < extent < defaults.SMALL_HOLE_SIZE * max(domain.lengths)
    if not (is_boundary and is_small and len(domain.axes) > 1 and scales.revision > 1):
        return scales.wavenumbers
    in_space = np.arange(len(scales.wavenumbers)) < len(domain.axes)
    return np.asarray(np.maximum(scales.wavenumbers, in_space / (2 * extent)))


def _mean_of_peaks(scales: CharacteristicScales, block: ResidualRows) -> float:
    """Return the most that one narrow pulse or spot adds to the data's mean. Few points hit it."""
    problem, (points,) = scales.context.problem, block.sides
    spans, means = problem.domain.spans, [0.0]
    for peak in () if _is_observed(block) else narrow_features(block.terms[0], problem):
        free = [name for name in peak.centre if np.ptp(points[name]) > 0]
        at_peak = select_points(points, slice(_FEW_POINTS))
        at_peak |= {name: np.full(count_points(at_peak), peak.centre[name]) for name in free}
        fraction = math.prod(min(1, 2 * peak.widths[name] / spans[name].length) for name in free)
        heights = np.abs(_values_at_shifts(scales, replace(block, sides=[at_peak])))
        means.append(peak.is_peak * fraction * np.nan_to_num(heights, posinf=0).mean())
    return max(means)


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


def _check_stable(scales: CharacteristicScales, interior: PointSet) -> None:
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
                )


def natural_wavenumbers(scales: CharacteristicScales, interior: PointSet) -> np.ndarray:
    """Return the wavenumbers (coordinates,) of the equations' own waves, whatever the data are."""
    without_data = replace(scales, wavenumbers=scales.lowest_wavenumbers)
    return _with_natural_wavenumbers(without_data, interior)


def _with_natural_wavenumbers(scales: CharacteristicScales, interior: PointSet) -> np.ndarray:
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


def _frequency(
    scales: CharacteristicScales, coefficients: np.ndarray, field: int, in_time: int
) -> float:
    """Return the angular frequency at which a field's time derivative balances its other terms."""
    indices = np.array(scales.context.orders.indices)
    equations = map(residual, scales.context.problem.equations)
    rates = _typical_coefficients(scales, np.abs(coefficients), equations)
    rates = rates * scales.typical_jets(scales.wavenumbers)
    rates[indices[:, -1] > 0] = 0
    if in_time == 1:  # even derivatives of the field itself only damp it
        rates[indices.sum(axis=1) % 2 == 0, field] = 0
    mass = np.abs(coefficients[:, scales.jet_index("t", in_time), field]).mean()
    return float((rates.sum() / (mass * scales.amplitudes[field] or np.inf)) ** (1 / in_time))


def growth_rate(scales: CharacteristicScales, interior: PointSet) -> float:
    """Return the fastest rate, per unit time, at which a reaction makes a small change grow."""
    problem, rates = scales.context.problem, [0.0]
    for field, name in enumerate(problem.fields):
        for offset in np.linspace(-1, 1, 5) if time_order(name, problem.equations) == 1 else ():
            coefficients = field_coefficients(scales, interior, field, offset)
            reaction, inertia = coefficients[:, [0, scales.jet_index("t", 1)], field].mean(axis=0)
            rates.append(-reaction / (inertia or np.inf))
    return max(rates)
