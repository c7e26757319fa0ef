"""Detecting inputs that are out of the distribution that a surrogate was trained on.

The detector's statistics are part of the run format: a run stores bounds on each by name. So each
keeps its name and its meaning for good.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from kacflow.data.pilot import PilotStudy
from kacflow.defaults import estimators as defaults
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.models.operator import Operator
from kacflow.models.scales import Scales
from kacflow.numerics.jax_sparse import constant
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.numerics.pod import pod_modes
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.problem import Problem
from kacflow.spaces.choice import discretise
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.norms import rms

_VALUES_PER_BATCH = 2**17


def has_fixed_channels(problem: Problem) -> bool:
    """Return whether every input has the same initial fields, and none is a function of place."""
    initial = set().union(*map(names_in, problem.initial.values()))
    return not (problem.coefficients or initial & set(problem.random))


def shares_channels(operator: Operator, problem: Problem) -> bool:
    """Return whether one row of channels serves the operator for every input."""
    return has_fixed_channels(problem) or not operator.backbone.reads_channels


@dataclass(frozen=True, eq=False)
class EncodedChannels:
    """Inputs' channels on an operator's nodes, with their statistics.

    The leading axis is that of the N inputs, or has length 1 if they all have the same channels.
    """

    values: np.ndarray  # (rows, channels, *grid), in physical units
    encoded: Field  # the same, scaled to be of order one
    truncation_error: np.ndarray  # (rows,), encoded: what the model's grid cannot hold

    @classmethod
    def from_inputs(cls, inputs: Inputs, scales: Scales, shape: Shape) -> "EncodedChannels":
        """Transfer the inputs' channels to the nodes of this level, and encode them."""
        discretisation, values = inputs.discretisation, inputs.channels(shape)
        encoded = Field(Space(discretisation, shape), scales.encode(values, discretisation.ndim))
        return cls(values, encoded, _truncation_error(inputs, scales, shape, values))

    @cached_property
    def means(self) -> np.ndarray:
        """The mean of each encoded channel over space, (rows, channels)."""
        return self.encoded.mean()

    @cached_property
    def amplitudes(self) -> np.ndarray:
        """The standard deviation of each encoded channel over space, (rows, channels)."""
        return self.encoded.std()

    @cached_property
    def spectrum(self) -> np.ndarray:
        """The size of each encoded channel at a few length scales, (rows, channels, bands)."""
        return self.encoded.discretisation.band_rms(self.encoded.coefficients)


@lru_cache(maxsize=4)
def _shared_channels(problem: Problem, scales: Scales, shape: Shape) -> EncodedChannels:
    if has_fixed_channels(problem):
        return EncodedChannels.from_inputs(Inputs(problem, 1, {}), scales, shape)
    # The initial fields follow from numbers, which the operator reads and the ranges test.
    zero = Field(Space(discretise(problem), shape), np.zeros((1, scales.num_fields, *shape)))
    return EncodedChannels(scales.decode(zero.coefficients, len(shape)), zero, np.zeros(1))


def channels_of(operator: Operator, inputs: Inputs) -> np.ndarray:
    """Return the channels (N, channels, *shape): a view of one row, if all inputs share it."""
    if not shares_channels(operator, inputs.problem):
        return inputs.channels(operator.shape)
    row = _shared_channels(inputs.problem, operator.scales, operator.shape).values
    return np.broadcast_to(row, (inputs.count, *row.shape[1:]))


@dataclass(frozen=True, eq=False)
class EncodedInputs:
    """A batch of inputs as the network takes it, and the sizes of what is lost on the way.

    Encoded values are scaled to be of order one. The errors are encoded root mean squares. What
    describes the channels has one row, if all the inputs have the same.
    """

    functions: EncodedChannels
    numbers: np.ndarray  # (N, parameters + histories·knots), in physical units
    histories: np.ndarray  # (N, histories, knots), encoded
    history_error: np.ndarray  # (N,): what those knots cannot hold
    projection_error: np.ndarray  # (rows,): what the grid holds, and the network's basis does not

    @classmethod
    def from_inputs(cls, operator: Operator, inputs: Inputs) -> "EncodedInputs":
        """Transfer the inputs to the operator's grid and knots, and encode them."""
        scales, problem = operator.scales, inputs.problem
        if shares_channels(operator, problem):
            functions = _shared_channels(problem, scales, operator.shape)
        else:
            functions = EncodedChannels.from_inputs(inputs, scales, operator.shape)
        numbers = scales.parameter_matrix(inputs)
        shape = (inputs.count, len(scales.histories), scales.num_knots)
        at_knots = numbers[:, len(scales.parameters) :].reshape(shape)
        each = [scale.encode(at_knots[:, i, None]) for i, scale in enumerate(scales.histories)]
        return cls(
            functions=functions,
            numbers=numbers,
            histories=namespace_of(*each).hstack(each) if each else np.empty(shape),
            history_error=_history_error(scales, inputs, at_knots),
            projection_error=operator.backbone.projection_error(functions.encoded.coefficients),
        )

    @property
    def count(self) -> int:
        """N."""
        return len(self.numbers)

    @property
    def channels(self) -> np.ndarray:
        """The channels (N, channels, *grid), in physical units. It may be a view of one row."""
        return self.for_each(self.functions.values)

    @property
    def truncation_error(self) -> np.ndarray:
        """What the model's grid cannot hold of the channels, (rows,)."""
        return self.functions.truncation_error

    @property
    def amplitude(self) -> np.ndarray:
        """The norm of the channels' amplitudes, (rows,)."""
        return _norms(self.functions.amplitudes)

    def for_each(self, rows: np.ndarray) -> np.ndarray:
        """Return an array (rows, ...) as (N, ...), without copying it."""
        return as_array(namespace_of(rows).broadcast_to(rows, (self.count, *rows.shape[1:])))

    def sketch(self, nodes: tuple[int, ...]) -> np.ndarray:
        """Return a small linear image of the encoded channels, (rows, few), to compare them by."""
        encoded = self.functions.encoded
        return encoded.discretisation.sketch(encoded.coefficients, nodes)


def _norms(rows: np.ndarray) -> np.ndarray:
    return as_array(namespace_of(rows).linalg.norm(rows, axis=1))


def _truncation_error(
    inputs: Inputs, scales: Scales, shape: Shape, channels: np.ndarray
) -> np.ndarray:
    """Return the encoded distance (N,) from the inputs to `channels`, on the model's grid."""
    problem, discretisation = inputs.problem, inputs.discretisation
    formulas = [problem.initial[name] for name in problem.fields if name not in inputs.values]
    has_expression = any(names_in(formula) & set(problem.domain.axes) for formula in formulas)
    evaluated_on = discretisation.oversampled_shape(shape) if has_expression else shape
    finest = max_shape(inputs.shape, evaluated_on)
    if finest == shape:
        return np.zeros(inputs.count)
    fine = Field(Space(discretisation, finest), inputs.channels(finest))
    gaps = fine.distance(Field(Space(discretisation, shape), channels))
    return _norms(gaps / np.array(scales.magnitudes))


def _history_error(scales: Scales, inputs: Inputs, at_knots: np.ndarray) -> np.ndarray:
    """Return the encoded distance (N,) from the histories to their interpolants at the knots."""
    error = np.zeros(inputs.count)
    start, end = scales.start_time, scales.start_time + scales.duration
    pairs = zip(scales.histories, inputs.histories.values(), strict=True)
    for index, (scale, history) in enumerate(pairs):
        within = (start <= history.times) & (history.times <= end)
        if within.any() and not np.array_equal(history.times, scales.knot_times):
            interpolant = TimeSeries(scales.knot_times, at_knots[:, index])
            gaps = interpolant.at(history.times[within]) - history.values[:, within]
            error = namespace_of(gaps).hypot(error, rms(gaps, axis=1) / scale.scale)
    return error


@dataclass(frozen=True, eq=False)
class OODDetector:
    """Bounds on statistics of an input: their range over many samples, with a margin."""

    mean: np.ndarray  # of the samples' sketches
    whitening: np.ndarray  # from a centred sketch to its standardised leading POD coefficients
    bounds: dict[str, tuple[np.ndarray, np.ndarray]]  # low and high, by the statistic's name
    sketch_nodes: tuple[int, ...]  # at which inputs on finite elements are compared

    @classmethod
    def fit(cls, pilot: PilotStudy, operator: Operator, rng: np.random.Generator) -> "OODDetector":
        """Fit the detector on fresh samples of the problem's inputs. Nothing is solved."""
        shape, is_fixed = pilot.shape, shares_channels(operator, pilot.problem)
        scales = operator.scales
        size = 1 + len(scales.histories) * scales.num_knots if is_fixed else math.prod(shape)
        batch_size = max(1, _VALUES_PER_BATCH // size)
        affordable = defaults.OOD_FIT_VALUES // size
        count = int(np.clip(affordable, defaults.OOD_MIN_SAMPLES, defaults.OOD_MAX_SAMPLES))

        def sample(count: int, level: Shape) -> list[EncodedInputs]:
            sizes = [min(batch_size, count)] * math.ceil(count / batch_size)
            batches = (Inputs.sample(pilot.problem, level, size, rng) for size in sizes)
            return [EncodedInputs.from_inputs(operator, inputs) for inputs in batches]

        samples = sample(count, shape)
        nodes = pilot.discretisation.sketch_nodes(shape)
        sketches = np.concatenate([batch.sketch(nodes) for batch in samples])
        mean = sketches.mean(axis=0)
        # Half the samples give the modes, so the bounds also hold for inputs that had no part.
        modes, stds = pod_modes(sketches[::2] - mean, defaults.OOD_MODES)
        min_std = defaults.OOD_TOLERANCE * math.sqrt(sketches.shape[1])
        unbounded = cls(mean, modes.T / np.maximum(stds, min_std), {}, nodes)

        parts = [unbounded._statistics(batch) for batch in samples]
        statistics = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        # Users may have the same family on a finer grid, with detail that the model's drops.
        if not is_fixed:
            declared = pilot.problem.random.values()
            has_functions = any(set(each.axes) - {"t"} for each in declared)
            level = pilot.discretisation.oversampled_shape(shape) if has_functions else shape
            finer = [batch.functions for batch in sample(max(16, count // 32), level)]
            statistics["finest detail"] = np.concatenate([f.truncation_error for f in finer])
        bounds = {name: _bounds(name, values) for name, values in statistics.items()}
        return replace(unbounded, bounds=bounds)

    def mahalanobis_distance(self, encoded: EncodedInputs) -> np.ndarray:
        """Return each input's distance from the mean, (rows,), in the leading modes' deviations."""
        return _norms(self._whiten(encoded))

    def _whiten(self, encoded: EncodedInputs) -> np.ndarray:
        return as_array((encoded.sketch(self.sketch_nodes) - self.mean) @ self.whitening)

    def tail_scores(self, encoded: EncodedInputs) -> np.ndarray:
        """Return four measures that grow towards the family's edge, (N, 4).

        They are the Mahalanobis distance, the most along any one mode, the largest value of a
        history, and how small the input is. A run stores their quantiles in this order.
        """
        modes = abs(self._whiten(encoded))
        largest_history = abs(encoded.histories).max(axis=(1, 2), initial=0)
        xp = namespace_of(modes, largest_history)
        smallness = -xp.log(encoded.amplitude + defaults.OOD_TOLERANCE) / 2
        scores = xp.broadcast_arrays(_norms(modes), modes.max(axis=1), largest_history, smallness)
        return as_array(xp.stack(scores, axis=1))

    def violations(self, encoded: EncodedInputs) -> dict[str, np.ndarray]:
        """Return which inputs (N,) lie outside the bounds of each statistic, as any NaN does."""
        outside = self.outside(self._statistics(encoded))
        return {name: encoded.for_each(rows) for name, rows in outside.items()}

    def outside(self, statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return which rows of each statistic (rows, ...) lie outside its bounds."""
        result = {}
        for name, values in statistics.items():
            low, high = map(constant, self.bounds[name])
            within = (values >= low) & (values <= high)
            result[name] = as_array(~within.reshape(len(values), -1).all(axis=1))
        return result

    def _statistics(self, encoded: EncodedInputs) -> dict[str, np.ndarray]:
        """Return the statistics (N or rows, ...) by the names that runs store and messages show."""
        return history_statistics(encoded.histories, encoded.history_error) | {
            "mean": encoded.functions.means,
            "amplitude": encoded.functions.amplitudes,
            "spectrum": encoded.functions.spectrum,
            "finest detail": encoded.truncation_error,
            "shape": self.mahalanobis_distance(encoded),
            "modes": encoded.projection_error,
        }


def history_statistics(histories: np.ndarray, history_error: np.ndarray) -> dict[str, np.ndarray]:
    """Return the detector's statistics of any histories, given as `EncodedInputs` has them."""
    if not histories.size:
        return {}
    xp = namespace_of(histories)
    roughness = rms(xp.diff(histories, 2, axis=-1), axis=-1)
    return {
        "size in time": xp.hstack([abs(histories).max(axis=-1), histories.std(axis=-1)]),
        "detail in time": xp.hypot(roughness, history_error[:, None]),
    }


def _bounds(name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the low and high bounds on a statistic, from its values (samples, ...)."""
    least, median, most = np.quantile(values, [0, 0.5, 1], axis=0)
    low = least - defaults.OOD_MARGIN * (median - least)
    high = most + defaults.OOD_MARGIN * (most - median)
    if name == "amplitude":
        low = defaults.OOD_MIN_AMPLITUDE * least
    elif name != "mean":  # another grid may drop detail, or alias it into a band
        low = np.zeros_like(low)
        high = high if name in ("shape", "size in time") else defaults.OOD_DETAIL_FACTOR * most
    return np.asarray(low - defaults.OOD_TOLERANCE), np.asarray(high + defaults.OOD_TOLERANCE)
