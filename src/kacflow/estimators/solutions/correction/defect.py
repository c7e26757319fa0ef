"""A solved correction on one window of time."""

from dataclasses import dataclass, replace

import numpy as np

from kacflow.methods.collocation.spline_basis import TensorSplineBasis, cell_widths
from kacflow.models.solution import TimeWindowedSolution
from kacflow.networks.jets import MultiIndexSet
from kacflow.problem.domain import Domain, Interval
from kacflow.spaces.sampling import (
    PointSet,
    is_inside,
    sample_interior,
    select_points,
    volume_fraction,
)


@dataclass(frozen=True, eq=False)
class DefectCorrection:
    """Splines for the error of one window's network, and for the solution's sensitivities.

    Column 0 is what to add to the network. The others are the derivatives of the solution with
    respect to the unknowns' latent values.
    """

    model: TimeWindowedSolution  # that window's network alone
    span: Interval
    spline_space: TensorSplineBasis
    coefficients: np.ndarray  # (splines, 1 + latent values)
    coarse: "DefectCorrection | None" = None  # on coarser cells, and added to column 0
    relative_residual: float = 0.0  # the upper quartile after it, relative to the terms' size
    unreliable_reason: str | None = None  # why it may be far from the true error

    def jets(
        self, points: PointSet, orders: MultiIndexSet, columns: slice = slice(1)
    ) -> np.ndarray:
        """Return derivatives (points, orders, fields, columns), for columns that start at 0."""
        jets = self.spline_space.jets(self.coefficients[:, columns], points, orders)
        if self.coarse:
            jets[..., :1] += self.coarse.jets(points, orders)
        return jets

    def corrected_jets(self, points: PointSet, orders: MultiIndexSet) -> np.ndarray:
        """Return the derivatives (points, orders, fields) of the network plus the correction."""
        return np.asarray(self.model.jets(points, orders) + self.jets(points, orders)[..., 0])

    def quadrature(
        self, domain: Domain, count: int, rng: np.random.Generator
    ) -> tuple[PointSet, np.ndarray]:
        """Return about `count` random points, as many in each cell, and the volume for each."""
        if domain.part:  # it may fill little of the cells
            points = sample_interior(replace(domain, time=self.span), count, rng)
            duration = 1 if domain.steady else self.span.length
            return points, np.full(count, duration * domain.part.mesh.measures.sum() / count)
        in_box = round(count / volume_fraction(domain))
        points, volumes = {}, np.ones(in_box)
        for name, splines in self.spline_space.splines.items():
            ends = np.unique(splines.breakpoints)
            latin_hypercube = (rng.permutation(in_box) + rng.random(in_box)) / in_box
            points[name] = np.interp(latin_hypercube, np.linspace(0, 1, len(ends)), ends)
            volumes = volumes * cell_widths(ends, points[name]) * (len(ends) - 1)
        inside = is_inside(domain, points)
        return select_points(points, inside), volumes[inside] / in_box
