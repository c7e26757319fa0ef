"""A family's free inputs as one finite vector, over which a study searches or samples.

A number is one entry. A function is the weights of its modes: a `sines` family's own, or else the
Karhunen-Loève modes of samples. Under the family, each entry is uniform from -1 to 1 or standard
normal, and independent of the others. For a family of examples that is the nearest Gaussian.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

from kacflow.api.arguments import in_users_order
from kacflow.api.model import Model
from kacflow.defaults import coordinates as defaults
from kacflow.defaults.spaces import NORMAL_CUTOFF
from kacflow.errors import InputError, suggest
from kacflow.inputs.random_fields import sample_input, sample_time_series, sine_basis
from kacflow.numerics.pod import pod_modes, truncation_errors
from kacflow.problem.families import Normal, SineSeries, Uniform
from kacflow.problem.forms.lowering import lowered
from kacflow.problem.problem import Problem
from kacflow.spaces.distributions import loc_and_scale


@dataclass(frozen=True, eq=False)
class FreeInput:
    """One input as `centre + entries @ modes`, or as the exponential of that if `logarithmic`.

    Attributes:
        indices: Its entries in the vector.
        centre: Its mean, with the shape in which the model takes it: () for a number.
        modes: (entries, *shape).
        is_bounded: Whether its entries are uniform from -1 to 1. If not, they are standard normal.
        logarithmic: Whether the sum is the input's logarithm.
        remainder: The standard deviation of what the modes leave out, at each node.
    """

    indices: slice
    centre: np.ndarray
    modes: np.ndarray
    is_bounded: bool
    logarithmic: bool = False
    remainder: np.ndarray | float = 0.0

    def value(self, vector: Any, xp: Any = np) -> Any:
        """Map whole vectors (..., size) to this input, (..., *shape), in physical units."""
        total = self.centre + xp.tensordot(vector[..., self.indices], self.modes, 1)
        return xp.exp(total) if self.logarithmic else total


@dataclass(frozen=True, eq=False)
class InputCoordinates:
    """The maps from a vector to a model's inputs. The vector 0 is the family's centre.

    Attributes:
        model: The trained operator.
        free: The inputs that the vector describes, by name, in the problem's order.
        fixed: The others, as the model takes them.
    """

    model: Model
    free: dict[str, FreeInput]
    fixed: dict[str, np.ndarray]

    @classmethod
    def of(cls, model: Model, fixed: Mapping[str, Any] | None = None) -> "InputCoordinates":
        """Describe every input that is not `fixed`.

        A fixed function is a constant, or its values on `model.coordinates`.

        Raises:
            InputError: If a fixed name is not an input, or its value has the wrong shape.
        """
        problem, fixed = lowered(model.problem), fixed or {}
        shapes = model._input_shapes
        for name in (name for name in fixed if name not in shapes):
            raise InputError(f"'{name}' is not a random input. {suggest(name, shapes)}")
        free, size = {}, 0
        for name in (name for name in shapes if name not in fixed):
            free[name] = _free_input(model, problem, name, shapes[name], size)
            size = free[name].indices.stop
        return cls(model, free, {n: _fixed_value(n, v, shapes[n]) for n, v in fixed.items()})

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(len(each.modes) for each in self.free.values())

    @property
    def numbers(self) -> tuple[str, ...]:
        """The names of the free inputs that are one number."""
        return tuple(name for name, each in self.free.items() if not each.centre.ndim)

    @cached_property
    def is_bounded(self) -> np.ndarray:
        """(size,): whether each entry is uniform from -1 to 1, and not standard normal."""
        return np.array([each.is_bounded for each in self.free.values() for _ in each.modes], bool)

    @property
    def bounds(self) -> np.ndarray:
        """(2, size): the lowest and highest entries that count as within the family."""
        return np.outer([-1, 1], np.where(self.is_bounded, 1, NORMAL_CUTOFF))

    def from_normal(self, normal: Any, xp: Any = jnp) -> Any:
        """Map standard normal vectors (..., size) smoothly to vectors of the family."""
        erf = scipy.special.erf if xp is np else jax.scipy.special.erf
        return xp.where(self.is_bounded, erf(normal / math.sqrt(2)), normal)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return (count, size): vectors of the family."""
        return np.asarray(self.from_normal(rng.standard_normal((count, self.size)), np))

    def inputs(self, vector: Any, xp: Any = jnp) -> dict[str, Any]:
        """Map a vector (size,) to the first argument of `model(inputs, t)`. It is a pure function.

        A batch (N, size) gives each free input a leading axis.
        """
        return {name: each.value(vector, xp) for name, each in self.free.items()} | self.fixed

    def arrays(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        """Map vectors (N, size) to what `model.predict` takes, with the functions' coordinates."""
        vectors = np.atleast_2d(vectors)
        arrays = {name: each.value(vectors) for name, each in self.free.items()}
        arrays |= {n: np.broadcast_to(v, (len(vectors), *v.shape)) for n, v in self.fixed.items()}
        return {a: line for name in arrays for a, line in self.nodes(name).items()} | arrays

    def nodes(self, name: str) -> dict[str, np.ndarray]:
        """Return where an input's values lie: a grid's lines, a mesh's nodes, or times."""
        problem, lines = lowered(self.model.problem), self.model.coordinates
        axes = problem.random[name].axes
        if axes not in ((), ("t",)) and len(self.model.operator.shape) < len(problem.domain.axes):
            axes = problem.domain.axes
        return {user: lines[user] for user in map(problem.domain.names.name_of, axes)}


def _fixed_value(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(value, float)
    if array.shape not in ((), shape):
        needed = f"a number, or {shape} values on model.coordinates" if shape else "one number"
        raise InputError(f"'{name}' has shape {array.shape}, and must be {needed}.")
    return np.broadcast_to(array, shape)


def _free_input(
    model: Model, problem: Problem, name: str, shape: tuple[int, ...], first: int
) -> FreeInput:
    family = problem.random[name].family
    if isinstance(family, Uniform | Normal):
        centre, scale = loc_and_scale(family)
        kind = isinstance(family, Uniform), family.logarithmic
        return FreeInput(slice(first, first + 1), np.array(centre), np.array([scale]), *kind)
    if isinstance(family, SineSeries):
        halves = _sine_modes(model, problem, name, family.modes, shape) / 2
        return FreeInput(slice(first, first + len(halves)), halves.sum(axis=0), halves, True)
    # The samples are the same in every call. A first few show how many the modes need.
    rng, nodes = np.random.default_rng(0), math.prod(shape)
    samples = _samples(model, problem, name, shape, defaults.FIRST_SAMPLES, rng)
    most = defaults.MAX_SAMPLES if nodes <= defaults.MANY_NODES else defaults.MANY_NODES
    count = min(most, defaults.MAX_SAMPLED_VALUES // nodes)
    if name not in problem.time_inputs:  # whose samples cost next to nothing
        count = min(count, defaults.SAMPLES_PER_MODE * len(_karhunen_loeve(samples)[1]))
    if (more := count - len(samples)) > 0:
        samples = np.concatenate([samples, _samples(model, problem, name, shape, more, rng)])
    mean, modes, left = _karhunen_loeve(samples)
    return FreeInput(slice(first, first + len(modes)), mean, modes, False, remainder=left)


def _karhunen_loeve(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean of samples (N, *shape), their scaled modes, and the deviation left out."""
    mean = samples.mean(axis=0)
    deviations = (samples - mean).reshape(len(samples), -1)
    directions, sizes = pod_modes(deviations, defaults.MAX_MODES)
    errors = truncation_errors(deviations, directions)
    count = min(len(sizes), 1 + np.sum(errors > defaults.MODES_RTOL * np.linalg.norm(sizes)))
    modes = directions[:count] * sizes[:count, None]
    left = np.sqrt(np.maximum(np.mean(deviations**2, axis=0) - np.sum(modes**2, axis=0), 0))
    return mean, modes.reshape(-1, *mean.shape), left.reshape(mean.shape)


def _sine_modes(
    model: Model, problem: Problem, name: str, count: int, shape: tuple[int, ...]
) -> np.ndarray:
    if name in problem.time_inputs:  # in the user's time, which runs evenly over the span
        return np.sin(2 * np.pi * np.outer(1 + np.arange(count), np.linspace(0, 1, shape[0])))
    return _as_taken(sine_basis(problem, name, model.operator.shape), problem, name, shape)


def _samples(
    model: Model,
    problem: Problem,
    name: str,
    shape: tuple[int, ...],
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (count, *shape): samples of a random function, as the model takes them."""
    if name in problem.time_inputs:
        series, scales = sample_time_series(problem, name, count, rng), model.operator.scales
        values = series.on(scales.knot_times, scales.history_degree)
        return np.asarray(in_users_order(values, problem.domain))
    values = sample_input(problem, name, model.operator.shape, count, rng)
    return np.asarray(_as_taken(values, problem, name, shape))


def _as_taken(values: np.ndarray, problem: Problem, name: str, shape: tuple[int, ...]) -> Any:
    """Drop the axes of a grid along which functions (N, ...) do not vary."""
    axes, varied = problem.domain.axes, problem.random[name].axes
    if values.ndim > len(axes):
        values = values[:, *(slice(None) if axis in varied else 0 for axis in axes)]
    return values.reshape(-1, *shape)
