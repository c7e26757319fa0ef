"""The text that each command prints, made from the summary that `--json` prints.

Users' text is printed as it is, never as markup or as control characters.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from kacflow.cli.exits import printable
from kacflow.defaults import prediction as defaults
from kacflow.report import words
from kacflow.report.words import Summary, counted

_COLUMN_WIDTH = 16


def show(summary: Summary, text: str, as_json: bool) -> None:
    """Print a command's result, as JSON or as its text."""
    print(json.dumps(summary, indent=2) if as_json else printable(text))


def format_table(rows: Mapping[str, str]) -> str:
    """Return one line for each row, with the labels and the texts in two aligned columns."""
    width = max(map(len, rows))
    return "\n".join(f"{label:{width}}  {text}".rstrip() for label, text in rows.items())


def format_output(summary: Summary) -> str:
    """Return the lines that name a written file with the shapes of its arrays, and any table."""
    shapes = ", ".join(f"{name} {shape}" for name, shape in summary["shapes"].items())
    lines = [f"Wrote {summary['output']}: {shapes}."] if "output" in summary else []
    if "table" in summary:
        lines.append(f"Wrote {summary['table']}, with a row for each case.")
    elif summary.get("inputs", 0) > 1 and summary["output"].lower().endswith(".csv"):
        lines.append("It has a row for each point. --table FILE.csv gives one for each case.")
    return "\n".join(lines)


def format_check(summary: Summary) -> str:
    """Return the text of `check`: the problem as it was read, and what applies to it."""
    rows = {"Fields": ", ".join(summary["fields"])}
    rows |= {f"Equation {number}": text for number, text in enumerate(summary["equations"], 1)}
    rows |= {f"Field {name}": role for name, role in summary.get("roles", {}).items()}
    rows["Domain"] = ", ".join(
        f"{name} from {low:g} to {high:g}" for name, (low, high) in summary["domain"].items()
    )
    if summary["periodic"]:
        rows["Domain"] += f"; periodic in {', '.join(summary['periodic'])}"
    if summary.get("backward"):
        rows["Domain"] += "; solved backwards from the end of t"
    if summary.get("unbounded"):
        rows["Domain"] += "; the equation holds in all of space"
    if reference := summary.get("reference_shape"):
        values = ", ".join(f"{name} = {value:g}" for name, value in reference.items())
        rows["Shape"] = f"an input; these sizes and the picture are for {values}"
    rows |= _size_rows(summary)
    separator = "; " if "roles" in summary else ", "
    for name, conditions in summary["boundary"].items():
        rows[f"Boundary {name}"] = separator.join(conditions) or "no condition"
    rows["Inputs"] = _format_functions(summary["inputs"])
    rows["Unknowns"] = _format_functions(summary["unknowns"])
    rows |= _column_rows(summary)
    for name, own in summary.get("experiments", {}).items():
        rows |= _experiment_rows(name, own)
    rows["Linear"] = "yes" if summary["linear"] else "no"
    rows |= words.limit_rows(summary)
    if "paths" in summary:
        rows["Paths"] = summary["paths"]
    for label, key in (("Method", "methods"), ("Solver", "solvers")):
        for name, rejection in summary[key].items():
            rows[f"{label} {name}"] = f"does not apply. {rejection}" if rejection else "applies"
    if "training" in summary:
        rows |= words.choice_rows(summary["training"])
    if "picture" in summary:
        rows["Picture"] = summary["picture"]
    return format_table(rows)


def _column_rows(summary: Summary) -> dict[str, str]:
    return {
        f"Column {name}": f"{counted(series['count'], 'reading')} of {series['of']}"
        for name, series in summary["observations"].items()
    }


def _experiment_rows(name: str, summary: Summary) -> dict[str, str]:
    """Return the rows of one experiment: what it changes, and what was measured in it."""
    changes = "; ".join(f"{key} = {value}" for key, value in summary["changes"].items())
    columns = _column_rows(summary) or {"Readings": "none, so it is only predicted"}
    rows = {f"Experiment {name}": changes or "with the conditions at the top of the file"}
    return rows | {f"{name}: {label}": text for label, text in columns.items()}


def _size_rows(summary: Summary) -> dict[str, str]:
    """Return a row for the mesh, and for each region, contact and surface."""
    is_solid = len(summary["domain"].keys() - {"t"}) == 3
    inside, edge = ("volume", "area") if is_solid else ("area", "length")
    rows = {}
    if mesh := summary.get("mesh"):
        cells = counted(mesh["cells"], f"{mesh['cell_type']} cell")
        rows["Mesh"] = (
            f"{inside} {mesh['size']:.5g}, in {cells} "
            f"of order {mesh['order']} with {counted(mesh['nodes'], 'node')}"
        )
    for name, region in summary.get("regions", {}).items():
        cells = counted(region["cells"], "cell")
        rows[f"Region {name}"] = f"{inside} {region['size']:.5g}, in {cells}"
    for name, contact in summary.get("contacts", {}).items():
        between = " and ".join(contact["between"])
        rows[f"Contact {name}"] = f"{edge} {contact['size']:.5g}, between {between}"
    for name, surface in summary.get("surfaces", {}).items():
        conditions = _format_conditions(name, surface["conditions"])
        rows[f"Surface {name}"] = f"{edge} {surface['size']:.5g}, {conditions}"
    return rows | {f"Group {name}": why for name, why in summary.get("unusable", {}).items()}


def _format_conditions(name: str, conditions: Mapping[str, list[str]]) -> str:
    """Say what holds on a surface: its own condition, or those of the others that it meets."""
    if name not in conditions and len(conditions) > 1:
        return f"shared among the conditions on {', '.join(conditions)}"
    key = name if name in conditions else next(iter(conditions), "")
    if not conditions.get(key):
        return "with no condition"
    return f"with {'; '.join(conditions[key])}" + f", as part of {key}" * (key != name)


def _format_functions(axes_by_name: Mapping[str, list[str]]) -> str:
    """List names with the axes that each depends on, as in "k, u(x, y)"."""
    names = (f"{name}({', '.join(axes)})" if axes else name for name, axes in axes_by_name.items())
    return ", ".join(names) or "none"


def format_training(result: Summary, run: Path) -> str:
    """Return the text of `train`: the run's result, and where its picture and report are."""
    files = {"Picture": str(run / "picture.png"), "Report": str(run / "report.html")}
    experiments = {
        f"{name}: {label}": text
        for name, rows in words.experiment_rows(result).items()
        for label, text in rows.items()
    }
    return format_table(words.training_rows(result) | experiments | files)


def training_failure(result: Summary, run: Path) -> str | None:
    """Return the message for a run that diverged, failed or missed its tolerance, or else None."""
    if result["status"] == "diverged":
        return f"Training diverged. {run} holds the best model before that."
    if failure := result.get("failure"):
        return f"{failure} {run} holds the model."
    if result["tolerance_met"] is False:
        return f"The tolerance was missed. {run} holds the model; try more --seconds."
    return None


def format_point_values(summary: Summary) -> str:
    """Return the text of `predict` for one solution."""
    unbounded = words.unbounded_sentences(summary)
    errors = (
        f"Stated error of {name}: {'unverified' if error is None else f'{error:.2g}'}"
        for name, error in summary["error"].items()
        if name not in unbounded
    )
    return "\n".join([format_output(summary), *errors, *unbounded.values()])


def format_prediction(summary: Summary) -> str:
    """Return the text of `predict` for a surrogate."""
    lines = [
        format_output(summary),
        *_stated_error_lines(summary),
        *_out_of_distribution_lines(summary),
    ]
    for name, scores in summary.get("verified", {}).items():
        inputs = counted(scores["inputs"], "input")
        lines.append(f"Verified {name} on {inputs}: {_format_true_error(scores)}.")
    return "\n".join(lines)


def _stated_error_lines(summary: Summary) -> list[str]:
    errors = [
        f"Stated error of {name}: {error['median']:.2g} (median), {error['largest']:.2g} (largest)"
        for name, error in summary["stated_error"].items()
        if error
    ]
    return [*errors, *words.unbounded_sentences(summary).values()]


def _out_of_distribution_lines(summary: Summary) -> list[str]:
    """Say how many inputs were out of distribution, why, and what answered them."""
    if not (count := summary["inputs"] - summary["trusted"]):
        return []
    them = "it" if count == 1 else "them"
    if "fallback" not in summary:
        answer = f"The surrogate answered {them}, with no stated error."
    elif summary["fallback"]["tolerance_met"]:
        answer = f"A classical solver answered {them}."
    else:
        answer = (
            f"A classical solver answered {them}, but reached its limit on work: see the error."
        )
    causes = ", ".join(f"{cause}: {n:,}" for cause, n in summary["unlike_the_family"].items())
    return [f"{_count_out_of_distribution(summary)} ({causes}).", answer]


def _count_out_of_distribution(summary: Summary) -> str:
    count = summary["inputs"] - summary["trusted"]
    verb = "is" if count == 1 else "are"
    return f"{count:,} of {counted(summary['inputs'], 'input')} {verb} out of distribution"


def format_evaluation(summary: Summary) -> str:
    """Return the text of `evaluate`: how well the reference solves the equation, and the scores."""
    rows = {"Reference": _describe_reference(summary)}
    for name, scores in summary["fields"].items():
        relative_l2 = words.with_percent(scores["relative_l2"], "; relative L2 {}")
        rows[f"Field {name}"] = _format_true_error(scores) + relative_l2
    if summary.get("trusted", 0) < summary.get("inputs", 0):
        rows["Warning"] = (
            f"{_count_out_of_distribution(summary)}. The scores are the surrogate's for every "
            "input, with no fallback."
        )
    return format_table(rows)


def _describe_reference(summary: Summary) -> str:
    if (gap := summary["reference_gap"]) is None:
        return "could not be checked against the equation"
    text = f"solves the stated equation to a relative error of {words.percent(gap)}"
    if "checked" in summary:
        text += f", checked on {summary['checked']} of {counted(summary['inputs'], 'input')}"
    return text


def _format_true_error(scores: Summary) -> str:
    """Put a true error beside the stated one, with how often the stated one was the larger."""
    text = f"true error {scores['error']:.2g}"
    text += words.with_percent(scores["error_share"], " (relative error {})")
    text += ", no stated error" if scores["stated"] is None else f", stated {scores['stated']:.2g}"
    if scores.get("covered") is not None:
        text += f", which held in {scores['covered']:.0%} of snapshots"
    return text


def format_simulation(summary: Summary) -> str:
    """Return the text of `simulate`: the file, the solver's resolution and the stated errors."""
    solved = f"Solved by {words.describe_solver(summary)}."
    if not summary["tolerance_met"]:
        solved += " It reached its limit on work."
    return "\n".join([format_output(summary), solved, *_stated_error_lines(summary)])


def format_export(summary: Summary, output: Path) -> str:
    """Return the text of `export`: the arrays that the exported function takes and gives."""
    rows = {"Wrote": str(output)}
    for key in filter(summary.get, ("parameters", "takes", "gives")):
        rows[key.title()] = ", ".join(f"{name} {shape}" for name, shape in summary[key].items())
    if platforms := summary.get("platforms"):
        others = '. For the others, pip install "kacflow[fmu]".' * (len(platforms) == 1)
        rows["Platforms"] = ", ".join(platforms) + others
    return format_table(rows)


def format_comparison(summary: Summary) -> str:
    """Return the text of `compare`: errors, times for each input, and a conclusion."""
    rows = {"": _format_columns(["relative error", "one input", f"each of {summary['batch']}"])}
    for name, entry in {"surrogate": summary["network"], **summary["solvers"]}.items():
        rows[name] = _format_timings(entry)
    return f"{format_table(rows)}\n{_comparison_conclusion(summary)}"


def _format_columns(cells: Iterable[str]) -> str:
    return "".join(cell.ljust(_COLUMN_WIDTH) for cell in cells)


def _format_timings(entry: Summary | None) -> str:
    if entry is None:
        return "does not reach that error at a useful cost"
    times = (f"{entry[key]:.3g} ms" for key in ("single_ms", "batch_ms"))
    columns = _format_columns([words.percent(entry["error_share"]), *times])
    prefix = "estimated, with " if "estimated" in entry else ""
    return columns + prefix + words.describe_settings(entry)


def _comparison_conclusion(summary: Summary) -> str:
    solver, speedup, solves = summary["fastest_solver"], summary["speedup"], summary["pays_after"]
    if solver is None:
        return "No solver reaches the surrogate's error at a useful cost."
    if solves is None and speedup > defaults.MIN_SPEEDUP:
        return "Use the solver: the surrogate's error is too large for its speed to matter."
    if solves is None:
        is_basis = solver == "reduced-basis"
        advice, rival = (
            (f"Train with --method {solver}", "it") if is_basis else ("Use the solver", solver)
        )
        return (
            f"{advice}: at the same error, {rival} takes {speedup:.2g} times as long as the "
            "surrogate."
        )
    # Three digits, but never in the form 1.23e+03.
    times = f"{speedup:.3g}" if speedup < 999 else f"{speedup:,.0f}"
    return (
        f"In a batch, the surrogate is {times} times as fast as {solver}. Its "
        f"{summary['training_seconds']:.0f} s of training pay for themselves after "
        f"{counted(solves, 'solve')}.{' For fewer, use the solver.' * (solves > 1)}"
    )
