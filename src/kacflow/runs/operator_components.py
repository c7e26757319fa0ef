"""The part of the run format that holds operators on a grid or mesh, and their error models."""

from kacflow.estimators.operators.amplification import ErrorAmplification
from kacflow.estimators.operators.conformal import ConformalBound
from kacflow.estimators.operators.error_model import ErrorModel
from kacflow.estimators.operators.ood import OODDetector
from kacflow.estimators.operators.other_histories import HistoryBound
from kacflow.models.chaos import ChaosBackbone, ChaosExpansion
from kacflow.models.conservative import HopfLaxRollout
from kacflow.models.deeponet import DeepOnetBackbone
from kacflow.models.galerkin.backbone import GalerkinBackbone, GalerkinModel
from kacflow.models.galerkin.formulas import Formula
from kacflow.models.galerkin.intervals import TimeIntervals
from kacflow.models.galerkin.modal import DecayingModes
from kacflow.models.galerkin.propagator import Propagator
from kacflow.models.galerkin.steady import SteadyState
from kacflow.models.galerkin.stepping import ImplicitSteps
from kacflow.models.galerkin.system import Coefficient, Expansion, GalerkinSystem
from kacflow.models.history import HistoryEncoder
from kacflow.models.neural_field import ChannelEncoder, NeuralFieldBackbone, NodeSet, Standardiser
from kacflow.models.operator import Operator
from kacflow.models.reduced import PODBackbone, ReducedBasis
from kacflow.models.rollout import AutoregressiveRollout, AuxiliaryInputs, UnsharedRollout
from kacflow.models.scales import ParameterScale, Scales
from kacflow.networks.deeponet import DeepOnet, ResidualMlp
from kacflow.networks.fno import Fno, FnoBlock
from kacflow.networks.hopf_lax import HopfLax
from kacflow.networks.layers import Embedding
from kacflow.networks.multiwavelet import Multiwavelet, MultiwaveletBlock
from kacflow.networks.neural_field import NeuralField
from kacflow.networks.reduced import ReducedBlock, ReducedNetwork
from kacflow.networks.unet import Unet, UnetBlock
from kacflow.problem.tabulated import LookupTable
from kacflow.runs.components import Component

OPERATOR_COMPONENTS = (
    Component("operator", 1, Operator, ("backbone", "scales", "shape")),
    Component(
        "scales",
        2,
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
            "history_degree",
        ),
        upgrades={1: lambda state: state | {"history_degree": 3}},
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
        "neural-field-backbone",
        1,
        NeuralFieldBackbone,
        ("network", "nodes", "encoder", "frame_standardiser", "formulas", "names"),
    ),
    Component("neural-field", 1, NeuralField, ("decoder", "context_weights", "frame_head")),
    Component("node-set", 1, NodeSet, ("positions", "weights", "features", "bounded")),
    Component(
        "channel-encoder",
        1,
        ChannelEncoder,
        ("mean", "modes", "standardiser", "summarised", "projected"),
    ),
    Component("standardiser", 1, Standardiser, ("shifts", "scales")),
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
        2,
        Unet,
        (
            "embedding",
            "lift",
            "down",
            "up",
            "skip_weights",
            "skip_gates",
            "head",
            "rate_head",
            "nonperiodic",
        ),
        upgrades={1: lambda state: state | {"skip_gates": (None,) * len(state["skip_weights"])}},
    ),
    Component("unet-block", 1, UnetBlock, ("gate", "conv1", "conv2")),
    Component(
        "multiwavelet",
        2,
        Multiwavelet,
        ("embedding", "lift", "blocks", "gate", "head", "rate_head", "nonperiodic"),
        upgrades={1: lambda state: state | {"gate": None}},
    ),
    Component(
        "multiwavelet-block",
        2,
        MultiwaveletBlock,
        ("gate", "level_gates", "to_detail", "to_smooth", "coarsest", "output_weights"),
        upgrades={1: lambda state: state | {"level_gates": None}},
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
        "galerkin-backbone",
        2,
        GalerkinBackbone,
        ("network", "node_weights", "initial_count", "names", "scales", "reach", "knots"),
        upgrades={1: lambda state: state | {"reach": 0.0, "knots": None}},
    ),
    Component("chaos-backbone", 1, ChaosBackbone, ("network",)),
    Component(
        "chaos-expansion",
        1,
        ChaosExpansion,
        ("half_widths", "degrees", "coefficients", "modes", "max_degree"),
    ),
    Component("galerkin-model", 1, GalerkinModel, ("system", "integrator", "shapes")),
    Component(
        "galerkin-system", 1, GalerkinSystem, ("stiffness", "mass", "load", "lifts", "initial")
    ),
    Component("affine-expansion", 1, Expansion, ("coefficients", "terms")),
    Component(
        "coefficient",
        1,
        Coefficient,
        ("formula", "slopes", "places", "probes", "offsets", "mixing"),
    ),
    Component("formula", 1, Formula, ("expression", "calls")),
    Component(
        "lookup-table", 1, LookupTable, ("name", "location", "coordinates", "values", "kind")
    ),
    Component("steady-state", 1, SteadyState, ("guess", "definite")),
    Component("decaying-modes", 1, DecayingModes, ("intervals", "shift")),
    Component(
        "implicit-steps",
        2,
        ImplicitSteps,
        ("intervals", "algebraic", "multipliers"),
        upgrades={1: lambda state: state | {"algebraic": 0, "multipliers": 0}},
    ),
    Component("propagator", 1, Propagator, ("intervals", "count", "depth", "algebraic")),
    Component("time-intervals", 1, TimeIntervals, ("ends", "switches", "delays", "even")),
    Component(
        "error-model",
        5,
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
            "typical_variation",
            "has_consistent_fluxes",
            "history_bound",
            "covered_tail_size",
        ),
        upgrades={
            1: lambda state: state | {"typical_variation": None},
            2: lambda state: state | {"has_consistent_fluxes": False},
            3: lambda state: state | {"history_bound": None},
            4: lambda state: state | {"covered_tail_size": None},
        },
    ),
    Component(
        "history-bound",
        1,
        HistoryBound,
        ("lags", "covered", "gains", "late_times", "late_errors", "largest"),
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
)
