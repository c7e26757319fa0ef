"""The base class of `Model` and `OneSolution`."""

from pathlib import Path
from typing import Any

from kacflow.problem.problem import Problem
from kacflow.problem.wording import speak_of
from kacflow.runs import folder


class TrainedModel:
    """The base of `Model` and `OneSolution`: a run's problem and result, and a way to save it."""

    def __init__(self, run: folder.Run) -> None:
        self._run = run
        speak_of(run.problem)

    @property
    def problem(self) -> Problem:
        """The problem that was trained on."""
        return self._run.problem

    @property
    def result(self) -> dict[str, Any]:
        """What `result.json` holds: why training stopped, the measured error, and the choices."""
        return self._run.result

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
