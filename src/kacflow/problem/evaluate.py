"""Evaluation of SymPy expressions in NumPy or JAX, by walking the tree with no `eval`."""

import importlib
import operator
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import sympy
from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.errors import InputError
from kacflow.geometry.mesh import Mesh
from kacflow.numerics.heat_kernel import kernel_integral
from kacflow.problem.fitted import Fitted
from kacflow.problem.language.symbolic import (
    ONE,
    Called,
    Delta,
    Exp,
    FracLaplace,
    KernelIntegral,
    Larger,
    Reduction,
    Step,
    Where,
    format_expr,
    is_reciprocal,
    names_in,
    quantities,
)
from kacflow.problem.regions import InRegion
from kacflow.problem.tabulated import Tabulated

_AXES = frozenset("xyz")
_MAX_LHOPITAL_DEPTH = 4  # times that L'Hôpital's rule is applied to one quotient


class Evaluator:
    """Evaluates expressions on arrays, each distinct subexpression once.

    `values` holds arrays by name, or by whole expression, and `xp` is `numpy` or `jax.numpy`.
    Subclasses add derivatives, by overriding `_quantity`.
    """

    def __init__(self, values: Mapping[Any, Any], xp: Any = np) -> None:
        self.xp, self._values = xp, dict(values)
        self._lhopital_depth = 0

    def __call__(self, expression: Expr) -> Any:
        """Return the expression's values. Raise `InputError` if a part of it has none."""
        key = key_of(expression)
        if key not in self._values:
            with np.errstate(all="ignore"):  # `where` evaluates the branch that it drops, too
                self._values[key] = self._compute(expression)
        return self._values[key]

    def _quantity(self, quantity: Expr) -> Any:
        """Evaluate a function, a derivative or a nonlocal term that is not among the values."""
        raise InputError(f"'{format_expr(quantity)}' cannot be evaluated here.")

    def _in_region(self, indicator: InRegion) -> Any:
        """Find the cell that each point is in. The coordinates must be concrete."""
        points = np.stack(np.broadcast_arrays(*map(self, indicator.args)), axis=-1)
        cells = _cells_at(indicator.mesh, points.astype(float).tobytes())
        inside = indicator.mesh.in_region(indicator.region)[cells]
        return inside.reshape(points.shape[:-1]).astype(float)

    def _compute(self, expression: Expr) -> Any:
        xp = self.xp
        if expression.is_Number or expression.is_NumberSymbol:
            return np.float64(expression)
        if isinstance(expression, AppliedUndef | Derivative | FracLaplace | Called | Reduction):
            return self._quantity(expression)
        if isinstance(expression, Delta):
            return np.float64(0)
        if isinstance(expression, InRegion):
            return self._in_region(expression)
        if isinstance(expression, sympy.Pow) and expression.exp.is_Integer:
            return self(expression.base) ** int(expression.exp)
        quotient, others = split_quotient(expression)
        if quotient is not None and others is not ONE:
            return self(quotient) * self(others)
        arguments = [self(argument) for argument in expression.args]
        if quotient is not None and xp is np:
            return self._lhopital_product(quotient, arguments)
        match expression:
            case sympy.Add():
                return reduce(operator.add, arguments)
            case sympy.Mul():
                return reduce(operator.mul, arguments)
            case sympy.Pow():
                return xp.power(*arguments)
            case Step():
                return xp.where(arguments[0] > 0, 1.0, 0.0)
            case Where():
                return xp.where(arguments[0] != 0, *arguments[1:])
            case Larger():
                return xp.maximum(*arguments)
            case Exp():
                return xp.exp(*arguments)
            case KernelIntegral():
                power, spread, decay, duration = arguments
                return kernel_integral(power, spread, decay, duration, xp)
            case Tabulated():
                return expression.lookup(arguments, expression.orders, xp)
            case Fitted():
                variables = xp.stack(xp.broadcast_arrays(*arguments), axis=-1)
                return expression.polynomial(variables, xp)[..., 0]
            case sympy.erf():
                special = "scipy.special" if xp is np else "jax.scipy.special"
                return importlib.import_module(special).erf(*arguments)
        if type(expression).__name__ not in NUMPY_FUNCTIONS:
            raise InputError(f"'{format_expr(expression)}' cannot be evaluated.")
        return getattr(xp, type(expression).__name__.lower())(*arguments)

    def _lhopital_product(self, quotient: Expr, factors: list[Any]) -> Any:
        """Multiply the factors, with L'Hôpital's rule wherever that is 0/0, as sin(x)/x is at 0."""
        values = reduce(operator.mul, factors)
        if np.isfinite(values).all() or self._lhopital_depth == _MAX_LHOPITAL_DEPTH:
            return values
        divisors = [part for part in quotient.args if is_reciprocal(part)]
        if not divisors:  # any zero beats a logarithm
            vanishes = reduce(operator.or_, (np.equal(factor, 0) for factor in factors))
            return np.where(np.isnan(values) & vanishes, 0, values)
        numerator = sympy.Mul(*(part for part in quotient.args if part not in divisors))
        denominator = sympy.Mul(*(1 / part for part in divisors))
        self._lhopital_depth += 1
        for axis in sorted(denominator.free_symbols, key=str):
            derivative = numerator.diff(axis)
            rounding = np.nan_to_num(1e-12 * np.abs(self(axis) * self(derivative)))
            removable = ~np.isfinite(values) & (np.abs(self(numerator)) <= rounding)
            if removable.any():
                values = np.where(removable, self(derivative / denominator.diff(axis)), values)
        self._lhopital_depth -= 1
        return values


@lru_cache(maxsize=4)
def _cells_at(mesh: Mesh, points: bytes) -> np.ndarray:
    """Each region asks about the same points, so they are searched for once."""
    return mesh.locate(np.frombuffer(points).reshape(-1, mesh.points.shape[1])).cells


@lru_cache(maxsize=2**12)
def split_quotient(expression: Expr) -> tuple[Expr | None, Expr]:
    """Split off a product's factors of the coordinates alone, if they may give 0/0 or 0·log 0.

    Returns:
        Their product, or None if there is no such risk; and the product of the other factors.
    """
    if not isinstance(expression, sympy.Mul):
        return None, expression
    for coordinates in (_AXES, _AXES | {"t"}):
        factors = [
            part
            for part in expression.args
            if not part.is_number and names_in(part) <= coordinates and not quantities(part)
        ]
        unbounded = [part for part in factors if is_reciprocal(part) or isinstance(part, sympy.log)]
        if 0 < len(unbounded) < len(factors) and isinstance(
            quotient := sympy.Mul(*factors), sympy.Mul
        ):
            return quotient, sympy.Mul(*(part for part in expression.args if part not in factors))
    return None, expression


_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
NUMPY_FUNCTIONS = {"exp", "log", "atan2", "Abs", "sign", *_TRIGONOMETRIC}
NUMPY_FUNCTIONS |= {f"a{name}" for name in _TRIGONOMETRIC}


def key_of(expression: Expr) -> str | Expr:
    """Return the key of an expression among an evaluator's values: its name, if it has one."""
    return expression.name if isinstance(expression, sympy.Symbol | AppliedUndef) else expression
