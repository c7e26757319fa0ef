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
from kacflow.inputs.events import fixed_events, input_events
from kacflow.models.decoder import LatentDecoder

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
    scales = decoder.operator.scales
    time = scales.encode_times(times)[:, None]
    parameters = [scale.encode(encoded.numbers[:, i]) for i, scale in enumerate(scales.parameters)]
    of_input = {
        "log_amplitude": np.log(encoded.amplitude + defaults.LOG_AMPLITUDE_FLOOR),
        "log_distance": np.log(detector.mahalanobis_distance(encoded) + 1),
        **{f"parameter_{index}": values for index, values in enumerate(parameters)},
        **{f"parameter_{index}_squared": values**2 for index, values in enumerate(parameters)},
    }
    hats = [np.interp(np.sqrt(time), _HAT_KNOTS, unit) for unit in np.eye(len(_HAT_KNOTS))]
    log_rms, log_roughness = np.log(decoder.rms_norms(latent) + defaults.LOG_NORM_FLOOR)
    gaps = zip(("since", "until"), _event_distances(inputs, times)[..., None], strict=True)
    of_events = {
        f"{side}_event_{width}": np.exp(-gap / width)
        for side, gap in gaps
        for width in defaults.EVENT_WIDTHS
    }
    return {
        **{f"time_hat_{index}": hat for index, hat in enumerate(hats)},
        "log_time": np.log(time + defaults.LOG_TIME_FLOOR),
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
    return np.asarray(features[:, :, index] if index < features.shape[2] else features.mean(axis=2))


def time_groups(inputs: Inputs, times: np.ndarray) -> np.ndarray:
    """Return the group of each input and time, (N or 1, times), for `ConformalBound`.

    Groups 0 and 1 lie just after and just before a switch, and those from 2 are stretches of time.
    If the problem has fixed switches, each of those has its own pair, numbered after the stretches.
    """
    span, switches = inputs.problem.domain.time, switch_times_of(inputs.problem)
    stretches = 2 + np.searchsorted(_GROUP_EDGES, (times - span.low) / span.length)
    is_after, is_before = _event_distances(inputs, times) < defaults.EVENT_WIDTHS[-1] / 2
    pairs = np.zeros(len(times), int)
    if switches:
        nearest = np.abs(times[:, None] - np.array(switches)).argmin(axis=1)
        pairs = 2 + defaults.TIME_GROUPS + 2 * nearest
    return np.where(is_after | is_before, pairs + is_before, stretches)


def _event_distances(inputs: Inputs, times: np.ndarray) -> np.ndarray:
    """Return the fractions of the span since the last switch and until the next, (2, N, times).

    N is 1 if all the inputs have the same switches.
    """
    span = inputs.problem.domain.time
    fixed, by_sample = fixed_events(inputs.problem, span), input_events(inputs, span)

    def distances(sample_events: np.ndarray) -> np.ndarray:
        events = np.concatenate([[-np.inf], np.union1d(fixed, sample_events), [np.inf]])
        following = np.searchsorted(events, times)
        return np.array([times - events[following - 1], events[following] - times]) / span.length

    if by_sample[0] is by_sample[-1]:
        return distances(by_sample[0])[:, None]
    return np.stack(list(map(distances, by_sample)), axis=1)
