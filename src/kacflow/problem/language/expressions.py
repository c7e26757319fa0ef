"""The meaning of expressions: a syntax tree to SymPy. No text is ever handed to SymPy."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise
from typing import Protocol, TypeAlias

import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.problem.language.functions import (
    ARGUMENT_COUNTS,
    COMPARISON_FUNCTIONS,
    REDUCTIONS,
    UNARY_FUNCTIONS,
    VARIADIC_FUNCTIONS,
)
from kacflow.problem.language.symbolic import (
    ONE,
    At,
    Called,
    FracLaplace,
    Larger,
    Piecewise,
    Reduction,
    Where,
    jumps_along,
    names_in,
    normal,
    piece_label,
    symbol,
    tree_size,
)
from kacflow.problem.language.syntax import Node, Source, parse_equation, parse_expression

Vector = tuple[Expr, ...]
Value: TypeAlias = Expr | Vector


@dataclass(frozen=True)
class Term:
    """One summand of an equation, moved to its left side, with the words that the user wrote."""

    text: str
    value: Expr


@dataclass(frozen=True)
class Equation:
    """An equation as terms that sum to zero, and the text that it came from."""

    source: Source
    terms: tuple[Term, ...]


class Measures(Protocol):
    """What reductions need to know of the domain. Each method may raise `InputError`."""

    def label(self, name: str) -> Expr:
        """Return the symbol by which a reduction names a region or a piece of the boundary."""

    def evaluate(self, reduction: Expr) -> Expr:
        """Return the value of a reduction that has no field in it."""


@dataclass(frozen=True)
class Scope:
    """What names mean in an expression. Its methods translate text to SymPy.

    Attributes:
        axes: The axes of space.
        names: The value of everything that is declared, coordinates included.
        radial_power: The m in div(f) = f_x + m f / x, for a domain with radial symmetry.
        on_boundary: Whether `dn` may be used.
        allows_reductions: Whether `integral`, `mean`, `maximum`, `minimum` and `at` may be used
            on fields. Otherwise each becomes a constant.
        fields: Which of the names are fields.
        measures: The domain, once it has been read.
    """

    axes: tuple[str, ...]
    names: Mapping[str, Value]
    radial_power: int = 0
    on_boundary: bool = False
    allows_reductions: bool = False
    fields: tuple[str, ...] = ()
    measures: Measures | None = None

    def translator(self, source: Source) -> "Translator":
        """Return what gives this text its meaning."""
        return Translator(self, source)

    def value(self, source: Source) -> Value:
        """Translate an expression, which may be a scalar or a vector."""
        return self.translator(source).visit(parse_expression(source))

    def scalar(self, source: Source) -> Expr:
        """Translate an expression that must be a scalar."""
        return self.translator(source).scalar(parse_expression(source))

    def equation(self, source: Source) -> Equation:
        """Translate an equation, with each summand moved to the left as one term."""
        left, right = parse_equation(source)
        translator = self.translator(source)
        terms = [
            Term(source.text[node.start : node.end], sign * translator.scalar(node))
            for sign, node in [*_summands(left, 1), *_summands(right, -1)]
        ]
        return Equation(source, tuple(terms))

    def split_suffix(self, name: str) -> tuple[str, str] | None:
        """Split `u_xy` into ("u", "xy"), or return None unless the suffix spells coordinates."""
        base, _, suffix = name.rpartition("_")
        return (base, suffix) if base and suffix and set(suffix) <= {*self.axes, "t"} else None


def _summands(node: Node, sign: int) -> Iterator[tuple[int, Node]]:
    """Yield each summand of a tree after its sign, through any nested sums."""
    if node.kind != "sum":
        yield sign, node
        return
    for label, child in zip(("+", *node.labels), node.children, strict=True):
        yield from _summands(child, sign if label == "+" else -sign)


def _number(value: float) -> Expr:
    """Keep small integers exact, so that `u^2` is a square and `u - u` is zero."""
    is_small_integer = abs(value) <= 1024 and value == int(value)
    return sympy.Integer(int(value)) if is_small_integer else sympy.Float(value)


@dataclass(frozen=True)
class Translator:
    """Walks a syntax tree. `visit` hands a node to the method that is named `_<kind>`."""

    scope: Scope
    source: Source
    component: int | None = None  # within sum(...), where a vector stands for each in turn
    lengths: set[int] = field(default_factory=set)  # of those vectors
    sum_cache: dict[Node, Expr] = field(default_factory=dict)  # so that nesting them costs no more

    def error(self, node: Node, message: str) -> InputError:
        """Return an error that points at this node."""
        return self.source.error(message, node.start, node.end)

    def visit(self, node: Node) -> Value:
        """Translate a node, which may be a scalar or a vector."""
        try:
            value = getattr(self, f"_{node.kind}")(node)
        except (ZeroDivisionError, OverflowError) as fault:
            raise self.error(node, "this is not a finite real number.") from fault
        if isinstance(value, tuple) and self.component is not None:
            self.lengths.add(len(value))
            value = value[self.component % len(value)]
        if isinstance(value, tuple):
            return tuple(self.validate(node, component) for component in value)
        return self.validate(node, value)

    def validate(self, node: Node, value: Expr) -> Expr:
        """Bound each intermediate result, so that no later step can take long."""
        nodes, depth = tree_size(value)
        max_nodes = limits.EXPRESSION_NODES * (1 + len(self.scope.axes) // 32)
        if nodes > max_nodes or depth > 2 * limits.EXPRESSION_NESTING:
            raise self.error(
                node,
                "with its parameters and derivatives written out, this is past the limit of "
                f"{max_nodes} operations or {2 * limits.EXPRESSION_NESTING} levels.",
            )
        unreal = value.has(sympy.I, sympy.zoo, sympy.nan)
        if not unreal and not value.free_symbols and not value.has(Reduction):
            constant = complex(value)
            unreal = bool(constant.imag) or not math.isfinite(constant.real)
            value = value if unreal else _number(constant.real)
        if unreal or not all(math.isfinite(number) for number in value.atoms(sympy.Number)):
            raise self.error(node, "this is not a finite real number.")
        return value

    def scalar(self, node: Node) -> Expr:
        """Translate a node that must be a scalar."""
        value = self.visit(node)
        if isinstance(value, tuple):
            raise self.error(node, "this is a vector, and a scalar is needed. Use dot or div.")
        return value

    def vector(self, node: Node) -> Vector:
        """Translate a node that must be a vector. On one axis, a scalar is one."""
        value = self.visit(node)
        if isinstance(value, tuple):
            return value
        if len(self.scope.axes) > 1:
            raise self.error(node, "this is a scalar, and a vector is needed, such as grad(u).")
        return (value,)

    def derivative(self, node: Node, value: Expr, axes: Sequence[str]) -> Expr:
        """Differentiate along each of these coordinates in turn."""
        for axis in map(symbol, axes):
            # The derivative of a jump is zero almost everywhere, which would lose the jump.
            lazy = jumps_along(value, axis)
            value = self.validate(node, sympy.Derivative(value, axis) if lazy else value.diff(axis))
            orders = [part.derivative_count for part in value.atoms(sympy.Derivative)]
            if max([len(axes), *orders]) > limits.DERIVATIVE_ORDER:
                raise self.error(
                    node, f"the limit is derivatives of order {limits.DERIVATIVE_ORDER}."
                )
        return value

    def _number(self, node: Node) -> Value:
        return _number(float(node.labels[0]))

    def _name(self, node: Node) -> Value:
        (name,) = node.labels
        if name in self.scope.names:
            return self.scope.names[name]
        if name == "pi":
            return _number(math.pi)
        base, axes = self.scope.split_suffix(name) or ("", "")
        if base not in self.scope.names or not set(axes) <= set(self.scope.names):
            raise self.error(node, f"'{name}' is not declared. {self.suggestion(name)}")
        value = self.scope.names[base]
        if isinstance(value, tuple) or not set(axes) <= names_in(value):
            raise self.error(
                node,
                f"'{name}' is not declared, and '{base}' is no scalar function of "
                f"{' and '.join(dict.fromkeys(axes))} to differentiate. Is a parameter missing?",
            )
        return self.derivative(node, value, axes)

    def suggestion(self, name: str) -> str:
        """Say what an undeclared name may have been meant for."""
        base, _, suffix = name.rpartition("_")
        if base in self.scope.names and suffix and set(suffix) <= set("xyzt"):
            ranges = [axis for axis in "xyzt" if axis in self.scope.names]
            return f"The domain has ranges for {', '.join(ranges)} only."
        if name in ARGUMENT_COUNTS:
            return f"To call the function, write {name}(...)."
        if self.scope.split_suffix(name):
            return suggest(name, [*(f"{known}_{suffix}" for known in self.scope.names)])
        return suggest(name, [*self.scope.names, "pi"])

    def _vector(self, node: Node) -> Value:
        if len(node.children) != len(self.scope.axes):
            raise self.error(node, f"a vector needs {len(self.scope.axes)} components here.")
        return tuple(map(self.scalar, node.children))

    def _negate(self, node: Node) -> Value:
        return _scale(self.visit(node.children[0]), -ONE)

    def _power(self, node: Node) -> Value:
        base, exponent = map(self.scalar, node.children)
        if base.is_Number and exponent.is_Number:  # in floats, since 9^9^9 is vast when exact
            result = float(base) ** float(exponent)
            return sympy.I if isinstance(result, complex) else _number(result)
        return base**exponent

    def _sum(self, node: Node) -> Value:
        values = [_scale(self.visit(child), sign * ONE) for sign, child in _summands(node, 1)]
        vectors = [value for value in values if isinstance(value, tuple)]
        if not vectors:
            return sympy.Add(*values)
        if len(set(map(len, vectors))) > 1:
            raise self.error(node, "these vectors differ in length.")
        if len(vectors) < len(values):
            raise self.error(node, "a scalar cannot be added to a vector.")
        return tuple(sympy.Add(*components) for components in zip(*vectors, strict=True))

    def _product(self, node: Node) -> Value:
        values = [
            self.visit(child) if label == "*" else self.validate(child, 1 / self.scalar(child))
            for label, child in zip(("*", *node.labels), node.children, strict=True)
        ]
        vectors = [value for value in values if isinstance(value, tuple)]
        if len(vectors) > 1:
            raise self.error(node, "to multiply two vectors, write dot(a, b).")
        factor = sympy.Mul(*(value for value in values if not isinstance(value, tuple)))
        return _scale(vectors[0], factor) if vectors else factor

    def _compare(self, node: Node) -> Value:
        pairs = zip(node.labels, pairwise(map(self.scalar, node.children)), strict=True)
        return sympy.Mul(
            *(COMPARISON_FUNCTIONS[sign](left - right) for sign, (left, right) in pairs)
        )

    def _and(self, node: Node) -> Value:
        return sympy.Mul(*(Where(self.scalar(child), 1, 0) for child in node.children))

    def _or(self, node: Node) -> Value:
        return 1 - sympy.Mul(*(Where(self.scalar(child), 0, 1) for child in node.children))

    def _call(self, node: Node) -> Value:
        (name,) = node.labels
        supplied = len(node.children)
        if name in self.scope.names:
            return self.declared_call(node, name)
        if name in REDUCTIONS:
            return self.reduction(node, name)
        if name == "dn" and not self.scope.on_boundary:
            raise self.error(node, "dn is the normal derivative. Use it under [boundary].")
        if name not in ARGUMENT_COUNTS:
            raise self.error(node, f"'{name}' is not a function. {suggest(name, ARGUMENT_COUNTS)}")
        count = ARGUMENT_COUNTS[name]
        if supplied < count or (supplied > count and name not in VARIADIC_FUNCTIONS):
            raise self.error(node, f"{name} takes {count} argument(s), and was given {supplied}.")
        if name == "sum":
            return self.sum_call(node)
        if name in ("div", "dot"):
            unindexed = replace(self, component=None)
            return self.vector_call(node, name, *map(unindexed.vector, node.children))
        return self.scalar_call(node, name, *map(self.scalar, node.children))

    def _index(self, node: Node) -> Value:
        name = node.labels[0]
        value = self._name(replace(node, labels=(name,)))
        if not isinstance(value, tuple):
            raise self.error(node, f"'{name}' is no vector. With domain.dimensions, x is one.")
        index = self.components(node, len(value))
        return value[index] if isinstance(index, int) else tuple(value[i] for i in index)

    def components(self, node: Node, length: int) -> int | tuple[int, ...]:
        """Return the components that an index or a slice takes of a vector of this length."""
        name, *parts = node.labels
        bounds = [int(part) if part else None for part in parts]
        if len(bounds) == 1 and -length <= int(parts[0]) < length:
            return int(parts[0]) % length
        if len(bounds) == 1 or bounds[2:] == [0] or not range(length)[slice(*bounds)]:
            raise self.error(node, f"this picks none of the {length} components of '{name}'.")
        return tuple(range(length)[slice(*bounds)])

    def sum_call(self, node: Node) -> Expr:
        """Translate `sum(e)`, by translating `e` once for each component of its vectors."""
        if node not in self.sum_cache:
            inner = replace(self, component=0, lengths=set())
            first = inner.scalar(node.children[0])
            if len(inner.lengths) != 1:
                raise self.error(node, "sum needs one or more vectors, all of the same length.")
            others = (
                replace(inner, component=i).scalar(node.children[0])
                for i in range(1, *inner.lengths)
            )
            self.sum_cache[node] = sympy.Add(first, *others)
        return self.sum_cache[node]

    def _keyword(self, node: Node) -> Value:
        raise self.error(node, "only at(...) takes a named value. To compare, write '=='.")

    def declared_call(self, node: Node, name: str) -> Expr:
        """Translate a call of a tabulated, random or unknown function at other arguments."""
        value = self.scope.names[name]
        if isinstance(value, Piecewise) and type(value).__name__ == name:
            if len(node.children) == len(value.args):
                return value.func(*map(self.scalar, node.children))
        elif (
            isinstance(value, AppliedUndef)
            and value.name not in self.scope.fields
            and len(node.children) == len(value.args) == 1
        ):
            argument = self.scalar(node.children[0])
            return value if argument == value.args[0] else Called(value, argument)
        raise self.error(node, f"'{name}' is a value, and cannot be called so. Is a '*' missing?")

    def reduction(self, node: Node, name: str) -> Expr:
        """Translate `integral`, `mean`, `maximum`, `minimum` or `at`."""
        scope, (first, *rest) = self.scope, node.children
        if not scope.allows_reductions and (name == "at" or scope.measures is None):
            raise self.error(node, f"{name} can be used only in outputs and observations.")
        labels = [] if name == "at" else self.labels(node, name)
        on_boundary = name == "at" or any(label.name.startswith("piece ") for label in labels)
        inner = Translator(replace(scope, on_boundary=on_boundary), self.source).scalar(first)
        if name == "at":
            named = {n.labels[0]: self.scalar(n.children[0]) for n in rest if n.kind == "keyword"}
            if (
                len(named) < len(rest)
                or set(named) != set(self.scope.axes)
                or not all(v.is_Number for v in named.values())
            ):
                point = ", ".join(f"{axis}=0" for axis in self.scope.axes)
                raise self.error(node, f"at takes a constant for each axis: at(e, {point}).")
            return At(inner, *(named[axis] for axis in self.scope.axes))
        if not inner.free_symbols and name != "integral":
            return inner
        sign = -1 if name == "minimum" else 1
        reduced = REDUCTIONS[name](sign * inner, *labels)
        if scope.allows_reductions or scope.measures is None:
            return sign * reduced
        if names_in(inner) & set(scope.fields):
            raise self.error(
                node, f"{name} can be used only in outputs and observations, if it has a field."
            )
        with self.located(node):
            return sign * scope.measures.evaluate(reduced)

    def labels(self, node: Node, name: str) -> list[Expr]:
        """Return the symbol of the region or the piece that a reduction names, if it names one."""
        rest, measures = node.children[1:], self.scope.measures
        if len(rest) > 1 or any(piece.kind not in ("name", "number") for piece in rest):
            raise self.error(
                node, f"{name} takes an expression, and may name a piece of boundary or a region."
            )
        with self.located(node.children[-1]):
            return [(measures.label if measures else piece_label)(each.labels[0]) for each in rest]

    @contextmanager
    def located(self, node: Node) -> Iterator[None]:
        """Make any `InputError` that is raised within point at this node."""
        try:
            yield
        except InputError as fault:
            raise self.error(node, str(fault)) from None

    def vector_call(self, node: Node, name: str, first: Vector, second: Vector = ()) -> Expr:
        """Translate `dot` or `div`."""
        needed = len(self.scope.axes) if name == "div" else len(first)
        if {len(first), len(second or first)} != {needed}:
            raise self.error(node, "these vectors do not have as many components as they need.")
        if name == "dot":
            return sympy.Add(*(a * b for a, b in zip(first, second, strict=True)))
        pairs = zip(first, self.scope.axes, strict=True)
        flat = sympy.Add(*(self.derivative(node, component, [axis]) for component, axis in pairs))
        return flat + self.scope.radial_power * first[0] / symbol(self.scope.axes[0])

    def scalar_call(self, node: Node, name: str, first: Expr, *rest: Expr) -> Value:
        """Translate a built-in function whose arguments are scalars."""
        axes = self.scope.axes
        match name:
            case "atan2":
                return sympy.atan2(first, *rest)
            case "where":
                return Where(first, *rest)
            case "max":
                return reduce(Larger, rest, first)
            case "min":
                return -reduce(Larger, (-other for other in rest), -first)
            case "grad":
                gradient = tuple(self.derivative(node, first, [axis]) for axis in axes)
                return gradient if len(axes) > 1 else gradient[0]
            case "laplace":
                gradient = tuple(self.derivative(node, first, [axis]) for axis in axes)
                return self.vector_call(node, "div", gradient)
            case "dn":
                return sympy.Add(*(normal(a) * self.derivative(node, first, [a]) for a in axes))
            case "inv_laplace":
                return -FracLaplace(first, -2)
            case "frac_laplace":
                if names_in(rest[0]) & {*axes, "t"}:
                    raise self.error(node, "alpha must not vary in space or time.")
                return FracLaplace(first, *rest)
            case "diff":
                if not set(rest) <= set(map(symbol, (*axes, "t"))):
                    raise self.error(node, "diff takes an expression, and then coordinates.")
                return self.derivative(node, first, [axis.name for axis in rest])
        return UNARY_FUNCTIONS[name](first)


def _scale(value: Value, factor: Expr) -> Value:
    return tuple(factor * part for part in value) if isinstance(value, tuple) else factor * value
