"""What every trained model has."""

from pathlib import Path
from typing import Any

from kacflow.problem.problem import Problem
from kacflow.runs import folder


class TrainedModel:
    def __init__(self, run: folder.Run) -> None:
        self._run = run

    @property
    def problem(self) -> Problem:
        return self._run.problem

    @property
    def result(self) -> dict[str, Any]:
        """What `result.json` holds: why training stopped, the measured error, and the choices."""
        return self._run.result

    def save(self, run: str | Path, *, overwrite: bool = False) -> None:
        """Without a checkpoint, so the copy cannot be trained further."""
        folder.check_inputs_survive(Path(run), self.problem)
        with folder.claimed(Path(run), overwrite):
            folder.save(self._run, Path(run), trained_here=False)
