"""Whether a trained network is worth it."""

import math
from pathlib import Path
from typing import Any

from kacflow.accuracy.rivals import Contest
from kacflow.api.check import solver_objections
from kacflow.api.load import load
from kacflow.api.model import Model
from kacflow.errors import InputError
from kacflow.solvers import SCHEMES, particles
from kacflow.space.measures import FAILED

_MOST_SECONDS = 2.0  # nominal, for one input
_OUT_OF_THE_RUNNING = 20  # times the cost of another solver
_CLEARLY_FASTER = 1.25


def compare(run: Model | str | Path) -> dict[str, Any]:
    """The network's error and speed, and those of each solver when coarsened to that error.

    `pays_after` is the number of solves in batches after which training has paid for itself. It
    is None where the `fastest_solver` is as quick as the network, and should be used instead.
    """
    model = load(run) if isinstance(run, str | Path) else run
    if not isinstance(model, Model):
        raise InputError(
            "compare is for operators. For one solution, `kacflow simulate` is quicker wherever "
            "it applies."
        )
    contest = Contest(model.problem, model.operator, min(0.1, model.error_share))
    applies = [
        name for name, objection in solver_objections(model.problem).items() if not objection
    ]
    solvers, most_cost = dict[str, Any](), _MOST_SECONDS
    for name in applies:
        solvers[name] = (
            contest.particles()
            if name == particles.NAME
            else contest.stepper(SCHEMES[name], most_cost)
        )
        if solvers[name] and "cost" in solvers[name]:
            most_cost = min(most_cost, _OUT_OF_THE_RUNNING * solvers[name].pop("cost"))
    speeds = {
        name: entry["batch_ms"] for name, entry in solvers.items() if entry and name in SCHEMES
    }
    summary = {
        "network": contest.network,
        "solvers": solvers,
        "batch": contest.batch,
        "training_seconds": model.result["seconds"],
    }
    if not speeds:
        return summary | {"fastest_solver": None, "speedup": None, "pays_after": None}
    fastest = min(speeds, key=speeds.__getitem__)
    own = contest.network["batch_ms"]
    pays = speeds[fastest] > _CLEARLY_FASTER * own and contest.network["error_share"] < FAILED
    after = math.ceil(1e3 * model.result["seconds"] / (speeds[fastest] - own)) if pays else None
    return summary | {
        "fastest_solver": fastest,
        "speedup": speeds[fastest] / own,
        "pays_after": after,
    }
