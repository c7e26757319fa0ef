"""The closed form that a field has beside a concentrated source. The network fits what is left.

Near its support, a source's field is that of the equation with its coefficients frozen there. In
the coordinates φ that the levels give, that equation is

    capacity·u_t = ∇·(conductivity·∇u) + drift·∇u + reaction·u + strength·δ(φ).
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import sympy
from sympy import Expr, Matrix

from kacflow.defaults import sources as defaults
from kacflow.errors import InputError
from kacflow.inputs.events import fixed_events
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.strong import residual
from kacflow.problem.language.expressions import Equation
from kacflow.problem.language.symbolic import (
    ONE,
    TIME,
    ZERO,
    Exp,
    KernelIntegral,
    Larger,
    Step,
    derivative_order,
    expand_derivatives,
    jumps_along,
    names_in,
    partial_derivative,
    quantities,
    symbol,
)
from kacflow.problem.problem import Problem
from kacflow.problem.regions import InRegion
from kacflow.problem.sources import Support, without_sources
from kacflow.problem.tabulated import Tabulated

_DIRECTIONS = 4096  # in which the domain's share of the space around a source is measured


@dataclass(frozen=True, eq=False)
class FrozenSource:
    """One source of one equation. Its `levels` are linear, and hold any plane of the boundary."""

    problem: Problem
    support: Support
    equation: Equation
    levels: tuple[Expr, ...]
    strength: Expr

    def refusal(self, reason: str) -> InputError:
        """Return the error for a source whose singular part is not known."""
        return InputError(
            f"{self.support} makes the field singular, and one solution needs the closed form of "
            f"that. None is known {reason}. Use `kacflow simulate`, or make an input random to "
            "train an operator."
        )

    @property
    def _axes(self) -> list[Expr]:
        return list(map(symbol, self.problem.domain.axes))

    @cached_property
    def _slopes(self) -> Matrix:
        slopes = Matrix(self.levels).jacobian(self._axes)
        if slopes.free_symbols:
            raise self.refusal("for a source that is curved, or that turns")
        return slopes

    @cached_property
    def _nearest(self) -> list[Expr]:
        """The nearest point of the support."""
        slopes, origin = np.array(self._slopes, float), dict.fromkeys(self._axes, ZERO)
        inverse = np.linalg.pinv(slopes)
        along = Matrix((np.eye(len(inverse)) - inverse @ slopes).round(13)) * Matrix(self._axes)
        return list(along - Matrix(inverse) * Matrix(self.levels).xreplace(origin))

    def _frozen(self, value: Expr) -> Expr:
        """Return a value on the support. A table or a region there must give a number."""
        nearest, domain = dict(zip(self._axes, self._nearest, strict=True)), self.problem.domain
        if self.support.is_on_axis(domain):
            nearest[symbol("x")] = sympy.Float(defaults.SHIFT * domain.lengths[0])
        value = value.xreplace(nearest)
        known = (part for part in value.atoms(Tabulated, InRegion) if not names_in(part))
        return value.xreplace({part: sympy.Float(Evaluator({})(part).item()) for part in known})

    def _closed(self, value: Expr, what: str) -> Expr:
        if quantities(value := self._frozen(value)) or value.has(Tabulated, InRegion):
            raise self.refusal(f"where {what} depends on a field, a table or an unknown function")
        if any(jumps_along(value, axis) for axis in self._axes):
            raise self.refusal(f"where {what} jumps along the source")
        return value

    def _coefficient(self, field: str, *along: Expr) -> Expr:
        """Return the equation's factor on a derivative, which is shared among its orderings."""
        total = expand_derivatives(without_sources(residual(self.equation)))
        quantity = reduce(Expr.diff, along, self.problem.field_function(field))
        return partial_derivative(total, quantity) / (
            2 if len(set(along)) == len(along) == 2 else 1
        )

    def _lower(self, field: str, *along: Expr) -> Expr:
        """Return a factor of lower order, or 0 if it is no closed form, at a cost in accuracy."""
        value = self._frozen(self._coefficient(field, *along))
        return ZERO if quantities(value) or value.has(Tabulated, InRegion) else value

    def _guess(self, value: Expr) -> float:
        """Return a value with the unknowns at their guesses, in the middle of the domain."""
        known = {
            name: span.low + span.length / 2 for name, span in self.problem.domain.spans.items()
        }
        known |= {name: unknown.guess for name, unknown in self.problem.unknowns.items()}
        return float(Evaluator({name: np.float64(each) for name, each in known.items()})(value))

    @cached_property
    def _share(self) -> float:
        """The fraction of the space around it that is in the domain, as 1/2 on a wall."""
        domain = self.problem.domain
        if set().union(*map(names_in, self.levels)) - set(domain.axes):
            return 1.0
        directions = np.random.default_rng(0).normal(size=(_DIRECTIONS, len(self.levels)))
        directions = (
            np.vstack([directions, -directions]) @ np.linalg.pinv(np.array(self._slopes, float)).T
        )
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        points = (
            list(map(self._guess, self._nearest))
            + defaults.WALL_DISTANCE * max(domain.lengths) * directions
        )
        if self.support.is_on_axis(domain):
            points[:, 0] = np.abs(points[:, 0])
        wrapped = domain.origins + (points - domain.origins) % domain.lengths
        points = np.where(np.isin(domain.axes, domain.periodic), wrapped, points)
        share = float(domain.geometry.contains(points).mean())
        usual = round(8 * share) / 8
        return (usual if abs(share - usual) < 0.02 else share) or 1.0

    def _offsets(self, turns: int) -> Matrix:
        """Return the levels. Along a periodic axis, they are sines of so many half turns."""
        domain, offsets = self.problem.domain, []
        for row, level in enumerate(self.levels):
            if wrapped := names_in(level) & set(domain.periodic):
                if len(names_in(level) & set(domain.axes)) > 1:
                    raise self.refusal("for a source that is slanted across a periodic axis")
                length = domain.intervals[min(wrapped)].length * float(self._slopes[row, :].norm())
                level = length / (turns * math.pi) * sympy.sin(turns * math.pi / length * level)
            offsets.append(level)
        return Matrix(offsets)

    def _squared_distance(self, metric: Matrix) -> Expr:
        """Return φ·M⁻¹φ, with just enough added to keep the field finite on the support."""
        inverse, offsets = metric.adjugate() / metric.det(), self._offsets(1)
        size = (self._slopes.T * inverse * self._slopes).trace() * max(
            self.problem.domain.lengths
        ) ** 2
        return (offsets.T * inverse * offsets)[0] + defaults.SOFTENING**2 * abs(self._guess(size))

    @property
    def _dimension(self) -> int:
        domain = self.problem.domain
        return len(self.levels) + domain.radial_power * self.support.is_on_axis(domain)

    @cached_property
    def _total_strength(self) -> Expr:
        """That of the same source in all of space. On an axis, the angles are directions too."""
        domain, strength = self.problem.domain, self.strength / self._share
        if self.support.is_on_axis(domain):
            strength *= domain.solid_angle * symbol("x") ** domain.radial_power
        return self._closed(strength, "the strength")

    def parts(self) -> dict[str, Expr]:
        """Return each field's singular part. Raise `InputError` if that is not known."""
        problem, total = self.problem, residual(self.equation)
        orders = {f: derivative_order(total, {f}, problem.domain.axes) for f in problem.fields}
        leading = [field for field, order in orders.items() if order == max(orders.values())]
        in_time = derivative_order(total, set(leading), "t")
        if orders[leading[0]] == 2 and len(leading) == 1 and in_time < 2:
            return {leading[0]: self._diffusing(leading[0], in_time == 1)}
        if in_time < 1 and self._share == 1 and not problem.domain.radial_power:
            if orders[leading[0]] == 4 and len(leading) == 1 and self._dimension < 3:
                return {leading[0]: self._bending(leading[0])}
            if orders[leading[0]] == 2 and len(leading) == len(self.levels) == len(self._axes):
                return self._elastic(leading)
        raise self.refusal(
            "for this equation. It is for diffusion, and for a steady load within a beam, a plate "
            "or an elastic body"
        )

    def feature(self) -> Expr:
        """Return the roughest function of the distance that the rest may still hold.

        It is smoother than the singular part, or the network could change the strength unseen.
        """
        squared = self._squared_distance(self._slopes * self._slopes.T)
        squared /= max(self.problem.domain.lengths) ** 2
        order = derivative_order(
            residual(self.equation), set(self.problem.fields), self.problem.domain.axes
        )
        power = squared ** sympy.Rational(int(order) + 2 - self._dimension, 2)
        return power * sympy.log(squared) if self._dimension == 2 else power

    def _diffusing(self, field: str, is_evolving: bool) -> Expr:
        domain, axes, slopes, count = self.problem.domain, self._axes, self._slopes, self._dimension
        tensor = Matrix([[self._coefficient(field, a, b) for a in axes] for b in axes])
        tensor = tensor.applyfunc(lambda entry: self._closed(entry, "the conductivity"))
        sign = 1 if self._guess(tensor.trace()) > 0 else -1
        metric = sign * slopes * tensor * slopes.T
        if not self._guess(metric.det()) > 0:
            raise self.refusal("where the field does not diffuse across the source")
        capacity = (
            -sign * self._closed(self._coefficient(field, TIME), "the capacity")
            if is_evolving
            else ZERO
        )
        drifts = [sign * self._lower(field, axis) for axis in axes]
        if self.support.is_on_axis(domain):
            drifts[0] = ZERO
        drift = slopes * Matrix(drifts) - capacity * Matrix(self.levels).diff(TIME)
        pull = metric.adjugate() * drift / (2 * metric.det())
        decay, squared = (
            (pull.T * drift)[0] / 2 - sign * self._lower(field),
            self._squared_distance(metric),
        )
        volume = metric.det() * (sign * tensor[0, 0]) ** (count - len(self.levels))
        strength, skew = (
            sign * self._total_strength / sympy.sqrt(volume),
            -(pull.T * self._offsets(2))[0],
        )
        size = max(domain.lengths) ** 2 * len(axes) / abs(self._guess(tensor.trace()))
        is_screened = self._guess(decay) * size > defaults.MIN_SCREENING
        tilt = Exp(skew) if is_screened else 1 + sympy.tanh(skew)
        if not (is_screened or is_evolving):
            return strength * tilt * _laplace_kernel(count, squared, size)
        decay = Larger(decay, 1e-9 / size) if is_screened else ZERO

        def kernel(duration: Expr) -> Expr:
            integral = KernelIntegral(sympy.Rational(count, 2), squared / 4, decay, duration)
            return tilt * integral / (4 * math.pi) ** (count / 2)

        if not is_evolving:
            return strength * kernel(sympy.Float(1e12 * size))
        least = defaults.SOFTENING**2 * domain.time.length
        return sympy.Add(
            *(
                change * kernel(Larger(TIME - start, least) / capacity)
                for start, change in self._switches(strength).items()
            )
        )

    def _switches(self, strength: Expr) -> dict[float, Expr]:
        """Write a strength as parts that start at each time. The first has all that is smooth."""
        span, jumps = self.problem.domain.time, {}
        for time in fixed_events(self.problem, span, kinks=False).tolist():
            before, after = (
                strength.xreplace({TIME: sympy.Float(time + s * 1e-11 * span.length)})
                for s in (-1, 1)
            )
            if jumps_along(strength, TIME) and after != before:
                jumps[time] = after - before
        steps = sympy.Add(*(jump * Step(TIME - time) for time, jump in jumps.items()))
        return {span.low: strength - steps} | jumps

    def _bending(self, field: str) -> Expr:
        axes, metric = self._axes, self._slopes * self._slopes.T
        stiffness = self._closed(self._coefficient(field, *[axes[0]] * 4), "the stiffness")
        for a, b in ((a, b) for a in axes for b in axes):
            own = self._frozen(self._coefficient(field, a, a, b, b)) / (1 if a == b else 2)
            if not math.isclose(self._guess(own), self._guess(stiffness), rel_tol=1e-9):
                raise self.refusal("for a plate whose stiffness depends on the direction")
        squared, size = self._squared_distance(metric), max(self.problem.domain.lengths) ** 2
        kernel = squared * sympy.log(squared / size) / (16 * math.pi)
        kernel = kernel if self._dimension == 2 else squared ** sympy.Rational(3, 2) / 12
        return -self._total_strength * kernel / (stiffness * sympy.sqrt(metric.det()))

    def _elastic(self, fields: list[str]) -> dict[str, Expr]:
        """Return Kelvin's solution for the component of the force that is in this equation."""
        axes, count = self._axes, len(self._axes)

        def modulus(field: str, first: Expr, second: Expr) -> Expr:
            return self._closed(self._coefficient(field, first, second), "the stiffness")

        direct = np.array([[self._guess(modulus(f, a, a)) for a in axes] for f in fields])
        own, along = np.unravel_index(np.abs(direct).argmax(), direct.shape)
        long, shear = (modulus(fields[own], axes[i], axes[i]) for i in (along, along - 1))
        components, mixed = {}, self._guess(long - shear) / 2
        for index, axis in enumerate(axes):
            if index == along:
                components[fields[own]] = index
            elif math.isclose(direct[own, index], self._guess(shear), rel_tol=1e-9):
                factors = {f: self._guess(modulus(f, axis, axes[along])) for f in fields}
                components |= {f: index for f in fields if math.isclose(factors[f], mixed)}
        if len(components) < count or self.problem.domain.periodic or not self._guess(shear):
            raise self.refusal("for a system, unless it is an isotropic elastic body with walls")
        offsets = [axis - centre for axis, centre in zip(axes, self._nearest, strict=True)]
        squared = self._squared_distance(self._slopes * self._slopes.T)
        plain = _laplace_kernel(count, squared, max(self.problem.domain.lengths) ** 2)
        radial = (ONE / (2 * math.pi) if count == 2 else plain) * offsets[along] / squared
        force = self._total_strength / (2 * shear * long * abs(self._slopes.det()))
        return {
            field: force
            * ((long + shear) * plain * int(i == along) + (long - shear) * radial * offsets[i])
            for field, i in components.items()
        }


def _laplace_kernel(dimension: int, squared: Expr, size: float) -> Expr:
    """Return the solution of -Δu = δ at a squared distance. In a plane, it is zero at `size`."""
    if dimension == 2:
        return -sympy.log(squared / size) / (4 * math.pi)
    return -sympy.sqrt(squared) / 2 if dimension == 1 else 1 / (4 * math.pi * sympy.sqrt(squared))
