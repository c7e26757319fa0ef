"""The arguments that every study takes: a trained operator, and the inputs that are held fixed."""

import math
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.api.load import load
from kacflow.api.model import Model
from kacflow.api.trained import TrainedModel
from kacflow.errors import InputError, SolveError, suggest
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.problem import Problem

RunLike = TrainedModel | str | Path


def as_operator(run: RunLike) -> Model:
    """Return the operator, opening it first if it is a run's folder.

    Raises:
        InputError: If the run is one solution.
        SolveError: If its training failed, since no conclusion from it would hold.
    """
    model = load(run) if isinstance(run, str | Path) else run
    if not isinstance(model, Model):
        raise InputError(
            "A study needs a surrogate for a family of inputs, and this run is one solution. Give "
            'a parameter a range, as in { random = "uniform", low = 1, high = 2 }, and train again.'
        )
    if failure := model.result.get("failure"):
        raise SolveError(f"The training of this run failed, so it cannot be studied. {failure}")
    return model


def check_seed(seed: int) -> None:
    """Raise `InputError` unless it can seed the random numbers."""
    if seed < 0:
        raise InputError("The seed must be at least 0.")


def check_draws(draws: int, least: int) -> None:
    """Raise `InputError` unless there are at least so many draws, and not past the limit."""
    if not least <= draws <= limits.INPUTS:
        raise InputError(
            f"The number of draws must be from {least} to the limit of {limits.INPUTS}."
        )


def fixed_inputs(problem: Problem, values: Mapping[str, Any] | None) -> dict[str, float]:
    """Return the inputs that `--set` holds, by name. A function is held at a constant.

    Raises:
        InputError: If a name is not an input, a value is not a number in its range, or no input
            is left.
    """
    fixed = {}
    for key, given in (values or {}).items():
        value = np.asarray(given).item() if getattr(given, "shape", None) == () else given
        name = key.removeprefix("parameters.")  # as `train --set` spells it
        if name not in problem.random:
            is_constant = name in problem.document.get("parameters", {})
            raise InputError(
                f"'{name}' was fixed when the surrogate was trained. To vary it, give it a range "
                "and train again."
                if is_constant
                else f"'{name}' is not an input. {suggest(name, problem.random)}"
            )
        if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
            raise InputError(f"'{name}' must be set to a finite number, not to '{value}'.")
        if isinstance(family := problem.random[name].family, Uniform | Normal):
            low, high = family.bounds
            if not low <= float(value) <= high:
                raise InputError(
                    f"{name} = {value} is outside the range that the surrogate was trained on, "
                    f"{low:g} to {high:g}. Widen that range and train again."
                )
        fixed[name] = float(value)
    if len(fixed) == len(problem.random):
        raise InputError("Every input is set, so nothing is left to study. Use `predict`.")
    return fixed
