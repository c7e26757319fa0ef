"""Telling whether an input is like the family that a network was trained on."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kacflow.model.operator import Operator
from kacflow.solvers.survey import Survey
from kacflow.space.base import Space
from kacflow.space.grid import Shape, largest
from kacflow.space.history import History
from kacflow.space.inputs import Inputs
from kacflow.space.modes import leading_modes

_SLACK = 1e-3  # of a channel's size; the stated error covers departures smaller than this
_LEADING_MODES = 32


@dataclass(frozen=True, eq=False)
class Seen:
    """A batch as the model's grid holds it."""

    space: Space
    channels: np.ndarray  # (N, channels, *grid), in physical units
    numbers: np.ndarray
    encoded: np.ndarray  # the channels, in numbers of order one
    lost: np.ndarray  # (N,): the encoded size of what the grid cannot hold
    histories: np.ndarray  # (N, histories, knots), encoded
    lost_in_time: np.ndarray  # (N,): the encoded size of what those knots cannot hold
    unseen: np.ndarray  # (N,): that of what it holds, and the network's basis does not

    @classmethod
    def by(cls, operator: Operator, inputs: Inputs) -> "Seen":
        shape, space, lost = operator.shape, inputs.space, np.zeros(inputs.count)
        channels = inputs.channels(shape)
        from_expression = not set(inputs.channel_names) <= set(inputs.values)
        finest = largest(inputs.shape, space.oversampled(shape) if from_expression else shape)
        if finest != shape:
            gaps = space.distance(inputs.channels(finest), channels)
            lost = np.linalg.norm(gaps / np.array(operator.scales.sizes), axis=1)
        encoded = operator.scales.encode(channels, space.dimensions)
        scales, lost_in_time = operator.scales, np.zeros(inputs.count)
        numbers = scales.numbers_of(inputs)
        at_knots = numbers[:, len(scales.numbers) :].reshape(
            inputs.count, len(scales.histories), scales.knots
        )
        for index, (scale, history) in enumerate(
            zip(scales.histories, inputs.histories.values(), strict=True)
        ):
            within = (scales.start <= history.times) & (
                history.times <= scales.start + scales.duration
            )
            gaps = (
                History(scales.knot_times, at_knots[:, index]).at(history.times[within])
                - history.values[:, within]
            )
            lost_in_time = np.hypot(
                lost_in_time, np.sqrt(np.sum(gaps**2, axis=1) / max(within.sum(), 1)) / scale.spread
            )
        histories = scales.encode_numbers(numbers)[:, len(scales.numbers) :].reshape(at_knots.shape)
        return cls(
            space,
            channels,
            numbers,
            encoded,
            lost,
            histories,
            lost_in_time,
            operator.core.unseen(encoded),
        )

    @cached_property
    def amplitudes(self) -> np.ndarray:
        """(N, channels), encoded."""
        return self.space.spread(self.encoded)

    @cached_property
    def sketch(self) -> np.ndarray:
        return self.space.sketch(self.encoded)


@dataclass(frozen=True, eq=False)
class Novelty:
    """Bounds on an input's traits: those of many draws, with a margin."""

    centre: np.ndarray
    whitening: np.ndarray  # from a coarse copy of the input to its leading modes, standardised
    bounds: dict[str, tuple[np.ndarray, np.ndarray]]

    @classmethod
    def fit(cls, survey: Survey, operator: Operator, rng: np.random.Generator) -> "Novelty":
        problem, shape = survey.problem, survey.shape
        batch = max(1, 2**17 // math.prod(shape))
        count = int(np.clip(2**21 // math.prod(shape), 192, 4096))

        def drawn(count: int, on: Shape) -> list[Seen]:
            sizes = [min(batch, count)] * math.ceil(count / batch)
            return [Seen.by(operator, Inputs.draw(problem, on, size, rng)) for size in sizes]

        members = drawn(count, shape)
        coarse = np.concatenate([seen.sketch for seen in members])
        centre = coarse.mean(axis=0)
        modes, sizes = leading_modes(coarse[::2] - centre, _LEADING_MODES)
        floor = _SLACK * math.sqrt(coarse.shape[1])
        unbounded = cls(centre, modes.T / np.maximum(sizes, floor), {})
        parts = [unbounded._traits(seen) for seen in members]
        traits = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        # Users may have the same family on a finer grid, with detail that ours drops.
        detailed = drawn(max(16, count // 32), survey.space.oversampled(shape))
        traits["finest detail"] = np.concatenate([seen.lost for seen in detailed])
        bounds = {name: _bounds(name, values) for name, values in traits.items()}
        return replace(unbounded, bounds=bounds)

    def distance(self, seen: Seen) -> np.ndarray:
        """(N,): from the family's centre, in standard deviations of its leading modes."""
        return np.asarray(np.linalg.norm(self._standardised(seen), axis=1))

    def _standardised(self, seen: Seen) -> np.ndarray:
        return np.asarray((seen.sketch - self.centre) @ self.whitening)

    def rarity(self, seen: Seen) -> np.ndarray:
        """(N, 4): measures that grow towards the family's edge.

        They are the distance, the most along any one mode, the largest size of a history, and
        how small the input is.
        """
        modes = np.abs(self._standardised(seen))
        in_time = np.abs(seen.histories).max(axis=(1, 2), initial=0)
        small = -np.log(np.linalg.norm(seen.amplitudes, axis=1) + _SLACK) / 2
        return np.column_stack([np.linalg.norm(modes, axis=1), modes.max(axis=1), in_time, small])

    def objections(self, seen: Seen) -> dict[str, np.ndarray]:
        """For each trait, which inputs are unlike the family in it."""
        result: dict[str, Any] = {}
        for name, values in self._traits(seen).items():
            low, high = self.bounds[name]
            result[name] = ~((values >= low) & (values <= high)).reshape(len(values), -1).all(
                axis=1
            )
        return result

    def _traits(self, seen: Seen) -> dict[str, np.ndarray]:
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
                "detail in time": np.hypot(sizes[2], seen.lost_in_time[:, None]),
            }
        return histories | {
            "mean": seen.space.mean(seen.encoded),
            "amplitude": seen.amplitudes,
            "spectrum": seen.space.bands(seen.encoded),
            "finest detail": seen.lost,
            "shape": self.distance(seen),
            "modes": seen.unseen,
        }


def _bounds(name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    least, middle, most = np.quantile(values, [0, 0.5, 1], axis=0)
    low, high = least - (middle - least) / 2, most + (most - middle) / 2
    if name == "amplitude":
        low = least / 2
    elif name != "mean":  # another grid may drop detail, or alias it into a band
        low = np.zeros_like(low)
        high = high if name in ("shape", "size in time") else 2.5 * most
    return np.asarray(low - _SLACK), np.asarray(high + _SLACK)
