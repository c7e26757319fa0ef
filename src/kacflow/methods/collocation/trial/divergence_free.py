"""Finding the fields that an equation says have no divergence, and a network that has none."""

import math
from dataclasses import replace

from kacflow.errors import InputError
from kacflow.methods.collocation.scales import CharacteristicScales
from kacflow.networks.mlp import Mlp
from kacflow.networks.solenoidal import DivergenceFreeNetwork
from kacflow.problem.forms.strong import residual
from kacflow.problem.language.symbolic import ONE, affine_parts, symbol
from kacflow.problem.problem import Problem


def velocity_fields(problem: Problem) -> tuple[int, ...]:
    """Return the position of the velocity's component along each axis.

    Raises:
        InputError: If no equation is like u_x + v_y = 0, or an axis is periodic.
    """
    axes = problem.domain.axes
    gradients = {
        problem.field_function(field).diff(symbol(axis)): (axis, index)
        for index, field in enumerate(problem.fields)
        for axis in axes
    }
    for equation in problem.equations if len(axes) > 1 and not problem.domain.periodic else ():
        parts = affine_parts(residual(equation), gradients.__contains__) or {ONE: ONE}
        if parts.pop(ONE, 0) == 0 and len(parts) == len(axes) and len(set(parts.values())) == 1:
            along = dict(map(gradients.__getitem__, parts))
            if len(set(along.values())) == len(axes):
                return tuple(along[axis] for axis in axes)
    raise InputError(
        "The divergence-free network needs an equation such as u_x + v_y = 0, and no periodic "
        "axis. Use --network mlp."
    )


def solenoidal_network(dense: Mlp, scales: CharacteristicScales) -> DivergenceFreeNetwork:
    """Return a network like `dense`, whose velocity is the curl of a potential."""
    velocity = velocity_fields(scales.context.problem)
    speeds, axes = scales.amplitudes[list(velocity)], len(velocity)
    potential_scale = speeds.max() / scales.wavenumbers[:axes].mean()
    outputs = dense.sizes[-1] - axes + math.comb(axes, 2)
    potential = replace(dense, sizes=(*dense.sizes[:-1], outputs))
    return DivergenceFreeNetwork(potential, velocity, tuple((potential_scale / speeds).tolist()))
