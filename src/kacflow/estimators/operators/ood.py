"""Telling whether an input is like the family that a network was trained on."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kacflow.data.pilot import PilotStudy
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.models.operator import Operator
from kacflow.numerics.pod import pod_modes
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape, max_shape

_TOLERANCE = 1e-3  # of a channel's size; the stated error covers departures smaller than this
_LEADING_MODES = 32


@dataclass(frozen=True, eq=False)
class EncodedInputs:
    """A batch as the model's grid holds it."""

    discretisation: Discretisation
    channels: np.ndarray  # (N, channels, *grid), in physical units
    numbers: np.ndarray
    encoded: np.ndarray  # the channels, in numbers of order one
    truncation_error: np.ndarray  # (N,): the encoded size of what the grid cannot hold
    histories: np.ndarray  # (N, histories, knots), encoded
    history_error: np.ndarray  # (N,): the encoded size of what those knots cannot hold
    projection_error: np.ndarray  # (N,): that of what it holds, and the network's basis does not

    @classmethod
    def from_inputs(cls, operator: Operator, inputs: Inputs) -> "EncodedInputs":
        shape, discretisation, lost = operator.shape, inputs.discretisation, np.zeros(inputs.count)
        channels = inputs.channels(shape)
        from_expression = not set(inputs.channel_names) <= set(inputs.values)
        finest = max_shape(
            inputs.shape, discretisation.oversampled_shape(shape) if from_expression else shape
        )
        if finest != shape:
            fine = Field(Space(discretisation, finest), inputs.channels(finest))
            gaps = fine.distance(Field(Space(discretisation, shape), channels))
            lost = np.linalg.norm(gaps / np.array(operator.scales.magnitudes), axis=1)
        encoded = operator.scales.encode(channels, discretisation.ndim)
        scales, lost_in_time = operator.scales, np.zeros(inputs.count)
        numbers = scales.parameter_matrix(inputs)
        at_knots = numbers[:, len(scales.parameters) :].reshape(
            inputs.count, len(scales.histories), scales.num_knots
        )
        for index, (scale, history) in enumerate(
            zip(scales.histories, inputs.histories.values(), strict=True)
        ):
            within = (scales.start_time <= history.times) & (
                history.times <= scales.start_time + scales.duration
            )
            gaps = (
                TimeSeries(scales.knot_times, at_knots[:, index]).at(history.times[within])
                - history.values[:, within]
            )
            lost_in_time = np.hypot(
                lost_in_time, np.sqrt(np.sum(gaps**2, axis=1) / max(within.sum(), 1)) / scale.scale
            )
        histories = scales.encode_parameters(numbers)[:, len(scales.parameters) :].reshape(
            at_knots.shape
        )
        return cls(
            discretisation,
            channels,
            numbers,
            encoded,
            lost,
            histories,
            lost_in_time,
            operator.backbone.projection_error(encoded),
        )

    @cached_property
    def amplitudes(self) -> np.ndarray:
        """(N, channels), encoded."""
        return Field.from_array(self.discretisation, self.encoded).std()

    def sketch(self, nodes: tuple[int, ...]) -> np.ndarray:
        """(N, few): a small linear copy of the encoded channels, for comparing with others."""
        return self.discretisation.sketch(self.encoded, nodes)


@dataclass(frozen=True, eq=False)
class OODDetector:
    """Bounds on an input's traits: those of many draws, with a margin."""

    mean: np.ndarray
    whitening: np.ndarray  # from a coarse copy of the input to its leading modes, standardised
    bounds: dict[str, tuple[np.ndarray, np.ndarray]]
    sketch_nodes: tuple[int, ...]  # at which inputs on finite elements are compared

    @classmethod
    def fit(cls, survey: PilotStudy, operator: Operator, rng: np.random.Generator) -> "OODDetector":
        problem, shape = survey.problem, survey.shape
        batch = max(1, 2**17 // math.prod(shape))
        count = int(np.clip(2**21 // math.prod(shape), 192, 4096))

        def drawn(count: int, on: Shape) -> list[EncodedInputs]:
            sizes = [min(batch, count)] * math.ceil(count / batch)
            return [
                EncodedInputs.from_inputs(operator, Inputs.sample(problem, on, size, rng))
                for size in sizes
            ]

        members = drawn(count, shape)
        nodes = survey.discretisation.sketch_nodes(shape)
        coarse = np.concatenate([seen.sketch(nodes) for seen in members])
        centre = coarse.mean(axis=0)
        modes, sizes = pod_modes(coarse[::2] - centre, _LEADING_MODES)
        floor = _TOLERANCE * math.sqrt(coarse.shape[1])
        unbounded = cls(centre, modes.T / np.maximum(sizes, floor), {}, nodes)
        parts = [unbounded._statistics(seen) for seen in members]
        traits = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        # Users may have the same family on a finer grid, with detail that ours drops.
        detailed = drawn(max(16, count // 32), survey.discretisation.oversampled_shape(shape))
        traits["finest detail"] = np.concatenate([seen.truncation_error for seen in detailed])
        bounds = {name: _bounds(name, values) for name, values in traits.items()}
        return replace(unbounded, bounds=bounds)

    def mahalanobis_distance(self, seen: EncodedInputs) -> np.ndarray:
        """(N,): from the family's centre, in standard deviations of its leading modes."""
        return np.asarray(np.linalg.norm(self._whiten(seen), axis=1))

    def _whiten(self, seen: EncodedInputs) -> np.ndarray:
        return np.asarray((seen.sketch(self.sketch_nodes) - self.mean) @ self.whitening)

    def tail_scores(self, seen: EncodedInputs) -> np.ndarray:
        """(N, 4): measures that grow towards the family's edge.

        They are the distance, the most along any one mode, the largest size of a history, and
        how small the input is.
        """
        modes = np.abs(self._whiten(seen))
        in_time = np.abs(seen.histories).max(axis=(1, 2), initial=0)
        small = -np.log(np.linalg.norm(seen.amplitudes, axis=1) + _TOLERANCE) / 2
        return np.column_stack([np.linalg.norm(modes, axis=1), modes.max(axis=1), in_time, small])

    def violations(self, seen: EncodedInputs) -> dict[str, np.ndarray]:
        """For each trait, which inputs are unlike the family in it."""
        result: dict[str, Any] = {}
        for name, values in self._statistics(seen).items():
            low, high = self.bounds[name]
            result[name] = ~((values >= low) & (values <= high)).reshape(len(values), -1).all(
                axis=1
            )
        return result

    def _statistics(self, seen: EncodedInputs) -> dict[str, np.ndarray]:
        histories = {}
        if seen.histories.size:
            bends = np.diff(seen.histories, 2, axis=-1)
            sizes = (
                np.abs(seen.histories).max(axis=-1),
                seen.histories.std(axis=-1),
                np.sqrt(np.mean(bends**2, axis=-1)),
            )
            histories = {
                "size in time": np.hstack(sizes[:2]),
                "detail in time": np.hypot(sizes[2], seen.history_error[:, None]),
            }
        return histories | {
            "mean": Field.from_array(seen.discretisation, seen.encoded).mean(),
            "amplitude": seen.amplitudes,
            "spectrum": seen.discretisation.band_rms(seen.encoded),
            "finest detail": seen.truncation_error,
            "shape": self.mahalanobis_distance(seen),
            "modes": seen.projection_error,
        }


def _bounds(name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    least, middle, most = np.quantile(values, [0, 0.5, 1], axis=0)
    low, high = least - (middle - least) / 2, most + (most - middle) / 2
    if name == "amplitude":
        low = least / 2
    elif name != "mean":  # another grid may drop detail, or alias it into a band
        low = np.zeros_like(low)
        high = high if name in ("shape", "size in time") else 2.5 * most
    return np.asarray(low - _TOLERANCE), np.asarray(high + _TOLERANCE)
