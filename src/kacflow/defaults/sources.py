"""Tuned constants for point, line and plane sources. Lengths are fractions of the domain's size."""

# A field is infinite at a *pole*, such as a point source in a plane. Norms leave out the core within
# this distance of one. In 3D, the error there falls only as the root of the cells' size.
CORE_RADIUS = 1e-3
# What the largest nodes in a core keep of their weight. Bases divide by the roots of the weights.
CORE_WEIGHT = 1e-8
# The cells at a pole, by the number of axes. The cells around them must hold the field at the edge
# of the core, and each halving costs about 20 triangles or 300 tetrahedra.
POLE_CELL = {1: 1e-4, 2: 4e-4, 3: 1e-3}
# Beside a pole, a cell is halved while it is longer than this multiple of its centre's distance.
CELL_OVER_DISTANCE = 2.5
# Halving stops before the first mesh has this many more cells, as it would along a slanted line.
MAX_ADDED_CELLS = {1: 1000, 2: 12_000, 3: 16_000}
# Cells along the longest axis of a 3D box, before it is graded. Each brick is six tetrahedra.
BOX_CELLS = 4
# Grading along an axis: the ratio of one cell's distance from the pole to the next's, and the
# distance at which it ends.
GRADING_RATIO = 3.0
GRADED_EXTENT = 0.15
# A tensor mesh in 3D has the cube of those cells, and so its smallest segment is this long.
TENSOR_POLE_CELL_3D = 0.03
# A curved source is traced on a lattice of this order in each cell, and is missed if it is smaller.
CURVED_LATTICE = 4
# A source is moved by this, so that it lies on no facet. It is far above rounding.
SHIFT = 1e-12
# A point that is further from the mesh than this is outside. A curved wall is meshed more closely.
OUTSIDE = 1e-4
# An output's point is on a source if it is nearer than this.
ON_SOURCE = 1e-6
