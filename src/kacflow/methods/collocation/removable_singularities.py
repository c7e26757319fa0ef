"""Removable singularities, such as that of sin(x)/x, or of u_x/x on an axis of symmetry."""

import math
from functools import lru_cache

import sympy
from sympy import Expr

from kacflow.defaults import collocation as defaults
from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import Reduction, Step, Where, quantities, symbol


@lru_cache(maxsize=1024)
def poles_in(expression: Expr, domain: Domain) -> dict[tuple[str, float], int]:
    """Map each coordinate and value in the domain where a linear divisor is zero to its power."""
    orders: dict[tuple[str, float], int] = {}
    for power in sorted(expression.atoms(sympy.Pow), key=sympy.default_sort_key):
        if pole := _pole_of(power, domain):
            orders[pole] = max(orders.get(pole, 0), -int(power.exp))
    return orders


def _pole_of(power: Expr, domain: Domain) -> tuple[str, float] | None:
    """Return where (a·x + b)^-n is infinite, if the power has that form and it is in the domain."""
    base, names = power.base, [s.name for s in power.base.free_symbols]
    is_divisor = power.exp.is_Integer and power.exp < 0 and not quantities(base)
    if not is_divisor or len(names) != 1 or names[0] not in domain.spans:
        return None
    coordinate, span = symbol(names[0]), domain.spans[names[0]]
    if not (gradient := base.diff(coordinate)).is_Number or gradient == 0:
        return None
    zero = float(-base.xreplace({coordinate: sympy.Integer(0)}) / gradient)
    return (names[0], zero) if span.low <= zero <= span.high else None


@lru_cache(maxsize=512)
def with_limits(expression: Expr, domain: Domain) -> Expr:
    """Return an expression that takes its limit at each pole, by L'Hôpital's rule.

    Whether a pole is removable may depend on the fields, so it is decided at evaluation. A true
    pole stays infinite.
    """
    if not poles_in(expression, domain):
        return expression
    reductions = {q: sympy.Dummy(real=True) for q in quantities(expression) if q.has(Reduction)}
    result = expression.xreplace(reductions)
    for (name, zero), order in poles_in(result, domain).items():
        if order <= defaults.MAX_POLE_ORDER:
            result = _with_limit(result, domain, name, zero, order)
    return result.xreplace(
        {
            dummy: part.func(with_limits(part.args[0], domain), *part.args[1:])
            for part, dummy in reductions.items()
        }
    )


def _with_limit(expression: Expr, domain: Domain, name: str, zero: float, order: int) -> Expr:
    """Take the limit at one pole, from the Laurent series about it.

    The expression must be a polynomial in 1/(x - zero), and is otherwise left as it is.
    """
    coordinate, inverse = symbol(name), sympy.Dummy(real=True)
    polynomial = expression.xreplace(
        {
            power: power.base.diff(coordinate) ** power.exp * inverse**-power.exp
            for power in expression.atoms(sympy.Pow)
            if _pole_of(power, domain) == (name, zero)
        }
    )
    if polynomial.diff(inverse, order + 1) != 0:
        return expression

    def laurent(power: int) -> Expr:
        """Return the coefficient of (x - zero)^-power."""
        total = sympy.Integer(0)
        for degree in range(power, order + 1):
            factor = polynomial.diff(inverse, degree).xreplace({inverse: sympy.Integer(0)})
            n = degree - power
            total += factor.diff(coordinate, n) / (math.factorial(degree) * math.factorial(n))
        unchanged = {part: part for part in quantities(total)}
        return total.xreplace(unchanged | {coordinate: sympy.Float(zero)})

    length, limit = domain.spans[name].length, laurent(0)
    residue = sympy.Add(*((laurent(n) / length**n) ** 2 for n in range(1, order + 1)))
    is_elsewhere = Step((coordinate - zero) ** 2)
    is_true_pole = Step(residue - (defaults.RESIDUE_RTOL * limit) ** 2)
    return Where(is_elsewhere + is_true_pole, expression, limit)
