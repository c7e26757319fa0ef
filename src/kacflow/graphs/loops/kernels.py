"""A nest of loops as source.

Each is a small function, which serves every nest with the same text. A browser optimises small
functions and never a long one, and a C compiler is much quicker on them.
"""

from kacflow.graphs.loops.arrays import (
    Buffer,
    Formula,
    Value,
    number,
    rearranged,
    views_in,
)
from kacflow.graphs.loops.dialects import Dialect, Kernel
from kacflow.graphs.loops.schedule import Nest


def write_kernel(nest: Nest, dialect: Dialect) -> tuple[Kernel, dict[Buffer, int]]:
    """Return a nest's function, and the element of each buffer that its pointers must point at."""
    targets, values, outer = _with_fewest_loops(nest)
    pointers: dict[Buffer, tuple[int, int]] = {}

    def text(value: Value) -> str:
        if isinstance(value, Formula):
            return value.form.format(*map(text, value.operands))
        k, origin = pointers.setdefault(value.buffer, (len(pointers), value.start))
        steps = enumerate(value.strides)
        terms = [f"i{k}" if step == 1 else f"i{k}*{step}" for k, step in steps if step]
        if value.start != origin:
            terms.append(str(value.start - origin))
        if value.shift:
            terms.append(dialect.whole.format(text(value.shift)))
        return dialect.element.format(f"p{k}", "+".join(terms) or 0)

    places, terms = list(map(text, targets)), list(map(text, values))
    lengths = enumerate(values[0].shape)
    loops = [f"for({dialect.index} i{k}=0;i{k}<{length};i{k}++)" for k, length in lengths]
    if fold := nest.fold:
        sums = [f"s{k}" for k in range(len(terms))]
        first = ",".join(f"{each}={number(fold.first).form}" for each in sums)
        steps = "".join(f"{s}={fold.form.format(s, t)};" for s, t in zip(sums, terms, strict=True))
        stores = "".join(f"{place}={s};" for place, s in zip(places, sums, strict=True))
        inside = f"{{{dialect.real} {first};{''.join(loops[outer:])}{{{steps}}}{stores}}}"
    else:
        inside = f"{places[0]}={terms[0]};"
    origins = {buffer: origin for buffer, (_, origin) in pointers.items()}
    return Kernel("".join(loops[:outer]) + inside, len(pointers)), origins


def _with_fewest_loops(nest: Nest) -> tuple[list[Value], list[Value], int]:
    """Drop axes of length 1, and join neighbours. Return the targets, the values and their rank."""
    shape, rank = nest.values[0].shape, len(nest.targets[0].shape)
    every = [view.strides for value in (*nest.targets, *nest.values) for view in views_in(value)]
    axes: list[int] = []
    lengths: list[int] = []
    for axis, length in enumerate(shape):
        if length == 1:
            continue
        is_beside = bool(axes) and (axes[-1] < rank) == (axis < rank)
        if is_beside and all(s[axes[-1]] == s[axis] * length for s in every if axis < len(s)):
            axes[-1], lengths[-1] = axis, lengths[-1] * length
        else:
            axes.append(axis)
            lengths.append(length)
    outer = sum(axis < rank for axis in axes)
    targets = [rearranged(each, tuple(lengths[:outer]), axes[:outer]) for each in nest.targets]
    return targets, [rearranged(each, tuple(lengths), axes) for each in nest.values], outer
