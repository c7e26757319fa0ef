"""What is known of each design that the study reports, as plain data and as a table's row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kacflow.defaults import optimize as defaults
from kacflow.studies.optimize.goals import Goal
from kacflow.studies.optimize.landscape import Landscape
from kacflow.studies.optimize.over_time import Series
from kacflow.studies.optimize.verification import Check


@dataclass(frozen=True, eq=False)
class Design:
    """One vector, with the surrogate's readings and stated errors, and any classical solve."""

    landscape: Landscape
    vector: np.ndarray
    stated: Series
    trusted: bool
    check: Check | None

    @classmethod
    def each(
        cls, landscape: Landscape, cases: Sequence[tuple[np.ndarray, Check | None]]
    ) -> list["Design"]:
        """Predict at these vectors."""
        stated, trusted = landscape.responses.stated([vector for vector, _ in cases])
        return [
            cls(landscape, vector, series, bool(is_trusted), check)
            for (vector, check), series, is_trusted in zip(cases, stated, trusted, strict=True)
        ]

    @property
    def inputs(self) -> dict[str, Any]:
        """Every input, in the problem's order, as the model takes it."""
        responses = self.landscape.responses
        inputs = responses.coordinates.inputs(self.vector, np) | responses.numbers(self.vector)
        return {name: inputs[name] for name in responses.readings.problem.random}

    def outputs(self, series: Series) -> tuple[dict[str, float], dict[str, float]]:
        """Return the outputs that are one number, at the end time, and their errors."""
        readings = self.landscape.responses.readings
        end = 0 if readings.problem.is_backward else -1
        values, errors = (
            {name: float(arrays[name][end]) for name in readings.shown}
            for arrays in (series.values, series.errors)
        )
        return values, errors

    def summary(self) -> dict[str, Any]:
        """Return its JSON keys."""
        outputs, errors = self.outputs(self.stated)
        verified, own = self.outputs(self.check.series) if self.check else (None, None)
        goals = [self._of_goal(*pair) for pair in enumerate(self.landscape.goals)]
        count = sum(goal.is_objective for goal in self.landscape.goals)
        summary = {
            "inputs": self.inputs,
            "outputs": outputs,
            "error": errors,
            "trusted": self.trusted,
            "verified": verified,
            "verified_error": own,
            "objectives": goals[:count],
            "constraints": goals[count:],
        }
        return summary | {"disagreements": _disagreements(summary) if self.check else {}}

    def _of_goal(self, index: int, goal: Goal) -> dict[str, Any]:
        entry: dict[str, Any] = {"expression": goal.text, "relation": goal.relation}
        entry |= {} if goal.is_objective else {"limit": goal.limit}
        entry |= {"value": self.stated.value(goal.value), "error": self.stated.error(goal.value)}
        if not (check := self.check):
            return entry
        entry |= {"verified": check.series.value(goal.value), "verified_error": check.errors[index]}
        if goal.is_objective:
            return entry
        within = np.fmax(defaults.ACTIVE, check.errors[index] / self.landscape.spreads[index])
        is_active = check.excesses[index] >= -within
        entry |= {"holds": check.holds[index], "active": is_active}
        if goal.through_time is not None and goal.relation != "==":
            # A limit that the start and the end both meet was likely meant for all times.
            values = check.series.at_every_time(goal.through_time)
            over = goal.sign * (values - goal.limit)
            if max(over[0], over[-1]) <= 0 < over.max():
                worst = over.argmax()
                entry["broken_at"] = {"t": check.series.times[worst], "value": values[worst]}
        return entry

    def row(self) -> dict[str, Any]:
        """Return its cells in the table. A history has one for each of its times."""
        responses, summary, row = self.landscape.responses, self.summary(), dict[str, Any]()
        for name, value in self.inputs.items():
            if not np.ndim(value):
                row[name] = value
            elif name in responses.readings.problem.time_inputs:
                knots = responses.coordinates.nodes(name)["t"]
                row |= {f"{name}(t={t:.10g})": each for t, each in zip(knots, value, strict=True)}
        for name, value in summary["outputs"].items():
            solved = (summary[key][name] if self.check else math.nan for key in _OF_A_SOLVE)
            row |= _cells(name, value, summary["error"][name], *solved)
        for goal in (*summary["objectives"], *summary["constraints"]):
            if goal["expression"] not in row:
                solved = (goal.get(key, math.nan) for key in _OF_A_SOLVE)
                row |= _cells(goal["expression"], goal["value"], goal["error"], *solved)
        if summary["constraints"]:
            row["feasible"] = self.is_feasible
        return row | {"trusted": self.trusted, "verified": self.check is not None}

    @property
    def is_feasible(self) -> bool:
        """Whether the constraints hold: in its solve, or else on the surrogate."""
        if self.check:
            return bool(self.check.holds.all())
        landscape = self.landscape
        excesses = landscape.excesses(self.vector, landscape.uncorrected)
        is_held = [not goal.is_objective for goal in landscape.goals]
        return bool((excesses[is_held] <= defaults.EQUALITY_TOLERANCE).all())

    @cached_property
    def profiles(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The surrogate as each free input alone changes, made to agree with the solve.

        For each input: the vectors (points, size), and the goals' values there (points, goals). A
        number runs through its range, and a function takes the samples' values.
        """
        landscape, profiles = self.landscape, {}
        count = defaults.DEAR_PROFILE_POINTS if landscape.is_dear else defaults.PROFILE_POINTS
        assert self.check
        correction = landscape.correction([self.vector], [self.check.series])
        for name, free in landscape.responses.coordinates.free.items():
            entries = landscape.samples[:count, free.indices]
            if not free.centre.ndim:
                low, high = landscape.bounds[:, free.indices.start]
                line = np.linspace(low, high, count)
                entries = np.union1d(line, self.vector[free.indices])[:, None]
            vectors = np.tile(self.vector, (len(entries), 1))
            vectors[:, free.indices] = entries
            series = [landscape.series(vector, correction) for vector in vectors]
            values = [[each.value(goal.value) for goal in landscape.goals] for each in series]
            profiles[name] = vectors, np.array(values)
        return profiles

    @cached_property
    def indifferent(self) -> list[str]:
        """The free inputs that change no objective and break no constraint, wherever they are."""
        landscape, goals = self.landscape, self.landscape.goals
        errors = np.array([self.stated.error(goal.value) for goal in goals]) / landscape.spreads
        unresolved = np.clip(np.nan_to_num(errors), defaults.INDIFFERENT, defaults.MAX_INDIFFERENT)

        def matters(index: int, values: np.ndarray) -> bool:
            goal = goals[index]
            if not np.ptp(values) > unresolved[index] * landscape.spreads[index]:
                return not np.isfinite(values).all()
            is_bound = goal.is_objective or goal.relation == "=="
            return is_bound or bool((goal.sign * (values - goal.limit) > 0).any())

        return [
            name
            for name, (_, values) in self.profiles.items()
            if not any(matters(*pair) for pair in enumerate(values.T))
        ]

    def active_ranges(self) -> dict[str, str]:
        """Return the inputs that their families hold back: "low", "high", or a function "edge"."""
        landscape, active = self.landscape, {}
        deciding = [
            self._of_goal(index, goal).get("active", True)
            for index, goal in enumerate(landscape.goals)
        ]
        for name, free in landscape.responses.coordinates.free.items():
            entries = self.vector[free.indices]
            is_low, is_high = np.abs(entries - landscape.bounds[:, free.indices]) < 1e-4
            radius = next((r for where, r in landscape.balls if where == free.indices), np.inf)
            is_held = is_low.any() or is_high.any() or np.linalg.norm(entries) > (1 - 1e-4) * radius
            changes = np.ptp(self.profiles[name][1], axis=0) / landscape.spreads
            if is_held and name not in self.indifferent and changes[deciding].max() > defaults.TIE:
                active[name] = "edge" if free.centre.ndim else "low" if is_low.any() else "high"
        return active


_OF_A_SOLVE = ("verified", "verified_error")


def _disagreements(summary: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Return the goals and outputs that the solve puts further off than both errors allow."""
    keys = ("outputs", "error", *_OF_A_SOLVE)
    figures = {name: [summary[key][name] for key in keys] for name in summary["outputs"]}
    for goal in (*summary["objectives"], *summary["constraints"]):
        figures[goal["expression"]] = [goal[key] for key in ("value", *keys[1:])]
    return {
        name: {"gap": abs(solved - value), "stated": stated}
        for name, (value, stated, solved, own) in figures.items()
        if abs(solved - value) > stated + own + 1e-9 * abs(solved)
    }


def _cells(name: str, *values: float) -> dict[str, float]:
    suffixes = ("", "_error", "_verified", "_verified_error")
    return {name + suffix: value for suffix, value in zip(suffixes, values, strict=True)}
