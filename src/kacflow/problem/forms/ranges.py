"""Interval arithmetic on expressions: a range that is sure to hold every value that one takes.

The ends are arrays, of NumPy or of JAX, so that each input has its own. A vast finite number stands
for infinity, which keeps NaN out of the ends and of their derivatives.
"""

import math
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import sympy
from sympy import Expr

from kacflow.problem.evaluate import key_of
from kacflow.problem.language import vectors
from kacflow.problem.language.symbolic import (
    Called,
    Delta,
    Exp,
    Larger,
    Reduction,
    Step,
    Total,
    Where,
    is_reciprocal,
)
from kacflow.problem.regions import InRegion
from kacflow.problem.tabulated import LookupTable, Tabulated

VAST = 1e30  # within float32


class Range(NamedTuple):
    """The lowest and the highest value. They broadcast against each other."""

    low: Any
    high: Any

    def negated(self) -> "Range":
        """Return the range of the negatives."""
        return Range(-self.high, -self.low)


ANY = Range(-VAST, VAST)


def is_finite(end: Any) -> Any:
    """Return where the end of a range limits anything."""
    return abs(end) < VAST / 10


class Ranges:
    """Finds the ranges of expressions, from those of the names and quantities in them.

    Whatever is not given, and any function that it has no rule for, may have any value.
    """

    def __init__(self, known: Mapping[Any, Range], xp: Any = np) -> None:
        self.xp, self._known = xp, dict(known)

    def __call__(self, expression: Expr) -> Range:
        """Return the range of an expression."""
        key = key_of(expression)
        if key not in self._known:
            with np.errstate(all="ignore"):
                self._known[key] = self._limited(self._compute(expression))
        return self._known[key]

    def _xp(self, *ranges: Range) -> Any:
        """Constants stay in NumPy's float64, where a sum that should be zero is."""
        ends = (end for each in ranges for end in each)
        return np if all(isinstance(e, float | np.ndarray | np.generic) for e in ends) else self.xp

    def _limited(self, found: Range) -> Range:
        xp = self._xp(found)
        ends = [xp.minimum(xp.maximum(end, -VAST), VAST) for end in _distinct(found)]
        return Range(ends[0], ends[-1])

    def _compute(self, part: Expr) -> Range:
        if part.is_Number or part.is_NumberSymbol:
            return Range(*[float(part)] * 2)
        if isinstance(part, sympy.Pow):
            return self._power(part)
        if isinstance(part, Tabulated):
            return self._tabulated(part)
        if isinstance(part, Larger) and part.args[0] == -part.args[1]:  # abs
            each = self(part.args[0])
            return _size(self._xp(each), each)
        if isinstance(part, InRegion):
            return Range(0.0, 1.0)
        if isinstance(part, Delta):
            return Range(0.0, VAST)
        if isinstance(part, Called | Reduction | vectors.Contraction):
            return self._gathered(part)
        if (leaf := vectors.read_leaf(part)) and leaf.is_constant:
            return Range(float(np.min(leaf.components)), float(np.max(leaf.components)))
        if type(part) not in _RULES:
            return ANY
        arguments = list(map(self, part.args))
        xp = self._xp(*arguments)
        found: Range = _RULES[type(part)](xp, *arguments)
        for factor in filter(is_reciprocal, part.args if isinstance(part, sympy.Mul) else ()):
            divisor = self(factor.base)  # 0/0 may be anything
            is_zero = (divisor.low == 0) & (divisor.high == 0)
            found = Range(*(xp.where(is_zero, *ends) for ends in zip(ANY, found, strict=True)))
        return found

    def _gathered(self, part: Expr) -> Range:
        """Return the range of a function at other places, or of its reduction to one number."""
        each = self(part.args[0])
        xp = self._xp(each)
        if isinstance(part, Total | vectors.ComponentSum):  # of which only the sign is known
            return Range(xp.where(each.low >= 0, 0.0, -VAST), xp.where(each.high <= 0, 0.0, VAST))
        if isinstance(part, vectors.ComponentProduct):
            return Range(xp.where(each.low >= 0, 0.0, -VAST), VAST)
        return each if isinstance(part, Called | Reduction | vectors.ComponentMax) else ANY

    def _power(self, part: Expr) -> Range:
        base, exponent = map(self, part.args)
        xp = self._xp(base, exponent)
        if not part.exp.is_Number:
            return _exp(xp, _product(xp, exponent, _log(xp, base)))
        power = abs(float(part.exp))
        if power % 2 == 1:
            ends = Range(*(_raised(xp, end, power) - _raised(xp, -end, power) for end in base))
        else:  # a negative number has no other power
            sizes = _size(xp, base) if power % 2 == 0 else base
            ends = Range(*(_raised(xp, end, power) for end in sizes))
        return _reciprocal(xp, self._limited(ends)) if part.exp < 0 else ends

    def _tabulated(self, call: Tabulated) -> Range:
        lookup = call.lookup
        if any(call.orders) or lookup.kind == "cubic":
            return ANY
        arguments, is_within = list(map(self, call.args)), True
        for argument, line in zip(arguments, lookup.coordinates.values(), strict=True):
            is_within = is_within & (argument.low >= line[0]) & (argument.high <= line[-1])
        ends = zip(*_table_ranges(lookup), strict=True)
        return Range(*(self._xp(*arguments).where(is_within, *pair) for pair in ends))


@lru_cache(maxsize=64)
def _table_ranges(lookup: LookupTable) -> tuple[Range, Range]:
    """Return the range of a table between its first and last rows, and that with their margins."""
    pairs = zip(lookup.coordinates.values(), lookup.valid_ranges, strict=True)
    grid = np.ix_(*(np.append(line, ends) for line, ends in pairs))
    extended = lookup(list(grid), (0,) * len(grid))
    return Range(lookup.values.min(), lookup.values.max()), Range(extended.min(), extended.max())


def _product(xp: Any, *factors: Range) -> Range:
    def times(first: Range, second: Range) -> Range:
        corners = [_times(xp, a, b) for a in _distinct(first) for b in _distinct(second)]
        return Range(reduce(xp.minimum, corners), reduce(xp.maximum, corners))

    return reduce(times, factors)


def _distinct(ends: Range) -> tuple[Any, ...]:
    return ends[:1] if ends.low is ends.high else ends


def _times(xp: Any, first: Any, second: Any) -> Any:
    """Multiply two ends. No small factor makes `VAST` finite, but zero does."""
    product = xp.minimum(xp.maximum(first * second, -VAST), VAST)
    return xp.where(is_finite(first) & is_finite(second), product, VAST * xp.sign(product))


def _raised(xp: Any, base: Any, power: float) -> Any:
    """Return a positive base to a positive power, and zero for any other."""
    safe = xp.where(base > 0, xp.minimum(base, VAST ** (1 / max(power, 1))), 1.0)
    return xp.where(base > 0, xp.where(is_finite(base), safe**power, VAST), 0.0)


def _reciprocal(xp: Any, divisor: Range) -> Range:
    low, high = divisor

    def inverse(end: Any, is_known: Any, otherwise: float) -> Any:
        return xp.where(is_known, is_finite(end) / xp.where(is_known, end, 1.0), otherwise)

    return Range(
        inverse(high, (high < 0) | ((low >= 0) & (high > 0)), -VAST),
        inverse(low, (low > 0) | ((high <= 0) & (low < 0)), VAST),
    )


def _size(xp: Any, each: Range) -> Range:
    nearest = xp.maximum(xp.maximum(each.low, -each.high), 0.0)
    return Range(nearest, xp.maximum(each.high, -each.low))


def _exp(xp: Any, power: Range) -> Range:
    return Range(*(xp.exp(xp.minimum(end, math.log(VAST))) for end in power))


def _log(xp: Any, each: Range) -> Range:
    low, high = (xp.where(e > 0, xp.log(xp.where(e > 0, e, 1.0)), -VAST) for e in each)
    return Range(low, xp.where(is_finite(each.high), high, VAST))


def _sine(xp: Any, angle: Range, phase: float = 0.0) -> Range:
    low, high = (end + phase for end in angle)
    ends = [xp.sin(end) for end in (low, high)]
    ends = [xp.where(abs(end) < 1e-14, 0.0, end) for end in ends]  # as sin(pi) should be

    def passes(peak: float) -> Any:
        turns = [xp.floor((end - peak) / (2 * math.pi)) for end in (low, high)]
        return turns[0] != turns[1]

    return Range(
        xp.where(passes(-math.pi / 2), -1.0, xp.minimum(*ends)),
        xp.where(passes(math.pi / 2), 1.0, xp.maximum(*ends)),
    )


def _chosen(xp: Any, condition: Range, first: Range, second: Range) -> Range:
    always = (condition.low > 0) | (condition.high < 0)
    never = (condition.low == 0) & (condition.high == 0)
    either = xp.minimum(first.low, second.low), xp.maximum(first.high, second.high)
    ends = zip(first, second, either, strict=True)
    return Range(*(xp.where(always, a, xp.where(never, b, both)) for a, b, both in ends))


def _larger(xp: Any, first: Range, second: Range) -> Range:
    return Range(*map(xp.maximum, first, second))


def _cosh(xp: Any, each: Range) -> Range:
    low, high = _exp(xp, _size(xp, each))
    return Range((low + 1 / low) / 2, (high + 1 / high) / 2)


_RULES: dict[type, Any] = {
    sympy.Add: lambda xp, *terms: Range(*map(sum, zip(*terms, strict=True))),
    sympy.Mul: _product,
    Exp: _exp,
    sympy.log: _log,
    sympy.sin: _sine,
    sympy.cos: lambda xp, angle: _sine(xp, angle, math.pi / 2),
    sympy.cosh: _cosh,
    sympy.tanh: lambda xp, each: Range(*map(xp.tanh, each)),
    sympy.atan: lambda xp, each: Range(*map(xp.arctan, each)),
    sympy.erf: lambda xp, each: Range(-1.0 * (each.low < 0), 1.0 * (each.high > 0)),
    sympy.Abs: _size,
    Step: lambda xp, level: Range(*(1.0 * (end > 0) for end in level)),
    Where: _chosen,
    Larger: _larger,
}
