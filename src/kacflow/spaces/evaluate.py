"""Evaluation of expressions on a periodic grid, where derivatives are taken by FFT."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sympy import Derivative, Expr

from kacflow.problem.evaluate import Evaluator, key_of
from kacflow.problem.language.symbolic import FracLaplace, symbol
from kacflow.spaces.grid import Grid


class SpectralEvaluator(Evaluator):
    """Evaluates on a uniform periodic grid, with derivatives by FFT.

    `spectra` holds the fields whose real FFT is already known.
    """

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
        """Return the expression's real FFT."""
        key = key_of(expression)
        if key not in self._spectra:
            if isinstance(expression, Derivative | FracLaplace):
                spectrum = self._multiplier(expression) * self.spectrum(expression.args[0])
            else:
                spectrum = self.grid.to_spectrum(self(expression), self.xp)
            self._spectra[key] = spectrum
        return self._spectra[key]

    def fourier_symbol(self, quantity: Expr) -> Any:
        """Return what a chain of derivatives and fractional Laplacians multiplies each mode by."""
        if not isinstance(quantity, Derivative | FracLaplace):
            return 1.0
        return self._multiplier(quantity) * self.fourier_symbol(quantity.args[0])

    def _multiplier(self, operation: Expr) -> Any:
        wavenumbers = self.grid.wavenumbers()
        if isinstance(operation, FracLaplace):
            squared = sum(k**2 for k in wavenumbers)
            power = self(operation.args[1]) / 2
            return (squared > 0) * np.where(squared > 0, squared, 1) ** power
        multiplier: Any = 1.0
        for axis, k, size in zip(self.grid.axes, wavenumbers, self.grid.shape, strict=True):
            if count := operation.variables.count(symbol(axis)):
                # An odd derivative of the Nyquist mode vanishes at every grid point.
                nyquist = (size % 2 == 0) & (np.abs(k) == np.abs(k).max())
                multiplier = multiplier * np.where(nyquist & (count % 2 == 1), 0, (1j * k) ** count)
        return multiplier
