"""Measure the figures in docs/benchmarks.md, one run at a time, and print them as table rows.

The acceptance suite is a folder with `cases/` (problems, independent references and `score.py`)
and `peers/` (scripts for other libraries). It is not part of this repository.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

PERIODIC = [
    "diffusion",
    "diffusion-fine",
    "diffusion-stiff",
    "convection",
    "fractional",
    "fractional-uneven",
    "burgers",
    "burgers-fronts",
    "navier-stokes",
    "navier-stokes-turbulent",
]
WALLS = ["ring-dirichlet", "ring-neumann", "allen-cahn-walls", "river", "plate"]
OTHER_INPUTS = ["advection-coefficient", "wall", "darcy"]
SOLUTIONS = [
    "burgers-shock",
    "helmholtz",
    "wave",
    "allen-cahn",
    "poisson-holes",
    "cavity",
    "two-layers",
    "quench",
]
MCNP = ["diffusion", "fractional", "ring-dirichlet", "ring-neumann", "navier-stokes"]
CASES = {"periodic": PERIODIC, "walls": WALLS, "inputs": OTHER_INPUTS, "solutions": SOLUTIONS}
CASES["parts"] = ["heat-sink", "heat-sink-history"]
CASES["systems"] = ["holed-plate", "bracket", "cylinder", "heat-sink-design"]
CASES["waves-and-sources"] = ["string", "laser", "battery"]
CASES["dimensions"] = ["basket", "control"]
FNO = ["diffusion-fine", "fractional-uneven", "ring-dirichlet", "ring-neumann"]
AGAINST_NEURALOPERATOR = ["diffusion", "navier-stokes"]
SCORE = re.compile(r"error (\S+) .* in (\d+) s and (\S+) GiB; (.*)")


def last_line(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    if not done.stdout.strip():
        sys.exit(done.stderr)
    return done.stdout.splitlines()[-1]


def score(suite, case, *options):
    line = last_line(sys.executable, suite / "cases/score.py", suite / "cases" / case, *options)
    print(line, file=sys.stderr, flush=True)
    error, *others = (SCORE.search(line) or sys.exit(1)).groups()
    row(case, f"{100 * float(error):.2g}%", *others)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument(
        "table", choices=[*CASES, "fno", "mcnp", "minute", "neuraloperator", "deepxde"]
    )
    parser.add_argument("--peer-python", default=sys.executable, help="has the peer installed")
    arguments = parser.parse_args()
    suite = arguments.suite
    match arguments.table:
        case table if table in CASES:
            for case in CASES[table]:
                score(suite, case)
        case "mcnp":
            for case in MCNP:
                score(suite, case, "--", "--method", "mcnp")
        case "deepxde":
            line = last_line(arguments.peer_python, suite / "peers/deepxde_peer.py", 120)
            row("burgers-shock", f"{100 * json.loads(line)['error']:.2g}%")
        case "fno":
            for case in FNO:
                score(suite, case, "--seconds", 60, "--", "--network", "fno")
        case "minute":
            for case in AGAINST_NEURALOPERATOR:
                score(suite, case, "--seconds", 60)
        case "neuraloperator":
            for case in AGAINST_NEURALOPERATOR:
                line = last_line(arguments.peer_python, suite / "peers/fno_peer.py", case, 600)
                row(case, f"{100 * json.loads(line)['error']:.2g}%")


if __name__ == "__main__":
    main()
