"""The plan of a method for one solution: its time windows, network and trainer."""

from dataclasses import dataclass
from typing import Any

from kacflow.methods.collocation.trial.windows import TimeWindow
from kacflow.networks.mlp import JetNetwork
from kacflow.training.trainer import Trainer


@dataclass(frozen=True)
class SolutionPlan:
    """A network for each time window, and the trainer whose result is their `SolutionFit`."""

    windows: list[TimeWindow]
    network: JetNetwork
    trainer: Trainer
    choices: dict[str, Any]  # what was chosen, for the user to read
