"""The stated error, and `trusted`, under histories that arrive a step at a time.

A *watch* keeps what the `ErrorModel` needs of the past, in JAX. Its times are in spans, and its
pieces of history are in standard deviations from the family's mean. The history is the one that
was given, held or not, so nothing is added for what lies between its samples.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import streams as defaults
from kacflow.defaults.histories import BAND_RATIO
from kacflow.estimators.operators.error_model import ErrorModel
from kacflow.estimators.operators.ood import EncodedInputs
from kacflow.estimators.operators.other_histories import HistoryBound
from kacflow.inputs.batch import Inputs
from kacflow.inputs.streams import KnotRecord, Piece, WindowMeter
from kacflow.inputs.user_arrays import ResampledInputs
from kacflow.models.decoder import LatentDecoder
from kacflow.models.galerkin.knots import reach_of
from kacflow.models.scales import Scales
from kacflow.spaces.norms import interpolate_profile

Judgement = tuple[Array, dict[str, Any]]


@dataclass(frozen=True, eq=False)
class _MeasuredBound(HistoryBound):
    """A bound that is told its histories' amplitudes."""

    measured: Any

    def amplitudes(self, scales: Scales, inputs: Inputs, times: np.ndarray) -> Any:
        return self.measured


@dataclass(frozen=True, eq=False)
class _Watch:
    error_model: ErrorModel
    decoder: LatentDecoder

    def _judge(
        self, model: ErrorModel, encoded: EncodedInputs, inputs: Inputs, now: Any, missed: Any
    ) -> Judgement:
        """`missed` is the size of what the answer may not have followed of the histories."""
        (time, latent), zero = now, np.zeros(1)
        scales, gains = self.decoder.operator.scales, model.amplification
        times = scales.start_time + scales.duration * time[None]
        of_fields = missed * interpolate_profile(times, gains.times, gains.history_gain)
        between: Any = jnp.pad(of_fields, [(0, 0), (0, len(inputs.problem.outputs))])[None]
        resampled = ResampledInputs(inputs, None, zero, zero)
        errors = model.estimate(self.decoder, encoded, resampled, times, latent, 0.0, between)
        return jnp.asarray(errors[0, 0]), model.violations(encoded, errors)


class BandWatch(_Watch):
    """For a model with a `HistoryBound`: each history's amplitude at each time scale."""

    def begin(self, values: Array) -> Any:
        """Return the record at the start."""
        return self._meter.begin(len(values)), jnp.zeros((2, len(values)))

    def next_stop(self, begin: Array, end: Array) -> Array:
        """Return how far the next step may go."""
        return end

    def advance(self, record: Any, piece: Piece, begin: Array, end: Array) -> Any:
        """Return the record at the end of a step."""
        largest = abs(piece.extremes(begin, end)).max(axis=0)
        counted = jnp.stack([largest, largest * (begin < 1)])  # ever, and within the span
        return self._meter.advance(record[0], piece, begin, end), jnp.maximum(record[1], counted)

    def judge(self, record: Any, inputs: Inputs, present: Array, now: Any) -> Judgement:
        """Return the errors (fields + outputs,) and the violations, for a time and its latent."""
        windows, (largest, within) = record
        amplitudes = self._meter.amplitudes(windows, present, now[0])[:, None, None]
        # The calibrated bound shrinks with an answer that is near rest, and so does what it covers.
        size = jnp.minimum(self.decoder.rms_norms(now[1])[0].max(), 1)
        own = vars(self._bound) | {"covered": self._bound.covered * size}
        bound = _MeasuredBound(**own, measured=(amplitudes, largest.max()[None]))
        encoded = EncodedInputs.from_inputs(self.decoder.operator, inputs)
        encoded = replace(encoded, histories=within[None, :, None].repeat(3, axis=2))
        return self._judge(replace(self.error_model, history_bound=bound), encoded, inputs, now, 0)

    @cached_property
    def _bound(self) -> HistoryBound:
        """The model's, with faster bands before its own. The family covers nothing in those."""
        own, steps = self.error_model.history_bound, np.arange(defaults.FASTER_BANDS, 0, -1)
        assert own is not None
        ratios = np.clip(own.gains[0] / (own.gains[1] + 1e-300), *defaults.GAIN_RATIOS)
        return replace(
            own,
            lags=np.append(own.lags[0] / BAND_RATIO**steps, own.lags),
            covered=np.pad(own.covered, [(0, 0), (len(steps), 0)]),
            gains=np.vstack([own.gains[0] * ratios ** steps[:, None], own.gains]),
        )

    @cached_property
    def _meter(self) -> WindowMeter:
        return WindowMeter(self._bound.lags / self.decoder.operator.scales.duration)


class KnotWatch(_Watch):
    """For any other model: the histories at the knots of training, and what those miss."""

    def begin(self, values: Array) -> KnotRecord:
        """Return the record at the start."""
        return KnotRecord.begin(values, self.decoder.operator.scales.num_knots)

    def next_stop(self, begin: Array, end: Array) -> Array:
        """Return how far the next step may go."""
        count, tolerance = self.decoder.operator.scales.num_knots - 1, defaults.TIME_TOLERANCE
        knot = (jnp.floor((begin + tolerance) * count) + 1) / count
        return jnp.where((knot < end - tolerance) & (knot <= 1), knot, end)

    def advance(self, record: KnotRecord, piece: Piece, begin: Array, end: Array) -> KnotRecord:
        """Return the record at the end of a step."""
        return record.advance(piece, begin, end)

    def judge(self, record: Any, inputs: Inputs, present: Array, now: Any) -> Judgement:
        """Return the errors (fields + outputs,) and the violations, for a time and its latent."""
        missed: Any = jnp.sqrt(record.all_missed(present, now[0]).sum())
        encoded = EncodedInputs.from_inputs(self.decoder.operator, inputs)
        encoded = replace(encoded, histories=record.values[None], history_error=missed[None])
        so_far = missed / jnp.sqrt(jnp.maximum(now[0], defaults.TIME_TOLERANCE))
        factor = 1 if reach_of(self.decoder.operator) else defaults.MISSED_FACTOR
        return self._judge(self.error_model, encoded, inputs, now, factor * so_far)
