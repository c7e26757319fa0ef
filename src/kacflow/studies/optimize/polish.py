"""Carrying the search on with a coarse classical solver, where the surrogate proves poor.

In a corner of the family a surrogate can have optima of its own, which no offset removes.
"""

from collections.abc import Sequence

import numpy as np

from kacflow.defaults import optimize as defaults
from kacflow.studies.optimize.landscape import Correction, Landscape
from kacflow.studies.optimize.over_time import Series
from kacflow.studies.optimize.search import Aim, Search
from kacflow.studies.optimize.solves import Level


class _OnSolver(Landscape):
    """The same goals on one level of a solver, along the `moving` coordinates alone."""

    def __init__(
        self, source: Landscape, level: Level, vector: np.ndarray, moving: np.ndarray
    ) -> None:
        vars(self).update(vars(source))
        self.bounds = np.where(moving, source.bounds, vector)
        self._level, self._moving, self._known = level, moving, dict[bytes, Series]()

    def solved(self, vectors: Sequence[np.ndarray]) -> list[Series]:
        """Return the solves at these vectors. Those that are new are made together."""
        if new := [each for each in vectors if each.tobytes() not in self._known]:
            solves = self.solves.on_level(new, self._level)
            self._known |= zip(map(np.ndarray.tobytes, new), solves, strict=True)
        return [self._known[each.tobytes()] for each in vectors]

    def beside(self, vector: np.ndarray) -> list[np.ndarray]:
        """Return a vector, and then one step inwards from it along each moving coordinate."""
        steps = np.diag(np.where(vector > 0, -defaults.SOLVER_STEP, defaults.SOLVER_STEP))
        return [vector, *(vector + steps[self._moving])]

    def series(self, vector: np.ndarray, correction: Correction | None = None) -> Series:
        return self.solved([vector])[0]

    def jacobian(self, vector: np.ndarray, correction: Correction) -> np.ndarray:
        self.solved(vectors := self.beside(vector))
        rows = np.array([self.rows(each, correction) for each in vectors])
        return np.asarray((np.linalg.pinv(np.array(vectors[1:]) - vector) @ (rows[1:] - rows[0])).T)


def polished(
    landscape: Landscape, aim: Aim, vector: np.ndarray, level: Level, gap: float
) -> Correction | None:
    """Search on from a vector at which the surrogate is off by `gap` spreads.

    Returns:
        A correction with the solver's slopes, at the optimum. None if solves are too dear.
    """
    moving = _in_doubt(landscape, aim, vector, gap)
    affordable = int(defaults.POLISH_SECONDS / level.seconds / (moving.sum() + 1))
    is_few = 0 < moving.sum() <= defaults.MAX_DIFFERENCED_COORDINATES
    if not is_few or affordable < defaults.MIN_POLISH_GRADIENTS:
        return None
    solver = _OnSolver(landscape, level, vector, moving)
    # This need only come near. The surrogate, with the last slopes, then meets the limits exactly.
    search = Search(solver, aim, landscape.uncorrected)
    end = search.approach(vector, min(affordable - 1, defaults.MAX_POLISH_ITERATIONS), gap)
    return landscape.correction(vectors := solver.beside(end), solver.solved(vectors))


def _in_doubt(landscape: Landscape, aim: Aim, vector: np.ndarray, gap: float) -> np.ndarray:
    """Return (size,): all but the coordinates at an end, from which the way in is clearly worse."""
    known, moving = landscape.uncorrected, np.ones(landscape.size, bool)
    here = landscape.excesses(vector, known)
    for index in np.flatnonzero((vector == landscape.bounds).any(axis=0)):
        inner = landscape.excesses(np.where(np.arange(landscape.size) == index, 0, vector), known)
        is_worse = aim.merit(inner) - aim.merit(here) > defaults.CLEAR_GAPS * gap
        makes_room = (inner - here)[np.isfinite(aim.caps)].min(initial=0) < -gap
        moving[index] = makes_room or not is_worse
    return moving
