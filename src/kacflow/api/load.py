"""Opening a run folder."""

from pathlib import Path

from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.runs import folder


def load(run: str | Path) -> Model | OneSolution:
    """An operator, or one solution."""
    return as_model(folder.load(Path(run)))


def as_model(run: folder.Run) -> Model | OneSolution:
    return OneSolution(run) if "solution" in run.parts else Model(run)
