"""The part of the run format that holds one solution."""

from kacflow.models.solution import TimeWindowedSolution, TrialFunction
from kacflow.models.unknowns import Parameterisation, UnknownsLayout
from kacflow.networks.coefficient import CoefficientNetwork
from kacflow.networks.mlp import Mlp
from kacflow.networks.separable import SeparableNetwork
from kacflow.networks.solenoidal import DivergenceFreeNetwork
from kacflow.networks.subdomains import SubdomainNetwork
from kacflow.numerics.bsplines import BSplineBasis
from kacflow.runs.components import Component

SOLUTION_COMPONENTS = (
    Component(
        "time-windowed-solution",
        1,
        TimeWindowedSolution,
        ("trial_functions", "network", "weights", "unknowns", "unknown_values"),
    ),
    Component(
        "trial-function",
        2,
        TrialFunction,
        ("coordinates", "features", "lifts", "factors", "end_time", "singular"),
        upgrades={1: lambda state: state | {"singular": ()}},
    ),
    Component(
        "mlp",
        2,
        Mlp,
        ("sizes", "sinusoidal", "adaptive", "activations", "kink_width"),
        upgrades={1: lambda state: state | {"activations": ("tanh",), "kink_width": 0.0}},
    ),
    Component("unknowns-layout", 1, UnknownsLayout, ("by_name",)),
    Component(
        "parameterisation",
        2,
        Parameterisation,
        ("name", "coordinates", "splines", "guess", "scale", "logarithmic", "offset", "network"),
        upgrades={1: lambda state: state | {"network": None}},
    ),
    Component("coefficient-network", 1, CoefficientNetwork, ("spans", "start", "limits")),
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
