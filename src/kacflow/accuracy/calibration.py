"""An operator's stated error, for each input and time."""

import math
from dataclasses import dataclass

import numpy as np

from kacflow.accuracy.conformal import Bound
from kacflow.accuracy.novelty import Novelty, Seen
from kacflow.accuracy.reference import FEWEST_DRAWS, Comparison, Reference, latent_of
from kacflow.accuracy.sensitivity import Sensitivity
from kacflow.model.operator import Operator
from kacflow.model.readout import Readout
from kacflow.space.given import DOUBT_MARGIN, Given
from kacflow.space.inputs import Inputs
from kacflow.space.measures import profile_at

_ROUNDING = 2e-7  # of float32, as a share of a field's size
_CLOSE_SPACINGS = 4
# Only part of an error in short waves folds into those that last, and the sensitivity is already
# that of the worst member, with a margin.
_FOLDED = 0.33
_KNOTS = np.linspace(0, 1, 7)


@dataclass(frozen=True, eq=False)
class Calibration:
    novelty: Novelty
    sensitivity: Sensitivity
    bounds: tuple[Bound, ...]
    reference_error: np.ndarray  # at the sensitivity's times, for each field
    usual_unseen: float  # the bounds already cover inputs with this much outside the basis

    def stated_error(
        self, readout: Readout, seen: Seen, given: Given, times: np.ndarray, latent: np.ndarray
    ) -> np.ndarray:
        """(N, times, fields), for the network's answer `latent`."""
        clues = _clues(readout, self.novelty, seen, times, latent)
        own = np.stack([bound(_own(clues, i)) for i, bound in enumerate(self.bounds)], axis=-1)
        own, of_outputs = np.split(own, [clues.shape[2]], axis=-1)
        doubt = given.doubt * np.linalg.norm(seen.amplitudes, axis=1)
        excess = np.sqrt(np.maximum(seen.unseen**2 - self.usual_unseen**2, 0))
        # Between points that are close together, resampling can only get short waves wrong.
        along_an_axis = math.prod(readout.operator.shape) ** (1 / len(seen.space.domain.axes))
        close = given.gap * along_an_axis <= _CLOSE_SPACINGS
        inherited = self.sensitivity.error(
            times,
            np.hypot(excess, DOUBT_MARGIN * doubt * (not close)),
            _FOLDED * doubt * close,
            seen.lost,
        )
        unmeasured = profile_at(times, self.sensitivity.times, self.reference_error)
        if given.inputs.histories:
            to_history = profile_at(times, self.sensitivity.times, self.sensitivity.to_history)
            between = _between_samples(readout, seen, given.inputs, times, latent)
            inherited = np.hypot(inherited, seen.lost_in_time[:, None, None] * to_history)
            inherited = np.hypot(inherited, DOUBT_MARGIN * between)
        whole = np.sqrt(own**2 + inherited**2 + unmeasured**2)
        return np.concatenate([whole, of_outputs * (whole / own).max(axis=-1, keepdims=True)], -1)


def _between_samples(
    readout: Readout, seen: Seen, inputs: Inputs, times: np.ndarray, latent: np.ndarray
) -> np.ndarray:
    """(N, times, fields): how the answer moves if the histories are interpolated another way."""
    operator = readout.operator
    others = [
        history.otherwise(operator.scales.knot_times) for history in inputs.histories.values()
    ]
    moved = operator.on_host(seen.channels, np.hstack([inputs.numbers(), *others]), times)
    return readout.space.rms(readout.values(moved) - readout.values(latent))


def _own(clues: np.ndarray, index: int) -> np.ndarray:
    """A field's clues. An output goes by those of all the fields."""
    return np.asarray(clues[:, :, index] if index < clues.shape[2] else clues.mean(axis=2))


def calibrate(
    operator: Operator, reference: Reference, novelty: Novelty, sensitivity: Sensitivity
) -> tuple[Calibration, Comparison]:
    comparisons, clues, unseen = [], [], 0.0
    readout = Readout(operator, reference.batches[0].inputs.space)
    for batch in reference.batches:
        seen, latent = Seen.by(operator, batch.inputs), latent_of(operator, batch)
        comparisons.append(Comparison.of(batch, readout.values(latent)))
        clues.append(_clues(readout, novelty, seen, batch.times, latent))
        unseen = max(unseen, float(seen.unseen.max()))
    comparison = Comparison.joined(comparisons)
    every_clue = np.concatenate(clues)
    fields = operator.scales.fields
    sizes = np.append(
        operator.scales.sizes[:fields],
        np.nan_to_num(comparison.typical_variation()[fields:]) + 1e-200,
    )
    errors = np.nan_to_num(comparison.error, nan=1e30, posinf=1e30) + 1e-2 * _ROUNDING * sizes
    enough = reference.count >= FEWEST_DRAWS
    bounds = tuple(
        Bound.fit(_own(every_clue, i), errors[..., i])
        if enough
        else Bound.unverified(every_clue.shape[-1])
        for i in range(len(sizes))
    )
    own_error = np.vstack([reference.error[:1], reference.error])
    return Calibration(novelty, sensitivity, bounds, own_error, unseen), comparison


def _clues(
    readout: Readout, novelty: Novelty, seen: Seen, times: np.ndarray, latent: np.ndarray
) -> np.ndarray:
    """(N, times, fields, clues): what the size of an error goes with, and costs no solve."""
    scales = readout.operator.scales
    share = scales.encode_times(times)[:, None]
    hats = [np.interp(np.sqrt(share), _KNOTS, unit) for unit in np.eye(len(_KNOTS))]
    amplitude = np.linalg.norm(seen.amplitudes, axis=1)
    numbers = scales.encode_numbers(seen.numbers)[:, : len(scales.numbers)]
    distance = np.log(novelty.distance(seen) + 1)
    of_input = [np.log(amplitude + 1e-3), distance, *numbers.T, *numbers.T**2]
    clues = [
        *hats,
        np.log(share + 1e-4),
        *(clue[:, None, None] for clue in of_input),
        *(np.log(clue + 1e-5) for clue in readout.sizes(latent)),
    ]
    return np.stack(np.broadcast_arrays(*clues), axis=-1)
