"""Finding fixed points in a mesh that moves with the inputs. Every value is empirical."""

# The shapes over which each cell's reach is measured: corners of the ranges, and random draws.
SWEPT_CORNERS = 128
SWEPT_DRAWS = 32
# Of a cell's size. It allows for sides that bulge past their nodes, and for shapes between those.
SWEPT_MARGIN = 0.15
# The points that are searched for at once. Each has up to some hundreds of candidate cells.
SEARCHED_POINTS = 4096
# The cells in which a point is sought by Newton's method, by their dimension.
TRIED_CELLS = {1: 2, 2: 4, 3: 6}
# The same for a traced point in a fixed part. Of 8200 on a coarse cylinder, 6 cells missed 9,
# and 16 missed none.
TRIED_CELLS_IN_PART = 24
NEWTON_STEPS = 4
# In reference coordinates. Further outside, a curved cell's polynomial may fold over.
NEWTON_REACH = 0.2
# A moved rule has tens of arrays where a fixed one has a few, so batches are this much smaller.
BATCH_DIVISOR = 8
