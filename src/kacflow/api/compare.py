"""Whether a trained network is worth it."""

import math
from pathlib import Path
from typing import Any

from kacflow.api.check import solver_rejections
from kacflow.api.load import load
from kacflow.api.model import Model
from kacflow.errors import InputError
from kacflow.estimators.operators.comparison import SolverBenchmark
from kacflow.solvers import SCHEMES
from kacflow.spaces.norms import FAILURE_THRESHOLD
from kacflow.stochastic import monte_carlo

_MAX_SECONDS = 2.0  # nominal, for one input
_MAX_COST_RATIO = 20  # times the cost of another solver
_MIN_SPEEDUP = 1.25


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
    contest = SolverBenchmark(model.problem, model.operator, min(0.1, model.relative_error))
    applies = [
        name for name, objection in solver_rejections(model.problem).items() if not objection
    ]
    solvers, most_cost = dict[str, Any](), _MAX_SECONDS
    for name in applies:
        solvers[name] = (
            contest.run_particles()
            if name == monte_carlo.NAME
            else contest.run_scheme(SCHEMES[name], most_cost)
        )
        if solvers[name] and "cost" in solvers[name]:
            most_cost = min(most_cost, _MAX_COST_RATIO * solvers[name].pop("cost"))
    speeds = {
        name: entry["batch_ms"] for name, entry in solvers.items() if entry and name in SCHEMES
    }
    summary = {
        "network": contest.network_result,
        "solvers": solvers,
        "batch": contest.batch_size,
        "training_seconds": model.result["seconds"],
    }
    if not speeds:
        return summary | {"fastest_solver": None, "speedup": None, "pays_after": None}
    fastest = min(speeds, key=speeds.__getitem__)
    own = contest.network_result["batch_ms"]
    pays = (
        speeds[fastest] > _MIN_SPEEDUP * own
        and contest.network_result["error_share"] < FAILURE_THRESHOLD
    )
    after = math.ceil(1e3 * model.result["seconds"] / (speeds[fastest] - own)) if pays else None
    return summary | {
        "fastest_solver": fastest,
        "speedup": speeds[fastest] / own,
        "pays_after": after,
    }
