"""Solving an optimum classically, and moving it until the constraints hold in that solve.

Each solve corrects the surrogate by their gap there, and the search is run again from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kacflow.defaults import optimize as defaults
from kacflow.studies.optimize.landscape import Correction, Landscape
from kacflow.studies.optimize.over_time import Series
from kacflow.studies.optimize.polish import polished
from kacflow.studies.optimize.search import Aim, Optimum, Search, best_of
from kacflow.studies.optimize.solves import Level


@dataclass(frozen=True, eq=False)
class Check:
    """A classical solve at one vector. The other arrays are (goals,).

    Attributes:
        excesses: As `Landscape.excesses` gives them.
        errors: The solve's own error in each goal's value.
        holds: Whether each constraint holds, as it was written. True for an objective.
        level: The solver's finest, if it can solve other vectors too.
    """

    vector: np.ndarray
    series: Series
    excesses: np.ndarray
    errors: np.ndarray
    holds: np.ndarray
    level: Level | None

    @classmethod
    def at(cls, landscape: Landscape, vector: np.ndarray, seconds: float) -> "Check":
        """Solve at a vector, on levels that take up to so many nominal seconds."""
        (series, level), goals = landscape.solves.refined(vector, seconds), landscape.goals
        excesses = landscape.excesses_of(series)
        errors = np.array([series.error(g.value) + series.spacing_error(g.value) for g in goals])
        allowed = np.fmax(errors / landscape.spreads, defaults.EQUALITY_TOLERANCE)
        holds = []
        for index, goal in enumerate(goals):
            over = goal.sign * (series.value(goal.value) - goal.limit)
            tests = {"==": excesses[index] <= allowed[index], "<": over < 0, ">": over < 0}
            holds.append(
                goal.is_objective or tests.get(goal.relation, over <= landscape.slacks[index])
            )
        return cls(vector, series, excesses, errors, np.array(holds), level)


def best_check(checks: Sequence[Check], aim: Aim) -> Check:
    """Return the best in which every constraint holds, or else the nearest to that."""
    if holding := [check for check in checks if check.holds.all()]:
        return min(holding, key=lambda check: aim.merit(check.excesses))
    return min(checks, key=lambda check: aim.violation(check.excesses))


@dataclass(frozen=True, eq=False)
class Verifier:
    """Verifies the optima of one aim.

    A gain below `gain_rtol` is not worth another solve, and `seconds` limits each.
    """

    landscape: Landscape
    aim: Aim
    gain_rtol: float = defaults.WORTHWHILE_GAIN
    seconds: float = defaults.SOLVE_SECONDS

    def search(
        self, correction: Correction, starts: Sequence, margins: np.ndarray
    ) -> list[Optimum]:
        """Search inside the limits by `margins` (goals,), or as near as they leave room for."""
        landscape, aim = self.landscape, self.aim
        whole = Search(landscape, aim, correction)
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

    def best(self, optima: Sequence[Optimum]) -> Check:
        """Verify the best optimum, once rough solves have shown which that is, and where."""
        landscape, rough = self.landscape, self._screened(optima)
        check = min(rough, key=self._promise)
        correction, level = landscape.uncorrected, check.level
        if level and (gap := self._resolved_gap(rough)) and not landscape.responses.has_thresholds:
            correction = polished(landscape, self.aim, check.vector, level, gap) or correction
        expected = np.maximum(self._typical_errors(check.vector), defaults.POOR_GAP)
        is_coarse = (check.errors / landscape.spreads > expected).any()
        final = self if is_coarse else replace(self, seconds=defaults.MODEST_SECONDS)
        if correction.has_slopes:
            margins = np.zeros(len(landscape.goals))
            vector = best_of(self.search(correction, [correction.centre], margins)).vector
            return final.corrected(vector, correction)
        is_final = landscape.responses.problem.domain.is_hypercube  # paths have one tolerance
        is_final |= bool(level and level.seconds > defaults.FINAL_SHARE * final.seconds)
        return final.corrected(check.vector, first=check if is_final else None)

    def _screened(self, optima: Sequence[Optimum]) -> list[Check]:
        """Solve roughly at the best optimum, and at each that its error could put before it."""
        landscape, aim, tried = self.landscape, self.aim, [first := best_of(optima)]
        checks = [Check.at(landscape, first.vector, defaults.ROUGH_SECONDS)]
        gaps = self._gaps(checks[0], landscape.uncorrected)
        doubts = 2 * np.fmax(self._typical_errors(first.vector), gaps)
        in_merit, in_limits = (aim.weights * doubts).max(), doubts[np.isfinite(aim.caps)].sum()
        for rival in sorted(optima, key=lambda each: (not each.is_feasible, each.merit)):
            could_lead = rival.merit < first.merit + in_merit or not first.is_feasible
            could_hold = rival.violation <= in_limits + defaults.FEASIBLE
            is_new = all(_is_distinct(rival, other) for other in tried)
            if could_lead and could_hold and is_new and len(tried) <= defaults.MAX_RIVALS:
                checks.append(Check.at(landscape, rival.vector, defaults.ROUGH_SECONDS))
                tried.append(rival)
        return checks

    def _typical_errors(self, vector: np.ndarray) -> np.ndarray:
        """Return (goals,): the errors that the surrogate is expected to have, in spreads or NaN."""
        landscape = self.landscape
        series = landscape.responses.with_typical_errors(landscape.series(vector))
        errors = np.array([series.error(goal.value) for goal in landscape.goals])
        return np.asarray(defaults.TYPICAL_ERRORS * errors / landscape.spreads)

    def _gaps(self, check: Check, correction: Correction) -> np.ndarray:
        """Return (goals,): how far a solve is from the corrected surrogate, in spreads."""
        own = check.series[np.isin(check.series.times, self.landscape.responses.times)]
        solved = self.landscape.excesses_of(own)
        return np.asarray(np.abs(solved - self.landscape.excesses(check.vector, correction)))

    def _promise(self, check: Check) -> tuple[float, float]:
        """Return the violation and the merit that correcting from a solve is likely to end at."""
        correction = self.landscape.correction([check.vector], [check.series])
        near = Search(self.landscape, self.aim, correction).descend(check.vector)
        return near.violation * (not near.is_feasible), near.merit

    def _resolved_gap(self, checks: list[Check]) -> float:
        """Return the surrogate's largest gap in a goal that decides the optimum, in spreads.

        It is 0 if each is within the solve's error or the surrogate's, or too small to matter.
        """
        largest = 0.0
        for check in checks:
            gaps = self._gaps(check, self.landscape.uncorrected)
            decides = (self.aim.weights > 0) | (check.excesses + 2 * gaps > self.aim.caps)
            floor = np.fmax(check.errors / self.landscape.spreads, defaults.POOR_GAP)
            floor = np.fmax(floor, self._typical_errors(check.vector))
            largest = max(largest, gaps[decides & (gaps > floor)].max(initial=0))
        return largest

    def corrected(
        self, vector: np.ndarray, correction: Correction | None = None, first: Check | None = None
    ) -> Check:
        """Solve at an optimum, and at each corrected one, and return the best.

        `correction` is that of the surrogate whose optimum it is, and `first` any solve there.
        """
        landscape, aim, share = self.landscape, self.aim, defaults.MARGIN_SHARE
        checks, correction = list[Check](), correction or landscape.uncorrected
        for _ in range(defaults.MAX_CORRECTIONS):
            check = first if first and not checks else Check.at(landscape, vector, self.seconds)
            checks.append(check)
            surprise = np.abs(check.excesses - landscape.excesses(vector, correction))
            if len(checks) > 1 and not check.holds.all():
                share *= defaults.MARGIN_GROWTH
            correction = landscape.correction([vector], [check.series]).with_slopes_of(correction)
            following = best_of(self.search(correction, [vector], share * surprise))
            if self._is_done(checks, following, landscape.excesses(following.vector, correction)):
                break
            vector = following.vector
        if landscape.responses.has_thresholds and not checks[-1].holds.all():
            return self._bisected(checks)
        return best_check(checks, aim)

    def _is_done(self, checks: list[Check], following: Optimum, excesses: np.ndarray) -> bool:
        """Return whether another solve promises too little, at an optimum with these excesses."""
        aim, latest, best = self.aim, checks[-1], best_check(checks, self.aim)
        if any(np.array_equal(check.vector, following.vector) for check in checks):
            return True
        if not following.is_feasible:
            violation = aim.violation(latest.excesses)
            return following.violation > (1 - defaults.NEARER_SHARE) * violation
        if not best.holds.all():
            return False
        # What is left may be room inside a limit that the solve itself cannot resolve.
        unresolved = defaults.RESOLVED_SHARE * np.nan_to_num(latest.errors / self.landscape.spreads)
        is_active = excesses > aim.caps - defaults.ACTIVE
        is_unresolved = ((excesses - best.excesses)[is_active] <= unresolved[is_active]).all()
        size = min(1, np.abs(latest.excesses * aim.weights).max())
        worthwhile = max(self.gain_rtol * size, (unresolved * aim.weights).max(), defaults.TIE)
        gain = aim.merit(best.excesses) - following.merit
        return gain <= worthwhile or bool(is_active.any() and is_unresolved and len(checks) > 1)

    def _bisected(self, checks: list[Check]) -> Check:
        """Halve the way from the last check, which fails, to one that holds.

        No correction of the surrogate says where a threshold is crossed.
        """
        aim, failing = self.aim, checks[-1]
        if not (holding := best_check(checks, aim)).holds.all():
            if (safe := self._safe_sample(failing.vector)) is None:
                return holding
            if not (holding := Check.at(self.landscape, safe, self.seconds)).holds.all():
                return best_check([*checks, holding], aim)
        for _ in range(defaults.MAX_BISECTIONS):
            if aim.merit(holding.excesses) - aim.merit(failing.excesses) <= self.gain_rtol:
                break
            checks.append(holding)
            middle = Check.at(self.landscape, (holding.vector + failing.vector) / 2, self.seconds)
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
