"""The plots of Sobol indices."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from kacflow.studies.sensitivity.estimator import Indices

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = 3
_MAX_BARS = 12
_MAX_CURVES = 8
_SCATTERED_INPUTS = 3  # for each output
_SCATTERED_OUTPUTS = 6


def draw_plots(
    indices: Mapping[str, Indices],
    inputs: list[str],
    times: np.ndarray | None,
    cases: Mapping[str, np.ndarray],
) -> Iterator[tuple[str, "Figure"]]:
    """Yield the indices as bars and against time, and the outputs against their leading inputs."""
    if varying := {
        n: each for n, each in indices.items() if np.isfinite(each.value[..., -1]).all()
    }:
        figure, panels = _grid(len(varying), 1.2 + 0.36 * min(len(inputs), _MAX_BARS))
        for panel, (name, each) in zip(panels, varying.items(), strict=True):
            _plot_bars(panel, name, each, inputs)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
        yield "The share of each variance that is due to each input, with 95% intervals.", figure
    if times is not None and len(times) > 1:
        figure, panels = _grid(len(indices), 2.8)
        for panel, (name, each) in zip(panels, indices.items(), strict=True):
            _plot_against_time(panel, name, each, inputs, times)
        yield "Total indices against time, wherever a result varies by more than its error.", figure
    pairs = [
        (output, name)
        for output in [name for name in varying if name in cases][:_SCATTERED_OUTPUTS]
        for name in [inputs[i] for i in _ranked(varying[output]) if inputs[i] in cases][
            :_SCATTERED_INPUTS
        ]
    ]
    if pairs:
        figure, panels = _grid(len(pairs), 2.6, min(_COLUMNS, len(pairs) // len(dict(pairs))))
        for panel, (output, name) in zip(panels, pairs, strict=True):
            panel.plot(cases[name], cases[output], ".", markersize=2, alpha=0.6)
            panel.set(xlabel=name, ylabel=output)
            panel.locator_params(nbins=5)
        yield "Each output against the inputs that move it most, for the table's cases.", figure


def _grid(count: int, height: float, columns: int = _COLUMNS) -> tuple["Figure", list["Axes"]]:
    from matplotlib.figure import Figure

    rows, columns = math.ceil(count / columns), min(count, columns)
    figure = Figure(figsize=(max(5, 3.7 * columns), height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _ranked(indices: Indices) -> np.ndarray:
    return np.argsort(-indices.value[1, :, -1])


def _plot_bars(panel: "Axes", result: str, indices: Indices, inputs: list[str]) -> None:
    shown = _ranked(indices)[:_MAX_BARS]
    for order, label in enumerate(("first order", "total")):
        value, low, high = (e[order, shown, -1] for e in (indices.value, indices.low, indices.high))
        spread = np.maximum([value - low, high - value], 0)
        panel.barh(np.arange(len(shown)) + 0.4 * order - 0.2, value, 0.4, xerr=spread, label=label)
    panel.set_yticks(range(len(shown)), [inputs[index] for index in shown])
    panel.set(title=result, xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))


def _plot_against_time(
    panel: "Axes", result: str, indices: Indices, inputs: list[str], times: np.ndarray
) -> None:
    for index in np.sort(np.argsort(-np.nan_to_num(indices.value[1]).max(axis=1))[:_MAX_CURVES]):
        panel.plot(times, indices.value[1, index], f"C{index}.-", label=f" {inputs[index]}")
        ends = indices.low[1, index], indices.high[1, index]
        panel.fill_between(times, *ends, color=f"C{index}", alpha=0.2, linewidth=0)
    panel.set(title=result, xlabel="t", xlim=(times.min(), times.max()), ylim=(-0.02, 1.02))
    panel.legend(fontsize="small")
