"""A trained fit to several experiments, and choosing one experiment of a problem or of a run."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from jax import Array

from kacflow.api.arguments import ArraySource, Times
from kacflow.api.one_solution import OneSolution
from kacflow.errors import InputError
from kacflow.files.labelled import LabelledArrays
from kacflow.files.naming import Hints
from kacflow.problem.experiments import choose_experiment
from kacflow.runs import folder


class JointFit(OneSolution):
    """One fit to several experiments, with a trained solution for each.

    `kacflow.train` and `kacflow.load` return one for a problem that has `[experiments]`.
    `model.result["unknowns"]` has the fitted values, and `model.experiment(name)` is one
    experiment's solution. It answers by itself only if it has a single experiment.
    """

    def experiment(self, name: str | None = None) -> OneSolution:
        """Return one experiment's solution. Its `result` has that experiment's errors and outputs.

        Raises:
            InputError: If there is no such experiment.
        """
        return self._solutions[choose_experiment(name, self._solutions)]

    def __call__(self, coordinates: Mapping[str, Any], *, outputs: bool = True) -> dict[str, Array]:
        """Evaluate the only experiment, or raise `InputError` with the names to choose from."""
        return self.experiment()(coordinates, outputs=outputs)

    def predict(
        self, points: ArraySource, *, times: Times = None, hints: Hints | None = None
    ) -> LabelledArrays:
        """Predict the only experiment, or raise `InputError` with the names to choose from."""
        return self.experiment().predict(points, times=times, hints=hints)

    @cached_property
    def _solutions(self) -> dict[str, OneSolution]:
        run, solutions = self._run, dict[str, OneSolution]()
        apart = ("experiments", "unbounded", "unknowns")
        common = {key: value for key, value in run.result.items() if key not in apart}
        for name, problem in run.problem.experiments.items():
            own, fits = run.result["experiments"][name], run.result["unknowns"]
            unknowns = {key: own["unknowns"].get(key) or fits[key] for key in problem.unknowns}
            components, result = run.components["experiments"][name], common | own
            problem.add_files(run.problem.files)
            solutions[name] = _ExperimentSolution(
                folder.Run(problem, components, result | {"unknowns": unknowns}, run.views)
            )
        return solutions


class _ExperimentSolution(OneSolution):
    """One experiment's part of a `JointFit`."""

    def save(self, run: str | Path, *, overwrite: bool = False) -> None:
        """Refuse, since its unknowns and its error rest on the other experiments."""
        raise InputError("One experiment cannot be saved alone. Save the fit that it is part of.")
