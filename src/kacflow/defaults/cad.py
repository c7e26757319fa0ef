"""How solids and CAD files are joined and meshed. Lengths are fractions of the part's size."""

# Open CASCADE merges what is closer than 1e-7 in its own units, so parts are brought to this size.
WORKING_SIZE = 128.0
SEWING_RTOL = 1e-5  # files of loose faces are often written to six or seven digits
SNAP_RTOL = 1e-5  # a plane this near a corner goes through it, since `==` allows as much
# A comparison that switches this near a face, all along it, only picks that face with some slack.
PICKING_RTOL = 2e-3
# Nobody draws a gap or an overlap this thin on purpose, and either would change the answer or mesh.
GAP_RTOL = 1e-3  # of the smaller of two bodies that are not otherwise joined
SLIT_RTOL = 1e-4  # between two that are
OVERLAP_RTOL = 1e-4
OVERLAP_OF_THICKNESS = 1e-2  # a thin layer may be sunk into a body to its full depth
SHORTEST_EDGE_RTOL = 1e-5

# The solver raises the order and splits cells, so the first mesh is as coarse as is sound.
CELLS_ACROSS = 4
GRADING = 0.6  # the cell size may grow by this much of the distance
CELLS_PER_EDGE = 0.5
CELLS_PER_RADIUS = 1.0
CURVED_ORDER = 4  # the highest order of the elements
REFINEMENTS = (1.0, 1.6, 2.6, 4.2, 7.0, 11.0)  # each is tried if the last gave no valid mesh
# No later refinement improves the shape, so its faces' areas are first made right to this.
SHAPE_RTOL = 2e-5
SMALL_FACE_SHARE = 0.02  # of all the area; a smaller face's error is measured against this
CELLS_WORTH_REFINING = 6000  # a mesh with more is kept, and its shape's error is stated
VOLUME_RTOL = 2e-3  # a mesh whose volume is further from the solid's has missed something
# A curved cell's least Jacobian over its largest. Below the first it is mended, and below the
# second the part is meshed more finely.
POOR_JACOBIAN_RATIO = 0.08
LEAST_JACOBIAN_RATIO = 0.02
CUSP_JACOBIAN_RATIO = 0.03  # how far below zero the faces' approximation may take it at a cusp
SPLITTING_ROUNDS = 2
AIMED_JACOBIAN = 0.3  # of the cell's mean
UNTANGLING_ROUNDS = 3
UNTANGLING_STEPS = 30
CUTS = 24  # each surface that is cut through the part adds cells; the solver refines at the rest
