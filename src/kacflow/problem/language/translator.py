"""The meaning of expressions: a syntax tree to SymPy. No text is ever handed to SymPy."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from kacflow.errors import suggest
from kacflow.problem.language import tensors
from kacflow.problem.language.calls import reduction_call, scalar_call, tensor_call
from kacflow.problem.language.functions import (
    ARGUMENT_COUNTS,
    COMPARISON_FUNCTIONS,
    REDUCTIONS,
    TENSOR_RANKS,
    VARIADIC_FUNCTIONS,
)
from kacflow.problem.language.symbolic import (
    ONE,
    Called,
    Piecewise,
    Where,
    derivative_order,
    mask_reductions,
    names_in,
    normal,
    symbol,
)
from kacflow.problem.language.syntax import Node
from kacflow.problem.language.tensors import Value, componentwise, scale, shape_of
from kacflow.problem.language.walker import Walker, as_number


def signed_summands(node: Node, sign: int) -> Iterator[tuple[int, Node]]:
    """Yield each summand of a tree after its sign, through any nested sums."""
    if node.kind != "sum":
        yield sign, node
        return
    for label, child in zip(("+", *node.labels), node.children, strict=True):
        yield from signed_summands(child, sign if label == "+" else -sign)


class Translator(Walker):
    """Gives each kind of node its meaning."""

    def _number(self, node: Node) -> Value:
        return as_number(float(node.labels[0]))

    def _name(self, node: Node) -> Value:
        (name,) = node.labels
        if name in self.scope.spelling.by_axis.keys() & self.scope.spelling.written:
            raise self.error(node, f"'{name}' is not declared. {self.coordinates_sentence}")
        if name in self.scope.names:
            return self.off_boundary_checked(node, self.scope.names[name])
        if name == "pi":
            return as_number(math.pi)
        if name == "eye" and self.scope.axes:
            return self.collapsed(tensors.identity(len(self.scope.axes) + self.scope.radial_power))
        if name == "normal" and self.scope.axes:
            outward = self.collapsed(tuple(map(normal, self.scope.axes)))
            return self.off_boundary_checked(node, outward)
        base, axes = self.scope.split_suffix(name) or ("", "")
        if base not in self.scope.names or not set(axes) <= set(self.scope.names):
            raise self.error(node, f"'{name}' is not declared. {self.suggestion(name)}")
        value = self.scope.names[base]
        if not set(axes) <= names_in(sympy.Tuple(*tensors.scalars_in(value))):
            raise self.error(
                node,
                f"'{name}' is not declared, and '{base}' is no function of "
                f"{' and '.join(dict.fromkeys(axes))} to differentiate. Is a parameter missing?",
            )
        value = self.off_boundary_checked(node, value)
        return componentwise(lambda part: self.derivative(node, part, axes), value)

    def off_boundary_checked(self, node: Node, value: Value) -> Value:
        """Return a name's value, unless it has the normal where there is none."""
        normals = set(map(normal, self.scope.axes))
        if not self.scope.on_boundary and any(
            part.free_symbols & normals and mask_reductions(part).free_symbols & normals
            for part in tensors.scalars_in(value)
        ):
            raise self.error(
                node,
                "this uses the boundary's normal. Use it under [boundary], or in an output on a "
                "piece of the boundary, as in integral(e, NAME).",
            )
        return value

    def suggestion(self, name: str) -> str:
        """Say what an undeclared name may have been meant for."""
        base, _, suffix = name.rpartition("_")
        if base in self.scope.names and suffix and set(suffix) <= set("xyzt"):
            return self.coordinates_sentence
        if name in ARGUMENT_COUNTS:
            return f"To call the function, write {name}(...)."
        if self.scope.split_suffix(name):
            return suggest(name, [*(f"{known}_{suffix}" for known in self.scope.names)])
        return suggest(name, [*map(self.scope.spelling.name_of, self.scope.names), "pi"])

    @property
    def coordinates_sentence(self) -> str:
        """A sentence that lists the coordinates, by the user's names."""
        ranges = (self.scope.spelling.name_of(a) for a in "xyzt" if a in self.scope.names)
        return f"The domain has ranges for {', '.join(ranges)} only."

    def _vector(self, node: Node) -> Value:
        """Translate a list of components, or of a tensor's rows."""
        axes = len(self.scope.axes)
        items: Any = tuple(map(replace(self, component=None).visit, node.children))
        if not any(isinstance(item, tuple) for item in items):
            if len(items) != axes:
                raise self.error(node, f"a vector needs {axes} components here.")
            return tuple(map(self.scalar, node.children)) if self.component is not None else items
        if {*map(shape_of, items)} != {(axes,)} or len(items) != axes:
            raise self.error(node, f"a tensor needs {axes} rows of {axes} components here.")
        return items

    def _negate(self, node: Node) -> Value:
        return scale(self.visit(node.children[0]), -ONE)

    def _power(self, node: Node) -> Value:
        base, exponent = map(self.scalar, node.children)
        if base.is_Number and exponent.is_Number:  # in floats, since 9^9^9 is vast when exact
            result = float(base) ** float(exponent)
            return sympy.I if isinstance(result, complex) else as_number(result)
        return base**exponent

    def _sum(self, node: Node) -> Value:
        signs, nodes = zip(*signed_summands(node, 1), strict=True)
        values = [scale(self.visit(child), s * ONE) for s, child in zip(signs, nodes, strict=True)]
        self.common_shape(nodes, values)
        return componentwise(sympy.Add, *values)

    def _product(self, node: Node) -> Value:
        values = [
            self.visit(child) if label == "*" else self.validate(child, 1 / self.scalar(child))
            for label, child in zip(("*", *node.labels), node.children, strict=True)
        ]
        arrays = [value for value in values if isinstance(value, tuple)]
        if len(arrays) > 1:
            raise self.error(node, "to multiply two vectors or tensors, write dot(a, b).")
        factor = sympy.Mul(*(value for value in values if not isinstance(value, tuple)))
        return scale(arrays[0], factor) if arrays else factor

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
            return reduction_call(self, node, name)
        if name == "dn" and not self.scope.on_boundary:
            raise self.error(node, "dn is the normal derivative. Use it under [boundary].")
        if name not in ARGUMENT_COUNTS:
            raise self.error(node, f"'{name}' is not a function. {suggest(name, ARGUMENT_COUNTS)}")
        count = ARGUMENT_COUNTS[name]
        if supplied < count or (supplied > count and name not in VARIADIC_FUNCTIONS):
            raise self.error(node, f"{name} takes {count} argument(s), and was given {supplied}.")
        if name == "sum":
            return self.sum_call(node)
        if name in TENSOR_RANKS:
            # Within sum(...), the gradient of each component is still one vector.
            whole = self if name in ("grad", "laplace", "dn") else replace(self, component=None)
            return tensor_call(self, node, name, list(map(whole.visit, node.children)))
        if name == "where":
            condition, *nodes = node.children
            self.common_shape(nodes, branches := list(map(self.visit, nodes)))
            return componentwise(Where, self.scalar(condition), *branches)
        if name == "diff":
            value, *coordinates = self.visit(node.children[0]), *map(self.scalar, node.children[1:])
            if not set(coordinates) <= set(map(symbol, (*self.scope.axes, "t"))):
                raise self.error(node, "diff takes an expression, and then coordinates.")
            axes = [axis.name for axis in coordinates]
            return componentwise(lambda part: self.derivative(node, part, axes), value)
        return scalar_call(self, node, name, *map(self.scalar, node.children))

    def _index(self, node: Node) -> Value:
        value: Any = replace(self, component=None).visit(node.children[0])
        if not isinstance(value, tuple):
            raise self.error(
                node, f"'{self.text_of(node)}' is no vector. With domain.dimensions, x is one."
            )
        index = self.components(node, len(value))
        return value[index] if isinstance(index, int) else tuple(value[i] for i in index)

    def text_of(self, index: Node) -> str:
        """Return the text of what an index is taken of."""
        return self.source.text[index.children[0].start : index.children[0].end]

    def components(self, node: Node, length: int) -> int | tuple[int, ...]:
        """Return the components that an index or a slice takes of a vector of this length."""
        name, parts = self.text_of(node), node.labels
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

    def within(self, on_boundary: bool) -> "Translator":
        """Return the translator for a reduction's operand, which is in a region or on a piece."""
        return Translator(replace(self.scope, on_boundary=on_boundary), self.source)


class FluxTranslator(Translator):
    """Leaves the last derivative in space unevaluated, where its operand has a field's gradient."""

    def derivative(self, node: Node, value: Expr, axes: Sequence[str]) -> Expr:
        """Differentiate along each of these coordinates, with time first."""

        def is_held(part: Expr) -> bool:
            return isinstance(part, sympy.Derivative) and not isinstance(part.expr, AppliedUndef)

        def evaluated(part: Expr) -> Expr:
            return Translator.derivative(self, node, part.expr, [a.name for a in part.variables])

        *earlier, last = sorted(axes, key=lambda axis: axis != "t")
        value = super().derivative(node, value.replace(is_held, evaluated), earlier)
        is_flux = last != "t" and derivative_order(value, set(self.scope.fields), "xyz") == 1
        if is_flux and not isinstance(value, sympy.Derivative):
            return sympy.Derivative(value, symbol(last))
        return super().derivative(node, value, [last])
