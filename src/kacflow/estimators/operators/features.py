"""The features that an operator's error is regressed on. None of them needs a solve.

A run stores a weight for each feature by name. So a feature keeps its meaning for good, and a new
meaning takes a new name.
"""

from collections.abc import Iterable

import numpy as np

from kacflow.data.times import switch_times_of
from kacflow.estimators.operators.ood import EncodedInputs, OODDetector
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import fixed_events, input_events
from kacflow.models.readout import LatentDecoder

_KNOTS = np.linspace(0, 1, 7)
_EVENT_WIDTHS = (0.002, 0.02)  # how far an event's effect lasts, as a fraction of the time span
_GROUP_EDGES = np.linspace(0, 1, 13)[1:-1] ** 2  # as fractions of the time span


def error_features(
    decoder: LatentDecoder,
    detector: OODDetector,
    encoded: EncodedInputs,
    inputs: Inputs,
    times: np.ndarray,
    latent: np.ndarray,
) -> dict[str, np.ndarray]:
    """Return the dimensionless features by name. Each broadcasts to (N, times, fields)."""
    scales = decoder.operator.scales
    time = scales.encode_times(times)[:, None]
    parameters = scales.encode_parameters(encoded.numbers)[:, : len(scales.parameters)].T
    of_input = {
        "log_amplitude": np.log(np.linalg.norm(encoded.amplitudes, axis=1) + 1e-3),
        "log_distance": np.log(detector.mahalanobis_distance(encoded) + 1),
        **{f"parameter_{index}": values for index, values in enumerate(parameters)},
        **{f"parameter_{index}_squared": values**2 for index, values in enumerate(parameters)},
    }
    hats = [np.interp(np.sqrt(time), _KNOTS, unit) for unit in np.eye(len(_KNOTS))]
    log_rms, log_roughness = np.log(decoder.rms_norms(latent) + 1e-5)
    gaps = zip(("since", "until"), _event_distances(inputs, times)[..., None], strict=True)
    return {
        **{f"time_hat_{index}": hat for index, hat in enumerate(hats)},
        "log_time": np.log(time + 1e-4),
        **{name: values[:, None, None] for name, values in of_input.items()},
        "log_rms": log_rms,
        "log_roughness": log_roughness,
        **{f"{side}_event_{w}": np.exp(-gap / w) for side, gap in gaps for w in _EVENT_WIDTHS},
    }


def stack_features(features: dict[str, np.ndarray], names: Iterable[str]) -> np.ndarray:
    """Return the features with these names, as (N, times, fields, features)."""
    return np.stack(np.broadcast_arrays(*(features[name] for name in names)), axis=-1)


def field_features(features: np.ndarray, index: int) -> np.ndarray:
    """(N, times, features): a field's. An output goes by those of all the fields."""
    return np.asarray(features[:, :, index] if index < features.shape[2] else features.mean(axis=2))


def time_groups(inputs: Inputs, times: np.ndarray) -> np.ndarray:
    """(N, times): a number for each stretch of time, and for either side of a switch."""
    span, shared = inputs.problem.domain.time, switch_times_of(inputs.problem)
    groups = 2 + np.searchsorted(_GROUP_EDGES, (times - span.low) / span.length)
    since, until = _event_distances(inputs, times) < _EVENT_WIDTHS[-1] / 2
    own = np.zeros(len(times), int)
    if shared:  # each of these has its own two groups
        nearest = np.abs(times[:, None] - np.array(shared)).argmin(axis=1)
        own = len(_GROUP_EDGES) + 3 + 2 * nearest
    return np.where(since | until, own + until, groups)


def _event_distances(inputs: Inputs, times: np.ndarray) -> np.ndarray:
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
