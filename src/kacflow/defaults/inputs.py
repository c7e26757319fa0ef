"""Tuned constants of `kacflow.inputs`. All are empirical unless derived."""

# Sampling from families.

# Fraction of the standard deviation that a sample of an empirical family takes from noise like
# the examples. At 0 it repeats the examples, and at 1 it is Gaussian and loses their shape.
BOOTSTRAP_NOISE = 0.5

# One in so many examples is held out, to see what the span of the others misses.
BOOTSTRAP_HOLDOUT_STRIDE = 4

# The range of the factor on a stretch of a recording. Further recordings will be larger or smaller.
RECORDING_SCALES = (0.7, 1.3)

# Points along each axis of the grid on which a Gaussian field is sampled, by the number of axes.
# Fewer cut off more of a rough field's spectrum, and more cost memory.
MAX_FIELD_POINTS = {1: 2**14, 2: 512, 3: 96}

# Correlation lengths by which a box is padded, so that its far sides are uncorrelated. A Matérn
# covariance decays more slowly than a squared exponential.
SMOOTH_PADDING = 6
MATERN_PADDING = 12

# Grid points in a correlation length that hold a squared-exponential field. More add only cost.
SMOOTH_POINTS_PER_LENGTH = 2.5

# Nodes of the mesh on which the Laplacian's eigenfunctions are computed. The solve is dense, so
# its cost is cubic in them. Fewer cut off more of the spectrum.
MAX_EIGENPROBLEM_NODES = 1400

# Eigenfunctions along each axis of a box, by the number of axes. Fewer cut off more likewise.
MAX_EIGENMODES = {1: 2048, 2: 256, 3: 48}

# Functions of time.

# Intervals between the knots of a sampled time series: the bounds, and those in a correlation
# length or a period. Fewer leave a larger error of cubic interpolation, and more cost steps.
MIN_KNOT_INTERVALS = 32
MAX_KNOT_INTERVALS = 2048
KNOTS_PER_SMOOTH_LENGTH = 8
KNOTS_PER_MATERN_LENGTH = 24
KNOTS_PER_PERIOD = 24

# Ratio of two spacings in a stencil, past which a cubic could overshoot and a line is used. It is
# no round number, at which rounding would decide.
MAX_SPACING_RATIO = 3.001

# Events: the times at which a solver's steps end.

# How far a table's row must lie off the line between its neighbours to be a kink, as a fraction of
# the table's range. If smaller, steps end at more rows.
KINK_RTOL = 1e-3

# Fraction of the span of time. A smooth pulse or step that is over sooner gets events, since
# steps could pass over it.
PULSE_FRACTION = 0.05

# Sizes of a pulse's argument at which steps end. By the last, exp and tanh have all but saturated.
SATURATION_ARGUMENTS = (0.4, 1.5, 4.0, 9.0, 20.0)

# Further sizes, for a pulse that falls off only like a power.
TAIL_ARGUMENTS = tuple(20 * 3.0**power for power in range(1, 13))

# E-foldings of a decaying term, past which even a very long step adds nothing.
DECAY_E_FOLDINGS = 45.0

# Finding the smallest features of a problem.

# Probe points along each axis for a known function, by the number of its coordinates, and for
# samples of a family, by the number of axes. A narrower feature is missed, and more cost memory.
FEATURE_PROBE_SIZES = {1: 2**16, 2: 768, 3: 96, 4: 32}
FAMILY_PROBE_SIZES = {1: 4096, 2: 256, 3: 48}

# Samples from which a family's grid is chosen. With fewer, the choice is noisier.
FAMILY_PROBE_SAMPLES = 8

# Samples whose events are counted. Each costs a search for roots.
EVENT_PROBE_SAMPLES = 16

# Fraction of a feature's standard deviation that the first grid may lose. That grid need only
# notice the feature, since refinement then resolves it. Smaller starts every solve finer.
DETECTION_RTOL = 0.3
# The times at which a feature is mirrored in the walls, to tell it from the jumps at them.
MIRRORED_TIMES = 4

# Divisions of the span of time that a smooth function needs to follow one switch.
DIVISIONS_PER_EVENT = 4

# Knots of an input time series in each division of the span of time. More may step over a pulse.
KNOTS_PER_DIVISION = 4
# Past so many divisions, each may have up to so many knots, if the terms are linear in the series.
FEW_DIVISIONS, MAX_KNOTS_PER_DIVISION = 32, 32

# Resampling a user's arrays. Saved runs' answers depend on these.

# Ratio of an interpolation error that is seldom exceeded to the likely one. The stated error
# includes the former.
INTERPOLATION_SAFETY_FACTOR = 2.5

# Widest gap between points, as a fraction of an axis, and twice this for scattered points. A wider
# one is refused: it usually means other units.
MAX_GAP = 0.25

# Difference between the two ends of a periodic axis, as a fraction of the range, past which an
# input is refused: its grid was probably meant to leave out the end.
PERIODIC_MISMATCH_RTOL = 1e-2

# Points along an axis of elements, and scattered points, up to which the family's covariance helps
# to fill in between them. More need no help, and would make the regression slow.
MAX_REGRESSION_AXIS_POINTS = 1024
MAX_REGRESSION_POINTS = 20_000

# Modes of the covariance that the regression keeps. Fewer leave more to plain interpolation.
MAX_PRIOR_MODES = 600

# The family's covariance is estimated on a grid that loses this fraction of its standard
# deviation, if that has at most so many points. More cost time on the first prediction.
PRIOR_RTOL = 1e-6
MAX_PRIOR_POINTS_1D = 513
MAX_PRIOR_GRID_POINTS = 2**14
MAX_PRIOR_MESH_NODES = 4000

# Samples that estimate it. Fewer span fewer modes. On a grid of several axes, each sample gives
# many lines, so few are needed.
PRIOR_SAMPLES_PER_POINT_1D = 4
MAX_PRIOR_SAMPLES_1D = 2048
PRIOR_SAMPLES_ON_GRID = 64
PRIOR_SAMPLES_SCATTERED = 400

# Nodes for each scattered point, of the level that they are interpolated to: when a surrogate's
# level is known to be fine enough, and otherwise. Fewer lose some of the user's detail.
NODES_PER_POINT_FOR_SURROGATE = 0.7
NODES_PER_POINT = 2

# Neighbours in a scattered stencil, for each term of its polynomial. Fewer are ill-conditioned.
NEIGHBOURS_PER_TERM = 3

# A thin box is stretched to this aspect ratio before neighbours are found, since its features are
# long and thin too.
MIN_ASPECT_RATIO = 0.25

# Telling that a family has a high rank.

# The most numbers in a family that a neural field is chosen for. Its few solves cover no more.
MAX_FEW_INPUTS = 10
# The samples of the inputs and time, and the points, at which a known function is evaluated.
RANK_PROBE_SIZE = (128, 4096)
# A known function moves if more than `HIGH_RANK` modes hold it to `RANK_RTOL`. The solutions then
# need several times as many, whose coefficients oscillate. With more axes there are fewer solves to
# learn them from. Empirical.
HIGH_RANK = {1: 12, 2: 8, 3: 5}
RANK_RTOL = 0.05
# The distance that a flow may carry a field, over that which it diffuses meanwhile. Empirical.
MAX_WIDTHS_TRAVELLED = 8
