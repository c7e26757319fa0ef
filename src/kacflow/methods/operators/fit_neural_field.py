"""Regression with the `neural-field` network, at nodes that are sampled where solutions vary."""

import math
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.data.pilot import PilotStudy
from kacflow.data.times import graded_times, switch_times_of
from kacflow.defaults import regression as defaults
from kacflow.devices import device_batch_size, shard_batch
from kacflow.methods.operators import point_features
from kacflow.methods.operators.fit_reduced import PODBasis
from kacflow.methods.operators.method import OperatorPlan, OperatorTask
from kacflow.methods.operators.time_scales import event_time_maps
from kacflow.methods.operators.training_set import TrainingSet
from kacflow.models.neural_field import (
    ChannelEncoder,
    NeuralFieldBackbone,
    NodeSet,
    Standardiser,
    as_vector,
)
from kacflow.models.operator import Operator
from kacflow.networks.layers import Embedding, Weights
from kacflow.networks.neural_field import NeuralField
from kacflow.numerics.pod import pod_modes
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.problem import Problem
from kacflow.training.trainer import GradientTrainer


def sample_times(pilot: PilotStudy, rng: np.random.Generator) -> np.ndarray:
    """Return one batch's snapshot times: the start, and others with a random phase.

    A solver may take only one step between two, so they are as close as a moving source needs.
    """
    problem, needed = pilot.problem, pilot.solver.features.time_divisions + 2
    count = int(np.clip(needed, *defaults.FIELD_SNAPSHOTS))
    times = graded_times(problem, count, rng.uniform(0.05, 0.95))
    return times if problem.domain.steady else np.append(problem.domain.time.low, times)


class _Targets(NamedTuple):
    """Snapshots at sampled nodes. Each array starts with (N, snapshots)."""

    nodes: Weights  # (..., P): indices
    values: Weights  # (..., P, fields)
    weights: Weights  # (..., P): of each node's squared error, against the sampling's bias
    norms: Weights  # (..., fields): what divides the errors
    frames: Weights  # (..., frame): the vector of each snapshot's moments
    has_risen: Weights  # (...,): false where the fields are still flat, and so have no frame


class _FieldLoss(eqx.Module):
    """The squared relative error at random nodes of random snapshots."""

    backbone: NeuralFieldBackbone
    conditions: Weights  # (N, conditions)
    local: Weights  # (N, nodes, read channels)
    times: Weights  # (N, snapshots)
    targets: _Targets

    def loss(self, network: NeuralField, key: Array) -> Array:
        data, keys = self.targets, jax.random.split(key)
        batch, points = device_batch_size(defaults.FIELD_BATCH_SIZE), defaults.FIELD_BATCH_POINTS
        picks = shard_batch(jax.random.randint(keys[0], (batch,), 0, self.times.size))
        sample, snapshot = jnp.divmod(picks, self.times.shape[1])
        strata = np.arange(points, dtype=np.float32) + jax.random.uniform(keys[1], (batch, points))
        columns = (strata * (data.nodes.shape[2] / points)).astype(int)
        chosen = sample[:, None], snapshot[:, None], jnp.minimum(columns, data.nodes.shape[2] - 1)
        nodes = data.nodes[chosen]
        values = replace(self.backbone, network=network).at_nodes(
            self.conditions[sample],
            self.times[sample, snapshot],
            nodes,
            self.local[sample[:, None], nodes],
        )
        errors = (values - data.values[chosen]) / data.norms[sample, snapshot, None]
        return jnp.mean(data.weights[chosen][..., None] * errors**2)


def plan(task: OperatorTask, data: TrainingSet) -> OperatorPlan:
    """Sample the snapshots' nodes, build the neural field, and plan the fit."""
    nodes = point_features.bare_nodes(task.pilot)
    channels = data.channels.reshape(*data.channels.shape[:2], -1)
    values = data.values.reshape(*data.values.shape[:3], -1)
    budget = defaults.FIELD_TARGET_VALUES // math.prod(values.shape[:3])
    count = int(np.clip(budget, defaults.FIELD_BATCH_POINTS, 2 * values.shape[-1]))
    each = [_sample_nodes(sample, nodes, count, task.rng) for sample in values]
    targets = _Targets(*map(np.stack, zip(*each, strict=True)))
    if task.saved_plan:
        backbone = task.saved_plan.backbone
    else:
        backbone = _build_backbone(task, data, nodes, targets)
    conditions = backbone.conditions(channels, data.numbers, np).astype(np.float32)
    local = channels[:, backbone.read_channels].mT
    loss = jax.device_put(_FieldLoss(backbone, conditions, local, data.times, targets))
    decoder = backbone.network.decoder
    choices = {"width": decoder.lift.shape[1], "depth": len(decoder.blocks)}
    trainer = GradientTrainer(backbone.network, loss, defaults.FIELD_LEARNING_RATE)
    return OperatorPlan(Operator(loss.backbone, task.scales, task.pilot.shape), trainer, choices)


def _sample_nodes(
    values: np.ndarray, nodes: NodeSet, count: int, rng: np.random.Generator
) -> _Targets:
    """Sample so many nodes of each snapshot of one solution, (snapshots, fields, nodes).

    Part of them are spread over the domain, and part in proportion to the solution and its square.
    """
    summary = nodes.moments(values)
    norms = np.hypot(summary.sizes, defaults.FIELD_NORM_FLOOR * summary.sizes.max(axis=0))
    norms = np.maximum(norms, defaults.MIN_FIELD_NORM)
    heights = np.abs((values - summary.levels[..., None]) / norms[..., None]).sum(axis=1) + 1e-9
    densities = [nodes.weights * heights**power for power in (0, 1, 2)]
    density = sum(each / each.sum(axis=1, keepdims=True) for each in densities) / len(densities)
    ends = np.cumsum(density, axis=1, dtype=float)
    strata = (np.arange(count) + rng.random((len(values), 1))) / count * ends[:, -1:]
    chosen = np.array(list(map(np.searchsorted, ends, strata)), np.int32)
    weights = (
        np.take_along_axis(nodes.weights / density, chosen, axis=1) ** defaults.UNBIASING_POWER
    )
    risen = (summary.sizes / norms).max(axis=1)
    arrays = (
        np.take_along_axis(values, chosen[:, None], axis=2).mT,
        weights,
        norms,
        as_vector(summary._replace(sizes=norms)),
    )
    has_risen = risen >= 0.8 * risen.max()
    return _Targets._make((chosen, *(array.astype(np.float32) for array in arrays), has_risen))


def _build_backbone(
    task: OperatorTask, data: TrainingSet, nodes: NodeSet, targets: _Targets
) -> NeuralFieldBackbone:
    pilot, problem, rng = task.pilot, task.pilot.problem, task.rng
    visits = tuple(rng.integers(size, size=defaults.FEATURE_PROBES) for size in targets.nodes.shape)
    visited, names = targets.nodes[visits], (*problem.domain.axes, *problem.scalar_inputs)
    variables = np.c_[nodes.positions[visited], data.numbers[visits[0]], data.times[visits[:2]]]
    at_visits = dict(zip((*names, "t"), variables.T.astype(float), strict=True))
    formulas = point_features.moving_formulas(problem, task.scales, at_visits)
    modes = _leading_modes(data, nodes, targets, rng)
    features = [
        nodes.features,
        point_features.fixed_features(pilot, visited),
        modes / (modes[visited].std(axis=0) + 1e-30) * defaults.MODE_FEATURE_SIZE,
    ]
    nodes = replace(nodes, features=np.hstack(features).astype(np.float32))
    encoder = _fit_encoder(task, nodes)
    frames = targets.frames[targets.has_risen]
    standardiser = Standardiser.fit(frames, defaults.MIN_FRAME_SCALE)
    read = len(encoder.summarised + encoder.projected) if encoder else 0
    num_features = nodes.features.shape[1] + read + len(nodes.bounded) + 2 + len(formulas)
    network = NeuralField.create(
        rng,
        (num_features, len(problem.fields), frames.shape[1]),
        _build_embedding(task, encoder),
        problem.settings.width or defaults.FIELD_WIDTH,
        defaults.FIELD_DEPTH,
    )
    return NeuralFieldBackbone(network, nodes, encoder, standardiser, formulas, names)


def _leading_modes(
    data: TrainingSet, nodes: NodeSet, targets: _Targets, rng: np.random.Generator
) -> np.ndarray:
    """Return (nodes, modes): the shapes that the solutions share, such as layers at the walls."""
    picks = tuple(rng.integers(size, size=defaults.MODE_SNAPSHOTS) for size in data.times.shape)
    fields, roots = data.values.shape[2], np.sqrt(nodes.weights + 1e-12)
    values = data.values[picks].reshape(-1, fields, len(roots))
    rows = (values - targets.frames[picks][:, :fields, None]) / targets.norms[picks][..., None]
    modes, _ = pod_modes((rows * roots).reshape(-1, len(roots)), defaults.MODE_FEATURES)
    return np.asarray((modes / roots).T)


def _fit_encoder(task: OperatorTask, nodes: NodeSet) -> ChannelEncoder | None:
    """Describe the channels that differ between inputs, from fresh samples, which cost no solve."""
    pilot, problem = task.pilot, task.pilot.problem
    summarised, projected = varying_channels(problem)
    if not summarised + projected:
        return None
    count = int(np.clip(defaults.POD_VALUES // len(nodes.weights), *defaults.POD_SAMPLES))
    channels = pilot.sample(count, task.rng).channels(pilot.shape)
    channels = task.scales.encode(channels, len(pilot.shape)).reshape(*channels.shape[:2], -1)
    mean = channels[:, list(projected)].mean(axis=0).astype(np.float32)
    encoder = ChannelEncoder(
        mean, np.zeros((0, mean.size), np.float32), None, summarised, projected
    )
    if projected:
        rtol = pilot.target_rtol / defaults.BOUNDARY_TRUNCATION_MARGIN
        max_rank = problem.settings.modes or defaults.MAX_FIELD_INPUT_MODES
        pod = PODBasis.fit(encoder.weighted(channels, nodes, np)[:, None], rtol, max_rank)
        encoder = replace(encoder, modes=pod.modes.astype(np.float32))
    standardiser = Standardiser.fit(encoder(channels, nodes, np), defaults.MIN_CONDITION_SCALE)
    return replace(encoder, standardiser=standardiser)


def varying_channels(problem: Problem) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the channels that are formulas of initial inputs, and those with random functions."""
    functions = {name for name, declared in problem.random.items() if declared.axes}
    summarised, projected = [], []
    for index, field in enumerate(problem.fields):
        if names_in(problem.initial[field]) & functions:
            projected.append(index)
        elif problem.initial_inputs(field):
            summarised.append(index)
    first = len(problem.fields)
    return tuple(summarised), (*projected, *range(first, first + len(problem.coefficients)))


def _build_embedding(task: OperatorTask, encoder: ChannelEncoder | None) -> Embedding:
    """It has few harmonics of time, since the solution changes slowly in its own frame."""
    problem = task.pilot.problem
    standardiser = encoder.standardiser if encoder else None
    padding = (0.0,) * len(standardiser.shifts) if standardiser else ()
    return Embedding.create(
        task.rng,
        len(problem.scalar_inputs) + len(padding),
        defaults.FIELD_EMBEDDING_WIDTH,
        0 if problem.domain.steady else defaults.FIELD_HARMONICS,
        tuple(map(task.scales.encode_times, switch_times_of(problem))),
        tuple(affine_map + padding for affine_map in event_time_maps(task.pilot, task.scales)),
    )
