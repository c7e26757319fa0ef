"""A posterior as intervals and bands, and as a table with a row for each draw."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.special

from kacflow.defaults import fit as defaults
from kacflow.defaults.estimators import INTERVAL_QUANTILE
from kacflow.files.dimensions import SAMPLE_DIM
from kacflow.studies.fit.forward import Forward
from kacflow.studies.fit.posterior import Posterior
from kacflow.studies.fit.readings import Readings
from kacflow.studies.fit.search import Search
from kacflow.studies.fit.surrogate_error import spread_over

_TAIL = 1 - INTERVAL_QUANTILE


@dataclass(frozen=True, eq=False)
class Fitted:
    """All that a fit found."""

    forward: Forward
    readings: Readings
    search: Search
    posterior: Posterior

    @cached_property
    def entries(self) -> np.ndarray:
        """(1 + draws, size): the family's vector of the best fit, and then of each draw."""
        normals = np.vstack([self.search.best.vector, self.posterior.vectors])
        return np.asarray(self.forward.coordinates.from_normal(normals, np))

    def input(self, name: str) -> np.ndarray:
        """Return (1 + draws, *shape): an input at the best fit, and then at each draw."""
        return np.asarray(self.forward.coordinates.free[name].value(self.entries))

    @cached_property
    def outputs(self) -> dict[str, np.ndarray]:
        """Each output likewise, (1 + draws, times), as the surrogate gives it."""
        if not self.forward.output_names:
            return {}
        normals = np.vstack([self.search.best.vector, self.posterior.vectors])
        distinct, rows = np.unique(normals, axis=0, return_inverse=True)
        values = self.forward.outputs.each(distinct)[rows.ravel()]
        return dict(zip(self.forward.output_names, values.swapaxes(0, 1), strict=True))

    def unknown_summaries(self, pressing: dict[str, str]) -> dict[str, dict[str, Any]]:
        """Return each input's `value` and 95% interval, as an inverse problem does."""
        coordinates, summaries = self.forward.coordinates, {}
        for name, free in coordinates.free.items():
            values = self.input(name)
            if name in coordinates.numbers:
                ends = _interval(self.entries[1:, free.indices.start], free.is_bounded)
                low, high = free.value(np.outer(ends, np.ones(coordinates.size)))
                more: dict[str, Any] = {"modes": modes} if (modes := _modes(values[1:])) else {}
                summary = _summary(values[0], low, high)
            else:
                summary = _band(values, scipy.special.ndtri(INTERVAL_QUANTILE) * free.remainder)
                more = {"at": {a: line.tolist() for a, line in coordinates.nodes(name).items()}}
            summaries[name] = summary | {"on_bound": pressing.get(name)} | more
        return summaries

    def output_summaries(self) -> dict[str, dict[str, Any]]:
        """Return each output's likewise, widened by the surrogate's error in it."""
        times, pairs = (
            self.forward.output_times,
            zip(self.outputs, self.search.errors.outputs, strict=True),
        )
        if times is None:
            return {name: _band(self.outputs[name][:, 0], errors[0]) for name, errors in pairs}
        at = {"at": {"t": times.tolist()}}
        return {name: _band(self.outputs[name], errors) | at for name, errors in pairs}

    def observation_summaries(self) -> dict[str, dict[str, Any]]:
        """Return each series' count and misfit, its noise, and the surrogate's error there."""
        residuals, summaries = self.search.best.predicted - self.readings.values, {}
        for index, series in enumerate(self.readings.series):
            rows = self.readings.owners == index
            summaries[series.name] = {
                "count": len(series.values),
                "misfit": float(np.sqrt(np.mean(residuals[rows] ** 2))),
                "noise": float(self.search.noise.std[rows][0]),
                "given_noise": series.noise,
                "error": float(np.sqrt(np.mean(self.search.errors.readings[rows] ** 2))),
            }
        return summaries

    def cases(self) -> dict[str, np.ndarray]:
        """Return the table's columns. A function has one for each of up to 101 of its nodes."""
        coordinates, count = self.forward.coordinates, len(self.posterior.vectors)
        columns = {SAMPLE_DIM: np.arange(count)}
        given = {*self.forward.layout.cases, *self.forward.histories}
        for name in coordinates.model.problem.random:
            if name in coordinates.free:
                columns |= _by_node(name, self.input(name)[1:], coordinates.nodes(name))
            elif name not in given and not np.ptp(coordinates.fixed[name]):
                columns[name] = np.full(count, coordinates.fixed[name].flat[0])
        times = self.forward.output_times
        for name, values in self.outputs.items():
            columns |= _by_node(name, values[1:], {} if times is None else {"t": times})
        return columns


def _summary(value: Any, low: Any, high: Any) -> dict[str, Any]:
    ends = {"value": value, "low": np.minimum(low, value), "high": np.maximum(high, value)}
    return {key: np.asarray(end).tolist() for key, end in ends.items()}


def _band(values: np.ndarray, margin: Any) -> dict[str, Any]:
    """Summarise (1 + draws, ...), with each side widened by an independent 95% `margin`."""
    low, middle, high = np.quantile(values[1:], [_TAIL, 0.5, 1 - _TAIL], axis=0)
    below, above = np.hypot(middle - low, margin), np.hypot(high - middle, margin)
    return _summary(values[0], middle - below, middle + above)


def _interval(entries: np.ndarray, is_bounded: bool) -> np.ndarray:
    """Return the central interval, or one from an end of the range if that is clearly shorter."""
    low, high, above, below = np.quantile(entries, [_TAIL, 1 - _TAIL, 2 * _TAIL, 1 - 2 * _TAIL])
    sided = min([-1, below], [above, 1], key=np.ptp)
    is_shorter = is_bounded and np.ptp(sided) < defaults.ONE_SIDED_RATIO * (high - low)
    return np.array(sided if is_shorter else [low, high], float)


def _modes(draws: np.ndarray) -> list[dict[str, float]]:
    """Return the clusters of a number's draws, with the `share` of each, if there are several."""
    ordered = np.sort(draws)
    least = int(defaults.MIN_MODE_SHARE * len(ordered))
    inner = ordered[least : len(ordered) - least]
    cuts = least + 1 + np.flatnonzero(np.diff(inner) > defaults.MODE_GAP * np.ptp(inner))
    return [
        _band(np.append(np.median(part), part), 0) | {"share": len(part) / len(ordered)}
        for part in (np.split(ordered, cuts) if len(cuts) else ())
    ]


def _by_node(name: str, values: np.ndarray, lines: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return columns such as P(t=7.5), from draws (N, *shape) on a grid or at a mesh's nodes."""
    if not lines:
        return {name: values.reshape(len(values))}
    is_grid, flat = values.ndim > len(lines), values.reshape(len(values), -1)
    places = np.meshgrid(*lines.values(), indexing="ij") if is_grid else list(lines.values())
    columns = {}
    for node in spread_over(np.arange(flat.shape[1]), defaults.TABLE_NODES):
        place = " ".join(f"{a}={p.flat[node]:.6g}" for a, p in zip(lines, places, strict=True))
        columns[f"{name}({place})"] = flat[:, node]
    return columns
