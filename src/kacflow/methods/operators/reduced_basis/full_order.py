"""The equations on the whole mesh as weighted sums of fixed arrays, and their projection."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from sympy import Expr

from kacflow.defaults import reduced_basis as defaults
from kacflow.inputs.batch import Inputs
from kacflow.methods.operators.reduced_basis.interpolation import Samples, Site, interpolate
from kacflow.methods.operators.reduced_basis.task import BasisTask
from kacflow.models.galerkin.formulas import Formula
from kacflow.models.galerkin.system import Coefficient, Expansion, GalerkinSystem, weights_of
from kacflow.numerics.pod import pod_modes, truncation_errors
from kacflow.problem.forms.weak import contact_region
from kacflow.problem.language.symbolic import ONE, names_in
from kacflow.solvers.fem.affine import separate
from kacflow.solvers.fem.projectable import ProjectedTerm, products, projected_terms
from kacflow.solvers.fem.terms import JacobianTerm

# A sum is taken to be zero below this fraction of its parts, as h·(T - 25) is at T = 25.
_CANCELLATION = 1e-11


@dataclass(frozen=True, eq=False)
class _Piece:
    """weight·mixed·factor at a site. Its `target` is the term, or the unknowns, that it is for."""

    site: Site
    weight: Expr
    mixed: Expr
    factor: Expr
    target: Any


@dataclass(frozen=True, eq=False)
class FullSum:
    """Σ weight·array, where the arrays are vectors, or the entries of sparse matrices."""

    coefficients: tuple[Coefficient, ...]
    arrays: list[np.ndarray]

    def weights(self, known: dict[str, np.ndarray]) -> np.ndarray:
        """Return (Q, S) for S sets of values, if no weight depends on a field."""
        weights = weights_of(self.coefficients, known, None, np)
        return np.broadcast_to(weights, (len(weights), len(known["t"])))

    def combined(self, weights: Iterable[float]) -> Any:
        """Return the sum with these weights, which is 0 if it has no terms."""
        return sum(weight * array for weight, array in zip(weights, self.arrays, strict=True))


@dataclass(frozen=True, eq=False)
class FullOrderModel:
    """A task's equations. Time is encoded, and they act on vectors, so offsets are in the load.

    Attributes:
        initial_draws: The inputs whose initial values give the initial shapes, if not the task's.
        max_initial_shapes: The most of those.
    """

    task: BasisTask
    initial_draws: Inputs | None = None
    max_initial_shapes: int = defaults.MAX_INITIAL_MODES

    @cached_property
    def lifts(self) -> FullSum:
        """The prescribed values, as vectors that are zero at every other unknown."""
        task, dofs, pieces = self.task, self.task.dofs, []
        owners = np.full(dofs.size, -1)
        for index, (nodes, field, _) in enumerate(dofs.dirichlet):
            owners[nodes * dofs.field_count + field] = index  # at a corner the last one wins
        for index, (nodes, field, value) in enumerate(dofs.dirichlet):
            is_own = owners[nodes * dofs.field_count + field] == index
            normals = {name: each[is_own] for name, each in dofs.dirichlet_normals[index].items()}
            site = Site.of_nodes(task, nodes[is_own], normals)
            unknowns = nodes[is_own] * dofs.field_count + field
            split = products(value - task.scales.shifts[field], task.problem)
            pieces += [_Piece(site, *key, factor, unknowns) for key, factor in split.items()]

        def assemble(parts: list[tuple[Any, np.ndarray]]) -> np.ndarray:
            vectors = (np.bincount(at, values[:, 0], dofs.size) for at, values in parts)
            return np.asarray(sum(vectors) / task.units)

        return self._sum(pieces, assemble, Samples.of_inputs(task), may_cancel=True)

    @cached_property
    def _initial_formulas(self) -> FullSum | None:
        """The initial values as a sum, or None if they must be read from the channels."""
        task, problem = self.task, self.task.problem
        vectors: dict[Expr, Any] = defaultdict(lambda: np.zeros(task.dofs.size))
        for index, field in enumerate(() if problem.domain.steady else problem.fields):
            if task.is_algebraic[index]:  # the other fields' initial values determine it
                continue
            factors = separate(problem.initial[field] - task.scales.shifts[index], problem)
            if factors is None or field in problem.random:
                return None
            for weight, factor in factors.items():
                values = task.solver.discretisation.project(factor, {}, task.shape)
                vectors[weight][index :: len(problem.fields)] = np.broadcast_to(
                    values, (1, *task.shape)
                ).ravel()
        kept = {weight: vector / task.units for weight, vector in vectors.items() if vector.any()}
        return FullSum(tuple(Coefficient.uniform(Formula.of(w)) for w in kept), list(kept.values()))

    @property
    def reads_channels(self) -> bool:
        """Whether the initial fields are inputs."""
        return self._initial_formulas is None

    @cached_property
    def _channel_weights(self) -> np.ndarray:
        return self.task.node_weights.repeat(self.task.scales.num_fields)

    @cached_property
    def initial_shapes(self) -> np.ndarray:
        """The vectors (I, unknowns) of which each initial value is a combination."""
        task = self.task
        if (formulas := self._initial_formulas) is not None:
            return np.reshape(formulas.arrays, (-1, task.dofs.size))
        roots = np.sqrt(self._channel_weights)
        initial = (self.initial_draws or task.draws).initial(task.shape)
        samples = task.vectors(initial) * roots * ~task.is_algebraic
        modes, _ = pod_modes(samples, self.max_initial_shapes)
        allowed = task.snapshot_rtol / defaults.SNAPSHOT_MARGIN
        allowed *= np.min(task.variations / task.units[: len(task.variations)])
        return np.asarray(modes[: 1 + np.sum(truncation_errors(samples, modes) > allowed)] / roots)

    def start(self, inputs: Inputs) -> np.ndarray:
        """Return the coefficients (I, N) of the initial shapes."""
        task = self.task
        if (formulas := self._initial_formulas) is not None:
            values = task.values(inputs).at(np.zeros(inputs.count))
            return formulas.weights(values)
        vectors = task.vectors(inputs.initial(task.shape))
        return np.asarray(self.initial_shapes * self._channel_weights @ vectors.T)

    def shapes(self, modes: np.ndarray) -> np.ndarray:
        """Return these modes, then the lifts, then the initial shapes, (R, unknowns)."""
        return np.vstack([modes, *self.lifts.arrays, self.initial_shapes])

    @cached_property
    def linear_sums(self) -> tuple[FullSum, ...]:
        """The stiffness, the mass and the load, if no coefficient depends on a field."""
        return tuple(self._sums(Samples.of_inputs(self.task), lambda array: array))

    def project(
        self, test: np.ndarray, shapes: np.ndarray, samples: Samples | None = None
    ) -> GalerkinSystem:
        """Return the equations for states in the `shapes`, tested against these vectors.

        Coefficients that depend on the fields are interpolated to hold the `samples`.
        """
        task = self.task
        left, right = test * task.units, np.ascontiguousarray((shapes * task.units).T)

        def projected(array: np.ndarray) -> np.ndarray:
            if array.ndim == 1:
                return np.asarray(left @ array[:, None])
            return np.asarray(left @ (task.dofs.pattern.matrix(array) @ right))

        if samples is None:
            sums = [
                replace(each, arrays=list(map(projected, each.arrays))) for each in self.linear_sums
            ]
        else:  # there are too many matrices to keep
            sums = self._sums(samples, projected)
        parts = [
            Expansion(each.coefficients, np.reshape(each.arrays, (-1, len(test), columns)))
            for each, columns in zip(sums, (len(shapes), len(shapes), 1), strict=True)
        ]
        initial = self._initial_formulas.coefficients if self._initial_formulas else ()
        return GalerkinSystem(parts[0], parts[1], parts[2], self.lifts.coefficients, initial)

    def _sums(self, samples: Samples, finish: Callable[[np.ndarray], np.ndarray]) -> list[FullSum]:
        """Return the stiffness, the mass and the load, with `finish` applied to each array."""
        task, dofs = self.task, self.task.dofs
        sites = {region: Site.of_region(task, region) for region in dofs.quadratures}
        stiffness, mass, load = (list[_Piece]() for _ in range(3))
        for term in self._terms():
            part = term.integrand
            piece = partial(_Piece, sites[part.region], term.weight, term.mixed)
            if term.trial is None:
                load.append(piece(part.value, part))
            elif (derivative := JacobianTerm(part, *term.trial, part.value)).wrt_rate:
                mass.append(piece(part.value / task.scales.duration, derivative))
            else:
                stiffness.append(piece(part.value, derivative))
        sums = [
            self._sum(each, dofs.scatter.entries, samples, False, finish)
            for each in (stiffness, mass)
        ]
        return [
            *sums,
            self._sum(load, lambda parts: dofs.integrate(parts, 1)[0], samples, True, finish),
        ]

    def _terms(self) -> Iterator[ProjectedTerm]:
        """Yield the terms, and the loads that they make of the fields' offsets."""
        problem, shifts = self.task.problem, self.task.scales.shifts
        jumps = set(map(contact_region, problem.contacts))
        for term in projected_terms(problem):
            if (part := term.integrand).region in self.task.dofs.quadratures:
                yield term
                if term.trial and term.trial[1:] == (0, False) and part.region not in jumps:
                    offset = replace(part, value=part.value * shifts[term.trial[0]])
                    yield replace(term, integrand=offset, trial=None)

    def _sum(
        self,
        pieces: list[_Piece],
        assemble: Callable[[list[tuple[Any, np.ndarray]]], np.ndarray],
        samples: Samples,
        may_cancel: bool,
        finish: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> FullSum:
        """Assemble the pieces that share a coefficient together, and drop the sums that vanish."""
        groups = defaultdict(list)
        for piece in pieces:
            site = None if piece.mixed == ONE else piece.site
            if (values := piece.site.values(piece.factor)).any():
                groups[piece.weight, piece.mixed, site].append((piece.target, values))
        coefficients, arrays = [], []
        for (weight, mixed, site), parts in groups.items():
            if site is None:
                total = assemble(parts)
                sizes = (np.abs(assemble([part])).max() for part in parts)
                if not may_cancel or np.abs(total).max() > _CANCELLATION * max(sizes):
                    coefficients.append(Coefficient.uniform(Formula.of(weight)))
                    arrays.append(finish(total))
                continue
            support = np.any([values[:, 0] != 0 for _, values in parts], axis=0)
            has_fields = names_in(mixed) & set(self.task.problem.fields)
            held = samples if has_fields else Samples.of_inputs(self.task)
            coefficient, functions = interpolate(
                self.task, site, (weight, mixed), support, held, may_cancel
            )
            coefficients.append(coefficient)
            for column in functions.T[..., None]:
                arrays.append(finish(assemble([(target, v * column) for target, v in parts])))
        return FullSum(tuple(coefficients), arrays)
