"""What `check` says of a problem with experiments."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kacflow.api.setup import TrainingSetup
from kacflow.errors import InputError
from kacflow.methods import METHODS
from kacflow.methods.solutions.pinn import PINN
from kacflow.problem.experiments import in_experiment
from kacflow.problem.problem import Problem

_MAX_VALUE_LENGTH = 60  # characters


def check_experiments(
    problem: Problem,
    describe: Callable[..., dict[str, Any]],
    picture: str | Path | None,
    started: float,
) -> dict[str, Any]:
    """Return the first experiment's summary, with every experiment's under `experiments`.

    `describe` gives the summary of one, and draws any picture. Where the experiments can be fitted
    together, the methods and the network are those of that fit.
    """
    summaries: dict[str, Any] = {}
    for name, experiment in problem.experiments.items():
        try:
            own = describe(experiment, picture=None if summaries else picture)
        except InputError as fault:
            raise in_experiment(name, fault) from None
        summaries[name] = own | {"changes": _changes(problem.document["experiments"][name])}
    first = next(iter(summaries.values()))
    summary = {key: first[key] for key in first if key != "changes"} | {
        "unknowns": {name: list(unknown.axes) for name, unknown in problem.unknowns.items()},
        "observations": {},
        "experiments": summaries,
    }
    if not problem.unknowns:  # so each is trained or simulated alone
        return summary
    setup = TrainingSetup.of(problem, started)
    methods = dict.fromkeys(METHODS, f"Only {PINN.name} fits several experiments.")
    training = {"method": setup.method.name} | setup.method.preview_choices(setup)
    return summary | {"methods": methods | {PINN.name: None}, "training": training}


def _changes(own: dict[str, Any]) -> dict[str, str]:
    """Return an experiment's conditions by their dotted keys, as text."""
    tables = {k: v for k, v in own.items() if isinstance(v, dict) and k != "observations"}
    return {
        f"{table}.{key}": json.dumps(value, ensure_ascii=False)[:_MAX_VALUE_LENGTH]
        for table, entries in tables.items()
        for key, value in entries.items()
    }
