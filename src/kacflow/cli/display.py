"""Results in words, and the progress bar. Users' text is printed as it is, never as markup."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kacflow.api.solution import Solution
    from kacflow.api.train import Progress

Summary = Mapping[str, Any]

_STOPPED = {
    "seconds": "the time was up",
    "steps": "the steps were done",
    "tolerance": "the tolerance was met",
    "interrupted": "it was interrupted",
    "converged": "the residual was down to rounding",
    "diverged": "it diverged",
}


def show(summary: Summary, words: str, as_json: bool) -> None:
    print(json.dumps(summary, indent=2) if as_json else words)


def columns(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"{key:{width}}  {text}".rstrip() for key, text in rows.items())


def check(summary: Summary) -> str:
    spans = (f"{name} from {low:g} to {high:g}" for name, (low, high) in summary["domain"].items())
    rows = {"Fields": ", ".join(summary["fields"])}
    rows |= {f"Equation {number}": text for number, text in enumerate(summary["equations"], 1)}
    wraps = f"; periodic in {', '.join(summary['periodic'])}" if summary["periodic"] else ""
    rows["Domain"] = ", ".join(spans) + wraps
    rows |= {
        f"Boundary {name}": ", ".join(kinds) or "none"
        for name, kinds in summary["boundary"].items()
    }
    for kind in ("Inputs", "Unknowns"):
        named = (
            f"{name}({', '.join(of)})" if of else name for name, of in summary[kind.lower()].items()
        )
        rows[kind] = ", ".join(named) or "none"
    rows |= {
        f"Column {name}": f"{one['count']} readings of {one['of']}"
        for name, one in summary["observations"].items()
    }
    rows["Linear"] = "yes" if summary["linear"] else "no"
    for kind in ("Method", "Solver"):
        for name, objection in summary[f"{kind.lower()}s"].items():
            rows[f"{kind} {name}"] = f"does not apply. {objection}" if objection else "applies"
    if "training" in summary:
        rows |= _choices(summary["training"])
    return columns(rows)


def training(result: Summary, run: Path) -> str:
    spent = f"{result['steps']} steps in {result['seconds']:.0f} s"
    rows = {"Trained": f"{spent}, until {_STOPPED[result['status']]}"} | _choices(result)
    rows |= {
        f"Output {name}": f"{value:.8g}"
        for name, value in result.get("outputs", {}).items()
        if value is not None
    }
    rows |= {f"Error of {name}": _error(result, name) for name in result["error"]}
    if reference := result.get("calibration"):
        rows["Measured on"] = f"{reference['draws']} fresh inputs, against {_solver(reference)}"
    else:
        rows["Checked by"] = result["check"]
    return columns(rows | _fit(result) | {"Picture": str(run / "picture.png")})


def _error(result: Summary, name: str) -> str:
    if (error := result["error"][name]) is None:
        return "unverified"
    parts = [
        f"{error:.2g} root mean square, {_percent(result['error_share'][name])} of how it varies"
    ]
    if (largest := result["largest_error"].get(name)) is not None:
        place = ", ".join(
            f"{n} = {x:.4g}" for n, x in result.get("largest_error_at", {}).get(name, {}).items()
        )
        parts.append(f"largest {largest:.2g}{place and ' at ' + place}")
    return "; ".join([*parts, f"relative L2 {_percent(result['relative_l2'][name])}"])


def _fit(result: Summary) -> dict[str, str]:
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


def _choices(choices: Summary) -> dict[str, str]:
    if "grid" in choices and "targets" not in choices:
        return {"Network": _network(choices)}
    if "targets" not in choices:
        windows = (
            f", in each of {choices['windows']} windows of time" if choices["windows"] > 1 else ""
        )
        return {
            "Network": (
                f"{choices['weights']} weights on {choices['points']} points{windows}, by "
                f"{choices['optimiser']}"
            )
        }
    count = (
        f"{choices['targets']['trajectories']} from "
        if "trajectories" in choices["targets"]
        else ""
    )
    return {"Network": _network(choices), "Targets": count + _solver(choices["targets"])}


def readings(summary: Summary) -> str:
    errors = (
        f"Stated error of {name}: {'unverified' if error is None else f'{error:.2g}'}"
        for name, error in summary["error"].items()
    )
    return "\n".join([written(summary), *errors])


def summarise(solution: "Solution", output: Path) -> dict[str, Any]:
    import numpy as np

    errors = {name: solution[f"{name}_error"] for name in solution.fields}
    known = {name: error[np.isfinite(error)] for name, error in errors.items()}
    return {
        "output": str(output),
        "shapes": {name: solution[name].shape for name in solution.fields},
        "inputs": len(solution["trusted"]),
        "trusted": int(solution["trusted"].sum()),
        "stated_error": {
            name: {"median": float(np.median(error)), "largest": float(error.max())}
            if error.size
            else None
            for name, error in known.items()
        },
        **solution.notes,
    }


def written(summary: Summary) -> str:
    shapes = ", ".join(f"{name} {shape}" for name, shape in summary["shapes"].items())
    return f"Wrote {summary['output']}: {shapes}."


def prediction(summary: Summary) -> str:
    lines = [written(summary), *_stated_errors(summary)]
    if outsiders := summary["inputs"] - summary["trusted"]:
        traits = ", ".join(f"{trait}: {n}" for trait, n in summary["unlike_the_family"].items())
        lines.append(f"{outsiders} of {summary['inputs']} inputs are unlike the family ({traits}).")
        if "fallback" not in summary:
            lines.append("The network's answers to them have no stated error.")
        elif summary["fallback"]["tolerance_met"]:
            lines.append("The classical solver answered them.")
        else:
            lines.append(
                "The classical solver answered them, up to its limit on work: see the error."
            )
    return "\n".join(lines)


def simulation(summary: Summary) -> str:
    how = f"Solved by {_solver(summary)}"
    how += "." if summary["tolerance_met"] else ", which is its limit on work."
    return "\n".join([written(summary), how, *_stated_errors(summary)])


def comparison(summary: Summary) -> str:
    def row(entry: Summary | None) -> str:
        if entry is None:
            return "does not reach that error at a useful cost"
        times = (f"{entry[key]:.3g} ms" for key in ("single_ms", "batch_ms"))
        figures = "".join(f"{text:14}" for text in (_percent(entry["error_share"]), *times))
        return figures + ("estimated, with " if "estimated" in entry else "") + _settings(entry)

    rows = {"": "".join(f"{text:14}" for text in ("error", "one input", "in a batch"))}
    rows |= {
        name: row(e) for name, e in {"network": summary["network"], **summary["solvers"]}.items()
    }
    solver, speedup = summary["fastest_solver"], summary["speedup"]
    if solver is None:
        verdict = "No solver reaches the network's error at a useful cost."
    elif summary["pays_after"] is None and speedup > 1.25:
        verdict = "Use the solver: the network's error is too large for its speed to matter."
    elif summary["pays_after"] is None:
        verdict = (
            f"Use the solver: at the same error, {solver} takes {speedup:.2g} times the network's "
            "time."
        )
    else:
        verdict = (
            f"In a batch the network is {speedup:.3g} times faster than {solver}. Its "
            f"{summary['training_seconds']:.0f} s of training pay for themselves after "
            f"{summary['pays_after']:,} solves. For fewer, use the solver."
        )
    return f"{columns(rows)}\n{verdict}"


def _solver(choices: Summary) -> str:
    if choices["solver"] is None:
        return "your own solutions"
    return f"the {choices['solver']} solver, with {_settings(choices)}"


def _settings(choices: Summary) -> str:
    counts = {"points": _grid(choices)} if "grid" in choices else {}
    counts |= {name: f"{choices[name]:,}" for name in ("walkers", "steps") if name in choices}
    return " and ".join(f"{count} {name}" for name, count in counts.items())


def _stated_errors(summary: Summary) -> list[str]:
    return [
        f"Stated error of {name}: {error['median']:.2g} (median), {error['largest']:.2g} (largest)"
        for name, error in summary["stated_error"].items()
        if error
    ]


def _network(choices: Summary) -> str:
    return f"{choices['network']} on {_grid(choices)} points, since {choices['reason']}"


def _grid(choices: Summary) -> str:
    return "×".join(map(str, choices["grid"]))


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.0%}"


@contextmanager
def progress_bar() -> Iterator[Callable[["Progress"], None]]:
    """A bar on a terminal, and a line now and then in a log. Both go to standard error."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    bar = bars.Progress(
        bars.SpinnerColumn(),
        bars.BarColumn(24),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
    task, logged = bar.add_task("starting", total=1), -float("inf")

    def update(progress: "Progress") -> None:
        nonlocal logged
        budget, words = progress.budget, progress.activity
        elapsed = time.monotonic() - budget.started
        words += f", step {progress.steps}" if words == "training" else ""
        words += "" if progress.error is None else f": measured error {_percent(progress.error)}"
        done = elapsed / budget.seconds if budget.steps is None else progress.steps / budget.steps
        bar.update(task, completed=min(done, 0.999), description=words)
        if not console.is_terminal and progress.steps and elapsed > logged + 5:
            console.out(f"{elapsed:.0f} s: {words}", highlight=False)
            logged = elapsed

    with bar:
        yield update
