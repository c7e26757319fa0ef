"""Solving an optimum classically, and moving it until the constraints hold in that solve.

Each solve corrects the surrogate by their gap there, and the search is run again from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kacflow.defaults import optimize as defaults
from kacflow.studies.optimize.landscape import Correction, Landscape
from kacflow.studies.optimize.over_time import Series
from kacflow.studies.optimize.search import Aim, Optimum, Search, best_of


@dataclass(frozen=True, eq=False)
class Check:
    """A classical solve at one vector. The other arrays are (goals,).

    Attributes:
        excesses: As `Landscape.excesses` gives them.
        errors: The solve's own error in each goal's value.
        holds: Whether each constraint holds, as it was written. True for an objective.
    """

    vector: np.ndarray
    series: Series
    excesses: np.ndarray
    errors: np.ndarray
    holds: np.ndarray

    @classmethod
    def at(cls, landscape: Landscape, vector: np.ndarray) -> "Check":
        """Solve at a vector."""
        (series,), goals = landscape.responses.solved([vector]), landscape.goals
        excesses = landscape.excesses_of(series)
        errors = np.array([series.error(g.value) + series.spacing_error(g.value) for g in goals])
        allowed = np.fmax(errors / landscape.spreads, defaults.EQUALITY_TOLERANCE)
        holds = []
        for goal, excess, tolerance in zip(goals, excesses, allowed, strict=True):
            over = goal.sign * (series.value(goal.value) - goal.limit)
            tests = {"==": excess <= tolerance, "<": over < 0, ">": over < 0}
            holds.append(goal.is_objective or tests.get(goal.relation, over <= 0))
        return cls(vector, series, excesses, errors, np.array(holds))


def best_check(checks: Sequence[Check], aim: Aim) -> Check:
    """Return the best in which every constraint holds, or else the nearest to that."""
    if holding := [check for check in checks if check.holds.all()]:
        return min(holding, key=lambda check: aim.merit(check.excesses))
    return min(checks, key=lambda check: aim.violation(check.excesses))


@dataclass(frozen=True, eq=False)
class Verifier:
    """Verifies the optima of one aim. A gain below `gain_rtol` is not worth another solve."""

    landscape: Landscape
    aim: Aim
    gain_rtol: float = defaults.WORTHWHILE_GAIN

    def search(
        self, correction: Correction, starts: Sequence, margins: np.ndarray
    ) -> list[Optimum]:
        """Search inside the limits by `margins` (goals,), or as near as they leave room for."""
        landscape, aim = self.landscape, self.aim
        is_sloped = any(slopes is not None for _, slopes in correction.readings.values())
        whole = Search(landscape, aim, correction, defaults.TRUST_RADIUS if is_sloped else np.inf)
        # Nothing is inside the limit 0 on an area over a threshold.
        has_room = ~landscape.is_equality & ~self._is_at_floor(correction)
        inner = replace(aim, caps=aim.caps - has_room * np.fmax(margins, defaults.MIN_MARGIN))
        optima = replace(whole, aim=inner).run(starts)
        if best_of(optima).is_feasible:
            return optima
        optima = [whole.assess(each.vector) for each in optima]
        best = best_of(optima)
        return [whole.descend(best.vector)] if best.is_feasible and not margins.any() else optima

    def _is_at_floor(self, correction: Correction) -> np.ndarray:
        landscape = self.landscape
        if not landscape.responses.has_thresholds:
            return np.zeros(len(landscape.goals), bool)
        excesses = [landscape.excesses(each, correction) for each in landscape.samples]
        return np.asarray(np.min(excesses, axis=0) == 0)

    def best(self, optima: Sequence[Optimum], errors: np.ndarray) -> Check:
        """Verify the best optimum, and any other that the surrogate's error could put before it.

        `errors` (goals,) are those stated at the best, in spreads, or NaN.
        """
        landscape, aim, first = self.landscape, self.aim, best_of(optima)
        checks, tried = [self.corrected(first.vector)], [first]
        gaps = checks[0].excesses - landscape.excesses(checks[0].vector, landscape.uncorrected)
        doubts = 2 * np.fmax(errors, np.abs(gaps))
        in_merit, in_limits = (aim.weights * doubts).max(), doubts[np.isfinite(aim.caps)].sum()
        for rival in sorted(optima, key=lambda each: (not each.is_feasible, each.merit)):
            best = best_check(checks, aim)
            could_lead = rival.merit < aim.merit(best.excesses) + in_merit or not best.holds.all()
            is_new = all(_is_distinct(rival, other) for other in tried)
            if could_lead and is_new and rival.violation <= in_limits + defaults.FEASIBLE:
                checks.append(self.corrected(rival.vector))
                tried.append(rival)
            if len(tried) > defaults.MAX_RIVALS:
                break
        return best_check(checks, aim)

    def corrected(self, vector: np.ndarray) -> Check:
        """Solve at an optimum of the surrogate, and at each corrected one, and return the best."""
        landscape, aim = self.landscape, self.aim
        checks, share, correction = list[Check](), defaults.MARGIN_SHARE, landscape.uncorrected
        for _ in range(defaults.MAX_CORRECTIONS):
            checks.append(check := Check.at(landscape, vector))
            surprise = np.abs(check.excesses - landscape.excesses(vector, correction))
            if len(checks) > 1 and not check.holds.all():
                share *= defaults.MARGIN_GROWTH
            correction = self._correction(check)
            following = best_of(self.search(correction, [vector], share * surprise))
            if self._is_done(checks, following):
                break
            vector = following.vector
        best = best_check(checks, aim)
        is_cut = landscape.responses.has_thresholds or any(each.holds.all() for each in checks)
        return self._bisected(checks) if is_cut and not checks[-1].holds.all() else best

    def _correction(self, check: Check) -> Correction:
        """Return the gap at a solve. Where that is large, the surrogate's slopes are wrong too."""
        landscape, vector = self.landscape, check.vector
        gaps = np.abs(check.excesses - landscape.excesses(vector, landscape.uncorrected))
        is_poor = (gaps > np.fmax(defaults.POOR_GAP, 3 * check.errors / landscape.spreads)).any()
        is_smooth = not landscape.responses.has_thresholds
        if not (is_poor and is_smooth and landscape.size <= defaults.MAX_SLOPE_COORDINATES):
            return landscape.correction([vector], [check.series])
        steps = np.diag(np.where(vector > 0, -defaults.SLOPE_STEP, defaults.SLOPE_STEP))
        vectors = [vector, *(vector + steps)]  # in one batch, so that they share a mesh
        sloped = landscape.correction(vectors, landscape.responses.solved(vectors))
        level = landscape.correction([vector], [check.series])
        readings = {n: (gap, sloped.readings[n][1]) for n, (gap, _) in level.readings.items()}
        return replace(level, readings=readings)

    def _is_done(self, checks: list[Check], following: Optimum) -> bool:
        """Return whether the corrected surrogate promises too little from another solve."""
        aim, latest, best = self.aim, checks[-1], best_check(checks, self.aim)
        if any(np.array_equal(check.vector, following.vector) for check in checks):
            return True
        errors = np.nan_to_num(latest.errors / self.landscape.spreads)
        if not following.is_feasible:
            violation = aim.violation(latest.excesses)
            return following.violation > (1 - defaults.RESOLVED_GAIN) * violation
        size = min(1, np.abs(latest.excesses * aim.weights).max())
        resolved = defaults.RESOLVED_GAIN * (errors * aim.weights).max()
        gain = aim.merit(best.excesses) - following.merit
        return bool(best.holds.all()) and gain <= max(self.gain_rtol * size, resolved, defaults.TIE)

    def _bisected(self, checks: list[Check]) -> Check:
        """Halve the way from the last check, which fails, to one that holds.

        No correction of the surrogate says where a threshold is crossed.
        """
        aim, failing = self.aim, checks[-1]
        if not (holding := best_check(checks, aim)).holds.all():
            if (safe := self._safe_sample(failing.vector)) is None:
                return holding
            if not (holding := Check.at(self.landscape, safe)).holds.all():
                return best_check([*checks, holding], aim)
        for _ in range(defaults.MAX_BISECTIONS):
            if aim.merit(holding.excesses) - aim.merit(failing.excesses) <= self.gain_rtol:
                break
            checks.append(holding)
            middle = Check.at(self.landscape, (holding.vector + failing.vector) / 2)
            holding, failing = (middle, failing) if middle.holds.all() else (holding, middle)
        return best_check([*checks, holding], aim)

    def _safe_sample(self, near: np.ndarray) -> np.ndarray | None:
        """Return a feasible sample that is near a vector, but not at the edge of those feasible."""
        search = Search(self.landscape, self.aim, self.landscape.uncorrected)
        feasible = [each for each in map(search.assess, self.landscape.samples) if each.is_feasible]
        feasible.sort(key=lambda each: float(np.linalg.norm(each.vector - near)))
        close = feasible[: 1 + len(feasible) // 4]
        return max(close, key=lambda each: each.merit).vector if close else None


def _is_distinct(first: Optimum, second: Optimum) -> bool:
    """Return whether two optima lie apart, and not along one level valley."""
    return not first.ties(second) and np.abs(first.vector - second.vector).max() > defaults.DISTINCT
