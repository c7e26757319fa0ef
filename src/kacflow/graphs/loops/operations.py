"""Each of a graph's operations, as steps of a schedule."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from kacflow.graphs.graph import Graph, Loop, Node
from kacflow.graphs.loops.arrays import (
    Value,
    View,
    along,
    formula,
    number,
    rearranged,
    spread,
    terms_of,
    transposed,
)
from kacflow.graphs.loops.schedule import Fold, Schedule

# A truth is 1.0 or 0.0, so that C never divides integers.
_FORMS = {
    **{name: name + "({})" for name in ("floor", "sqrt", "exp", "log", "sin", "cos", "tanh")},
    "divide": "({}/{})",
    "power": "pow({},{})",
    "negative": "(-{})",
    "absolute": "fabs({})",
    "add": "({}+{})",
    "subtract": "({}-{})",
    "multiply": "({}*{})",
    "maximum": "larger({},{})",
    "minimum": "smaller({},{})",
    "less": "({}<{}?1.:0.)",
    "less_equal": "({}<={}?1.:0.)",
    "equal": "({}=={}?1.:0.)",
    "logical_not": "(1.-{})",
    "logical_and": "({}*{})",
    "logical_or": "larger({},{})",
    "where": "({}!=0?{}:{})",
}
_FOLDS = {
    name: Fold(first, _FORMS[name])
    for name, first in {"add": 0, "multiply": 1, "maximum": -math.inf, "minimum": math.inf}.items()
}
_MAX_TERMS = 48  # in one formula. C99 promises only 127 arguments and 63 nested brackets.
_ASSUMED_PASSES = 8  # of a loop that has no length, in the count of operations


class Operations:
    """Turns nodes into values, and adds to the schedule what has to be computed for them."""

    def __init__(self, graph: Graph, schedule: Schedule, arguments: Sequence[Value]) -> None:
        self._schedule = schedule
        self.values = dict(zip(graph.arguments.values(), arguments, strict=True))
        self._loop_results: dict[Node, list[Value]] = {}
        self._uses = Counter(graph.results.values())
        self._count_uses(graph.steps, [])
        self._add(graph.steps)

    def _count_uses(self, steps: Sequence[Node], ends: Sequence[Node]) -> set[Node]:
        """Count the readers of each node, and return the nodes of outer scopes that are read."""
        read = [*ends, *(operand for node in steps for operand in node.operands)]
        for node in steps:
            if node.op == "loop":
                body: Loop = node.parameter
                read += self._count_uses(body.steps, [*body.updated, *body.stacked])
        self._uses.update(read)
        return set(read) - set(steps)

    def _add(self, steps: Sequence[Node]) -> None:
        for node in steps:
            if node.op == "loop":
                self._loop_results[node] = self._loop(node.parameter, self._operands(node))
                continue
            value = self._value(node)
            is_kept = self._uses[node] > 1 or terms_of(value) > _MAX_TERMS
            self.values[node] = self._schedule.settled(value) if is_kept else value

    def _operands(self, node: Node) -> list[Value]:
        return [self.values[operand] for operand in node.operands]

    def _value(self, node: Node) -> Value:
        schedule = self._schedule
        if node.op == "constant":
            return schedule.constant(node.value)
        if node.op == "result":
            return self._loop_results[node.operands[0]][node.parameter]
        first, *others = operands = self._operands(node)
        match node.op:
            case "reshape":
                return schedule.reshape(first, node.shape)
            case "broadcast" | "convert":
                return schedule.broadcast(first, node.shape)
            case "transpose":
                return transposed(first, node.parameter)
            case "concatenate":
                return self._concatenate(node, operands)
            case "take":
                return self._take(node, first, *others)
            case "scatter":
                return self._scatter(node.parameter, first, *others)
            case "reduce":
                return schedule.fold(_FOLDS[node.parameter], first, [1])
            case "top_k":
                return self._top_k(first, node.parameter)
            case "matmul":
                return self._matmul(first, *others)
        return formula(_FORMS[node.op], *(schedule.broadcast(x, node.shape) for x in operands))

    def _concatenate(self, node: Node, operands: list[Value]) -> Value:
        result, axis, start = self._schedule.empty(node.shape), node.parameter, 0
        for operand in operands:
            self._schedule.assign(along(result, axis, start, operand.shape[axis]), operand)
            start += operand.shape[axis]
        return result

    def _take(self, node: Node, source: Value, indices: Value) -> Value:
        axis, rank, index = node.parameter, len(indices.shape), node.operands[1]
        before, after = range(axis), range(axis + 1, len(source.shape))
        if index.op == "constant" and (steps := _even_steps(index.value)) is not None:
            if node.size > math.prod(source.shape):
                source = self._schedule.settled(source)
            steps = (*[1] * len(before), *steps, *[1] * len(after))
            starts = (*[0] * axis, int(index.value.flat[0]))
            return rearranged(source, node.shape, [*before, *[axis] * rank, *after], steps, starts)
        return self._picked(self._schedule.stored(source), axis, indices)

    def _picked(self, source: View, axis: int, indices: Value) -> View:
        """Return the view that `np.take` would copy."""
        rank = len(indices.shape)
        shape = (*source.shape[:axis], *indices.shape, *source.shape[axis + 1 :])
        strides = (*source.strides[:axis], *[0] * rank, *source.strides[axis + 1 :])
        shift = self._schedule.broadcast(indices, shape, range(axis, axis + rank))
        if source.strides[axis] != 1:
            shift = formula(f"{{}}*{source.strides[axis]}", shift)
        return View(shape, source.buffer, strides, source.start, shift)

    def _scatter(self, how: str, source: Value, indices: Value, rows: Value) -> Value:
        result = self._schedule.copy(source)
        target = self._picked(result, 0, indices)
        self._schedule.assign(target, rows if how == "set" else formula(_FORMS[how], target, rows))
        return result

    def _matmul(self, left: Value, right: Value) -> Value:
        shape = (*left.shape[:2], right.shape[2], left.shape[2])
        left = self._schedule.broadcast(left, shape, (0, 1, 3))
        right = self._schedule.broadcast(right, shape, (0, 3, 2))
        return self._schedule.fold(_FOLDS["add"], formula("{}*{}", left, right), [3], (1, 2))

    def _top_k(self, source: Value, count: int) -> Value:
        """Find the largest that is left, `count` times. One that is taken is marked by NaN."""
        schedule, shape = self._schedule, source.shape
        left, result = schedule.copy(source), schedule.copy(number(0, (count, shape[0])))
        places = spread(schedule.constant(np.arange(shape[1])), shape, [1])
        index = schedule.copy(number(0))
        with schedule.repeated(count):
            schedule.leave_unless(formula(_FORMS["less"], index, number(count)))
            best = spread(schedule.fold(Fold(-math.inf, "skip({},{})"), left, [1]), shape, [0])
            tied = formula("({}=={}?{}:INFINITY)", left, best, places)
            first = schedule.fold(_FOLDS["minimum"], tied, [1])
            schedule.assign(self._picked(result, 0, index), first)
            taken = View(first.shape, left.buffer, left.strides[:1], shift=first)
            schedule.assign(taken, number(math.nan, first.shape))
            schedule.assign(index, formula("{}+1", index))
        return transposed(result, (1, 0))

    def _loop(self, body: Loop, first: list[Value]) -> list[Value]:
        schedule = self._schedule
        index, states = schedule.copy(number(0)), list(map(schedule.copy, first))
        # Each stack is written before the loop too, so that nothing inside shares its memory.
        stacks = [schedule.copy(number(0, (body.length or 0, *x.shape))) for x in body.stacked]
        self.values |= dict(zip((body.index, *body.states), (index, *states), strict=True))
        with schedule.repeated(_ASSUMED_PASSES if body.length is None else body.length):
            if body.length is None:
                schedule.leave_unless(states[0])
            else:
                schedule.leave_unless(formula(_FORMS["less"], index, number(body.length)))
            self._add(body.steps)
            for stack, node in zip(stacks, body.stacked, strict=True):
                schedule.assign(self._picked(stack, 0, index), self.values[node])
            pairs = zip(states, map(self.values.__getitem__, body.updated), strict=True)
            # All are computed before any is assigned, since they may read one another.
            for state, value in [(old, schedule.copy(new)) for old, new in pairs if new is not old]:
                schedule.assign(state, value)
            schedule.assign(index, formula("{}+1", index))
        return [*states, *stacks]


def _even_steps(indices: np.ndarray) -> tuple[int, ...] | None:
    """Return the step along each axis of an array of indices, or None if they are uneven."""
    steps = []
    for axis in range(indices.ndim):
        changes = np.diff(indices, axis=axis).ravel()
        if (changes != changes[:1]).any():
            return None
        steps.append(int(changes[:1].sum()))
    return tuple(steps)
