"""The JAX primitives on real arrays that become a graph's nodes directly.

A rule takes the builder, the operands' nodes and the primitive's parameters.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from kacflow.graphs import indexing
from kacflow.graphs.builder import Builder, graph_dtype
from kacflow.graphs.graph import BOOL, INTEGER, Node, Shape

_MAX_INTEGER = 2**30  # it is exact in float32, and leaves room to add an offset in 32 bits

_SAME = {name: name for name in ("floor", "sqrt", "exp", "log", "sin", "cos", "tanh", "add")}
_SAME |= {"neg": "negative", "abs": "absolute", "sub": "subtract", "add_any": "add"}
_SAME |= {"mul": "multiply", "max": "maximum", "min": "minimum"}
_SAME |= {"lt": "less", "le": "less_equal", "eq": "equal"}
_LOGIC = {"not": "logical_not", "and": "logical_and", "or": "logical_or"}
_COMBINED = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_IDENTITIES = ("copy", "copy_p", "stop_gradient", "name", "sharding_constraint", "reshard")


def _elementwise(op: str, build: Builder, *operands: Node, **_: Any) -> Node:
    if operands[0].dtype != BOOL:
        return build.apply(op, *operands)
    result = build.apply(op, *(build.convert(each, INTEGER) for each in operands))
    return convert(build, result, new_dtype=BOOL)


def _logic(op: str, build: Builder, *operands: Node, **_: Any) -> Node:
    if operands[0].dtype != BOOL:
        raise NotImplementedError("on the bits of integers")
    return build.apply(op, *operands)


def _unequal(build: Builder, x: Node, y: Node, **_: Any) -> Node:
    return build.apply("logical_not", _elementwise("equal", build, x, y))


def _before(build: Builder, x: Node, y: Node, **_: Any) -> Node:
    """Compare in the order of sorting, where NaN comes last."""
    if x.dtype.kind != "f":
        return _elementwise("less", build, x, y)
    later = build.apply("logical_not", build.apply("less_equal", y, x))
    return build.apply("logical_and", later, build.apply("equal", x, x))


def _truncate(build: Builder, x: Node) -> Node:
    whole = build.apply("floor", build.apply("absolute", x))
    return build.where(build.apply("less", x, 0), build.apply("negative", whole), whole)


def convert(build: Builder, x: Node, *, new_dtype: Any, **_: Any) -> Node:
    """Lower `convert_element_type`. As in JAX, NaN becomes the integer 0."""
    dtype = graph_dtype(new_dtype)
    if dtype == BOOL and x.dtype != BOOL:
        return build.apply("logical_not", build.apply("equal", x, 0))
    if dtype == INTEGER and x.dtype.kind == "f":
        x = build.where(build.apply("equal", x, x), x, 0)
        x = _truncate(build, build.clip(x, -_MAX_INTEGER, _MAX_INTEGER))
    return build.convert(x, dtype)


def _divide(build: Builder, x: Node, y: Node, **_: Any) -> Node:
    if x.dtype != INTEGER:
        return build.apply("divide", x, y)
    quotient = build.apply("divide", build.convert(x, float), build.convert(y, float))
    if y.value is not None and y.value.all():
        return build.convert(_truncate(build, quotient), INTEGER)
    return convert(build, quotient, new_dtype=INTEGER)


def _remainder(build: Builder, x: Node, y: Node, **_: Any) -> Node:
    quotient = _divide(build, x, y)
    quotient = quotient if x.dtype == INTEGER else _truncate(build, quotient)
    return build.apply("subtract", x, build.apply("multiply", quotient, y))


def _integer_power(build: Builder, x: Node, *, y: int, **_: Any) -> Node:
    if y < 0:
        return build.apply("divide", 1, _integer_power(build, x, y=-y))
    if y < 2:
        return x if y else build.constant(np.ones(x.shape, x.dtype))
    even = _integer_power(build, build.apply("multiply", x, x), y=y // 2)
    return build.apply("multiply", even, x) if y % 2 else even


def _select(build: Builder, which: Node, *cases: Node, **_: Any) -> Node:
    if which.dtype == BOOL:
        return build.where(which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = build.where(build.apply("less_equal", number, which), case, result)
    return result


def _broadcast(
    build: Builder, x: Node, *, shape: Shape, broadcast_dimensions: Any, **_: Any
) -> Node:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = build.transpose(x, np.argsort(broadcast_dimensions).tolist())
    return build.broadcast(build.reshape(x, [sizes.get(i, 1) for i in range(len(shape))]), shape)


def _reshape(build: Builder, x: Node, *, new_sizes: Shape, dimensions: Any, **_: Any) -> Node:
    return build.reshape(x if dimensions is None else build.transpose(x, dimensions), new_sizes)


def _squeeze(build: Builder, x: Node, *, dimensions: Shape, **_: Any) -> Node:
    return build.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dimensions])


def _stack(build: Builder, *pieces: Node, axis: int, **_: Any) -> Node:
    shape = (*pieces[0].shape[:axis], 1, *pieces[0].shape[axis:])
    return build.concatenate([build.reshape(piece, shape) for piece in pieces], axis)


def _split(build: Builder, x: Node, *, sizes: Shape, axis: int, **_: Any) -> list[Node]:
    places = np.split(np.arange(x.shape[axis]), np.cumsum(sizes)[:-1])
    return [build.take(x, each, axis) for each in places]


def _tile(build: Builder, x: Node, *, reps: Shape, **_: Any) -> Node:
    spread = build.reshape(x, [each for size in x.shape for each in (1, size)])
    spread = build.broadcast(spread, [n for pair in zip(reps, x.shape, strict=True) for n in pair])
    return build.reshape(spread, np.multiply(reps, x.shape).tolist())


def _iota(build: Builder, *, dtype: Any, shape: Shape, dimension: int, **_: Any) -> Node:
    line = indexing.along(build, np.arange(shape[dimension], dtype=dtype), dimension, len(shape))
    return build.broadcast(line, shape)


def _reduce(combine: str, build: Builder, x: Node, *, axes: Shape, **_: Any) -> Node:
    if x.dtype != BOOL:
        return build.reduce(x, axes, combine)
    counts = build.reduce(build.convert(x, np.float32), axes, combine)
    return build.apply("less", 0, counts)


def _cumulative(combine: str, build: Builder, x: Node, *, axis: int, reverse: bool) -> Node:
    """Combine each entry with the one 1, 2, 4 and so on places before it."""
    flipped = (axis,) if reverse else ()
    x, places = indexing.reverse(build, x, dimensions=flipped), np.arange(x.shape[axis])
    for shift in 2 ** np.arange(max(len(places) - 1, 0).bit_length()):
        done, late, early = (
            build.take(x, each, axis) for each in (places[:shift], places[shift:], places[:-shift])
        )
        x = build.concatenate([done, _elementwise(combine, build, late, early)], axis)
    return indexing.reverse(build, x, dimensions=flipped)


def _moved_last(build: Builder, x: Node, axis: int) -> Node:
    return build.transpose(x, [*(i for i in range(len(x.shape)) if i != axis), axis])


def _moved_from_last(build: Builder, x: Node, axis: int) -> Node:
    last = len(x.shape) - 1
    return build.transpose(x, [*range(axis), last, *range(axis, last)])


def _ranked(build: Builder, x: Node, count: int, descending: bool, nan: float) -> Node:
    """Return the places of the first few in order along the last axis, taking NaN for `nan`."""
    if x.dtype.kind == "f":
        x = build.where(build.apply("equal", x, x), x, nan)
    else:
        x = build.convert(x, float)
    return build.top_k(x if descending else build.apply("negative", x), count)


def _extreme_place(largest: bool, build: Builder, x: Node, *, axes: Shape, **_: Any) -> Node:
    lines = _moved_last(build, x, axes[0])
    places = _ranked(build, lines, 1, largest, math.inf if largest else -math.inf)
    return build.reshape(places, lines.shape[:-1])


def _top_k(build: Builder, x: Node, *, k: int, axis: int, **_: Any) -> list[Node]:
    lines = _moved_last(build, x, axis)
    places = _ranked(build, lines, k, True, math.inf)
    values = indexing.take_along_last(build, lines, places)
    return [_moved_from_last(build, each, axis) for each in (values, places)]


def _sort(build: Builder, *arrays: Node, dimension: int, num_keys: int, **_: Any) -> list[Node]:
    lines = [_moved_last(build, each, dimension) for each in arrays]
    for key in reversed(range(num_keys)):  # each pass is stable, so the first key counts most
        places = _ranked(build, lines[key], lines[key].shape[-1], False, math.inf)
        lines = [indexing.take_along_last(build, each, places) for each in lines]
    return [_moved_from_last(build, each, dimension) for each in lines]


def _dot(
    build: Builder,
    x: Node,
    y: Node,
    *,
    dimension_numbers: Any,
    preferred_element_type: Any,
    **_: Any,
) -> Node:
    dtype = graph_dtype(preferred_element_type or np.result_type(x.dtype, y.dtype))
    dtype = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    (x_inner, y_inner), (x_batch, y_batch) = dimension_numbers
    x_free = [axis for axis in range(len(x.shape)) if axis not in (*x_inner, *x_batch)]
    y_free = [axis for axis in range(len(y.shape)) if axis not in (*y_inner, *y_batch)]

    def matrices(node: Node, *groups: Any) -> Node:
        node = build.convert(node, dtype if dtype.kind == "f" else float)
        sizes = [math.prod(node.shape[axis] for axis in group) for group in groups]
        return build.reshape(build.transpose(node, [i for group in groups for i in group]), sizes)

    product = build.matmul(
        matrices(x, x_batch, x_free, x_inner), matrices(y, y_batch, y_inner, y_free)
    )
    shape = [*(x.shape[axis] for axis in (*x_batch, *x_free)), *(y.shape[axis] for axis in y_free)]
    return convert(build, build.reshape(product, shape), new_dtype=dtype)


def _platform(build: Builder, *, platforms: Any, **_: Any) -> Node:
    """Choose the CPU's branch of code that depends on the platform, or else the default one."""
    fits = [each is None or "cpu" in each for each in platforms]
    return build.constant(fits.index(True))


def _chain(*steps: tuple[Any, ...]) -> Callable[..., Node]:
    """Return the rule that applies these operations in turn, each with any numbers before x."""
    return lambda build, x, **_: reduce(lambda y, step: build.apply(*step, y), steps, x)


RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_elementwise, op) for name, op in _SAME.items()},
    **{name: partial(_logic, op) for name, op in _LOGIC.items()},
    **{f"reduce_{name}": partial(_reduce, op) for name, op in _COMBINED.items()},
    **{f"cum{name}": partial(_cumulative, op) for name, op in _COMBINED.items()},
    **dict.fromkeys(_IDENTITIES, lambda build, x, **_: x),
    **dict.fromkeys(("device_put", "optimization_barrier"), lambda build, *xs, **_: list(xs)),
    "gt": lambda build, x, y: _elementwise("less", build, y, x),
    "ge": lambda build, x, y: _elementwise("less_equal", build, y, x),
    "ne": _unequal,
    "xor": lambda build, x, y: _unequal(build, *(_logic("logical_not", build, n) for n in (x, y))),
    "lt_to": _before,
    "le_to": lambda build, x, y: build.apply("logical_not", _before(build, y, x)),
    "is_finite": lambda build, x: build.apply("less", build.apply("absolute", x), math.inf),
    "div": _divide,
    "rem": _remainder,
    "pow": lambda build, x, y: build.apply("power", x, build.convert(y, x.dtype)),
    "integer_pow": _integer_power,
    "square": partial(_integer_power, y=2),
    "ceil": _chain(("negative",), ("floor",), ("negative",)),
    "rsqrt": _chain(("sqrt",), ("divide", 1)),
    "exp2": _chain(("power", 2)),
    "logistic": _chain(("negative",), ("exp",), ("add", 1), ("divide", 1)),
    "clamp": lambda build, low, x, high: build.clip(x, low, high),
    "select_n": _select,
    "convert_element_type": convert,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "transpose": lambda build, x, *, permutation: build.transpose(x, permutation),
    "concatenate": lambda build, *pieces, dimension: build.concatenate(pieces, dimension),
    "stack": _stack,
    "unstack": lambda build, x, *, axis: [build.take(x, i, axis) for i in range(x.shape[axis])],
    "split": _split,
    "tile": _tile,
    "iota": _iota,
    "platform_index": _platform,
    "slice": indexing.static_slice,
    "rev": indexing.reverse,
    "pad": indexing.pad,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "gather": indexing.gather,
    "scatter": partial(indexing.scatter, "set"),
    "scatter-add": partial(indexing.scatter, "add"),
    "scatter-max": partial(indexing.scatter, "maximum"),
    "scatter-min": partial(indexing.scatter, "minimum"),
    "reduce_or": partial(_reduce, "maximum"),
    "reduce_and": partial(_reduce, "minimum"),
    "argmax": partial(_extreme_place, True),
    "argmin": partial(_extreme_place, False),
    "top_k": _top_k,
    "sort": _sort,
    "dot_general": _dot,
}
