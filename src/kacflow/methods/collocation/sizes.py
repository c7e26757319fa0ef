"""How large each field is, and how fast it varies, as far as the problem's own terms tell."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation.narrow import narrow_features
from kacflow.methods.collocation.rows import Collocation, Language, Rows
from kacflow.problem.initial import time_order
from kacflow.problem.strong import residual, space_order
from kacflow.problem.symbolic import normal, order, partial, quantities, symbol
from kacflow.space.places import Places, chosen, count_of

_PEAKED = 8.0  # the kurtosis past which a function is a few narrow features, and no waves


@dataclass(frozen=True, eq=False)
class Sizes:
    language: Language
    shifts: np.ndarray  # of each field
    amplitudes: np.ndarray
    wavenumbers: np.ndarray  # along each coordinate
    revision: int

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([span.length for span in self.language.problem.domain.spans.values()])

    def typical_jets(self, wavenumbers: np.ndarray | None = None) -> np.ndarray:
        """(orders, fields), without the shifts. By default they are those of the longest waves."""
        k = 2.5 / self.lengths if wavenumbers is None else wavenumbers
        return np.outer(
            np.prod(k ** np.array(self.language.orders.indices), axis=1), self.amplitudes
        )

    def level_jets(self, count: int, offset: float = 0.0) -> np.ndarray:
        """Constant fields, this many amplitudes above their shifts."""
        jets = np.zeros((count, len(self.language.orders), len(self.shifts)))
        jets[:, 0] = self.shifts + offset * self.amplitudes
        return jets

    def of_rows(
        self, collocation: Collocation, latent: np.ndarray, changes: np.ndarray
    ) -> np.ndarray:
        """How much each row changes, if the jets change by these (points or 1, orders, fields)."""
        count, result = count_of(collocation.places), 0.0
        for sign in (-0.7, 0.7):
            linear = collocation.linearised(
                self.level_jets(count) + sign * self.typical_jets(), latent
            )
            by_pair = np.abs(linear.slopes) * (
                changes[linear.points] if len(changes) > 1 else changes
            )
            result += linear.summed(by_pair.sum(axis=(1, 2))) / 2
        return np.asarray(result)

    def coefficients(self, places: Places, offset: float = 1.0) -> np.ndarray:
        """(equations, places, orders, fields), about constant fields."""
        problem = self.language.problem
        latent = np.zeros(self.language.latents.count)
        rows = Rows(tuple(map(residual, problem.equations)), [places])
        slopes = (
            Collocation(self.language, [rows])
            .linearised(self.level_jets(count_of(places), offset), latent)
            .slopes
        )
        return slopes.reshape(*rows.shape, *slopes.shape[1:])

    def slot(self, coordinate: str, order: int) -> int:
        index = tuple(
            order * (name == coordinate) for name in self.language.problem.domain.coordinates
        )
        return self.language.orders.indices.index(index)


def measure_sizes(
    language: Language, sets: dict[str, Rows], inside: Places, revision: int
) -> Sizes:
    """From one term in each set: the equations, the conditions and the observations, by name."""
    fields = language.problem.fields
    lengths = np.array([span.length for span in language.problem.domain.spans.values()])
    sizes = Sizes(language, np.zeros(len(fields)), np.ones(len(fields)), 2.5 / lengths, revision)
    sizes = replace(sizes, shifts=_shifts(sizes, sets))
    sizes = replace(sizes, wavenumbers=_data_wavenumbers(sizes, sets))
    sizes = replace(sizes, amplitudes=_amplitudes(sizes, sets, inside))
    _check_stable(sizes, inside)
    return replace(sizes, wavenumbers=_with_free_waves(sizes, inside))


def _at_level(sizes: Sizes, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The values for fields that are their shifts; and the slopes' sizes (orders, fields)."""
    collocation = Collocation(sizes.language, [rows])
    linear = collocation.linearised(
        sizes.level_jets(count_of(collocation.places)), np.zeros(sizes.language.latents.count)
    )
    slopes = _typical(sizes, np.abs(linear.slopes), rows.terms)
    return linear.values, slopes * len(linear.slopes) / len(linear.values)


def _typical(sizes: Sizes, coefficients: np.ndarray, terms: Iterable[Expr]) -> np.ndarray:
    """Their mean over the first axis; or the median, where a radius's 1/x would swamp that."""
    powers = set().union(*(term.atoms(sympy.Pow) for term in terms))
    has_pole = any(power.base == symbol("x") and power.exp.is_negative for power in powers)
    means = coefficients.mean(axis=0)
    medians = np.median(coefficients, axis=0) if has_pole and sizes.revision > 1 else means
    return np.asarray(np.where(medians > 0, medians, means))


def _shifts(sizes: Sizes, sets: dict[str, Rows]) -> np.ndarray:
    """The mean of the values that are given outright, or else the level that suits the walls."""
    problem, shifts = sizes.language.problem, sizes.shifts.copy()
    for index, field in enumerate(problem.fields):
        own, stated, others = problem.unknown(field), list[Rows](), list[Rows]()
        for rows in sets.values():
            (term,) = rows.terms
            if quantities(term) & set(map(problem.unknown, problem.fields)) == {own}:
                plain = order(term, set(problem.fields)) == 0 and partial(term, own).is_Number
                (stated if plain else others).append(rows)
        if stated:
            given = [
                -_at_level(sizes, rows)[0] / float(partial(rows.terms[0], own)) for rows in stated
            ]
            shifts[index] = np.nan_to_num(np.mean(list(map(np.mean, given))))
        elif others and problem.domain.steady:
            levels = np.append(0, np.outer(np.geomspace(1e-6, 1e9, 76), [1, -1]))
            few = Collocation(
                sizes.language,
                [
                    replace(r, sides=[chosen(r.sides[0], slice(16))])
                    for r in others
                    if np.ndim(r.target) == 0
                ],
            )
            jets = sizes.level_jets(count_of(few.places))
            latent = np.zeros(sizes.language.latents.count)
            imbalances = []
            for jets[:, 0, index] in levels:
                imbalances.append(np.abs(few.values(jets, latent)).sum())
            shifts[index] = levels[np.nan_to_num(imbalances, nan=np.inf).argmin()]
    return shifts


def _data_wavenumbers(sizes: Sizes, sets: dict[str, Rows]) -> np.ndarray:
    """Of the sources, the initial values and the walls' data."""
    domain, result = sizes.language.problem.domain, sizes.wavenumbers.copy()
    for name, rows in sets.items():
        (places,), values = rows.sides, _at_level(sizes, rows)[0]
        if not np.isfinite(values).all():
            if not np.isfinite(
                _at_level(replace(sizes, shifts=sizes.shifts + 0.37), rows)[0]
            ).all():
                raise InputError(f"{name} is not a finite real number everywhere.")
            continue
        spread = values.std()
        if (
            np.ndim(rows.target)
            or spread <= 1e-9 * np.abs(values).max()
            or np.mean(((values - values.mean()) / spread) ** 4) > _PEAKED
        ):
            continue
        for axis, (coordinate, span) in enumerate(domain.spans.items()):
            if np.ptp(places[coordinate]) > 0 and len(np.unique(places[coordinate])) > 2:
                step = 1e-6 * span.length
                moved = _at_level(
                    sizes, replace(rows, sides=[places | {coordinate: places[coordinate] + step}])
                )[0]
                slopes = np.nan_to_num(np.abs(moved - values) / step)
                result[axis] = max(result[axis], np.quantile(slopes, 0.75) / spread)
    return result


def _amplitudes(sizes: Sizes, sets: dict[str, Rows], inside: Places) -> np.ndarray:
    """What it takes to balance the data; or for a field with none, the other fields."""
    unit = sizes.typical_jets(sizes.wavenumbers)
    amplitudes = np.zeros(len(sizes.shifts))
    equations = {equation.source.place for equation in sizes.language.problem.equations}
    # Materials in series conduct as their harmonic mean does.
    leading = np.abs(sizes.coefficients(inside)[:, :, -1]).sum(axis=0)
    contrast = np.nan_to_num(
        np.clip(leading.mean(axis=0) / (np.quantile(leading, 0.2, axis=0) + 1e-300), 1, 1e6)
    )
    for name, rows in sets.items():
        values, slopes = _at_level(sizes, rows)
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


def _wavenumbers_near(sizes: Sizes, rows: Rows) -> np.ndarray:
    """A flux through a small hole, such as a well, drives a field over about the hole's size."""
    domain, (places,) = sizes.language.problem.domain, rows.sides
    extent = max(np.ptp(places[axis]) for axis in domain.axes)
    is_small = 0 < extent < 0.02 * max(domain.lengths) and normal(domain.axes[0]).name in places
    if not (is_small and len(domain.axes) > 1 and np.ndim(rows.target) == 0 and sizes.revision > 1):
        return sizes.wavenumbers
    in_space = np.arange(len(sizes.wavenumbers)) < len(domain.axes)
    return np.asarray(np.maximum(sizes.wavenumbers, in_space / (2 * extent)))


def _mean_of_peaks(sizes: Sizes, rows: Rows) -> float:
    """The most that one narrow pulse or spot adds to the data's mean. Few points ever hit it."""
    problem, (places,) = sizes.language.problem, rows.sides
    means = [0.0]
    for peak in narrow_features(rows.terms[0], problem) if np.ndim(rows.target) == 0 else ():
        free = [name for name in peak.centre if np.ptp(places[name]) > 0]
        there = chosen(places, slice(16))
        there |= {name: np.full(count_of(there), peak.centre[name]) for name in free}
        share = math.prod(min(1, 2 * peak.widths[n] / problem.domain.spans[n].length) for n in free)
        heights = np.abs(_at_level(sizes, replace(rows, sides=[there]))[0])
        means.append(peak.is_peak * share * np.nan_to_num(heights, posinf=0).mean())
    return max(means)


def own_coefficients(sizes: Sizes, places: Places, field: int, offset: float = 1.0) -> np.ndarray:
    """(places, orders, fields) in the equation with the field's rate, or else its highest order."""
    problem = sizes.language.problem
    name = {problem.fields[field]}
    orders = [(order(residual(e), name, "t"), order(residual(e), name)) for e in problem.equations]
    return np.asarray(sizes.coefficients(places, offset)[orders.index(max(orders))])


def _check_stable(sizes: Sizes, inside: Places) -> None:
    """Short waves must not grow ever faster."""
    problem = sizes.language.problem
    if len(problem.fields) > 1 or not (in_time := time_order(problem.fields[0], problem.equations)):
        return
    coefficients = own_coefficients(sizes, inside, 0, offset=0)[..., 0]
    for axis in problem.domain.axes:
        if (highest := space_order(problem, problem.fields[0], (axis,))) and highest % 2 == 0:
            damping = (
                coefficients[:, sizes.slot(axis, highest)]
                * coefficients[:, sizes.slot("t", in_time)]
            )
            if ((-1) ** (highest // 2) * damping < 0).any():
                raise InputError(
                    f"{problem.equations[0].source.place} has no stable solution: the sign of "
                    f"{problem.fields[0]}_{axis * highest} is that of a negative diffusivity or "
                    "stiffness."
                )


def free_wavenumbers(sizes: Sizes, inside: Places) -> np.ndarray:
    """(coordinates,): of the equations' own waves, whatever the data are."""
    return _with_free_waves(replace(sizes, wavenumbers=2.5 / sizes.lengths), inside)


def _with_free_waves(sizes: Sizes, inside: Places) -> np.ndarray:
    """The equations' own waves: in space as Helmholtz's are, and in time by their dispersion."""
    problem, result = sizes.language.problem, sizes.wavenumbers.copy()
    indices = np.array(sizes.language.orders.indices)
    for field, name in enumerate(problem.fields):
        coefficients = own_coefficients(sizes, inside, field)
        in_time = time_order(name, problem.equations)
        if not in_time:
            for axis, coordinate in enumerate(problem.domain.axes):
                if space_order(problem, name, (coordinate,)) == 2:
                    reaction, diffusion = coefficients[
                        :, [0, sizes.slot(coordinate, 2)], field
                    ].mean(axis=0)
                    if reaction * diffusion > 0:
                        result[axis] = max(result[axis], math.sqrt(reaction / diffusion))
            continue
        rates = _typical(sizes, np.abs(coefficients), map(residual, problem.equations))
        rates = rates * sizes.typical_jets(sizes.wavenumbers)
        rates[indices[:, -1] > 0] = 0
        if in_time == 1:  # even derivatives of the field itself only damp it
            rates[indices.sum(axis=1) % 2 == 0, field] = 0
        inertia = (
            np.abs(coefficients[:, sizes.slot("t", in_time), field]).mean()
            * sizes.amplitudes[field]
        )
        result[-1] = max(result[-1], (rates.sum() / (inertia or np.inf)) ** (1 / in_time))
    return result


def growth_rate(sizes: Sizes, inside: Places) -> float:
    """The fastest at which a reaction makes a small change grow."""
    problem, rates = sizes.language.problem, [0.0]
    for field, name in enumerate(problem.fields):
        for offset in np.linspace(-1, 1, 5) if time_order(name, problem.equations) == 1 else ():
            reaction, inertia = own_coefficients(sizes, inside, field, offset)[
                :, [0, sizes.slot("t", 1)], field
            ].mean(axis=0)
            rates.append(-reaction / (inertia or np.inf))
    return max(rates)
