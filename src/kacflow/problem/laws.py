"""An unknown function of a field, such as a conductivity k(T), as one function in an expression."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar

import numpy as np
import sympy
from sympy import Expr

from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import ZERO, symbol


class Law(sympy.Function):
    """The derivative of some `order` of an unknown function, at the second argument.

    The first argument is a symbol with the unknown's name. Putting f(symbol) in its place gives f
    of the function, which is how its latent value comes to stand for it.
    """

    order: ClassVar[int]
    is_real = True

    @classmethod
    def eval(cls, name: Expr, argument: Expr) -> Expr | None:
        """Take an expression of the name outside."""
        if name.is_Symbol:
            return None
        at = sympy.Dummy(real=True)
        outside = name.xreplace({each: law(each.name, at) for each in name.free_symbols})
        return outside.diff(at, cls.order).xreplace({at: argument})

    @property
    def unknown(self) -> str:
        """The unknown's name."""
        return str(self.args[0].name)

    def fdiff(self, argindex: int = 1) -> Expr:
        """Return the derivative by one argument."""
        return law(self.unknown, self.args[1], self.order + 1) if argindex == 2 else ZERO

    def _sympystr(self, printer: Any) -> str:
        return f"{self.unknown}{chr(39) * self.order}({printer.doprint(self.args[1])})"


def law(name: str, argument: Expr, order: int = 0) -> Expr:
    """Return the unknown function of this name at an argument, or a derivative of it."""
    return _law_class(order)(symbol(name), argument)


@cache
def _law_class(order: int) -> type[Law]:
    return type("law" + "'" * order, (Law,), {"order": order})


class LawEvaluator(Evaluator):
    """Also evaluates each `Law`, by a function of the call and of its argument's values."""

    def __init__(
        self, laws: Callable[[Law, Any], Any], values: Mapping[Any, Any], xp: Any = np
    ) -> None:
        super().__init__(values, xp)
        self._laws = laws

    def _compute(self, expression: Expr) -> Any:
        if isinstance(expression, Law):
            return self._laws(expression, self(expression.args[1]))
        return super()._compute(expression)
