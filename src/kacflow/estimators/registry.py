"""The error estimators, by the name that a method gives as its `estimator`."""

from typing import Any

from kacflow.estimators.estimator import ErrorEstimator
from kacflow.estimators.operators.estimator import ConformalEstimator
from kacflow.estimators.paths.estimator import PathEstimator
from kacflow.estimators.solutions.estimator import APosterioriEstimator
from kacflow.estimators.solutions.joint import JointEstimator

ESTIMATORS: dict[str, type[ErrorEstimator[Any]]] = {
    "conformal": ConformalEstimator,
    "a-posteriori": APosterioriEstimator,
    "joint": JointEstimator,
    "paths": PathEstimator,
}
