"""Finding the fields that an equation says have no divergence."""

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
    """The field along each axis."""
    axes = problem.domain.axes
    slopes = {
        problem.field_function(f).diff(symbol(a)): (a, i)
        for i, f in enumerate(problem.fields)
        for a in axes
    }
    for equation in problem.equations if len(axes) > 1 and not problem.domain.periodic else ():
        parts = affine_parts(residual(equation), slopes.__contains__) or {ONE: ONE}
        if parts.pop(ONE, 0) == 0 and len(parts) == len(axes) and len(set(parts.values())) == 1:
            along = dict(map(slopes.__getitem__, parts))
            if len(set(along.values())) == len(axes):
                return tuple(along[axis] for axis in axes)
    raise InputError(
        "The divergence-free network needs an equation such as u_x + v_y = 0, and no periodic "
        "axis. Use --network mlp."
    )


def solenoidal_network(dense: Mlp, sizes: CharacteristicScales) -> DivergenceFreeNetwork:
    velocity = velocity_fields(sizes.context.problem)
    speeds, axes = sizes.amplitudes[list(velocity)], len(velocity)
    potential = speeds.max() / sizes.wavenumbers[:axes].mean()
    inner = replace(dense, sizes=(*dense.sizes[:-1], dense.sizes[-1] - axes + math.comb(axes, 2)))
    return DivergenceFreeNetwork(inner, velocity, tuple((potential / speeds).tolist()))
