"""The base class of `Model` and `OneSolution`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from sympy import Expr

from kacflow.problem.forms.lowering import lowered
from kacflow.problem.hidden import as_stated
from kacflow.problem.problem import Problem
from kacflow.problem.wording import speak_of
from kacflow.runs import folder
from kacflow.spaces.choice import discretise, use_discretisation

# One traced input's results and their errors, by name, and whether it is trusted.
StatedAnswer = tuple[dict[str, Any], dict[str, Any], Any]


class TrainedModel:
    """The base of `Model` and `OneSolution`: a run's problem and result, and a way to save it."""

    def __init__(self, run: folder.Run) -> None:
        self._run = run
        speak_of(run.problem)

    @property
    def problem(self) -> Problem:
        """The problem that was trained on."""
        return as_stated(self._run.problem)

    @property
    def result(self) -> dict[str, Any]:
        """What `result.json` holds: why training stopped, the measured error, and the choices."""
        return self._run.result

    def _with_outputs(self, outputs: Mapping[str, Expr]) -> Self:
        """Return an operator with further outputs. No error is calibrated for those."""
        problem = lowered(self.problem.with_outputs(outputs))
        use_discretisation(problem, discretise(self._run.problem))
        return type(self)(replace(self._run, problem=problem))

    def save(self, run: str | Path, *, overwrite: bool = False) -> None:
        """Write the model as a run folder. It has no checkpoint, so it cannot be trained further.

        Args:
            run: The folder to write.
            overwrite: Whether to replace a run that is there. Other files in it are kept.

        Raises:
            InputError: If the folder holds a run and `overwrite` is false, holds something that is
                not a run, or holds a file that the problem reads and saving would replace.
        """
        folder.check_inputs_survive(Path(run), self.problem)
        with folder.claimed(Path(run), overwrite):
            folder.save(self._run, Path(run), trained_here=False)
