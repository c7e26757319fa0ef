"""A run's result in plain words, for the terminal and for the report."""

import math
from collections.abc import Mapping
from typing import Any

# Plain data, as in result.json and the output of `--json`.
Summary = Mapping[str, Any]

# A given noise is called too small once the estimated noise is this many times larger.
_MAX_NOISE_RATIO = 1.2

# The models that are built from few solves, and take no steps: by method, and by network.
_BUILT_METHODS = {"reduced-basis": "reduced basis", "polynomial-chaos": "polynomial chaos"}
_BUILT_NETWORKS = dict(zip(("galerkin", "legendre"), _BUILT_METHODS.values(), strict=True))
_DISAGREEMENTS = {
    "unknowns": "The readings of {} need other values of the unknowns than the rest do.",
    "ambiguous": "The readings of {} disagree, and do not show which of them is at fault.",
    "misfit": "No values of the unknowns explain the readings of {} within their noise.",
}
_STOP_REASONS = {
    "seconds": "the time was up",
    "steps": "the steps were done",
    "tolerance": "the tolerance was met",
    "interrupted": "it was interrupted",
    "converged": "the residual fell to rounding error",
    "diverged": "it diverged",
}


def training_rows(result: Summary) -> dict[str, str]:
    """Return a run's result as the labelled rows of a table."""
    spent = f"{counted(result['steps'], 'step')} in {result['seconds']:.0f} s"
    reason = _STOP_REASONS[result["status"]]
    if basis := result.get("basis"):  # which is built, and takes no steps
        spent = f"in {result['seconds']:.0f} s" + ", resumed" * bool(result["resumed_from_step"])
        if result["status"] == "converged":
            is_short = "terms" in basis and (basis["snapshot_error"] or math.inf) > basis["aim"]
            reason = "its limit on solves" if is_short else "more modes no longer helped"
    elif result["resumed_from_step"]:
        spent += f", resumed from step {result['resumed_from_step']:,}"
    rows = {"Trained": f"{spent}, until {reason}"} | choice_rows(result)
    rows |= limit_rows(result)
    if basis:
        rows["Basis"] = (
            f"{counted(basis['modes'], 'mode')}, from {counted(basis['solves'], 'solve')}"
        )
    rows |= {} if "experiments" in result else _answer_rows(result)
    if "energy_error" in result:
        rows["Energy error"] = f"{result['energy_error']:.2g}, by the method's own estimate"
    if calibration := result.get("calibration"):
        samples = counted(calibration["draws"], "held-out sample")
        rows["Measured on"] = f"{samples}, against {describe_solver(calibration)}"
    else:
        rows["Checked by"] = result["check"]
    rows |= _inverse_rows(result)
    if "failure" in result:
        rows["Failed"] = result["failure"]
    return rows


def experiment_rows(result: Summary) -> dict[str, dict[str, str]]:
    """Return the rows of each experiment in a run's result: its outputs, errors and misfits."""
    return {
        name: _answer_rows(own) | _inverse_rows(own | {"unknowns": {}})
        for name, own in result.get("experiments", {}).items()
    }


def _answer_rows(result: Summary) -> dict[str, str]:
    """Return a row for each output that is one number, and for each stated error."""
    values, unbounded = result.get("outputs", {}), result.get("unbounded", {})
    rows = {f"Output {name}": f"{value:.8g}" for name, value in values.items() if value is not None}
    rows |= {f"Output {name}": describe_unbounded(note) for name, note in unbounded.items()}
    return rows | {
        f"Error of {n}": _describe_error(result, n) for n in result["error"] if n not in unbounded
    }


def unbounded_sentences(summary: Summary) -> dict[str, str]:
    """Return what to say of each unbounded output of a run, a prediction or a solve."""
    notes = summary.get("unbounded", {})
    return {name: f"{name} is {describe_unbounded(note)}" for name, note in notes.items()}


def describe_unbounded(note: Summary) -> str:
    """Say where an output is unbounded, and what to do."""
    shape = f", with {_listed(note['shape'])}" if "shape" in note else ""
    return (
        f"unbounded, and is given as {note['value']}: the solution is singular at "
        f"{_listed(note['at'])}{shape}, so no mesh settles it. Round the corner or smooth the "
        "change in the data there, or keep the output away from it with a region, a piece of the "
        "boundary or a `where`."
    )


def _listed(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} = {value:.4g}" for name, value in values.items())


def _describe_error(result: Summary, name: str) -> str:
    if (error := result["error"][name]) is None:
        return "unverified"
    text = f"{error:.2g} root mean square"
    text += with_percent(result["error_share"][name], " (relative error {})")
    if (largest := result["largest_error"].get(name)) is not None:
        text += f"; largest {largest:.2g}"
        if point := result.get("largest_error_at", {}).get(name):
            text += f" at {_listed(point)}"
    return text + with_percent(result["relative_l2"][name], "; relative L2 {}")


def _inverse_rows(result: Summary) -> dict[str, str]:
    """Return the rows of an inverse problem: its unknowns, and its misfit to each series."""
    rows = {
        f"Unknown {name}": _describe_unknown(fit)
        for name, fit in result.get("unknowns", {}).items()
    }
    if groups := result.get("inseparable"):
        rows["Warning"] = describe_inseparable(groups)
    if reasons := result.get("disagreeing"):
        rows["Disagreement"] = _describe_disagreement(reasons)
    for name, series in result.get("observations", {}).items():
        rows[f"Misfit of {name}"] = _describe_misfit(series)
    return rows


def _describe_disagreement(reasons: Mapping[str, str]) -> str:
    sentences = [
        template.format(", ".join(names))
        for reason, template in _DISAGREEMENTS.items()
        if (names := [name for name in reasons if reasons[name] == reason])
    ]
    return (
        f"{' '.join(sentences)} The intervals are widened to reach the fit of the rest. Check the "
        "conditions, or leave one's readings out with --set experiments.NAME.observations=none."
    )


def _describe_unknown(fit: Summary) -> str:
    if "at" in fit:
        text = "a function, which result.json holds with its 95% band"
    else:
        text = f"{fit['value']:.6g}, with a 95% interval of {fit['low']:.6g} to {fit['high']:.6g}"
    if fit["on_bound"]:
        text += f". It ended on its {fit['on_bound']} bound, so the best fit may lie beyond"
    return text


def describe_inseparable(groups: list[list[str]]) -> str:
    """Name the unknowns of which the data settle only a combination, or nothing."""
    clauses = (
        f"cannot separate {' and '.join(names)}" if len(names) > 1 else f"say nothing of {names[0]}"
        for names in groups
    )
    return f"The data {'; and '.join(clauses)}."


def _describe_misfit(series: Summary) -> str:
    text = f"{series['misfit']:.3g} between a forward solve and "
    text += counted(series["count"], "reading")
    if (given := series["given_noise"]) is None:
        return f"{text}; the noise is estimated as {series['noise']:.3g}"
    text += f"; the noise is given as {given:.3g}"
    if given and series["noise"] > _MAX_NOISE_RATIO * given:
        text += ", which is too little to explain it"
    return text


def limit_rows(summary: Summary) -> dict[str, str]:
    """Return a row for each field that has physical limits, which a surrogate keeps."""

    def described(note: Summary) -> str:
        sides = (("low", "at least", "below"), ("high", "at most", "above"))
        parts = [
            f"bounded {way} by each input's data"
            if note[key] == "input"
            else f"{side} {note[key]:.6g}"
            for key, side, way in sides
            if key in note
        ]
        return "; ".join(parts + ["its integral is conserved"] * ("conserved" in note))

    return {
        f"Limits of {name}": described(note) for name, note in summary.get("limits", {}).items()
    }


def choice_rows(choices: Summary) -> dict[str, str]:
    """Return the rows that say which network training chose, and the source of any targets."""
    if choices["network"] is None:
        later = f"will be chosen when training starts, since {choices['reason']}"
        if built := _BUILT_METHODS.get(choices.get("method", "")):
            return {"Method": f"{built}. Its mesh {later}"}
        return {"Network": later}
    if "grid" not in choices and "reason" in choices:
        return {"Network": f"{choices['network']}, since {choices['reason']}"}
    if "grid" not in choices:
        return {"Network": _describe_solution_network(choices)}
    grid = _describe_grid(choices["grid"])
    if built := _BUILT_NETWORKS.get(choices["network"]):
        return {"Method": f"{built} on {grid}, since {choices['reason']}"}
    rows = {"Network": f"{choices['network']} on {grid}, since {choices['reason']}"}
    if targets := choices.get("targets"):
        source = describe_solver(targets)
        if "trajectories" in targets:
            source = f"{counted(targets['trajectories'], 'sample')} from {source}"
        rows["Training targets"] = source
    return rows


def _describe_solution_network(choices: Summary) -> str:
    text = f"{choices['network']} with {counted(choices['weights'], 'weight')}"
    if choices.get("networks", 1) > 1:
        text += f" in all, for {choices['networks']} experiments"
    if "features" in choices:
        text += f" on {counted(choices['features'], 'feature')} of x"
        text += "" if choices["features_suffice"] else ", which may not determine the solution"
    text += ", trained"
    if "points" in choices:
        text += f" on {counted(choices['points'], 'point')}"
    if choices.get("windows", 1) > 1:
        text += f" in each of {choices['windows']} time windows"
    return f"{text} by {choices['optimiser']}"


def describe_solver(choices: Summary) -> str:
    """Name a solver with its resolution, or the user's data if there was no solver."""
    if choices["solver"] is None:
        return "your own solutions"
    return f"the {choices['solver']} solver, with {describe_settings(choices)}"


def describe_settings(choices: Summary) -> str:
    """Describe a solver's resolution, as in "32×32 points and 40 steps"."""
    parts = [_describe_grid(choices["grid"])] if "grid" in choices else []
    if "element_order" in choices:
        unknowns = counted(choices["degrees_of_freedom"], "unknown")
        parts = [f"elements of order {choices['element_order']}", unknowns]
    for key, noun in (("modes", "mode"), ("walkers", "particle"), ("steps", "step")):
        if key in choices:
            parts.append(counted(choices[key], noun))
    return " and ".join([", ".join(parts[:-1]), parts[-1]] if len(parts) > 2 else parts)


def _describe_grid(shape: list[int]) -> str:
    if len(shape) == 1:
        return counted(shape[0], "point")
    return "×".join(map(str, shape)) + " points"


def counted(count: int, noun: str) -> str:
    """Return a count with a regular noun that agrees with it: "1 step", "2,000 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def with_percent(fraction: float | None, template: str) -> str:
    """Fill a template with a percentage, or return "" for None, which is an undefined ratio."""
    return "" if fraction is None else template.format(percent(fraction))


def percent(fraction: float) -> str:
    """Format a fraction as a percentage: to two digits, or as a whole number from 100%."""
    return f"{100 * fraction:.2g}%" if fraction < 0.995 else f"{fraction:.0%}"
