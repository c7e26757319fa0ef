"""Train with and without each special case in kacflow.defaults, on problems that none was set on.

It prints the geometric mean, over seeds, of the error without the special case over that with it.
Each training runs in a process of its own, on one core.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from queue import SimpleQueue
from statistics import geometric_mean

SQUARE = {"x": [0, 1], "y": [0, 1]}
RING = {"x": [0, 1], "t": [0, 1], "periodic": ["x"]}
SINES = {"random": "sines", "modes": 4}


def gaussian(std, length, **more):
    return {"random": "gaussian", "std": std, "length": length} | more


PROBLEMS = {
    "membrane": {
        "fields": ["u"],
        "equations": ["-div(exp(g)*grad(u)) + 20*u^3 = 10"],
        "domain": SQUARE,
        "parameters": {"g": gaussian(0.6, 0.15)},
        "boundary": {"outline": "u = 0"},
        "training": {"seconds": 45},
    },
    "flow with drag": {
        "fields": ["w"],
        "equations": ["w_t + psi_y*w_x - psi_x*w_y = 2e-3*laplace(w) - 0.1*w + 0.3*sin(4*pi*y)"],
        "domain": SQUARE | {"t": [0, 3], "periodic": ["x", "y"]},
        "parameters": {"psi": "-inv_laplace(w)"},
        "initial": {"w": gaussian(1.5, 0.15)},
        "training": {"network": "fno", "steps": 1500},
    },
    "growth with drift": {
        "fields": ["u"],
        "equations": ["u_t + 0.5*u_x = 0.01*u_xx + 2*u*(1 - u)"],
        "domain": RING,
        "initial": {"u": gaussian(0.1, 0.1, mean=0.5)},
        "training": {"steps": 3000},
    },
    "decay by pino": {
        "fields": ["u"],
        "equations": ["u_t + 0.3*u_x = 0.02*u_xx - u^3"],
        "domain": RING,
        "initial": {"u": SINES},
        "training": {"method": "pino", "steps": 2000},
    },
    "three species": {
        "fields": ["a", "b", "c"],
        "equations": ["laplace(a) = 8*a*b", "laplace(b) = 8*a*b - 3*c", "laplace(c) = 3*c - 8*a*b"],
        "domain": SQUARE,
        "boundary": {"outline": ["a = 1 + sin(3*x*y)", "b = exp(-x - y)", "c = x*(1 - y)"]},
        "training": {"seconds": 30},
    },
    "cube in 20 dimensions": {
        "fields": ["u"],
        "equations": ["laplace(u) = -4*sum(sin(2*x))"],
        "domain": {"dimensions": 20, "x": [0, 1]},
        "boundary": {"outline": "u = sum(sin(2*x))"},
        "training": {"steps": 2000, "method": "sampled-dimensions"},
    },
}
# For each special case: a problem, and the values under `kacflow` that switch it off.
ABLATIONS = {
    "symmetries": ("membrane", {"methods.operators.fit_reduced.find_symmetries": lambda _: []}),
    "high rank": (
        "membrane",
        {
            "defaults.regression.HIGH_RANK_BATCH_SIZE": 256,
            "defaults.regression.HIGH_RANK_LEARNING_RATE": 3e-3,
        },
    ),
    "filters": (
        "flow with drag",
        {"methods.operators.rollout._choose_filters": lambda *_: ([], [])},
    ),
    "early refreshes": ("growth with drift", {"defaults.training.SOAP_EARLY_REFRESHES": ()}),
    "time grading": ("decay by pino", {"defaults.particles.TIME_GRADING": 1}),
    "field exponent": ("three species", {"defaults.collocation.WEIGHTS_FIELD_EXPONENT": 0}),
    "equation exponent": ("three species", {"defaults.collocation.POINTS_EQUATION_EXPONENT": 1}),
    "high dimensions": (
        "cube in 20 dimensions",
        {"defaults.collocation.HYPERCUBE_HIGH_DIMENSIONS": 10**6},
    ),
}


def train(problem, ablation, seed, core):
    """Print the largest relative error of any field."""
    os.sched_setaffinity(0, {int(core)})
    import kacflow

    for path, value in (ABLATIONS[ablation][1] if ablation else {}).items():
        module, _, name = path.rpartition(".")
        getattr(owner := import_module(f"kacflow.{module}"), name)  # it must exist
        setattr(owner, name, value)
    model = kacflow.train(kacflow.Problem(**PROBLEMS[problem]), seed=int(seed))
    print(json.dumps(max(model.result["error_share"][name] for name in model.problem.fields)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ablations", nargs="*", default=list(ABLATIONS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    idle, results = SimpleQueue(), {}
    for core in os.sched_getaffinity(0):
        idle.put(core)

    def run(*job):
        core = idle.get()
        try:
            words = [sys.executable, __file__, "--train", *map(str, job), str(core)]
            return json.loads(subprocess.check_output(words))
        finally:
            idle.put(core)

    with ThreadPoolExecutor(idle.qsize()) as pool:
        for name in arguments.ablations:
            for key in ((ABLATIONS[name][0], ""), (ABLATIONS[name][0], name)):
                if key not in results:
                    results[key] = [pool.submit(run, *key, seed) for seed in range(arguments.seeds)]
        for name in arguments.ablations:
            problem = ABLATIONS[name][0]
            kept, removed = ([job.result() for job in results[problem, arm]] for arm in ("", name))
            ratios = [without / error for error, without in zip(kept, removed, strict=True)]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            cells = name, problem, f"{geometric_mean(kept):.2g}", f"{geometric_mean(ratios):.2f}"
            print("|", " | ".join((*cells, spread)), "|", flush=True)


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1:2] == ["--train"] else main()
