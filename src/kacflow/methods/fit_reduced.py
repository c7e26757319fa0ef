"""Regression with the `reduced` network: its bases, its size and its loss."""

import math
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.methods.method import Plan
from kacflow.methods.pace import harmonics
from kacflow.methods.trajectories import TrainingSet, frame_sizes
from kacflow.model.operator import Operator
from kacflow.model.projected import Basis, Projected
from kacflow.model.scales import Scales
from kacflow.networks.layers import Embedding, Weights
from kacflow.networks.reduced import Reduced
from kacflow.problem.domain import Interval
from kacflow.problem.traits import has_source, is_linear
from kacflow.solvers.survey import Survey, graded_times
from kacflow.space.modes import leading_modes, left_out
from kacflow.training.stage import Descent

MOST_MODES = 200
FRAMES = 17
_BATCH = 256
_LEARNING_RATE = 3e-3


def draw_times(span: Interval, rng: np.random.Generator) -> np.ndarray:
    return np.append(span.low, graded_times(span, FRAMES - 1, rng.uniform(0.01, 0.99)))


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
    return centre, Compression.of(
        (channels - centre)[:, None] * _metric(survey), _negligible(survey), most
    )


def compress_solutions(survey: Survey, data: TrainingSet) -> Compression:
    values = data.values[: 2**26 // data.values[0].size] * _metric(survey)
    relative = values / frame_sizes(values).reshape(*values.shape[:2], *[1] * (values.ndim - 2))
    return Compression.of(
        relative, _negligible(survey), survey.problem.settings.modes or MOST_MODES
    )


class _Regression(eqx.Module):
    """The mean relative distance to a random batch of frames, in the output basis."""

    core: Projected
    encoded: Weights
    numbers: Weights
    times: Weights
    targets: Weights
    sizes: Weights

    def loss(self, network: Reduced, key: Array) -> Array:
        picks = jax.random.randint(key, (_BATCH,), 0, self.times.size)
        member, frame = jnp.divmod(picks, self.times.shape[1])
        core = replace(self.core, network=network)
        guess = core.coefficients(
            self.encoded[member], self.numbers[member], self.times[member, frame]
        )
        gap = (guess - self.targets[member, frame]) / self.sizes[member, frame, None]
        return jnp.mean(jnp.sqrt(jnp.sum(gap**2, axis=1) + 1e-14))


def plan(
    survey: Survey,
    scales: Scales,
    inputs: tuple[np.ndarray, Compression],
    data: TrainingSet,
    effort: float,
    rng: np.random.Generator,
) -> Plan:
    problem, linear = survey.problem, is_linear(survey.problem)
    centre, compressed = inputs
    outputs = compress_solutions(survey, data).basis()
    ranks = (len(compressed.modes), len(outputs.modes))
    width, depth = _size(linear, ranks, len(problem.numbers), effort)
    width = problem.settings.width or width
    count, frames = data.times.shape
    weighted = data.values * _metric(survey)
    targets = outputs.project(weighted.reshape(count * frames, -1)).reshape(count, frames, -1)
    sizes = frame_sizes(weighted)
    envelope = np.polyfit(
        np.sqrt(data.times.ravel().astype(float) + 1e-3), np.log(sizes.ravel()), 3
    )
    embedding = Embedding.create(rng, len(problem.numbers), 64, harmonics(survey))
    core = Projected(
        Reduced.create(rng, (ranks[0] + 1, ranks[1]), embedding, width, depth, linear),
        centre.astype(np.float32),
        _metric(survey),
        compressed.basis(),
        outputs,
        envelope.astype(np.float32),
        len(problem.fields),
        offset=float(not linear or has_source(problem) or any(scales.shifts)),
    )
    encoded = core.encode(data.channels, np)
    if linear:
        core = replace(
            core, network=core.network.starting_as(_mean_map(core, encoded, data, targets))
        )
    regression = jax.device_put(
        _Regression(core, encoded, data.numbers, data.times, targets, sizes)
    )
    choices: dict[str, Any] = {"linear": linear, "width": width, "depth": depth}
    choices |= {"input_modes": ranks[0], "output_modes": ranks[1]}
    stage = Descent(core.network, regression, _LEARNING_RATE)
    return Plan(Operator(regression.core, scales, survey.shape), stage, choices)


def _mean_map(
    core: Projected, encoded: np.ndarray, data: TrainingSet, targets: np.ndarray
) -> np.ndarray:
    """The one linear map that fits every time best, by least squares."""
    wanted = np.mean(
        targets / (core.outputs.sizes * core.size_at(data.times, np)[..., None]), axis=1
    )
    gram = encoded.T.astype(float) @ encoded
    ridge = 1e-7 * np.trace(gram) / len(gram) + 1e-30
    return np.linalg.solve(gram + ridge * np.eye(len(gram)), encoded.T.astype(float) @ wanted)


def _size(linear: bool, ranks: tuple[int, int], numbers: int, effort: float) -> tuple[int, int]:
    """Width and depth."""
    if linear:  # a rotating mode needs two gates, and parameters that mix modes need depth
        return int(np.clip(32 * math.ceil(max(ranks) / 16), 64, 256)), 2 if numbers else 1
    wide = max(ranks) > 96 or effort > 200
    return 160 if wide else 96, 3
