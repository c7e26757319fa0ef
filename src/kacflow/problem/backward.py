"""Problems with `[final]`. Their time is reflected as they are read, so all else runs forwards.

The reflection is `Domain.clock`, which keeps the span and is its own inverse. A field, a random
function of time and an unknown one then stand for their mirror images.
"""

from dataclasses import replace
from typing import TypeVar

import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from kacflow.problem.domain import Domain
from kacflow.problem.language.expressions import Equation, Term
from kacflow.problem.language.symbolic import TIME, Called, base_operand
from kacflow.problem.language.vectors import RATE
from kacflow.problem.language.walker import as_number
from kacflow.problem.observations import ObservationSeries
from kacflow.problem.regions import Contact
from kacflow.problem.settings import Settings

_Part = TypeVar("_Part")


def reflected(part: _Part, domain: Domain) -> _Part:
    """Return a part of a backward problem in the other direction of time. Any other is kept.

    The part is an expression, an equation, a contact, a series of readings or the settings, or a
    tuple or a dictionary of those.
    """
    return _reflected(part, domain) if domain.is_backward else part  # type: ignore[return-value]


def _reflected(part: object, domain: Domain) -> object:
    match part:
        case Expr():
            return _expression(part, as_number(domain.clock(0.0)))
        case tuple():
            return tuple(reflected(each, domain) for each in part)
        case dict():
            return {key: reflected(each, domain) for key, each in part.items()}
        case ObservationSeries():
            at = {n: domain.clock(v) if n == "t" else v for n, v in part.coordinates.items()}
            return replace(part, expression=reflected(part.expression, domain), coordinates=at)
        case Equation() | Term() | Contact() | Settings():
            return replace(part, **reflected(vars(part), domain))
    return part


def reflected_values(
    values: dict[tuple[str, int], Expr], domain: Domain
) -> dict[tuple[str, int], Expr]:
    """Return `[final]` as initial values, by field and order of derivative. A rate changes sign."""
    sign = -1 if domain.is_backward else 1
    return {key: sign ** key[1] * reflected(value, domain) for key, value in values.items()}


def direction_advice(domain: Domain) -> str:
    """Return a sentence for an equation that undoes diffusion, or nothing if it is steady."""
    if domain.steady:
        return ""
    end, table = ("start", "initial") if domain.is_backward else ("end", "final")
    return f" If the value that you know is at the {end} of t, give it under [{table}]."


def _expression(part: Expr, ends: Expr) -> Expr:
    """Put `ends` - t in the place of t."""
    if part in (TIME, RATE):
        return ends - TIME if part == TIME else -RATE
    if isinstance(part, AppliedUndef) or not part.has(TIME, RATE):
        return part
    if isinstance(part, sympy.Derivative):
        sign, operand = (-1) ** part.variables.count(TIME), _expression(part.expr, ends)
        return sign * (part if operand == part.expr else sympy.Derivative(operand, *part.variables))
    if isinstance(part, Called) and base_operand(part.args[0]).args == (TIME,):
        sign, called = _expression(part.args[0], ends).as_coeff_Mul()
        return sign * Called(called, ends - _expression(part.args[1], ends))
    return part.func(*(_expression(argument, ends) for argument in part.args))
