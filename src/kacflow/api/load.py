"""Opening a run folder."""

from pathlib import Path

from kacflow.api.experiments import JointFit
from kacflow.api.many_dimensions import PathModel, PathSolution
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.models.feature_solution import FeatureSolution
from kacflow.runs import folder


def load(run: str | Path) -> Model | OneSolution:
    """Open a trained run. It reads nothing outside its folder, and executes nothing from it.

    Args:
        run: The folder that `train` or `save` wrote, in any released format.

    Returns:
        A `Model` if the run is an operator for a family of inputs, or else a `OneSolution`.
            For several experiments, that is a `JointFit`.

    Raises:
        InputError: If the folder is not a run, is damaged, or is from a newer release.
    """
    return as_model(folder.load(Path(run)))


def as_model(run: folder.Run) -> Model | OneSolution:
    """Wrap a run's contents in the class through which users hold it."""
    if run.problem.experiments:
        return JointFit(run)
    if isinstance(run.components.get("solution"), FeatureSolution):
        return PathModel(run) if run.problem.random else PathSolution(run)
    return OneSolution(run) if "solution" in run.components else Model(run)
