"""The base class of the training methods, and the plan that each returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from kacflow.methods.context import SavedPlan, TrainingContext
from kacflow.problem.problem import Problem
from kacflow.training.trainer import Trainer

Untrained = TypeVar("Untrained")


@dataclass(frozen=True)
class Plan(Generic[Untrained]):
    """A trainer that is ready to run, with the surrogate that it trains.

    Attributes:
        trainer: The training loop advances it.
        untrained: The surrogate, less the weights that the trainer finds.
        choices: The chosen sizes and settings, for `result.json`.
        saved: The part that a checkpoint must keep, so that a resumed run has the same plan.
    """

    trainer: Trainer
    untrained: Untrained
    choices: dict[str, Any]
    saved: SavedPlan | None = None


@dataclass(frozen=True)
class Method:
    """A way to train. A subclass says how to plan one kind of surrogate.

    Attributes:
        name: As `--method` takes it.
        networks: Those that it can train.
        settings: Its keys of `[training]`, beside those that every method has.
        step_seconds: The nominal cost of a step, with its default optimiser.
        check: It raises `InputError` with the reason if the method does not apply.
        estimator: The name of its error estimator, in `kacflow.estimators.registry`.
    """

    name: str
    networks: tuple[str, ...]
    settings: tuple[str, ...]
    step_seconds: float
    check: Callable[[Problem], None]
    estimator: ClassVar[str]

    def make_plan(self, context: TrainingContext) -> Plan[Any]:
        """Make any data that training needs, and build the untrained network."""
        raise NotImplementedError

    def preview_choices(self, context: TrainingContext) -> dict[str, Any]:
        """Return the main choices of the plan, for `check`, with as little work as they need."""
        return self.make_plan(context).choices

    def stated_choices(self, problem: Problem) -> dict[str, Any]:
        """Return those of the choices that take no solve, for when the others take too long."""
        return {}
