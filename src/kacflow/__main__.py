"""Run the command line, as `python -m kacflow`."""

from kacflow.cli.main import main

main()
