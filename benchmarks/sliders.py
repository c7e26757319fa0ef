"""Measure the sliders of some trained runs, whose inputs are numbers, and print table rows.

    python benchmarks/sliders.py RUN...

A row has the seconds that they add to training, the megabytes of a page with them and no
other figure, the median milliseconds of one answer in Chromium, and those of a move with drawing.
"""

import sys
import tempfile
import time
from pathlib import Path

from kacflow.api.sliders import sliders_of
from kacflow.report.page import ReportFigures, render_report
from kacflow.runs import folder

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browser import in_browser

TIMINGS = """
const slider = one(".control [type=range]"), boxes = all(".control [type=text]");
const inputs = Object.fromEntries(boxes.map(box => [box.labels[0].textContent, Number(box.value)]));
async function median(work) {
  const times = [];
  for (let k = 0; k < 11; k++) {
    const start = performance.now();
    await work(k);
    times.push(performance.now() - start);
    await new Promise(resolve => setTimeout(resolve, 100));
  }
  return times.sort((a, b) => a - b)[5];
}
const move = k => { enter(slider, 90 * k); return new Promise(resolve => setTimeout(resolve)); };
return [await median(() => surrogate(inputs)), await median(move)];
"""

if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        run = folder.load(path)
        began = time.perf_counter()
        page = render_report(run.problem, run.result, ReportFigures(b"", []), sliders_of(run))
        seconds = time.perf_counter() - began
        with tempfile.TemporaryDirectory() as scratch:
            answer, move = in_browser(page.decode(), TIMINGS, Path(scratch))
        print(
            f"| {path.name} | {seconds:.1f} | {len(page) / 1e6:.1f} | {answer:.1f} | {move:.0f} |"
        )
