"""Train each method on one problem under one budget, and print the errors as table rows."""

import argparse
import json
import subprocess
import sys
import tempfile

TABLES = {
    "methods": [
        "--method feynman-kac",
        "--method feynman-kac --network fno",
        "--method supervised --network fno",
        "--method mcnp",
        "--method pino",
        "--method physics-informed",
        "--method two-step",
    ],
    "backbones": [f"--method mcnp --network {name}" for name in ("multiwavelet", "unet")],
    "intervals": [f"--method mcnp --set training.hops={hops}" for hops in (1, 2)],
    "derivative": [
        "--method supervised --network deeponet",
        "--method supervised --network deeponet --set training.derivative_weight=0.3",
    ],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem")
    parser.add_argument("seconds")
    parser.add_argument("tables", nargs="*", default=["methods"], help=", ".join(TABLES))
    arguments = parser.parse_args()
    for options in (options for table in arguments.tables for options in TABLES[table]):
        with tempfile.TemporaryDirectory() as folder:
            words = [sys.executable, "-m", "kacflow", "train", arguments.problem, "-o", folder]
            words += ["--json", "--seconds", arguments.seconds, *options.split()]
            done = subprocess.run(words, capture_output=True, text=True, check=False)
        if done.stdout:
            cell = f"{100 * max(json.loads(done.stdout)['relative_l2'].values()):.2g}%"
        else:
            cell = done.stderr.splitlines()[-1]
        print(f"| `{options}` | {cell} |", flush=True)


if __name__ == "__main__":
    main()
