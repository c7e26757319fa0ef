"""The method for one solution on a cube of many dimensions."""

from dataclasses import dataclass
from typing import ClassVar

from kacflow.methods.context import TrainingContext
from kacflow.methods.method import Method, Plan
from kacflow.methods.solutions import sampled_dimensions
from kacflow.methods.solutions.sampled_dimensions import HypercubeProblem, hypercube_trainer


@dataclass(frozen=True)
class HypercubeMethod(Method):
    """A PINN whose steps sample a few dimensions. No classical solver applies to it."""

    estimator: ClassVar[str] = "monte-carlo"

    def make_plan(self, context: TrainingContext) -> Plan[HypercubeProblem]:
        """Scale the problem to [-1, 1]^d, and build its network."""
        cube = HypercubeProblem.from_problem(context.problem, context.rng("scales"))
        choices = {"network": "mlp", "weights": cube.network.num_weights, "optimiser": "soap"}
        return Plan(hypercube_trainer(cube, context.rng("method")), cube, choices)


SAMPLED_DIMENSIONS = HypercubeMethod(**vars(sampled_dimensions.SAMPLED_DIMENSIONS))
