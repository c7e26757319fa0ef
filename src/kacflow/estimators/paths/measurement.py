"""Means of paths' samples at fixed queries, with their noise and the bias of the time step."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from kacflow.defaults import paths as defaults
from kacflow.defaults.particles import STANDARD_ERRORS
from kacflow.errors import SolveError
from kacflow.estimators.paths.samples import path_cost, sample_paths
from kacflow.estimators.paths.stencils import Differences
from kacflow.models.feature_solution import Approximation
from kacflow.models.point_outputs import PointOutputs
from kacflow.spaces.queries import Queries
from kacflow.stochastic.diffusion import Diffusion

_BLOCK_COORDINATES = 2**22
_CHUNK_QUERIES = 512


class Means(NamedTuple):
    """Estimates of an error at P queries, from paths with two lengths of step. Each is (..., P)."""

    mean: np.ndarray
    variance: np.ndarray  # of that mean
    change: np.ndarray  # from the longer step to the shorter, whose noise is twice the mean's

    def take(self, *index: Any) -> "Means":
        """Return a part of each array."""
        return Means(*(array[index] for array in self))

    @property
    def noise(self) -> np.ndarray:
        """The root mean square standard error, (...)."""
        return np.asarray(np.sqrt(self.variance.mean(axis=-1)))

    @property
    def bias(self) -> np.ndarray:
        """The root mean square bias of the time step, (...), as far as noise lets it show."""
        return self.bias_at(-STANDARD_ERRORS)

    def bias_at(self, standard_errors: float) -> np.ndarray:
        """Return that bias, with so many standard errors of its own square added."""
        noise = 4 * self.variance * (self.change != 0)
        excess = np.maximum(np.mean(self.change**2 - noise, axis=-1), 0)
        spread = np.sqrt(2 * np.mean(noise**2, axis=-1) / noise.shape[-1])
        square = np.maximum(excess + standard_errors * spread, 0)
        return np.asarray(defaults.BIAS_PER_CHANGE * np.sqrt(square))

    @property
    def rms(self) -> np.ndarray:
        """The root mean square of the true means, (...), with the bias and a standard error."""
        return self.upper_rms(1)

    def upper_rms(self, standard_errors: float) -> np.ndarray:
        """Return it with so many of its own standard errors, which noisy means make large."""
        square, spread = _mean_and_error(self.mean**2 - self.variance)
        return np.asarray(np.sqrt(np.maximum(square, 0) + standard_errors * spread) + self.bias)


def _mean_and_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return values.mean(axis=-1), values.std(axis=-1) / np.sqrt(values.shape[-1])


class Measurement:
    """The errors in an approximation's primaries at P queries, as more and more paths tell them.

    Attributes:
        primaries: The approximation's own values of them, (P, primaries). Zero if there is none.
        paths: The paths so far from each query.
    """

    def __init__(
        self,
        diffusion: Diffusion,
        outputs: PointOutputs,
        approximation: Approximation | None,
        queries: Queries,
        fineness: int = 1,
    ) -> None:
        self.diffusion, self.outputs, self.approximation = diffusion, outputs, approximation
        self.queries, self.fineness, self.paths = queries, fineness, 0
        self.primaries = np.zeros((len(queries.elapsed), len(outputs.primaries)))
        self._known: dict[str, np.ndarray] = {}
        if approximation is not None:
            self.primaries, self._known = in_chunks(
                partial(local_values, outputs, approximation), queries
            )
        # The count, sum and sum of squares, by step, of the plain formula and of each primary.
        self._sums = np.zeros((3, 2, 1 + len(outputs.primaries), len(queries.elapsed)))

    @property
    def work_per_path(self) -> float:
        """The nominal work of one of `paths` from one query, over both steps and every stencil."""
        fineness = 1 if self.diffusion.is_exact else 1.5 * self.fineness
        return path_cost(self.diffusion) * fineness * self.outputs.stencil_size

    def add(self, paths: int, rng: np.random.Generator) -> None:
        """Follow so many more paths from each query with each step. It is a multiple of two."""
        count, dimensions = self.queries.points.shape
        pairs, size = count * paths // 2, max(1, _BLOCK_COORDINATES // (2 * dimensions + 32))
        for level in (0, 1):
            fineness = 1 if self.diffusion.is_exact else self.fineness * (1 + level)
            for first in range(0, pairs, size):
                rows = np.arange(first, min(first + size, pairs)) // (paths // 2)
                with np.errstate(all="ignore"):
                    samples = self._pair_means(rows, fineness, rng)
                is_finite = np.isfinite(samples)
                moments = np.where(is_finite, samples, 0) ** np.arange(3)[:, None, None] * is_finite
                firsts = np.flatnonzero(np.diff(rows, prepend=-1))
                self._sums[:, level, :, rows[0] : rows[-1] + 1] += np.add.reduceat(
                    moments, firsts, -1
                )
        self.paths += 2 * paths

    def _pair_means(self, rows: np.ndarray, fineness: int, rng: np.random.Generator) -> np.ndarray:
        """Return (1 + primaries, pairs), each from two paths, whose noise may be opposite."""
        queries, both = self.queries.take(rows), np.arange(len(rows)).repeat(2)

        def sample(stencil: list[Queries]) -> np.ndarray:
            starts = [each.take(both) for each in stencil]
            samples = sample_paths(self.diffusion, self.approximation, starts, fineness, rng)
            return np.asarray(samples[..., ::2] + samples[..., 1::2]) / 2

        (error,), (plain,) = sample([queries])
        result = [plain - self.primaries[rows, 0], error]
        known = {name: values[rows] for name, values in self._known.items()}
        differences = Differences(self.diffusion, queries, known)
        for primary in self.outputs.primaries[1:]:
            stencil = differences.stencil(primary, self.outputs.rows_of(primary), rng)
            errors = sample([each for _, each in stencil])[0]
            result.append(sum(w * error for (w, _), error in zip(stencil, errors, strict=True)))
        return np.array(result)

    def check_finite(self) -> None:
        """Raise `SolveError` if more paths were not finite than rounding explains."""
        lost = 1 - self._sums[0, :, 1:].mean(axis=0).min(axis=0) / (self.paths / 4)
        if lost.mean() > defaults.MAX_NONFINITE_FRACTION or lost.max() > 0.5:
            raise SolveError(
                f"Up to {lost.max():.0%} of the paths from a point met a value that is not finite. "
                "The solution may blow up, or a term may be undefined at a place or a value that "
                "they reach."
            )

    def _means(self) -> Means:
        counts, sums, squares = self._sums
        means = sums / np.maximum(counts, 1)
        variances = np.maximum(squares - sums * means, 0) / np.maximum(counts * (counts - 1), 1)
        change = (means[1] - means[0]) * (not self.diffusion.is_exact)
        return Means(means.mean(axis=0), variances.sum(axis=0) / 4, change)

    @property
    def plain(self) -> Means:
        """The field's error by the plain formula, (P,), which is noisier and needs no residual."""
        return self._means().take(0)

    @property
    def is_contradicted(self) -> bool:
        """Whether the plain formula finds an error that the residual does not explain.

        That happens if the approximation has a kink or a pole, where its residual lacks a term.
        """
        plain, by_residual = self.plain, self._means().take(1)
        gap = Means(
            plain.mean - by_residual.mean, plain.variance + by_residual.variance, plain.change
        )
        square, spread = _mean_and_error(gap.mean**2 - gap.variance)
        change, change_spread = _mean_and_error(gap.change**2 - 4 * gap.variance)
        bias = 0 if self.diffusion.is_exact else 4 * (max(float(change), 0) + change_spread)
        rounding = (10 * defaults.ROUNDING * np.abs(self.primaries[:, 0]).max()) ** 2
        explained = defaults.DISAGREEMENT_SIGMAS * spread + 4 * bias + rounding
        return bool(square > explained + by_residual.rms**2)

    @property
    def errors(self) -> Means:
        """The truth less the approximation, (primaries, P)."""
        rows = np.arange(1, self._sums.shape[2])
        rows[0] = 0 if self.is_contradicted else 1
        return self._means().take(rows)


def in_chunks(function: Callable[[Queries], Any], queries: Queries) -> Any:
    """Apply a compiled function in float64, to chunks of one size. It may return a tree of rows."""
    count, parts = len(queries.elapsed), []
    with jax.enable_x64(True):
        for first in range(0, count, _CHUNK_QUERIES):
            rows = np.minimum(first + np.arange(_CHUNK_QUERIES), count - 1)
            parts.append(function(queries.take(rows).astype(float)))
    return jax.tree.map(lambda *chunks: np.concatenate(chunks)[:count], *parts)


@partial(jax.jit, static_argnums=0)
def local_values(outputs: PointOutputs, approximation: Approximation, queries: Queries) -> Any:
    """Return the primaries (B, primaries), and what `Differences` needs for any but the field."""
    known = outputs.local_values(approximation, queries) if outputs.primaries[1:] else {}
    return outputs.evaluate_primaries(approximation, queries), known
