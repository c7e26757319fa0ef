"""The `kacflow` program: its list of commands, and its entry point.

Each command imports the numerical libraries only when it runs, so that `--help` is instant.
"""

import gc

import typer

import kacflow
from kacflow.cli import problem_commands, run_commands
from kacflow.cli.demo import demo
from kacflow.cli.exits import handle_errors
from kacflow.cli.fit import fit
from kacflow.cli.optimize import optimize
from kacflow.cli.progress import print_input_warnings
from kacflow.cli.sensitivity import sensitivity

app = typer.Typer(
    help=kacflow.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# In the order that `--help` lists them. A command's docstring is its help text.
app.command()(problem_commands.examples)
app.command()(problem_commands.check)
app.command()(problem_commands.sample)
app.command()(problem_commands.train)
app.command()(run_commands.predict)
app.command()(problem_commands.simulate)
app.command()(run_commands.evaluate)
app.command()(fit)
app.command()(optimize)
app.command()(sensitivity)
app.command()(run_commands.export)
app.command()(run_commands.compare)
app.command()(demo)


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    # At its default threshold, the collector would keep scanning the libraries as they load.
    gc.set_threshold(100_000)
    with handle_errors(), print_input_warnings():
        app(prog_name="kacflow")
