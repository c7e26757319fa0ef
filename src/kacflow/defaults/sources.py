"""Tuned constants for point, line and plane sources. Lengths are fractions of the domain's size."""

from typing import NamedTuple


class Grading(NamedTuple):
    """How cells shrink towards the poles along one axis."""

    smallest: float  # the distance of the nearest edge
    ratio: float  # of one edge's distance to the next's
    most_edges: int  # for all the poles together


# A field is infinite at a *pole*, such as a point source in a plane. Norms leave out the core
# within this distance of one, by the number of axes. In 3D, the error there falls only as the root
# of the cells' size.
CORE_RADIUS = {1: 1e-3, 2: 1e-3, 3: 2e-2}
# The most that a node in a core keeps of its weight. Bases divide by the roots of the weights.
CORE_WEIGHT = 1e-4
# The cells at a pole, by the number of axes. The cells around them must hold the field at the edge
# of the core, and each halving costs about 50 triangles or 500 tetrahedra.
POLE_CELL = {1: 1e-4, 2: 4e-4, 3: 0.012}
# A cell is halved if it holds a pole, or has its centre within this many of its radii of one.
REACH = {1: 1.001, 2: 1.001, 3: 0.7}
# Halving stops before the first mesh has this many more cells, as it would along a slanted line.
MAX_ADDED_CELLS = {1: 1000, 2: 20_000, 3: 12_000}
# Cells along the longest axis of a 3D box, before it is graded. Each brick is six tetrahedra.
BOX_CELLS = 4
# The distance from a pole at which the grading along an axis ends.
GRADED_EXTENT = 0.3
# That of a tensor mesh, by the number of axes. In 3D it has the cube of those cells.
TENSOR_GRADING = {1: Grading(1e-4, 3, 200), 2: Grading(4e-4, 3, 48), 3: Grading(0.03, 4, 6)}
# That across a line in a 3D box. Order 4 then leaves about 0.02% of the field's variation.
LINE_GRADING = Grading(8e-3, 2, 24)
# A curved source is traced on a lattice of this order in each cell, and is missed if it is smaller.
CURVED_LATTICE = 4
# A source is moved by this, so that it lies on no facet. It is far above rounding.
SHIFT = 1e-12
# A point that is further from the mesh than this is outside. A curved wall is meshed more closely.
OUTSIDE = 1e-4
# An output's point is on a source if it is nearer than this.
ON_SOURCE = 1e-6

# The singular parts of one solution.
# The distance that is added in squares, so that a singular part is finite on its support.
SOFTENING = 1e-9
# A source is on a wall if that is nearer than this.
WALL_DISTANCE = 1e-4
# A drift or a reaction counts if the square of the domain's size over its length is more than this.
# Under it, the screened kernel in a plane has a large constant, which the network must cancel.
MIN_SCREENING = 0.01
# Sources that get a feature of their own. Each adds a row of weights to the first layer.
MAX_FEATURES = 8
