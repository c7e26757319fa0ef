"""Sobol indices as sentences and tables."""

from kacflow.defaults import sensitivity as defaults
from kacflow.report.words import Summary
from kacflow.studies.findings import Findings, Table


def findings(summary: Summary) -> Findings:
    """Return a table for each result that varies, and what follows from them."""
    varying = [name for name, total in summary["total"].items() if None not in total.values()]
    sentences = [
        _leader(summary, name) if name in varying else _why_no_indices(summary, name)
        for name in summary["total"]
    ]
    idle = [
        name
        for name in (summary["total"][varying[0]] if varying else ())
        if all(summary["total_interval"][each][name][1] < defaults.NEGLIGIBLE for each in varying)
    ]
    if idle:
        sentences.append(f"Under {defaults.NEGLIGIBLE:.0%} of every variance: {', '.join(idle)}.")
    if unstated := [name for name in varying if summary["error"][name] is None]:
        sentences.append(
            f"The intervals of {', '.join(unstated)} leave out the surrogate's error, since none "
            "is stated."
        )
    held = [f"{name} = {value:g}" for name, value in summary["fixed"].items()]
    held += [f"t = {summary['t']:g}"] if "t" in summary else []
    where = f", at {', '.join(held)}" if held else ""
    sentences.append(f"These are from {summary['draws']:,} pairs of draws{where}.")
    return Findings("Which inputs matter", sentences, [_table(summary, n) for n in varying])


def _table(summary: Summary, result: str) -> Table:
    def cells(name: str, key: str) -> list[str]:
        low, high = summary[f"{key}_interval"][result][name]
        return [f"{summary[key][result][name]:.3f}", f"{low:.3f} to {high:.3f}"]

    total = summary["total"][result]
    ranked = sorted(total, key=total.get, reverse=True)
    return Table(
        f"{result}: mean {summary['mean'][result]:.5g}, standard deviation "
        f"{summary['std'][result]:.3g}",
        ["Input", "First order", "95% interval", "Total", "95% interval"],
        [[name, *cells(name, "first"), *cells(name, "total")] for name in ranked],
    )


def _leader(summary: Summary, result: str) -> str:
    total, intervals = summary["total"][result], summary["total_interval"][result]
    best = max(total, key=total.get)
    tied = [name for name in total if intervals[name][1] >= intervals[best][0]]
    sentence = f"{result} depends most on {' or '.join(tied)}."
    at_least = 1 - sum(high for _, high in summary["first_interval"][result].values())
    if at_least > defaults.STRONG_INTERACTION:
        share = 1 - sum(summary["first"][result].values())
        sentence += f" Interactions between inputs cause {share:.0%} of its variance."
    return sentence


def _why_no_indices(summary: Summary, result: str) -> str:
    std, error = summary["std"][result], summary["error"][result]
    if std is None:
        return f"{result} has no indices, since it is not finite for every input."
    if error is not None and error >= std > defaults.ROUNDING_RTOL * abs(summary["mean"][result]):
        return f"{result} has no indices: it varies by {std:.2g}, and its error is {error:.2g}."
    return f"{result} does not vary."
