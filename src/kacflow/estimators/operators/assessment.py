"""Running an operator on a batch, with the error of each answer and the tests for `trusted`.

`predict` runs these lines in NumPy. The stated function runs them on one input that JAX traces.
"""

from dataclasses import dataclass, replace

import numpy as np

from kacflow.defaults import prediction as defaults
from kacflow.estimators.operators.error_model import ErrorModel
from kacflow.estimators.operators.membership import distance_to_family, out_of_range
from kacflow.estimators.operators.ood import EncodedInputs
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import CAUSAL, OTHER_READINGS, reading_error
from kacflow.inputs.user_arrays import ResampledInputs
from kacflow.models.function import HORIZON_RTOL, ModelFunction
from kacflow.models.galerkin.knots import KnottedInputs, reach_of
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.solvers.well_posed import has_positive_diffusivity
from kacflow.spaces.backends import backend_of
from kacflow.spaces.norms import rms


@dataclass(frozen=True, eq=False)
class Assessment:
    """An operator's answer to N inputs, and how far it can be relied on.

    Attributes:
        latent: The answer, (N, times, ...).
        errors: Its errors if it is trusted, (N, times, fields + outputs). An output that has no
            finite value has NaN.
        violations: Which inputs (N,) fail each test, by the name that messages show.
    """

    latent: np.ndarray
    errors: np.ndarray
    violations: dict[str, np.ndarray]

    @property
    def trusted(self) -> np.ndarray:
        """Which inputs (N,) pass every test."""
        failed = list(self.violations.values())
        return as_array(~namespace_of(*failed).stack(failed).any(axis=0))

    @property
    def stated_errors(self) -> np.ndarray:
        """The errors, with NaN for an input that is not trusted."""
        xp = namespace_of(self.errors)
        return as_array(xp.where(self.trusted[:, None, None], self.errors, np.nan))


def assess(
    function: ModelFunction, error_model: ErrorModel, resampled: ResampledInputs, times: np.ndarray
) -> Assessment:
    """Run the function's operator at the equations' times, and judge its answer."""
    inputs, decoder = resampled.inputs, function.decoder
    operator, xp = decoder.operator, namespace_of(times)
    encoded = EncodedInputs.from_inputs(operator, inputs)
    latent, between = _latent(function, inputs, encoded, times)
    gain = error_model.amplification.excess_gain(operator.scales)
    distance = _unexplained_distance(function, error_model, resampled, encoded, gain)
    errors = error_model.estimate(decoder, encoded, resampled, times, latent, distance, between)
    horizon = max(1, reach_of(operator)) + HORIZON_RTOL
    past_horizon = operator.scales.encode_times(times.max()) > horizon
    violations = error_model.violations(encoded, errors) | {
        "parameters": out_of_range(inputs),
        "no such member": ~(distance <= defaults.OOD_DISTANCE / gain),
        "time past the horizon": xp.full(inputs.count, past_horizon),
        "sign of a coefficient": ~has_positive_diffusivity(inputs, encoded.channels),
        "finite answer": ~xp.isfinite(latent.reshape(inputs.count, -1).sum(axis=1)),
    }
    is_unbounded = np.isin(function.problem.result_names, list(function.unbounded))
    return Assessment(latent, xp.where(is_unbounded, np.nan, errors), violations)


def _latent(
    function: ModelFunction, inputs: Inputs, encoded: EncodedInputs, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the latent, and the `between` of `ErrorModel.estimate`."""
    decoder, backend = function.decoder, backend_of(times)
    operator, xp = decoder.operator, backend.xp
    if not reach_of(operator):
        return operator.predict_latent(encoded.channels, encoded.numbers, times), None
    knotted, outputs = KnottedInputs(operator, inputs, times), function.problem.outputs.values()

    def answer(reading: int) -> list[np.ndarray]:
        latent = knotted.latent(encoded.channels, reading)
        how = function.points, function.snapshots, backend
        return [latent, *decoder.outputs(latent, inputs, times, outputs, *how)]

    (latent, *results), moved = answer(CAUSAL), []
    for other, *others in map(answer, OTHER_READINGS):
        gaps = (xp.nan_to_num(a - b) for a, b in zip(results, others, strict=True))
        of_outputs = [rms(gap.reshape(*gap.shape[:2], -1), axis=-1) for gap in gaps]
        moved.append(xp.dstack([decoder.distance(latent, other), *of_outputs]))
    return latent, reading_error(inputs.histories.values(), moved)


def _unexplained_distance(
    function: ModelFunction,
    error_model: ErrorModel,
    resampled: ResampledInputs,
    encoded: EncodedInputs,
    gain: float,
) -> np.ndarray:
    """Return (N,): each input's distance from the family, less what resampling explains.

    It is relative to how the family varies. The more an equation amplifies perturbations, by
    `gain`, the less is excused.
    """
    inputs, in_time = resampled.inputs, resampled.time_interpolation_error
    if error_model.history_bound:  # any history will do
        inputs = replace(inputs, histories={})
    distance = distance_to_family(inputs, function.decoder.operator.shape, gain)
    resampling = namespace_of(in_time).hypot(resampled.interpolation_error, in_time)
    excused = (
        defaults.INTERPOLATION_ERROR_FACTOR * (encoded.truncation_error + resampling)
        + defaults.ROUNDING_RTOL
    )
    return as_array((distance - excused / gain).clip(0))
