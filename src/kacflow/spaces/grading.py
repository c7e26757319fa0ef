"""Estimates of the scales that an equation's coefficients set: thin layers and fast reactions.

They are made before any solve, to choose the discretisation and to grade its mesh.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import spaces as defaults
from kacflow.errors import InputError
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.forms.breakpoints import transition_breakpoints
from kacflow.problem.forms.conditions import DirichletBC, FluxBC, boundary_conditions
from kacflow.problem.forms.divisors import singular_divisors
from kacflow.problem.forms.flux import FluxForm, flux_forms
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.language.functions import SATURATING_FUNCTIONS
from kacflow.problem.language.symbolic import ONE, ZERO, names_in, partial_derivative, symbol
from kacflow.problem.laws import LawEvaluator
from kacflow.problem.problem import Problem
from kacflow.spaces.level_sets import zeros_along


class _ProbeEvaluator(LawEvaluator):
    """Evaluates at random points, with each random scalar at one of its extremes.

    Functions count as 1 and derivatives as 0, unless `fixed` gives their values.
    """

    def __init__(self, problem: Problem, fixed: Mapping[str, Any]) -> None:
        rng = np.random.default_rng(0)
        values: dict[str, Any] = {
            axis: rng.uniform(span.low, span.high, defaults.COEFFICIENT_PROBE_COUNT)
            for axis, span in problem.domain.intervals.items()
        }
        for name, declared in problem.random.items():
            if isinstance(declared.family, Uniform | Normal):
                values[name] = rng.choice(declared.family.bounds, defaults.COEFFICIENT_PROBE_COUNT)
        values |= dict.fromkeys(problem.unknowns, np.nan)
        values |= {"t": np.float64(problem.domain.time.low)} | dict(fixed)
        super().__init__(lambda call, argument: np.nan, values)

    def _quantity(self, quantity: Expr) -> Any:
        return np.float64(not isinstance(quantity, sympy.Derivative))

    def at_probes(self, expression: Expr) -> np.ndarray:
        """Return the expression's value at every probe point, even if it is constant."""
        return np.broadcast_to(self(expression), defaults.COEFFICIENT_PROBE_COUNT)


def _forms(problem: Problem) -> tuple[FluxForm, ...]:
    """Return the equations' flux forms, or none if finite elements cannot solve them."""
    try:
        forms = flux_forms(problem)
        boundary_conditions(problem)
    except InputError:
        return ()
    return () if any(form.fractional_terms for form in forms) else forms


def is_unsuited_to_fourier(problem: Problem) -> bool:
    """Return whether a reaction is too stiff or sudden for equal steps, or amplifies rounding.

    Such a problem is solved by finite elements, even on a periodic box.
    """
    if is_linear(problem) or not (forms := _forms(problem)):
        return False
    initial = {
        f: _ProbeEvaluator(problem, {}).at_probes(value) for f, value in problem.initial.items()
    }
    probe = _ProbeEvaluator(problem, initial)
    for divisor, constant in singular_divisors(problem).items():
        if np.any(np.abs(probe(constant)) < defaults.NEAR_POLE * np.abs(probe(divisor))):
            return True
    return any(
        _is_stiff_or_unstable(form, problem, probe, initial[form.field])
        or _has_narrow_band(form, problem, probe)
        for form in forms
    )


def _is_stiff_or_unstable(
    form: FluxForm, problem: Problem, probe: _ProbeEvaluator, initial: np.ndarray
) -> bool:
    """Return whether the source is very stiff at the start, or makes rounding grow from zero.

    An FFT leaves rounding everywhere. Ahead of a front that invades an unstable state, that grows
    until it overtakes the front. The rounding of finite elements is local.
    """
    domain, conductivity = problem.domain, form.conductivity[0][0]
    rate = partial_derivative(form.source, problem.field_function(form.field)) / form.capacity
    e_foldings = np.nan_to_num(probe.at_probes(rate), posinf=0, neginf=0) * domain.time.length
    is_zero = np.abs(initial) < 1e-10 * np.abs(initial).max()
    # Rounding grows only until the front gets there, at a speed of 2·√(diffusivity·rate).
    squared = probe.at_probes(rate * form.capacity / conductivity) if conductivity != 0 else np.inf
    until_front = math.hypot(*domain.lengths) / 4 * np.sqrt(np.abs(squared))
    is_unstable = is_zero & (np.fmin(e_foldings, until_front) > defaults.MAX_E_FOLDINGS)
    return bool(
        np.mean(is_unstable) > defaults.MIN_UNSTABLE_FRACTION
        or np.abs(e_foldings).max() > defaults.STIFFNESS_THRESHOLD
    )


def _has_narrow_band(form: FluxForm, problem: Problem, probe: _ProbeEvaluator) -> bool:
    """Return whether the source switches twice, or peaks, in a narrow range of a field's values.

    Narrow means beside the distance to that range from the field's initial value.
    """
    for unknown in map(problem.field_function, problem.fields):
        parts = [
            form.source,
            *sympy.Add.make_args(form.source),
            *form.source.atoms(*SATURATING_FUNCTIONS),
        ]
        for ends in filter(None, (transition_breakpoints([part], unknown) for part in parts)):
            values = np.array([probe.at_probes(end) for end in ends])
            distance = np.abs(values.mean(axis=0) - probe.at_probes(unknown))
            if np.any(np.ptp(values, axis=0) < defaults.NARROW_BAND * distance):
                return True
    return False


def mesh_grading(problem: Problem, jumps: list[Expr]) -> dict[str, list[float]]:
    """Return the cell edges that resolve thin layers, for each axis of a box, as fractions of it.

    Layers are sought at the boundary, and on the zeros of `jumps`. A 3D box is not graded.
    """
    axes = problem.domain.axes
    return {axis: _graded_edges(problem, axis, jumps) for axis in axes} if len(axes) < 3 else {}


def _graded_edges(problem: Problem, axis: str, jumps: list[Expr]) -> list[float]:
    """Return edges at geometrically growing distances from each of the thinnest layers."""
    length = problem.domain.intervals[axis].length
    widths: dict[tuple[float, int], float] = {}
    for form in _forms(problem):
        for site, side, width in _boundary_layers(problem, form, axis, jumps):
            widths[site, side] = min(width / length, widths.get((site, side), 1))
    thin = sorted(
        (width, site, side)
        for (site, side), width in widths.items()
        if defaults.MIN_LAYER_WIDTH < width < defaults.THIN_LAYER_WIDTH
    )
    edges, ratio = [], defaults.GRADING_RATIO
    for width, site, side in thin[: defaults.MAX_LAYERS]:
        powers = np.arange(np.log(defaults.GRADED_EXTENT / width) / np.log(ratio))
        edges += [site + side * distance for distance in [0, *width * ratio**powers]]
    return edges


def _boundary_layers(
    problem: Problem, form: FluxForm, axis: str, jumps: list[Expr]
) -> Iterator[tuple[float, int, float]]:
    """Yield each layer's position as a fraction of the axis, its side (±1) and its thickness.

    Diffusion balances a drift over a length of conductivity/drift, at the end that the drift runs
    into. It balances a reaction, or a drift that changes sign, over √(conductivity/rate).
    """
    index, span = problem.domain.axes.index(axis), problem.domain.intervals[axis]
    unknown, conductivity = problem.field_function(form.field), form.conductivity[index][index]
    if conductivity == 0:
        return
    if axis == "x" and problem.domain.radial_power and span.low > 0:
        yield 0.0, 1, defaults.BORE_LAYER_WIDTH * span.low
    drift = partial_derivative(form.source, problem.gradient(form.field)[index])
    drift = (drift + partial_derivative(form.advective_flux[index], unknown)) / conductivity
    reaction = partial_derivative(form.source, unknown) / conductivity
    levels = [level for level in (*jumps, drift) if names_in(level) == {axis}]
    sites = [(z, side) for lv in levels for z in zeros_along(lv, axis, span) for side in (-1, 1)]
    values = {}
    for end, end_site in (("min", (0.0, 1)), ("max", (1.0, -1))):
        if axis not in problem.domain.periodic:
            values[end_site] = _boundary_value(problem, form.field, f"{axis}_{end}")
    for site, side in [*(site for site, value in values.items() if value is not None), *sites]:
        point = {axis: span.low + span.length * (site + side * 1e-12)}
        value = _ProbeEvaluator(problem, point)(values.get((site, side), ONE))
        probe = _ProbeEvaluator(problem, point | {form.field: value})
        drift_derivative = probe.at_probes(drift.diff(symbol(axis)))
        squares = np.maximum(-probe.at_probes(reaction), np.abs(drift_derivative))
        with np.errstate(all="ignore"):
            rates = np.fmax(side * probe.at_probes(drift), np.sqrt(squares))
        if (rate := np.nan_to_num(rates, posinf=0).max()) > 0:
            yield site, side, 1 / rate


def _boundary_value(problem: Problem, field: str, side: str) -> Expr | None:
    """Return a field's prescribed value on a box's side, 1 under a flux, or None if insulated."""
    conditions = boundary_conditions(problem)
    name = next((name for name in (side, "outline", "rest") if name in conditions), None)
    condition = conditions[name][problem.fields.index(field)] if name else None
    if isinstance(condition, DirichletBC):
        return condition.value
    return ONE if isinstance(condition, FluxBC) and condition.remainder != ZERO else None
