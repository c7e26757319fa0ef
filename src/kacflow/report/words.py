"""A run's result in plain words, for the terminal and for the report."""

from collections.abc import Mapping
from typing import Any

Summary = Mapping[str, Any]

_STOP_REASONS = {
    "seconds": "the time was up",
    "steps": "the steps were done",
    "tolerance": "the tolerance was met",
    "interrupted": "it was interrupted",
    "converged": "the residual was down to rounding",
    "diverged": "it diverged",
}


def training_rows(result: Summary) -> dict[str, str]:
    spent = f"{result['steps']} steps in {result['seconds']:.0f} s"
    spent += f", resumed from step {result['resumed_from_step']}" * bool(
        result["resumed_from_step"]
    )
    rows = {"Trained": f"{spent}, until {_STOP_REASONS[result['status']]}"} | choice_rows(result)
    rows |= {
        f"Output {name}": f"{value:.8g}"
        for name, value in result.get("outputs", {}).items()
        if value is not None
    }
    rows |= {f"Error of {name}": _describe_error(result, name) for name in result["error"]}
    if "energy_error" in result:
        rows["Energy error"] = f"{result['energy_error']:.2g}, by the method's own estimate"
    if reference := result.get("calibration"):
        rows["Measured on"] = (
            f"{reference['draws']} fresh inputs, against {describe_solver(reference)}"
        )
    else:
        rows["Checked by"] = result["check"]
    return rows | _fit_rows(result) | ({"Failed": result["failure"]} if "failure" in result else {})


def _describe_error(result: Summary, name: str) -> str:
    if (error := result["error"][name]) is None:
        return "unverified"
    share, relative = (result[key][name] for key in ("error_share", "relative_l2"))
    parts = [f"{error:.2g} root mean square" + with_percent(share, ", {} of how it varies")]
    if (largest := result["largest_error"].get(name)) is not None:
        place = ", ".join(
            f"{n} = {x:.4g}" for n, x in result.get("largest_error_at", {}).get(name, {}).items()
        )
        parts.append(f"largest {largest:.2g}{place and ' at ' + place}")
    return "; ".join(parts) + with_percent(relative, "; relative L2 {}")


def _fit_rows(result: Summary) -> dict[str, str]:
    rows = {}
    for name, fit in result.get("unknowns", {}).items():
        text = (
            "a function: result.json has it with its 95% band"
            if "at" in fit
            else f"{fit['value']:.6g}, with 95% interval {fit['low']:.6g} to {fit['high']:.6g}"
        )
        bound = (
            f". It ended on its {fit['on_bound']} bound, so the best fit may lie beyond"
            if fit["on_bound"]
            else ""
        )
        rows[f"Unknown {name}"] = text + bound
    groups = [
        f"cannot separate {' and '.join(g)}" if len(g) > 1 else f"say nothing of {g[0]}"
        for g in result.get("inseparable", ())
    ]
    rows |= {"Warning": f"The data {'; and '.join(groups)}."} if groups else {}
    for name, one in result.get("observations", {}).items():
        given = one["given_noise"]
        text = f"{one['misfit']:.3g} over {one['count']} readings of a forward solve; the noise is "
        text += f"estimated as {one['noise']:.3g}" if given is None else f"given as {given:.3g}"
        rows[f"Misfit of {name}"] = text + (
            ", which is too little to explain it" if given and one["noise"] > 1.2 * given else ""
        )
    return rows


def choice_rows(choices: Summary) -> dict[str, str]:
    if choices["network"] is None:
        return {"Network": f"chosen when training starts, since {choices['reason']}"}
    if "grid" in choices and "targets" not in choices:
        return {"Network": _describe_network(choices)}
    if "targets" not in choices:
        points = f" on {choices['points']} points" if "points" in choices else ""
        windows = (
            f", in each of {choices['windows']} windows of time"
            if choices.get("windows", 1) > 1
            else ""
        )
        size = f"{choices['weights']} weights{points}{windows}"
        return {"Network": f"{choices['network']}, with {size}, by {choices['optimiser']}"}
    count = (
        f"{choices['targets']['trajectories']} from "
        if "trajectories" in choices["targets"]
        else ""
    )
    return {
        "Network": _describe_network(choices),
        "Targets": count + describe_solver(choices["targets"]),
    }


def describe_solver(choices: Summary) -> str:
    if choices["solver"] is None:
        return "your own solutions"
    return f"the {choices['solver']} solver, with {describe_settings(choices)}"


def describe_settings(choices: Summary) -> str:
    counts = {"points": _format_grid(choices)} if "grid" in choices else {}
    counts |= {name: f"{choices[name]:,}" for name in ("walkers", "steps") if name in choices}
    return " and ".join(f"{count} {name}" for name, count in counts.items())


def _describe_network(choices: Summary) -> str:
    return f"{choices['network']} on {_format_grid(choices)} points, since {choices['reason']}"


def _format_grid(choices: Summary) -> str:
    return "×".join(map(str, choices["grid"]))


def with_percent(share: float | None, text: str) -> str:
    """The text around a share, or nothing where its denominator is zero."""
    return "" if share is None else text.format(percent(share))


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.0%}"
