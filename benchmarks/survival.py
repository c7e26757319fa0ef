"""Kill training at random moments, saves included, and see that the run opens or resumes."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kacflow
from kacflow.runs import commit

STEPS = 200
# With checkpoints as often as they can be written, most moments are in a save.
EAGER = (
    "from kacflow.training import loop; loop._CHECKPOINT_SECONDS = 0;"
    "loop._CHECKPOINT_FRACTION = 1e9;"
    "loop._CHUNK_SECONDS = 0.002; from kacflow.cli.main import main; main()"
)


def training(run, option):
    words = ["train", "diffusion", "--set=training.grid=32", "-o", run, f"--steps={STEPS}", option]
    return subprocess.Popen(
        [sys.executable, "-c", EAGER, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def kill_once(run, rng):
    """During some save: that of a checkpoint, or else the last one."""
    process, skipped = training(run, "--resume"), set(run.glob(".kacflow-*"))
    saves = rng.randint(1, 40)
    while process.poll() is None and saves:
        time.sleep(0.001)
        if fresh := set(run.glob(".kacflow-*")) - skipped:
            skipped, saves = skipped | fresh, saves - 1
    time.sleep(rng.expovariate(300))
    killed = process.poll() is None
    process.kill()
    assert process.wait() in (0, -9)
    return killed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int)
    wanted = parser.parse_args().kills
    kills = 0
    finished = 0
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/cache"  # for quick restarts
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        whole, run = Path(folder, "whole"), Path(folder, "0")
        training(whole, "--json").wait()
        while kills < wanted:
            killed = kill_once(run, rng)
            kills += killed
            if commit.current(run, "run.json").exists():
                assert kacflow.load(run).result["steps"] == STEPS
            if not killed or kills == wanted:
                assert not killed or training(run, "--resume").wait() == 0
                assert (
                    len({(path / "weights.safetensors").read_bytes() for path in (run, whole)}) == 1
                )
                finished += 1
                run = Path(folder, str(finished))
    print(f"{kills} kills: all {finished} runs ended with the weights of an unbroken one.")


if __name__ == "__main__":
    main()
