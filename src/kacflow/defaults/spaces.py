"""Tuned constants of `kacflow.spaces` and `kacflow.numerics`. All are empirical unless derived."""

# Choosing a discretisation, from the equation's coefficients.

# Random points at which coefficients are evaluated. Fewer may miss a small stiff patch.
COEFFICIENT_PROBE_COUNT = 512

# E-foldings of an unstable state, past which finite elements replace Fourier modes. By then
# rounding has grown to about a hundred-thousandth of the field.
MAX_E_FOLDINGS = 25.0

# Fraction of the domain that must be in such a state. If smaller, a field's isolated zeros count.
MIN_UNSTABLE_FRACTION = 0.02

# A reaction's rate times the span of time. A stiffer one needs the adaptive implicit steps of the
# finite element solver.
STIFFNESS_THRESHOLD = 1e5

# The range of a field over which a source switches on and off, as a fraction of the distance from
# its initial value. Equal steps may pass over a narrower band.
NARROW_BAND = 0.1

# The distance to a pole, as a fraction of the divisor's initial value. Equal steps of any size may
# all pass over a nearer pole alike, so that refinement does not reveal it.
NEAR_POLE = 0.02

# Standard deviations that count as within a normal family. Seven samples in a million lie further
# out. If smaller, more true samples are flagged as out of distribution.
NORMAL_CUTOFF = 4.5

# Grading a box's mesh towards thin layers.

# Fraction of an axis. Uniform cells resolve a thicker layer.
THIN_LAYER_WIDTH = 1e-3

# Fraction of an axis. A thinner layer gets no cells: they would be close to the mesh's rounding.
MIN_LAYER_WIDTH = 1e-10

# Ratio of one segment of graded cells to the next. Smaller costs more cells, and larger resolves
# the layer's tail less well.
GRADING_RATIO = 4.0

# Fraction of an axis, from the layer, at which grading ends and uniform cells take over.
GRADED_EXTENT = 0.05

# Layers graded on one axis, thinnest first. Each enlarges even the coarsest mesh.
MAX_LAYERS = 8

# The layer around a thin bore, as a fraction of its radius: the field varies as the radius does.
BORE_LAYER_WIDTH = 0.25

# Finding the zeros of level-set functions.

# Probe points along each axis, by the number of axes. More find narrower patches, and cost memory.
LEVEL_PROBE_SIZES = {1: 2**16 + 1, 2: 701, 3: 96, 4: 32}

# Zeros kept along one axis. Each becomes a cell edge, so this bounds the coarsest mesh.
MAX_ZEROS = 256

# Local extrema searched for a sign change between probe points. Each costs 22 evaluations.
MAX_DIPS = 16
# The probes on each side of a traced time, for the switches nearest to it. They are even in the
# root of the distance, so 0.2% of the span apart where a switch starts to affect the stated error.
TRACED_PROBE_SIZE = 257

# Levels of a discretisation.

# Ratio of points along each axis from one level to the next finer. Two levels that are too close
# have nearly the same error, and in 2D and 3D a doubling costs too much.
REFINEMENT_FACTOR_1D = 2
REFINEMENT_FACTOR = 1.5

# Ratio of points along each axis, by the number of axes, of the grid on which expressions are
# evaluated before they are truncated to Fourier modes. Less lets more alias.
FOURIER_OVERSAMPLING = {1: 4, 2: 2, 3: 1.5}

# Further ratio for an expression with a jump, which a grid misplaces by up to half a spacing.
MAX_JUMP_OVERSAMPLING = 60.7

# Nodes of quadratic elements for each point of a Fourier grid that resolves the same feature.
NODES_PER_GRID_POINT = 1.5

# Cells in the coarsest mesh of an axis, for each segment between breakpoints.
MIN_CELLS = 2

# Cells that are divided equally among an axis's segments, for each one that is divided by length.
# With none, refinement would add no cells to a thin layer.
EQUAL_CELL_WEIGHT = 0.3

# Ratio of one trial level to the next, in the search for the coarsest that resolves a function.
# Larger overshoots it further, and smaller takes more trials.
TENSOR_SEARCH_FACTOR = 1.25
TRIANGLE_SEARCH_FACTOR = 1.1

# Elements on a domain's own mesh.

# The highest order to solve at, and to sample at. Evenly spaced nodes are ill-conditioned beyond
# these, and at an edge or a corner smaller cells gain more than a higher order does.
MAX_ELEMENT_ORDER = 4
# The most nodes at order 4 for which a wall of one cell skips order 3. A wall has up to twice as
# many as are counted, and the limit on a matrix's entries allows 380,000.
MAX_SKIPPED_TO_NODES = 190_000
MAX_SAMPLING_ORDER = 6

# A level for sampling may have this fraction of the points asked for along an axis, since the
# orders are far apart.
SAMPLING_SLACK = 0.8

# The cells that are split hold this fraction of the indicated error, and are at least the second
# fraction of all. The change on splitting says nothing of the other cells, so the first is large.
MARKED_ERROR_FRACTION = 0.9
MIN_MARKED_FRACTION = 0.02

# The least growth in nodes to expect from splitting them. It is not tried past the limit on nodes.
MIN_SPLIT_GROWTH = 1.3

# Rings of triangles around a singular corner: each ring's width over the one before, and the least
# edge at the corner as a fraction of the root of the area. At order 4, a clamped plate's
# displacement is then right to about 2e-5.
CORNER_GRADING_RATIO = 0.3
CORNER_SIZE_FACTOR = 1e-3

# The edge at such a corner, as a fraction of the domain's size, under which its cells stay whole.
# Points within 1e-5 of a piece of the boundary count as on it.
MIN_CORNER_EDGE = 2e-4

# A field is rough if the next lower order misses this fraction of its variation.
ROUGH_FRACTION = 0.05

# The snapshots that the indicator sums over. More cost time, and fewer may miss a moving feature.
INDICATOR_SNAPSHOTS = 16

# A grid with up to so many points along an axis resolves no narrow feature.
MAX_FEATURELESS_POINTS = 16

# A cell's extent near a narrow feature, in spacings of the grid that notices it. The quadrature of
# order 2 has about as many points along an axis.
CELL_GRID_SPACINGS = 4.0

# A level-set function that passes zero by less than this fraction of its range in a cell is zero
# on the cell's side. It allows for coordinates that were saved with six digits.
ALIGNMENT_RTOL = 1e-3

# Entries up to which the map from nodes to quadrature points is a sparse matrix, which is quicker
# on small meshes; and the entries of the cell matrices that are made at once.
MAX_OPERATOR_ENTRIES = 2**20
ASSEMBLY_CHUNK_VALUES = 2**21

# Triangle meshes. Their "spacing" is the edge length far from any feature.

# Ratio of one mesh's spacing to the next's. Larger leaves fewer sizes to choose from, and smaller
# makes more meshes on the way to a fine one.
MESH_SPACING_RATIO = 1.25

# Nodes grow as this power of the refinement factor. It is under 2, since those near features grow
# more slowly.
NODE_GROWTH_EXPONENT = 1.5

# Probe points along each axis for tracing an interface. A patch between them is missed.
CONTOUR_PROBE_SIZE = 701

# Chords in even a small interface. Fewer cut off an area that no finer mesh gives back.
MIN_CHORDS = 600

# Degrees by which an interface must turn at one point to have a corner, where a node is placed.
CORNER_ANGLE = 30

# Banded least squares.

# Multiples of the diagonal added to the normal equations. The least that can be factorised is
# used: it fixes the unknowns that no row does, and a larger one biases the rest.
RIDGES = (1e-14, 1e-12, 1e-10, 1e-7)

# Conjugate gradients stop after so many iterations, or once the relative change has been under the
# tolerance for `POLISH_PATIENCE` in a row: a lost mode shows only after the others converge.
MAX_POLISH_ITERATIONS = 25
POLISH_RTOL = 1e-4
POLISH_PATIENCE = 3

# Reading a triangle mesh inside a compiled step.

# A table gives each pixel's cell. It has so many pixels in the smallest cell's radius, within these
# counts along the longest side. A point near an edge may get the next cell, which matters little.
LOOKUP_PIXELS_PER_RADIUS = 4
LOOKUP_PIXELS = (384, 128)
