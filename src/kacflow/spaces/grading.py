"""The scales that an equation's coefficients set: thin layers, and fast reactions.

They are estimated before any solve, to choose the space in which to solve.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.forms.breakpoints import transition_breakpoints
from kacflow.problem.forms.conditions import DirichletBC, FluxBC, boundary_conditions
from kacflow.problem.forms.divisors import singular_divisors
from kacflow.problem.forms.flux import FluxForm, flux_forms
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.language.functions import SATURATING_FUNCTIONS
from kacflow.problem.language.symbolic import ONE, ZERO, names_in, partial_derivative, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.distributions import family_bounds
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.level_sets import zeros_along

_PROBE_COUNT = 512
_THIN_LAYER_WIDTH = 1e-3  # of an axis; even cells resolve a thicker layer
_GRADING_RATIO = 4.0  # of one stretch of graded cells to the next
_MAX_LAYERS = 8
_MAX_E_FOLDINGS = 25.0  # after which rounding is a hundred-thousandth of the field
_NARROW_BAND = 0.1
_NEAR_POLE = 0.02  # of a divisor at the start: even steps may all pass over a nearer pole alike
_STIFFNESS_THRESHOLD = 1e5  # a reaction's rate, times the span of time


class _ProbeEvaluator(Evaluator):
    """At random places, with each random number at one of its extremes. Functions count as 1."""

    def __init__(self, problem: Problem, fixed: Mapping[str, Any]) -> None:
        rng = np.random.default_rng(0)
        values: dict[str, Any] = {
            axis: rng.uniform(span.low, span.high, _PROBE_COUNT)
            for axis, span in problem.domain.intervals.items()
        }
        for name, declared in problem.random.items():
            if isinstance(declared.family, Uniform | Normal):
                values[name] = rng.choice(family_bounds(declared.family), _PROBE_COUNT)
        values |= dict.fromkeys(problem.unknowns, np.nan)
        super().__init__(values | {"t": np.float64(problem.domain.time.low)} | dict(fixed))

    def _quantity(self, quantity: Expr) -> Any:
        return np.float64(not isinstance(quantity, sympy.Derivative))

    def at_probes(self, expression: Expr) -> np.ndarray:
        return np.broadcast_to(self(expression), _PROBE_COUNT)


def _forms(problem: Problem) -> tuple[FluxForm, ...]:
    """None, where finite elements could not take the equations."""
    try:
        forms = flux_forms(problem)
        boundary_conditions(problem)
    except InputError:
        return ()
    return () if any(form.fractional_terms for form in forms) else forms


def is_unsuited_to_fourier(problem: Problem) -> bool:
    """Whether a reaction is too stiff or sudden for even steps, or amplifies the modes' rounding.

    A transform leaves rounding everywhere. Ahead of a front that invades an unstable state, that
    grows until it overtakes the front. The rounding of finite elements is local.
    """
    if is_linear(problem) or not (forms := _forms(problem)):
        return False
    start = {
        f: _ProbeEvaluator(problem, {}).at_probes(value) for f, value in problem.initial.items()
    }
    probe = _ProbeEvaluator(problem, start)
    for divisor, constant in singular_divisors(problem).items():
        if np.any(np.abs(probe(constant)) < _NEAR_POLE * np.abs(probe(divisor))):
            return True
    for form in forms:
        rate = partial_derivative(form.source, problem.field_function(form.field)) / form.capacity
        folds = (
            np.nan_to_num(probe.at_probes(rate), posinf=0, neginf=0) * problem.domain.time.length
        )
        sizes = np.abs(start[form.field])
        empty = sizes < 1e-10 * sizes.max()
        # Rounding grows only until the front, at twice the root of diffusivity·rate, gets there.
        squared = (
            probe.at_probes(rate * form.capacity / form.conductivity[0][0])
            if form.conductivity[0][0] != 0
            else np.inf
        )
        crossing = math.hypot(*problem.domain.lengths) / 4 * np.sqrt(np.abs(squared))
        if (
            np.mean(empty & (np.fmin(folds, crossing) > _MAX_E_FOLDINGS)) > 0.02
            or np.abs(folds).max() > _STIFFNESS_THRESHOLD
            or _has_narrow_band(form, problem, probe)
        ):
            return True
    return False


def _has_narrow_band(form: FluxForm, problem: Problem, start: _ProbeEvaluator) -> bool:
    """Whether the source switches twice, or peaks, within a small part of a field's way there."""
    for unknown in map(problem.field_function, problem.fields):
        parts = [
            form.source,
            *sympy.Add.make_args(form.source),
            *form.source.atoms(*SATURATING_FUNCTIONS),
        ]
        for ends in filter(None, (transition_breakpoints([part], unknown) for part in parts)):
            values = np.array([start.at_probes(end) for end in ends])
            way = np.abs(values.mean(axis=0) - start.at_probes(unknown))
            if np.any(np.ptp(values, axis=0) < _NARROW_BAND * way):
                return True
    return False


def mesh_grading(problem: Problem, jumps: list[Expr]) -> dict[str, list[float]]:
    """For each axis of a box, where cells should end to resolve thin layers, as shares of it."""
    domain, result = problem.domain, {}
    for axis, span in domain.intervals.items() if len(domain.axes) < 3 else ():
        thinnest: dict[tuple[float, int], float] = {}
        for form in _forms(problem):
            for site, side, width in _boundary_layers(problem, form, axis, jumps):
                thinnest[site, side] = min(width / span.length, thinnest.get((site, side), 1))
        thin = sorted(
            (width, *site) for site, width in thinnest.items() if 1e-10 < width < _THIN_LAYER_WIDTH
        )
        result[axis] = [
            site + side * distance
            for width, site, side in thin[:_MAX_LAYERS]
            for distance in [
                0,
                *width * _GRADING_RATIO ** np.arange(np.log(0.05 / width) / np.log(_GRADING_RATIO)),
            ]
        ]
    return result


def _boundary_layers(
    problem: Problem, form: FluxForm, axis: str, jumps: list[Expr]
) -> Iterator[tuple[float, int, float]]:
    """Each place as a share of the axis, the side of it, and the thickness of a layer there.

    Diffusion balances a drift over conductivity/drift, at the end that the drift runs into. It
    balances a reaction, or a drift that changes sign, over the root of conductivity/rate.
    """
    index, span = problem.domain.axes.index(axis), problem.domain.intervals[axis]
    unknown, conductivity = problem.field_function(form.field), form.conductivity[index][index]
    if conductivity == 0:
        return
    if axis == "x" and problem.domain.radial_power and span.low > 0:
        yield 0.0, 1, span.low / 4  # around a thin bore the field varies as the radius does
    drift = partial_derivative(form.source, problem.gradient(form.field)[index])
    drift = (drift + partial_derivative(form.advective_flux[index], unknown)) / conductivity
    reaction = partial_derivative(form.source, unknown) / conductivity
    levels = [level for level in (*jumps, drift) if names_in(level) == {axis}]
    sites = [(z, side) for lv in levels for z in zeros_along(lv, axis, span) for side in (-1, 1)]
    values = {}
    for end, wall in (("min", (0.0, 1)), ("max", (1.0, -1))):
        if axis not in problem.domain.periodic:
            values[wall] = _boundary_value(problem, form.field, f"{axis}_{end}")
    for site, side in [*(site for site, value in values.items() if value is not None), *sites]:
        place = {axis: span.low + span.length * (site + side * 1e-12)}
        value = _ProbeEvaluator(problem, place)(values.get((site, side), ONE))
        probe = _ProbeEvaluator(problem, place | {form.field: value})
        squares = np.maximum(
            -probe.at_probes(reaction), np.abs(probe.at_probes(drift.diff(symbol(axis))))
        )
        with np.errstate(all="ignore"):
            rates = np.fmax(side * probe.at_probes(drift), np.sqrt(squares))
        if (rate := np.nan_to_num(rates, posinf=0).max()) > 0:
            yield site, side, 1 / rate


def _boundary_value(problem: Problem, field: str, side: str) -> Expr | None:
    """The field's value on a side of a box, or 1 if it is not held. None if it is insulated."""
    known = boundary_conditions(problem)
    name = next((name for name in (side, "outline", "rest") if name in known), None)
    condition = known[name][problem.fields.index(field)] if name else None
    if isinstance(condition, DirichletBC):
        return condition.value
    return ONE if isinstance(condition, FluxBC) and condition.remainder != ZERO else None
