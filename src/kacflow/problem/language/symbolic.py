"""The SymPy vocabulary that equations are parsed into, and questions about its trees.

Switches are opaque functions of our own, because SymPy's `Piecewise` and `Max` try to decide
their conditions, which takes unbounded time.
"""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef
from sympy.printing.str import StrPrinter

ZERO, ONE = sympy.Integer(0), sympy.Integer(1)
# Each `max` doubles the branches, so an expression with more is left whole.
_MAX_SPLIT_MAXIMA = 4


def symbol(name: str) -> sympy.Symbol:
    """Return the real symbol of this name. SymPy tells symbols apart by their assumptions."""
    return sympy.Symbol(name, real=True)


def function(name: str, coordinates: Collection[str]) -> Expr:
    """Return a named function of the coordinates, or a plain symbol if there are none."""
    return (
        sympy.Function(name, real=True)(*map(symbol, coordinates)) if coordinates else symbol(name)
    )


def normal(axis: str) -> sympy.Symbol:
    """Return a component of the boundary's outward normal, under a name that no user can write."""
    return symbol(f"normal {axis}")


TIME = symbol("t")


class Exp(sympy.Function):
    """The exponential. SymPy's own turns exp(1000*x - 1000) into zero times infinity."""

    @classmethod
    def eval(cls, power: Expr) -> Expr | None:
        """Evaluate a number to double precision, and leave anything else as it is."""
        return sympy.exp(power).evalf(17) if power.is_Number else None

    def fdiff(self, argindex: int = 1) -> Expr:
        """Return the exponential itself."""
        return self


class Piecewise(sympy.Function):
    """A function that may jump."""

    def level_sets(self) -> list[Expr]:
        """Return the expressions at whose zeros the function jumps."""
        return [self.args[0]]


class Step(Piecewise):
    """1 where the argument is positive, else 0. Every condition is made of these."""

    @classmethod
    def eval(cls, level: Expr) -> Expr | None:
        """Decide the step if its argument is a number."""
        return (ONE if level > 0 else ZERO) if level.is_Number else None

    def _eval_derivative(self, coordinate: Expr) -> Expr:
        return ZERO


class Where(sympy.Function):
    """The second argument where the first is not zero, else the third."""

    @classmethod
    def eval(cls, condition: Expr, chosen: Expr, otherwise: Expr) -> Expr | None:
        """Pick a branch if the condition is a number, or if both branches are the same."""
        if chosen == otherwise:
            return chosen
        return (otherwise if condition.is_zero else chosen) if condition.is_Number else None

    def _eval_derivative(self, coordinate: Expr) -> Expr:
        condition, chosen, otherwise = self.args
        return Where(condition, chosen.diff(coordinate), otherwise.diff(coordinate))


class Larger(sympy.Function):
    """The larger of two values."""

    @classmethod
    def eval(cls, first: Expr, second: Expr) -> Expr | None:
        """Pick the larger if both are numbers."""
        return max(first, second) if first.is_Number and second.is_Number else None

    def _eval_derivative(self, coordinate: Expr) -> Expr:
        first, second = self.args
        return Where(Step(first - second), first.diff(coordinate), second.diff(coordinate))


class Delta(sympy.Function):
    """Dirac's delta. It evaluates to 0, as it is off its support. See `problem.sources`."""

    @classmethod
    def eval(cls, level: Expr) -> Expr | None:
        """Give the argument one sign, since the function is even."""
        return cls(-level) if level.could_extract_minus_sign() else None

    def _eval_derivative(self, coordinate: Expr) -> Expr:
        return sympy.Derivative(self, coordinate, evaluate=False)


class KernelIntegral(sympy.Function):
    """`numerics.heat_kernel.kernel_integral`, which no text can name."""

    def fdiff(self, argindex: int = 1) -> Expr:
        """Return the derivative by the spread, the decay or the duration."""
        power, spread, decay, duration = self.args
        if argindex == 4:
            return Exp(-spread / duration - decay * duration) / duration**power
        return -KernelIntegral(power + (1 if argindex == 2 else -1), *self.args[1:])


class FracLaplace(sympy.Function):
    """(-Δ)^(alpha/2) of the first argument, with zero mean. Inverse powers have alpha < 0."""

    @classmethod
    def eval(cls, operand: Expr, alpha: Expr) -> Expr | None:
        """Map a constant to zero, and take a numerical factor outside."""
        if operand.is_Number:
            return ZERO
        factor, rest = operand.as_coeff_Mul()
        return None if factor is ONE else factor * cls(rest, alpha)

    def _eval_derivative(self, coordinate: Expr) -> Expr:
        return FracLaplace(self.args[0].diff(coordinate), self.args[1])


class Called(sympy.Function):
    """A random or unknown function of one coordinate, or its derivative, at the second argument."""

    def _eval_derivative(self, coordinate: Expr) -> Expr:
        called, argument = self.args
        return Called(called.diff(*base_operand(called).args), argument) * argument.diff(coordinate)


class Reduction(sympy.Function):
    """A number for each time, from its first argument's values over space."""


class Total(Reduction):
    """The integral over the domain, or over the region or piece that a second argument names."""


class Mean(Reduction):
    """The integral as in `Total`, divided by the measure of the domain, region or piece."""


class Maximum(Reduction):
    """The largest value over the domain, or over what a second argument names."""


class At(Reduction):
    """The value at the point that the other arguments give."""


def piece_label(name: str) -> sympy.Symbol:
    """Return the second argument of a reduction over this piece of the boundary."""
    return symbol(f"piece {name}")


def region_label(name: str) -> sympy.Symbol:
    """Return the second argument of a reduction over this region."""
    return symbol(f"region {name}")


def boundary_name_of(reduction: Expr) -> str | None:
    """Return the piece of the boundary that a reduction is over, or None if it names none."""
    return _labelled(reduction, "piece ")


def region_of(reduction: Expr) -> str | None:
    """Return the region of the mesh that a reduction is over, or None if it names none."""
    return _labelled(reduction, "region ")


def _labelled(reduction: Expr, prefix: str) -> str | None:
    label = "" if len(reduction.args) < 2 or isinstance(reduction, At) else reduction.args[1].name
    return label.removeprefix(prefix) if label.startswith(prefix) else None


@lru_cache(maxsize=256)
def mask_reductions(expression: Expr) -> Expr:
    """Replace each reduction by a dummy symbol, which hides the coordinates inside it."""
    return expression.xreplace({part: sympy.Dummy() for part in expression.atoms(Reduction)})


def reductions_in(expression: Expr) -> list[Expr]:
    """Return the distinct reductions in an expression, each after those inside it."""
    return list(_reductions_in(expression))


@lru_cache(maxsize=256)
def _reductions_in(expression: Expr) -> tuple[Expr, ...]:
    parts = sympy.postorder_traversal(expression)
    return tuple(dict.fromkeys(part for part in parts if isinstance(part, Reduction)))


@lru_cache(maxsize=256)
def slope_of(quantity: Expr, axis: str) -> Expr:
    """Return a function's derivative along an axis. SymPy takes a millisecond to make one."""
    return quantity.diff(symbol(axis))


def expand_derivatives(expression: Expr, replacements: Mapping[Expr, Expr] | None = None) -> Expr:
    """Make the replacements, and then take every derivative, on either side of any jump."""
    if replacements and expression in replacements:
        return replacements[expression]
    if expression.is_Atom or isinstance(expression, AppliedUndef):
        return expression
    if isinstance(expression, sympy.Derivative):
        return expand_derivatives(expression.expr, replacements).diff(*expression.variables)
    parts = [expand_derivatives(part, replacements) for part in expression.args]
    if isinstance(expression, Called):
        (coordinate,) = base_operand(expression.args[0]).args
        calls = {part: Called(part, parts[1]) for part in quantities(parts[0])}
        return parts[0].xreplace(calls | {coordinate: parts[1]})
    return expression.func(*parts)


@lru_cache(maxsize=2**14)
def tree_size(expression: Expr) -> tuple[int, int]:
    """Return a tree's node count and depth, in time proportional to its distinct subtrees."""
    parts = [] if isinstance(expression, AppliedUndef) else list(map(tree_size, expression.args))
    return 1 + sum(nodes for nodes, _ in parts), 1 + max((depth for _, depth in parts), default=0)


def names_in(expression: Expr) -> set[str]:
    """Return every coordinate, field, random input and unknown that an expression depends on."""
    return set(_names_in(expression))


@lru_cache(maxsize=4096)
def _names_in(expression: Expr) -> frozenset[str]:
    return frozenset(part.name for part in expression.atoms(sympy.Symbol, AppliedUndef))


def level_sets_in(expression: Expr) -> set[Expr]:
    """Return the expressions at whose zeros some part of an expression jumps."""
    return {level for part in expression.atoms(Piecewise) for level in part.level_sets()}


def max_branches(argument: Expr) -> set[Expr]:
    """Return the expression with each `max` replaced by either side, in every combination.

    The branches' zeros include the expression's own, and are simpler to find.
    """
    larger = sorted(argument.atoms(Larger), key=sympy.default_sort_key)
    if not 0 < len(larger) <= _MAX_SPLIT_MAXIMA:
        return {argument}
    return set().union(*(max_branches(argument.xreplace({larger[0]: s})) for s in larger[0].args))


def jumps_along(expression: Expr, coordinate: Expr) -> bool:
    """Return whether an expression has a switch that depends on this coordinate."""
    switches = [*level_sets_in(expression), *(where.args[0] for where in expression.atoms(Where))]
    return any(switch.has(coordinate) for switch in switches)


def quantities(expression: Expr) -> set[Expr]:
    """Return the outermost functions, derivatives and nonlocal terms: it is algebraic in these."""
    if isinstance(expression, AppliedUndef | sympy.Derivative | FracLaplace | Called | Reduction):
        return {expression}
    return set().union(*map(quantities, expression.args))


def is_reciprocal(factor: Expr) -> bool:
    """Return whether a factor is a negative power."""
    return isinstance(factor, sympy.Pow) and bool(factor.exp.is_negative)


def uses_time(expression: Expr) -> bool:
    """Return whether an expression depends on time other than through a field."""
    if isinstance(expression, AppliedUndef):
        return bool(expression.args == (TIME,))
    parts = expression.args[:1] if isinstance(expression, sympy.Derivative) else expression.args
    return expression == TIME or any(map(uses_time, parts))


def base_operand(quantity: Expr) -> Expr:
    """Return what a chain of derivatives and nonlocal operators acts on."""
    while isinstance(quantity, sympy.Derivative | FracLaplace):
        quantity = quantity.args[0]
    return quantity


def derivative_order(expression: Expr, fields: set[str], along: Collection[str] = "xyzt") -> float:
    """Return the order of an expression in these fields, or -inf if it has none of them.

    Only derivatives `along` those coordinates count. A fractional Laplacian has the order alpha in
    space, or 2 if alpha is not a number.
    """
    if isinstance(expression, AppliedUndef):
        return 0 if expression.name in fields else -float("inf")
    if isinstance(expression, sympy.Derivative):
        return derivative_order(expression.expr, fields, along) + sum(
            axis.name in along for axis in expression.variables
        )
    if isinstance(expression, FracLaplace):
        operand, alpha = expression.args
        return derivative_order(operand, fields, along) + (set(along) != {"t"}) * (
            float(alpha) if alpha.is_Number else 2
        )
    return max(
        (derivative_order(part, fields, along) for part in expression.args), default=-float("inf")
    )


def partial_derivative(expression: Expr, quantity: Expr) -> Expr:
    """Return the derivative by one of the `quantities`, with every other fixed."""
    stand_ins = {part: sympy.Dummy(real=True) for part in quantities(expression)}
    if quantity not in stand_ins:
        return ZERO
    derivative = expression.xreplace(stand_ins).diff(stand_ins[quantity])
    return derivative.xreplace({stand_in: part for part, stand_in in stand_ins.items()})


def affine_parts(expression: Expr, chosen: Callable[[Expr], bool]) -> dict[Expr, Expr] | None:
    """Write an expression as c₀ + Σ cᵢ qᵢ, where the qᵢ are its `chosen` quantities.

    Returns each cᵢ by qᵢ, with c₀ under the key 1, or None if the expression is not affine in them.
    """
    if not any(map(chosen, quantities(expression))):
        return {ONE: expression}
    if quantities(expression) == {expression}:
        return {expression: ONE}
    if not isinstance(expression, sympy.Add | sympy.Mul | Where):
        return None
    splits = [parts for item in expression.args if (parts := affine_parts(item, chosen))]
    varying = [set(parts) != {ONE} for parts in splits]
    if len(splits) < len(expression.args):
        return None
    keys = list(dict.fromkeys(key for parts in splits for key in parts))
    if isinstance(expression, sympy.Add):
        return {key: sympy.Add(*(parts.get(key, ZERO) for parts in splits)) for key in keys}
    if isinstance(expression, Where):
        condition, first, second = splits
        branches = {key: (first.get(key, ZERO), second.get(key, ZERO)) for key in keys}
        return None if varying[0] else {k: Where(condition[ONE], *b) for k, b in branches.items()}
    if sum(varying) > 1:
        return None
    carrier = splits.pop(varying.index(True))
    factor = sympy.Mul(*(parts[ONE] for parts in splits))
    return {key: factor * coefficient for key, coefficient in carrier.items()}


DISPLAY_NAMES = {
    Step: "step",
    Where: "where",
    Larger: "max",
    Delta: "delta",
    FracLaplace: "frac_laplace",
    Exp: "exp",
    Total: "integral",
    Mean: "mean",
    Maximum: "maximum",
    At: "at",
    Called: "call",
}


class _Printer(StrPrinter):
    def _print_Float(self, number: Any) -> str:
        return f"{float(number):.6g}"

    def _print_Symbol(self, name: Any) -> str:
        return str(
            name.name.replace("normal ", "n_").removeprefix("piece ").removeprefix("region ")
        )

    def _print_Derivative(self, derivative: Any) -> str:
        axes = [axis.name for axis in derivative.variables]
        if isinstance(derivative.expr, AppliedUndef):
            return f"{derivative.expr.name}_{''.join(axes)}"
        return f"diff({self._print(derivative.expr)}, {', '.join(axes)})"

    def _print_Function(self, call: Any) -> str:
        if isinstance(call, AppliedUndef):
            return str(call.name)
        name = DISPLAY_NAMES.get(type(call), type(call).__name__)
        return f"{name}({self.stringify(call.args, ', ')})"


def format_expr(expression: Expr) -> str:
    """Return an expression as text, much as a user would write it."""
    return str(_Printer().doprint(expression)).replace("**", "^")
