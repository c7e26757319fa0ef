"""Regression on solved samples: how many to solve, which network, and how it is fitted.

A relative error is a fraction of how the fields vary. Every value is empirical.
"""

# The training set.

# The fraction of the work budget spent on solving it. More leaves fewer steps to fit it. A steady
# solve gives one snapshot, so it takes many more of them.
SOLVE_FRACTION = 0.15
STEADY_SOLVE_FRACTION = 0.3
PLANE_SYSTEM_SOLVE_FRACTION = 0.35  # in time, where a network is short of samples and not of steps
# The fraction of `--seconds` after which solving stops, on a machine slower than nominal.
SOLVE_DEADLINE = 0.5
# The target error over that of the solver, whose error the network learns too.
SOLVER_MARGIN = 2
# The relative error above which targets are refused.
MAX_TARGET_ERROR = 0.05

# The samples that a solver should be cheap enough to give; accuracy comes first, down to the
# minimum. To a network on a grid, one sample on two or three axes teaches as much as many on a
# line.
SAMPLES_ON_A_LINE = 1000
SAMPLES_FOR_A_GRID_NETWORK = 100
SAMPLES_FOR_A_REDUCED_NETWORK = 500
MIN_SAMPLES = 16
MIN_PLANE_SYSTEM_SAMPLES = 64  # a finer level is not worth going below these
# With fewer for each input, a neural field cannot tell where a peak goes between them. A steady
# problem needs more.
MIN_FIELD_SAMPLES_PER_INPUT = {False: 28, True: 60}
# The most snapshots in all, where a sample counts as at least `MIN_COUNTED_SNAPSHOTS`; and the most
# bytes. Training could not visit more.
MAX_SNAPSHOTS = 8192 * 17
MIN_COUNTED_SNAPSHOTS = 4
MAX_BYTES = 600 * 2**20
# A linear map on finite elements is settled by this many samples for each input mode, and at least
# the minimum; and that again, times the last two, for each scalar parameter. More only cost time.
LINEAR_SAMPLES_PER_MODE = 3
MIN_LINEAR_SAMPLES = 512
LINEAR_PARAMETER_FACTOR = 2
STEADY_LINEAR_PARAMETER_FACTOR = 8
# Samples for a `hopf-lax` network with no correction, which has few weights to learn.
SHOCK_SAMPLES = 96

# Snapshots of each sample: for `reduced`, whose batches each have their own times, and for a
# DeepONet, whose samples all share theirs. More would mean fewer samples in memory.
REDUCED_SNAPSHOTS = 17
SHARED_SNAPSHOTS = 33
# The most further, evenly spaced snapshots where an input is a function of time.
MAX_HISTORY_SNAPSHOTS = 300

# Inputs for the methods that need no solutions: about this many values, within these counts.
POOL_VALUES = 2**21
POOL_SAMPLES = (256, 8192)

# The choice of network.

# The relative error that an FNO reaches, and how many times worse it does on a steady problem.
# `reduced` is chosen while its input basis loses less than that, and its solution basis less than
# `SOLUTION_TRUNCATION_FACTOR` times as much. Larger values favour `reduced`.
FNO_RTOL = 1.5e-3
STEADY_FNO_FACTOR = 20
SOLUTION_TRUNCATION_FACTOR = 3
# A neural field is chosen for a family of numbers if `MAX_SMOOTH_MODES` lose more than it would:
# the coefficients of later modes oscillate too fast to learn. With random functions it is less
# accurate, and is chosen only if the whole basis loses more than that.
NEURAL_FIELD_RTOL = 5e-3
MAX_SMOOTH_MODES = 48
NEURAL_FIELD_FUNCTIONS_RTOL = 0.03
# The samples solved to measure what the solution basis loses. They are wasted if an FNO is chosen.
RANK_SAMPLES = 256
# The Fourier modes up to which `reduced` still holds a shock. With more, `hopf-lax` is chosen.
SHOCK_MODES = 96

# The reduced network.

# The most POD modes. With more, steps are too slow to fit their coefficients.
MAX_MODES = 200
# The target error over what a basis may lose. Boundary layers have a long tail of small modes, so
# a larger margin there would cost many modes.
TRUNCATION_MARGIN = 10
BOUNDARY_TRUNCATION_MARGIN = 4
# Samples for the input basis: about this many values, within these counts. One in
# `POD_HELD_OUT_DIVISOR` is held out, since a basis always flatters its own samples.
POD_VALUES = 2**21
POD_SAMPLES = (96, 640)
POD_HELD_OUT_DIVISOR = 5
# The moments that summarise a history: half of its knots, within these counts.
HISTORY_MOMENTS = (24, 96)
# Snapshots in a batch, and SOAP's peak learning rate. A nonlinear map from more than `HIGH_RANK`
# modes trains better with the larger pair.
BATCH_SIZE, LEARNING_RATE = 256, 3e-3
HIGH_RANK_BATCH_SIZE, HIGH_RANK_LEARNING_RATE = 512, 8e-3
HIGH_RANK = 96
# A linear network is twice as wide as its rank, within these limits. A nonlinear one is wide at a
# high rank or from `WIDE_SECONDS` of budget. A wider one takes fewer steps in the same time.
LINEAR_WIDTHS = (64, 256)
WIDTH, WIDE_WIDTH, DEPTH = 96, 160, 3
WIDE_SECONDS = 200
# The width of the embedding of time and parameters; and that where there are neither.
EMBEDDING_WIDTH, CONSTANT_EMBEDDING_WIDTH = 64, 8
# The part of a snapshot's weight that follows the time it stands for. At 1 the loss is the error
# over even times, which users see, and the early snapshots count for almost nothing.
TIME_WEIGHTING = 0.75

# The networks that are fitted to whole snapshots.

ROLLOUT_LEARNING_RATE = 5e-3
DEEPONET_LEARNING_RATE = 2e-3
# A rollout's batch has about this many grid points, within these counts of samples. On a CPU, many
# small steps do better than a few large ones.
ROLLOUT_BATCH_POINTS = 2**12
ROLLOUT_BATCH_SIZES = (2, 32)
# A DeepONet's batch: samples; and about so many points of its trunk, at up to so many times.
DEEPONET_BATCH_SIZE = 32
DEEPONET_BATCH_POINTS = 512
DEEPONET_BATCH_TIMES = 4

# The floor on the norm that divides a snapshot's error, as a fraction of its sample's largest; and
# that for a derivative. Lower, the loss would chase a field that has vanished into the rounding.
NORM_FLOOR = 1e-4
DERIVATIVE_NORM_FLOOR = 1e-3
# A field that stays below that floor for this many snapshots after the first is at rest.
REST_SNAPSHOTS = 2

# The neural field.

# The fraction of the work budget spent on its solves, of which it is shorter than of steps; and
# that of `--seconds` after which they stop.
FIELD_SOLVE_FRACTION = 0.35
FIELD_SOLVE_DEADLINE = 0.6
# The fewest and the most snapshots of each sample.
FIELD_SNAPSHOTS = (24, 34)
# Hidden channels and blocks of the decoder; the width of the embedding, and its harmonics of time.
# A prediction's cost is about the nodes times the depth times the square of the width.
FIELD_WIDTH, FIELD_DEPTH = 48, 3
FIELD_EMBEDDING_WIDTH = 48
FIELD_HARMONICS = 2
# Snapshots in a batch, the nodes of each, and SOAP's peak learning rate.
FIELD_BATCH_SIZE, FIELD_BATCH_POINTS = 64, 32
FIELD_LEARNING_RATE = 8e-3
# The values that are sampled from all the snapshots together. Training could visit few more.
FIELD_TARGET_VALUES = 2**23
# The power of the weights that undo the sampling's bias. At 1 the loss is the mean square error,
# and below it a peak counts for more, as it does to a maximum.
UNBIASING_POWER = 0.75
# The floor on the norm that divides a snapshot's error: as a fraction of its sample's largest, and
# in encoded units. Lower, the loss would chase fields that have hardly risen.
FIELD_NORM_FLOOR = 0.2
MIN_FIELD_NORM = 1e-3
# The most known functions that are features, of those that rest and of those that move; and the
# sampled nodes at which they are scaled.
MAX_KNOWN_FEATURES = 12
FEATURE_PROBES = 20_000
# Each is linear up to this quantile of its magnitudes, of those above a fraction of the largest.
LINEAR_FEATURE_QUANTILE = 0.4
NEGLIGIBLE_FEATURE = 1e-6
# The solutions' POD modes that are features too, their size, and the snapshots that give them.
MODE_FEATURES = 16
MODE_FEATURE_SIZE = 0.3
MODE_SNAPSHOTS = 400
# The most POD modes of the random functions that are inputs.
MAX_FIELD_INPUT_MODES = 24
# The least standard deviations by which moments are divided: of the solutions, and of the input
# fields. One that hardly varies holds only the mesh's noise.
MIN_FRAME_SCALE = 1e-2
MIN_CONDITION_SCALE = 0.05
