"""The command `fit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import kacflow
from kacflow.cli import options, studies
from kacflow.defaults.fit import DRAWS
from kacflow.errors import InputError


def fit(
    run: options.RunFolder,
    observations: Annotated[
        Path,
        Argument(help="A table of readings: coordinates with a field, or outputs."),
    ],
    noise: Annotated[
        list[str] | None,
        Option(
            metavar="S",
            help="The standard deviation of a reading, or NAME=S for one quantity or column. "
            "The default is to estimate it.",
        ),
    ] = None,
    fixed: studies.Fixed = None,
    columns: Annotated[
        list[str] | None,
        Option(
            "--columns",
            "--column",
            metavar="COLUMN=MEANING",
            help="What a column holds, as in clock=t, notes=ignore or 'TC1={field=\"T\", x=0.02}'.",
        ),
    ] = None,
    names: options.Names = None,
    axes: options.Axes = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    time_origin: options.TimeOrigin = None,
    scale: options.Scale = None,
    draws: Annotated[int, Option(metavar="N", help="The number of draws to make.")] = DRAWS,
    seed: studies.Seed = 0,
    page: studies.Page = None,
    as_json: options.Json = False,
) -> None:
    """Find the inputs that explain some readings.

    The family is the prior, and each 95% interval includes the surrogate's error.
    """

    def verb(model: "kacflow.Model", held: dict[str, Any]) -> "kacflow.Study":
        hints = options.read_hints(names, axes, None, encoding, sheet, time_origin, scale)
        return kacflow.fit(
            model,
            observations,
            noise=_read_noise(noise or []),
            fixed=held,
            columns=_read_pairs(columns or [], "--columns", "COLUMN=MEANING, as in clock=t"),
            hints=hints,
            draws=draws,
            seed=seed,
        )

    studies.run_study("fit", "fitting", verb, run, fixed, page, as_json, observations)


def _read_noise(texts: list[str]) -> Any:
    parts = [part for text in texts for part in text.split(",")]
    if len(parts) == 1 and "=" not in parts[0]:
        try:
            return float(parts[0])
        except ValueError:
            pass
    return _read_pairs(parts, "--noise", "S or NAME=S, as in 0.1 or T=0.1") or None


def _read_pairs(texts: list[str], option: str, form: str) -> dict[str, Any]:
    from kacflow.problem.documents import read_assignments

    try:
        return read_assignments(texts)
    except InputError:
        raise InputError(f"{option} must read {form}, and is '{','.join(texts)}'.") from None
