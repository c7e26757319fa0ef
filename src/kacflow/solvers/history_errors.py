"""What a history's samples leave open in a classical solution."""

from dataclasses import replace

import numpy as np

from kacflow.inputs.history import OTHER_READINGS, RereadSeries, TimeSeries, reading_error
from kacflow.outputs.compute import with_outputs
from kacflow.solvers.refine import RefinementResult


def interpolation_errors(refined: RefinementResult) -> np.ndarray | float:
    """Return (N, times, fields + outputs): the error of interpolating the histories.

    It takes two more solves, at the coarsest of the last resolutions. The interpolation's own error
    is no guide, since the equations smooth most of it away.
    """
    hierarchy, inputs = refined.hierarchy, refined.hierarchy.inputs
    if not inputs.histories:
        return 0.0
    times, moved = hierarchy.times, []
    with np.errstate(all="ignore"):
        first = with_outputs(inputs, refined.last_three[0], times)
        for reading in OTHER_READINGS:
            reread: dict[str, TimeSeries] = {
                n: RereadSeries(h.times, h.values, reading) for n, h in inputs.histories.items()
            }
            other = replace(inputs, histories=reread)
            solution = hierarchy.solver.march(other, times, refined.start).solution
            moved.append(np.nan_to_num(with_outputs(other, solution, times).distance(first)))
    return reading_error(inputs.histories.values(), moved)
