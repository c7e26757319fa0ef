"""From an error estimator's plot data to the figures of the run's report."""

from collections.abc import Callable
from functools import partial, singledispatch
from typing import Any

import numpy as np

from kacflow.estimators.operators.estimator import CalibratedOperator
from kacflow.estimators.operators.metrics import predict_latent
from kacflow.estimators.operators.ood import EncodedInputs
from kacflow.estimators.paths.slices import Slices
from kacflow.estimators.solutions.a_posteriori import APosterioriEstimate
from kacflow.estimators.solutions.joint import JointEstimate
from kacflow.inputs.user_arrays import ResampledInputs
from kacflow.models.decoder import LatentDecoder
from kacflow.problem.problem import Problem
from kacflow.report.experiments_picture import experiment_figures
from kacflow.report.operator_picture import HeldOutSample, operator_figures
from kacflow.report.page import ReportFigures
from kacflow.report.slices import slice_figures
from kacflow.report.solution_picture import solution_figures

DrawFigures = Callable[[], ReportFigures]


@singledispatch
def prepare_figures(data: object, problem: Problem, result: dict[str, Any]) -> DrawFigures:
    """Return a function that draws `ErrorReport.plot_data`, and holds no more than it needs.

    Drawing is slow, so it is left until the run is saved.
    """
    raise TypeError(f"There are no figures for {type(data).__name__}.")


@prepare_figures.register
def _solution(data: APosterioriEstimate, problem: Problem, result: dict[str, Any]) -> DrawFigures:
    return partial(solution_figures, data, result)


@prepare_figures.register
def _experiments(data: JointEstimate, problem: Problem, result: dict[str, Any]) -> DrawFigures:
    return partial(experiment_figures, data, result)


@prepare_figures.register
def _slices(data: Slices, problem: Problem, result: dict[str, Any]) -> DrawFigures:
    return partial(slice_figures, problem, data)


@prepare_figures.register
def _operator(data: CalibratedOperator, problem: Problem, result: dict[str, Any]) -> DrawFigures:
    metrics = data.metrics
    varies = np.isfinite(metrics.relative_error(data.zero_fields))
    ranked = np.argsort(np.sum(metrics.error / metrics.typical_variation(), (1, 2), where=varies))
    median, worst = (_held_out_sample(data, int(ranked[i])) for i in (len(ranked) // 2, -1))
    return partial(operator_figures, problem, median, worst, metrics)


def _held_out_sample(data: CalibratedOperator, sample: int) -> HeldOutSample:
    operator, batches = data.operator, data.calibration.batches
    index, row = divmod(sample, batches[0].inputs.count)
    batch = batches[index]
    decoder = LatentDecoder(operator, batch.inputs.discretisation)
    resampled = ResampledInputs(batch.inputs, None, *np.zeros((2, batch.inputs.count)))
    latent = predict_latent(operator, batch)
    encoded = EncodedInputs.from_inputs(operator, batch.inputs)
    stated = data.error_model.estimate(decoder, encoded, resampled, batch.times, latent)
    prediction, error = decoder.field(latent)[row], data.metrics.error[sample]
    inputs = batch.inputs[row : row + 1]
    return HeldOutSample(inputs, batch.times, prediction, batch.solution[row], error, stated[row])
