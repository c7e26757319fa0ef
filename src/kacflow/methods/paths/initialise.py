"""The untrained solution in many dimensions, scaled on a sample of paths."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import paths as defaults
from kacflow.errors import InputError
from kacflow.methods.context import SavedPlan
from kacflow.methods.paths.ansatz import Ansatz
from kacflow.methods.paths.loss import inner_points, linearised_residual
from kacflow.models.feature_solution import Derivatives, FeatureSolution
from kacflow.networks.layers import init_matrix
from kacflow.spaces.queries import (
    Queries,
    QueryEvaluator,
    fresh_queries,
)
from kacflow.stochastic.analysis import check_growth
from kacflow.stochastic.diffusion import Diffusion, DiffusionProcess
from kacflow.stochastic.noise import independent_normals


@partial(jax.jit, static_argnums=0)
def _visit(diffusion: Diffusion, starts: Queries, key: Array) -> tuple[Queries, Array, Queries]:
    """Return `inner_points`, and then places that show how far the paths spread."""
    inner, weight = inner_points(diffusion, None, starts, key)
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
    gradient = jnp.sum(jet.tangents[..., :1] * gradients, axis=0)
    base = Derivatives(jet.value[:, 0], gradient, jet.operator[:, 0])
    basis, form = jet.columns(slice(1, 1 + len(solution.basis))), diffusion.form
    evaluate = diffusion.evaluator(inner, base.value, base.gradient)
    drifts = jnp.sum(evaluate.vector(form.drift) * gradients, axis=-1)[..., None]
    transport = basis.operator + jnp.sum(drifts * basis.tangents, axis=0)
    rate = jnp.abs(evaluate.scalar(form.reaction))
    rate += 0 if form.domain.steady else 1 / form.domain.time.length
    added = jnp.abs(transport) + rate[:, None] * jnp.abs(basis.value)
    return weight * linearised_residual(diffusion, inner, base), weight[:, None] * added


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


def initialise(
    diffusion: Diffusion, parameters: np.ndarray, rng: np.random.Generator, saved: SavedPlan | None
) -> tuple[SavedPlan, np.float32]:
    """Return the untrained solution with the run's choices, and the size of its error.

    A `saved` plan is kept as it is.
    """
    with jax.enable_x64(False), np.errstate(all="ignore"):
        ansatz, inner, weight = _probe(diffusion, parameters, rng)
        solution = saved.backbone if saved else _untrained(ansatz, rng)
        residuals, added = _sizes(diffusion, solution, inner, weight)
    base = QueryEvaluator(solution.parameters, ansatz.starts, np).scalar(solution.base)
    if diffusion.form.domain.steady:
        check_growth(diffusion, ansatz.starts, base)
    # Where the base is the solution, rounding is all that is left to learn.
    scale = np.float32(max(_rms(residuals), 1e-4 * base.std(), 1e-7 * _rms(base)) or 1)
    if saved:
        return saved, scale
    choices = {
        "network": "mlp",
        "weights": sum(matrix.size for matrix in solution.matrices),
        "optimiser": "soap",
        "features": len(solution.features),
        "features_suffice": ansatz.is_closed,
    }
    gains = (scale / (_rms(added) + 1e-20)).astype("f4")
    return SavedPlan(replace(solution, gains=gains), choices), scale
