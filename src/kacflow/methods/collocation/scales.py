"""How large each field is, and how fast it varies, as far as the problem's own terms tell."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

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

_MAX_KURTOSIS = 8.0  # the kurtosis past which a function is a few narrow features, and no waves


@dataclass(frozen=True, eq=False)
class CharacteristicScales:
    context: ResidualContext
    shifts: np.ndarray  # of each field
    amplitudes: np.ndarray
    wavenumbers: np.ndarray  # along each coordinate
    revision: int

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([span.length for span in self.context.problem.domain.spans.values()])

    def typical_jets(self, wavenumbers: np.ndarray | None = None) -> np.ndarray:
        """(orders, fields), without the shifts. By default they are those of the longest waves."""
        k = 2.5 / self.lengths if wavenumbers is None else wavenumbers
        return np.outer(
            np.prod(k ** np.array(self.context.orders.indices), axis=1), self.amplitudes
        )

    def constant_jets(self, count: int, offset: float = 0.0) -> np.ndarray:
        """Constant fields, this many amplitudes above their shifts."""
        jets = np.zeros((count, len(self.context.orders), len(self.shifts)))
        jets[:, 0] = self.shifts + offset * self.amplitudes
        return jets

    def row_scales(
        self, collocation: CollocationSystem, latent: np.ndarray, changes: np.ndarray
    ) -> np.ndarray:
        """How much each row changes, if the jets change by these (points or 1, orders, fields)."""
        count, result = count_points(collocation.points), 0.0
        for sign in (-0.7, 0.7):
            linear = collocation.linearise(
                self.constant_jets(count) + sign * self.typical_jets(), latent
            )
            by_pair = np.abs(linear.d_jets) * (
                changes[linear.points] if len(changes) > 1 else changes
            )
            result += linear.sum_by_row(by_pair.sum(axis=(1, 2))) / 2
        return np.asarray(result)

    def coefficients(self, places: PointSet, offset: float = 1.0) -> np.ndarray:
        """(equations, places, orders, fields), about constant fields."""
        problem = self.context.problem
        latent = np.zeros(self.context.latents.size)
        rows = ResidualRows(tuple(map(residual, problem.equations)), [places])
        slopes = (
            CollocationSystem(self.context, [rows])
            .linearise(self.constant_jets(count_points(places), offset), latent)
            .d_jets
        )
        return slopes.reshape(*rows.shape, *slopes.shape[1:])

    def jet_index(self, coordinate: str, order: int) -> int:
        index = tuple(
            order * (name == coordinate) for name in self.context.problem.domain.coordinates
        )
        return self.context.orders.indices.index(index)


def estimate_scales(
    language: ResidualContext, sets: dict[str, ResidualRows], inside: PointSet, revision: int
) -> CharacteristicScales:
    """From one term in each set: the equations, the conditions and the observations, by name."""
    fields = language.problem.fields
    lengths = np.array([span.length for span in language.problem.domain.spans.values()])
    sizes = CharacteristicScales(
        language, np.zeros(len(fields)), np.ones(len(fields)), 2.5 / lengths, revision
    )
    sizes = replace(sizes, shifts=_shifts(sizes, sets))
    sizes = replace(sizes, wavenumbers=_data_wavenumbers(sizes, sets))
    sizes = replace(sizes, amplitudes=_amplitudes(sizes, sets, inside))
    _check_stable(sizes, inside)
    return replace(sizes, wavenumbers=_with_natural_wavenumbers(sizes, inside))


def _linearise_at_shifts(
    sizes: CharacteristicScales, rows: ResidualRows
) -> tuple[np.ndarray, np.ndarray]:
    """The values for fields that are their shifts; and the slopes' sizes (orders, fields)."""
    collocation = CollocationSystem(sizes.context, [rows])
    linear = collocation.linearise(
        sizes.constant_jets(count_points(collocation.points)), np.zeros(sizes.context.latents.size)
    )
    slopes = _typical_coefficients(sizes, np.abs(linear.d_jets), rows.terms)
    return linear.values, slopes * len(linear.d_jets) / len(linear.values)


def _typical_coefficients(
    sizes: CharacteristicScales, coefficients: np.ndarray, terms: Iterable[Expr]
) -> np.ndarray:
    """Their mean over the first axis; or the median, where a radius's 1/x would swamp that."""
    powers = set().union(*(term.atoms(sympy.Pow) for term in terms))
    has_pole = any(power.base == symbol("x") and power.exp.is_negative for power in powers)
    means = coefficients.mean(axis=0)
    medians = np.median(coefficients, axis=0) if has_pole and sizes.revision > 1 else means
    return np.asarray(np.where(medians > 0, medians, means))


def _shifts(sizes: CharacteristicScales, sets: dict[str, ResidualRows]) -> np.ndarray:
    """The mean of the values that are given outright, or else the level that suits the walls."""
    problem, shifts = sizes.context.problem, sizes.shifts.copy()
    for index, field in enumerate(problem.fields):
        own, stated, others = (
            problem.field_function(field),
            list[ResidualRows](),
            list[ResidualRows](),
        )
        for rows in sets.values():
            (term,) = rows.terms
            if quantities(term) & set(map(problem.field_function, problem.fields)) == {own}:
                plain = (
                    derivative_order(term, set(problem.fields)) == 0
                    and partial_derivative(term, own).is_Number
                )
                (stated if plain else others).append(rows)
        if stated:
            given = [
                -_linearise_at_shifts(sizes, rows)[0]
                / float(partial_derivative(rows.terms[0], own))
                for rows in stated
            ]
            shifts[index] = np.nan_to_num(np.mean(list(map(np.mean, given))))
        elif others and problem.domain.steady:
            levels = np.append(0, np.outer(np.geomspace(1e-6, 1e9, 76), [1, -1]))
            few = CollocationSystem(
                sizes.context,
                [
                    replace(r, sides=[select_points(r.sides[0], slice(16))])
                    for r in others
                    if np.ndim(r.target) == 0
                ],
            )
            jets = sizes.constant_jets(count_points(few.points))
            latent = np.zeros(sizes.context.latents.size)
            imbalances = []
            for jets[:, 0, index] in levels:
                imbalances.append(np.abs(few.values(jets, latent)).sum())
            shifts[index] = levels[np.nan_to_num(imbalances, nan=np.inf).argmin()]
    return shifts


def _data_wavenumbers(sizes: CharacteristicScales, sets: dict[str, ResidualRows]) -> np.ndarray:
    """Of the sources, the initial values and the walls' data."""
    domain, result = sizes.context.problem.domain, sizes.wavenumbers.copy()
    for name, rows in sets.items():
        (places,), values = rows.sides, _linearise_at_shifts(sizes, rows)[0]
        if not np.isfinite(values).all():
            if not np.isfinite(
                _linearise_at_shifts(replace(sizes, shifts=sizes.shifts + 0.37), rows)[0]
            ).all():
                raise InputError(f"{name} is not a finite real number everywhere.")
            continue
        spread = values.std()
        if (
            np.ndim(rows.target)
            or spread <= 1e-9 * np.abs(values).max()
            or np.mean(((values - values.mean()) / spread) ** 4) > _MAX_KURTOSIS
        ):
            continue
        for axis, (coordinate, span) in enumerate(domain.spans.items()):
            if np.ptp(places[coordinate]) > 0 and len(np.unique(places[coordinate])) > 2:
                step = 1e-6 * span.length
                moved = _linearise_at_shifts(
                    sizes, replace(rows, sides=[places | {coordinate: places[coordinate] + step}])
                )[0]
                slopes = np.nan_to_num(np.abs(moved - values) / step)
                result[axis] = max(result[axis], np.quantile(slopes, 0.75) / spread)
    return result


def _amplitudes(
    sizes: CharacteristicScales, sets: dict[str, ResidualRows], inside: PointSet
) -> np.ndarray:
    """What it takes to balance the data; or for a field with none, the other fields."""
    unit = sizes.typical_jets(sizes.wavenumbers)
    amplitudes = np.zeros(len(sizes.shifts))
    equations = {equation.source.location for equation in sizes.context.problem.equations}
    # Materials in series conduct as their harmonic mean does.
    leading = np.abs(sizes.coefficients(inside)[:, :, -1]).sum(axis=0)
    contrast = np.nan_to_num(
        np.clip(leading.mean(axis=0) / (np.quantile(leading, 0.2, axis=0) + 1e-300), 1, 1e6)
    )
    for name, rows in sets.items():
        values, slopes = _linearise_at_shifts(sizes, rows)
        own = sizes.typical_jets(_wavenumbers_near(sizes, rows))
        responses = slopes[0] + np.sum(slopes[1:] * own[1:], axis=0) / contrast
        used = np.flatnonzero(slopes.sum(axis=1))
        if len(used) and np.isfinite(values).all():
            field = int(slopes[used[-1]].argmax())
            forcing = (
                np.abs(values).mean()
                if name in equations
                else math.sqrt(values.std() * np.abs(values).max()) + abs(values.mean())
            )
            forcing = max(forcing, _mean_of_peaks(sizes, rows) if sizes.revision > 1 else 0)
            amplitudes[field] = max(amplitudes[field], forcing / responses[field])
    amplitudes[amplitudes < 1e-9 * np.abs(sizes.shifts)] = 0
    for _ in amplitudes:
        coefficients = np.abs(replace(sizes, amplitudes=amplitudes).coefficients(inside)).mean(
            axis=1
        )
        responses = np.sum(coefficients * unit, axis=1)
        driven = responses @ amplitudes
        for field in np.flatnonzero(amplitudes == 0).tolist():
            usable = (responses[:, field] > 0) & (driven > 0)
            amplitudes[field] = min(driven[usable] / responses[usable, field], default=0)
    return np.where(
        amplitudes > 0, amplitudes, np.where(sizes.shifts != 0, np.abs(sizes.shifts), 1)
    )


def _wavenumbers_near(sizes: CharacteristicScales, rows: ResidualRows) -> np.ndarray:
    """A flux through a small hole, such as a well, drives a field over about the hole's size."""
    domain, (places,) = sizes.context.problem.domain, rows.sides
    extent = max(np.ptp(places[axis]) for axis in domain.axes)
    is_small = 0 < extent < 0.02 * max(domain.lengths) and normal(domain.axes[0]).name in places
    if not (is_small and len(domain.axes) > 1 and np.ndim(rows.target) == 0 and sizes.revision > 1):
        return sizes.wavenumbers
    in_space = np.arange(len(sizes.wavenumbers)) < len(domain.axes)
    return np.asarray(np.maximum(sizes.wavenumbers, in_space / (2 * extent)))


def _mean_of_peaks(sizes: CharacteristicScales, rows: ResidualRows) -> float:
    """The most that one narrow pulse or spot adds to the data's mean. Few points ever hit it."""
    problem, (places,) = sizes.context.problem, rows.sides
    means = [0.0]
    for peak in narrow_features(rows.terms[0], problem) if np.ndim(rows.target) == 0 else ():
        free = [name for name in peak.centre if np.ptp(places[name]) > 0]
        there = select_points(places, slice(16))
        there |= {name: np.full(count_points(there), peak.centre[name]) for name in free}
        share = math.prod(min(1, 2 * peak.widths[n] / problem.domain.spans[n].length) for n in free)
        heights = np.abs(_linearise_at_shifts(sizes, replace(rows, sides=[there]))[0])
        means.append(peak.is_peak * share * np.nan_to_num(heights, posinf=0).mean())
    return max(means)


def field_coefficients(
    sizes: CharacteristicScales, places: PointSet, field: int, offset: float = 1.0
) -> np.ndarray:
    """(places, orders, fields) in the equation with the field's rate, or else its highest order."""
    problem = sizes.context.problem
    name = {problem.fields[field]}
    orders = [
        (derivative_order(residual(e), name, "t"), derivative_order(residual(e), name))
        for e in problem.equations
    ]
    return np.asarray(sizes.coefficients(places, offset)[orders.index(max(orders))])


def _check_stable(sizes: CharacteristicScales, inside: PointSet) -> None:
    """Short waves must not grow ever faster."""
    problem = sizes.context.problem
    if len(problem.fields) > 1 or not (in_time := time_order(problem.fields[0], problem.equations)):
        return
    coefficients = field_coefficients(sizes, inside, 0, offset=0)[..., 0]
    for axis in problem.domain.axes:
        if (highest := space_order(problem, problem.fields[0], (axis,))) and highest % 2 == 0:
            damping = (
                coefficients[:, sizes.jet_index(axis, highest)]
                * coefficients[:, sizes.jet_index("t", in_time)]
            )
            if ((-1) ** (highest // 2) * damping < 0).any():
                raise InputError(
                    f"{problem.equations[0].source.location} has no stable solution: the sign of "
                    f"{problem.fields[0]}_{axis * highest} is that of a negative diffusivity or "
                    "stiffness."
                )


def natural_wavenumbers(sizes: CharacteristicScales, inside: PointSet) -> np.ndarray:
    """(coordinates,): of the equations' own waves, whatever the data are."""
    return _with_natural_wavenumbers(replace(sizes, wavenumbers=2.5 / sizes.lengths), inside)


def _with_natural_wavenumbers(sizes: CharacteristicScales, inside: PointSet) -> np.ndarray:
    """The equations' own waves: in space as Helmholtz's are, and in time by their dispersion."""
    problem, result = sizes.context.problem, sizes.wavenumbers.copy()
    indices = np.array(sizes.context.orders.indices)
    for field, name in enumerate(problem.fields):
        coefficients = field_coefficients(sizes, inside, field)
        in_time = time_order(name, problem.equations)
        if not in_time:
            for axis, coordinate in enumerate(problem.domain.axes):
                if space_order(problem, name, (coordinate,)) == 2:
                    reaction, diffusion = coefficients[
                        :, [0, sizes.jet_index(coordinate, 2)], field
                    ].mean(axis=0)
                    if reaction * diffusion > 0:
                        result[axis] = max(result[axis], math.sqrt(reaction / diffusion))
            continue
        rates = _typical_coefficients(sizes, np.abs(coefficients), map(residual, problem.equations))
        rates = rates * sizes.typical_jets(sizes.wavenumbers)
        rates[indices[:, -1] > 0] = 0
        if in_time == 1:  # even derivatives of the field itself only damp it
            rates[indices.sum(axis=1) % 2 == 0, field] = 0
        inertia = (
            np.abs(coefficients[:, sizes.jet_index("t", in_time), field]).mean()
            * sizes.amplitudes[field]
        )
        result[-1] = max(result[-1], (rates.sum() / (inertia or np.inf)) ** (1 / in_time))
    return result


def growth_rate(sizes: CharacteristicScales, inside: PointSet) -> float:
    """The fastest at which a reaction makes a small change grow."""
    problem, rates = sizes.context.problem, [0.0]
    for field, name in enumerate(problem.fields):
        for offset in np.linspace(-1, 1, 5) if time_order(name, problem.equations) == 1 else ():
            reaction, inertia = field_coefficients(sizes, inside, field, offset)[
                :, [0, sizes.jet_index("t", 1)], field
            ].mean(axis=0)
            rates.append(-reaction / (inertia or np.inf))
    return max(rates)
