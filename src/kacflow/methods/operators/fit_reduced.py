"""Regression with the `reduced` network: its bases, its size and its loss."""

import math
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.data.pilot import PilotStudy
from kacflow.data.times import graded_times, switch_times_of
from kacflow.devices import device_batch_size, shard_batch
from kacflow.inputs.history import knot_times
from kacflow.methods.method import OperatorPlan, OperatorTask
from kacflow.methods.operators.symmetry import augment, find_symmetries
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

MAX_MODES = 200
SNAPSHOTS = 17
_BATCH_SIZE, _LEARNING_RATE = 256, 3e-3
_HIGH_RANK_BATCH_AND_RATE = 512, 8e-3  # the same, for a nonlinear map between many modes


def snapshot_count(problem: Problem) -> int:
    """A history needs many steps anyway, and every stretch of it is a fresh example."""
    if problem.domain.steady:
        return 1
    return 1 + len(graded_times(problem, SNAPSHOTS - 1, 0.5)) + _uniform_snapshot_count(problem)


def _uniform_snapshot_count(problem: Problem) -> int:
    return bool(problem.time_inputs) * min(len(knot_times(problem)), 300)


def sample_times(problem: Problem, rng: np.random.Generator) -> np.ndarray:
    domain = problem.domain
    span = problem.domain.time
    even = _uniform_snapshot_count(problem)
    times = graded_times(problem, SNAPSHOTS - 1, rng.uniform(0.01, 0.99))
    if even > 0:
        times = np.union1d(
            times, span.low + span.length * (np.arange(even) + rng.uniform(0.01, 0.99)) / even
        )
    return times if domain.steady else np.append(span.low, times)


@dataclass(frozen=True, eq=False)
class PODBasis:
    """The fewest modes that hold some snapshots, and the share of other snapshots left out."""

    modes: np.ndarray
    mode_scales: np.ndarray
    truncation_error: float

    @classmethod
    def fit(cls, snapshots: np.ndarray, wanted: float, most: int) -> "PODBasis":
        """`snapshots` is (N, frames, ...), and whole members are held out to measure the loss."""
        rows = snapshots.reshape(*snapshots.shape[:2], -1)
        held = max(1, len(rows) // 5)
        fitted, tested = (part.reshape(-1, rows.shape[2]) for part in (rows[held:], rows[:held]))
        size = math.sqrt(np.mean(np.sum(tested.astype(float) ** 2, axis=1))) or 1.0
        modes, sizes = pod_modes(_subsample_rows(fitted), most)
        lost = truncation_errors(_subsample_rows(tested), modes) / size
        rank = min(len(modes), 1 + int(np.sum(lost > wanted)))
        return cls(modes[:rank], sizes[:rank], float(lost[rank - 1]))

    def basis(self) -> ReducedBasis:
        # Halfway to whitening: small modes get noticed, and their noise is not blown up.
        sizes = np.sqrt(self.mode_scales * self.mode_scales[0])
        return ReducedBasis(self.modes.astype(np.float32), sizes.astype(np.float32))


def _subsample_rows(rows: np.ndarray) -> np.ndarray:
    """Few enough rows for a quick decomposition."""
    most = 8000 if rows.shape[1] <= 1024 else min(1000, 2**25 // rows.shape[1])
    return rows[np.random.default_rng(0).permutation(len(rows))[:most]]


def _truncation_rtol(survey: PilotStudy) -> float:
    """The share that a basis may leave out. Layers at walls have a long tail of small modes."""
    return survey.target_rtol / (4 if survey.problem.domain.has_boundary else 10)


def _sqrt_weights(survey: PilotStudy) -> np.ndarray:
    return np.sqrt(
        survey.discretisation.weights(survey.shape) * math.prod(survey.shape), dtype=np.float32
    )


def fit_input_pod(
    survey: PilotStudy, scales: Scales, rng: np.random.Generator
) -> tuple[np.ndarray, PODBasis]:
    """The inputs' centre and modes. Draws cost no solve, so these need none of the targets."""
    count = int(np.clip(2**21 // math.prod(survey.shape), 96, 640))
    channels = scales.encode(survey.sample(count, rng).channels(survey.shape), len(survey.shape))
    centre = channels.mean(axis=0) * (not is_linear(survey.problem))
    most = survey.problem.settings.modes or MAX_MODES
    varying = np.where(np.abs(channels - centre) > 1e-12 * np.abs(centre), channels - centre, 0)
    return centre, PODBasis.fit(
        varying[:, None] * _sqrt_weights(survey), _truncation_rtol(survey), most
    )


def fit_solution_pod(survey: PilotStudy, data: TrainingSet) -> PODBasis:
    values = data.values[: 2**26 // data.values[0].size] * _sqrt_weights(survey)
    relative = values / snapshot_norms(values).reshape(*values.shape[:2], *[1] * (values.ndim - 2))
    return PODBasis.fit(
        relative, _truncation_rtol(survey), survey.problem.settings.modes or MAX_MODES
    )


def pod_trunk_modes(survey: PilotStudy, data: TrainingSet) -> np.ndarray:
    """(rank, fields, *shape), each of its typical size."""
    basis = fit_solution_pod(survey, data).basis()
    sizes = basis.scales * np.median(snapshot_norms(data.values))
    return np.asarray(
        (basis.modes * sizes[:, None]).reshape(-1, *data.values.shape[2:]) / _sqrt_weights(survey),
        "f4",
    )


class _ReducedLoss(eqx.Module):
    """The mean relative distance to a random batch of frames, in the output basis."""

    backbone: PODBackbone
    encoded_inputs: Weights
    history_features: Weights  # (N, frames, rank): the histories up to each frame
    numbers: Weights
    times: Weights
    targets: Weights
    norms: Weights  # of each frame, over its weight
    derivative_matrix: (
        Weights | None
    )  # from coefficients, to ones whose length is that of the derivative
    derivative_weight: float = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)

    def loss(self, network: ReducedNetwork, key: Array) -> Array:
        picks = shard_batch(
            jax.random.randint(key, (device_batch_size(self.batch_size),), 0, self.times.size)
        )
        member, frame = jnp.divmod(picks, self.times.shape[1])
        encoded = jnp.hstack([self.encoded_inputs[member], self.history_features[member, frame]])
        truth = self.targets[member, frame]
        guess = replace(self.backbone, network=network).coefficients(
            encoded, self.numbers[member], self.times[member, frame]
        )
        total = jnp.mean(_row_norms((guess - truth) / self.norms[member, frame, None]))
        if self.derivative_matrix is not None:
            total += self.derivative_weight * jnp.mean(
                _row_norms((guess - truth) @ self.derivative_matrix)
                / _row_norms(truth @ self.derivative_matrix)
            )
        return total


def _row_norms(rows: Array) -> Array:
    return jnp.sqrt(jnp.sum(rows**2, axis=1) + 1e-14)


def plan(
    task: OperatorTask, inputs: tuple[np.ndarray, PODBasis], data: TrainingSet
) -> OperatorPlan:
    problem, metric = task.pilot.problem, _sqrt_weights(task.pilot)
    numbers, histories = np.split(data.numbers, [len(problem.scalar_inputs)], axis=1)
    sizes = snapshot_norms(data.values * metric)
    pasts = _history_moments(problem, histories, data.times)
    core = (
        task.saved_plan.backbone
        if task.saved_plan
        else _build_backbone(task, inputs, data, sizes, pasts)
    )
    recalled = (pasts @ core.history_encoder.projection if core.history_encoder else pasts).astype(
        np.float32
    )
    outputs, turned = core.output_basis, list(augment(data, find_symmetries(task.pilot)))
    encoded = np.concatenate([core.encode(image.channels, np) for image in turned])
    targets = np.concatenate(
        [outputs.project((image.values * metric).reshape(data.times.size, -1)) for image in turned]
    )
    recalled, numbers, times, sizes = (
        np.concatenate([part] * len(turned)) for part in (recalled, numbers, data.times, sizes)
    )
    targets = targets.reshape(*times.shape, -1)
    if core.network.linear and not task.saved_plan:
        wanted = targets / (outputs.scales * core.amplitude_at(times, np)[..., None])
        core = replace(
            core, network=core.network.init_from_linear(_fit_linear_map(encoded, recalled, wanted))
        )
    # Frames crowd the start, and the error that users see is over even times.
    spans = np.gradient(times, axis=1) if times.shape[1] > 1 else np.ones_like(sizes)
    sizes = sizes / (0.25 + 0.75 * spans / spans.mean())
    slope_weight = problem.settings.derivative_weight or 0.0
    slopes = _derivative_matrix(outputs, data.values.shape[2:], metric) if slope_weight else None
    high_rank = not core.network.linear and len(core.input_basis.modes) > 96
    batch, rate = _HIGH_RANK_BATCH_AND_RATE if high_rank else (_BATCH_SIZE, _LEARNING_RATE)
    regression = jax.device_put(
        _ReducedLoss(
            core, encoded, recalled, numbers, times, targets, sizes, slopes, slope_weight, batch
        )
    )
    (ranks, width), depth = core.network.lift.shape, len(core.network.blocks)
    choices: dict[str, Any] = {"linear": core.network.linear, "width": width, "depth": depth}
    choices |= {"input_modes": ranks - 1, "output_modes": len(outputs.modes)}
    return OperatorPlan(
        Operator(regression.backbone, task.scales, task.pilot.shape),
        GradientTrainer(core.network, regression, rate),
        choices,
    )


def _build_backbone(
    task: OperatorTask,
    inputs: tuple[np.ndarray, PODBasis],
    data: TrainingSet,
    sizes: np.ndarray,
    pasts: np.ndarray,
) -> PODBackbone:
    survey, rng, problem = task.pilot, task.rng, task.pilot.problem
    centre, compressed = inputs
    linear = is_linear(problem)
    steady = problem.domain.steady
    outputs, memory = fit_solution_pod(survey, data).basis(), None
    if problem.time_inputs:
        recalled = PODBasis.fit(pasts, survey.target_rtol / 10, MAX_MODES).basis()
        memory = replace(_raw_memory(problem), projection=recalled.modes.T / recalled.scales)
    ranks = (
        len(compressed.modes) + (memory.projection.shape[1] if memory else 0),
        len(outputs.modes),
    )
    width, depth = _network_size(linear, ranks, len(problem.scalar_inputs), task.budget.work_budget)
    degree = min(3, len(np.unique(data.times)) - 1)
    envelope = np.polyfit(
        np.sqrt(data.times.ravel().astype(float) + 1e-3), np.log(sizes.ravel()), degree
    )
    embedding = Embedding.create(
        rng,
        len(problem.scalar_inputs),
        8 if steady and not problem.scalar_inputs else 64,
        0 if steady else count_time_harmonics(survey),
        tuple(map(task.scales.encode_times, switch_times_of(problem))),
        event_time_maps(survey, task.scales),
    )
    width = problem.settings.width or width
    return PODBackbone(
        ReducedNetwork.create(rng, (ranks[0] + 1, ranks[1]), embedding, width, depth, linear),
        centre.astype(np.float32),
        _sqrt_weights(survey),
        compressed.basis(),
        outputs,
        envelope.astype(np.float32),
        memory,
        len(problem.fields),
        constant_input=float(
            not linear or has_source(problem) or any(task.scales.shifts) or bool(memory)
        ),
    )


def _raw_memory(problem: Problem) -> HistoryEncoder:
    knots = len(knot_times(problem))
    return HistoryEncoder(knots, int(np.clip(knots // 2, 24, 96)), np.zeros(0))


def _history_moments(problem: Problem, histories: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(N, frames, moments): all that a memory could recall at each frame."""
    if not problem.time_inputs:
        return np.zeros((*times.shape, 0), np.float32)
    starts = np.flatnonzero(np.diff(times, axis=0, prepend=np.nan).any(axis=1))
    batches = zip(np.split(histories, starts[1:]), times[starts].astype(float), strict=True)
    return np.concatenate([_raw_memory(problem).features(some, at, np) for some, at in batches])


def _derivative_matrix(
    outputs: ReducedBasis, shape: tuple[int, ...], metric: np.ndarray
) -> np.ndarray:
    modes = outputs.modes.reshape(-1, *shape) / metric
    differences = np.hstack(
        [np.diff(modes, axis=axis).reshape(len(modes), -1) for axis in range(2, modes.ndim)]
    )
    return np.asarray(np.transpose(np.linalg.qr(differences.T, mode="r")), "f4")


def _fit_linear_map(encoded: np.ndarray, recalled: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The one linear map that fits every time best, by least squares."""
    rows = encoded.astype(float)
    wanted = wanted if recalled.size else wanted.mean(axis=1)
    if recalled.size:
        rows = np.hstack(
            [rows.repeat(recalled.shape[1], 0), recalled.reshape(-1, recalled.shape[2])]
        )
    gram = rows.T @ rows
    ridge = 1e-7 * np.trace(gram) / len(gram) + 1e-30
    return np.asarray(
        np.linalg.solve(gram + ridge * np.eye(len(gram)), rows.T @ wanted.reshape(len(rows), -1))
    )


def _network_size(
    linear: bool, ranks: tuple[int, int], numbers: int, effort: float
) -> tuple[int, int]:
    """Width and depth."""
    if linear:  # a rotating mode needs two gates, and parameters that mix modes need depth
        return int(np.clip(32 * math.ceil(max(ranks) / 16), 64, 256)), 2 if numbers else 1
    wide = max(ranks) > 96 or effort > 200
    return 160 if wide else 96, 3
