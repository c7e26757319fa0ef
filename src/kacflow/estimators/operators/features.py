"""The features that an operator's error is regressed on. None of them needs a solve.

They are part of the run format. A run stores a weight for each feature by name, and a margin for
each group of times by number. So each keeps its meaning for good, and a new meaning takes a new
name.
"""

from collections.abc import Iterable

import numpy as np

from kacflow.data.times import switch_times_of
from kacflow.defaults import estimators as defaults
from kacflow.estimators.operators.ood import EncodedInputs, OODDetector
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import event_distances
from kacflow.models.decoder import LatentDecoder
from kacflow.numerics.namespace import as_array, namespace_of, searchsorted

# Both are even in the root of the time, so they crowd towards the start.
_HAT_KNOTS = np.linspace(0, 1, defaults.TIME_HATS)
_GROUP_EDGES = np.linspace(0, 1, defaults.TIME_GROUPS + 1)[1:-1] ** 2


def error_features(
    decoder: LatentDecoder,
    detector: OODDetector,
    encoded: EncodedInputs,
    inputs: Inputs,
    times: np.ndarray,
    latent: np.ndarray,
) -> dict[str, np.ndarray]:
    """Return the dimensionless features by name. Each broadcasts to (N, times, fields).

    They describe the time, the input, the network's answer `latent`, and the nearness of a switch.
    """
    scales, xp = decoder.operator.scales, namespace_of(times, latent)
    time = scales.encode_times(times)[:, None]
    parameters = [
        scale.encode(encoded.numbers[:, i], xp) for i, scale in enumerate(scales.parameters)
    ]
    of_input = {
        "log_amplitude": xp.log(encoded.amplitude + defaults.LOG_AMPLITUDE_FLOOR),
        "log_distance": xp.log(detector.mahalanobis_distance(encoded) + 1),
        **{f"parameter_{index}": values for index, values in enumerate(parameters)},
        **{f"parameter_{index}_squared": values**2 for index, values in enumerate(parameters)},
    }
    root = xp.minimum(xp.sqrt(time), 1)
    hats = [xp.maximum(1 - abs(root - knot) / _HAT_KNOTS[1], 0) for knot in _HAT_KNOTS]
    log_rms, log_roughness = xp.log(decoder.rms_norms(latent) + defaults.LOG_NORM_FLOOR)
    gaps = zip(("since", "until"), event_distances(inputs, times)[..., None], strict=True)
    of_events = {
        f"{side}_event_{width}": xp.exp(-gap / width)
        for side, gap in gaps
        for width in defaults.EVENT_WIDTHS
    }
    return {
        **{f"time_hat_{index}": hat for index, hat in enumerate(hats)},
        "log_time": xp.log(time + defaults.LOG_TIME_FLOOR),
        **{name: values[:, None, None] for name, values in of_input.items()},
        "log_rms": log_rms,
        "log_roughness": log_roughness,
        **of_events,
    }


def stack_features(features: dict[str, np.ndarray], names: Iterable[str]) -> np.ndarray:
    """Return the features with these names, as (N, times, fields, features)."""
    return np.stack(np.broadcast_arrays(*(features[name] for name in names)), axis=-1)


def field_features(features: np.ndarray, index: int) -> np.ndarray:
    """Return one field's features (N, times, ...), from those of all, (N, times, fields, ...).

    An index past the fields is an output's, which has the mean over the fields.
    """
    if features.shape[2] == 1:
        return features[:, :, 0]
    return as_array(features[:, :, index] if index < features.shape[2] else features.mean(axis=2))


def time_groups(inputs: Inputs, times: np.ndarray) -> np.ndarray:
    """Return the group of each input and time, (N or 1, times), for `ConformalBound`.

    Groups 0 and 1 lie just after and just before a switch, and those from 2 are stretches of time.
    If the problem has fixed switches, each of those has its own pair, numbered after the stretches.
    """
    span, switches = inputs.problem.domain.time, switch_times_of(inputs.problem)
    stretches = 2 + searchsorted(_GROUP_EDGES, (times - span.low) / span.length)
    is_after, is_before = event_distances(inputs, times) < defaults.EVENT_WIDTHS[-1] / 2
    pairs = np.zeros(len(times), int)
    if switches:
        nearest = abs(times[:, None] - np.array(switches)).argmin(axis=1)
        pairs = 2 + defaults.TIME_GROUPS + 2 * nearest
    xp = namespace_of(is_after)
    return as_array(xp.where(is_after | is_before, pairs + is_before, stretches))
