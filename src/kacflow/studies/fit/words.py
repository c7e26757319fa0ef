"""A fit's result as tables and sentences."""

import math

import numpy as np

from kacflow.defaults import fit as defaults
from kacflow.report.words import Summary, describe_inseparable
from kacflow.studies.findings import Findings, Table


def findings(summary: Summary) -> Findings:
    """Return the intervals, the misfits, and whatever qualifies them."""
    headings = ("Value", "95% interval")
    tables = [
        Table("", (kind, *headings), [(name, *_cells(fit)) for name, fit in summary[key].items()])
        for kind, key in (("Input", "unknowns"), ("Output", "outputs"))
        if summary[key]
    ]
    rows = [
        (name, str(one["count"]), f"{one['misfit']:.3g}", _noise(one), f"{one['error']:.2g}")
        for name, one in summary["observations"].items()
    ]
    tables.append(Table("", ("Column", "Readings", "Misfit", "Noise", "Surrogate's error"), rows))
    sentences = [] if "failure" in summary else _sentences(summary)
    return Findings("The inputs that explain the readings", sentences, tables)


def _cells(fit: Summary) -> tuple[str, str]:
    if "at" not in fit:
        value, low, high = _rounded(fit)
        return value, f"{low} to {high}"
    half = np.mean(np.subtract(fit["high"], fit["low"])) / 2
    values = f"from {np.min(fit['value']):.5g} to {np.max(fit['value']):.5g}"
    return f"a function of {', '.join(fit['at'])}, {values}", f"within {half:.2g} on average"


def _rounded(fit: Summary) -> list[str]:
    """Return the value and the interval's ends, to the digits that show how wide that is."""
    numbers, width = [fit[key] for key in ("value", "low", "high")], fit["high"] - fit["low"]
    ratio = max(map(abs, numbers)) / width if width > 0 else 1e4
    digits = min(3 + max(0, int(math.log10(ratio))), 8) if math.isfinite(ratio) else 4
    return [f"{float(f'{number:.{digits}g}'):.8g}" for number in numbers]


def _noise(series: Summary) -> str:
    if series["given_noise"] is None:
        return f"{series['noise']:.3g}, estimated"
    if series["noise"] == series["given_noise"]:
        return f"{series['noise']:.3g}"
    return f"{series['noise']:.3g}, in place of {series['given_noise']:.3g}"


def _sentences(summary: Summary) -> list[str]:
    sentences = ["The intervals include the noise and the surrogate's error."]
    if groups := summary["inseparable"]:
        sentences.append(
            f"{describe_inseparable(groups)} The family's ranges set those intervals. Add other "
            "readings, or give what you know with --set."
        )
    for name, fit in summary["unknowns"].items():
        if modes := fit.get("modes"):
            each = ", or ".join(f"{_rounded(mode)[0]} ({mode['share']:.0%})" for mode in modes)
            sentences.append(f"The readings allow separate values of {name}: {each}.")
        if fit["on_bound"] and "at" not in fit:
            sentences.append(
                f"{name} is near the {fit['on_bound']} end of its range, so it may lie beyond."
            )
    series = summary["observations"].items()
    if doubted := [n for n, one in series if one["given_noise"] not in (None, one["noise"])]:
        sentences.append(
            f"The given noise is too little to explain the misfit of {', '.join(doubted)}, so the "
            "intervals use the misfit."
        )
    if not summary["exact"]:
        sentences.append(
            "The posterior is approximate, since exact weights would take too long or leave too "
            "few draws."
        )
    if summary["effective_draws"] < defaults.FEW_EFFECTIVE:
        sentences.append(
            f"The draws are worth only {summary['effective_draws']} independent ones, so the ends "
            "of the intervals are rough. A larger --draws gives more."
        )
    return sentences
