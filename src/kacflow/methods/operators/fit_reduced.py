"""Regression with the `reduced` network: its POD bases, its size and its loss."""

import math
from dataclasses import dataclass, replace
from functools import partial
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
from kacflow.inputs.history import knot_times
from kacflow.methods.operators.method import OperatorPlan, OperatorTask
from kacflow.methods.operators.symmetry import SymmetryTransform, augment, find_symmetries
from kacflow.methods.operators.time_scales import count_time_harmonics, event_time_maps
from kacflow.methods.operators.training_set import TrainingSet, snapshot_norms
from kacflow.models.history import HistoryEncoder
from kacflow.models.operator import Operator
from kacflow.models.reduced import PODBackbone, ReducedBasis
from kacflow.models.scales import Scales
from kacflow.networks.layers import Embedding, Weights
from kacflow.networks.reduced import ReducedNetwork
from kacflow.numerics.pod import pod_modes, truncation_errors
from kacflow.problem.forms.properties import has_source, is_linear
from kacflow.problem.problem import Problem
from kacflow.training.trainer import GradientTrainer


def snapshot_count(problem: Problem) -> int:
    """Return how many times `sample_times` gives."""
    if problem.domain.steady:
        return 1
    graded = graded_times(problem, defaults.REDUCED_SNAPSHOTS - 1, 0.5)
    return 1 + len(graded) + _uniform_snapshot_count(problem)


def _uniform_snapshot_count(problem: Problem) -> int:
    """A history needs many steps anyway, and every stretch of it is a fresh example."""
    if not problem.time_inputs:
        return 0
    return min(len(knot_times(problem)), defaults.MAX_HISTORY_SNAPSHOTS)


def sample_times(problem: Problem, rng: np.random.Generator) -> np.ndarray:
    """Return one batch's snapshot times: the start, and graded ones with a random phase."""
    span = problem.domain.time
    times = graded_times(problem, defaults.REDUCED_SNAPSHOTS - 1, rng.uniform(0.01, 0.99))
    if count := _uniform_snapshot_count(problem):
        uniform = span.low + span.length * (np.arange(count) + rng.uniform(0.01, 0.99)) / count
        times = np.union1d(times, uniform)
    return times if problem.domain.steady else np.append(span.low, times)


@dataclass(frozen=True, eq=False)
class PODBasis:
    """A truncated proper orthogonal decomposition of some snapshots."""

    modes: np.ndarray  # (rank, values), orthonormal
    mode_scales: np.ndarray  # (rank,): the typical size of each coefficient
    truncation_error: float  # the relative RMS error of projecting snapshots that it never saw

    @classmethod
    def fit(cls, snapshots: np.ndarray, rtol: float, max_rank: int) -> "PODBasis":
        """Return the fewest modes that hold (N, snapshots, ...) to `rtol`, up to `max_rank`.

        Whole samples are held out to measure the error, since their snapshots are correlated.
        """
        rows = snapshots.reshape(*snapshots.shape[:2], -1)
        held_out = max(1, len(rows) // defaults.POD_HELD_OUT_DIVISOR)
        fitted = rows[held_out:].reshape(-1, rows.shape[2])
        tested = rows[:held_out].reshape(-1, rows.shape[2])
        norm = math.sqrt(np.mean(np.sum(tested.astype(float) ** 2, axis=1))) or 1.0
        modes, scales = pod_modes(_subsample_rows(fitted), max_rank)
        errors = truncation_errors(_subsample_rows(tested), modes) / norm
        rank = min(len(modes), 1 + int(np.sum(errors > rtol)))
        return cls(modes[:rank], scales[:rank], float(errors[rank - 1]))

    def truncated(self, rank: int) -> "PODBasis":
        """Return at most so many of the modes, with the error that the others' loss adds."""
        dropped = np.linalg.norm(self.mode_scales[rank:]) / np.linalg.norm(self.mode_scales)
        error = math.hypot(self.truncation_error, dropped)
        return PODBasis(self.modes[:rank], self.mode_scales[:rank], error)

    def basis(self) -> ReducedBasis:
        """Return the basis that a network uses, in float32.

        It is scaled halfway to whitening: small modes get noticed, and their noise is not blown up.
        """
        scales = np.sqrt(self.mode_scales * self.mode_scales[0])
        return ReducedBasis(self.modes.astype(np.float32), scales.astype(np.float32))

    def describe_loss(self) -> str:
        """Return the rank and the truncation error in words."""
        return f"{len(self.modes)} modes leave out {self.truncation_error:.2%}"


class InputPOD(NamedTuple):
    """The mean of the encoded inputs, (channels, *grid), and the modes of what is left."""

    mean: np.ndarray  # zero for a linear problem, whose map must stay linear
    pod: PODBasis


def _subsample_rows(rows: np.ndarray) -> np.ndarray:
    """Return few enough rows for a quick decomposition."""
    max_rows = 8000 if rows.shape[1] <= 1024 else min(1000, 2**25 // rows.shape[1])
    return rows[np.random.default_rng(0).permutation(len(rows))[:max_rows]]


def _fit_field_pod(pilot: PilotStudy, snapshots: np.ndarray) -> PODBasis:
    problem, margin = pilot.problem, defaults.TRUNCATION_MARGIN
    if problem.domain.has_boundary:
        margin = defaults.BOUNDARY_TRUNCATION_MARGIN
    max_rank = problem.settings.modes or defaults.MAX_MODES
    return PODBasis.fit(snapshots, pilot.target_rtol / margin, max_rank)


def _sqrt_weights(pilot: PilotStudy) -> np.ndarray:
    """Return the factors that make the Euclidean norm of nodal values an L2 norm."""
    weights = pilot.discretisation.weights(pilot.shape)
    return np.sqrt(weights * math.prod(pilot.shape), dtype=np.float32)


def fit_input_pod(pilot: PilotStudy, scales: Scales, rng: np.random.Generator) -> InputPOD:
    """Fit the inputs' basis to fresh samples, which cost no solve."""
    count = int(np.clip(defaults.POD_VALUES // math.prod(pilot.shape), *defaults.POD_SAMPLES))
    channels = scales.encode(pilot.sample(count, rng).channels(pilot.shape), len(pilot.shape))
    mean = channels.mean(axis=0) * (not is_linear(pilot.problem))
    varying = np.where(np.abs(channels - mean) > 1e-12 * np.abs(mean), channels - mean, 0)
    return InputPOD(mean, _fit_field_pod(pilot, varying[:, None] * _sqrt_weights(pilot)))


def fit_solution_pod(pilot: PilotStudy, data: TrainingSet) -> PODBasis:
    """Fit the solutions' basis to their snapshots, each scaled to unit norm."""
    values = data.values[: 2**26 // data.values[0].size] * _sqrt_weights(pilot)
    norms = snapshot_norms(values).reshape(*values.shape[:2], *[1] * (values.ndim - 2))
    return _fit_field_pod(pilot, values / norms)


def pod_trunk_modes(pilot: PilotStudy, data: TrainingSet) -> np.ndarray:
    """Return a POD-DeepONet's trunk, as (rank, fields, *shape), each mode at its typical size."""
    basis = fit_solution_pod(pilot, data).basis()
    sizes = basis.scales * np.median(snapshot_norms(data.values))
    modes = (basis.modes * sizes[:, None]).reshape(-1, *data.values.shape[2:])
    return np.asarray(modes / _sqrt_weights(pilot), "f4")


class _ReducedLoss(eqx.Module):
    """The mean relative distance to a random batch of snapshots, in the output basis."""

    backbone: PODBackbone
    encoded_inputs: Weights  # (N, rank)
    history_features: Weights  # (N, snapshots, rank): the histories up to each snapshot
    numbers: Weights  # (N, scalar parameters)
    times: Weights  # (N, snapshots)
    targets: Weights  # (N, snapshots, rank)
    norms: Weights  # (N, snapshots): of each snapshot, over its weight
    derivative_matrix: Weights | None  # to coefficients whose norm is that of the derivative
    derivative_weight: float = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)

    def loss(self, network: ReducedNetwork, key: Array) -> Array:
        batch = device_batch_size(self.batch_size)
        picks = shard_batch(jax.random.randint(key, (batch,), 0, self.times.size))
        sample, snapshot = jnp.divmod(picks, self.times.shape[1])
        encoded = jnp.hstack([self.encoded_inputs[sample], self.history_features[sample, snapshot]])
        truth = self.targets[sample, snapshot]
        prediction = replace(self.backbone, network=network).coefficients(
            encoded, self.numbers[sample], self.times[sample, snapshot]
        )
        total = jnp.mean(_row_norms((prediction - truth) / self.norms[sample, snapshot, None]))
        if self.derivative_matrix is not None:
            errors = _row_norms((prediction - truth) @ self.derivative_matrix)
            scales = _row_norms(truth @ self.derivative_matrix)
            total += self.derivative_weight * jnp.mean(errors / scales)
        return total


def _row_norms(rows: Array) -> Array:
    return jnp.sqrt(jnp.sum(rows**2, axis=1) + 1e-14)


def plan(task: OperatorTask, input_pod: InputPOD, data: TrainingSet) -> OperatorPlan:
    """Build the reduced network, project the data on its bases, and plan the fit."""
    problem, sqrt_weights = task.pilot.problem, _sqrt_weights(task.pilot)
    numbers, histories = np.split(data.numbers, [len(problem.scalar_inputs)], axis=1)
    norms = snapshot_norms(data.values * sqrt_weights)
    moments = _history_moments(problem, histories, data.times)
    if task.saved_plan:
        backbone = task.saved_plan.backbone
    else:
        backbone = _build_backbone(task, input_pod, data, norms, moments)
    if backbone.history_encoder:
        moments = moments @ backbone.history_encoder.projection
    encoded, targets = _project(backbone, data, _symmetries(task), sqrt_weights)
    copies = len(encoded) // len(data.times)
    features, numbers, times, norms = (
        np.concatenate([part] * copies)
        for part in (moments.astype(np.float32), numbers, data.times, norms)
    )
    outputs, linear = backbone.output_basis, backbone.network.linear
    if linear and not task.saved_plan:
        scaled = targets / (outputs.scales * backbone.amplitude_at(times, np)[..., None])
        network = backbone.network.init_from_linear(_fit_linear_map(encoded, features, scaled))
        backbone = replace(backbone, network=network)
    weight, derivatives = problem.settings.derivative_weight or 0.0, None
    if weight:
        derivatives = _derivative_matrix(outputs, data.values.shape[2:], sqrt_weights)
    batch, learning_rate = defaults.BATCH_SIZE, defaults.LEARNING_RATE
    if not linear and len(backbone.input_basis.modes) > defaults.HIGH_RANK:
        batch, learning_rate = defaults.HIGH_RANK_BATCH_SIZE, defaults.HIGH_RANK_LEARNING_RATE
    arrays = encoded, features, numbers, times, targets, norms / _snapshot_weights(times)
    loss = jax.device_put(_ReducedLoss(backbone, *arrays, derivatives, weight, batch))
    num_inputs, width = backbone.network.lift.shape
    choices = {
        "linear": linear,
        "width": width,
        "depth": len(backbone.network.blocks),
        "input_modes": num_inputs - 1,
        "output_modes": len(outputs.modes),
    }
    operator = Operator(loss.backbone, task.scales, task.pilot.shape)
    return OperatorPlan(operator, GradientTrainer(backbone.network, loss, learning_rate), choices)


def _symmetries(task: OperatorTask) -> list[SymmetryTransform]:
    """Return the box's symmetries. Finding them takes solves, so they are stored as node orders."""
    nodes = np.arange(math.prod(task.pilot.shape)).reshape(task.pilot.shape)
    orders = task.store.fetch(
        "symmetries", lambda: [transform(nodes) for transform in find_symmetries(task.pilot)]
    )
    return [partial(_reorder_nodes, order) for order in orders]


def _reorder_nodes(order: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.take(values.reshape(*values.shape[: -order.ndim], -1), order, axis=-1)


def _project(
    backbone: PODBackbone,
    data: TrainingSet,
    symmetries: list[SymmetryTransform],
    sqrt_weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients of the inputs and of the snapshots, for each image of the data."""
    inputs, targets = [], []
    for image in augment(data, symmetries):
        inputs.append(backbone.encode(image.channels, np))
        rows = (image.values * sqrt_weights).reshape(data.times.size, -1)
        targets.append(backbone.output_basis.project(rows).reshape(*data.times.shape, -1))
    return np.concatenate(inputs), np.concatenate(targets)


def _snapshot_weights(times: np.ndarray) -> np.ndarray:
    """Snapshots crowd the start, and the error that users see is over even times."""
    spans = np.gradient(times, axis=1) if times.shape[1] > 1 else np.ones_like(times)
    return np.asarray(1 - defaults.TIME_WEIGHTING + defaults.TIME_WEIGHTING * spans / spans.mean())


def _build_backbone(
    task: OperatorTask,
    input_pod: InputPOD,
    data: TrainingSet,
    norms: np.ndarray,
    moments: np.ndarray,
) -> PODBackbone:
    pilot, problem, linear = task.pilot, task.pilot.problem, is_linear(task.pilot.problem)
    input_basis, output_basis = input_pod.pod.basis(), fit_solution_pod(pilot, data).basis()
    input_rank, output_rank, encoder = len(input_basis.modes), len(output_basis.modes), None
    if problem.time_inputs:
        rtol = pilot.target_rtol / defaults.TRUNCATION_MARGIN
        basis = PODBasis.fit(moments, rtol, defaults.MAX_MODES).basis()
        encoder = replace(_moment_encoder(problem), projection=basis.modes.T / basis.scales)
        input_rank += len(basis.modes)
    width, depth = _network_size(task, linear, max(input_rank, output_rank))
    # The envelope is a polynomial in √t for the logarithm of the solutions' typical norm.
    roots = np.sqrt(data.times.ravel().astype(float) + 1e-3)
    envelope = np.polyfit(roots, np.log(norms.ravel()), min(3, len(np.unique(data.times)) - 1))
    sizes, embedding = (input_rank + 1, output_rank), _build_embedding(task)
    is_affine = not linear or has_source(problem) or any(task.scales.shifts) or bool(encoder)
    return PODBackbone(
        ReducedNetwork.create(task.rng, sizes, embedding, width, depth, linear),
        input_pod.mean.astype(np.float32),
        _sqrt_weights(pilot),
        input_basis,
        output_basis,
        envelope.astype(np.float32),
        encoder,
        len(problem.fields),
        constant_input=float(is_affine),
    )


def _build_embedding(task: OperatorTask) -> Embedding:
    pilot, problem = task.pilot, task.pilot.problem
    is_constant = problem.domain.steady and not problem.scalar_inputs
    return Embedding.create(
        task.rng,
        len(problem.scalar_inputs),
        defaults.CONSTANT_EMBEDDING_WIDTH if is_constant else defaults.EMBEDDING_WIDTH,
        0 if problem.domain.steady else count_time_harmonics(pilot),
        tuple(map(task.scales.encode_times, switch_times_of(problem))),
        event_time_maps(pilot, task.scales),
    )


def _network_size(task: OperatorTask, linear: bool, rank: int) -> tuple[int, int]:
    """Return the width and the depth."""
    problem = task.pilot.problem
    if linear:  # a rotating mode needs two gates, and parameters that mix modes need depth
        width = int(np.clip(32 * math.ceil(rank / 16), *defaults.LINEAR_WIDTHS))
        depth = 2 if problem.scalar_inputs else 1
    else:
        wide = rank > defaults.HIGH_RANK or task.budget.work_budget > defaults.WIDE_SECONDS
        width, depth = defaults.WIDE_WIDTH if wide else defaults.WIDTH, defaults.DEPTH
    return problem.settings.width or width, depth


def _moment_encoder(problem: Problem) -> HistoryEncoder:
    """Return a history encoder that has no projection yet."""
    knots = len(knot_times(problem))
    return HistoryEncoder(knots, int(np.clip(knots // 2, *defaults.HISTORY_MOMENTS)), np.zeros(0))


def _history_moments(problem: Problem, histories: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the moments of the histories up to each snapshot, as (N, snapshots, moments)."""
    if not problem.time_inputs:
        return np.zeros((*times.shape, 0), np.float32)
    starts = np.flatnonzero(np.diff(times, axis=0, prepend=np.nan).any(axis=1))
    batches = zip(np.split(histories, starts[1:]), times[starts].astype(float), strict=True)
    encoder = _moment_encoder(problem)
    return np.concatenate([encoder.features(batch, at, np) for batch, at in batches])


def _derivative_matrix(
    outputs: ReducedBasis, shape: tuple[int, ...], sqrt_weights: np.ndarray
) -> np.ndarray:
    """Return R, (rank, rank), where ‖cR‖ is the norm of the differences of the field with c."""
    modes = outputs.modes.reshape(-1, *shape) / sqrt_weights
    differences = np.hstack(
        [np.diff(modes, axis=axis).reshape(len(modes), -1) for axis in range(2, modes.ndim)]
    )
    return np.asarray(np.transpose(np.linalg.qr(differences.T, mode="r")), "f4")


def _fit_linear_map(encoded: np.ndarray, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the one linear map that fits every time best, by ridge regression."""
    rows = encoded.astype(float)
    if features.size:
        histories = features.reshape(-1, features.shape[2])
        rows = np.hstack([rows.repeat(features.shape[1], 0), histories])
    else:
        targets = targets.mean(axis=1)
    gram = rows.T @ rows
    gram += (1e-7 * np.trace(gram) / len(gram) + 1e-30) * np.eye(len(gram))
    return np.asarray(np.linalg.solve(gram, rows.T @ targets.reshape(len(rows), -1)))
