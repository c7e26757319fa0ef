"""Training a solution in many dimensions on the Feynman-Kac formula for its own error.

The error e of a network N is the mean, over paths, of N's residual integrated along the path. So
N + e is an unbiased target from one path, whose noise vanishes as N converges: it is the plain
formula with the network as a control variate. The target is right at convergence however coarse
the path's steps are. For a nonlinear equation the paths follow its linearisation about N, which
makes the iteration Newton's.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import paths as defaults
from kacflow.devices import device_batch_size, shard_batch
from kacflow.errors import InputError
from kacflow.methods.context import SavedPlan, TrainingContext
from kacflow.methods.method import Method, Plan
from kacflow.methods.paths.ansatz import Ansatz
from kacflow.methods.paths.smoothing import can_be_smoothed
from kacflow.models.feature_solution import Derivatives, FeatureSolution, value_and_gradient
from kacflow.models.point_outputs import point_outputs
from kacflow.networks.layers import init_matrix
from kacflow.problem.forms.parabolic import parabolic_form
from kacflow.problem.problem import Problem
from kacflow.spaces.queries import (
    Queries,
    QueryEvaluator,
    fresh_queries,
    sample_parameters,
    sample_queries,
)
from kacflow.stochastic.analysis import check_growth, family_diffusion
from kacflow.stochastic.diffusion import Diffusion, DiffusionProcess, Guide
from kacflow.stochastic.leaps import leap
from kacflow.stochastic.noise import independent_normals
from kacflow.stochastic.paths import PathSampler
from kacflow.training.trainer import GradientTrainer


@dataclass(frozen=True, eq=False)
class UntrainedSolution:
    """A solution less its weights, with the equation and the rows of parameters that it is for."""

    diffusion: Diffusion
    parameters: np.ndarray
    solution: Any

    def approximation(self, matrices: list[Any]) -> Any:
        """Return the `Approximation` that these weights give."""
        return replace(self.solution, matrices=list(matrices))

    def components(self, matrices: list[Any]) -> dict[str, Any]:
        """Return it as a run stores it."""
        return {"solution": self.approximation(jax.device_get(matrices))}


class _PathLoss(eqx.Module):
    """Its gradient is that of ‖N - target‖², plus a multiple of the paths' second moment."""

    solution: FeatureSolution
    parameters: Any
    scale: Any  # of the untrained solution's error
    diffusion: Diffusion = eqx.field(static=True)

    def loss(self, network: list[Array], key: Array) -> Array:
        domain, (query_key, path_key) = self.diffusion.form.domain, jax.random.split(key)
        solution = replace(self.solution, matrices=network)
        count = device_batch_size(defaults.BATCH_SIZE)
        starts = Queries(
            *map(shard_batch, sample_queries(domain, self.parameters, count, query_key))
        )
        guide = partial(value_and_gradient, jax.lax.stop_gradient(solution))
        inner, weight = _inner_points(self.diffusion, guide, starts, path_key)
        fixed = (solution.fixed_jets(self.diffusion, inner), weight, inner)
        jets, weight, inner = jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, 0), fixed)
        errors = weight * _linearised_residual(self.diffusion, inner, solution.with_weights(*jets))
        errors /= self.scale
        moment = defaults.VARIANCE_WEIGHT * jnp.mean(errors**2)
        return moment - 2 * jnp.mean(jax.lax.stop_gradient(errors) * solution(starts) / self.scale)


def _inner_points(
    diffusion: Diffusion, guide: Guide | None, starts: Queries, key: Array
) -> tuple[Queries, Array]:
    """Return where to take the residual, and its weight (B,) in the error at the start."""
    domain, (path_key, inner_key) = diffusion.form.domain, jax.random.split(key)
    if not domain.unbounded:
        return leap(diffusion, guide, starts, key)
    sampler = PathSampler(diffusion, guide)
    return sampler.inner_points(
        sampler.advance(sampler.start(starts), diffusion.steps, path_key), inner_key
    )


def _linearised_residual(diffusion: Diffusion, queries: Queries, field: Derivatives) -> Array:
    """Return the residual (B,). It and its gradient are zero where a term is not finite."""
    form, (value, gradient, _) = diffusion.form, jax.lax.stop_gradient(field)
    evaluate = diffusion.evaluator(queries, value, gradient)
    terms = evaluate.scalar(form.lower_order)
    reaction, drift = (
        jnp.where(jnp.isfinite(slope), slope, 0)
        for slope in (evaluate.scalar(form.reaction), evaluate.vector(form.drift))
    )
    change = reaction * (field.value - value) + jnp.sum(drift * (field.gradient - gradient), axis=1)
    return jnp.where(jnp.isfinite(terms), field.operator + terms + change, 0)


@partial(jax.jit, static_argnums=0)
def _visit(diffusion: Diffusion, starts: Queries, key: Array) -> tuple[Queries, Array, Queries]:
    """Return `_inner_points`, and then places that show how far the paths spread."""
    inner, weight = _inner_points(diffusion, None, starts, key)
    domain = diffusion.form.domain
    if domain.unbounded or domain.steady:
        return inner, weight, inner
    dt = jnp.minimum(starts.elapsed, 1e-3 * domain.time.length)
    process = DiffusionProcess(diffusion, starts.parameters)
    step = process.coefficients(starts.elapsed, starts.points)
    increment = step.sample_increment(dt, starts.points.shape, independent_normals, key)[0]
    points = jnp.clip(starts.points + increment, *domain.side)
    return inner, weight, Queries(points, starts.elapsed - dt, starts.parameters)


@partial(jax.jit, static_argnums=0)
def _sizes(
    diffusion: Diffusion, solution: FeatureSolution, inner: Queries, weight: Array
) -> tuple[Array, Array]:
    """Return the base's weighted residual (B,), and how much each of the basis adds, (B, n)."""
    jet, _, gradients = solution.fixed_jets(diffusion, inner)
    base = Derivatives(
        jet.value[:, 0], jnp.sum(jet.tangents[..., :1] * gradients, 0), jet.operator[:, 0]
    )
    basis = jet.columns(slice(1, 1 + len(solution.basis)))
    domain = diffusion.form.domain
    evaluate = diffusion.evaluator(inner, base.value, base.gradient)
    drifts = jnp.sum(evaluate.vector(diffusion.form.drift) * gradients, axis=-1)[..., None]
    rate = (
        jnp.abs(evaluate.scalar(diffusion.form.reaction)) + (not domain.steady) / domain.time.length
    )
    added = jnp.abs(basis.operator + jnp.sum(drifts * basis.tangents, 0)) + rate[:, None] * jnp.abs(
        basis.value
    )
    return weight * _linearised_residual(diffusion, inner, base), weight[:, None] * added


def _rms(values: Any) -> np.ndarray:
    finite = np.nan_to_num(np.asarray(values, float), posinf=0, neginf=0)
    return np.asarray(np.sqrt(np.mean(finite**2, axis=0)))


def _probe(
    diffusion: Diffusion, parameters: np.ndarray, rng: np.random.Generator
) -> tuple[Ansatz, Queries, Array]:
    """Return the ansatz, and inner points with their weights."""
    starts = fresh_queries(diffusion.form.domain, parameters, defaults.PROBE_POINTS, rng)
    key = jax.random.key(rng.integers(2**31))
    inner, weight, visited = _visit(diffusion, starts.astype("f4"), key)
    if not all(np.isfinite(part).all() for part in (visited.points, weight)):
        raise InputError("The equation is not finite at every place that its paths reach.")
    return Ansatz(diffusion.form, starts, visited.astype(float)), inner, weight


def _untrained(ansatz: Ansatz, rng: np.random.Generator) -> FeatureSolution:
    """Encode the inputs so that they are uncorrelated, and start from the base."""
    problem, names = ansatz.form.problem, tuple(ansatz.form.problem.random)
    evaluate = QueryEvaluator(names, ansatz.visited, np)
    values = np.stack(list(map(evaluate.scalar, ansatz.inputs)), axis=1)
    low, centres, high = np.quantile(values, [0.1, 0.5, 0.9], axis=0)
    scales = np.maximum((high - low) / 2, 0.1 * values.std(axis=0))
    encoded = np.arcsinh((values - centres) / scales)
    variances, directions = np.linalg.eigh(encoded.T @ encoded / len(encoded))
    whitening = directions / np.sqrt(np.maximum(variances, defaults.WHITENING_FLOOR))
    hidden = [problem.settings.width or defaults.WIDTH] * (problem.settings.depth or defaults.DEPTH)
    sizes = (len(ansatz.inputs), *hidden, len(ansatz.basis))
    matrices = [
        np.insert(init_matrix(rng, rows, columns), 0, 0, axis=0)
        for rows, columns in pairwise(sizes)
    ]
    matrices[-1] *= 0
    encoding = centres.astype("f4"), scales.astype("f4"), whitening.astype("f4")
    return FeatureSolution(
        names,
        ansatz.base,
        ansatz.basis,
        ansatz.inputs,
        *encoding,
        np.ones(sizes[-1], "f4"),
        matrices,
    )


def plan_paths(
    diffusion: Diffusion,
    parameters: np.ndarray,
    rng: np.random.Generator,
    saved: SavedPlan | None = None,
) -> Plan[UntrainedSolution]:
    """Build the network and its trainer, for these rows of parameters.

    Raises:
        InputError: If the data are not finite along the paths, or cannot be smoothed.
    """
    with jax.enable_x64(False), np.errstate(all="ignore"):
        _check(diffusion.form.problem)
        ansatz, inner, weight = _probe(diffusion, parameters, rng)
        solution = saved.backbone if saved else _untrained(ansatz, rng)
        residuals, added = _sizes(diffusion, solution, inner, weight)
    base = QueryEvaluator(solution.parameters, ansatz.starts, np).scalar(solution.base)
    if diffusion.form.domain.steady:
        check_growth(diffusion, ansatz.starts, base)
    # Where the base is the solution, rounding is all that is left to learn.
    scale = np.float32(max(_rms(residuals), 1e-4 * base.std(), 1e-7 * _rms(base)) or 1)
    if not saved:
        solution = replace(solution, gains=(scale / (_rms(added) + 1e-20)).astype("f4"))
    choices = (
        saved.choices
        if saved
        else {
            "network": "mlp",
            "weights": sum(matrix.size for matrix in solution.matrices),
            "optimiser": "soap",
            "features": len(solution.features),
            "features_suffice": ansatz.is_closed,
        }
    )
    loss = jax.device_put(_PathLoss(solution, parameters.astype("f4"), scale, diffusion))
    return Plan(
        GradientTrainer(solution.matrices, loss, defaults.LEARNING_RATE),
        UntrainedSolution(diffusion, parameters, solution),
        choices,
        SavedPlan(solution, choices),
    )


def can_smooth_data(problem: Problem) -> bool:
    """Return whether the initial and the boundary value can be built into a network."""
    form = parabolic_form(problem)
    return all(can_be_smoothed(data) for data in (form.initial, form.boundary) if data is not None)


def check_paths(problem: Problem) -> None:
    """Raise `InputError` if paths cannot give the problem's field or its outputs."""
    family_diffusion(problem)
    point_outputs(problem)


def _check(problem: Problem) -> None:
    check_paths(problem)
    if not can_smooth_data(problem):
        raise InputError(
            "With domain.dimensions, an initial, final or boundary value must be a formula, with "
            "no table and no atan2 in it."
        )


@dataclass(frozen=True)
class PathMethod(Method):
    """Learns one solution, or a family with random parameters, from paths alone."""

    estimator: ClassVar[str] = "paths"

    def make_plan(self, context: TrainingContext) -> Plan[UntrainedSolution]:
        """Find the features, and build the network."""
        problem = context.problem
        parameters = sample_parameters(problem, defaults.PARAMETER_ROWS, context.rng("parameters"))
        diffusion = family_diffusion(problem)
        return plan_paths(diffusion, parameters, context.rng("method"), context.saved_plan)


PATHS = PathMethod("paths", ("mlp",), ("depth",), 0.002, _check)
