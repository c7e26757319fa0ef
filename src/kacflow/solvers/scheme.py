"""What a classical solver on a periodic grid is, and what it is given to step with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from sympy import Expr

from kacflow.problem.problem import Problem
from kacflow.space.evaluate import Evaluator
from kacflow.space.grid import Grid

Step = Callable[[Array, Array], Array]  # spectra (N, fields, *modes) and the time, to spectra


@dataclass(frozen=True)
class Dynamics:
    """A batch's equations on a grid, between two times."""

    problem: Problem
    grid: Grid
    symbol: Array  # (N or 1, fields, *modes): the linear terms' rate for each mode
    fixed: dict[str | Expr, Any]  # whatever depends on neither time nor the fields
    start: Array
    stop: Array

    def at(self, time: Array, spectra: Array) -> Evaluator:
        # A source that switches at either end must be read from the inside.
        margin = 1e-9 * (self.stop - self.start)
        inside = jnp.clip(time, self.start + margin, self.stop - margin)
        fields = {name: spectra[:, index] for index, name in enumerate(self.problem.fields)}
        return Evaluator(self.grid, self.fixed | {"t": inside}, fields, jnp)


@dataclass(frozen=True)
class Scheme:
    """A time step, with what the shared marching and refining need to know of it."""

    name: str
    order: int
    expressions: Callable[[Problem], list[Expr]]  # what it evaluates; refuses what it cannot solve
    stepper: Callable[[Dynamics, Array], Step]
    operations: Callable[[Problem], float]  # for a point and a step, in units of one real FFT
