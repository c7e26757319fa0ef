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
from sympy import Expr

from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.problem.forms.properties import static_level_sets
from kacflow.problem.language.symbolic import FracLaplace, format_expr, names_in, quantities
from kacflow.problem.problem import Problem
from kacflow.solvers.fourier.stability import check_damped, linear_symbol
from kacflow.solvers.scheme import Scheme, SegmentResult, StepControl, TimeSegment, clip_to_segment
from kacflow.spaces.choice import discretise
from kacflow.spaces.evaluate import SpectralEvaluator, key_of, split_quotient
from kacflow.spaces.grid import Grid, Shape, mode_numbers

StepFunction = Callable[
    [Array, Array], Array
]  # spectra (N, fields, *modes) and the time, to spectra

_FFT_SECONDS = 5e-9  # for a point, on nominal cores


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
        inside = clip_to_segment(time, self.start, self.stop, jnp)
        fields = {name: spectra[:, index] for index, name in enumerate(self.problem.fields)}
        return SpectralEvaluator(self.grid, self.constants | {"t": inside}, fields, jnp)


@dataclass(frozen=True)
class ModalScheme(Scheme):
    name: str
    order: int
    expressions: Callable[[Problem], list[Expr]]  # what it evaluates; refuses what it cannot solve
    make_step: Callable[[ModalDynamics, Array], StepFunction]
    operation_count: Callable[[Problem], float]  # for a point and a step, in units of one real FFT
    compiles = True

    def check(self, problem: Problem) -> None:
        self.expressions(problem)
        if not discretise(problem).is_spectral:
            raise InputError(
                "Its reaction is too stiff for explicit steps, or would amplify the rounding of "
                "Fourier modes ahead of a front."
            )

    def check_inputs(self, inputs: Inputs, shape: Shape) -> None:
        check_damped(inputs)
        evaluate = inputs.with_channels(inputs.channels(shape)).evaluator(shape)
        for expression in self.expressions(inputs.problem):
            for term in expression.as_ordered_terms():
                if not np.isfinite(evaluate(term)).all():
                    raise InputError(
                        f"In the equations, '{format_expr(term)}' is not a finite real number "
                        "everywhere at the initial time."
                    )

    def cost(self, problem: Problem, shape: Shape, legs: list[TimeSegment], sharing: int) -> float:
        transforms = sum(leg.steps for leg in legs) * self.operation_count(problem)
        return _FFT_SECONDS * (transforms + 8 * len(legs) * len(problem.fields)) * math.prod(shape)

    def safety_factor(self, problem: Problem) -> float:
        """A jump that is sampled at points converges slowly, and by fits and starts."""
        return (
            3.0
            if static_level_sets([*problem.terms, *problem.initial.values()], problem.domain.axes)
            else 1.0
        )

    def batch_size(self, problem: Problem, shape: Shape) -> int:
        """As many inputs as stay in a core's cache together."""
        return int(2 ** np.clip(np.floor(np.log2(2**12 / math.prod(shape))), 0, 4))

    def fastest_rate(self, inputs: Inputs, shape: Shape) -> float:
        """How fast the inputs' waves turn. A longer step averages the other terms away."""
        if all(expression == 0 for expression in self.expressions(inputs.problem)):
            return 0.0
        grid, initial = Grid.from_domain(inputs.problem.domain, shape), inputs.initial(shape)
        longest = sum(mode**2 for mode in mode_numbers(shape)) == 1
        power = (
            np.abs(grid.to_spectrum(initial - initial.mean(grid.array_axes, keepdims=True))) ** 2
        )
        power = power + longest * (1e-6 * power.max() or 1)
        turning = np.sum(power * linear_symbol(inputs, shape).imag ** 2, grid.array_axes)
        return float(np.sqrt(np.max(turning / power.sum(grid.array_axes))))

    def advance(
        self,
        inputs: Inputs,
        initial: np.ndarray,
        legs: list[TimeSegment],
        control: StepControl | None,
    ) -> Iterator[SegmentResult]:
        problem = inputs.problem
        grid = Grid.from_domain(inputs.problem.domain, initial.shape[2:])
        evaluate = inputs.evaluator(grid.shape)
        fixed = [np.asarray(evaluate(part), dtype=float) for part in _constant_parts(self, problem)]
        with jax.enable_x64(True):
            arrays = grid.to_spectrum(initial), linear_symbol(inputs, grid.shape), fixed
            spectra, *constants = jax.device_put(arrays)
        for leg in legs:
            with jax.enable_x64(True):
                span = float(leg.start), float(leg.stop), int(leg.steps)
                spectra, frame, lost_at = _advance(self, problem, grid, spectra, *constants, *span)
            yield SegmentResult(np.asarray(frame), np.asarray(lost_at), leg.steps)


def _constant_parts(scheme: ModalScheme, problem: Problem) -> list[Expr]:
    """The largest parts of the equations that no step changes. They are evaluated once."""
    changing = {"t", *problem.fields}

    def within(expression: Expr) -> Iterator[Expr]:
        if not names_in(expression) & changing:
            if not expression.is_number:
                yield expression
        elif isinstance(expression, FracLaplace) or quantities(expression) != {expression}:
            quotient, others = split_quotient(expression)
            whole = quotient is None or quotient == expression
            for part in expression.args if whole else (quotient, others):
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
    """The spectra and the values at `stop`, and when each input was lost."""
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
    frame = grid.to_values(spectra, jnp)
    bounded = (jnp.abs(frame) < 1e150).reshape(len(frame), -1).all(axis=1)
    return spectra, frame, jnp.where(bounded, lost_at, jnp.minimum(lost_at, stop))
