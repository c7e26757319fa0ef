"""The steps of a program, in order, and the memory that they use."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np

from kacflow.graphs.graph import Shape
from kacflow.graphs.loops.arrays import (
    Buffer,
    Value,
    View,
    along,
    number,
    reshaped,
    spread,
    terms_of,
    transposed,
    views_in,
    whole,
)

# A large product keeps a block of 4 by 4 sums in registers, which saves three loads in four.
_BLOCK = 4
_MIN_BLOCKED_TERMS = 100_000


class Fold(NamedTuple):
    """A running result: its first value, and a form that takes it and the next element."""

    first: float
    form: str


class Nest(NamedTuple):
    """Nested loops that set each of `targets` to one of `values`, element by element, in order.

    With a `fold`, that runs over the values' further axes, which come last.
    """

    targets: Sequence[Value]
    values: Sequence[Value]
    fold: Fold | None = None


class Control(NamedTuple):
    """The start or the end of a repetition, or a step that leaves it unless `test` is true."""

    kind: Literal["repeat", "leave", "end"]
    test: Value | None = None


class Schedule:
    """Collects steps and constants.

    Attributes:
        operations: About how many loads and arithmetic operations a run takes.
    """

    def __init__(self) -> None:
        self.steps: list[Nest | Control] = []
        self.operations = 0.0
        self._repeats = 1.0
        self._constants: dict[bytes, Buffer] = {}

    def constant(self, values: Any) -> Value:
        """Return an array as a view of the program's data, in which equal arrays are kept once."""
        array = np.asarray(values)
        # An array that NumPy broadcast is stored as it was before.
        core = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        if core.size <= 1:
            return number(core.item() if core.size else 0, array.shape)
        data = np.asarray(core, float).tobytes()
        buffer = self._constants.setdefault(data, Buffer("constants", core.size))
        return spread(whole(buffer, core.shape), array.shape, range(array.ndim))

    def empty(self, shape: Shape) -> View:
        """Return a new array in the workspace."""
        return whole(Buffer("work", math.prod(shape)), shape)

    def assign(self, target: Value, value: Value) -> None:
        """Set the elements of a view."""
        self._add(Nest([target], [value]))

    def copy(self, value: Value) -> View:
        """Return a new array with these values."""
        self.assign(target := self.empty(value.shape), value)
        return target

    def stored(self, value: Value) -> View:
        """Return the value as a plain view, computing it if it is not one."""
        return value if isinstance(value, View) and value.shift is None else self.copy(value)

    def settled(self, value: Value) -> Value:
        """Return the value in a form that costs nothing more to read again."""
        return value if terms_of(value) == 1 else self.copy(value)

    def broadcast(self, value: Value, shape: Shape, places: Sequence[int] = ()) -> Value:
        """Broadcast a value, whose axes go to any `places`, without computing an element twice."""
        if not places and value.shape == shape:
            return value
        if math.prod(value.shape) != math.prod(shape):
            value = self.settled(value)
        return spread(value, shape, places or range(len(value.shape)))

    def reshape(self, value: Value, shape: Shape) -> Value:
        """Return the same elements in another shape, copying them only if that is needed."""
        result = reshaped(value, shape) or reshaped(self.copy(value), shape)
        assert result
        return result

    def fold(
        self, fold: Fold, value: Value, axes: Sequence[int], blocked: Sequence[int] = ()
    ) -> View:
        """Reduce a value over some axes. Those of the result that are `blocked` go four at once."""
        kept = [axis for axis in range(len(value.shape)) if axis not in axes]
        value = transposed(value, [*kept, *axes])
        result = self.empty(value.shape[: len(kept)])
        if math.prod(value.shape) < _MIN_BLOCKED_TERMS:
            blocked = ()
        for parts in product(*(_blocks(axis, value.shape[axis]) for axis in blocked)):
            targets: list[Value] = [result]
            values = [value]
            for lanes in parts:
                targets = [along(each, *lane) for each in targets for lane in lanes]
                values = [along(each, *lane) for each in values for lane in lanes]
            self._add(Nest(targets, values, fold))
        return result

    @contextmanager
    def repeated(self, times: float) -> Iterator[None]:
        """Repeat the steps inside until `leave_unless` says so, which is after about `times`."""
        self.steps.append(Control("repeat"))
        before, self._repeats = self._repeats, self._repeats * times
        yield
        self._repeats = before
        self.steps.append(Control("end"))

    def leave_unless(self, test: Value) -> None:
        """Leave the innermost repetition if this number is zero."""
        self.steps.append(Control("leave", self.stored(test)))

    def allocate(self) -> tuple[list[np.ndarray], int]:
        """Give each buffer its offset. Return the constants in use, and the workspace's size."""
        first, last = self._lifetimes()
        constants, offset = [], 0
        for data, buffer in self._constants.items():
            if buffer in first:
                buffer.offset, offset = offset, offset + buffer.size
                constants.append(np.frombuffer(data))
        live: list[Buffer] = []
        size = 0
        for buffer, step in first.items():
            if buffer.region == "work":
                live = [other for other in live if last[other] >= step]
                _place_in_first_gap(buffer, live)
                size = max(size, buffer.offset + buffer.size)
        return constants, size

    def _add(self, nest: Nest) -> None:
        if math.prod(nest.targets[0].shape):
            self.steps.append(nest)
            terms = sum(map(terms_of, nest.values)) + 1
            self.operations += self._repeats * math.prod(nest.values[0].shape) * terms

    def _lifetimes(self) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
        """Return the first and the last step that needs each buffer, in the order of the first."""
        first: dict[Buffer, int] = {}
        last: dict[Buffer, int] = {}
        starts = []
        for index, step in enumerate(self.steps):
            if isinstance(step, Nest):
                read = [*step.targets, *step.values]
            else:
                read = [step.test] if step.test else []
                if step.kind == "repeat":
                    starts.append(index)
                elif step.kind == "end":  # what a block takes from outside is needed on each pass
                    start = starts.pop()
                    last |= {b: index for b, at in last.items() if first[b] < start <= at}
            for value in read:
                for view in views_in(value):
                    first.setdefault(view.buffer, index)
                    last[view.buffer] = index
        return first, last


def _blocks(axis: int, length: int) -> list[list[tuple[int, int, int, int]]]:
    """Return the arguments of `along` for interleaved lanes, and then for what is left over."""
    count, left = divmod(length, _BLOCK)
    return [[(axis, k, count, _BLOCK) for k in range(_BLOCK)], [(axis, length - left, left, 1)]]


def _place_in_first_gap(buffer: Buffer, live: list[Buffer]) -> None:
    """Give a buffer the lowest free offset, and insert it among the others, which are in order."""
    buffer.offset = place = 0
    for other in live:
        if other.offset - buffer.offset >= buffer.size:
            break
        buffer.offset, place = other.offset + other.size, place + 1
    live.insert(place, buffer)
