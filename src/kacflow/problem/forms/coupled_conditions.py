"""The boundary conditions of a coupled system, as its weak form imposes them.

A condition with no derivative is essential. It prescribes a field's value, or ties several fields'
values together, and the test functions then vanish in that direction. Each other direction needs a
natural condition N = 0, which has derivatives. The weak form's boundary term is the inflow F·n, and
in it the normal derivatives are replaced by those that the conditions give.

If a condition states a flux, as `dot(stress, normal) = g` does, no derivative is left. Otherwise
tangential ones may be, and so the solution does not depend on which flux the equation was given.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.forms.flux import Vector, flux_forms
from kacflow.problem.forms.matching import matched_equations, rate_fields
from kacflow.problem.forms.probes import Probes
from kacflow.problem.forms.stated_conditions import StatedConditions, Tie
from kacflow.problem.forms.symbolic_matrices import ROUNDING, solve_by_minors, unit_rows, usual_rank
from kacflow.problem.hidden import moment_fields
from kacflow.problem.language.symbolic import (
    ONE,
    TIME,
    ZERO,
    expand_derivatives,
    names_in,
    normal,
    partial_derivative,
)
from kacflow.problem.language.tensors import inner
from kacflow.problem.problem import Problem


@dataclass(frozen=True, eq=False)
class PieceConditions:
    """What the conditions on one piece of the boundary come to. Fields go by their indices.

    Attributes:
        dirichlet: The prescribed values.
        ties: The other essential conditions.
        inflow: F·n for each field, with the natural conditions in it.
        sets_level: The multipliers to which a constant cannot be added here.
        is_open: The multipliers that push on a direction that is free here.
    """

    dirichlet: dict[int, Expr]
    ties: tuple[Tie, ...]
    inflow: Vector
    sets_level: frozenset[int]
    is_open: frozenset[int]


@lru_cache(maxsize=32)
def coupled_conditions(problem: Problem) -> dict[str, PieceConditions]:
    """Return those of each key of `[boundary]`, but for the axis of symmetry, which has no area.

    Raises:
        InputError: If a piece has too few or too many conditions, or one that cannot be imposed.
    """
    probes, on_axis = Probes(problem), {"x_min"} if problem.domain.has_symmetry_axis else set()
    names = [name for name in problem.boundary if name not in on_axis]
    return {name: _Piece(problem, name, probes).conditions() for name in names}


class _Piece(StatedConditions):
    """Works out the inflows that one piece's conditions give."""

    def __init__(self, problem: Problem, name: str, probes: Probes) -> None:
        super().__init__(problem, name)
        self.probes = probes
        fluxes = [form.flux(problem) for form in flux_forms(problem)]
        self.inflow = [inner(flux, self.normal) for flux in fluxes]
        self.in_fluxes = self._gradients_in(sympy.Tuple(*sum(fluxes, ())))
        self.projector = self._projector()

    def _values(self, rows: list[Vector], width: int) -> np.ndarray:
        """Return a symbolic matrix at the probes, (probes, rows, width)."""
        count = len(self.probes(ONE))
        values = np.reshape(
            [[self.probes(e) for e in row] for row in rows], (len(rows), width, count)
        )
        return np.nan_to_num(values.transpose(2, 0, 1), posinf=0, neginf=0)

    def _projector(self) -> np.ndarray:
        """Return (probes, fields, fields): the projection on the test functions' directions."""
        rows = unit_rows(self._values(self._essential_rows(), len(self.unknowns)))
        projector = np.eye(len(self.unknowns)) - np.linalg.pinv(rows, ROUNDING) @ rows
        return np.where(np.abs(projector) > ROUNDING, projector, 0)

    def _slopes(self, expressions: list[Expr], by: list[Expr]) -> np.ndarray:
        rows = [tuple(partial_derivative(each, part) for part in by) for each in expressions]
        return self._values(rows, len(by))

    def conditions(self) -> PieceConditions:
        """Return the result."""
        count, sets_level, is_open = len(self.unknowns), set(self.pressures), set()
        inflow = self._natural_inflow()
        for index in self.constraints:
            by = [self.unknowns[index]]
            least = ROUNDING * np.abs(self._slopes(self.inflow, by)).max()
            if np.abs(self._slopes(self.natural, by)).max(initial=0) > least / 100:
                sets_level.add(index)
            if np.abs(self.projector @ self._slopes(inflow, by)).max() > least:
                is_open.add(index)
            elif index in self.pressures:
                field = self.problem.fields[index]
                raise self._error(
                    f"gives {field} a value, and its other conditions leave no room for one. Leave "
                    f"it out. If nothing fixes the level of {field}, its mean is zero."
                )
        values = {self.unknowns[index]: value for index, value in self.pressures.items()}
        return PieceConditions(
            self.dirichlet,
            tuple(self.ties),
            tuple(
                expand_derivatives(inflow[i], values) if values else inflow[i] for i in range(count)
            ),
            frozenset(sets_level),
            frozenset(is_open),
        )

    def _natural_inflow(self) -> list[Expr]:
        """Return each field's inflow, once the conditions are known to be as many as are needed."""
        free = [i for i, has in enumerate(self.has_flux) if has and i not in self.dirichlet]
        by = sorted(self.in_fluxes | self._gradients_in(sympy.Tuple(*self.natural)), key=str)
        diffusive = [bool(self._gradients_in(inflow)) for inflow in self.inflow]
        needed = usual_rank(self.projector * diffusive)
        inflow = [ZERO if i in self.dirichlet else each for i, each in enumerate(self.inflow)]
        if self.pressures and usual_rank(self._slopes(self.natural, by)) < needed:
            # The constraint holds on the boundary too, and gives the normal flow's derivative.
            self.natural += [flux_forms(self.problem)[index].source for index in self.pressures]
        elif self._is_plain_slip():
            tied = [index for index in free if index in self.sliding[0]]
            if (
                usual_rank(self._slopes(self.natural, by)) + usual_rank(self.projector[:, tied])
                == needed
            ):
                self.natural += self._projected([self.inflow[i] for i in tied], tied)
        by = sorted({*by, *self._gradients_in(sympy.Tuple(*self.natural))}, key=str)
        fluxes = self.projector @ self._slopes(self.inflow, by)
        stated = self._slopes(self.natural, by)
        self._check_count(usual_rank(stated), needed, [i for i in free if diffusive[i]])
        matches = self._matches(stated, fluxes, free)
        for row, (condition, factor) in matches.items():
            own = self._projected([self.inflow[i] for i in free], free)[free.index(row)]
            inflow[row] = _without(own - self.natural[condition] / factor, by)
        if others := [row for row in free if diffusive[row] and row not in matches]:
            changes = self._eliminated()
            for row in others:
                inflow[row] = self._pruned(self.inflow[row].xreplace(changes), self.inflow[row])
            before = self._slopes(self.inflow, by)
            imposed = self.projector @ (before - self._slopes(inflow, by))
            sizes = np.abs(self.projector) @ np.abs(before).max(axis=2, keepdims=True)
            if usual_rank(imposed * (np.abs(imposed) > ROUNDING * sizes)) < needed:
                raise self._unsuited()
        return inflow

    def _unsuited(self) -> InputError:
        return self._error(
            "has conditions that do not determine the fluxes across it. Give each field its value "
            "or the flux that is in its own equation, as in dot(stress, normal) = 0."
        )

    def _is_plain_slip(self) -> bool:
        """Return whether a normal component is given, of one vector whose flux is written out."""
        if len(self.sliding) != 1 or len(self.ties) > 1:
            return False
        equations = matched_equations(self.problem)
        return all(any(t.held is not None for t in equations[i].terms) for i in self.sliding[0])

    def _projected(self, vector: list[Expr], rows: list[int]) -> list[Expr]:
        """Return a vector on these fields, less its part along the one tie."""
        if len(self.ties) != 1:
            return vector
        weights = tuple(self.ties[0].weights[row] for row in rows)
        along = inner(weights, tuple(vector)) / inner(weights, weights)
        return [part - weight * along for part, weight in zip(vector, weights, strict=True)]

    def _check_count(self, given: int, needed: int, free: list[int]) -> None:
        names = [self.problem.fields[index] for index in free]
        for field, moment in moment_fields(self.problem).items():
            if given != needed and {field, moment} & set(free):
                u = self.problem.fields[field]
                raise self._error(
                    f"needs two conditions for {u}, which has a fourth derivative: one on {u} or "
                    f"dn(laplace({u})), and one on dn({u}) or laplace({u})."
                )
        if given < needed and self.pressures:
            pressure = self.problem.fields[min(self.pressures)]
            raise self._error(
                f"gives {pressure} a value, which leaves the flow along it open. Give that flow "
                f"too, or add {' and '.join(f'dn({name}) = 0' for name in names)}."
            )
        if given < needed:
            stated = names_in(sympy.Tuple(*self._gradients_in(sympy.Tuple(*self.natural))))
            missing = " and ".join([name for name in names if name not in stated] or names)
            raise self._error(
                f"has {needed - given} condition(s) too few, for {missing}. Give a value or a "
                f"flux, as in dn({names[0]}) = 0 or dot(stress, normal)[0] = 0."
            )
        if given > needed:
            raise self._error(
                f"has {given - needed} condition(s) too many. A field takes its value or its flux, "
                "and not both. Where a normal component is given, give only the tangential flux."
            )

    def _matches(
        self, stated: np.ndarray, fluxes: np.ndarray, free: list[int]
    ) -> dict[int, tuple[int, Expr]]:
        """Return, by row, the condition whose gradients are the flux's, and the factor on them."""
        matches, normals = {}, {normal(axis).name for axis in self.problem.domain.axes}

        def names(expression: Expr) -> set[str]:
            slopes = (partial_derivative(expression, q) for q in self._gradients_in(expression))
            return names_in(sympy.Tuple(*slopes)) - normals

        for row in free if len(self.ties) < 2 else ():
            flux = fluxes[:, row]
            for index, condition in enumerate(self.natural):
                slopes = stated[:, index]
                factor = np.sum(slopes * flux) / (np.sum(flux**2) or 1)
                misfit = np.abs(slopes - factor * flux).max(axis=0)
                fits = np.all(
                    misfit <= ROUNDING * np.abs(slopes).max(axis=0) + 1e-15 * np.abs(slopes).max()
                )
                if factor and fits and names(condition) == names(self.inflow[row]):
                    is_unit = abs(abs(factor) - 1) < 1e-13
                    matches[row] = index, ONE * (round(factor) if is_unit else float(factor))
        return matches

    def _eliminated(self) -> dict[Expr, Expr]:
        """Return each gradient, with the normal part that the natural conditions give it."""
        problem, in_fluxes = self.problem, names_in(sympy.Tuple(*self.in_fluxes))
        columns = [i for i, f in enumerate(problem.fields) if f in in_fluxes]
        # A field's gradient is the flux of its hidden Laplacian, and the other way round.
        moments = moment_fields(problem)
        row_of = moments | {moment: field for field, moment in moments.items()}
        columns = [index for index in columns if row_of.get(index, index) not in self.dirichlet]
        rates = {u: v for u, v in rate_fields(problem).items() if v in columns}
        sides = self.natural + self._natural_rates(rates)
        gradients = [problem.gradient(problem.fields[index]) for index in columns]
        rows = [
            tuple(
                inner(tuple(partial_derivative(condition, part) for part in gradient), self.normal)
                for gradient in gradients
            )
            for condition in sides
        ]
        tied = [tuple(tie.weights[index] for index in columns) for tie in self.ties]
        if len(rows) == len(columns) and len(tied) == 1:
            rows = _with_normal_part(rows, tied[0])
        else:
            rows, sides = rows + tied, sides + [ZERO] * len(tied)
        if len(rows) != len(columns) or usual_rank(self._values(rows, len(columns))) < len(columns):
            raise self._unsuited()
        return {
            part: part - component * excess
            for gradient, excess in zip(gradients, solve_by_minors(rows, sides), strict=True)
            for part, component in zip(gradient, self.normal, strict=True)
        }

    def _natural_rates(self, rates: dict[int, int]) -> list[Expr]:
        """Return the time derivatives of the conditions, if a flux has these rates' gradients.

        So dn(u) = 0 serves a wave whose damping is in its flux.
        """
        if not rates:
            return []
        problem, changes = self.problem, dict[Expr, Expr]()
        for field, rate in rates.items():
            parts = (
                (self.unknowns[i], *problem.gradient(problem.fields[i])) for i in (field, rate)
            )
            changes |= {part.diff(TIME): each for part, each in zip(*parts, strict=True)}
        derived = [condition.diff(TIME).xreplace(changes) for condition in self.natural]
        gradients = self._gradients_in(sympy.Tuple(*changes.values()))
        return [
            each
            for each in derived
            if self._gradients_in(each)
            and self._gradients_in(each) <= gradients
            and not names_in(each) & {*problem.time_inputs}
        ]

    def _pruned(self, inflow: Expr, original: Expr) -> Expr:
        """Return the inflow without the gradients that have cancelled in it."""
        cancelled = []
        for field in self.problem.fields:
            by = list(self.problem.gradient(field))
            after, before = np.abs(self._slopes([inflow, original], by)).max(axis=2).T
            if np.quantile(after, 0.9) <= ROUNDING * before.max():
                cancelled += by
        return _without(inflow, cancelled)


def _with_normal_part(rows: list[Vector], tie: Vector) -> list[Vector]:
    """Make the rows regular, where they hold every component of a tangential vector.

    Those rows may stand anywhere among the other fields'.
    """
    columns = [j for j, weight in enumerate(tie) if weight != 0]
    tangential = [i for i, row in enumerate(rows) if any(row[j] != 0 for j in columns)]
    diagonal = dict(zip(tangential, columns, strict=False))
    size = sympy.Add(*(rows[i][j] for i, j in diagonal.items()))
    return [
        tuple(entry + size * tie[diagonal[i]] * w for entry, w in zip(row, tie, strict=True))
        if i in diagonal
        else row
        for i, row in enumerate(rows)
    ]


def _without(expression: Expr, gradients: list[Expr]) -> Expr:
    """Set gradients that have no effect to zero, unless a term is singular there."""
    result = expression.xreplace(dict.fromkeys(gradients, ZERO))
    return expression if result.has(sympy.nan, sympy.zoo) else result
