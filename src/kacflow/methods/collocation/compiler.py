"""The residual compiler: from a SymPy residual to arrays, given the derivatives of its fields.

`compile_residual` does the symbolic work once. It takes every derivative of a product, so that the
residual is an algebraic function r(x, D^α u) of the fields' derivatives, and lists those that it
needs. `ResidualEvaluator` then gives r and its linearisation ∂r/∂(D^α u), in NumPy or JAX.

A method only supplies a `DerivativeProvider`. It may read a network's jets, multiply the factors
of a separable network, differentiate a DeepONet's trunk, or sample a Laplacian.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy
from sympy import Derivative, Expr

from kacflow.methods.collocation.removable_singularities import poles_in, with_limits
from kacflow.networks.jets import MultiIndex
from kacflow.problem.evaluate import Evaluator, key_of
from kacflow.problem.language.symbolic import (
    base_operand,
    expand_derivatives,
    quantities,
    reductions_in,
)
from kacflow.problem.laws import Law, LawEvaluator
from kacflow.problem.problem import Problem

# From a field's position in `problem.fields` and a multi-index α, to the array D^α u in physical
# units. The arrays must broadcast against each other and against the coordinates.
DerivativeProvider = Callable[[int, MultiIndex], Any]


class FieldDerivative(NamedTuple):
    """A field's position, and how many derivatives of it are taken along each coordinate."""

    field: int
    multi_index: MultiIndex


@dataclass(frozen=True)
class CompiledResidual:
    """A residual whose derivatives all act on named functions. `compile_residual` makes one."""

    expression: Expr
    problem: Problem

    @cached_property
    def quantities(self) -> tuple[Expr, ...]:
        """The functions, derivatives and reductions that it is algebraic in, in a fixed order."""
        return tuple(sorted(quantities(self.expression), key=sympy.default_sort_key))

    @cached_property
    def derivatives(self) -> dict[Expr, FieldDerivative]:
        """The quantities that a provider must give: the fields and their derivatives."""
        fields, coordinates = self.problem.fields, self.problem.domain.coordinates
        return {
            quantity: FieldDerivative(fields.index(name), multi_index(quantity, coordinates))
            for quantity in self.quantities
            if (name := getattr(base_operand(quantity), "name", None)) in fields
        }

    @cached_property
    def reductions(self) -> dict[Expr, "CompiledResidual"]:
        """Each integral, mean, maximum or point value, innermost first, and its operand."""
        return {
            reduction: _analyse(reduction.args[0], self.problem)
            for reduction in reductions_in(self.expression)
        }

    @property
    def multi_indices(self) -> set[MultiIndex]:
        """Every order of derivative that it takes of a field, inside its reductions too."""
        parts = (self, *self.reductions.values())
        return {needed.multi_index for part in parts for needed in part.derivatives.values()}

    @cached_property
    def partials(self) -> dict[Expr, Expr]:
        """The partial derivative by each quantity, each unknown number and each `Law`."""
        dummies = {quantity: sympy.Dummy(real=True) for quantity in self.quantities}
        algebraic = self.expression.xreplace(dummies)
        restored = {dummy: quantity for quantity, dummy in dummies.items()}
        symbols = sorted(algebraic.free_symbols, key=str)
        numbers = {name for name, unknown in self.problem.unknowns.items() if not unknown.axes}
        variables = dummies | {s: s for s in symbols if s.name in numbers}
        partials = {part: algebraic.diff(by) for part, by in variables.items()}
        for call in sorted(algebraic.atoms(Law), key=sympy.default_sort_key):
            by = sympy.Dummy(real=True)
            slope = algebraic.xreplace({call: by}).diff(by).xreplace({by: call})
            partials[call.xreplace(restored)] = slope
        return {part: partial.xreplace(restored) for part, partial in partials.items()}

    @property
    def poles(self) -> list[tuple[str, float]]:
        """Each coordinate and value in the domain at which a linear divisor is zero."""
        return list(poles_in(self.expression, self.problem.domain))

    def with_limits(self) -> "CompiledResidual":
        """Return a residual that takes its limit at each removable singularity.

        It needs higher derivatives: u_x/x becomes u_xx at x = 0.
        """
        return _analyse(with_limits(self.expression, self.problem.domain), self.problem)


def compile_residual(
    term: Expr, problem: Problem, substitutions: Mapping[Expr, Expr] | None = None
) -> CompiledResidual:
    """Compile an expression of the problem's fields. The result is cached.

    Args:
        term: The expression. It may hold derivatives of products, which are taken as they are on
            either side of a jump.
        problem: Names the fields, the coordinates and the unknowns.
        substitutions: Replacements to make before any derivative is taken, such as a trial
            function for a field, or an encoding for an unknown.
    """
    return _compile(term, problem, tuple((substitutions or {}).items()))


@lru_cache(maxsize=512)
def _compile(
    term: Expr, problem: Problem, substitutions: tuple[tuple[Expr, Expr], ...]
) -> CompiledResidual:
    return _analyse(expand_derivatives(term, dict(substitutions)), problem)


# Equal expressions share one object, and so the symbolic work that it has cached.
_analyse = lru_cache(maxsize=512)(CompiledResidual)


def multi_index(quantity: Expr, coordinates: Iterable[str]) -> MultiIndex:
    """Count the derivatives that a quantity takes along each coordinate."""
    axes = [axis.name for axis in quantity.variables] if isinstance(quantity, Derivative) else []
    return tuple(map(axes.count, coordinates))


class ResidualEvaluator:
    """Evaluates compiled residuals at one set of points. Common parts are computed once.

    Args:
        residuals: All that will be evaluated.
        provider: Is asked once for each derivative that they need outside their reductions.
        known: Everything else that they use, by name or by expression: coordinates, normals,
            coefficients and the values of reductions. The provider overrides a field here.
        xp: `numpy` or `jax.numpy`.
        laws: Gives an unknown function of a field, from the field's values.
    """

    def __init__(
        self,
        residuals: Iterable[CompiledResidual],
        provider: DerivativeProvider,
        known: Mapping[Any, Any],
        xp: Any = np,
        laws: Callable[[Law, Any], Any] | None = None,
    ) -> None:
        needed = {q: d for residual in residuals for q, d in residual.derivatives.items()}
        provided = {key_of(quantity): provider(*needed[quantity]) for quantity in needed}
        values = {**known, **provided}
        self._evaluate = LawEvaluator(laws, values, xp) if laws else Evaluator(values, xp)

    def __call__(self, residual: CompiledResidual) -> Any:
        """Return the residual, in the shape that the arrays which it uses broadcast to."""
        return self._evaluate(residual.expression)

    def linearise(self, residual: CompiledResidual) -> dict[Expr, Any]:
        """Return its partial derivative by each quantity and each unknown number.

        These are the coefficients of the linearised equation, and the factors that the chain rule
        needs for a Gauss-Newton step. One that is constant is a scalar.
        """
        return {part: self._evaluate(partial) for part, partial in residual.partials.items()}


def zero_nonfinite(partials: np.ndarray) -> np.ndarray:
    """Zero, in place, the partial derivatives that are not finite.

    That of a square root is infinite at zero, and a step can do without it.
    """
    return np.nan_to_num(partials, copy=False, posinf=0, neginf=0)
