"""Time the export of some runs as FMUs, and a step of each.

The steps are timed in a loop in C, as an importer takes them. Each sets the inputs, steps by the
FMU's suggested step, and reads the outputs with their errors. `--own` compiles for this machine
alone, even if Zig is installed.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import fmpy
import numpy as np

import kacflow
from kacflow.graphs.fmi import compilers

IMPORTER = r"""
#include <math.h>
#include <stdio.h>
#include <time.h>
#include "fmi2Functions.h"

int main(void) {
    fmi2Component c = fmi2Instantiate("timed", fmi2CoSimulation, GUID, "", NULL, 0, 0);
    fmi2ValueReference input = INPUT, output = OUTPUT;
    double mean, value, starting = 0, stepping = 0, starts = 0, steps = 0;
    while (stepping < CLOCKS_PER_SEC) {
        clock_t began = clock();
        fmi2Reset(c), fmi2SetupExperiment(c, 0, 0, 0, 0, 0);
        fmi2EnterInitializationMode(c), fmi2ExitInitializationMode(c);
        starting += clock() - began, starts++, began = clock();
        fmi2GetReal(c, &input, 1, &mean);
        for (int i = 0; (i + 1) * STEP <= DURATION; i++, steps++) {
            value = mean + SIZE * sin(5 * i * STEP / DURATION);
            fmi2SetReal(c, &input, 1, &value);
            if (fmi2DoStep(c, i * STEP, STEP, 1) != fmi2OK) return 1;
            fmi2GetReal(c, &output, 1, &value);
        }
        stepping += clock() - began;
    }
    printf("%g %g", starting / starts / CLOCKS_PER_SEC, stepping / steps / CLOCKS_PER_SEC);
}
"""


def seconds_in_c(folder, model):
    """Return the seconds that the FMU's own binary takes to start, and to step."""
    description = fmpy.read_model_description(folder)
    first = {v.causality: v.valueReference for v in reversed(description.modelVariables)}
    macros = {
        "GUID": f'"{description.guid}"',
        "INPUT": first["input"],
        "OUTPUT": first["output"],
        "STEP": description.defaultExperiment.stepSize,
        "DURATION": model.operator.scales.duration,
        "SIZE": model.operator.scales.histories[0].scale,
    }
    (folder / "importer.c").write_text(IMPORTER)
    (binary,) = (folder / "binaries" / fmpy.platform).iterdir()
    options = [f"-D{name}={value}" for name, value in macros.items()]
    options += [f"-I{Path(fmpy.__file__).parent / 'c-code'}", f"-Wl,-rpath,{binary.parent}"]
    subprocess.run(["cc", *options, "importer.c", binary, "-lm"], cwd=folder, check=True)
    return map(float, subprocess.check_output([folder / "a.out"]).split())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--own", action="store_true")
    options = parser.parse_args()
    if options.own:
        compilers.has_zig = lambda: False
    print("| Run | Platforms | Export | Size | Start | Step |")
    for run in options.runs:
        model = kacflow.load(run)
        middle = {a: np.median(x, keepdims=True) for a, x in model.result_coordinates.items()}
        with tempfile.TemporaryDirectory() as scratch:
            path, began = Path(scratch, "timed.fmu"), time.perf_counter()
            summary = kacflow.export(model, path, at=None if model.problem.outputs else middle)
            seconds = time.perf_counter() - began
            start, step = seconds_in_c(Path(fmpy.extract(path, Path(scratch, "fmu"))), model)
            print(
                f"| {run.name} | {len(summary['platforms'])} | {seconds:.1f} s | "
                f"{path.stat().st_size / 1e6:.2f} MB | {1e3 * start:.2g} ms | {1e6 * step:.3g} µs |"
            )


if __name__ == "__main__":
    main()
