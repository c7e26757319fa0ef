"""Rows of a least-squares problem: residuals at points, and their derivatives by the jets.

The compiler evaluates one expression at points. This module adds what couples several points:
jumps across interfaces, and reductions such as integrals. Nothing here knows what gives the jets,
so a network and the splines that check its error share it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from sympy import Expr

from kacflow.methods.collocation.compiler import (
    CompiledResidual,
    ResidualEvaluator,
    compile_residual,
    multi_index,
    zero_nonfinite,
)
from kacflow.models.unknowns import Parameterisation, UnknownsLayout
from kacflow.networks.jets import MultiIndex, MultiIndexSet
from kacflow.problem.evaluate import Evaluator, key_of
from kacflow.problem.language.symbolic import At, Called, Maximum, Reduction, base_operand
from kacflow.problem.laws import Law
from kacflow.problem.problem import Problem
from kacflow.spaces.sampling import PointSet, concat_points, count_points

# From a reduction, to the points and weights of its quadrature.
ReductionRule = Callable[[Expr], tuple[PointSet, np.ndarray]]


@dataclass(frozen=True, eq=False)
class ResidualRows:
    """A block with one row, scale·(term - target), for each term and point.

    With two `sides`, the term is its value on the first less that on the second. The scale and the
    target broadcast against (terms, points).
    """

    terms: tuple[Expr, ...]
    sides: list[PointSet]
    scale: Any = 1.0
    target: Any = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        """The number of terms, and of points."""
        return len(self.terms), count_points(self.sides[0])


@dataclass(frozen=True, eq=False)
class Linearisation:
    """The rows' values and their sparse Jacobian, which has an entry for each row and its points.

    Attributes:
        values: (rows,).
        rows: (pairs,), the row of each pair of a row and a point that it depends on.
        points: (pairs,), the index of that point in `CollocationSystem.points`.
        d_jets: (pairs, orders, fields), the row's derivative by the jets at that point.
        d_unknowns: (rows, latent values).
    """

    values: np.ndarray
    rows: np.ndarray
    points: np.ndarray
    d_jets: np.ndarray
    d_unknowns: np.ndarray

    def sum_by_row(self, by_pair: np.ndarray) -> np.ndarray:
        """Sum an array (pairs,) into one of (rows,)."""
        return np.bincount(self.rows, by_pair, len(self.values))


@dataclass(frozen=True, eq=False)
class ResidualContext:
    """What all the rows of one problem share: the layout of the jets and of the unknowns."""

    problem: Problem
    latents: UnknownsLayout
    orders: MultiIndexSet
    quadrature: ReductionRule

    @classmethod
    def of(
        cls, problem: Problem, latents: UnknownsLayout, terms: Iterable[Expr], rule: ReductionRule
    ) -> "ResidualContext":
        """Make a context whose jets hold the gradient, and every derivative in these terms."""
        indices = set(map(tuple, np.eye(len(problem.domain.coordinates), dtype=int).tolist()))
        for term in terms:
            indices |= compile_residual(term, problem).with_limits().multi_indices
        return cls(problem, latents, MultiIndexSet.closure(indices), rule)

    @cached_property
    def _substitutions(self) -> dict[Expr, Expr]:
        return self.latents.substitutions()

    def compile(self, term: Expr, points: PointSet) -> CompiledResidual:
        """Compile a term in the latent values, with limits if it may be evaluated on a pole."""
        residual = compile_residual(term, self.problem, self._substitutions)
        meets_pole = any(
            residual.expression.has(At, Maximum) or np.any(points[name] == position)
            for name, position in residual.poles
        )
        return residual.with_limits() if meets_pole else residual


@dataclass(frozen=True, eq=False)
class _Stencil:
    """The points (rows, points) over which some residuals are summed, for each row."""

    residuals: tuple[CompiledResidual, ...]
    coordinates: PointSet
    weights: np.ndarray | None  # None takes the maximum
    indices: np.ndarray  # into the system's points
    bases: dict[Expr, np.ndarray] = field(default_factory=dict)  # of unknown splines, cached


# A block's stencil for each reduction, innermost first, and last under None that of its terms.
_Stencils = dict[Expr | None, _Stencil]


class CollocationSystem:
    """Blocks of rows, as a function of the jets at `points` and of the latent values.

    Rows are ordered by block, then by term, then by point.
    """

    def __init__(self, context: ResidualContext, blocks: Iterable[ResidualRows]) -> None:
        self.context = context
        self.blocks = list(blocks)
        coordinates = context.problem.domain.coordinates
        self._point_sets: list[PointSet] = [{name: np.zeros(0) for name in coordinates}]
        self._stencils = list(map(self._build_stencils, self.blocks))
        self.points = concat_points(*self._point_sets)

    def _build_stencils(self, block: ResidualRows) -> _Stencils:
        count, first_side = block.shape[1], block.sides[0]
        residuals = tuple(self.context.compile(term, first_side) for term in block.terms)
        sides = {name: np.stack([side[name] for side in block.sides], 1) for name in first_side}
        times = {"t": sides["t"][:, :1]} if "t" in sides else {}
        operands = {r: operand for each in residuals for r, operand in each.reductions.items()}
        stencils: _Stencils = {}
        for reduction, operand in operands.items():
            points, weights = self.context.quadrature(reduction)
            stencils[reduction] = self._add_stencil(
                (operand,),
                points | times,
                None if isinstance(reduction, Maximum) else weights,
                count,
            )
        signs = np.array([1.0, -1.0])[: len(block.sides)]
        return stencils | {None: self._add_stencil(residuals, sides, signs, count)}

    def _add_stencil(
        self,
        residuals: tuple[CompiledResidual, ...],
        points: PointSet,
        weights: np.ndarray | None,
        count: int,
    ) -> _Stencil:
        """Make a stencil for `count` rows, and append its points to the system's."""
        shape = np.broadcast_shapes((count, 1), *map(np.shape, points.values()))
        first = sum(map(count_points, self._point_sets))
        points = {name: np.broadcast_to(values, shape) for name, values in points.items()}
        self._point_sets.append({name: points[name].ravel() for name in self._point_sets[0]})
        indices = first + np.arange(np.prod(shape)).reshape(shape)
        return _Stencil(residuals, points, weights, indices)

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Split an array (rows,) into one of (terms, points) for each block."""
        ends = np.cumsum([np.prod(block.shape) for block in self.blocks])[:-1]
        parts = zip(np.split(values, ends), self.blocks, strict=True)
        return [part.reshape(block.shape) for part, block in parts]

    def values(self, jets: np.ndarray, latent: np.ndarray) -> np.ndarray:
        """Return the rows, for jets (points, orders, fields) and these latent values."""
        parts = (forward.values().ravel() for forward in self._forward_passes(jets, latent))
        return np.concatenate([np.zeros(0), *parts])

    def linearise(self, jets: np.ndarray, latent: np.ndarray) -> Linearisation:
        """Return the rows and their derivatives. A derivative that is not finite is zero."""
        values, d_unknowns, pairs, first = [], [], [], 0
        for forward in self._forward_passes(jets, latent):
            values.append(forward.values().ravel())
            scales = np.broadcast_to(forward.block.scale, forward.block.shape)
            for residual, scale in zip(forward.stencils[None].residuals, scales, strict=True):
                d_unknowns.append(np.zeros((len(scale), len(latent))))
                for points, d_jets in forward.vjp(residual, scale, d_unknowns[-1]):
                    rows = np.repeat(first + np.arange(len(scale)), points.shape[1])
                    pairs.append((rows, points.ravel(), d_jets.reshape(-1, *jets.shape[1:])))
                first += len(scale)
        rows, points, d_jets = map(np.concatenate, zip(*pairs, strict=True))
        return Linearisation(
            np.concatenate(values),
            rows,
            points,
            zero_nonfinite(d_jets),
            zero_nonfinite(np.vstack(d_unknowns)),
        )

    def _forward_passes(self, jets: np.ndarray, latent: np.ndarray) -> Iterator["_ForwardPass"]:
        for block, stencils in zip(self.blocks, self._stencils, strict=True):
            yield _ForwardPass(self.context, block, stencils, jets, latent)


class _ForwardPass:
    """One block, evaluated from its innermost reduction outwards. `vjp` is the reverse pass."""

    def __init__(
        self,
        context: ResidualContext,
        block: ResidualRows,
        stencils: _Stencils,
        jets: np.ndarray,
        latent: np.ndarray,
    ) -> None:
        self.context, self.block, self.stencils = context, block, stencils
        self.jets, self.latent = jets, latent
        self.evaluators = dict[Expr | None, ResidualEvaluator]()
        self.weights = dict[Expr | None, Any]()
        self.laws = dict[tuple[_Stencil, Expr], np.ndarray]()
        known: dict[Any, Any] = {
            name: latent[unknown.offset]
            for name, unknown in context.latents.by_name.items()
            if not unknown.coordinates
        }
        for reduction, stencil in stencils.items():
            evaluate = self.evaluators[reduction] = self._evaluator(stencil, known)
            self.weights[reduction] = stencil.weights
            if reduction is None:
                continue
            operand = np.broadcast_to(evaluate(stencil.residuals[0]), stencil.indices.shape)
            if stencil.weights is None:
                largest = operand.argmax(axis=1)[:, None]
                self.weights[reduction] = np.arange(operand.shape[1]) == largest
            known[reduction] = np.sum(operand * self.weights[reduction], axis=1, keepdims=True)

    def _evaluator(self, stencil: _Stencil, known: dict[Any, Any]) -> ResidualEvaluator:
        """Evaluate on a stencil, with the jets as provider, and any unknown functions."""

        def read_jets(field: int, index: MultiIndex) -> np.ndarray:
            return self.jets[stencil.indices, self.context.orders.indices.index(index), field]

        functions = {
            quantity
            for residual in stencil.residuals
            for quantity in residual.quantities
            if quantity not in residual.derivatives and not isinstance(quantity, Reduction)
        }
        unknowns = {key_of(q): self._linearised(q, stencil)[0] for q in functions}
        values = known | stencil.coordinates | unknowns
        return ResidualEvaluator(
            stencil.residuals, read_jets, values, np, partial(self._law, stencil)
        )

    def _law(self, stencil: _Stencil, call: Law, argument: np.ndarray) -> np.ndarray:
        """Evaluate an unknown function of a field, and keep its Jacobian for `vjp`."""
        unknown, shape = self._unknown(call), stencil.indices.shape
        x = np.broadcast_to(argument, shape).ravel()
        values, jacobian = unknown.linearise_law(self.latent[unknown.indices], x, call.order)
        self.laws[stencil, call] = jacobian.reshape(*shape, -1)
        return values.reshape(shape)

    def _unknown(self, quantity: Expr) -> Parameterisation:
        called = quantity.args[0] if isinstance(quantity, Called | Law) else quantity
        return self.context.latents.by_name[base_operand(called).name]

    def _linearised(self, quantity: Expr, stencil: _Stencil) -> tuple[np.ndarray, np.ndarray]:
        """Return an unknown function's derivative (rows, points), and its Jacobian."""
        unknown, shape = self._unknown(quantity), stencil.indices.shape
        coefficients = self.latent[unknown.indices]
        if quantity not in stencil.bases:
            if isinstance(quantity, Called):
                called, *arguments = quantity.args
            else:
                called, arguments = quantity, list(base_operand(quantity).args)
            evaluate = Evaluator(stencil.coordinates)
            at = [np.broadcast_to(evaluate(argument), shape).ravel() for argument in arguments]
            orders = multi_index(called, unknown.coordinates)
            values, jacobian = unknown.linearise(coefficients, at, orders)
            if unknown.network:  # its Jacobian changes with its weights
                return values.reshape(shape), jacobian.reshape(*shape, -1)
            stencil.bases[quantity] = jacobian.reshape(*shape, -1)
        return stencil.bases[quantity] @ coefficients, stencil.bases[quantity]

    def values(self) -> np.ndarray:
        """Return the block's rows, (terms, points)."""
        evaluate, stencil = self.evaluators[None], self.stencils[None]
        with np.errstate(all="ignore"):
            sums = [
                np.sum(np.broadcast_to(evaluate(r), stencil.indices.shape) * stencil.weights, 1)
                for r in stencil.residuals
            ]
            return np.asarray(self.block.scale * (np.array(sums) - self.block.target))

    def vjp(
        self, term: CompiledResidual, scale: np.ndarray, d_unknowns: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the point indices of each stencil that a term uses, and the derivatives there.

        Those are (rows, points, orders, fields). The derivatives by the latent values are added to
        `d_unknowns`.
        """
        adjoints: dict[Expr | None, Any] = defaultdict(float, {None: scale})
        for reduction, stencil in reversed(self.stencils.items()):
            if reduction not in adjoints:
                continue
            d_jets = np.zeros((*stencil.indices.shape, *self.jets.shape[1:]))
            residual = term if reduction is None else stencil.residuals[0]
            for quantity, slope in self.evaluators[reduction].linearise(residual).items():
                with np.errstate(all="ignore"):
                    adjoint = adjoints[reduction][:, None] * self.weights[reduction] * slope
                if quantity in residual.derivatives:
                    field, index = residual.derivatives[quantity]
                    d_jets[..., self.context.orders.indices.index(index), field] = adjoint
                elif isinstance(quantity, Reduction):
                    adjoints[quantity] = adjoints[quantity] + adjoint.sum(axis=1)
                elif quantity.is_Symbol:
                    d_unknowns[:, self._unknown(quantity).offset] += adjoint.sum(axis=1)
                else:
                    if (jacobian := self.laws.get((stencil, quantity))) is None:
                        jacobian = self._linearised(quantity, stencil)[1]
                    indices = self._unknown(quantity).indices
                    d_unknowns[:, indices] += np.einsum("rq,rqc->rc", adjoint, jacobian)
            yield stencil.indices, d_jets
