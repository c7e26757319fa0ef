"""The sizes and initial weights of the networks, and how a rollout is planned.

"Encoded" values have been shifted and scaled to order one. Encoded time runs from 0 to 1.
"""

# Initial weights. A gain is the standard deviation of a layer's outputs for inputs of unit
# variance.

# Of a gate, and of the last matrix of a residual block. Below 1, so that a block starts near the
# identity; near 0, no gradient would reach its first matrix. Empirical.
GATE_GAIN = 0.3
RESIDUAL_GAIN = 0.3
# Of each of the two paths that an FNO block adds up, so that their sum has unit variance.
FNO_PATH_GAIN = 0.7
# Of the gate before an FNO's head. Empirical.
FNO_HEAD_GATE_GAIN = 0.1
# Of the convolutions in a multiwavelet block, several of which add up. Empirical.
MULTIWAVELET_KERNEL_GAIN = 0.6
# Of the head of a network on a grid. Small, so that a rollout starts by nearly keeping its input.
GRID_HEAD_GAIN = 0.01
# Of the head of a dense network: `reduced`, a DeepONet's branch, or a PINN. Empirical.
DENSE_HEAD_GAIN = 0.1
# Of the head of a DeepONet's trunk. The branch's gradient is proportional to it. Empirical.
TRUNK_HEAD_GAIN = 0.3
# The factor on the random weights of a `reduced` network that starts from a fitted linear map.
# Larger spoils that fit; at 0, no gradient would reach the first matrix of a block. Empirical.
LINEAR_INIT_PERTURBATION = 0.03
# The lowest cut-off of an FNO's initial Gaussian filters, as a mode number. Empirical.
MIN_FILTER_CUTOFF = 1.5

# These are part of what a saved network computes: changing one changes the answers of saved runs.

# The encoded time below which the logarithm of time levels off. Smaller resolves a faster initial
# transient, and leaves less of the feature's range to later times. Empirical.
LOG_TIME_OFFSET = 3e-3
# The factor on the learnt slope of an adaptive activation, so that it learns faster than a weight.
ACTIVATION_SLOPE_GAIN = 5.0
# The degree in the speed of the logarithm of the Hopf-Lax cost's curvature. A quadratic flux needs
# only 0. Empirical.
HOPF_LAX_DEGREE = 5
# The factor on the outputs of a DeepONet's encoder, whose head starts at GRID_HEAD_GAIN. Empirical.
ENCODER_OUTPUT_GAIN = 10
# The bound on encoded fields between rollout steps. It keeps a barely trained network from
# overflowing, and would cut off a true solution that grew so large.
ROLLOUT_CLIP = 100.0

# Networks on a grid. Larger sizes fit better for each step, and take fewer steps in a budget.

# Hidden channels, below and from a work budget of LONG_BUDGET nominal seconds. Empirical.
GRID_WIDTH = 16
LONG_BUDGET_GRID_WIDTH = 24
LONG_BUDGET = 150
# Blocks in a nonlinear FNO. A linear one needs a single block. Empirical.
FNO_DEPTH = 3
# The most Fourier modes along each axis, by the number of axes. Empirical.
MAX_FNO_MODES = {1: 64, 2: 12, 3: 6}
# Hidden units in the embedding of time and the parameters. Empirical.
EMBEDDING_WIDTH = 32
HOPF_LAX_EMBEDDING_WIDTH = 8
# A U-Net halves its grid at most so often, and stops at about so many points along an axis.
MAX_UNET_LEVELS = 4
UNET_COARSEST_POINTS = 4
# The fewest points along an axis to which a rollout's network is coarsened. Empirical.
MIN_COARSE_POINTS = 32
# The most POD modes of the equation's known functions that a network is shown as channels, and
# the smallest singular value that is kept, relative to the largest. Empirical.
MAX_STATIC_CHANNELS = 8
STATIC_CHANNEL_RTOL = 1e-3
# The samples of time and the parameters from which those modes are found. More than the modes.
STATIC_CHANNEL_SAMPLES = 32
# The range for the number of harmonics of time in an embedding. Too few cannot follow a
# travelling wave; each one adds two rows to every gate.
MIN_TIME_HARMONICS = 2
MAX_TIME_HARMONICS = 256

# DeepONets.

# Hidden units, and terms in the sum of branch times trunk. Empirical.
DEEPONET_WIDTH = 128
DEEPONET_RANK = 96
# The hidden units of a DeepONet with a `modulated` trunk, and that trunk's blocks. Empirical.
MODULATED_WIDTH = 64
MODULATED_DEPTH = 2
# Sensors on the whole grid. Detail between them is lost; each is a row of the first matrix.
SENSORS = 256
# The channels that an encoder gives. The sensors are fewer by this factor. Empirical.
ENCODER_CHANNELS = 4
# A trunk's Fourier features resolve the pilot solutions to this relative error, with at most so
# many waves over all axes. More waves let it oscillate between the training points. Empirical.
TRUNK_RTOL = 0.02
MAX_TRUNK_WAVES = 32

# Rollouts. Longer steps are harder to learn; shorter ones accumulate more error, and predict
# slower.

# Steps for each turnover time, in which drift and source change a field by as much as it varies.
ROLLOUT_STEPS_PER_TURNOVER = 3.0
MAX_ROLLOUT_STEPS = 24
# The fewest snapshots in a training trajectory, and in each of its rollout steps. With fewer, the
# network is not constrained between them. Empirical.
MIN_SNAPSHOTS = 16
MIN_SNAPSHOTS_PER_STEP = 3
# The cells that the fastest wave crosses in a Hopf-Lax step, whose cost is proportional to them.
HOPF_LAX_CELLS_PER_STEP = 96
MAX_HOPF_LAX_STEPS = 96
# The factor from the pilot's fastest wave to a speed that few samples exceed. A faster wave leaves
# the stencil, and is carried wrongly. Empirical.
WAVE_SPEED_SAFETY_FACTOR = 1.7
# The standard deviations of a step's heat kernel that the stencil holds beyond that.
DIFFUSION_RADIUS = 6
# A flux counts as convex, or concave, if it curves the other way at under this fraction of the
# pilot's points. That forgives undershoots; the layer cannot represent true inflections.
MAX_NONCONVEX_FRACTION = 0.02
# The relative error at which the modes of a shock are counted, to choose a network. Empirical.
SHOCK_RTOL = 1e-3

# Running a network on a user's own points.

# The condition number up to which Fourier modes are fitted to uneven points. More modes bridge a
# gap better for a smooth function, and magnify whatever lies above them. On 128 points of the MCNP
# paper's arccos grid this allows 21 modes.
MAX_FIT_CONDITION = 300.0
# The most uneven points along an axis, whose transforms are dense matrices.
MAX_MATRIX_POINTS = 2**11

# Unknown functions, in inverse problems.

# Spline cells along each coordinate, by the number of coordinates, and the splines' degree. Finer
# detail cannot be recovered; each coefficient adds a column to the Jacobian. Empirical.
UNKNOWN_SPLINE_CELLS = {1: 24, 2: 8}
UNKNOWN_SPLINE_DEGREE = 4

# Neural fields.

# The factor on the decoder's output, over the field's root mean square, since a narrow peak is
# several times that. It is part of what a saved network computes.
NEURAL_FIELD_GAIN = 3.0
# The nodes that are evaluated at once. With more, the hidden channels leave the cache.
NEURAL_FIELD_BLOCK = 1024
