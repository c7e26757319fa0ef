"""The fields of a classical solve that have no relative error: those rightly zero, or hidden."""

import numpy as np
import sympy

from kacflow.defaults.estimators import ZERO_ERROR_RATIO, ZERO_FRACTION
from kacflow.inputs.batch import Inputs
from kacflow.outputs.compute import evaluate_outputs
from kacflow.problem.forms.components import vector_fields
from kacflow.problem.forms.flux import is_coupled, multipliers
from kacflow.problem.forms.matching import auxiliary_fields, constrained_fields
from kacflow.problem.forms.weak import weak_forms
from kacflow.problem.hidden import hidden_fields
from kacflow.problem.language.symbolic import TIME, ZERO, Mean
from kacflow.spaces.field import Field
from kacflow.spaces.norms import is_zero


def find_zero_fields(
    inputs: Inputs, solution: Field, times: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """Return `is_zero` for the largest snapshots of a solution and errors (N, times, fields).

    In a system, such a field takes up the others' errors, as the cross flow in a duct does. So a
    component is small beside its vector, and a pressure beside the rest of the stress. A hidden
    field is marked too: its error counts only through the fields and the outputs that it feeds.
    """
    problem = inputs.problem
    sizes, errors = solution.rms().max(axis=(0, 1)), errors.max(axis=(0, 1))
    zero = is_zero(sizes, errors) | np.isin(problem.fields, hidden_fields(problem))
    undecided = ~zero & (sizes <= ZERO_ERROR_RATIO * errors)
    if not (undecided.any() and is_coupled(problem)):
        return zero
    for vector in vector_fields(problem):
        zero[vector] |= undecided[vector] & (sizes[vector] <= ZERO_FRACTION * sizes[vector].max())
    for index, auxiliary in auxiliary_fields(problem).items():  # such as its velocity
        zero[auxiliary] |= undecided[auxiliary] & zero[index]
    for index in multipliers(problem):
        if undecided[index]:
            zero[index] = _is_negligible(index, inputs, solution, times)
    return zero


def _is_negligible(multiplier: int, inputs: Inputs, solution: Field, times: np.ndarray) -> bool:
    """Return whether a multiplier adds next to nothing to the constrained fields' fluxes."""
    problem = inputs.problem
    forms = (weak_forms(problem)[index] for index in constrained_fields(problem)[multiplier])
    fluxes = [component for form in forms for component in form.flux]
    if any(TIME in part.variables for flux in fluxes for part in flux.atoms(sympy.Derivative)):
        return False
    without = {problem.field_function(problem.fields[multiplier]): ZERO}
    own = sympy.Add(*((flux - flux.xreplace(without)) ** 2 for flux in fluxes))
    squares = [Mean(own), Mean(sympy.Add(*(flux**2 for flux in fluxes)))]
    part, whole = evaluate_outputs(inputs, solution, times, squares).rms().max(axis=(0, 1))
    return bool(own != 0 and part <= ZERO_FRACTION**2 * whole)
