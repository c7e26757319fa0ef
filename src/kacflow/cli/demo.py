"""The `demo` command, which runs `train`, `sample` and `predict` on a bundled problem."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kacflow.cli.options import Overwrite
from kacflow.cli.problem_commands import sample, train
from kacflow.cli.run_commands import predict

_PROBLEM = "burgers"
_SAMPLES = 1000


def demo(
    output: Annotated[
        Path, Option("-o", "--output", help="The folder for the run, the inputs and the solutions.")
    ] = Path("demo"),
    seconds: Annotated[float, Option(help="The time to spend on training.")] = 40,
    overwrite: Overwrite = False,
) -> None:
    """Show kacflow at work on Burgers' equation.

    It trains a surrogate, predicts a thousand solutions with it, and leaves a picture.
    """
    run, inputs = output / "run", output / "inputs.npz"
    train(_PROBLEM, run, seconds=seconds, overwrite=overwrite)
    sample(_PROBLEM, inputs, count=_SAMPLES)
    predict(run, inputs, output / "solutions.npz")
