"""The linear terms' rate for each Fourier mode, and refusing rates that have no bound."""

import numpy as np

from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.problem.backward import direction_advice
from kacflow.problem.forms.semilinear import LinearTerm, SemilinearForm, semilinear_forms
from kacflow.problem.language.symbolic import FracLaplace, derivative_order
from kacflow.spaces.evaluate import SpectralEvaluator
from kacflow.spaces.grid import Grid, Shape


def linear_symbol(inputs: Inputs, shape: Shape) -> np.ndarray:
    """Return (N or 1, fields, *modes): the linear terms' complex growth rate of each mode."""
    evaluate = _parameter_evaluator(inputs, shape)
    zero = np.zeros((1, *shape[:-1], shape[-1] // 2 + 1), complex)
    symbols = [
        sum((_term_symbol(term, evaluate) for term in form.linear), zero)
        for form in semilinear_forms(inputs.problem)
    ]
    return np.stack(np.broadcast_arrays(*symbols), axis=1)


def check_damped(inputs: Inputs) -> None:
    """Raise `InputError` for parameters with which ever finer modes would grow ever faster."""
    for form in semilinear_forms(inputs.problem):
        for start in range(0, inputs.count, 256):
            _check_form(form, inputs[start : start + 256])


def _parameter_evaluator(inputs: Inputs, shape: Shape) -> SpectralEvaluator:
    problem = inputs.problem
    numbers = {n: inputs.values[n].reshape(-1, *[1] * len(shape)) for n in problem.scalar_inputs}
    return SpectralEvaluator(Grid.from_domain(problem.domain, shape), {**numbers})


def _term_symbol(term: LinearTerm, evaluate: SpectralEvaluator) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(evaluate(term.coefficient) * evaluate.fourier_symbol(term.quantity))


def _check_form(form: SemilinearForm, inputs: Inputs) -> None:
    """Check that, from the highest order down, the first terms that act on a mode damp it."""
    shape = (7,) * len(inputs.problem.domain.axes)
    evaluate = _parameter_evaluator(inputs, shape)
    batch = (inputs.count, *shape[:-1], 4)
    damped = np.zeros(batch, bool)

    def refuse(term: LinearTerm, fault: str, where: np.ndarray) -> InputError:
        row = np.argwhere(np.broadcast_to(where, batch))[0, 0]
        numbers = ", ".join(
            f"{n} = {inputs.values[n][row]:g}" for n in inputs.problem.scalar_inputs
        )
        when = f" when {numbers}" if numbers else ""
        return InputError(f"{form.location}: the term '{term.text}' {fault}{when}.")

    for term in form.linear:
        if not (finite := np.isfinite(_term_symbol(term, evaluate))).all():
            raise refuse(term, "is not a finite real number", ~finite)
        for alpha in (power.args[1] for power in term.quantity.atoms(FracLaplace)):
            if not alpha.is_Number and np.any(beyond := np.abs(evaluate(alpha) - 1) > 1):
                raise refuse(term, "has a random alpha outside 0 to 2", beyond)
    orders = [derivative_order(term.quantity, {form.field}) for term in form.linear]
    for order in sorted(set(orders), reverse=True):
        terms = [term for term, k in zip(form.linear, orders, strict=True) if k == order > 0]
        rates = [np.broadcast_to(_term_symbol(term, evaluate).real, batch) for term in terms]
        total, rounding = sum(rates), 1e-12 * sum(map(np.abs, rates))
        if (growing := (total > rounding) & ~damped).any():
            culprit = terms[int(np.argmax([rate[growing].max() for rate in rates]))]
            fault = refuse(
                culprit, "has negative diffusivity, so there is no stable solution", growing
            )
            is_reversed = not np.any(total < -rounding)
            raise InputError(f"{fault}{direction_advice(inputs.problem.domain) * is_reversed}")
        damped |= total < -rounding
