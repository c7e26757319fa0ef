"""Marching a scheme through time, at one resolution."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import FracLaplace, names_in, quantities, show
from kacflow.solvers.scheme import Dynamics, Scheme
from kacflow.solvers.stability import linear_symbol
from kacflow.space.evaluate import key_of
from kacflow.space.features import Features
from kacflow.space.grid import Grid, Shape
from kacflow.space.inputs import Inputs

Job = TypeVar("Job")
Result = TypeVar("Result")

_FEWEST_DIVISIONS = 8
_FFT_SECONDS = 5e-9  # a point, on one nominal core: costs are counted, never timed


@dataclass(frozen=True)
class Resolution:
    """A grid, and about how many steps to take up to the last time."""

    shape: Shape
    steps: int


@dataclass(frozen=True, eq=False)
class Trajectories:
    values: np.ndarray  # (N, times, fields, *grid); NaN once lost
    lost_at: np.ndarray  # (N,): when each stopped being finite, or infinity


@dataclass(frozen=True, eq=False)
class Solver:
    """A scheme, for one problem's features."""

    scheme: Scheme
    problem: Problem
    features: Features

    def cost(self, resolution: Resolution, times: np.ndarray) -> float:
        """Nominal seconds for one input."""
        _, steps = self._mesh(times, resolution.steps)
        transforms = steps.sum() * self.scheme.operations(self.problem)
        transforms += 8 * len(steps) * len(self.problem.fields)
        return float(_FFT_SECONDS * transforms * math.prod(resolution.shape))

    def march(self, inputs: Inputs, times: np.ndarray, resolution: Resolution) -> Trajectories:
        """Solve to each of the increasing `times`."""
        size = min(batch_size(resolution.shape), 2 ** math.ceil(math.log2(inputs.count)))
        # The last batch is padded, since every new shape would be compiled anew.
        rows = np.minimum(np.arange(size * math.ceil(inputs.count / size)), inputs.count - 1)
        batches = [inputs[some] for some in rows.reshape(-1, size)]
        parts = list(on_every_core(lambda batch: self._march(batch, times, resolution), batches))
        values = np.concatenate([part.values for part in parts])
        lost_at = np.concatenate([part.lost_at for part in parts])
        return Trajectories(values[: inputs.count], lost_at[: inputs.count])

    def _march(self, inputs: Inputs, times: np.ndarray, resolution: Resolution) -> Trajectories:
        problem, grid = self.problem, Grid.on(self.problem.domain, resolution.shape)
        initial = inputs.initial(grid.shape)
        values = np.full((inputs.count, len(times), *initial.shape[1:]), np.nan)
        values[:, times == problem.domain.time.low] = initial[:, None]
        lost_at = np.full(inputs.count, np.inf)
        ends, steps = self._mesh(times, resolution.steps)
        with jax.enable_x64(True):
            spectra, symbol, fixed = jax.device_put(
                (
                    grid.to_spectrum(initial),
                    linear_symbol(inputs, grid.shape),
                    self._fixed(inputs, grid),
                )
            )
            for start, stop, count in zip(ends[:-1], ends[1:], steps, strict=True):
                spectra, frame, lost = _advance(
                    self.scheme, problem, grid, spectra, symbol, fixed, start, stop, count
                )
                values[:, times == stop] = np.asarray(frame)[:, None]
                lost_at = np.minimum(lost_at, np.asarray(lost))
                if np.isfinite(lost_at).all():
                    break
        return Trajectories(values, lost_at)

    def fewest_steps(self, times: np.ndarray) -> int:
        """Enough to notice each feature in time, and for doubling to refine every interval."""
        span = self.problem.domain.time
        noticing = self.features.divisions * (times[-1] - span.low) / span.length
        return 2 * max(_FEWEST_DIVISIONS, len(self._mesh(times, 1)[1]), math.ceil(noticing))

    def _mesh(self, times: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The times to stop at, and the number of steps between each two."""
        start = self.problem.domain.time.low
        switches = [t for t in self.features.switching_times if start < t < times[-1]]
        ends = np.unique([start, *times, *switches])
        shares = np.diff(ends) / (ends[-1] - start)
        # Short intervals get more than their share, so times that crowd the start grade the steps.
        shares = np.maximum(shares, 0.5 / max(1, len(shares)))
        return ends, np.maximum(1, np.rint(steps * shares)).astype(int)

    def _fixed(self, inputs: Inputs, grid: Grid) -> list[np.ndarray]:
        evaluate = inputs.evaluator(grid.shape)
        parts = _fixed_parts(self.scheme, self.problem)
        return [np.asarray(evaluate(part), dtype=float) for part in parts]

    def check_defined(self, inputs: Inputs, shape: Shape) -> None:
        """Refuse equations that have no value at the start, which no refining could mend."""
        evaluate = inputs.with_channels(inputs.channels(shape)).evaluator(shape)
        for expression in self.scheme.expressions(self.problem):
            for term in expression.as_ordered_terms():
                if not np.isfinite(evaluate(term)).all():
                    raise InputError(
                        f"In the equations, '{show(term)}' is not a finite real number "
                        "everywhere at the initial time."
                    )


def batch_size(shape: Shape) -> int:
    """As many inputs as stay in a core's cache together."""
    return int(2 ** np.clip(np.floor(np.log2(2**12 / math.prod(shape))), 0, 4))


def on_every_core(work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """`map`, in threads: one solve's operations are too small for XLA to spread over cores."""
    workers = min(os.cpu_count() or 1, 8)
    with ThreadPoolExecutor(workers) as pool:
        running: deque[Future[Result]] = deque()
        for job in jobs:
            running.append(pool.submit(work, job))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _fixed_parts(scheme: Scheme, problem: Problem) -> list[Expr]:
    """The largest parts of the equations that no step changes. They are evaluated once."""
    changing = {"t", *problem.fields}

    def within(expression: Expr) -> Iterator[Expr]:
        if not names_in(expression) & changing:
            if not expression.is_number:
                yield expression
        elif isinstance(expression, FracLaplace) or quantities(expression) != {expression}:
            for part in expression.args:
                yield from within(part)

    return list(dict.fromkeys(part for e in scheme.expressions(problem) for part in within(e)))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _advance(
    scheme: Scheme,
    problem: Problem,
    grid: Grid,
    spectra: Array,
    symbol: Array,
    fixed: list[Array],
    start: Array,
    stop: Array,
    count: Array,
) -> tuple[Array, Array, Array]:
    """The spectra and the values at `stop`, and when each input was lost."""
    parts = dict(zip(map(key_of, _fixed_parts(scheme, problem)), fixed, strict=True))
    dt = (stop - start) / count
    step = scheme.stepper(Dynamics(problem, grid, symbol, parts, start, stop), dt)

    def one_step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        spectra, lost_at = state
        spectra = step(spectra, start + index * dt)
        means = spectra.reshape(*spectra.shape[:2], -1)[..., 0]  # an FFT spreads any NaN to these
        finite = jnp.isfinite(means).all(axis=1)
        return spectra, jnp.where(finite, lost_at, jnp.minimum(lost_at, start + index * dt))

    spectra, lost_at = jax.lax.fori_loop(
        0, count, one_step, (spectra, jnp.full(len(spectra), jnp.inf))
    )
    frame = grid.to_values(spectra, jnp)
    bounded = (jnp.abs(frame) < 1e150).reshape(len(frame), -1).all(axis=1)
    return spectra, frame, jnp.where(bounded, lost_at, jnp.minimum(lost_at, stop))
