"""Numbers and functions that are to be fitted to observations."""

import math
from dataclasses import dataclass

from kacflow.problem.entries import Table


@dataclass(frozen=True)
class Unknown:
    """A number, or a function of `axes`, that starts at `guess` and stays from `low` to `high`."""

    guess: float
    low: float
    high: float
    axes: tuple[str, ...]
    location: str
    is_network: bool = False  # a function is otherwise a spline


def read_unknown(
    table: Table, coordinates: tuple[str, ...], default_axes: tuple[str, ...]
) -> Unknown:
    """Read an unknown. It is a function of `default_axes`, unless `of` lists `coordinates`."""
    table.check_keys(["unknown", "low", "high", "of", "representation"])
    guess = table.number("unknown")
    low, high = table.number("low", -math.inf), table.number("high", math.inf)
    if low >= high:
        raise table.error("high", f"must be above low = {low:g}, and is {high:g}.")
    if not low <= guess <= high:
        raise table.error("unknown", f"guesses {guess:g}, outside its bounds, {low:g} to {high:g}.")
    named = table.texts("of") if "of" in table else default_axes
    if not set(named) <= set(coordinates) or len(set(named)) > 2:
        raise table.error(
            "of", f"must list up to two of the coordinates: {', '.join(coordinates)}."
        )
    is_network = False
    if "representation" in table:
        is_network = table.choice("representation", ("spline", "network")) == "network"
        if not named:
            raise table.error(
                "representation", f'is for a function. Add of = ["{coordinates[0]}"], or remove it.'
            )
    axes = tuple(c for c in coordinates if c in named)
    return Unknown(guess, low, high, axes, table.location, is_network)
