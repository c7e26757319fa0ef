"""SymPy expressions to arrays, in NumPy or JAX, by walking the tree. Nothing is `eval`ed."""

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import jax.scipy.special
import numpy as np
import scipy.special
import sympy
from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.errors import InputError
from kacflow.problem.symbolic import (
    Called,
    Exp,
    FracLaplace,
    Larger,
    Reduction,
    Step,
    Where,
    show,
    symbol,
)
from kacflow.problem.tabulated import Tabulated
from kacflow.space.grid import Grid


class Evaluator:
    """Evaluates each distinct part once. `values` holds arrays by name, or by whole expression."""

    def __init__(self, values: Mapping[Any, Any], xp: Any = np) -> None:
        self.xp, self._values = xp, dict(values)

    def __call__(self, expression: Expr) -> Any:
        key = key_of(expression)
        if key not in self._values:
            with np.errstate(all="ignore"):  # `where` evaluates the branch that it drops, too
                self._values[key] = self._compute(expression)
        return self._values[key]

    def _quantity(self, quantity: Expr) -> Any:
        """A function, a derivative or a nonlocal term that has no value of its own."""
        raise InputError(f"'{show(quantity)}' cannot be evaluated here.")

    def _compute(self, expression: Expr) -> Any:
        xp = self.xp
        if expression.is_Number or expression.is_NumberSymbol:
            return np.float64(expression)
        if isinstance(expression, AppliedUndef | Derivative | FracLaplace | Called | Reduction):
            return self._quantity(expression)
        if isinstance(expression, sympy.Pow) and expression.exp.is_Integer:
            return self(expression.base) ** int(expression.exp)
        arguments = [self(argument) for argument in expression.args]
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
        if type(expression).__name__ not in NAMED_ALIKE:
            raise InputError(f"'{show(expression)}' cannot be evaluated.")
        return getattr(xp, type(expression).__name__.lower())(*arguments)


class SpectralEvaluator(Evaluator):
    """On an even periodic grid. `spectra` holds fields whose real FFT is known."""

    def __init__(
        self,
        grid: Grid,
        values: Mapping[Any, Any],
        spectra: Mapping[str, Any] | None = None,
        xp: Any = np,
    ) -> None:
        super().__init__({**grid.mesh(), **values}, xp)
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
NAMED_ALIKE = {"exp", "log", "atan2", "Abs", "sign", *_TRIGONOMETRIC}
NAMED_ALIKE |= {f"a{name}" for name in _TRIGONOMETRIC}


def key_of(expression: Expr) -> str | Expr:
    return expression.name if isinstance(expression, sympy.Symbol | AppliedUndef) else expression
