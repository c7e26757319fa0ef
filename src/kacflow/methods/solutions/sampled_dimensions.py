"""A PINN in many dimensions: each step sums the Laplacian over a few of them (Hu et al., 2024).

The loss multiplies two such estimates of the residual, so that their noise adds no bias.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import collocation as defaults
from kacflow.devices import device_batch_size, shard_batch
from kacflow.errors import InputError
from kacflow.methods.context import TrainingContext
from kacflow.methods.method import Method, Plan
from kacflow.methods.paths.method import UntrainedSolution
from kacflow.methods.paths.smoothing import varies
from kacflow.models.feature_solution import Derivatives, value_and_gradient
from kacflow.models.solution import TimeWindowedSolution, TrialFunction
from kacflow.models.unknowns import UnknownsLayout
from kacflow.networks.initialisers import FeatureStatistics, frequency_init
from kacflow.networks.jets import MultiIndexSet
from kacflow.networks.mlp import Mlp
from kacflow.problem.language.symbolic import ONE, ZERO, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.queries import Queries
from kacflow.stochastic.analysis import check_growth, family_diffusion
from kacflow.stochastic.diffusion import Diffusion
from kacflow.training.trainer import GradientTrainer

_VALUE_ONLY = MultiIndexSet.closure([(0,)])
_SECOND_ORDER = MultiIndexSet.closure([(2,)])


@dataclass(frozen=True, eq=False)
class HypercubeProblem:
    """The problem Δv + source(x, v) = 0 on [-1, 1]^d, where the field is shift + amplitude·v.

    Every method takes `points` (points, d) in that cube, and works with v, which is of order one.
    """

    problem: Problem
    network: Mlp
    shift: float
    amplitude: float

    @classmethod
    def from_problem(cls, problem: Problem, rng: np.random.Generator) -> "HypercubeProblem":
        """Choose the network, and measure the field's size from the data at random points.

        Raises:
            InputError: If the data are not finite, or the source grows too fast with the field.
        """
        settings, dimensions = problem.settings, len(problem.domain.axes)
        width = settings.width or int(np.clip(2 * dimensions, *defaults.HYPERCUBE_FIRST_WIDTHS))
        depth = settings.depth or defaults.HYPERCUBE_DEPTH
        later_widths = [min(width, defaults.HYPERCUBE_LATER_WIDTH)] * (depth - 1)
        network = Mlp((dimensions, width, *later_widths, 1), True)
        points = rng.uniform(-1, 1, (defaults.PROBE_POINTS, dimensions))
        unscaled = cls(problem, network, 0.0, 1.0)
        boundary = project_to_boundary(points, rng.integers(dimensions, size=len(points)))
        prescribed = unscaled.dirichlet_values(boundary)
        source = unscaled.source(points, prescribed.mean())
        if not np.isfinite([prescribed, source]).all():
            raise InputError(
                "The equation or the boundary value is not a finite real number everywhere."
            )
        # A particle leaves after a time of about 1/d², and gathers the source until then.
        amplitude = prescribed.std() + np.sqrt(np.mean(source**2)) / dimensions**2
        cube = cls(problem, network, float(prescribed.mean()), float(amplitude) or 1.0)
        for value in (-1, 0, 1):
            field = np.full(len(points), cube.shift + cube.amplitude * value)
            check_growth(cube.diffusion, cube.queries(points), field)
        return cube

    @property
    def dimensions(self) -> int:
        """The number of axes, d."""
        return self.network.sizes[0]

    @cached_property
    def diffusion(self) -> Diffusion:
        """The equation in physical units."""
        return family_diffusion(self.problem)

    def queries(self, points: Any) -> Queries:
        """Return the points in physical units."""
        low, high = self.problem.domain.side
        return Queries(low + (high - low) * (points + 1) / 2, 1 + 0 * points[:, 0], points[:, :0])

    def dirichlet_values(self, points: Any, xp: Any = np) -> Any:
        """Return the prescribed v, (points,), at points of the boundary."""
        evaluate = self.diffusion.evaluator(self.queries(points), xp=xp)
        return (evaluate.scalar(self.diffusion.form.boundary) - self.shift) / self.amplitude

    @cached_property
    def laplacian_unit(self) -> float:
        """The equation's second-order term in physical units, where Δv is 1."""
        diffusivity = float(_diffusion_matrix(self.diffusion)[0, 0])
        return diffusivity * self.amplitude / (self.problem.domain.lengths[0] / 2) ** 2

    def source(self, points: Any, values: Any, xp: Any = np) -> Any:
        """Return the source, (points,), where v has these values."""
        field = self.shift + self.amplitude * values + 0 * points[:, 0]
        evaluate = self.diffusion.evaluator(self.queries(points), field, xp=xp)
        return evaluate.scalar(self.diffusion.form.lower_order) / self.laplacian_unit

    def values(self, matrices: list[Any], points: Any, xp: Any = np) -> Any:
        """Return the network's v, (points,)."""
        return self.network.jets(matrices, points[None], _VALUE_ONLY, xp)[0, :, 0]

    def second_derivatives(
        self, matrices: list[Any], points: Any, axes: Any
    ) -> tuple[Array, Array]:
        """Return v, (points,), and its second derivative along each of `axes` (points, samples)."""
        directions = (axes[..., None] == np.arange(self.dimensions)).astype(points.dtype)
        jets = jnp.stack([points[:, None] + 0 * directions, directions, 0 * directions])
        value, _, second = self.network.jets(matrices, jets, _SECOND_ORDER, jnp)[..., 0]
        return value[:, 0], second

    def solution(self, matrices: list[Any]) -> TimeWindowedSolution:
        """Return the trained network as a solution in physical units."""
        domain = self.problem.domain
        features = tuple(
            2 * (symbol(axis) - span.low) / span.length - 1
            for axis, span in domain.intervals.items()
        )
        trial = TrialFunction(
            domain.axes, features, (self.shift * ONE,), (self.amplitude * ONE,), domain.time.high
        )
        weights = np.concatenate(list(map(np.ravel, matrices)), dtype=float)
        return TimeWindowedSolution(
            (trial,), self.network, weights[None], UnknownsLayout({}), np.zeros(0)
        )


class _CubeNetwork(eqx.Module):
    """The network as an `Approximation`, whose error paths can measure."""

    matrices: list[Any]
    cube: HypercubeProblem = eqx.field(static=True)

    def __call__(self, queries: Queries) -> Array:
        scaled = self.cube.values(self.matrices, self._unit_points(queries), jnp)
        return jnp.asarray(self.cube.shift + self.cube.amplitude * scaled)

    def derivatives(self, diffusion: Diffusion, queries: Queries) -> Derivatives:
        axes = np.tile(np.arange(self.cube.dimensions), (len(queries.points), 1))
        _, second = self.cube.second_derivatives(self.matrices, self._unit_points(queries), axes)
        operator = self.cube.laplacian_unit * second.sum(axis=1)
        return Derivatives(*value_and_gradient(self, queries), operator)

    def _unit_points(self, queries: Queries) -> Any:
        low, high = self.cube.problem.domain.side
        return 2 * (queries.points - low) / (high - low) - 1


class _UntrainedCube(UntrainedSolution):
    """Its `solution` is the `HypercubeProblem`."""

    def approximation(self, matrices: list[Any]) -> _CubeNetwork:
        return _CubeNetwork(list(matrices), self.solution)

    def components(self, matrices: list[Any]) -> dict[str, Any]:
        return {"solution": self.solution.solution(matrices)}


def project_to_boundary(points: Any, axes: Any, xp: Any = np) -> Any:
    """Move each point of [-1, 1]^d along its one of `axes` (points,), to the nearer side."""
    return xp.where(axes[:, None] == np.arange(points.shape[1]), xp.sign(points), points)


class _SampledDimensionsLoss(eqx.Module):
    cube: HypercubeProblem = eqx.field(static=True)

    def loss(self, network: list[Array], key: Array) -> Array:
        """Return an unbiased estimate of the mean squared residual, plus the boundary penalty."""
        cube, dimensions = self.cube, self.cube.dimensions
        interior_key, boundary_key, side_key, axis_key = jax.random.split(key, 4)

        def uniform(key: Array, count: int) -> Array:
            shape = (device_batch_size(count), dimensions)
            return jnp.asarray(shard_batch(jax.random.uniform(key, shape, "f4", -1, 1)))

        is_high = dimensions >= defaults.HYPERCUBE_HIGH_DIMENSIONS
        interior = uniform(interior_key, defaults.HYPERCUBE_INTERIOR_POINTS[is_high])
        boundary = uniform(boundary_key, defaults.HYPERCUBE_BOUNDARY_POINTS)
        sides = jax.random.randint(side_key, (len(boundary),), 0, dimensions)
        boundary = project_to_boundary(boundary, sides, jnp)

        # Each of the two estimates takes evenly spaced axes, from a random first one.
        sampled = min(dimensions, defaults.HYPERCUBE_SAMPLED_AXES)
        first_axes = jax.random.randint(axis_key, (len(interior), 2, 1), 0, dimensions)
        axes = (first_axes + np.arange(sampled) * (dimensions // sampled)) % dimensions
        value, second = cube.second_derivatives(network, interior, axes.reshape(len(interior), -1))
        residuals = dimensions * second + cube.source(interior, value, jnp)[:, None]
        estimates = residuals.reshape(len(interior), 2, -1).mean(axis=2)
        misfit = cube.values(network, boundary, jnp) - cube.dirichlet_values(boundary, jnp)
        penalty = defaults.HYPERCUBE_BOUNDARY_PENALTY * jnp.mean(misfit**2)
        return jnp.mean(estimates.prod(axis=1)) / dimensions**2 + penalty


def hypercube_trainer(cube: HypercubeProblem, rng: np.random.Generator) -> GradientTrainer:
    """Return a trainer whose result is the matrices of the cube's network."""
    frequency = defaults.HYPERCUBE_FREQUENCY / np.sqrt(cube.dimensions)
    features = FeatureStatistics(
        np.full(cube.dimensions, frequency), np.zeros((0, cube.dimensions))
    )
    matrices = [matrix.astype("f4") for matrix in frequency_init(cube.network, features, rng)]
    return GradientTrainer(matrices, _SampledDimensionsLoss(cube), defaults.HYPERCUBE_LEARNING_RATE)


def _diffusion_matrix(diffusion: Diffusion) -> np.ndarray:
    """Return a diffusion matrix that is constant, (d, d)."""
    anywhere = Queries(np.zeros((1, diffusion.form.dimensions)), np.ones(1), np.zeros((1, 0)))
    return np.asarray(diffusion.matrices(anywhere, np)[0])


def _check(problem: Problem) -> None:
    form, field = family_diffusion(problem).form, problem.fields[0]
    is_laplacian = False
    if not problem.random and not varies(form.diffusion):
        matrix = _diffusion_matrix(family_diffusion(problem))
        is_laplacian = np.allclose(matrix / matrix[0, 0], np.eye(len(matrix)), 0, 1e-12)
    if not problem.domain.steady or not is_laplacian or form.drift != ZERO or problem.outputs:
        raise InputError(
            f"It takes k*laplace({field}) = f, with a constant k, no gradient in f, nothing random "
            "and no outputs. Use --method paths."
        )
    HypercubeProblem.from_problem(problem, np.random.default_rng(0))


@dataclass(frozen=True)
class HypercubeMethod(Method):
    """A PINN whose steps sample a few dimensions. No classical solver applies to it."""

    estimator: ClassVar[str] = "paths"

    def make_plan(self, context: TrainingContext) -> Plan[UntrainedSolution]:
        """Scale the problem to [-1, 1]^d, and build its network."""
        cube = HypercubeProblem.from_problem(context.problem, context.rng("scales"))
        choices = {"network": "mlp", "weights": cube.network.num_weights, "optimiser": "soap"}
        untrained = _UntrainedCube(cube.diffusion, np.zeros((2, 0)), cube)
        return Plan(hypercube_trainer(cube, context.rng("method")), untrained, choices)


SAMPLED_DIMENSIONS = HypercubeMethod("sampled-dimensions", ("mlp",), ("depth",), 0.01, _check)
