"""Expressions that a run can store, and the values of the inputs that they are evaluated at."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from kacflow.inputs.history import CAUSAL, lagrange_stencils
from kacflow.models.scales import Scales
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import symbol
from kacflow.problem.tabulated import LookupTable, Tabulated

Values = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Formula:
    """An expression of plain symbols, which needs no problem to be evaluated.

    Attributes:
        expression: The symbol `table i` in it stands for the call of that number.
        calls: Each call's table, the orders of its derivative, and its arguments.
    """

    expression: Expr
    calls: tuple[tuple[LookupTable, tuple[int, ...], tuple[Expr, ...]], ...]

    @classmethod
    def of(cls, expression: Expr) -> "Formula":
        """Return the formula in which each function of time is the symbol of its name."""
        histories = {part: symbol(part.name) for part in expression.atoms(AppliedUndef)}
        expression = expression.xreplace(histories)
        inner_first = (p for p in sympy.postorder_traversal(expression) if isinstance(p, Tabulated))
        names = {call: symbol(f"table {i}") for i, call in enumerate(dict.fromkeys(inner_first))}
        calls = tuple(
            (call.lookup, call.orders, tuple(part.xreplace(names) for part in call.args))
            for call in names
        )
        return cls(expression.xreplace(names), calls)

    def __call__(self, values: Values, xp: Any) -> Any:
        """Evaluate it on arrays, by name."""
        values = dict[Any, Any](values)
        if xp is not np:  # Python's floats leave the inputs' precision as it is
            parts = sympy.Tuple(self.expression, *(call[2] for call in self.calls))
            values |= {number: float(number) for number in parts.atoms(sympy.Number)}
        for index, (table, orders, arguments) in enumerate(self.calls):
            values[f"table {index}"] = table(
                list(map(Evaluator(values, xp), arguments)), orders, xp
            )
        return Evaluator(values, xp)(self.expression)


@dataclass(frozen=True, eq=False)
class InputValues:
    """B inputs in physical units: scalars (B,), and histories (knots, B), by name.

    `knots` has the encoded times of the histories, and the `reading` of `lagrange_stencils`.
    Without it they are even over the span.
    """

    scalars: dict[str, Any]
    histories: dict[str, Any]
    scales: Scales
    count: int
    dtype: Any
    xp: Any
    knots: tuple[Any, Any] | None = None

    @classmethod
    def decode(cls, numbers: Any, names: tuple[str, ...], scales: Scales, xp: Any) -> "InputValues":
        """Read an encoded parameter matrix. `names` are the scalars', and then the histories'."""
        first, rows = len(scales.parameters), numbers.T
        at_knots = rows[first:].reshape(len(scales.histories), scales.num_knots, len(numbers))
        parts = zip(
            names, scales.parameters + scales.histories, [*rows[:first], *at_knots], strict=True
        )
        decoded = [(name, scale.decode(values, xp)) for name, scale, values in parts]
        scalars, histories = dict(decoded[:first]), dict(decoded[first:])
        return cls(scalars, histories, scales, len(numbers), numbers.dtype, xp)

    def at(self, times: Any) -> dict[str, Any]:
        """Return every value by name at encoded times (..., B or 1), which they broadcast with."""
        xp, scales = self.xp, self.scales
        known = self.scalars | {"t": scales.start_time + scales.duration * times}
        if not self.histories:
            return known
        even = np.linspace(0, 1, scales.num_knots, dtype=self.dtype)
        knots, reading = self.knots or (even, CAUSAL)
        columns, weights = lagrange_stencils(knots, times, xp=xp, reading=reading)
        columns, weights = xp.moveaxis(columns, -1, 0), xp.moveaxis(weights, -1, 0)
        # Times that the batch shares take whole rows, which is far quicker.
        index = columns[..., 0] if times.shape[-1] == 1 else (columns, np.arange(self.count))
        return known | {name: sum(h[index] * weights) for name, h in self.histories.items()}

    def at_start(self) -> dict[str, Any]:
        """Return every value at the initial time, which broadcast with (B,)."""
        return self.at(self.xp.zeros(1, self.dtype))
