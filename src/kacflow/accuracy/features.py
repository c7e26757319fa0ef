"""What the size of an operator's error goes with, and costs no solve.

A run stores weights for these features, so their order is part of the run format.
"""

import numpy as np

from kacflow.accuracy.novelty import Novelty, Seen
from kacflow.model.readout import Readout
from kacflow.solvers.frames import switches_of
from kacflow.space.events import fixed_events, input_events
from kacflow.space.inputs import Inputs

_KNOTS = np.linspace(0, 1, 7)
_WIDTHS = np.array([0.002, 0.02])  # of the span of time: how far from a switch its effect reaches
_GROUP_ENDS = np.linspace(0, 1, 13)[1:-1] ** 2  # as shares of the span


def error_features(
    readout: Readout,
    novelty: Novelty,
    seen: Seen,
    times: np.ndarray,
    latent: np.ndarray,
    switching: Inputs | None,
) -> np.ndarray:
    """(N, times, fields, features). Those of the switches come last, for any `switching` inputs."""
    scales = readout.operator.scales
    share = scales.encode_times(times)[:, None]
    hats = [np.interp(np.sqrt(share), _KNOTS, unit) for unit in np.eye(len(_KNOTS))]
    amplitude = np.linalg.norm(seen.amplitudes, axis=1)
    numbers = scales.encode_numbers(seen.numbers)[:, : len(scales.numbers)]
    distance = np.log(novelty.distance(seen) + 1)
    of_input = [np.log(amplitude + 1e-3), distance, *numbers.T, *numbers.T**2]
    features = [
        *hats,
        np.log(share + 1e-4),
        *(feature[:, None, None] for feature in of_input),
        *(np.log(feature + 1e-5) for feature in readout.sizes(latent)),
    ]
    if switching:
        gaps = _from_switches(switching, times)[..., None]
        features += [np.exp(-gap / width) for gap in gaps for width in _WIDTHS]
    return np.stack(np.broadcast_arrays(*features), axis=-1)


def own_features(features: np.ndarray, index: int) -> np.ndarray:
    """(N, times, features): a field's. An output goes by those of all the fields."""
    return np.asarray(features[:, :, index] if index < features.shape[2] else features.mean(axis=2))


def time_groups(inputs: Inputs, times: np.ndarray) -> np.ndarray:
    """(N, times): a number for each stretch of time, and for either side of a switch."""
    span, shared = inputs.problem.domain.time, switches_of(inputs.problem)
    groups = 2 + np.searchsorted(_GROUP_ENDS, (times - span.low) / span.length)
    since, until = _from_switches(inputs, times) < _WIDTHS[-1] / 2
    own = np.zeros(len(times), int)
    if shared:  # each of these has its own two groups
        nearest = np.abs(times[:, None] - np.array(shared)).argmin(axis=1)
        own = len(_GROUP_ENDS) + 3 + 2 * nearest
    return np.where(since | until, own + until, groups)


def _from_switches(inputs: Inputs, times: np.ndarray) -> np.ndarray:
    """(2, N, times): since the last switch and until the next, as shares of the span."""
    span = inputs.problem.domain.time
    shared, owns = fixed_events(inputs.problem, span), input_events(inputs, span)

    def around(own: np.ndarray) -> np.ndarray:
        events = np.concatenate([[-np.inf], np.union1d(shared, own), [np.inf]])
        following = np.searchsorted(events, times)
        return np.array([times - events[following - 1], events[following] - times]) / span.length

    if all(own is owns[0] for own in owns):
        return np.broadcast_to(around(owns[0])[:, None], (2, inputs.count, len(times)))
    return np.stack(list(map(around, owns)), axis=1)
