"""The functions and comparisons that an expression may use."""

import math
from collections.abc import Callable

import sympy
from sympy import Expr

from kacflow.problem.language.symbolic import At, Delta, Exp, Larger, Maximum, Mean, Step, Total

UNARY_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    **{
        name: getattr(sympy, name)
        for trigonometric in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
        for name in (trigonometric, f"a{trigonometric}")
    },
    "exp": Exp,
    "log": sympy.log,
    "log10": lambda value: sympy.log(value) / math.log(10),
    "sqrt": sympy.sqrt,
    "sech": lambda value: 1 / sympy.cosh(value),
    "erf": sympy.erf,
    "erfc": lambda value: 1 - sympy.erf(value),
    "abs": lambda value: Larger(value, -value),
    "delta": Delta,
    "sign": lambda value: Step(value) - Step(-value),
}
# Each takes the left side less the right.
COMPARISON_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "<": lambda excess: Step(-excess),
    ">": Step,
    "<=": lambda excess: 1 - Step(excess),
    ">=": lambda excess: 1 - Step(-excess),
    "!=": lambda excess: Step(excess) + Step(-excess),
    "==": lambda excess: 1 - Step(excess) - Step(-excess),
}
# The ranks that each argument may have: 0 for a scalar, 1 for a vector and 2 for a tensor.
TENSOR_RANKS = {
    **dict.fromkeys(("grad", "laplace", "dn"), (0, 1)),
    **dict.fromkeys(("div", "dot", "inner", "norm"), (1, 2)),
    **dict.fromkeys(("sym", "tr", "transpose"), (2,)),
    "outer": (1,),
}
# A variadic function takes at least so many.
ARGUMENT_COUNTS = {
    **dict.fromkeys([*UNARY_FUNCTIONS, *TENSOR_RANKS, "sum", "inv_laplace"], 1),
    **dict.fromkeys(("atan2", "min", "max", "diff", "dot", "inner", "outer", "frac_laplace"), 2),
    "where": 3,
}
# Smooth pulses and steps are made of these.
SATURATING_FUNCTIONS = (Exp, sympy.tanh, sympy.erf, sympy.cosh)
VARIADIC_FUNCTIONS = ("min", "max", "diff")
REDUCTIONS = {"integral": Total, "mean": Mean, "maximum": Maximum, "minimum": Maximum, "at": At}
