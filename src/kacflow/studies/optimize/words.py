"""The result of `optimize`, as tables and sentences."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kacflow.problem.families import Normal, Uniform
from kacflow.report.words import counted
from kacflow.studies.coordinates import InputCoordinates
from kacflow.studies.findings import Findings, Table

Summary = Mapping[str, Any]

_HELD_BY = {"low": "at its low end", "high": "at its high end", "edge": "at its family's edge"}


def findings(summary: Summary, coordinates: InputCoordinates) -> Findings:
    """Return what the command prints."""
    goals = [f"{each['relation']} {each['expression']}" for each in summary["objectives"]]
    title = " and ".join(goals)
    tables = [_inputs(summary, coordinates), _results(summary)]
    if len(summary.get("front", ())) > 1:
        tables.insert(0, _front(summary, coordinates.numbers))
    sentences = [*_on_the_optimum(summary), *_on_the_search(summary), *_on_the_errors(summary)]
    return Findings(title[0].upper() + title[1:], sentences, tables)


def failure(summary: Summary) -> str:
    """Say that no input is feasible, and what can be reached."""
    failing = [each for each in summary["constraints"] if not each["holds"]]
    values = {each["expression"]: each["verified"] for each in failing}
    nearest = _listed([f"{text} = {_number(value)}" for text, value in values.items()])
    asked = _listed(list(map(_constraint, summary["constraints"])))
    text = f"No inputs were found that meet {asked}. The nearest have {nearest}, in a solve."
    for name, value in summary.get("reachable", {}).items():
        text += f" With the others held, the limit in {name} would have to be about {value:.6g}."
    if all(_is_within_error(each) for each in failing):
        text += " That is within the solve's own error of the limit."
    held = [name for name, end in summary["active_ranges"].items() if end != "edge"]
    widen = f", or widen the range of {_listed(held, 'or')} and train again" if held else ""
    return f"{text} Loosen a limit{widen}."


def _is_within_error(goal: Summary) -> bool:
    if goal["verified"] is None:
        return False
    return bool(abs(goal["verified"] - goal["limit"]) < (goal["verified_error"] or 0))


def _inputs(summary: Summary, coordinates: InputCoordinates) -> Table:
    rows = []
    for name, value in summary["inputs"].items():
        family = coordinates.model.problem.random[name].family
        is_number = isinstance(family, Uniform | Normal)
        span = "{:g} to {:g}".format(*family.bounds) if isinstance(family, Uniform | Normal) else ""
        note = _HELD_BY.get(summary["active_ranges"].get(name), "")
        note = "does not matter" if name in summary["indifferent"] else note
        low, high = _number(np.min(value)), _number(np.max(value))
        shown = low if is_number or low == high else f"a function, from {low} to {high}"
        rows.append([name, shown, span, "set" if name in coordinates.fixed else note])
    caption = "" if summary["feasible"] else "The nearest to feasible"
    if len(summary.get("front", ())) > 1:
        caption = f"The compromise, point {summary['compromise'] + 1}"
    return Table(caption, ["Input", "Value", "Range", ""], rows)


def _results(summary: Summary) -> Table:
    rows, goals = [], [*summary["objectives"], *summary["constraints"]]
    for goal in goals:
        label = _constraint(goal) if "limit" in goal else f"{goal['relation']} {goal['expression']}"
        note = "fails" if not goal.get("holds", True) else "active" * goal.get("active", False)
        solved = _with_error(goal["verified"], goal["verified_error"])
        rows.append([label, _with_error(goal["value"], goal["error"]), solved, note])
    for name, value in summary["outputs"].items():
        if all(goal["expression"] != name for goal in goals):
            solved = _with_error(summary["verified"][name], summary["verified_error"][name])
            rows.append([name, _with_error(value, summary["error"][name]), solved, ""])
    return Table("", ["Result", "Surrogate", "Classical solve", ""], rows)


def _front(summary: Summary, numbers: Sequence[str]) -> Table:
    rows, names = [], [each["expression"] for each in summary["objectives"]]
    numbers = [name for name in numbers if name not in names]
    for number, point in enumerate(summary["front"], 1):
        values = [each.get("verified", each["value"]) for each in point["objectives"]]
        values += [point["inputs"][name] for name in numbers]
        note = "" if point["verified"] is None else "verified"
        if not all(each.get("holds", True) for each in point["constraints"]):
            note = "fails its constraints"
        rows.append([str(number), *map(_number, values), note])
    return Table("The Pareto front", ["Point", *names, *numbers, ""], rows)


def _on_the_optimum(summary: Summary) -> Iterator[str]:
    if not summary["feasible"]:
        return
    solves = counted(summary["classical_solves"], "classical solve")
    if len(front := summary.get("front", ())) > 1:
        count = sum(point["verified"] is not None for point in front)
        yield (
            f"{count} of the front's {len(front)} points were verified, in {solves}. The others "
            "have the surrogate's values, and meet any constraints only within its error."
        )
    else:
        if front:
            yield "The objectives do not conflict: one design is the best in both."
        holds = ", where every constraint holds" * bool(summary["constraints"])
        took = f" That took {solves}." * (summary["classical_solves"] > 1)
        yield f"The optimum was verified by a classical solve{holds}.{took}"
    if held := [name for name, end in summary["active_ranges"].items() if end != "edge"]:
        yield f"A wider range of {_listed(held, 'or')} may do better."
    for name in (name for name, end in summary["active_ranges"].items() if end == "edge"):
        yield f"{name} is as extreme as its family allows. To hold it back, constrain it."
    for goal in (each for each in summary["constraints"] if "broken_at" in each):
        extreme, where = "maximum" if "<" in goal["relation"] else "minimum", goal["broken_at"]
        yield (
            f"{_constraint(goal)} is for the end time only, and at t = {where['t']:g} it is "
            f"{_number(where['value'])}. To limit it at all times, write "
            f"{extreme}({goal['expression']}, t)."
        )


def _on_the_search(summary: Summary) -> Iterator[str]:
    if summary["thresholds"]:
        yield (
            "A threshold has no gradient, so the search also went without one. It may have missed "
            "a small region that is better. A goal such as maximum(e) <= limit is more reliable."
        )
    elif summary["searched_by_solver"]:
        yield "The surrogate proved poor near its optimum, so a coarse solver searched on."
    elif summary["feasible"] and "starts" in summary:
        yield f"{summary['starts_agreeing']} of {summary['starts']} starts reached the best value."


def _on_the_errors(summary: Summary) -> Iterator[str]:
    if not summary["trusted"]:
        yield (
            "These inputs are unlike the family, so the surrogate states no error there. The "
            "solve's values stand, but better inputs may exist."
        )
    points = [summary, *summary.get("front", ())]
    worst = {name: each for point in points[::-1] for name, each in point["disagreements"].items()}
    for name, figures in worst.items():
        doubt = "" if summary["searched_by_solver"] else ", but better inputs may exist"
        yield (
            f"The solve puts {name} {figures['gap']:.2g} from the surrogate, which stated an error "
            f"of {figures['stated']:.2g}. The solve's value stands{doubt}."
        )


def _constraint(goal: Summary) -> str:
    return f"{goal['expression']} {goal['relation']} {goal['limit']:.12g}"


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.6g}"


def _with_error(value: float | None, error: float | None) -> str:
    """Leave out an error that is unknown, or too small to show in the digits."""
    if value is None or error is None or error <= 1e-9 * abs(value):
        return _number(value)
    return f"{_number(value)} ± {error:.2g}"


def _listed(items: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
