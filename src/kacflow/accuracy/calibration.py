"""An operator's stated error, for each input and time."""

import math
from dataclasses import dataclass

import numpy as np

from kacflow.accuracy.conformal import Bound
from kacflow.accuracy.features import error_features, own_features, time_groups
from kacflow.accuracy.novelty import Novelty, Seen
from kacflow.accuracy.reference import FEWEST_DRAWS, Comparison, Reference, latent_of
from kacflow.accuracy.sensitivity import Sensitivity
from kacflow.model.operator import Operator
from kacflow.model.readout import Readout
from kacflow.solvers.bulk import Solved
from kacflow.space.derived import derive
from kacflow.space.given import DOUBT_MARGIN, Given
from kacflow.space.inputs import Inputs
from kacflow.space.measures import profile_at
from kacflow.space.thresholds import tested_levels, threshold_errors

_ROUNDING = 2e-7  # of float32, as a share of a field's size
_CLOSE_SPACINGS = 4
# Only part of an error in short waves folds into those that last, and the sensitivity is already
# that of the worst member, with a margin.
_FOLDED = 0.33
_USUAL = 0.9  # the share of the calibration draws that are not rare
_GROWTH = 1.2  # e-foldings of the error, for each standard deviation beyond those


@dataclass(frozen=True, eq=False)
class Calibration:
    """The fields that have defaults are absent from runs that version 0.1 saved."""

    novelty: Novelty
    sensitivity: Sensitivity
    bounds: tuple[Bound, ...]
    reference_error: np.ndarray  # at the sensitivity's times, for each field
    usual_unseen: float  # the bounds already cover inputs with this much outside the basis
    usual_rarity: np.ndarray | None = None  # and those with up to this `Novelty.rarity`
    level_bounds: tuple[Bound, ...] = ()  # for each level that an output tests
    sees_switches: bool = False

    def stated_error(
        self,
        readout: Readout,
        seen: Seen,
        given: Given,
        times: np.ndarray,
        latent: np.ndarray,
        outside: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        """(N, times, fields + outputs), for the network's answer `latent`.

        `outside` (N,) is each input's distance from its family, as a share of how that varies.
        """
        inputs = given.inputs if self.sees_switches else None
        features = error_features(readout, self.novelty, seen, times, latent, inputs)
        groups = time_groups(given.inputs, times)
        fields = features.shape[2]
        own = _evaluated(self.bounds, features, groups, 0)
        whole = self._with_inherited(
            own[..., :fields], readout, seen, given, times, latent, outside
        )
        # An output is off by as many times more than usual as the worst field is.
        more = (whole / own[..., :fields]).max(axis=-1, keepdims=True)
        of_outputs = more * own[..., fields:]
        if self.level_bounds:
            levels = more * _evaluated(self.level_bounds, features, groups, fields)
            of_outputs += threshold_errors(given.inputs, readout.values(latent), times, levels)
        return np.concatenate([whole, of_outputs], axis=-1)

    def _with_inherited(
        self,
        own: np.ndarray,
        readout: Readout,
        seen: Seen,
        given: Given,
        times: np.ndarray,
        latent: np.ndarray,
        outside: np.ndarray | float,
    ) -> np.ndarray:
        """The network's own error in the fields, with what the input and the references add."""
        if self.usual_rarity is not None:
            beyond = np.maximum(self.novelty.rarity(seen) - self.usual_rarity, 0).max(axis=1)
            own = own * np.exp(_GROWTH * beyond)[:, None, None]
        amplitude = np.linalg.norm(seen.amplitudes, axis=1)
        doubt = given.doubt * amplitude
        excess = np.sqrt(np.maximum(seen.unseen**2 - self.usual_unseen**2, 0))
        excess = np.maximum(excess, outside * amplitude)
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
        return np.asarray(np.sqrt(own**2 + inherited**2 + unmeasured**2))


def _evaluated(
    bounds: tuple[Bound, ...], features: np.ndarray, groups: np.ndarray, first: int
) -> np.ndarray:
    """(N, times, bounds), where the first is for the field or the output of this number."""
    each = [bound(own_features(features, i), groups) for i, bound in enumerate(bounds, first)]
    return np.stack(each, axis=-1)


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


def calibrate(
    operator: Operator, reference: Reference, novelty: Novelty, sensitivity: Sensitivity
) -> tuple[Calibration, Comparison]:
    """Fit the bounds to the network's errors on the reference draws."""
    batches, fields = reference.batches, operator.scales.fields
    readout = Readout(operator, batches[0].inputs.space)
    seen = [Seen.by(operator, batch.inputs) for batch in batches]
    latents = [latent_of(operator, batch) for batch in batches]
    answers = list(zip(batches, latents, strict=True))
    comparison = Comparison.joined([Comparison.of(b, readout.values(z)) for b, z in answers])
    each_features = [
        error_features(readout, novelty, own, batch.times, latent, batch.inputs)
        for own, (batch, latent) in zip(seen, answers, strict=True)
    ]
    each_groups = [time_groups(batch.inputs, batch.times) for batch in batches]
    features, groups = np.concatenate(each_features), np.concatenate(each_groups)

    def fitted(errors: np.ndarray, least: np.ndarray, first: int) -> tuple[Bound, ...]:
        if reference.count < FEWEST_DRAWS:
            return (Bound.unverified(features.shape[-1]),) * errors.shape[-1]
        errors = np.nan_to_num(errors, nan=1e30, posinf=1e30) + np.nan_to_num(least) + 1e-200
        columns = enumerate(np.moveaxis(errors, -1, 0), first)
        return tuple(Bound.fit(own_features(features, i), own, groups) for i, own in columns)

    errors = comparison.error.copy()
    sizes = np.append(operator.scales.sizes[:fields], comparison.typical_variation()[fields:])
    least = 1e-2 * _ROUNDING * sizes
    level_bounds: tuple[Bound, ...] = ()
    if tested_levels(batches[0].inputs.problem):
        of_levels = np.concatenate([_level_errors(b, readout.values(z)) for b, z in answers])
        level_bounds = fitted(of_levels, 1e-4 * of_levels.mean(axis=(0, 1)), fields)
        parts = zip(answers, each_features, each_groups, strict=True)
        explained = np.concatenate(
            [
                threshold_errors(
                    b.inputs, readout.values(z), b.times, _evaluated(level_bounds, f, g, fields)
                )
                for (b, z), f, g in parts
            ]
        )
        errors[..., fields:] = np.maximum(errors[..., fields:] - explained, 0)
        # What is left is mostly zero, which has no logarithm.
        least[fields:] += 0.03 * errors[..., fields:].mean(axis=(0, 1)) * explained.any(axis=(0, 1))
    calibration = Calibration(
        novelty,
        sensitivity,
        fitted(errors, least, 0),
        np.vstack([reference.error[:1], reference.error]),
        max(float(own.unseen.max()) for own in seen),
        np.quantile(np.concatenate(list(map(novelty.rarity, seen))), _USUAL, axis=0),
        level_bounds,
        sees_switches=True,
    )
    return calibration, comparison


def _level_errors(solved: Solved, answer: np.ndarray) -> np.ndarray:
    """(N, times, levels)."""
    inputs, levels = solved.inputs, tested_levels(solved.inputs.problem)
    ours, truth = (derive(inputs, v, solved.times, levels) for v in (answer, solved.values))
    with np.errstate(all="ignore"):
        return inputs.space.distance(ours, truth)
