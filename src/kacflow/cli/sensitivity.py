"""The command `sensitivity`."""

from typing import Annotated

from typer import Option

import kacflow
from kacflow.cli import options, studies


def sensitivity(
    run: options.RunFolder,
    fixed: studies.Fixed = None,
    time: Annotated[
        float | None,
        Option(metavar="T", help="When the results are taken. The default is the solve's end."),
    ] = None,
    draws: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The least number of draws. By default they grow until the intervals are narrow.",
        ),
    ] = None,
    seed: studies.Seed = 0,
    page: studies.Page = None,
    as_json: options.Json = False,
) -> None:
    """Rank the inputs by Sobol indices.

    An index is the share of an output's variance that is due to an input.
    """

    def verb(model: "kacflow.Model", held: dict[str, float]) -> "kacflow.Study":
        return kacflow.sensitivity(model, fixed=held, time=time, draws=draws, seed=seed)

    studies.run_study("sensitivity", "sampling the inputs", verb, run, fixed, page, as_json)
