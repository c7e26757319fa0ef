"""The components that a run may hold. This table, and not the classes, is the run format.

Renaming a class changes nothing here but its import. `Component` says what to do for a renamed
attribute, and for a state that changes its shape.
"""

import optax

from kacflow.estimators.paths.error_model import PathErrorModel
from kacflow.methods.collocation.evidence import Hyperparameters, SolutionFit
from kacflow.methods.collocation.resampling import CollocationPoints
from kacflow.methods.collocation.trainer import CollocationState
from kacflow.methods.context import SavedPlan
from kacflow.methods.literature.galerkin import GalerkinExpansion
from kacflow.methods.literature.two_step import TwoStepState
from kacflow.methods.literature.weak.trainer import WeakFormState
from kacflow.models.feature_solution import FeatureSolution
from kacflow.numerics.strata import Strata
from kacflow.runs.components import Component
from kacflow.runs.operator_components import OPERATOR_COMPONENTS
from kacflow.runs.solution_components import SOLUTION_COMPONENTS
from kacflow.training.bfgs import BfgsState
from kacflow.training.loop import TrainingState
from kacflow.training.soap import SoapMoments, SoapState
from kacflow.training.trainer import GradientTrainerState

# What prediction needs.
MODEL_COMPONENTS = (
    *OPERATOR_COMPONENTS,
    *SOLUTION_COMPONENTS,
    Component(
        "feature-solution",
        1,
        FeatureSolution,
        (
            "parameters",
            "base",
            "basis",
            "inputs",
            "centres",
            "scales",
            "whitening",
            "gains",
            "matrices",
        ),
    ),
    Component("path-error-model", 1, PathErrorModel, ("bounds", "sizes")),
)

# A checkpoint holds a model, and the state of its trainer and optimiser.
CHECKPOINT_COMPONENTS = (
    *MODEL_COMPONENTS,
    Component("saved-plan", 1, SavedPlan, ("backbone", "choices")),
    Component(
        "training-state",
        1,
        TrainingState,
        ("state", "best_model", "best_error", "steps", "progress"),
    ),
    Component(
        "gradient-trainer-state",
        1,
        GradientTrainerState,
        ("network", "average", "opt_state", "steps"),
    ),
    Component("soap", 1, SoapState, ("steps", "moments")),
    Component("soap-moments", 1, SoapMoments, ("mean", "mean_square", "factors", "bases")),
    Component("adam", 1, optax.ScaleByAdamState, ("count", "mu", "nu")),
    Component(
        "l-bfgs",
        1,
        optax.ScaleByLBFGSState,
        (
            "count",
            "params",
            "updates",
            "diff_params_memory",
            "diff_updates_memory",
            "weights_memory",
        ),
    ),
    Component("momentum", 1, optax.TraceState, ("trace",)),
    Component("two-step-state", 1, TwoStepState, ("inner", "trunk", "branch_targets")),
    Component(
        "collocation-state",
        1,
        CollocationState,
        (
            "vectors",
            "phase",
            "phase_start",
            "steps",
            "opt_state",
            "points",
            "scaling_unknowns",
            "hyperparameters",
            "residual",
            "reopened",
        ),
    ),
    Component(
        "collocation-points",
        1,
        CollocationPoints,
        ("point_sets", "weights", "strata", "multipliers"),
    ),
    Component("strata", 1, Strata, ("low", "high")),
    Component("hyperparameters", 1, Hyperparameters, ("noise", "smoothing", "data_weight")),
    Component("solution-fit", 1, SolutionFit, ("vectors", "hyperparameters", "metrics")),
    Component("weak-form-state", 1, WeakFormState, ("weights", "damping", "steps", "aux")),
    Component("galerkin-expansion", 1, GalerkinExpansion, ("basis", "coefficients", "scale")),
    Component("bfgs", 1, BfgsState, ("inverse_hessian", "weights", "gradient")),
    Component("stateless", 1, optax.EmptyState, ()),
)
