"""Checking and building the `hopf-lax` backbone, for scalar conservation laws with shocks."""

import math
from typing import Any

import numpy as np
from sympy import Expr

from kacflow.data.pilot import PilotStudy
from kacflow.defaults import networks as defaults
from kacflow.errors import InputError
from kacflow.methods.operators.backbones import build_network, count_network_inputs
from kacflow.methods.operators.method import OperatorTask
from kacflow.methods.operators.rollout import (
    RolloutSchedule,
    choose_auxiliary_inputs,
    choose_parities,
)
from kacflow.methods.operators.time_scales import evaluate_on_pilot
from kacflow.models.conservative import HopfLaxRollout
from kacflow.models.rollout import damping_basis
from kacflow.networks.fno import Fno
from kacflow.networks.hopf_lax import HopfLax
from kacflow.networks.layers import Embedding
from kacflow.problem.forms.flux import flux_forms
from kacflow.problem.forms.properties import transport_terms
from kacflow.problem.language.symbolic import (
    ONE,
    ZERO,
    derivative_order,
    names_in,
    partial_derivative,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.choice import discretise

NAME = "hopf-lax"


def check(problem: Problem) -> None:
    """Raise an `InputError` unless it is u_t + f(u)_x = diffusion + source, with f nonlinear."""
    discretisation, fields = discretise(problem), set(problem.fields)
    is_scalar_1d = len(problem.fields) == len(problem.domain.axes) == 1
    is_uniform = is_scalar_1d and discretisation.min_layer_width == 1
    if is_uniform and not problem.domain.steady and not problem.time_inputs:
        speed = _wave_speed(problem)
        allowed = {*fields, *problem.scalar_inputs, "x", "t"}
        if fields <= names_in(speed) <= allowed and derivative_order(speed, fields) == 0:
            return
    raise InputError(
        "The hopf-lax network needs one field on one axis, whose speed depends on its own value, "
        "as in u_t + u*u_x = nu*u_xx. Use --network fno."
    )


def _wave_speed(problem: Problem) -> Expr:
    """Return f′(u)."""
    return -transport_terms(problem)[0].drift[0]


def needs_correction(problem: Problem) -> bool:
    """Return whether there is more to learn than periodic Burgers' equation, up to constants."""
    (form,) = flux_forms(problem)
    unknown = problem.field_function(problem.fields[0])
    unit_speed = _wave_speed(problem).xreplace({unknown: ONE})
    parts = (
        unit_speed,
        partial_derivative(_wave_speed(problem), unknown),
        form.conductivity[0][0] / form.capacity,
    )
    varies = any(names_in(part) & {"x", form.field} for part in parts)
    source = form.source.xreplace(dict.fromkeys(problem.gradient(form.field), ZERO))
    has_other_terms = source != 0 or bool(form.fractional_terms)
    return problem.domain.has_boundary or varies or has_other_terms


def modes_needed(pilot: PilotStudy) -> int:
    """Return the size of the grid that resolves the pilot's solutions to `SHOCK_RTOL`."""
    return pilot.reference.solution.resolving_shape(defaults.SHOCK_RTOL)[0]


def is_applicable(pilot: PilotStudy) -> bool:
    """Return whether `check` passes, and the flux curves one way on the pilot's solutions."""
    try:
        check(pilot.problem)
    except InputError:
        return False
    curvature = _flux_curvature(pilot)
    minority = min(np.mean(curvature > 0), np.mean(curvature < 0))
    return bool(minority < defaults.MAX_NONCONVEX_FRACTION)


def _flux_curvature(pilot: PilotStudy) -> np.ndarray:
    """Return f″(u) on the pilot's solutions."""
    problem = pilot.problem
    unknown = problem.field_function(problem.fields[0])
    return evaluate_on_pilot(pilot, partial_derivative(_wave_speed(problem), unknown))


def _cells_crossed(pilot: PilotStudy) -> float:
    """Return the cells crossed in the whole span of time, at a speed that few samples exceed."""
    domain = pilot.problem.domain
    speeds = evaluate_on_pilot(pilot, _wave_speed(pilot.problem))
    fastest = defaults.WAVE_SPEED_SAFETY_FACTOR * np.abs(speeds).max()
    return float(fastest * domain.time.length / domain.lengths[0] * pilot.shape[0])


def rollout_schedule(pilot: PilotStudy) -> RolloutSchedule:
    """Choose steps in which a wave crosses a bounded number of cells.

    Raises:
        InputError: If the network is not applicable.
    """
    if not is_applicable(pilot):
        raise InputError(
            "The hopf-lax network needs a flux that curves one way, and this one curves both ways "
            "over the family's solutions. Use --network fno."
        )
    needed = math.ceil(_cells_crossed(pilot) / defaults.HOPF_LAX_CELLS_PER_STEP)
    steps = int(np.clip(needed, 1, defaults.MAX_HOPF_LAX_STEPS))
    return RolloutSchedule(pilot.problem.domain.time, pilot.problem.settings.hops or steps)


def build_hopf_lax(task: OperatorTask, rollout_steps: int) -> tuple[HopfLaxRollout, dict[str, Any]]:
    """Return a Hopf-Lax rollout, and the choices made, for `result.json`.

    A resumed run keeps its saved backbone.
    """
    pilot, problem = task.pilot, task.pilot.problem
    auxiliary = choose_auxiliary_inputs(pilot, task.scales, task.rng)
    inputs, conditions = count_network_inputs(pilot, auxiliary)
    correction = None
    if needs_correction(problem):
        sizes = (inputs, 1, len(damping_basis(pilot.shape)))
        correction = build_network(task, "fno", sizes, conditions, pilot.shape, linear=False)
    assert correction is None or isinstance(correction, Fno)
    embedding = Embedding.create(task.rng, conditions, defaults.HOPF_LAX_EMBEDDING_WIDTH, 0)
    network = HopfLax.create(embedding, correction, *_step_scales(task, rollout_steps))
    parities = choose_parities(problem)
    backbone = HopfLaxRollout(network, auxiliary, ((0.0,),), parities, rollout_steps, pilot.shape)
    choices = {"hops": rollout_steps, "reach": network.radius}
    return task.saved_plan.backbone if task.saved_plan else backbone, choices


def _step_scales(task: OperatorTask, rollout_steps: int) -> tuple[int, float, float]:
    """Return the `radius`, `speed` and `speed_gradient` of a `HopfLax` layer."""
    pilot, problem = task.pilot, task.pilot.problem
    (form,) = flux_forms(problem)
    density = pilot.shape[0] / problem.domain.lengths[0]  # cells in a unit of length
    duration = problem.domain.time.length / rollout_steps
    diffusivity = np.abs(evaluate_on_pilot(pilot, form.conductivity[0][0] / form.capacity)).max()
    spread = defaults.DIFFUSION_RADIUS * math.sqrt(2 * diffusivity * duration) * density
    radius = math.ceil(_cells_crossed(pilot) / rollout_steps + spread) + 2
    speed = float(np.mean(evaluate_on_pilot(pilot, _wave_speed(problem))))
    speed_gradient = float(np.mean(_flux_curvature(pilot))) * task.scales.magnitudes[0]
    return radius, speed * duration * density, speed_gradient * duration * density
