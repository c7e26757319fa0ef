"""The places and times in `result.json`, under the user's names and by the user's clock."""

from typing import Any

import numpy as np

from kacflow.api.arguments import in_users_order
from kacflow.problem.domain import Domain
from kacflow.problem.problem import Problem


def result_in_users_terms(result: dict[str, Any], problem: Problem) -> dict[str, Any]:
    """Return a run's result, with each point, and each unknown function's grid, translated."""
    translated = _translated(result, problem.domain)
    if not problem.experiments:
        return translated
    # Each experiment has its own clock. They agree on that of a shared function.
    parts = {
        name: _translated(result["experiments"][name], each.domain)
        for name, each in problem.experiments.items()
    }
    unknowns = dict(translated["unknowns"])
    for key, fit in result["unknowns"].items():
        if owner := problem.experiments.get(key.partition(".")[0] if "." in key else ""):
            unknowns[key] = _fit(fit, owner.domain)
    notes = {n: note for part in parts.values() for n, note in part.get("unbounded", {}).items()}
    translated = translated | {"experiments": parts, "unknowns": unknowns}
    return translated | ({"unbounded": notes} if notes else {})


def _translated(result: dict[str, Any], domain: Domain) -> dict[str, Any]:
    if not (domain.names or domain.is_backward):
        return result
    translations = {"largest_error_at": _point, "unbounded": _located, "unknowns": _fit}
    translated = {
        key: {name: translate(entry, domain) for name, entry in result[key].items()}
        for key, translate in translations.items()
        if key in result
    }
    failure = {"failure": domain.names.reworded(result["failure"])} if "failure" in result else {}
    return result | translated | failure


def _point(point: dict[str, float] | None, domain: Domain) -> dict[str, float] | None:
    if point is None:
        return None
    return domain.names.by_name({a: domain.clock(v) if a == "t" else v for a, v in point.items()})


def _located(note: dict[str, Any], domain: Domain) -> dict[str, Any]:
    return note | {"at": _point(note["at"], domain)}


def _fit(fit: dict[str, Any], domain: Domain) -> dict[str, Any]:
    """Translate the fit of an unknown. Time is the last axis of a function."""
    if "at" not in fit:
        return fit
    lines = dict(fit["at"])
    if "t" in lines:
        lines["t"] = in_users_order(domain.clock(np.array(lines["t"])), domain).tolist()
        arrays = {key: np.array(each) for key, each in fit.items() if isinstance(each, list)}
        fit = fit | {key: in_users_order(each, domain).tolist() for key, each in arrays.items()}
    return fit | {"at": domain.names.by_name(lines)}
