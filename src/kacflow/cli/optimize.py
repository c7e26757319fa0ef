"""The command `optimize`."""

from typing import Annotated

from typer import Option

import kacflow
from kacflow.cli import options, studies


def optimize(
    run: options.RunFolder,
    minimize: Annotated[
        list[str] | None,
        Option(
            metavar="EXPR",
            help="What to make small: an expression of the inputs and outputs, or a reduction "
            "such as maximum(T). It is taken at the end time, unless it reads at(e, t=60) or "
            "maximum(e, t).",
        ),
    ] = None,
    maximize: Annotated[
        list[str] | None,
        Option(metavar="EXPR", help="What to make large. Two objectives give a Pareto front."),
    ] = None,
    subject_to: Annotated[
        list[str] | None,
        Option(
            metavar="COMPARISON", help='A constraint, such as "grams <= 40". It may be repeated.'
        ),
    ] = None,
    fixed: studies.Fixed = None,
    page: studies.Page = None,
    seed: studies.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Find the best inputs, and verify them by a classical solve.

    The optimum is corrected until the constraints hold in that solve. If no input meets them, it
    gives the nearest, and exits 3.
    """
    studies.run_study(
        "optimize",
        "searching, and verifying the optimum",
        lambda model, values: kacflow.optimize(
            model,
            minimize=minimize or (),
            maximize=maximize or (),
            subject_to=subject_to or (),
            fixed=values,
            seed=seed,
        ),
        run,
        fixed,
        page,
        as_json,
    )
