"""JAX's slices, pads, gathers and scatters, in terms of `take` and `scatter`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from kacflow.graphs.builder import Builder
from kacflow.graphs.graph import INTEGER, Node, Shape


def along(build: Builder, values: Any, axis: int, rank: int) -> Node:
    """Return a vector, as a node or as numbers, laid along one axis of an array of this rank."""
    node = values if isinstance(values, Node) else build.constant(values)
    return build.reshape(node, [node.size if each == axis else 1 for each in range(rank)])


def static_slice(
    build: Builder, x: Node, *, start_indices: Shape, limit_indices: Shape, strides: Any, **_: Any
) -> Node:
    """Lower `slice`."""
    ranges = zip(start_indices, limit_indices, strides or [1] * len(x.shape), strict=True)
    for axis, bounds in enumerate(ranges):
        x = build.take(x, np.arange(*bounds), axis)
    return x


def reverse(build: Builder, x: Node, *, dimensions: Shape, **_: Any) -> Node:
    """Lower `rev`."""
    for axis in dimensions:
        x = build.take(x, np.arange(x.shape[axis])[::-1], axis)
    return x


def pad(build: Builder, x: Node, fill: Node, *, padding_config: Any, **_: Any) -> Node:
    """Lower `pad`, which may also trim, or put gaps between entries."""
    for axis, (low, high, gap) in enumerate(padding_config):
        before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if min(low, high) >= 0 and not gap:
            ends = [build.broadcast(fill, (*before, size, *after)) for size in (low, high)]
            x = build.concatenate([ends[0], x, ends[1]], axis)
            continue
        total = low + high + length + gap * max(length - 1, 0)
        sources, offsets = np.divmod(np.arange(total) - low, gap + 1)
        sources[(offsets > 0) | (sources < 0) | (sources > length)] = length
        x = build.concatenate([x, build.broadcast(fill, (*before, 1, *after))], axis)
        x = build.take(x, sources, axis)
    return x


def dynamic_slice(build: Builder, x: Node, *starts: Node, slice_sizes: Shape, **_: Any) -> Node:
    """Lower `dynamic_slice`."""
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size < x.shape[axis]:
            start = build.clip(start, 0, x.shape[axis] - size)
            x = build.take(x, build.apply("add", start, np.arange(size)), axis)
    return x


def dynamic_update_slice(build: Builder, x: Node, update: Node, *starts: Node, **_: Any) -> Node:
    """Lower `dynamic_update_slice`, as a choice between the old array and the stretched update."""
    if not update.size:
        return x
    within = build.constant(True)
    for axis, (start, size) in enumerate(zip(starts, update.shape, strict=True)):
        if size < x.shape[axis]:
            start = build.clip(start, 0, x.shape[axis] - size)
            offsets = build.apply("subtract", np.arange(x.shape[axis]), start)
            sources = build.clip(offsets, 0, size - 1)
            update = build.take(update, sources, axis)
            hits = along(build, build.apply("equal", offsets, sources), axis, len(x.shape))
            within = build.apply("logical_and", within, hits)
    return build.where(within, update, x)


def take_along_last(build: Builder, x: Node, places: Node) -> Node:
    """Return `np.take_along_axis(x, places, -1)`, for places that are in range."""
    starts = np.arange(0, x.size, x.shape[-1]).reshape(*x.shape[:-1], 1)
    return build.take(build.reshape(x, [x.size]), build.apply("add", places, starts), 0)


@dataclass(frozen=True)
class _Windows:
    """The windows of an array that a gather reads, or that a scatter writes.

    Attributes:
        axes: The array's axes of which a window holds only a part.
        places: Each entry's place among those axes as one, (*windows, *a window's sizes on them).
        inside: Whether a window lay in the array before it was moved there, (*windows, 1, ...).
    """

    axes: list[int]
    places: Node
    inside: Node


def _windows(
    build: Builder,
    shape: Shape,
    sizes: Sequence[int],
    indices: Node,
    indexed: Sequence[int],
    paired: dict[int, int],
) -> _Windows:
    """Locate windows of these sizes.

    The last axis of `indices` has their starts on the `indexed` axes. `paired` maps other axes of
    the array to the axes of `indices` that run in step with them.
    """
    axes = [axis for axis, size in enumerate(sizes) if size < shape[axis]]
    batch = indices.shape[:-1]
    rank = len(batch) + len(axes)
    starts = {axis: along(build, np.arange(shape[axis]), paired[axis], rank) for axis in paired}
    inside = build.constant(True)
    for column, axis in enumerate(indexed):
        given = build.reshape(build.take(indices, column, len(batch)), batch + (1,) * len(axes))
        starts[axis] = build.clip(given, 0, shape[axis] - sizes[axis])
        inside = build.apply("logical_and", inside, build.apply("equal", given, starts[axis]))
    places = build.constant(0, INTEGER)
    for position, axis in enumerate(axes, len(batch)):
        offsets = along(build, np.arange(sizes[axis]), position, rank)
        places = build.apply("multiply", places, shape[axis])
        places = build.apply("add", places, build.apply("add", offsets, starts.get(axis, 0)))
    places = build.broadcast(places, (*batch, *(sizes[axis] for axis in axes)))
    return _Windows(axes, places, build.broadcast(inside, batch + (1,) * len(axes)))


def gather(
    build: Builder,
    x: Node,
    indices: Node,
    *,
    dimension_numbers: Any,
    slice_sizes: Shape,
    mode: GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Node:
    """Lower `gather`. An index that is out of range is moved into it, or gives the fill value."""
    numbers, batch = dimension_numbers, indices.shape[:-1]
    paired = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    windows = _windows(build, x.shape, slice_sizes, indices, numbers.start_index_map, paired)
    first = min(windows.axes, default=0)
    before = list(range(first))
    after = [axis for axis in range(first, len(x.shape)) if axis not in windows.axes]
    merged = math.prod(x.shape[axis] for axis in windows.axes)
    flat = (*x.shape[:first], merged, *(x.shape[axis] for axis in after))
    lines = build.reshape(build.transpose(x, before + windows.axes + after), flat)
    taken = build.take(lines, windows.places, first)
    if mode == GatherScatterMode.FILL_OR_DROP:
        inside = build.reshape(windows.inside, windows.inside.shape + (1,) * len(after))
        taken = build.where(inside, taken, np.real(fill_value))
    # Each axis is labelled by the array's own, or by ~i if it is axis i of the indices.
    labels = [*before, *(~i for i in range(len(batch))), *windows.axes, *after]
    dropped = [*numbers.collapsed_slice_dims, *paired]
    wanted = _layout(len(x.shape), dropped, len(batch), numbers.offset_dims)
    order = [labels.index(label) for label in wanted + dropped]
    return build.reshape(
        build.transpose(taken, order), [taken.shape[i] for i in order[: len(wanted)]]
    )


def scatter(
    combine: str,
    build: Builder,
    x: Node,
    indices: Node,
    updates: Node,
    *,
    dimension_numbers: Any,
    mode: GatherScatterMode,
    **_: Any,
) -> Node:
    """Lower `scatter` and its variants. An update that is out of range is dropped or moved in."""
    numbers, batch = dimension_numbers, indices.shape[:-1]
    paired = dict(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    dropped = [*numbers.inserted_window_dims, *paired]
    labels = _layout(len(x.shape), dropped, len(batch), numbers.update_window_dims) + dropped
    updates = build.reshape(updates, updates.shape + (1,) * len(dropped))
    sizes = [updates.shape[labels.index(axis)] for axis in range(len(x.shape))]
    windows = _windows(build, x.shape, sizes, indices, numbers.scatter_dims_to_operand_dims, paired)
    order = windows.axes + [axis for axis in range(len(x.shape)) if axis not in windows.axes]
    count = math.prod(x.shape[axis] for axis in windows.axes)
    width, places = x.size // count, windows.places
    arranged = build.transpose(x, order)
    table = build.reshape(arranged, (count, width))
    inside = windows.inside.value
    if mode != GatherScatterMode.CLIP and (inside is None or not inside.all()):
        places = build.where(windows.inside, places, count)  # a spare row takes what is dropped
        table = build.concatenate([table, build.constant(np.zeros((1, width), x.dtype))], 0)
    rows = build.transpose(
        updates, [labels.index(i) for i in [~i for i in range(len(batch))] + order]
    )
    rows = build.reshape(rows, (places.size, width))
    table = build.scatter(table, build.reshape(places, [places.size]), rows, combine)
    result = build.reshape(build.take(table, np.arange(count), 0), arranged.shape)
    return build.transpose(result, np.argsort(order).tolist())


def _layout(rank: int, dropped: list[int], batch_rank: int, window_axes: Shape) -> list[int]:
    """Label the axes of a gather's result, or of a scatter's updates."""
    kept = iter(axis for axis in range(rank) if axis not in dropped)
    batch = iter(range(batch_rank))
    total = batch_rank + len(window_axes)
    return [next(kept) if axis in window_axes else ~next(batch) for axis in range(total)]
