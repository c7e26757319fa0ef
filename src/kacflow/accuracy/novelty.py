"""Telling whether an input is like the family that a network was trained on."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kacflow.model.operator import Operator
from kacflow.problem.families import Normal, Uniform
from kacflow.solvers.survey import Survey
from kacflow.space import fourier
from kacflow.space.draws import extremes
from kacflow.space.grid import Shape, largest, mode_numbers
from kacflow.space.inputs import Inputs, oversampled
from kacflow.space.measures import spread
from kacflow.space.modes import leading_modes

_SLACK = 1e-3  # of a channel's size; the stated error covers departures smaller than this
_LEADING_MODES = 32


@dataclass(frozen=True, eq=False)
class Seen:
    """A batch as the model's grid holds it."""

    channels: np.ndarray  # (N, channels, *grid), in physical units
    numbers: np.ndarray
    encoded: np.ndarray  # the channels, in numbers of order one
    lost: np.ndarray  # (N,): the encoded size of what the grid cannot hold
    unseen: np.ndarray  # (N,): that of what it holds, and the network's basis does not

    @classmethod
    def by(cls, operator: Operator, inputs: Inputs) -> "Seen":
        shape, dimensions = operator.shape, len(operator.shape)
        from_expression = not set(inputs.channel_names) <= set(inputs.values)
        whole = inputs.channels(
            largest(inputs.shape, oversampled(shape) if from_expression else shape)
        )
        channels = fourier.resize(whole, shape)
        lost = fourier.distance(whole, channels, dimensions) / np.array(operator.scales.sizes)
        encoded = operator.scales.encode(channels, dimensions)
        unseen = operator.core.unseen(encoded)
        return cls(channels, inputs.numbers(), encoded, np.linalg.norm(lost, axis=1), unseen)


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
        coarse = np.concatenate([_coarse(seen.encoded) for seen in members])
        centre = coarse.mean(axis=0)
        modes, sizes = leading_modes(coarse[::2] - centre, _LEADING_MODES)
        floor = _SLACK * math.sqrt(coarse.shape[1])
        unbounded = cls(centre, modes.T / np.maximum(sizes, floor), {})
        parts = [unbounded._traits(seen) for seen in members]
        traits = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        # Users may have the same family on a finer grid, with detail that ours drops.
        detailed = drawn(max(16, count // 32), oversampled(shape))
        traits["finest detail"] = np.concatenate([seen.lost for seen in detailed])
        bounds = {name: _bounds(name, values) for name, values in traits.items()}
        families = [problem.random[name].family for name in problem.numbers]
        ends = np.array([extremes(f) for f in families if isinstance(f, Uniform | Normal)]).reshape(
            -1, 2
        )
        rounding = 1e-6 * np.abs(ends)
        bounds["parameters"] = (ends[:, 0] - rounding[:, 0], ends[:, 1] + rounding[:, 1])
        return replace(unbounded, bounds=bounds)

    def distance(self, seen: Seen) -> np.ndarray:
        """(N,): from the family's centre, in standard deviations of its leading modes."""
        standardised = (_coarse(seen.encoded) - self.centre) @ self.whitening
        return np.asarray(np.linalg.norm(standardised, axis=1))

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
        dimensions = seen.encoded.ndim - 2
        return {
            "parameters": seen.numbers,
            "mean": seen.encoded.mean(axis=tuple(range(-dimensions, 0))),
            "amplitude": spread(seen.encoded, dimensions),
            "spectrum": _octaves(seen.encoded),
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
        low, high = np.zeros_like(low), high if name == "shape" else 2.5 * most
    return np.asarray(low - _SLACK), np.asarray(high + _SLACK)


def _coarse(encoded: np.ndarray) -> np.ndarray:
    most = {1: 256, 2: 16, 3: 8}[encoded.ndim - 2]
    shape = tuple(min(size, most) for size in encoded.shape[2:])
    return fourier.resize(encoded, shape).reshape(len(encoded), -1)


def _octaves(encoded: np.ndarray) -> np.ndarray:
    """(N, channels, octaves): the root mean square in each octave of mode numbers."""
    shape = encoded.shape[2:]
    power = np.abs(np.fft.rfftn(encoded, axes=range(2, encoded.ndim), norm="forward")) ** 2
    radius = np.sqrt(sum(mode**2 for mode in mode_numbers(shape))).ravel()
    octave = np.floor(np.log2(np.maximum(radius, 0.5)))
    members = (octave[:, None] == np.arange(octave.max() + 1)).astype(float)
    return np.asarray(np.sqrt(2 * power.reshape(*encoded.shape[:2], -1) @ members))
