"""Where a problem's expressions have features so narrow that random points would miss them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import scipy.ndimage
import sympy
from sympy import Expr

from kacflow.problem.domain import Interval
from kacflow.problem.forms.properties import is_closed_form
from kacflow.problem.language.symbolic import Exp, Step, names_in
from kacflow.problem.problem import Problem
from kacflow.spaces.evaluate import Evaluator

_PROBE_SIZES = {1: 4097, 2: 129, 3: 33, 4: 13}
_MAX_MINIMA = 32  # for one part of an expression
_MAX_WIDTH, _MIN_WIDTH = 0.01, 1e-10  # as shares of a span
_FRONT_FUNCTIONS = (sympy.tanh, sympy.erf, sympy.atan)


@dataclass(frozen=True)
class NarrowFeature:
    """One point of a feature, and its half-width along each coordinate that it depends on."""

    centre: dict[str, float]
    widths: dict[str, float]
    is_peak: bool  # and not a front, which points on either side of it would notice


def narrow_features(expression: Expr, problem: Problem) -> list[NarrowFeature]:
    """Pulses, spots, thin layers and fronts that are under a hundredth of some span wide."""
    parts = expression.atoms(Exp, Step, sympy.cosh, sympy.Pow, *_FRONT_FUNCTIONS)
    return [
        feature
        for part in sorted(parts, key=sympy.default_sort_key)
        if not part.is_Pow or part.exp.is_negative
        if names_in(part.args[0]) and is_closed_form(part.args[0], problem)
        for feature in _features_of(part, problem)
    ]


@lru_cache(maxsize=256)
def _features_of(part: Expr, problem: Problem) -> list[NarrowFeature]:
    """A function's argument is broad even where the function is not, so it can be searched."""
    argument = part.args[0]
    spans = {n: span for n, span in problem.domain.spans.items() if n in names_in(argument)}

    def level(shares: np.ndarray) -> np.ndarray:
        values = Evaluator(_from_unit_box(spans, shares))(argument)
        return np.nan_to_num(values + 0 * shares[0], nan=np.inf)

    probe = np.indices((_PROBE_SIZES[len(spans)],) * len(spans)) / (_PROBE_SIZES[len(spans)] - 1)
    if isinstance(part, Step):  # the middle of the smaller side
        sign = 1 if np.median(level(probe)) > 0 else -1
        centres = _minima(lambda shares: sign * level(shares), probe)
        centres = centres[:, sign * level(centres) < 0]
    else:
        centres = _minima(lambda shares: np.abs(level(shares)), probe)
    is_relative = isinstance(part, Step | sympy.Pow)
    centres = centres if is_relative else centres[:, np.abs(level(centres)) < 5]
    changes = np.abs(level(centres)) if is_relative else np.ones(centres.shape[1])
    widths = np.array(list(_widths(level, centres, changes)))
    lengths = np.array([span.length for span in spans.values()])
    return [
        NarrowFeature(
            {name: float(x) for name, x in _from_unit_box(spans, centre).items()},
            dict(zip(spans, (width * lengths).tolist(), strict=True)),
            not isinstance(part, _FRONT_FUNCTIONS),
        )
        for centre, width in zip(centres.T, widths.T, strict=True)
        if _MIN_WIDTH < width.min() < _MAX_WIDTH
    ]


def _from_unit_box(spans: dict[str, Interval], shares: np.ndarray) -> dict[str, np.ndarray]:
    return {n: s.low + s.length * own for (n, s), own in zip(spans.items(), shares, strict=True)}


def _minima(height: Callable[[np.ndarray], np.ndarray], probe: np.ndarray) -> np.ndarray:
    """(coordinates, minima): the probe's local minima, each refined by a shrinking stencil."""
    heights, count = height(probe), len(probe)
    least = heights == scipy.ndimage.minimum_filter(heights, 3, mode="nearest")
    least &= heights < scipy.ndimage.maximum_filter(heights, 3, mode="nearest")
    centres = probe[:, least][:, :: 1 + least.sum() // _MAX_MINIMA]
    stencil = np.indices((5,) * count).reshape(count, 1, -1) / 2 - 1
    stencil = stencil[..., np.argsort(np.abs(stencil).sum(axis=(0, 1)))]  # a tie stays put
    for halvings in range(36):
        tried = np.clip(centres[..., None] + stencil / len(heights) / 2**halvings, 0, 1)
        centres = tried[:, np.arange(centres.shape[1]), height(tried).argmin(axis=1)]
    return np.asarray(centres)


def _widths(
    level: Callable[[np.ndarray], np.ndarray], centres: np.ndarray, changes: np.ndarray
) -> Iterator[np.ndarray]:
    """For each coordinate, the least distance from each centre over which the level changes so."""
    distances = np.geomspace(_MIN_WIDTH / 10, 1, 200)
    for direction in np.eye(len(centres))[..., None, None]:
        moved = [np.clip(centres[..., None] + s * direction * distances, 0, 1) for s in (-1, 1)]
        with np.errstate(all="ignore"):
            changed = np.max([np.abs(level(m) - level(centres)[:, None]) for m in moved], axis=0)
        yield np.where(changed >= changes[:, None], distances, 1).min(axis=1)
