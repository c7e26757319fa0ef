"""A connected body of the mesh, and the linearised terms on it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import sympy
from sympy import Derivative, Expr

from kacflow.defaults import solvers as defaults
from kacflow.geometry.mesh_checks import describe_point
from kacflow.problem.evaluate import key_of
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.language.symbolic import (
    TIME,
    Larger,
    expand_derivatives,
    level_sets_in,
    names_in,
    normal,
    partial_derivative,
    quantities,
)
from kacflow.problem.laws import Law
from kacflow.problem.problem import Problem
from kacflow.solvers.free_motions.kernel import Rows
from kacflow.spaces.distributions import sample_scalars
from kacflow.spaces.elements import ElementEvaluator, FiniteElements
from kacflow.spaces.quadrature import Quadrature

# By order in time, what multiplies each field's value (0) or derivative along an axis (from 1).
Linearisation = dict[int, dict[tuple[int, int], Expr]]


class UndecidedError(Exception):
    """A term has no finite value at any state that was tried."""


@dataclass(frozen=True, eq=False)
class Body:
    """Cells that facets join.

    Attributes:
        has_cell: A mask of the mesh's cells.
        is_uniform: Whether terms are linearised about uniform fields only, and not about any.
    """

    problem: Problem
    elements: FiniteElements
    has_cell: np.ndarray
    is_uniform: bool = False

    @cached_property
    def _bounds(self) -> np.ndarray:
        low, high = (corner[self.has_cell] for corner in self.elements.mesh.cell_bounds)
        return np.array([low.min(axis=0), high.max(axis=0)])

    @property
    def centre(self) -> np.ndarray:
        """The middle of the body's box, (axes,)."""
        return np.asarray(self._bounds.mean(axis=0))

    @property
    def size(self) -> float:
        """The longest side of the body's box."""
        return float(np.ptp(self._bounds, axis=0).max())

    def describe(self) -> str:
        """Return the words that tell it from the others, which follow "the body"."""
        regions, place = self.elements.mesh.regions, f"at {describe_point(self.centre)}"
        names = [name for name, cells in regions.items() if self.has_cell[cells].any()]
        return f"'{min(names, key=lambda name: len(regions[name]))}', {place}," if names else place

    def rows(self, term: Expr, rule: Quadrature) -> Iterator[Rows]:
        """Yield a term's rows, at those of a rule's points that are on this body.

        A motion may vary in time as it likes, so each order in time has rows of its own.
        """
        rule = rule[self.has_cell[rule.cells]]
        for part in (term, *_switch_levels(term, self.problem)) if len(rule.cells) else ():
            for coefficients in linearise(part, self.problem).values():
                if (rows := self._rows(coefficients, rule)).values.size:
                    yield rows

    def _rows(self, coefficients: dict[tuple[int, int], Expr], rule: Quadrature) -> Rows:
        axes, everything = self.problem.domain.axes, sympy.Tuple(*coefficients.values())
        state = _generic_state(self.problem, everything, rule.weights.size)
        if self.is_uniform:
            state |= {key: 0 * each for key, each in state.items() if isinstance(key, Derivative)}
        offsets = (np.hstack([rule.columns[axis] for axis in axes]) - self.centre) / self.size
        affine = np.c_[np.ones(len(offsets)), offsets]
        calls = set().union(*(each.atoms(Law) for each in coefficients.values()))
        laws: dict[Any, Any] = {call: state[call.unknown] for call in calls}

        def apply(changes: dict[str, np.ndarray]) -> np.ndarray:
            evaluate = ElementEvaluator(self.elements, rule, laws | state | changes, {})
            result = np.zeros((2, len(affine), len(self.problem.fields), affine.shape[1]))
            for (field, axis), coefficient in coefficients.items():
                jets = np.eye(1 + len(axes))[axis] / self.size if axis else affine
                result[0, :, field] += evaluate(coefficient) * jets
                result[1, :, field] += np.abs(evaluate(coefficient)) * (np.abs(jets) if axis else 1)
            return result

        used = [normal(axis).name for axis in axes if everything.has(normal(axis))]
        with np.errstate(all="ignore"):
            values, sizes = apply({})
            tilts = _normal_errors(rule) if used else np.ones((1, 1))
            tilted = ({name: rule.columns[name] + tilts} for name in used)
            errors = np.reshape([apply(each)[0] - values for each in tilted], (-1, *values.shape))
            # A component of the normal that is only rounding must not set a row's scale.
            sizes += np.abs(errors).sum(axis=0) / tilts[..., None]
        largest = sizes.max(axis=(1, 2))
        if not np.isfinite(largest).any():
            raise UndecidedError
        kept = np.isfinite(largest) & (largest > defaults.FREE_MOTION_UNDERFLOW)
        return Rows(values[kept], sizes[kept], errors[:, kept])


def bodies_of(problem: Problem, elements: FiniteElements) -> list[Body]:
    """Return the separate bodies. A periodic domain counts as one, since its sides may join any."""
    labels = elements.mesh.bodies * (not problem.domain.periodic)
    return [Body(problem, elements, labels == label) for label in np.unique(labels)]


@lru_cache(maxsize=256)
def linearise(term: Expr, problem: Problem) -> Linearisation:
    """Return a term's coefficients, apart from those of derivatives that no affine field has."""
    fields = list(map(problem.field_function, problem.fields))
    expanded = expand_derivatives(term)
    result: Linearisation = {}
    for quantity in sorted(quantities(expanded), key=str):
        is_derivative = isinstance(quantity, Derivative)
        operand, along = (quantity.expr, quantity.variables) if is_derivative else (quantity, ())
        across = [1 + problem.domain.axes.index(axis.name) for axis in along if axis != TIME]
        if operand in fields and len(across) < 2:
            coefficients = result.setdefault(len(along) - len(across), {})
            key = fields.index(operand), sum(across)
            coefficients[key] = partial_derivative(expanded, quantity)
    return result


def _switch_levels(term: Expr, problem: Problem) -> list[Expr]:
    """Return where the fields switch a term. A motion that reaches a switch is not free."""
    levels = level_sets_in(term) | {part.args[0] - part.args[1] for part in term.atoms(Larger)}
    return sorted((level for level in levels if names_in(level) & set(problem.fields)), key=str)


def _generic_state(problem: Problem, terms: Expr, count: int) -> dict[str | Expr, np.ndarray]:
    """Return values, each (count or 1, 1), for all but position, with nothing special about them.

    The fields take every sign and size. So a motion is free only if it is free at any state.
    """
    rng, time = np.random.default_rng(0), problem.domain.time
    state: dict[str | Expr, np.ndarray] = {"t": rng.uniform(time.low, time.high, (count, 1))}
    for name, declared in problem.random.items():
        if isinstance(declared.family, Uniform | Normal) and not declared.axes:
            state[name] = sample_scalars(declared.family, 1, rng)[:, None]
    others = [*problem.random, *problem.unknowns, *map(key_of, sorted(quantities(terms), key=str))]
    for key in others:
        if key not in state:
            magnitudes = 10 ** rng.normal(0, defaults.FREE_MOTION_DECADES, (count, 1))
            state[key] = magnitudes * rng.choice([1, 1, 1, -1], (count, 1))
    return state


def _normal_errors(rule: Quadrature) -> np.ndarray:
    """Return (points, 1): how far each normal may be from the true surface's, in radians."""
    normals = np.stack([rule.points[normal(axis).name] for axis in rule.axes], axis=-1)
    turns = np.linalg.norm(np.ptp(normals, axis=1), axis=-1)
    errors = np.clip(defaults.NORMAL_ERROR_FACTOR * turns**2, *defaults.NORMAL_ERROR_RANGE)
    return np.asarray(errors.repeat(normals.shape[1])[:, None])
