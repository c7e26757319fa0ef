"""What the schemes on Fourier modes share: the compiled loop over steps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sympy import Derivative, Expr

from kacflow.defaults import solvers as defaults
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.problem.evaluate import key_of, split_quotient
from kacflow.problem.forms.properties import static_level_sets
from kacflow.problem.language.symbolic import FracLaplace, format_expr, names_in, quantities
from kacflow.problem.problem import Problem
from kacflow.solvers.fourier.stability import check_damped, linear_symbol
from kacflow.solvers.scheme import Scheme, SegmentResult, StepControl, TimeSegment, clip_to_segment
from kacflow.spaces.choice import discretise
from kacflow.spaces.evaluate import SpectralEvaluator
from kacflow.spaces.grid import Grid, Shape, mode_numbers

# From spectra (N, fields, *modes) and the time, to the spectra a step later.
StepFunction = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class ModalDynamics:
    """A batch's equations on a grid, between two times."""

    problem: Problem
    grid: Grid
    symbol: Array  # (N or 1, fields, *modes): the linear terms' rate for each mode
    constants: dict[str | Expr, Any]  # whatever depends on neither time nor the fields
    start: Array
    stop: Array

    def evaluator(self, time: Array, spectra: Array) -> SpectralEvaluator:
        """Return an evaluator of expressions, for the fields with these spectra at this time."""
        inside = clip_to_segment(time, self.start, self.stop, jnp)
        fields = {name: spectra[:, index] for index, name in enumerate(self.problem.fields)}
        return SpectralEvaluator(self.grid, self.constants | {"t": inside}, fields, jnp)


@dataclass(frozen=True)
class ModalScheme(Scheme):
    """A scheme on a periodic box that takes equal steps on Fourier modes, compiled by JAX."""

    name: str
    order: int
    expressions: Callable[[Problem], list[Expr]]  # what it evaluates; refuses what it cannot solve
    make_step: Callable[[ModalDynamics, Array], StepFunction]
    operation_count: Callable[[Problem], float]  # for a point and a step, in units of one real FFT
    is_spectral = True
    pads_batches = True

    def check(self, problem: Problem) -> None:
        """Refuse a problem with no semilinear form, or whose reaction needs implicit steps."""
        self.expressions(problem)
        if not discretise(problem).is_spectral:
            raise InputError(
                "Its reaction is too stiff for explicit steps, or would amplify the rounding of "
                "Fourier modes ahead of a front."
            )

    def check_inputs(self, inputs: Inputs, shape: Shape) -> None:
        """Refuse negative diffusion, and terms that are not finite at the initial time."""
        check_damped(inputs)
        evaluate = inputs.with_channels(inputs.channels(shape)).evaluator(shape)
        for expression in self.expressions(inputs.problem):
            for term in expression.as_ordered_terms():
                if not np.isfinite(evaluate(term)).all():
                    raise InputError(
                        f"In the equations, '{format_expr(term)}' is not a finite real number "
                        "everywhere at the initial time."
                    )

    def cost(
        self, problem: Problem, shape: Shape, segments: list[TimeSegment], group_size: int
    ) -> float:
        """Return the nominal seconds of the FFTs. Inputs in a group save nothing."""
        transforms = sum(segment.steps for segment in segments) * self.operation_count(problem)
        transforms += defaults.SEGMENT_FFTS * len(segments) * len(problem.fields)
        return defaults.FFT_SECONDS * transforms * math.prod(shape)

    def safety_factor(self, problem: Problem) -> float:
        """Return more than 1 if the data jump, which converges slowly and erratically."""
        expressions = [*problem.terms, *problem.initial.values()]
        jumps = static_level_sets(expressions, problem.domain.axes)
        return defaults.JUMP_SAFETY_FACTOR if jumps else 1.0

    def batch_size(self, problem: Problem, shape: Shape) -> int:
        """Return as many inputs as stay in a core's cache together."""
        return int(2 ** np.clip(np.floor(np.log2(2**12 / math.prod(shape))), 0, 4))

    def fastest_rate(self, inputs: Inputs, shape: Shape) -> float:
        """Return the RMS angular frequency of the inputs' waves.

        A step that is longer than their period averages the other terms away.
        """
        if all(expression == 0 for expression in self.expressions(inputs.problem)):
            return 0.0
        grid, initial = Grid.from_domain(inputs.problem.domain, shape), inputs.initial(shape)
        longest = sum(mode**2 for mode in mode_numbers(shape)) == 1
        fluctuation = initial - initial.mean(grid.array_axes, keepdims=True)
        power = np.abs(grid.to_spectrum(fluctuation)) ** 2
        # A uniform start has no waves yet, so the longest ones stand in.
        power = power + longest * (1e-6 * power.max() or 1)
        squared_frequency = np.sum(power * linear_symbol(inputs, shape).imag ** 2, grid.array_axes)
        return float(np.sqrt(np.max(squared_frequency / power.sum(grid.array_axes))))

    def advance(
        self,
        inputs: Inputs,
        initial: np.ndarray,
        segments: list[TimeSegment],
        control: StepControl | None,
    ) -> Iterator[SegmentResult]:
        """Take equal steps in float64, whatever the `control`."""
        problem = inputs.problem
        grid = Grid.from_domain(inputs.problem.domain, initial.shape[2:])
        evaluate = inputs.evaluator(grid.shape)
        fixed = [np.asarray(evaluate(part), dtype=float) for part in _constant_parts(self, problem)]
        with jax.enable_x64(True):
            arrays = grid.to_spectrum(initial), linear_symbol(inputs, grid.shape), fixed
            spectra, *constants = jax.device_put(arrays)
        for segment in segments:
            with jax.enable_x64(True):
                span = float(segment.start), float(segment.stop), int(segment.steps)
                spectra, snapshot, lost_at = _advance(
                    self, problem, grid, spectra, *constants, *span
                )
            yield SegmentResult(np.asarray(snapshot), np.asarray(lost_at), segment.steps)


def _constant_parts(scheme: ModalScheme, problem: Problem) -> list[Expr]:
    """Return the largest parts of the equations that no step changes, to be evaluated once."""
    changing = {"t", *problem.fields}

    def within(expression: Expr) -> Iterator[Expr]:
        if not names_in(expression) & changing:
            if not expression.is_number:
                yield expression
            if isinstance(expression, Derivative | FracLaplace):
                yield from within(expression.args[0])  # its spectrum is made from this one's
        elif isinstance(expression, FracLaplace) or quantities(expression) != {expression}:
            quotient, others = split_quotient(expression)
            undivided = quotient is None or quotient == expression
            for part in expression.args if undivided else (quotient, others):
                yield from within(part)

    return list(dict.fromkeys(part for e in scheme.expressions(problem) for part in within(e)))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _advance(
    scheme: ModalScheme,
    problem: Problem,
    grid: Grid,
    spectra: Array,
    symbol: Array,
    fixed: list[Array],
    start: Array,
    stop: Array,
    count: Array,
) -> tuple[Array, Array, Array]:
    """Return the spectra and the values at `stop`, and when each input stopped being finite."""
    parts = dict(zip(map(key_of, _constant_parts(scheme, problem)), fixed, strict=True))
    dt = (stop - start) / count
    step = scheme.make_step(ModalDynamics(problem, grid, symbol, parts, start, stop), dt)

    def one_step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        spectra, lost_at = state
        spectra = step(spectra, start + index * dt)
        means = spectra.reshape(*spectra.shape[:2], -1)[..., 0]  # an FFT spreads any NaN to these
        finite = jnp.isfinite(means).all(axis=1)
        return spectra, jnp.where(finite, lost_at, jnp.minimum(lost_at, start + index * dt))

    spectra, lost_at = jax.lax.fori_loop(
        0, count, one_step, (spectra, jnp.full(len(spectra), jnp.inf))
    )
    snapshot = grid.to_values(spectra, jnp)
    bounded = (jnp.abs(snapshot) < 1e150).reshape(len(snapshot), -1).all(axis=1)
    return spectra, snapshot, jnp.where(bounded, lost_at, jnp.minimum(lost_at, stop))
