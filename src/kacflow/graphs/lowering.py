"""From a JAX function to a `Graph`.

The function is traced, and each primitive of its jaxpr goes one of three ways. A call is inlined,
and a loop stays one. A primitive with a rule becomes nodes. One with a rewrite is replaced by a JAX
function of simpler primitives, which is lowered in turn.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from kacflow.errors import InputError
from kacflow.graphs import complex_numbers, linear_algebra, rules, special_functions
from kacflow.graphs.builder import Builder
from kacflow.graphs.complex_numbers import Complex
from kacflow.graphs.graph import Graph, Node
from kacflow.graphs.jaxprs import for_all_passes, needed, open_jaxpr

Value = Node | Complex

_REWRITES = special_functions.REWRITES | linear_algebra.REWRITES
_CALLS = (
    "jit",
    "call",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)


def lower(
    function: Callable[[dict[str, Any]], Mapping[str, Any]],
    arguments: Mapping[str, jax.ShapeDtypeStruct],
    *,
    vectorise: bool = False,
) -> Graph:
    """Return the graph of a pure JAX function from real arrays by name to real arrays by name.

    For float64, call it under `jax.enable_x64(True)`. The graph keeps the order of the names.
    With `vectorise`, what a loop computes without its states is done for all passes at once, before
    it. That takes more memory, and suits a back end in which starting an operation is slow.

    Raises:
        InputError: If a result needs a primitive that no graph can hold, such as a callback.
    """
    names: list[str] = []

    def positional(*arrays: Any) -> list[Any]:
        results = function(dict(zip(arguments, arrays, strict=True)))
        names[:] = results
        return list(results.values())

    traced = jax.make_jaxpr(positional)(*arguments.values())
    build = Builder()
    variables = [build.variable(each.shape, each.dtype) for each in arguments.values()]
    values = [
        each if each.size else build.constant(np.zeros(each.shape, each.dtype))
        for each in variables
    ]
    results = _Lowering(build, vectorise).inline(traced, values)
    return build.finish(
        dict(zip(arguments, variables, strict=True)), dict(zip(names, results, strict=True))
    )


class _Lowering:
    """Walks jaxprs, and makes their nodes with one builder."""

    def __init__(self, build: Builder, vectorise: bool) -> None:
        self._build, self._vectorise = build, vectorise
        self._made: dict[Any, Any] = {}  # the builder shares single nodes, but not loops
        self._traced: dict[Any, Any] = {}

    def inline(self, closed: Any, operands: Sequence[Value], known: Any = ()) -> list[Any]:
        """Return the results of a jaxpr. `known` may pair some of its variables with values."""
        jaxpr, constants = open_jaxpr(closed)
        values: dict[Any, Value] = dict(zip(jaxpr.invars, operands, strict=True)) | dict(known)
        given = dict(zip(jaxpr.constvars, constants, strict=True))

        def read(atom: Any) -> Value:
            dtype = atom.aval.dtype
            if isinstance(atom, core.Literal):
                return self._constant(atom.val, dtype)
            if atom not in values:
                values[atom] = self._constant(given[atom], dtype)
            return values[atom]

        for equation in needed(jaxpr, jaxpr.outvars, set(values)):
            results = self._equation(equation, list(map(read, equation.invars)))
            results = results if equation.primitive.multiple_results else [results]
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _constant(self, value: Any, dtype: Any) -> Value:
        array = np.asarray(value, dtype)
        if array.dtype.kind == "c":
            return Complex(self._build.constant(array.real), self._build.constant(array.imag))
        return self._build.constant(array)

    def _equation(self, equation: Any, operands: list[Value]) -> Any:
        name, parameters = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.inline(parameters.get("jaxpr") or parameters["call_jaxpr"], operands)
        if name == "scan":
            return self._scan(equation, operands)
        if name in ("while", "cond", "custom_linear_solve"):
            return getattr(self, f"_{name}")(operands, **parameters)
        types = [atom.aval.dtype for atom in (*equation.invars, *equation.outvars)]
        is_complex = any(jax.dtypes.issubdtype(dtype, np.complexfloating) for dtype in types)
        direct = complex_numbers.RULES if is_complex else rules.RULES
        rewrites = complex_numbers.REWRITES if is_complex else _REWRITES
        try:
            if name in direct:
                return direct[name](self._build, *operands, **parameters)
            if name in rewrites:
                return self._rewritten(rewrites[name], operands, parameters)
            raise NotImplementedError("on complex numbers" if is_complex else "")
        except NotImplementedError as error:
            operation = f"'{name}' {error}".strip()
            raise InputError(
                f"The model uses JAX's operation {operation}, which kacflow can write only as "
                "StableHLO. Export it to a file named *.stablehlo."
            ) from None

    def _rewritten(
        self, rewrite: Callable[..., Any], operands: list[Value], parameters: Any
    ) -> Any:
        types = jax.tree.map(lambda node: jax.ShapeDtypeStruct(node.shape, node.dtype), operands)
        key = rewrite, tuple(types), tuple(parameters.items())
        if key not in self._traced:
            trace = jax.make_jaxpr(partial(rewrite, **parameters), return_shape=True)
            self._traced[key] = trace(*types)
        (traced, shapes), nodes = self._traced[key], tuple(jax.tree.leaves(operands))
        if (key, nodes) not in self._made:
            self._made[key, nodes] = self.inline(traced, nodes)
        return jax.tree.unflatten(jax.tree.structure(shapes), self._made[key, nodes])

    def _scan(self, equation: Any, operands: list[Value]) -> list[Value]:
        build = self._build
        jaxpr, length, reverse = (equation.params[key] for key in ("jaxpr", "length", "reverse"))
        # The ranks tell states from rows, whichever way a release of JAX counts them.
        count = _count_unstacked(equation.outvars, jaxpr.out_avals)
        first = _count_unstacked(equation.invars, jaxpr.in_avals) - count
        fixed, rows = operands[:first], operands[first + count :]
        early = {}
        if self._vectorise and length > 1 and (part := for_all_passes(jaxpr, first, count, length)):
            types = [atom.aval for atom in equation.invars]
            traced = jax.make_jaxpr(part[1])(*types[:first], *types[first + count :])
            early = dict(zip(part[0], self.inline(traced, [*fixed, *rows]), strict=True))

        def body(index: Node, states: list[Value]) -> tuple[list[Value], list[Value]]:
            place = build.apply("subtract", length - 1, index) if reverse else index
            row, known = jax.tree.map(partial(_row, build, place), (rows, list(early.values())))
            results = self.inline(jaxpr, [*fixed, *states, *row], zip(early, known, strict=True))
            return results[:count], results[count:]

        states, stacks = self._loop(length, operands[first : first + count], body)
        if reverse:
            stacks = jax.tree.map(lambda x: build.take(x, np.arange(length)[::-1], 0), stacks)
        return [*states, *stacks]

    def _while(
        self,
        operands: list[Value],
        *,
        cond_jaxpr: Any,
        body_jaxpr: Any,
        cond_nconsts: int,
        body_nconsts: int,
    ) -> list[Value]:
        """Keep the test as a state. Under `vmap` it is an array, whose entries stop alone."""
        build, first = self._build, cond_nconsts + body_nconsts

        def with_condition(states: list[Value]) -> list[Value]:
            (going,) = self.inline(cond_jaxpr, [*operands[:cond_nconsts], *states])
            any_going = rules.RULES["reduce_or"](build, going, axes=range(len(going.shape)))
            return [any_going, going, *states]

        def body(index: Node, states: list[Any]) -> tuple[list[Value], list[Value]]:
            _, going, *old = states
            new = self.inline(body_jaxpr, [*operands[cond_nconsts:first], *old])
            if going.shape:
                new = jax.tree.map(partial(_choose, build, going), new, old)
            return with_condition(new), []

        return self._loop(None, with_condition(operands[first:]), body)[0][2:]

    def _loop(self, length: int | None, initial: list[Value], body: Any) -> Any:
        """Make a loop whose values may be complex. Return its last states, and its stacks."""
        leaves, structure = jax.tree.flatten(initial)
        structures = []

        def real_body(index: Node, states: list[Node]) -> tuple[list[Node], list[Node]]:
            updated, stacked = body(index, jax.tree.unflatten(structure, states))
            structures.append(jax.tree.structure((updated, stacked)))
            return jax.tree.leaves(updated), jax.tree.leaves(stacked)

        results = self._build.loop(length, leaves, real_body)
        return jax.tree.unflatten(structures[0], results)

    def _cond(self, operands: list[Any], *, branches: Sequence[Any], **_: Any) -> list[Value]:
        """Compute every branch and choose, as `vmap` does."""
        which, *given = operands
        if which.value is not None:
            return self.inline(branches[np.clip(which.value, 0, len(branches) - 1)], given)
        cases = [self.inline(branch, given) for branch in branches]
        return list(jax.tree.map(partial(rules.RULES["select_n"], self._build, which), *cases))

    def _custom_linear_solve(
        self, operands: list[Value], *, const_lengths: Any, jaxprs: Any
    ) -> Any:
        first = const_lengths.matvec + const_lengths.vecmat
        fixed = operands[first : first + const_lengths.solve]
        return self.inline(jaxprs.solve, [*fixed, *operands[sum(const_lengths) :]])


def _count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(atom.aval.ndim == each.ndim for atom, each in zip(outer, inner, strict=True))


def _row(build: Builder, place: Node, rows: Node) -> Node:
    if not rows.size:
        return build.constant(np.zeros(rows.shape[1:], rows.dtype))
    return build.take(rows, place, 0)


def _choose(build: Builder, condition: Node, chosen: Node, other: Node) -> Node:
    """Choose by a condition on the leading axes."""
    shape = condition.shape + (1,) * (len(chosen.shape) - len(condition.shape))
    return build.where(build.reshape(condition, shape), chosen, other)
