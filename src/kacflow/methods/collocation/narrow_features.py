"""Where a problem's expressions have features so narrow that random points would miss them.

The search works in the unit box, on arrays of positions shaped (coordinates, ...).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import scipy.ndimage
import sympy
from sympy import Expr

from kacflow.defaults import collocation as defaults
from kacflow.problem.domain import Interval
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.properties import is_closed_form
from kacflow.problem.language.symbolic import Exp, Step, names_in
from kacflow.problem.problem import Problem

_MIN_WIDTH = 1e-10  # as a fraction of a span; anything narrower is a point
_FRONT_FUNCTIONS = (sympy.tanh, sympy.erf, sympy.atan)


@dataclass(frozen=True)
class NarrowFeature:
    """One point of a feature, and its half-width along each coordinate that it depends on."""

    centre: dict[str, float]
    widths: dict[str, float]
    is_peak: bool  # and not a front, which points on either side of it would notice


def narrow_features(expression: Expr, problem: Problem) -> list[NarrowFeature]:
    """Find the pulses, spots, thin layers and fronts that are narrow beside some span."""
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
    """Search a function's argument, which is broad even where the function is not."""
    argument = part.args[0]
    spans = {n: span for n, span in problem.domain.spans.items() if n in names_in(argument)}

    def level(positions: np.ndarray) -> np.ndarray:
        values = Evaluator(_from_unit_box(spans, positions))(argument)
        return np.nan_to_num(values + 0 * positions[0], nan=np.inf)

    size = defaults.FEATURE_GRID_SIZES[len(spans)]
    grid = np.indices((size,) * len(spans)) / (size - 1)
    if isinstance(part, Step):  # the middle of the smaller side
        sign = 1 if np.median(level(grid)) > 0 else -1
        centres = _minima(lambda positions: sign * level(positions), grid)
        centres = centres[:, sign * level(centres) < 0]
    else:
        centres = _minima(lambda positions: np.abs(level(positions)), grid)
    # A step or a power has no scale of its own, and ends where its argument changes by itself.
    if isinstance(part, Step | sympy.Pow):
        changes = np.abs(level(centres))
    else:
        centres = centres[:, np.abs(level(centres)) < defaults.MAX_FEATURE_ARGUMENT]
        changes = np.ones(centres.shape[1])
    widths = np.array(list(_widths(level, centres, changes)))
    lengths = np.array([span.length for span in spans.values()])
    return [
        NarrowFeature(
            {name: float(x) for name, x in _from_unit_box(spans, centre).items()},
            dict(zip(spans, (width * lengths).tolist(), strict=True)),
            not isinstance(part, _FRONT_FUNCTIONS),
        )
        for centre, width in zip(centres.T, widths.T, strict=True)
        if _MIN_WIDTH < width.min() < defaults.NARROW_FEATURE_WIDTH
    ]


def _from_unit_box(spans: dict[str, Interval], positions: np.ndarray) -> dict[str, np.ndarray]:
    pairs = zip(spans.items(), positions, strict=True)
    return {name: span.low + span.length * along for (name, span), along in pairs}


def _minima(height: Callable[[np.ndarray], np.ndarray], grid: np.ndarray) -> np.ndarray:
    """Return the grid's local minima (coordinates, minima), refined by a shrinking stencil."""
    heights, dimensions = height(grid), len(grid)
    is_minimum = heights == scipy.ndimage.minimum_filter(heights, 3, mode="nearest")
    is_minimum &= heights < scipy.ndimage.maximum_filter(heights, 3, mode="nearest")
    centres = grid[:, is_minimum][:, :: 1 + is_minimum.sum() // defaults.MAX_FEATURES]
    stencil = np.indices((5,) * dimensions).reshape(dimensions, 1, -1) / 2 - 1
    stencil = stencil[..., np.argsort(np.abs(stencil).sum(axis=(0, 1)))]  # a tie stays put
    for halvings in range(36):
        tried = np.clip(centres[..., None] + stencil / len(heights) / 2**halvings, 0, 1)
        centres = tried[:, np.arange(centres.shape[1]), height(tried).argmin(axis=1)]
    return np.asarray(centres)


def _widths(
    level: Callable[[np.ndarray], np.ndarray], centres: np.ndarray, changes: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield, by coordinate, the least distance from each centre at which the level changes so."""
    distances = np.geomspace(_MIN_WIDTH / 10, 1, 200)
    for direction in np.eye(len(centres))[..., None, None]:
        moved = [np.clip(centres[..., None] + s * direction * distances, 0, 1) for s in (-1, 1)]
        with np.errstate(all="ignore"):
            changed = np.max([np.abs(level(m) - level(centres)[:, None]) for m in moved], axis=0)
        yield np.where(changed >= changes[:, None], distances, 1).min(axis=1)
