"""Export each run as ONNX, and time ONNX Runtime against `predict`, as rows of a table.

Both answer the same inputs at one time, with every field, output and error, on every core.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime

import kacflow

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from onnx_files import questions

COUNTS = (1, 1000)


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def best(function, *arguments, **options):
    """The least of a few times, of which the first may include compiling."""
    times = [seconds(function, *arguments, **options) for _ in range(2)]
    while sum(times[1:]) < 0.3 and len(times) < 20:
        times.append(seconds(function, *arguments, **options))
    return min(times)


def milliseconds(taken):
    rounded = float(f"{1e3 * taken:.2g}")
    return f"{rounded:,g} ms"


def measure(run, path, only):
    model = kacflow.load(run)
    export = seconds(kacflow.export, model, path, only=only)
    session = onnxruntime.InferenceSession(path)
    cells = [run.name, f"{path.stat().st_size / 1e6:.2f} MB", f"{export:.1f} s"]
    for count in COUNTS:
        feed, predict = questions(model, count)
        cells += [milliseconds(each) for each in (best(session.run, None, feed), best(predict))]
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", help="the results that the file gives")
    options = parser.parse_args()
    headings = [f"{name}, {count:,}" for count in COUNTS for name in ("ONNX Runtime", "`predict`")]
    print("| Run | File | Export |", " | ".join(headings), "|")
    with tempfile.TemporaryDirectory() as folder:
        for run in options.runs:
            cells = measure(run, Path(folder, "model.onnx"), options.only)
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
