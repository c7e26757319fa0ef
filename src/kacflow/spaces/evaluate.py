"""SymPy expressions to arrays, in NumPy or JAX, by walking the tree. Nothing is `eval`ed."""

import operator
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any

import jax.scipy.special
import numpy as np
import scipy.special
import sympy
from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.errors import InputError
from kacflow.problem.language.symbolic import (
    ONE,
    Called,
    Exp,
    FracLaplace,
    Larger,
    Reduction,
    Step,
    Where,
    format_expr,
    is_reciprocal,
    names_in,
    quantities,
    symbol,
)
from kacflow.problem.tabulated import Tabulated
from kacflow.spaces.grid import Grid

_AXES = frozenset("xyz")
_MAX_LHOPITAL_DEPTH = 4  # times that L'Hôpital's rule is applied to one quotient


class Evaluator:
    """Evaluates each distinct part once. `values` holds arrays by name, or by whole expression."""

    def __init__(self, values: Mapping[Any, Any], xp: Any = np) -> None:
        self.xp, self._values = xp, dict(values)
        self._lhopital_depth = 0

    def __call__(self, expression: Expr) -> Any:
        key = key_of(expression)
        if key not in self._values:
            with np.errstate(all="ignore"):  # `where` evaluates the branch that it drops, too
                self._values[key] = self._compute(expression)
        return self._values[key]

    def _quantity(self, quantity: Expr) -> Any:
        """A function, a derivative or a nonlocal term that has no value of its own."""
        raise InputError(f"'{format_expr(quantity)}' cannot be evaluated here.")

    def _compute(self, expression: Expr) -> Any:
        xp = self.xp
        if expression.is_Number or expression.is_NumberSymbol:
            return np.float64(expression)
        if isinstance(expression, AppliedUndef | Derivative | FracLaplace | Called | Reduction):
            return self._quantity(expression)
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
            case Tabulated():
                return expression.lookup(arguments, expression.orders, xp)
            case sympy.erf():
                return (scipy.special if xp is np else jax.scipy.special).erf(*arguments)
        if type(expression).__name__ not in NUMPY_FUNCTIONS:
            raise InputError(f"'{format_expr(expression)}' cannot be evaluated.")
        return getattr(xp, type(expression).__name__.lower())(*arguments)

    def _lhopital_product(self, quotient: Expr, factors: list[Any]) -> Any:
        """The product, with L'Hôpital's rule wherever it is 0/0, as sin(x)/x is at 0."""
        values = reduce(operator.mul, factors)
        if np.isfinite(values).all() or self._lhopital_depth == _MAX_LHOPITAL_DEPTH:
            return values
        divisors = [part for part in quotient.args if is_reciprocal(part)]
        if not divisors:  # any zero beats a logarithm
            vanishes = reduce(operator.or_, (np.equal(factor, 0) for factor in factors))
            return np.where(np.isnan(values) & vanishes, 0, values)
        above = sympy.Mul(*(part for part in quotient.args if part not in divisors))
        below = sympy.Mul(*(1 / part for part in divisors))
        self._lhopital_depth += 1
        for axis in sorted(below.free_symbols, key=str):
            slope = above.diff(axis)
            rounding = np.nan_to_num(1e-12 * np.abs(self(axis) * self(slope)))
            removable = ~np.isfinite(values) & (np.abs(self(above)) <= rounding)
            if removable.any():
                values = np.where(removable, self(slope / below.diff(axis)), values)
        self._lhopital_depth -= 1
        return values


@lru_cache(maxsize=2**12)
def split_quotient(expression: Expr) -> tuple[Expr | None, Expr]:
    """A product's factors of the coordinates alone, if one may be infinite where another is zero.

    The second part is the product of the other factors.
    """
    if not isinstance(expression, sympy.Mul):
        return None, expression
    for coordinates in (_AXES, _AXES | {"t"}):
        own = [
            part
            for part in expression.args
            if not part.is_number and names_in(part) <= coordinates and not quantities(part)
        ]
        unbounded = [part for part in own if is_reciprocal(part) or isinstance(part, sympy.log)]
        if 0 < len(unbounded) < len(own) and isinstance(quotient := sympy.Mul(*own), sympy.Mul):
            return quotient, sympy.Mul(*(part for part in expression.args if part not in own))
    return None, expression


class SpectralEvaluator(Evaluator):
    """On an even periodic grid. `spectra` holds fields whose real FFT is known."""

    def __init__(
        self,
        grid: Grid,
        values: Mapping[Any, Any],
        spectra: Mapping[str, Any] | None = None,
        xp: Any = np,
    ) -> None:
        super().__init__({**grid.meshgrid(), **values}, xp)
        self.grid = grid
        self._spectra: dict[str | Expr, Any] = {**(spectra or {})}

    def _quantity(self, quantity: Expr) -> Any:
        return self.grid.to_values(self.spectrum(quantity), self.xp)

    def spectrum(self, expression: Expr) -> Any:
        key = key_of(expression)
        if key not in self._spectra:
            if isinstance(expression, Derivative | FracLaplace):
                spectrum = self._multiplier(expression) * self.spectrum(expression.args[0])
            else:
                spectrum = self.grid.to_spectrum(self(expression), self.xp)
            self._spectra[key] = spectrum
        return self._spectra[key]

    def fourier_symbol(self, quantity: Expr) -> Any:
        """What a chain of derivatives and nonlocal operators multiplies each mode by."""
        if not isinstance(quantity, Derivative | FracLaplace):
            return 1.0
        return self._multiplier(quantity) * self.fourier_symbol(quantity.args[0])

    def _multiplier(self, operation: Expr) -> Any:
        wavenumbers = self.grid.wavenumbers()
        if isinstance(operation, FracLaplace):
            squared = sum(k**2 for k in wavenumbers)
            return (squared > 0) * np.where(squared > 0, squared, 1) ** (
                self(operation.args[1]) / 2
            )
        multiplier: Any = 1.0
        for axis, k, size in zip(self.grid.axes, wavenumbers, self.grid.shape, strict=True):
            if count := operation.variables.count(symbol(axis)):
                # An odd derivative of the Nyquist mode vanishes at every grid point.
                nyquist = (size % 2 == 0) & (np.abs(k) == np.abs(k).max())
                multiplier = multiplier * np.where(nyquist & (count % 2 == 1), 0, (1j * k) ** count)
        return multiplier


_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
NUMPY_FUNCTIONS = {"exp", "log", "atan2", "Abs", "sign", *_TRIGONOMETRIC}
NUMPY_FUNCTIONS |= {f"a{name}" for name in _TRIGONOMETRIC}


def key_of(expression: Expr) -> str | Expr:
    return expression.name if isinstance(expression, sympy.Symbol | AppliedUndef) else expression
