"""Removable singularities, such as that of sin(x)/x, or of u_x/x on an axis of symmetry."""

import math
from functools import lru_cache

import sympy
from sympy import Expr

from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import Reduction, Step, Where, quantities, symbol

_MAX_POLE_ORDER = 2
_RESIDUE_RTOL = 0.01  # a network's, beside the finite part over the span: it is never exactly zero


@lru_cache(maxsize=1024)
def poles_in(expression: Expr, domain: Domain) -> dict[tuple[str, float], int]:
    """Each coordinate and value in the domain at which a linear divisor is zero, with its power."""
    found: dict[tuple[str, float], int] = {}
    for power in sorted(expression.atoms(sympy.Pow), key=sympy.default_sort_key):
        if pole := _pole_of(power, domain):
            found[pole] = max(found.get(pole, 0), -int(power.exp))
    return found


def _pole_of(power: Expr, domain: Domain) -> tuple[str, float] | None:
    base, names = power.base, [s.name for s in power.base.free_symbols]
    is_divisor = power.exp.is_Integer and power.exp < 0 and not quantities(base)
    if not is_divisor or len(names) != 1 or names[0] not in domain.spans:
        return None
    coordinate, span = symbol(names[0]), domain.spans[names[0]]
    if not (slope := base.diff(coordinate)).is_Number or slope == 0:
        return None
    zero = float(-base.xreplace({coordinate: sympy.Integer(0)}) / slope)
    return (names[0], zero) if span.low <= zero <= span.high else None


@lru_cache(maxsize=512)
def with_limits(expression: Expr, domain: Domain) -> Expr:
    """With its limit at each pole, by L'Hôpital's rule. At a true pole it stays as it is."""
    if not poles_in(expression, domain):
        return expression
    reductions = {q: sympy.Dummy(real=True) for q in quantities(expression) if q.has(Reduction)}
    result = expression.xreplace(reductions)
    for (name, zero), count in poles_in(result, domain).items():
        if count <= _MAX_POLE_ORDER:
            result = _with_limit(result, domain, name, zero, count)
    return result.xreplace(
        {
            stand_in: part.func(with_limits(part.args[0], domain), *part.args[1:])
            for part, stand_in in reductions.items()
        }
    )


def _with_limit(expression: Expr, domain: Domain, name: str, zero: float, count: int) -> Expr:
    """The expression is a polynomial in 1/(x - zero), whose coefficients are expanded about it."""
    coordinate, inverse = symbol(name), sympy.Dummy(real=True)
    regular = expression.xreplace(
        {
            power: power.base.diff(coordinate) ** power.exp * inverse**-power.exp
            for power in expression.atoms(sympy.Pow)
            if _pole_of(power, domain) == (name, zero)
        }
    )
    if regular.diff(inverse, count + 1) != 0:
        return expression

    def laurent(power: int) -> Expr:
        """The coefficient of (x - zero) to the minus this power."""
        total = sympy.Integer(0)
        for own in range(power, count + 1):
            factor = regular.diff(inverse, own).xreplace({inverse: sympy.Integer(0)})
            taken = own - power
            total += factor.diff(coordinate, taken) / (math.factorial(own) * math.factorial(taken))
        kept = {part: part for part in quantities(total)}
        return total.xreplace(kept | {coordinate: sympy.Float(zero)})

    length, limit = domain.spans[name].length, laurent(0)
    residue = sympy.Add(*((laurent(n) / length**n) ** 2 for n in range(1, count + 1)))
    is_left = Step((coordinate - zero) ** 2) + Step(residue - (_RESIDUE_RTOL * limit) ** 2)
    return Where(is_left, expression, limit)
