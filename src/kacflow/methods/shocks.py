"""Which problems the `hopf-lax` network suits, and building it for one."""

import math
from typing import Any

import numpy as np
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.cores import backbone
from kacflow.methods.hops import Schedule, choose_mirrors, choose_senses
from kacflow.methods.method import Task
from kacflow.methods.pace import values_of
from kacflow.model.conserving import Conserving
from kacflow.model.hopping import damping_shapes
from kacflow.networks.fno import Fno
from kacflow.networks.hopf_lax import HopfLax
from kacflow.networks.layers import Embedding
from kacflow.problem.flux import flux_forms
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import ONE, names_in, order, partial
from kacflow.problem.traits import motions
from kacflow.solvers.survey import Survey
from kacflow.space.choice import space_of

NAME = "hopf-lax"
_REACH = 96  # cells, on either side: longer hops cost more to train, and shorter ones add up errors
_MOST_HOPS = 96


def check(problem: Problem) -> None:
    """It needs u_t + f(u)_x = diffusion + source, with a flux that is not linear."""
    space, fields = space_of(problem), set(problem.fields)
    simple = len(problem.fields) == len(problem.domain.axes) == 1 and space.thinnest == 1
    if simple and not problem.domain.steady and not problem.histories:
        speed = _speed(problem)
        if fields <= names_in(speed) <= {*fields, *problem.numbers, "x", "t"} and (
            order(speed, fields) == 0
        ):
            return
    raise InputError(
        "The hopf-lax network needs one field on one axis, whose speed depends on its own value, "
        "as in u_t + u*u_x = nu*u_xx. Use --network fno."
    )


def _speed(problem: Problem) -> Expr:
    return -motions(problem)[0].drift[0]


def needs_correction(problem: Problem) -> bool:
    """Whether there is more to learn than a quadratic flux and one diffusivity make."""
    (form,), unknown = flux_forms(problem), problem.unknown(problem.fields[0])
    at_rest = _speed(problem).xreplace({unknown: ONE})
    parts = at_rest, partial(_speed(problem), unknown), form.conductivity[0][0] / form.capacity
    varies = any(names_in(part) & {"x", form.field} for part in parts)
    return problem.domain.has_walls or varies or motions(problem)[0].source != 0


def modes_needed(survey: Survey) -> int:
    """How many waves hold the survey's solutions to a thousandth."""
    return survey.space.resolving_shape(survey.best.values, 1e-3)[0]


def suits(survey: Survey) -> bool:
    """Whether it applies, and the flux curves one way over all that the survey has seen."""
    try:
        check(survey.problem)
    except InputError:
        return False
    bends = _bends(survey)
    return bool(min(np.mean(bends > 0), np.mean(bends < 0)) < 0.02)


def _bends(survey: Survey) -> np.ndarray:
    problem = survey.problem
    return values_of(survey, partial(_speed(problem), problem.unknown(problem.fields[0])))


def _cells_crossed(survey: Survey) -> float:
    """In the whole span of time, at a speed that few members of the family exceed."""
    domain = survey.problem.domain
    fastest = 1.7 * np.abs(values_of(survey, _speed(survey.problem))).max()
    return float(fastest * domain.time.length / domain.lengths[0] * survey.shape[0])


def schedule(survey: Survey) -> Schedule:
    if not suits(survey):
        raise InputError(
            "The hopf-lax network needs a flux that curves one way, and this one curves both ways "
            "over the family's solutions. Use --network fno."
        )
    wanted = int(np.clip(math.ceil(_cells_crossed(survey) / _REACH), 1, _MOST_HOPS))
    return Schedule(survey.problem.domain.time, survey.problem.settings.hops or wanted)


def core(task: Task, hops: int) -> tuple[Conserving, dict[str, Any]]:
    """And what was chosen."""
    survey, problem = task.survey, task.survey.problem
    (form,), (cells,), domain = flux_forms(problem), survey.shape, problem.domain
    senses = choose_senses(survey, task.scales, task.rng)
    in_cells = cells / domain.lengths[0]
    hop = domain.time.length / hops
    diffusivity = np.abs(values_of(survey, form.conductivity[0][0] / form.capacity)).max()
    reach = _cells_crossed(survey) / hops + 6 * math.sqrt(2 * diffusivity * hop) * in_cells
    speed = float(np.mean(values_of(survey, _speed(problem)))) * hop * in_cells
    stride = float(np.mean(_bends(survey))) * task.scales.sizes[0] * hop * in_cells
    conditions, correction = len(problem.numbers) + 1 + 2 * senses.harmonics, None
    if needs_correction(problem):
        shown = len(survey.inputs.channel_names) + len(senses.maps) + len(senses.sources)
        sizes = (shown, 1, len(damping_shapes(survey.shape)))
        correction = backbone(task, "fno", sizes, conditions, survey.shape, linear=False)
    assert correction is None or isinstance(correction, Fno)
    embedding = Embedding.create(task.rng, conditions, 8, 0)
    network = HopfLax.create(embedding, correction, math.ceil(reach) + 2, speed, stride)
    built = Conserving(network, senses, ((0.0,),), choose_mirrors(problem), hops, survey.shape)
    return task.earlier.core if task.earlier else built, {"hops": hops, "reach": network.reach}
