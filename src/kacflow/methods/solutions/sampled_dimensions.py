"""A PINN in many dimensions: each step sums the Laplacian over a few of them (Hu et al., 2024).

The loss multiplies two such estimates of the residual, so that their noise adds no bias.
"""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.devices import device_batch_size, shard_batch
from kacflow.errors import InputError
from kacflow.methods.method import Method
from kacflow.models.solution import TimeWindowedSolution, TrialFunction
from kacflow.models.unknowns import UnknownsLayout
from kacflow.networks.initialisers import FeatureStatistics, frequency_init
from kacflow.networks.jets import MultiIndexSet
from kacflow.networks.mlp import Mlp
from kacflow.problem.forms.poisson import poisson_form
from kacflow.problem.language.symbolic import ONE, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.evaluate import Evaluator
from kacflow.training.trainer import GradientTrainer

_INTERIOR_POINTS, _BOUNDARY_POINTS, _SAMPLED_AXES = 32, 384, 4
_LEARNING_RATE = 3e-3
_BOUNDARY_WEIGHT = 10.0
_VALUE_ONLY, _SECOND_ORDER = MultiIndexSet.closure([(0,)]), MultiIndexSet.closure([(2,)])


@dataclass(frozen=True, eq=False)
class HypercubeProblem:
    """The problem on [-1, 1]^d, for a field of order one."""

    problem: Problem
    network: Mlp
    shift: float
    amplitude: float

    @classmethod
    def from_problem(cls, problem: Problem, rng: np.random.Generator) -> "HypercubeProblem":
        settings, count = problem.settings, len(problem.domain.axes)
        width = settings.width or int(np.clip(2 * count, 48, 256))
        network = Mlp((count, width, *[min(width, 48)] * ((settings.depth or 2) - 1), 1), True)
        points = rng.uniform(-1, 1, (4000, count))
        plain = cls(problem, network, 0.0, 1.0)
        held = plain.dirichlet_values(
            project_to_boundary(points, rng.integers(count, size=len(points)))
        )
        source = plain.source(points, held.mean())
        if not np.isfinite([held, source]).all():
            raise InputError(
                "The equation or the wall's value is not a finite real number everywhere."
            )
        # A walker leaves after a time of about 1/d², and gathers the source until then.
        amplitude = held.std() + np.sqrt(np.mean(source**2)) / count**2
        cube = cls(problem, network, float(held.mean()), float(amplitude) or 1.0)
        # Beyond a share of the lowest eigenvalue, the walkers' weights have no finite variance.
        if any(
            cube.source_derivative(points, level).max() > count * np.pi**2 / 16
            for level in (-1, 0, 1)
        ):
            raise InputError(
                "With domain.dimensions, the field may drive its own source only weakly, or its "
                "error could not be checked."
            )
        return cube

    @property
    def dimensions(self) -> int:
        return self.network.sizes[0]

    def coordinates(self, points: Any) -> dict[str, Any]:
        spans = self.problem.domain.intervals.items()
        return {
            axis: span.low + span.length * (points[:, i] + 1) / 2
            for i, (axis, span) in enumerate(spans)
        }

    def dirichlet_values(self, points: Any, xp: Any = np) -> Any:
        value = Evaluator(self.coordinates(points), xp)(poisson_form(self.problem).dirichlet_value)
        return (value - self.shift) / self.amplitude + 0 * points[:, 0]

    def source(self, points: Any, values: Any, xp: Any = np) -> Any:
        known = self.coordinates(points) | {
            self.problem.fields[0]: self.shift + self.amplitude * values
        }
        scale = (self.problem.domain.lengths[0] / 2) ** 2 / self.amplitude
        return scale * Evaluator(known, xp)(poisson_form(self.problem).source) + 0 * points[:, 0]

    def source_derivative(self, points: np.ndarray, values: Any) -> np.ndarray:
        """The source's slope by the field."""
        return (
            np.asarray(self.source(points, values + 1e-4) - self.source(points, values - 1e-4))
            / 2e-4
        )

    def values(self, matrices: list[Any], points: Any, xp: Any = np) -> Any:
        return self.network.jets(matrices, points[None], _VALUE_ONLY, xp)[0, :, 0]

    def residuals(self, matrices: list[Any], points: Any, axes: Any, xp: Any = np) -> Any:
        """(points, samples): each from the second derivative along one of `axes`."""
        directions = (axes[..., None] == np.arange(self.dimensions)).astype(points.dtype)
        jets = xp.stack([points[:, None] + 0 * directions, directions, 0 * directions])
        value, _, second = self.network.jets(matrices, jets, _SECOND_ORDER, xp)[..., 0]
        return self.dimensions * second + self.source(points, value[:, 0], xp)[:, None]

    def solution(self, matrices: list[Any]) -> TimeWindowedSolution:
        domain = self.problem.domain
        features = tuple(
            2 * (symbol(a) - s.low) / s.length - 1 for a, s in domain.intervals.items()
        )
        trial = TrialFunction(
            domain.axes, features, (self.shift * ONE,), (self.amplitude * ONE,), domain.time.high
        )
        weights = np.concatenate(list(map(np.ravel, matrices)), dtype=float)
        return TimeWindowedSolution(
            (trial,), self.network, weights[None], UnknownsLayout({}), np.zeros(0)
        )


def project_to_boundary(points: Any, axes: Any, xp: Any = np) -> Any:
    return xp.where(axes[:, None] == np.arange(points.shape[1]), xp.sign(points), points)


class _SampledDimensionsLoss(eqx.Module):
    cube: HypercubeProblem = eqx.field(static=True)

    def loss(self, network: list[Array], key: Array) -> Array:
        cube = self.cube
        count = self.cube.dimensions
        keys = jax.random.split(key, 4)
        inside, outer = (
            shard_batch(jax.random.uniform(own, (device_batch_size(n), count), "f4", -1, 1))
            for own, n in zip(
                keys, (_INTERIOR_POINTS * (4 if count < 10 else 1), _BOUNDARY_POINTS), strict=False
            )
        )
        walls = project_to_boundary(
            outer, jax.random.randint(keys[2], (len(outer),), 0, count), jnp
        )
        sampled = min(count, _SAMPLED_AXES)
        firsts = jax.random.randint(keys[3], (len(inside), 2, 1), 0, count)
        axes = ((firsts + np.arange(sampled) * (count // sampled)) % count).reshape(len(inside), -1)
        estimates = (
            cube.residuals(network, inside, axes, jnp).reshape(len(inside), 2, -1).mean(axis=2)
        )
        misfit = cube.values(network, walls, jnp) - cube.dirichlet_values(walls, jnp)
        return jnp.mean(estimates.prod(axis=1)) / count**2 + _BOUNDARY_WEIGHT * jnp.mean(misfit**2)


def hypercube_trainer(cube: HypercubeProblem, rng: np.random.Generator) -> GradientTrainer:
    frequencies = np.full(cube.dimensions, 2 / np.sqrt(cube.dimensions))
    first = frequency_init(
        cube.network, FeatureStatistics(frequencies, np.zeros((0, cube.dimensions))), rng
    )
    return GradientTrainer(
        [matrix.astype("f4") for matrix in first], _SampledDimensionsLoss(cube), _LEARNING_RATE
    )


def _check(problem: Problem) -> None:
    poisson_form(problem)
    HypercubeProblem.from_problem(problem, np.random.default_rng(0))


SAMPLED_DIMENSIONS = Method("sampled-dimensions", ("mlp",), ("depth",), 0.01, _check)
