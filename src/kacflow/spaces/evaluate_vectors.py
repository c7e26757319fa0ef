"""Evaluation of the expressions of a domain with `dimensions`, each vector as one array."""

from typing import Any

import jax
import numpy as np
import scipy.special
from sympy import Expr

from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.vectors import (
    ComponentMax,
    ComponentProduct,
    ComponentSum,
    Leaf,
    SmoothMax,
    SmoothRamp,
    fill_nowhere,
    read_leaf,
)


class VectorEvaluator(Evaluator):
    """Evaluates with a last axis of components, which has the length one for a scalar.

    Among the `values`, each quantity that a leaf names is an array (..., dimensions).
    """

    def _compute(self, expression: Expr) -> Any:
        xp = self.xp
        if found := read_leaf(expression):
            return self._components(found)
        match expression:
            case SmoothRamp():
                level, width = map(self, expression.args)
                return width * xp.logaddexp(level / width, 0.0)
            case SmoothMax():
                vector, width = map(self, expression.args)
                library = scipy.special if xp is np else jax.nn
                return width * library.logsumexp(vector / width, axis=-1, keepdims=True)
            case ComponentSum() | ComponentProduct() | ComponentMax():
                reduce = {ComponentSum: xp.sum, ComponentProduct: xp.prod, ComponentMax: xp.max}
                return reduce[type(expression)](self(expression.args[0]), axis=-1, keepdims=True)
        return super()._compute(expression)

    def _components(self, found: Leaf) -> Any:
        index = np.atleast_1d(found.components)
        if found.is_constant:
            return index
        index = fill_nowhere(index)
        if index[0] >= 0 and (np.diff(index) == 1).all():
            return self._values[found.quantity][..., index[0] : index[-1] + 1]
        return self._values[found.quantity][..., index]
