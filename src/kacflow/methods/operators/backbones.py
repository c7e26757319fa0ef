"""Which networks suit a problem, and building those that work on its grid or at its sensors."""

import math
from typing import Any

import jax
import numpy as np

from kacflow.data.pilot import PilotStudy
from kacflow.errors import InputError
from kacflow.methods.method import OperatorTask
from kacflow.methods.operators.rollout import (
    choose_auxiliary_inputs,
    choose_displacements,
    choose_parities,
)
from kacflow.methods.operators.time_scales import count_time_harmonics
from kacflow.models.deeponet import DeepOnetBackbone
from kacflow.models.rollout import AutoregressiveRollout, Backbone, UnsharedRollout, damping_basis
from kacflow.networks.deeponet import DeepOnet, ResidualMlp
from kacflow.networks.fno import Fno
from kacflow.networks.layers import Embedding
from kacflow.networks.multiwavelet import Multiwavelet
from kacflow.networks.unet import Unet
from kacflow.problem.forms.properties import has_constant_coefficients, transport_terms
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.problem import Problem
from kacflow.problem.settings import check_choice
from kacflow.spaces.grid import Shape

BACKBONES = ("fno", "unet", "multiwavelet")
_MAX_AXES = {"fno": 3, "unet": 2, "multiwavelet": 1}
_BRANCHES, _TRUNKS = {"mlp": None, "convolutional": "unet", "fno": "fno"}, ("fourier", "mlp", "pod")
_COARSE_POINTS = 32
_MAX_MODES = {1: 64, 2: 12, 3: 6}
_SENSORS = 256
_RANK = 96


def check_network(problem: Problem, name: str | None, instead: str) -> None:
    """`instead` is an option that would work."""
    settings = problem.settings
    for key, value, known in (
        ("branch", settings.branch, _BRANCHES),
        ("trunk", settings.trunk, _TRUNKS),
    ):
        if value is not None and name != "deeponet":
            raise InputError(f"training.{key} would do nothing. Use --network deeponet.")
        check_choice(key, value, known)
    if problem.time_inputs and name not in (None, "reduced"):
        raise InputError(
            "Only the reduced network keeps a function of time causal. Use --method supervised "
            "--network reduced."
        )
    if gridded := name if name in BACKBONES else _BRANCHES[settings.branch or "mlp"]:
        what = f"The {name} network" if name in BACKBONES else f"The {settings.branch} branch"
        if problem.domain.region:
            raise InputError(f"{what} needs a box with no holes. Use {instead}.")
        if len(problem.domain.axes) > _MAX_AXES[gridded]:
            raise InputError(
                f"{what} works on at most {_MAX_AXES[gridded]} axes. Use --network fno."
            )


def build_network(
    task: OperatorTask,
    name: str,
    sizes: tuple[int, int, int],
    conditions: int,
    shape: Shape,
    linear: bool,
) -> Backbone:
    problem, rng = task.pilot.problem, task.rng
    width = problem.settings.width or (16 if task.budget.work_budget < 150 else 24)
    walled = tuple(axis not in problem.domain.periodic for axis in problem.domain.axes)
    embedding = Embedding.create(
        rng, conditions, 32, count_time_harmonics(task.pilot) if linear else 0
    )
    if name != "fno":
        return (Unet if name == "unet" else Multiwavelet).create(
            rng, sizes, embedding, width, shape, walled
        )
    modes = tuple(
        min(problem.settings.modes or _MAX_MODES[len(shape)], size // 2 + 1) for size in shape
    )
    return Fno.create(rng, sizes, embedding, (width,) * (1 if linear else 3), modes, linear, walled)


def build_rollout(
    task: OperatorTask, name: str, hops: int, chained: bool = False
) -> tuple[AutoregressiveRollout, dict[str, Any]]:
    """And what was chosen."""
    survey, problem = task.pilot, task.pilot.problem
    linear = name == "fno" and has_constant_coefficients(problem)
    fields = len(problem.fields)
    senses = choose_auxiliary_inputs(survey, task.scales, task.rng)
    strides = choose_displacements(survey, hops)
    coarse = survey.shape if chained else _coarse_shape(survey, strides)
    sizes = (
        len(survey.inputs.channel_names) + len(senses.static_fields) + len(senses.filter_channels),
        fields + int(np.count_nonzero(strides)) * (not chained),
        fields * len(damping_basis(survey.shape)),
    )
    conditions = len(problem.scalar_inputs) + 1 + 2 * senses.harmonics
    networks = [
        build_network(task, name, sizes, conditions, coarse, linear)
        for _ in range(hops if chained else 1)
    ]
    network = jax.tree.map(lambda *each: np.stack(each), *networks) if chained else networks[0]
    core = (UnsharedRollout if chained else AutoregressiveRollout)(
        network, senses, strides, choose_parities(problem), hops, coarse
    )
    return task.saved_plan.backbone if task.saved_plan else core, {
        "linear": linear,
        "width": networks[0].lift.shape[1],
        "hops": hops,
        "network_grid": list(coarse),
    }


def _coarse_shape(survey: PilotStudy, strides: tuple[tuple[float, ...], ...]) -> Shape:
    """Where fine detail is only carried, and never made by a source, half the points will do."""
    channels = set(survey.inputs.channel_names)
    reacts = any(names_in(motion.source) & channels for motion in transport_terms(survey.problem))
    if (
        reacts
        or not survey.discretisation.is_spectral
        or len(survey.shape) == 1
        or not all(map(any, strides))
    ):
        return survey.shape
    return tuple(min(size, max(_COARSE_POINTS, size // 2)) for size in survey.shape)


def build_deeponet(
    task: OperatorTask, modes: np.ndarray | None = None
) -> tuple[DeepOnetBackbone, dict[str, Any]]:
    """With `modes` (rank, fields, *shape) as its trunk, if they are given."""
    survey, rng, problem = task.pilot, task.rng, task.pilot.problem
    settings, domain, shape = problem.settings, problem.domain, survey.shape
    branch = settings.branch or "mlp"
    trunk = settings.trunk or _TRUNKS[0]
    width = settings.width or 128
    channels, encoder = len(survey.inputs.channel_names), None
    if name := _BRANCHES[branch]:
        encoder = build_network(
            task, name, (channels + 1, 4, 1), len(problem.scalar_inputs), shape, False
        )
        channels = 4
    each = round((_SENSORS / (4 if encoder else 1)) ** (1 / len(shape)))
    lines = [np.unique(np.linspace(0, size - 1, each).round().astype(np.int32)) for size in shape]
    sensors = np.ravel_multi_index(np.ix_(*lines), shape).ravel().astype(np.int32)
    places = (survey.discretisation.points(shape).to_array() - domain.origins) / domain.lengths
    walled = tuple(axis not in domain.periodic for axis in domain.axes)
    frequencies = _trunk_frequencies(task, trunk, walled)
    inputs = sum(walled) + 2 + 2 * frequencies.shape[1]
    rank = settings.modes or _RANK if modes is None else len(modes)
    seen = channels * len(sensors) + len(problem.scalar_inputs)
    assert not isinstance(encoder, Multiwavelet)
    network = DeepOnet(
        encoder,
        ResidualMlp.create(
            rng, (seen + inputs * (modes is not None), width, width, width, rank), 0.1
        ),
        ResidualMlp.create(
            rng, (inputs, width, width, width, width, rank * len(problem.fields)), 0.3
        )
        if modes is None
        else None,
    )
    core = DeepOnetBackbone(
        network,
        sensors,
        places.astype("f4"),
        frequencies.astype("f4"),
        modes,
        walled,
        len(problem.fields),
    )
    return task.saved_plan.backbone if task.saved_plan else core, {
        "branch": branch,
        "trunk": trunk,
        "width": width,
        "sensors": len(sensors),
        "rank": rank,
    }


def _trunk_frequencies(task: OperatorTask, trunk: str, walled: tuple[bool, ...]) -> np.ndarray:
    """One turn along each periodic axis; and for Fourier features, the solutions' own waves."""
    survey, unit = task.pilot, np.eye(len(walled) + 1)
    waves = [unit[axis] for axis, wall in enumerate(walled) if not wall]
    if trunk == "fourier":
        held = survey.reference.solution.resolving_shape(0.02)
        most = min(math.prod(held) ** (1 / len(walled)) / 2, 32 / len(walled))
        for axis, wall in enumerate(walled):
            waves += [unit[axis] * (n / 2 if wall else n + 1) for n in range(1, math.ceil(most))]
    return np.reshape(waves, (-1, len(unit))).T
