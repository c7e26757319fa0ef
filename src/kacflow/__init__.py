"""Train a fast neural surrogate from the text of a PDE, with a stated error for each answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kacflow.errors import FailureWarning, InputError, InputWarning, SolveError

if TYPE_CHECKING:
    from kacflow.api.check import check
    from kacflow.api.compare import compare
    from kacflow.api.evaluate import evaluate
    from kacflow.api.experiments import JointFit
    from kacflow.api.export import export
    from kacflow.api.load import load
    from kacflow.api.model import Model
    from kacflow.api.one_solution import OneSolution
    from kacflow.api.sample import sample
    from kacflow.api.simulate import simulate
    from kacflow.api.solution import Solution
    from kacflow.api.train import train
    from kacflow.devices import join
    from kacflow.files.naming import Hints
    from kacflow.problem.documents import examples
    from kacflow.problem.problem import Problem
    from kacflow.studies.fit.verb import fit
    from kacflow.studies.optimize.verb import optimize
    from kacflow.studies.sensitivity.verb import sensitivity
    from kacflow.studies.study import Study

# The module that defines each name. It is imported on first use, so that `kacflow --help` does
# not wait for JAX.
_MODULES = {
    "Hints": "files.naming",
    "JointFit": "api.experiments",
    "Model": "api.model",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "join": "devices",
    "OneSolution": "api.one_solution",
    "Problem": "problem.problem",
    "Solution": "api.solution",
    "Study": "studies.study",
    "check": "api.check",
    "compare": "api.compare",
    "examples": "problem.documents",
    "fit": "studies.fit.verb",
    "load": "api.load",
    "optimize": "studies.optimize.verb",
    "sample": "api.sample",
    "sensitivity": "studies.sensitivity.verb",
    "simulate": "api.simulate",
    "train": "api.train",
}
__all__ = [
    "FailureWarning",
    "Hints",
    "InputError",
    "InputWarning",
    "JointFit",
    "Model",
    "OneSolution",
    "Problem",
    "Solution",
    "SolveError",
    "Study",
    "check",
    "compare",
    "evaluate",
    "examples",
    "export",
    "fit",
    "join",
    "load",
    "optimize",
    "sample",
    "sensitivity",
    "simulate",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import a public name on its first use."""
    if name not in _MODULES:
        raise AttributeError(f"module 'kacflow' has no attribute '{name}'")
    return getattr(import_module(f"kacflow.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
