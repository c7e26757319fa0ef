"""Which problems the `hopf-lax` network suits, and building it for one."""

import math
from typing import Any

import numpy as np
from sympy import Expr

from kacflow.data.pilot import PilotStudy
from kacflow.errors import InputError
from kacflow.methods.method import OperatorTask
from kacflow.methods.operators.backbones import build_network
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
from kacflow.problem.language.symbolic import ONE, derivative_order, names_in, partial_derivative
from kacflow.problem.problem import Problem
from kacflow.spaces.choice import discretise

NAME = "hopf-lax"
_STENCIL_RADIUS = (
    96  # cells, on either side: longer hops cost more to train, and shorter ones add up errors
)
_MAX_ROLLOUT_STEPS = 96


def check(problem: Problem) -> None:
    """It needs u_t + f(u)_x = diffusion + source, with a flux that is not linear."""
    discretisation, fields = discretise(problem), set(problem.fields)
    simple = (
        len(problem.fields) == len(problem.domain.axes) == 1 and discretisation.min_layer_width == 1
    )
    if simple and not problem.domain.steady and not problem.time_inputs:
        speed = _wave_speed(problem)
        if fields <= names_in(speed) <= {*fields, *problem.scalar_inputs, "x", "t"} and (
            derivative_order(speed, fields) == 0
        ):
            return
    raise InputError(
        "The hopf-lax network needs one field on one axis, whose speed depends on its own value, "
        "as in u_t + u*u_x = nu*u_xx. Use --network fno."
    )


def _wave_speed(problem: Problem) -> Expr:
    return -transport_terms(problem)[0].drift[0]


def needs_correction(problem: Problem) -> bool:
    """Whether there is more to learn than a quadratic flux and one diffusivity make."""
    (form,), unknown = flux_forms(problem), problem.field_function(problem.fields[0])
    at_rest = _wave_speed(problem).xreplace({unknown: ONE})
    parts = (
        at_rest,
        partial_derivative(_wave_speed(problem), unknown),
        form.conductivity[0][0] / form.capacity,
    )
    varies = any(names_in(part) & {"x", form.field} for part in parts)
    return problem.domain.has_boundary or varies or transport_terms(problem)[0].source != 0


def modes_needed(survey: PilotStudy) -> int:
    """How many waves hold the survey's solutions to a thousandth."""
    return survey.reference.solution.resolving_shape(1e-3)[0]


def is_applicable(survey: PilotStudy) -> bool:
    """Whether it applies, and the flux curves one way over all that the survey has seen."""
    try:
        check(survey.problem)
    except InputError:
        return False
    bends = _flux_curvature(survey)
    return bool(min(np.mean(bends > 0), np.mean(bends < 0)) < 0.02)


def _flux_curvature(survey: PilotStudy) -> np.ndarray:
    problem = survey.problem
    return evaluate_on_pilot(
        survey, partial_derivative(_wave_speed(problem), problem.field_function(problem.fields[0]))
    )


def _cells_crossed(survey: PilotStudy) -> float:
    """In the whole span of time, at a speed that few members of the family exceed."""
    domain = survey.problem.domain
    fastest = 1.7 * np.abs(evaluate_on_pilot(survey, _wave_speed(survey.problem))).max()
    return float(fastest * domain.time.length / domain.lengths[0] * survey.shape[0])


def rollout_schedule(survey: PilotStudy) -> RolloutSchedule:
    if not is_applicable(survey):
        raise InputError(
            "The hopf-lax network needs a flux that curves one way, and this one curves both ways "
            "over the family's solutions. Use --network fno."
        )
    wanted = int(
        np.clip(math.ceil(_cells_crossed(survey) / _STENCIL_RADIUS), 1, _MAX_ROLLOUT_STEPS)
    )
    return RolloutSchedule(survey.problem.domain.time, survey.problem.settings.hops or wanted)


def build_hopf_lax(task: OperatorTask, hops: int) -> tuple[HopfLaxRollout, dict[str, Any]]:
    """And what was chosen."""
    survey, problem = task.pilot, task.pilot.problem
    (form,), (cells,), domain = flux_forms(problem), survey.shape, problem.domain
    senses = choose_auxiliary_inputs(survey, task.scales, task.rng)
    in_cells = cells / domain.lengths[0]
    hop = domain.time.length / hops
    diffusivity = np.abs(evaluate_on_pilot(survey, form.conductivity[0][0] / form.capacity)).max()
    reach = _cells_crossed(survey) / hops + 6 * math.sqrt(2 * diffusivity * hop) * in_cells
    speed = float(np.mean(evaluate_on_pilot(survey, _wave_speed(problem)))) * hop * in_cells
    stride = float(np.mean(_flux_curvature(survey))) * task.scales.magnitudes[0] * hop * in_cells
    conditions, correction = len(problem.scalar_inputs) + 1 + 2 * senses.harmonics, None
    if needs_correction(problem):
        shown = (
            len(survey.inputs.channel_names)
            + len(senses.static_fields)
            + len(senses.filter_channels)
        )
        sizes = (shown, 1, len(damping_basis(survey.shape)))
        correction = build_network(task, "fno", sizes, conditions, survey.shape, linear=False)
    assert correction is None or isinstance(correction, Fno)
    embedding = Embedding.create(task.rng, conditions, 8, 0)
    network = HopfLax.create(embedding, correction, math.ceil(reach) + 2, speed, stride)
    built = HopfLaxRollout(network, senses, ((0.0,),), choose_parities(problem), hops, survey.shape)
    return task.saved_plan.backbone if task.saved_plan else built, {
        "hops": hops,
        "reach": network.radius,
    }
