"""The components that a run may hold. This table, and not the classes, is the run format.

Renaming a class changes nothing here but its import. `Component` says what to do for a renamed
attribute, and for a state that changes its shape.
"""

import optax

from kacflow.estimators.operators.amplification import ErrorAmplification
from kacflow.estimators.operators.conformal import ConformalBound
from kacflow.estimators.operators.error_model import ErrorModel
from kacflow.estimators.operators.ood import OODDetector
from kacflow.methods.collocation.evidence import Hyperparameters, SolutionFit
from kacflow.methods.collocation.resampling import CollocationPoints
from kacflow.methods.collocation.trainer import CollocationState
from kacflow.methods.context import SavedPlan
from kacflow.methods.literature.galerkin import GalerkinExpansion
from kacflow.methods.literature.two_step import TwoStepState
from kacflow.methods.literature.weak.trainer import WeakFormState
from kacflow.models.conservative import HopfLaxRollout
from kacflow.models.deeponet import DeepOnetBackbone
from kacflow.models.history import HistoryEncoder
from kacflow.models.operator import Operator
from kacflow.models.reduced import PODBackbone, ReducedBasis
from kacflow.models.rollout import AutoregressiveRollout, AuxiliaryInputs, UnsharedRollout
from kacflow.models.scales import ParameterScale, Scales
from kacflow.models.solution import TimeWindowedSolution, TrialFunction
from kacflow.models.unknowns import Parameterisation, UnknownsLayout
from kacflow.networks.deeponet import DeepOnet, ResidualMlp
from kacflow.networks.fno import Fno, FnoBlock
from kacflow.networks.hopf_lax import HopfLax
from kacflow.networks.layers import Embedding
from kacflow.networks.mlp import Mlp
from kacflow.networks.multiwavelet import Multiwavelet, MultiwaveletBlock
from kacflow.networks.reduced import ReducedBlock, ReducedNetwork
from kacflow.networks.separable import SeparableNetwork
from kacflow.networks.solenoidal import DivergenceFreeNetwork
from kacflow.networks.subdomains import SubdomainNetwork
from kacflow.networks.unet import Unet, UnetBlock
from kacflow.numerics.bsplines import BSplineBasis
from kacflow.numerics.strata import Strata
from kacflow.runs.components import Component
from kacflow.training.bfgs import BfgsState
from kacflow.training.loop import TrainingState
from kacflow.training.soap import SoapMoments, SoapState
from kacflow.training.trainer import GradientTrainerState

# What prediction needs.
MODEL_COMPONENTS = (
    Component("operator", 1, Operator, ("backbone", "scales", "shape")),
    Component(
        "scales",
        1,
        Scales,
        (
            "shifts",
            "magnitudes",
            "num_fields",
            "parameters",
            "start_time",
            "duration",
            "histories",
            "num_knots",
        ),
    ),
    Component("parameter-scale", 1, ParameterScale, ("centre", "scale", "logarithmic")),
    Component(
        "embedding",
        1,
        Embedding,
        ("input_weights", "hidden_weights", "harmonics", "switch_times", "moving_switches"),
    ),
    Component(
        "pod-backbone",
        1,
        PODBackbone,
        (
            "network",
            "input_mean",
            "sqrt_weights",
            "input_basis",
            "output_basis",
            "envelope",
            "history_encoder",
            "num_fields",
            "constant_input",
        ),
    ),
    Component("reduced-basis", 1, ReducedBasis, ("modes", "scales")),
    Component(
        "reduced-network",
        1,
        ReducedNetwork,
        ("embedding", "lift", "blocks", "gate", "head", "linear"),
    ),
    Component("reduced-block", 1, ReducedBlock, ("gates", "input_weights", "output_weights")),
    Component(
        "rollout",
        1,
        AutoregressiveRollout,
        (
            "network",
            "auxiliary",
            "displacement_scales",
            "parities",
            "rollout_steps",
            "coarse_shape",
        ),
    ),
    Component(
        "fno",
        1,
        Fno,
        ("embedding", "lift", "blocks", "gate", "head", "rate_head", "linear", "nonperiodic"),
    ),
    Component(
        "fno-block",
        1,
        FnoBlock,
        ("kernels", "gate", "local_weights", "spectral_weights", "output_weights"),
    ),
    Component(
        "unshared-rollout",
        1,
        UnsharedRollout,
        (
            "network",
            "auxiliary",
            "displacement_scales",
            "parities",
            "rollout_steps",
            "coarse_shape",
        ),
    ),
    Component(
        "hopf-lax-rollout",
        1,
        HopfLaxRollout,
        (
            "network",
            "auxiliary",
            "displacement_scales",
            "parities",
            "rollout_steps",
            "coarse_shape",
        ),
    ),
    Component(
        "hopf-lax",
        1,
        HopfLax,
        ("embedding", "head", "correction", "radius", "speed", "speed_gradient"),
    ),
    Component(
        "unet",
        1,
        Unet,
        ("embedding", "lift", "down", "up", "skip_weights", "head", "rate_head", "nonperiodic"),
    ),
    Component("unet-block", 1, UnetBlock, ("gate", "conv1", "conv2")),
    Component(
        "multiwavelet",
        1,
        Multiwavelet,
        ("embedding", "lift", "blocks", "head", "rate_head", "nonperiodic"),
    ),
    Component(
        "multiwavelet-block",
        1,
        MultiwaveletBlock,
        ("gate", "to_detail", "to_smooth", "coarsest", "output_weights"),
    ),
    Component(
        "deeponet-backbone",
        1,
        DeepOnetBackbone,
        ("network", "sensors", "points", "frequencies", "modes", "nonperiodic", "num_fields"),
    ),
    Component("deeponet", 1, DeepOnet, ("encoder", "branch", "trunk")),
    Component("residual-mlp", 1, ResidualMlp, ("matrices",)),
    Component("history-encoder", 1, HistoryEncoder, ("num_knots", "num_moments", "projection")),
    Component(
        "auxiliary-inputs",
        1,
        AuxiliaryInputs,
        ("filter_channels", "filters", "static_fields", "harmonics"),
    ),
    Component(
        "error-model",
        1,
        ErrorModel,
        (
            "detector",
            "amplification",
            "bounds",
            "reference_error",
            "covered_projection_error",
            "covered_tail_scores",
            "level_set_bounds",
            "feature_names",
            "output_reference_error",
        ),
    ),
    Component(
        "conformal-bound",
        1,
        ConformalBound,
        ("weights", "intercept", "feature_min", "feature_max", "group_margins"),
    ),
    Component("ood-detector", 1, OODDetector, ("mean", "whitening", "bounds", "sketch_nodes")),
    Component(
        "error-amplification",
        1,
        ErrorAmplification,
        ("times", "long_wave_gain", "white_noise_gain", "subgrid_gain", "history_gain"),
    ),
    Component(
        "time-windowed-solution",
        1,
        TimeWindowedSolution,
        ("trial_functions", "network", "weights", "unknowns", "unknown_values"),
    ),
    Component(
        "trial-function",
        1,
        TrialFunction,
        ("coordinates", "features", "lifts", "factors", "end_time"),
    ),
    Component("mlp", 1, Mlp, ("sizes", "sinusoidal", "adaptive")),
    Component("unknowns-layout", 1, UnknownsLayout, ("by_name",)),
    Component(
        "parameterisation",
        1,
        Parameterisation,
        ("name", "coordinates", "splines", "guess", "scale", "logarithmic", "offset"),
    ),
    Component("b-spline-basis", 1, BSplineBasis, ("breakpoints", "degree", "periodic")),
    Component("subdomain-network", 1, SubdomainNetwork, ("subnetwork", "num_subdomains")),
    Component(
        "divergence-free-network",
        1,
        DivergenceFreeNetwork,
        ("potential", "velocity_fields", "gains"),
    ),
    Component(
        "separable-network", 1, SeparableNetwork, ("factors", "feature_indices", "num_fields")
    ),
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
