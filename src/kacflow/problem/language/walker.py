"""Walking a syntax tree, with a check on the size and the shape of each value on the way."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

import sympy
from sympy import Expr

from kacflow import limits
from kacflow.errors import InputError
from kacflow.problem.language import tensors
from kacflow.problem.language.axis_names import AxisNames
from kacflow.problem.language.symbolic import ZERO, Reduction, jumps_along, symbol, tree_size
from kacflow.problem.language.syntax import Node, Source
from kacflow.problem.language.tensors import RANK_NAMES, Value, componentwise, shape_of


class Measures(Protocol):
    """What reductions need to know of the domain. Each method may raise `InputError`."""

    def label(self, name: str) -> Expr:
        """Return the symbol by which a reduction names a region or a piece of the boundary."""

    def evaluate(self, reduction: Expr) -> Expr:
        """Return the value of a reduction that has no field in it."""


@dataclass(frozen=True)
class Names:
    """What names mean in an expression.

    Attributes:
        axes: The axes of space.
        names: The value of everything that is declared, coordinates included.
        radial_power: The m in div(f) = f_x + m f / x, for a domain with radial symmetry.
        on_boundary: Whether `dn` and `normal` may be used.
        allows_reductions: Whether `integral`, `mean`, `maximum`, `minimum` and `at` may be used
            on fields. Otherwise each becomes a constant.
        fields: Which of the names are fields.
        measures: The domain, once it has been read.
        spelling: What the user calls the axes. `names` has both those names and the axes' own.
    """

    axes: tuple[str, ...]
    names: Mapping[str, Value]
    radial_power: int = 0
    on_boundary: bool = False
    allows_reductions: bool = False
    fields: tuple[str, ...] = ()
    measures: Measures | None = None
    spelling: AxisNames = field(default_factory=AxisNames)

    def split_suffix(self, name: str) -> tuple[str, str] | None:
        """Split `u_xy` into ("u", "xy"), or return None unless the suffix spells coordinates."""
        for index in reversed(range(1, len(name))):  # a coordinate's name may have underscores
            if name[index] == "_" and (
                axes := self.spelling.spelt(name[index + 1 :], (*self.axes, "t"))
            ):
                return name[:index], axes
        return None


def as_number(value: float) -> Expr:
    """Keep small integers exact, so that `u^2` is a square and `u - u` is zero."""
    is_small_integer = abs(value) <= 1024 and value == int(value)
    return sympy.Integer(int(value)) if is_small_integer else sympy.Float(value)


@dataclass(frozen=True)
class Walker(ABC):
    """Walks a syntax tree. `visit` hands a node to the method that is named `_<kind>`."""

    scope: Names
    source: Source
    component: int | None = None  # within sum(...), where a vector stands for each in turn
    lengths: set[int] = field(default_factory=set)  # of those vectors
    sum_cache: dict[Node, Expr] = field(default_factory=dict)  # so that nesting them costs no more

    @abstractmethod
    def within(self, on_boundary: bool) -> "Walker":
        """Return the walker for a reduction's operand, which is in a region or on a piece."""

    def error(self, node: Node, message: str) -> InputError:
        """Return an error that points at this node."""
        return self.source.error(message, node.start, node.end)

    def visit(self, node: Node) -> Value:
        """Translate a node, which may be a scalar, a vector or a tensor."""
        try:
            value = getattr(self, f"_{node.kind}")(node)
        except (ZeroDivisionError, OverflowError) as fault:
            raise self.error(node, "this is not a finite real number.") from fault
        if isinstance(value, tuple) and self.component is not None:
            self.lengths.add(len(value))
            value = value[self.component % len(value)]
        return componentwise(lambda part: self.validate(node, part), value)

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
            value = value if unreal else as_number(constant.real)
        if unreal or not all(math.isfinite(number) for number in value.atoms(sympy.Number)):
            raise self.error(node, "this is not a finite real number.")
        return value

    def scalar(self, node: Node) -> Expr:
        """Translate a node that must be a scalar."""
        value = self.visit(node)
        if isinstance(value, tuple):
            kind = RANK_NAMES[len(shape_of(value))]
            raise self.error(
                node, f"this is {kind}, and a scalar is needed. Use dot, div, norm or an index."
            )
        return value

    def summands(self, nodes: Sequence[Node]) -> list[Any]:
        """Translate an equation's summands, as scalars or as vectors with one length."""
        values = [self.collapsed(self.visit(node)) for node in nodes]
        shape = self.common_shape(nodes, values)
        if shape not in ((), (len(self.scope.axes),)):
            node = nodes[list(map(shape_of, values)).index(shape)]
            raise self.error(
                node, "an equation holds scalars, or vectors with a component for each axis."
            )
        return [(ZERO,) * shape[0] if shape and value == ZERO else value for value in values]

    def common_shape(self, nodes: Sequence[Node], values: Sequence[Value]) -> tuple[int, ...]:
        """Return the shape of values that are added or chosen between. The number 0 has any."""
        shapes = [(node, shape_of(v)) for node, v in zip(nodes, values, strict=True) if v != ZERO]
        for (_, first), (node, second) in pairwise(shapes):
            if len(first) != len(second):
                low, high = (RANK_NAMES[rank] for rank in sorted(map(len, (first, second))))
                raise self.error(node, f"{low} cannot be added to {high}, or stand for one.")
            if first != second:
                raise self.error(node, f"these {RANK_NAMES[len(first)][2:]}s differ in length.")
        return shapes[0][1] if shapes else ()

    def collapsed(self, value: Value) -> Value:
        """Return a vector or a tensor that has one component as a scalar."""
        first, *others = tensors.scalars_in(value)
        return value if others else first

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
