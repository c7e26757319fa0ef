"""Arrays that are not yet computed: strided views of buffers, and formulas of them.

Slicing, transposing and broadcasting only change strides, and a chain of pointwise operations is
one formula. So neither needs a loop of its own. Every element is a double, whatever its type.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kacflow.graphs.graph import Shape

Region = Literal["constants", "work", "given"]


@dataclass(eq=False)
class Buffer:
    """A stretch of the constants or the workspace, or an argument or a result, which are "given".

    Its `offset` is settled once the whole program is known.
    """

    region: Region
    size: int
    offset: int = 0


class View(NamedTuple):
    """The elements of a buffer at `start + index·strides`, each moved on by any `shift`."""

    shape: Shape
    buffer: Buffer
    strides: Shape
    start: int = 0
    shift: "Value | None" = None


class Formula(NamedTuple):
    """A pointwise expression, in what C and JavaScript share, with `{}` for each operand.

    `terms` is how many numbers, views and operations it has in all.
    """

    shape: Shape
    form: str
    operands: "tuple[Value, ...]" = ()
    terms: int = 1


Value = View | Formula


def whole(buffer: Buffer, shape: Shape) -> View:
    """Return a buffer as an array, with the last axis varying fastest."""
    return View(shape, buffer, _row_major(shape))


def number(value: float, shape: Shape = ()) -> Formula:
    """Return an array that holds one number everywhere."""
    text = repr(float(value)).replace("inf", "INFINITY").replace("nan", "NAN")
    return Formula(shape, f"({text})" if text[0] == "-" else text)


def formula(form: str, *operands: Value) -> Formula:
    """Return a pointwise expression of operands that have one shape."""
    return Formula(operands[0].shape, form, operands, 1 + sum(map(terms_of, operands)))


def terms_of(value: Value) -> int:
    """Return how many numbers, views and operations go into one element."""
    if isinstance(value, Formula):
        return value.terms
    return 1 if value.shift is None else 1 + terms_of(value.shift)


def views_in(value: Value) -> Iterator[View]:
    """Yield every view that a value reads."""
    if isinstance(value, Formula):
        for operand in value.operands:
            yield from views_in(operand)
        return
    yield value
    if value.shift is not None:
        yield from views_in(value.shift)


def rearranged(
    value: Value, shape: Shape, axes: Sequence[int | None], steps: Shape = (), starts: Shape = ()
) -> Value:
    """Return the array of this shape whose k-th axis runs along `axes[k]` of the value, or none.

    It goes in `steps`, one for each new axis, from the element `starts`.
    """
    if isinstance(value, Formula):
        operands = tuple(rearranged(each, shape, axes, steps, starts) for each in value.operands)
        return Formula(shape, value.form, operands, value.terms)
    strides = [0 if axis is None else value.strides[axis] for axis in axes]
    if steps:
        strides = [stride * step for stride, step in zip(strides, steps, strict=True)]
    start = value.start + sum(i * stride for i, stride in zip(starts, value.strides, strict=False))
    shift = value.shift and rearranged(value.shift, shape, axes, steps, starts)
    return View(shape, value.buffer, tuple(strides), start, shift)


def transposed(value: Value, axes: Sequence[int]) -> Value:
    """Return the value with these axes, in this order. Of any other, it has the first element."""
    return rearranged(value, tuple(value.shape[axis] for axis in axes), axes)


def spread(value: Value, shape: Shape, places: Sequence[int]) -> Value:
    """Return the value broadcast to a shape, in which its axes are at these places."""
    axes: list[int | None] = [None] * len(shape)
    for axis, place in enumerate(places):
        if value.shape[axis] != 1:
            axes[place] = axis
    return rearranged(value, shape, axes)


def along(value: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    """Return `count` elements along one axis."""
    rank = range(len(value.shape))
    shape = tuple(count if k == axis else value.shape[k] for k in rank)
    starts = tuple(start * (k == axis) for k in rank)
    return rearranged(value, shape, rank, tuple(step if k == axis else 1 for k in rank), starts)


def reshaped(value: Value, shape: Shape) -> Value | None:
    """Return the value in another shape, or None if that needs a copy."""
    old = [axis for axis, length in enumerate(value.shape) if length != 1]
    axes: list[int | None] = [None] * len(shape)
    steps = [0] * len(shape)
    base = outer = used = held = 1
    for place in reversed(range(len(shape))):
        if shape[place] == 1:
            continue
        if used == held:  # a new group of axes starts, whose stride is its last one's
            base = outer = old.pop()
            used, held = 1, value.shape[base]
        axes[place], steps[place] = base, used
        used *= shape[place]
        while held % used:
            inner, outer = outer, old.pop()
            if not are_joined(value, outer, inner):
                return None
            held *= value.shape[outer]
    return rearranged(value, shape, axes, tuple(steps))


def are_joined(value: Value, outer: int, inner: int) -> bool:
    """Return whether one loop can run over these two axes."""
    length = value.shape[inner]
    return all(view.strides[outer] == view.strides[inner] * length for view in views_in(value))


def _row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
