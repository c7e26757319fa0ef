"""Writing a problem's terms as sums of weights times fixed functions of position."""

from collections.abc import Collection

from sympy import Expr

from kacflow.problem.language.products import ProductSplitter, sum_products
from kacflow.problem.language.symbolic import normal
from kacflow.problem.problem import Problem

__all__ = ["Splitter", "sum_products"]


class Splitter(ProductSplitter):
    """Writes a problem's expressions as `Products`, which are linear in the `unknowns`.

    A weight depends only on the scalar inputs, on time, on inputs that are functions of it, and on
    any further `numbers`.
    """

    def __init__(
        self, problem: Problem, unknowns: Collection[Expr] = (), numbers: Collection[str] = ()
    ) -> None:
        axes = problem.domain.axes
        position = {*axes, *(normal(axis).name for axis in axes)}
        uniform = {"t", *problem.scalar_inputs, *problem.time_inputs, *numbers}
        super().__init__(position, uniform, unknowns)
