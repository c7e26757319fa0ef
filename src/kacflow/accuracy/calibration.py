"""An operator's stated error, for each input and time."""

from dataclasses import dataclass

import numpy as np

from kacflow.accuracy.conformal import Bound
from kacflow.accuracy.novelty import Novelty, Seen
from kacflow.accuracy.reference import Comparison, Reference, answer
from kacflow.accuracy.sensitivity import Sensitivity
from kacflow.model.operator import Operator
from kacflow.space import fourier
from kacflow.space.given import DOUBT_MARGIN
from kacflow.space.measures import profile_at, spread

_ROUNDING = 2e-7  # of float32, as a share of a field's size
_KNOTS = np.linspace(0, 1, 7)


@dataclass(frozen=True, eq=False)
class Calibration:
    novelty: Novelty
    sensitivity: Sensitivity
    bounds: tuple[Bound, ...]
    reference_error: np.ndarray  # at the sensitivity's times, for each field
    usual_unseen: float  # the bounds already cover inputs with this much outside the basis

    def stated_error(
        self,
        operator: Operator,
        seen: Seen,
        doubt: np.ndarray,
        times: np.ndarray,
        values: np.ndarray,
    ) -> np.ndarray:
        """(N, times, fields), for the network's answer `values`."""
        clues = _clues(operator, self.novelty, seen, times, values)
        own = np.stack([bound(clues[:, :, i]) for i, bound in enumerate(self.bounds)], axis=-1)
        amplitude = np.linalg.norm(spread(seen.encoded, len(operator.shape)), axis=1)
        excess = np.sqrt(np.maximum(seen.unseen**2 - self.usual_unseen**2, 0))
        broad = np.hypot(excess, DOUBT_MARGIN * doubt * amplitude)
        inherited = self.sensitivity.error(times, broad, seen.lost)
        unmeasured = profile_at(times, self.sensitivity.times, self.reference_error)
        return np.asarray(np.sqrt(own**2 + inherited**2 + unmeasured**2))


def calibrate(
    operator: Operator, reference: Reference, novelty: Novelty, sensitivity: Sensitivity
) -> tuple[Calibration, Comparison]:
    comparisons, clues, unseen = [], [], 0.0
    for batch in reference.batches:
        seen, values = Seen.by(operator, batch.inputs), answer(operator, batch)
        comparisons.append(Comparison.of(operator, batch, values))
        clues.append(_clues(operator, novelty, seen, batch.times, values))
        unseen = max(unseen, float(seen.unseen.max()))
    comparison, every_clue = Comparison.joined(comparisons), np.concatenate(clues)
    sizes = np.array(operator.scales.sizes[: operator.scales.fields])
    errors = np.nan_to_num(comparison.error, nan=1e30, posinf=1e30) + 1e-2 * _ROUNDING * sizes
    bounds = tuple(Bound.fit(every_clue[:, :, i], errors[..., i]) for i in range(len(sizes)))
    own_error = np.vstack([reference.solver.error[:1], reference.solver.error])
    return Calibration(novelty, sensitivity, bounds, own_error, unseen), comparison


def _clues(
    operator: Operator, novelty: Novelty, seen: Seen, times: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """(N, times, fields, clues): what the size of an error goes with, and costs no solve."""
    scales, dimensions = operator.scales, len(operator.shape)
    encoded = np.nan_to_num(scales.encode(values, dimensions), posinf=0, neginf=0)
    share = scales.encode_times(times)[:, None]
    hats = [np.interp(np.sqrt(share), _KNOTS, unit) for unit in np.eye(len(_KNOTS))]
    amplitude = np.linalg.norm(spread(seen.encoded, dimensions), axis=1)
    numbers = scales.encode_numbers(seen.numbers)
    distance = np.log(novelty.distance(seen) + 1)
    of_input = [np.log(amplitude + 1e-3), distance, *numbers.T, *numbers.T**2]
    of_answer = [
        fourier.rms(encoded, dimensions),
        fourier.rms(fourier.bends(encoded, dimensions), dimensions),
    ]
    clues = [
        *hats,
        np.log(share + 1e-4),
        *(clue[:, None, None] for clue in of_input),
        *(np.log(clue + 1e-5) for clue in of_answer),
    ]
    return np.stack(np.broadcast_arrays(*clues), axis=-1)
