"""Results in words. Users' text is printed as it is, never as markup."""

import json
from collections.abc import Mapping
from pathlib import Path

from kacflow.report import words
from kacflow.report.words import Summary


def show(summary: Summary, text: str, as_json: bool) -> None:
    print(json.dumps(summary, indent=2) if as_json else text)


def format_table(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"{key:{width}}  {text}".rstrip() for key, text in rows.items())


def format_check(summary: Summary) -> str:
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
        rows |= words.choice_rows(summary["training"])
    return format_table(rows)


def format_point_values(summary: Summary) -> str:
    errors = (
        f"Stated error of {name}: {'unverified' if error is None else f'{error:.2g}'}"
        for name, error in summary["error"].items()
    )
    return "\n".join([format_output(summary), *errors])


def format_training(result: Summary, run: Path) -> str:
    files = {"Picture": str(run / "picture.png"), "Report": str(run / "report.html")}
    return format_table(words.training_rows(result) | files)


def format_output(summary: Summary) -> str:
    shapes = ", ".join(f"{name} {shape}" for name, shape in summary["shapes"].items())
    return f"Wrote {summary['output']}: {shapes}."


def format_prediction(summary: Summary) -> str:
    lines = [format_output(summary), *_format_error_estimates(summary)]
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
    for name, check in summary.get("verified", {}).items():
        lines.append(
            f"{name}, on {check['inputs']} solved classically: {_format_true_error(check)}."
        )
    return "\n".join(lines)


def format_evaluation(summary: Summary) -> str:
    rows = {"Reference": "could not be checked against the equation"}
    if (gap := summary["reference_gap"]) is not None:
        some = (
            f", in the {summary['checked']} of {summary['inputs']} that were checked"
            if "checked" in summary
            else ""
        )
        rows["Reference"] = (
            f"solves the stated equation to {words.percent(gap)} of how it varies{some}"
        )
    for name, figures in summary["fields"].items():
        rows[name] = _format_true_error(figures) + words.with_percent(
            figures["relative_l2"], "; relative L2 {}"
        )
    if summary.get("trusted", 0) < summary.get("inputs", 0):
        rows["Trusted"] = (
            f"{summary['trusted']} of {summary['inputs']}. The figures are the network's, for all."
        )
    return format_table(rows)


def _format_true_error(figures: Summary) -> str:
    stated = "none" if figures["stated"] is None else f"{figures['stated']:.2g}"
    held = (
        ""
        if figures.get("covered") is None
        else f", which held in {figures['covered']:.0%} of frames"
    )
    share = words.with_percent(figures["error_share"], " ({} of how it varies)")
    return f"true error {figures['error']:.2g}{share}, stated {stated}{held}"


def format_simulation(summary: Summary) -> str:
    how = f"Solved by {words.describe_solver(summary)}"
    how += "." if summary["tolerance_met"] else ", which is its limit on work."
    return "\n".join([format_output(summary), how, *_format_error_estimates(summary)])


def format_comparison(summary: Summary) -> str:
    def row(entry: Summary | None) -> str:
        if entry is None:
            return "does not reach that error at a useful cost"
        times = (f"{entry[key]:.3g} ms" for key in ("single_ms", "batch_ms"))
        figures = "".join(f"{text:14}" for text in (words.percent(entry["error_share"]), *times))
        return (
            figures
            + ("estimated, with " if "estimated" in entry else "")
            + words.describe_settings(entry)
        )

    rows = {
        "": "".join(f"{text:14}" for text in ("error", "one input", f"among {summary['batch']}"))
    }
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
    return f"{format_table(rows)}\n{verdict}"


def _format_error_estimates(summary: Summary) -> list[str]:
    return [
        f"Stated error of {name}: {error['median']:.2g} (median), {error['largest']:.2g} (largest)"
        for name, error in summary["stated_error"].items()
        if error
    ]
