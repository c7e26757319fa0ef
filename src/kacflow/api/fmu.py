"""Writing a model with histories as an FMU, which steps inside a system simulator."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.api.arguments import ArraySource, as_points
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.api.solution import is_number
from kacflow.api.streamed import StreamedModel
from kacflow.defaults.streams import SUGGESTED_STEP
from kacflow.errors import InputError, warn_input
from kacflow.files.atomic import atomic_write
from kacflow.files.naming import Hints
from kacflow.graphs.fmi import CoSimulation, Variable, check_tools, write_fmu
from kacflow.problem.families import GaussianField, Normal, Uniform
from kacflow.problem.language.expressions import stated_texts
from kacflow.problem.problem import Problem
from kacflow.spaces.distributions import loc_and_scale
from kacflow.spaces.points import Points

_OTHER_FORMAT = "Export it as .onnx, which takes any input."


def export_fmu(
    model: Model | OneSolution, path: Path, at: ArraySource | None = None
) -> dict[str, Any]:
    """Write an FMI 2.0 co-simulation FMU. `at` has points at which it gives the fields too.

    Returns:
        The path as `output`; the variables by name under `parameters`, `takes` and `gives`; and
        the `platforms` that it has binaries for.

    Raises:
        InputError: If the model cannot step in time, or gives nothing, or there is no compiler.
    """
    problem = model.problem
    _check_steps(model)
    assert isinstance(model, Model)
    points = as_points(at, problem.domain, Hints())
    if points is None and not is_number(problem).any():
        field = problem.fields[0]
        raise InputError(
            "An FMU gives numbers, and none of this problem's outputs is one. Give --at POINTS for "
            f'the fields at some points, or train with [outputs] such as peak = "maximum({field})".'
        )
    check_tools()
    streamed, span = StreamedModel.of(model, points), problem.domain.time
    if not streamed.is_testable:
        warn_input(
            "The model was checked only on sums of sines, which the past of a history cannot show "
            'it to be. So the FMU is never trusted. Train with random = "gaussian" for one that is.'
        )
    outputs = _outputs(problem, points)
    cosimulation = CoSimulation(
        _Stepper(streamed, list(outputs)),
        " ".join("; ".join(stated_texts(problem.equations)).split()),
        [_parameter(name, problem) for name in streamed.parameters],
        [_input(name, model) for name in problem.time_inputs],
        [variable for variables in outputs.values() for variable in variables],
        streamed.doubts,
        streamed.failure,
        float(span.low),
        float(span.high),
        _suggested_step(span.length, model.operator.scales.num_knots),
    )
    with atomic_write(path) as draft:
        platforms = write_fmu(cosimulation, path.stem, draft)
    sizes = {name: f"[{len(each)}]" * (each[0].name != name) for name, each in outputs.items()}
    return {
        "output": str(path),
        "parameters": {
            each.name: f"{each.low:g} to {each.high:g}" for each in cosimulation.parameters
        },
        "takes": dict.fromkeys(problem.time_inputs, "Real"),
        "gives": {name: f"Real{size}" for name, size in sizes.items()} | {"trusted": "Boolean"},
        "platforms": platforms,
    }


def _check_steps(model: Model | OneSolution) -> None:
    """Raise `InputError` unless numbers and histories are all that it takes, and time runs on."""
    problem = model.problem
    if isinstance(model, OneSolution) or not problem.time_inputs:
        raise InputError(
            "An FMU steps under histories, and this model has none. Declare an input such as "
            '{random = "gaussian", of = ["t"], mean, std, length} and train again, or export this '
            "one as .onnx."
        )
    if problem.is_backward:
        raise InputError(
            "With [final], an answer depends on the history still to come, so it cannot step. "
            + _OTHER_FORMAT
        )
    for name, declared in problem.random.items():
        if declared.axes and name not in problem.time_inputs:
            raise InputError(
                f"'{name}' is a random function of place, and an FMU's parameters are numbers. "
                f"Train with it as a formula of random numbers. Or else: {_OTHER_FORMAT}"
            )


def _suggested_step(duration: float, knots: int) -> float:
    """Return a power of ten, so that importers' results fall on round times."""
    return float(10 ** np.round(np.log10(SUGGESTED_STEP * duration / (knots - 1))))


def _parameter(name: str, problem: Problem) -> Variable:
    family = problem.random[name].family
    assert isinstance(family, Uniform | Normal)
    centre, (low, high) = loc_and_scale(family)[0], map(float, family.bounds)
    start = float(f"{np.exp(centre) if family.logarithmic else centre:.12g}")
    return Variable(name, f"Trained from {low:g} to {high:g}", start, low, high)


def _input(name: str, model: Model) -> Variable:
    problem = model.problem
    sampled = model.operator.scales.histories[problem.time_inputs.index(name)]
    mean, std = sampled.centre, sampled.scale
    if isinstance(family := problem.random[name].family, GaussianField):
        mean, std = family.mean, family.std
    return Variable(name, f"Trained with mean {mean:.3g} and deviation {std:.3g}", float(mean))


def _outputs(problem: Problem, points: Points | None) -> dict[str, list[Variable]]:
    """Return the variables of each result, and then of each result's error, by name."""
    outputs, errors, places = {}, {}, []
    if points:
        lines = problem.domain.names.by_name(points.coordinates)
        for place in zip(*lines.values(), strict=True):
            places.append(", ".join(f"{a} = {x:g}" for a, x in zip(lines, place, strict=True)))
    for name, is_one in zip(problem.result_names, is_number(problem), strict=True):
        error = f"The stated error of {name}"
        if is_one:
            formula = " ".join(str(problem.document["outputs"][name]).split())
            outputs[name] = [Variable(name, formula)]
        elif points:
            outputs[name] = [Variable(f"{name}[{i}]", f"At {p}") for i, p in enumerate(places, 1)]
            error += ", as a root mean square over the domain"
        else:
            continue
        errors[f"{name}_error"] = [Variable(f"{name}_error", error)]
    return outputs | errors


@dataclass(frozen=True)
class _Stepper:
    """A `StreamedModel` whose results with these `names` lie end to end."""

    model: StreamedModel
    names: list[str]

    def begin(self, parameters: Array, inputs: Array) -> tuple[Any, Any]:
        return self.model.begin(parameters, inputs)

    def step(self, fixed: Any, state: Any, inputs: Array, times: Array) -> tuple[Any, Array]:
        return self.model.step(fixed, state, inputs, times)

    def read(self, fixed: Any, state: Any) -> tuple[Array, Array]:
        results, doubts = self.model.read(fixed, state)
        return jnp.concatenate([results[name].ravel() for name in self.names]), doubts
