"""Regression with the `reduced` network: its bases, its size and its loss."""

import math
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.devices import divided, full_batch
from kacflow.methods.method import Plan, Task
from kacflow.methods.pace import harmonics, moving_switches
from kacflow.methods.symmetry import images, symmetries
from kacflow.methods.trajectories import TrainingSet, frame_sizes
from kacflow.model.memory import Memory
from kacflow.model.operator import Operator
from kacflow.model.projected import Basis, Projected
from kacflow.model.scales import Scales
from kacflow.networks.layers import Embedding, Weights
from kacflow.networks.reduced import Reduced
from kacflow.problem.problem import Problem
from kacflow.problem.traits import has_source, is_linear
from kacflow.solvers.frames import graded_times, switches_of
from kacflow.solvers.survey import Survey
from kacflow.space.history import knot_times
from kacflow.space.modes import leading_modes, left_out
from kacflow.training.stage import Descent

MOST_MODES = 200
FRAMES = 17
_BATCH, _LEARNING_RATE = 256, 3e-3
_OF_HIGH_RANK = 512, 8e-3  # the same, for a nonlinear map between many modes


def frame_count(problem: Problem) -> int:
    """A history needs many steps anyway, and every stretch of it is a fresh example."""
    if problem.domain.steady:
        return 1
    return 1 + len(graded_times(problem, FRAMES - 1, 0.5)) + _even_frames(problem)


def _even_frames(problem: Problem) -> int:
    return bool(problem.histories) * min(len(knot_times(problem)), 300)


def draw_times(problem: Problem, rng: np.random.Generator) -> np.ndarray:
    domain = problem.domain
    span = problem.domain.time
    even = _even_frames(problem)
    times = graded_times(problem, FRAMES - 1, rng.uniform(0.01, 0.99))
    if even > 0:
        times = np.union1d(
            times, span.low + span.length * (np.arange(even) + rng.uniform(0.01, 0.99)) / even
        )
    return times if domain.steady else np.append(span.low, times)


@dataclass(frozen=True, eq=False)
class Compression:
    """The fewest modes that hold some snapshots, and the share of other snapshots left out."""

    modes: np.ndarray
    sizes: np.ndarray
    lost: float

    @classmethod
    def of(cls, snapshots: np.ndarray, wanted: float, most: int) -> "Compression":
        """`snapshots` is (N, frames, ...), and whole members are held out to measure the loss."""
        rows = snapshots.reshape(*snapshots.shape[:2], -1)
        held = max(1, len(rows) // 5)
        fitted, tested = (part.reshape(-1, rows.shape[2]) for part in (rows[held:], rows[:held]))
        size = math.sqrt(np.mean(np.sum(tested.astype(float) ** 2, axis=1))) or 1.0
        modes, sizes = leading_modes(_thinned(fitted), most)
        lost = left_out(_thinned(tested), modes) / size
        rank = min(len(modes), 1 + int(np.sum(lost > wanted)))
        return cls(modes[:rank], sizes[:rank], float(lost[rank - 1]))

    def basis(self) -> Basis:
        # Halfway to whitening: small modes get noticed, and their noise is not blown up.
        sizes = np.sqrt(self.sizes * self.sizes[0])
        return Basis(self.modes.astype(np.float32), sizes.astype(np.float32))


def _thinned(rows: np.ndarray) -> np.ndarray:
    """Few enough rows for a quick decomposition."""
    most = 8000 if rows.shape[1] <= 1024 else min(1000, 2**25 // rows.shape[1])
    return rows[np.random.default_rng(0).permutation(len(rows))[:most]]


def _negligible(survey: Survey) -> float:
    """The share that a basis may leave out. Layers at walls have a long tail of small modes."""
    return survey.reach / (4 if survey.problem.domain.has_walls else 10)


def _metric(survey: Survey) -> np.ndarray:
    return np.sqrt(survey.space.weights(survey.shape) * math.prod(survey.shape), dtype=np.float32)


def compress_inputs(
    survey: Survey, scales: Scales, rng: np.random.Generator
) -> tuple[np.ndarray, Compression]:
    """The inputs' centre and modes. Draws cost no solve, so these need none of the targets."""
    count = int(np.clip(2**21 // math.prod(survey.shape), 96, 640))
    channels = scales.encode(survey.draw(count, rng).channels(survey.shape), len(survey.shape))
    centre = channels.mean(axis=0) * (not is_linear(survey.problem))
    most = survey.problem.settings.modes or MOST_MODES
    varying = np.where(np.abs(channels - centre) > 1e-12 * np.abs(centre), channels - centre, 0)
    return centre, Compression.of(varying[:, None] * _metric(survey), _negligible(survey), most)


def compress_solutions(survey: Survey, data: TrainingSet) -> Compression:
    values = data.values[: 2**26 // data.values[0].size] * _metric(survey)
    relative = values / frame_sizes(values).reshape(*values.shape[:2], *[1] * (values.ndim - 2))
    return Compression.of(
        relative, _negligible(survey), survey.problem.settings.modes or MOST_MODES
    )


def trunk_modes(survey: Survey, data: TrainingSet) -> np.ndarray:
    """(rank, fields, *shape), each of its typical size."""
    basis = compress_solutions(survey, data).basis()
    sizes = basis.sizes * np.median(frame_sizes(data.values))
    return np.asarray(
        (basis.modes * sizes[:, None]).reshape(-1, *data.values.shape[2:]) / _metric(survey), "f4"
    )


class _Regression(eqx.Module):
    """The mean relative distance to a random batch of frames, in the output basis."""

    core: Projected
    encoded: Weights
    recalled: Weights  # (N, frames, rank): the histories up to each frame
    numbers: Weights
    times: Weights
    targets: Weights
    sizes: Weights  # of each frame, over its weight
    slopes: Weights | None  # from coefficients, to ones whose length is that of the derivative
    slope_weight: float = eqx.field(static=True)
    batch: int = eqx.field(static=True)

    def loss(self, network: Reduced, key: Array) -> Array:
        picks = divided(jax.random.randint(key, (full_batch(self.batch),), 0, self.times.size))
        member, frame = jnp.divmod(picks, self.times.shape[1])
        encoded = jnp.hstack([self.encoded[member], self.recalled[member, frame]])
        truth = self.targets[member, frame]
        guess = replace(self.core, network=network).coefficients(
            encoded, self.numbers[member], self.times[member, frame]
        )
        total = jnp.mean(_length((guess - truth) / self.sizes[member, frame, None]))
        if self.slopes is not None:
            total += self.slope_weight * jnp.mean(
                _length((guess - truth) @ self.slopes) / _length(truth @ self.slopes)
            )
        return total


def _length(rows: Array) -> Array:
    return jnp.sqrt(jnp.sum(rows**2, axis=1) + 1e-14)


def plan(task: Task, inputs: tuple[np.ndarray, Compression], data: TrainingSet) -> Plan:
    problem, metric = task.survey.problem, _metric(task.survey)
    numbers, histories = np.split(data.numbers, [len(problem.numbers)], axis=1)
    sizes = frame_sizes(data.values * metric)
    pasts = _pasts(problem, histories, data.times)
    core = task.earlier.core if task.earlier else _core(task, inputs, data, sizes, pasts)
    recalled = (pasts @ core.memory.mixing if core.memory else pasts).astype(np.float32)
    outputs, turned = core.outputs, list(images(data, symmetries(task.survey)))
    encoded = np.concatenate([core.encode(image.channels, np) for image in turned])
    targets = np.concatenate(
        [outputs.project((image.values * metric).reshape(data.times.size, -1)) for image in turned]
    )
    recalled, numbers, times, sizes = (
        np.concatenate([part] * len(turned)) for part in (recalled, numbers, data.times, sizes)
    )
    targets = targets.reshape(*times.shape, -1)
    if core.network.linear and not task.earlier:
        wanted = targets / (outputs.sizes * core.size_at(times, np)[..., None])
        core = replace(core, network=core.network.starting_as(_mean_map(encoded, recalled, wanted)))
    # Frames crowd the start, and the error that users see is over even times.
    spans = np.gradient(times, axis=1) if times.shape[1] > 1 else np.ones_like(sizes)
    sizes = sizes / (0.25 + 0.75 * spans / spans.mean())
    slope_weight = problem.settings.derivative_weight or 0.0
    slopes = _slopes(outputs, data.values.shape[2:], metric) if slope_weight else None
    high_rank = not core.network.linear and len(core.inputs.modes) > 96
    batch, rate = _OF_HIGH_RANK if high_rank else (_BATCH, _LEARNING_RATE)
    regression = jax.device_put(
        _Regression(
            core, encoded, recalled, numbers, times, targets, sizes, slopes, slope_weight, batch
        )
    )
    (ranks, width), depth = core.network.lift.shape, len(core.network.blocks)
    choices: dict[str, Any] = {"linear": core.network.linear, "width": width, "depth": depth}
    choices |= {"input_modes": ranks - 1, "output_modes": len(outputs.modes)}
    return Plan(
        Operator(regression.core, task.scales, task.survey.shape),
        Descent(core.network, regression, rate),
        choices,
    )


def _core(
    task: Task,
    inputs: tuple[np.ndarray, Compression],
    data: TrainingSet,
    sizes: np.ndarray,
    pasts: np.ndarray,
) -> Projected:
    survey, rng, problem = task.survey, task.rng, task.survey.problem
    centre, compressed = inputs
    linear = is_linear(problem)
    steady = problem.domain.steady
    outputs, memory = compress_solutions(survey, data).basis(), None
    if problem.histories:
        recalled = Compression.of(pasts, survey.reach / 10, MOST_MODES).basis()
        memory = replace(_unmixed(problem), mixing=recalled.modes.T / recalled.sizes)
    ranks = (len(compressed.modes) + (memory.mixing.shape[1] if memory else 0), len(outputs.modes))
    width, depth = _size(linear, ranks, len(problem.numbers), task.budget.effort)
    degree = min(3, len(np.unique(data.times)) - 1)
    envelope = np.polyfit(
        np.sqrt(data.times.ravel().astype(float) + 1e-3), np.log(sizes.ravel()), degree
    )
    embedding = Embedding.create(
        rng,
        len(problem.numbers),
        8 if steady and not problem.numbers else 64,
        0 if steady else harmonics(survey),
        tuple(map(task.scales.encode_times, switches_of(problem))),
        moving_switches(survey, task.scales),
    )
    width = problem.settings.width or width
    return Projected(
        Reduced.create(rng, (ranks[0] + 1, ranks[1]), embedding, width, depth, linear),
        centre.astype(np.float32),
        _metric(survey),
        compressed.basis(),
        outputs,
        envelope.astype(np.float32),
        memory,
        len(problem.fields),
        offset=float(not linear or has_source(problem) or any(task.scales.shifts) or bool(memory)),
    )


def _unmixed(problem: Problem) -> Memory:
    knots = len(knot_times(problem))
    return Memory(knots, int(np.clip(knots // 2, 24, 96)), np.zeros(0))


def _pasts(problem: Problem, histories: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(N, frames, moments): all that a memory could recall at each frame."""
    if not problem.histories:
        return np.zeros((*times.shape, 0), np.float32)
    starts = np.flatnonzero(np.diff(times, axis=0, prepend=np.nan).any(axis=1))
    batches = zip(np.split(histories, starts[1:]), times[starts].astype(float), strict=True)
    return np.concatenate([_unmixed(problem).raw(some, at, np) for some, at in batches])


def _slopes(outputs: Basis, shape: tuple[int, ...], metric: np.ndarray) -> np.ndarray:
    modes = outputs.modes.reshape(-1, *shape) / metric
    differences = np.hstack(
        [np.diff(modes, axis=axis).reshape(len(modes), -1) for axis in range(2, modes.ndim)]
    )
    return np.asarray(np.transpose(np.linalg.qr(differences.T, mode="r")), "f4")


def _mean_map(encoded: np.ndarray, recalled: np.ndarray, wanted: np.ndarray) -> np.ndarray:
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


def _size(linear: bool, ranks: tuple[int, int], numbers: int, effort: float) -> tuple[int, int]:
    """Width and depth."""
    if linear:  # a rotating mode needs two gates, and parameters that mix modes need depth
        return int(np.clip(32 * math.ceil(max(ranks) / 16), 64, 256)), 2 if numbers else 1
    wide = max(ranks) > 96 or effort > 200
    return 160 if wide else 96, 3
