"""What every training method is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from kacflow.methods.context import SavedPlan, TrainingContext
from kacflow.problem.problem import Problem
from kacflow.training.trainer import Trainer

Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Plan(Generic[Subject]):
    """What a method hands to the job.

    Attributes:
        trainer: What the training loop advances.
        subject: What the error estimator needs to turn the trainer's result into a surrogate.
        choices: What was chosen, for `result.json`.
        saved: What a checkpoint must keep, so that a resumed run has the same plan.
    """

    trainer: Trainer
    subject: Subject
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
