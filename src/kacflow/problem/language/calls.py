"""The meaning of the built-in functions: reductions, and functions of tensors and of scalars."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.language import tensors
from kacflow.problem.language.functions import REDUCTIONS, TENSOR_RANKS, UNARY_FUNCTIONS
from kacflow.problem.language.symbolic import (
    ZERO,
    At,
    FracLaplace,
    Larger,
    names_in,
    normal,
    piece_label,
    symbol,
)
from kacflow.problem.language.syntax import Node
from kacflow.problem.language.tensors import RANK_NAMES, Value, componentwise, scale, shape_of
from kacflow.problem.language.walker import Walker


def reduction_call(walker: Walker, node: Node, name: str) -> Value:
    """Translate `integral`, `mean`, `maximum`, `minimum` or `at`."""
    scope, first = walker.scope, node.children[0]
    if not scope.allows_reductions and (name == "at" or scope.measures is None):
        raise walker.error(node, f"{name} can be used only in outputs and observations.")
    labels = [] if name == "at" else _labels(walker, node, name)
    on_boundary = name == "at" or any(label.name.startswith("piece ") for label in labels)
    within = walker.within(on_boundary)
    operand = within.scalar(first) if name in ("maximum", "minimum") else within.visit(first)
    if name == "at":
        return componentwise(At, operand, *_point(walker, node))
    return componentwise(lambda part: _reduced(walker, node, name, part, labels), operand)


def _point(walker: Walker, node: Node) -> list[Expr]:
    """Return the coordinates that a call of `at` names."""
    axes, rest = walker.scope.axes, node.children[1:]
    named = {n.labels[0]: walker.scalar(n.children[0]) for n in rest if n.kind == "keyword"}
    named = walker.scope.spelling.by_own_axis(named)
    if (
        len(named) < len(rest)
        or set(named) != set(axes)
        or not all(v.is_Number for v in named.values())
    ):
        point = ", ".join(f"{walker.scope.spelling.name_of(axis)}=0" for axis in axes)
        advice = (
            " For a place that moves with the shape, take a mean or a maximum over a piece of the "
            "boundary, as in mean(e, x_max)."
        ) * any(v.free_symbols for v in named.values())
        raise walker.error(node, f"at takes a constant for each axis: at(e, {point}).{advice}")
    return [named[axis] for axis in axes]


def _reduced(walker: Walker, node: Node, name: str, inner: Expr, labels: list[Expr]) -> Expr:
    """Return a scalar's integral, mean or extreme, which is a constant outside outputs."""
    scope = walker.scope
    if inner == ZERO or (not inner.free_symbols and name != "integral"):
        return inner
    sign = -1 if name == "minimum" else 1
    reduced = REDUCTIONS[name](sign * inner, *labels)
    if scope.allows_reductions or scope.measures is None:
        return sign * reduced
    if names_in(inner) & set(scope.fields):
        raise walker.error(
            node, f"{name} can be used only in outputs and observations, if it has a field."
        )
    with _located(walker, node):
        return sign * scope.measures.evaluate(reduced)


def _labels(walker: Walker, node: Node, name: str) -> list[Expr]:
    """Return the symbol of the region or the piece that a reduction names, if it names one."""
    rest, measures = node.children[1:], walker.scope.measures
    if len(rest) > 1 or any(piece.kind not in ("name", "number") for piece in rest):
        raise walker.error(
            node, f"{name} takes an expression, and may name a piece of boundary or a region."
        )
    with _located(walker, node.children[-1]):
        return [(measures.label if measures else piece_label)(each.labels[0]) for each in rest]


@contextmanager
def _located(walker: Walker, node: Node) -> Iterator[None]:
    """Make any `InputError` that is raised within point at this node."""
    try:
        yield
    except InputError as fault:
        raise walker.error(node, str(fault)) from None


def tensor_call(walker: Walker, node: Node, name: str, arguments: list[Any]) -> Value:
    """Translate a function of vectors or tensors, or a derivative that gives one."""
    axes, angles = walker.scope.axes, walker.scope.radial_power
    first, *rest = _ranked(walker, node, name, arguments)
    frame = (
        lambda part, index: walker.derivative(node, part, [axes[index]]),
        len(axes),
        angles,
        symbol(axes[0]),
    )
    match name:
        case "grad":
            result = tensors.gradient(first, *frame)
        case "div":
            result = tensors.divergence(first, *frame)
        case "laplace":
            result = tensors.divergence(tensors.gradient(first, *frame), *frame)
        case "dn":
            result = tensors.dot(tensors.gradient(first, *frame), tuple(map(normal, axes)))
        case "dot":
            result = tensors.dot(first, *rest)
        case "inner":
            result = tensors.inner(first, *rest)
        case "outer":
            result = tuple(scale(rest[0], part) for part in first)
        case "norm":
            result = sympy.sqrt(tensors.inner(first, first))
        case "tr":
            result = tensors.trace(first)
        case "transpose":
            result = tensors.transpose(first)
        case _:
            result = componentwise(lambda a, b: (a + b) / 2, first, tensors.transpose(first))
    return walker.collapsed(result)


def _ranked(walker: Walker, node: Node, name: str, arguments: list[Any]) -> list[Any]:
    """Check the ranks and the lengths of a function's arguments.

    On one axis, a scalar serves as a vector or as a tensor.
    """
    axes, ranks, checked = len(walker.scope.axes), TENSOR_RANKS[name], []
    for child, value in zip(node.children, arguments, strict=True):
        while axes == 1 and len(shape_of(value)) < min(ranks):
            value = (value,)
        if (rank := len(shape_of(value))) not in ranks:
            needed = " or ".join(RANK_NAMES[each] for each in ranks)
            example = ", such as grad(u)" * (rank == 0)
            raise walker.error(
                child, f"this is {RANK_NAMES[rank]}, and {needed} is needed{example}."
            )
        checked.append(value)
    shapes, size = list(map(shape_of, checked)), axes + walker.scope.radial_power
    if name in ("grad", "div", "laplace", "dn"):
        fits = shapes[0] in ((), (axes,), (size, size))
    elif name == "dot" and len(shapes[0]) != len(shapes[1]):
        fits = sorted(shapes, key=len) in ([(axes,), (axes, axes)], [(axes,), (size, size)])
    else:
        fits = len(set(shapes)) == 1 and len(set(shapes[0])) <= 1
    if not fits or not axes:
        raise walker.error(node, "these vectors do not have as many components as they need.")
    return checked


def scalar_call(walker: Walker, node: Node, name: str, first: Expr, *rest: Expr) -> Value:
    """Translate a built-in function whose arguments are scalars."""
    match name:
        case "atan2":
            return sympy.atan2(first, *rest)
        case "max":
            return reduce(Larger, rest, first)
        case "min":
            return -reduce(Larger, (-other for other in rest), -first)
        case "inv_laplace":
            return -FracLaplace(first, -2)
        case "frac_laplace":
            if names_in(rest[0]) & {*walker.scope.axes, "t"}:
                raise walker.error(node, "alpha must not vary in space or time.")
            return FracLaplace(first, *rest)
    return UNARY_FUNCTIONS[name](first)
