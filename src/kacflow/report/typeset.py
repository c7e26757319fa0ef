"""Equations as MathML, which browsers draw with no script or font from elsewhere."""

from typing import Any

import sympy
from markupsafe import Markup
from sympy import Expr
from sympy.core.function import AppliedUndef
from sympy.printing.mathml import MathMLPresentationPrinter

from kacflow.problem.language.axis_names import AxisNames
from kacflow.problem.language.expressions import Equation
from kacflow.problem.language.symbolic import DISPLAY_NAMES, Exp, format_expr, tree_size
from kacflow.problem.regions import InRegion

# A larger expression is shown only as it was written.
_MAX_NODES = 400


class _Printer(MathMLPresentationPrinter):
    """SymPy's MathML printer, with the problem language's numbers, names and derivatives."""

    def __init__(self, names: AxisNames) -> None:
        super().__init__({"order": "none"})
        self.names = names

    def _leaf(self, tag: str, text: str) -> Any:
        element = self.dom.createElement(tag)
        element.appendChild(self.dom.createTextNode(text))
        return element

    def _print_Float(self, number: Expr) -> Any:
        return self._leaf("mn", format_expr(number))

    def _print_Symbol(self, name: Expr, style: str = "plain") -> Any:
        return super()._print_Symbol(sympy.Symbol(self.names.reworded(format_expr(name))))

    def _print_Derivative(self, derivative: Expr) -> Any:
        name = "∂_" + "".join(self.names.name_of(axis.name) for axis in derivative.variables)
        return super()._print_Function(sympy.Function(name)(derivative.expr))

    def _print_Function(self, call: Expr) -> Any:
        if isinstance(call, AppliedUndef):
            return super()._print_Symbol(sympy.Symbol(call.name))
        if isinstance(call, Exp):
            return self._print(sympy.Pow(sympy.Symbol("e"), call.args[0], evaluate=False))
        name = DISPLAY_NAMES.get(type(call), type(call).__name__)
        return super()._print_Function(sympy.Function(name)(*call.args))


def typeset(equation: Equation, names: AxisNames | None = None) -> tuple[Markup | None, str]:
    """Return an equation as MathML, and as the text that the user wrote.

    The MathML shows it as it was understood, with its parameters' values. It is None if the
    equation is too long to read that way.
    """
    terms = [term.value for term in equation.terms if term.value != 0]
    # Written out, values by region hide the equation that its text shows plainly.
    has_regions = any(term.has(InRegion) for term in terms)
    if has_regions or sum(tree_size(term)[0] for term in terms) > _MAX_NODES:
        return None, equation.source.text
    # A field's derivative is shown by its short name, such as u_xx.
    derivatives = {
        d
        for term in terms
        for d in term.atoms(sympy.Derivative)
        if isinstance(d.expr, AppliedUndef)
    }
    named = [
        term.xreplace({d: sympy.Symbol(format_expr(d)) for d in derivatives}) for term in terms
    ]
    markup = _Printer(names or AxisNames()).doprint(sympy.Add(*named, evaluate=False))
    markup = markup.replace("<mo>-</mo>", "<mo>−</mo>")
    mathml = Markup(f"<math displaystyle='true'>{markup}<mo>=</mo><mn>0</mn></math>")
    return mathml, equation.source.text
