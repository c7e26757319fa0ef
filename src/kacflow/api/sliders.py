"""From a trained run to the sliders of its report."""

from typing import Any

import jax

from kacflow.api.arguments import diagonal_points
from kacflow.api.load import as_model
from kacflow.api.model import Model
from kacflow.api.stated import stated_function
from kacflow.graphs.lowering import lower
from kacflow.problem.families import are_numbers_alone
from kacflow.report.scene import Scene, scene_of
from kacflow.report.sliders import TooLargeError, encode_sliders
from kacflow.runs import folder
from kacflow.spaces.choice import discretise
from kacflow.spaces.field import Space


def sliders_of(run: folder.Run) -> dict[str, Any] | str | None:
    """Return the sliders of a model of numbers alone, or why it has none. Nothing is compiled."""
    if not are_numbers_alone(run.problem.random):
        return None
    try:
        return _encoded(run)
    except TooLargeError as error:
        return str(error)
    except Exception as error:  # the run has yet to be saved, and is worth more than its sliders
        return f"the model could not be written for a browser ({type(error).__name__}: {error})."


def _encoded(run: folder.Run) -> dict[str, Any]:
    model, problem = as_model(run), run.problem
    assert isinstance(model, Model)
    if problem.domain.is_hypercube:
        scene = Scene(diagonal_points(problem.domain))
    else:
        scene = scene_of(problem, Space(discretise(problem), model.operator.shape))
    with jax.enable_x64(True):
        function = stated_function(model, scene.points)
        graph = lower(function, dict.fromkeys(function.arguments, jax.ShapeDtypeStruct((), "f8")))
    return encode_sliders(model.problem, model.result, scene, graph)
