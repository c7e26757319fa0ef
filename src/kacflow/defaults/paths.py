"""Constants of the method `paths`, for a domain with `dimensions`, and of its error estimate."""

# The paths

# Steps on a path whose coefficients vary, at the least and at the most. Between those, there are
# so many for each e-folding of the drift or of the reaction's spread. Empirical.
MIN_STEPS = 4
MAX_STEPS = 32
STEPS_PER_TIME_SCALE = 2.0
# A step's standard deviation is the distance to the boundary over this number. Longer steps are
# fewer, and resolve the exit time less well.
SIGMAS_TO_BOUNDARY = 2.5
# The smallest standard deviation of a step, times the dimensions, over the side's length. A random
# point is about 1/(2d) from the boundary, so an exit time's relative bias is about its square.
MIN_SIGMA_TIMES_DIMENSIONS = 0.07
# The same in few dimensions, where that would be too coarse.
MAX_MIN_SIGMA = 0.02
# The steps after which paths that are still inside a hypercube are given up, and the mean weight
# that may then be left, which bounds the relative bias.
MAX_EXIT_STEPS = 4000
MAX_SURVIVING_WEIGHT = 1e-3
# The weight below which a steady problem's path ends. It bounds the bias, beside the data's size.
WEIGHT_CUTOFF = 1e-20
# The fraction of paths that may meet a value that is not finite, as rounding can cause.
MAX_NONFINITE_FRACTION = 1e-3
# The largest reaction in a steady problem, as a fraction of the diffusion's lowest eigenvalue.
# Beyond a half, the paths' weights have no variance.
MAX_GROWTH = 0.5
# Where a drift holds paths in, that is seen from their largest weight, over the root of their
# number.
MAX_WEIGHT = 30.0
# The largest size of a feature, whose square must fit in float32.
MAX_FEATURE_SIZE = 1e17
# The largest size of x, over the distance that paths cover. They are followed in float32.
MAX_OFFSET = 2e3
# Points on which the equation is examined, and the features are chosen and scaled.
PROBE_POINTS = 2048
# Rows of parameters that training draws from.
PARAMETER_ROWS = 2**16

# The network

# Functions of position that are sought, at the most, and how many are kept if those do not
# suffice. Each costs one more pass through the network for its derivative. Empirical.
MAX_FEATURES = 8
LEADING_FEATURES = 3
# Such a function is left out if the others explain all but this fraction of how it varies.
MIN_NOVELTY = 1e-4
# Nodes in one, at the most, which bounds the time spent on its symbolic derivatives.
MAX_FEATURE_NODES = 80
# Sums over the components that are added to the basis where those do not suffice. Empirical.
MOMENTS = 8
# Up to so many dimensions, the coordinates join them where they do not suffice.
MAX_PLAIN_DIMENSIONS = 6
# The widths over which a kink or a jump is smoothed, over the distance that a path has spread.
# Gaussian smoothing is like 0.58, and the spread varies with the parameters. The first is the one
# that the network starts from.
KINK_WIDTHS = (0.4, 0.16, 1.0)
# The same for the layer along a boundary. The heat equation's own is √2.
LAYER_WIDTHS = (1.4, 0.6, 3.0)
# Layers along a boundary that do not depend on time, from the cube's size down to 1/d of it.
STEADY_LAYERS = 5
# The fraction of the span of time that smooths the data at its start, so that they have
# derivatives. It leaves an error of its square root at a kink.
START_SMOOTHING = 1e-9
# The fractions of the span over which corrections to the data may set in, beside the whole span.
ONSET_TIMES = (0.01, 0.1)
# The least variance of a direction among the inputs that is still scaled up to one.
WHITENING_FLOOR = 1e-2
# The hidden layers. Empirical.
WIDTH = 48
DEPTH = 3

# Training

# Paths in one step. Empirical.
BATCH_SIZE = 256
# SOAP's peak learning rate. Empirical.
LEARNING_RATE = 5e-3
# The weight of the paths' second moment in the loss, beside the error itself. It keeps the
# targets' noise, and so the cost of measuring the error, small. Empirical.
VARIANCE_WEIGHT = 0.1

# The error estimate

# Points for validation, and the most paths from each with each length of step. There are fewer
# where they would take more nominal work, in coordinates times steps. Empirical.
VALIDATION_POINTS = 128
VALIDATION_PATHS = 32
VALIDATION_WORK = 2e4
# The most further rounds of as many paths, to settle whether a tolerance is met.
TOLERANCE_ROUNDS = 8
# The nominal work that paths do in a second.
WORK_PER_SECOND = 2e7
# The rounds of paths that the calibration's points leave room for, and the bounds on those points.
# More points fit the error model better, and leave each with more noise. Empirical.
EXPECTED_ROUNDS = 24
CALIBRATION_POINTS = (512, 2048)
# Paths from each point in one round, with each of two lengths of step.
PATHS_PER_ROUND = 8
# Rounds go on until their noise is this fraction of the error, or their time is spent.
NOISE_FRACTION = 0.15
MAX_ROUNDS = 1000
# The fraction of the budget that is kept for those rounds: for each derivative among the outputs
# and for the field, and at the most.
CALIBRATION_FRACTION = 0.12
MAX_CALIBRATION_FRACTION = 0.35
# Seconds kept beside it: for compiling, drawing and saving; for compiling each derivative among
# the outputs; and for what comes after the last round. Empirical.
SECONDS_TO_FINISH = 3.0
SECONDS_FOR_A_DERIVATIVE = 1.0
SECONDS_TO_SAVE = 2.0
# The fraction of single points whose error the bound aims to cover.
COVERAGE = 0.95
# A root mean square over many points varies less, so its bound is smaller by up to this fraction.
# With none it is up to 4 times too large, and with twice this it can hold in only 92%. Empirical.
# Changing it changes the stated errors of saved runs.
MANY_POINTS_DISCOUNT = 0.05
# The bias of a mean over two lengths of step, over the change between them. At first order it is
# 1.5, and the rest is a margin.
BIAS_PER_CHANGE = 2.0
# The standard errors by which plain Monte Carlo must contradict the estimate to replace it.
DISAGREEMENT_SIGMAS = 6.0
# The step of a finite difference of the error, over the distance that a path spreads. A shorter
# one has more noise, and a longer one smooths the error's derivatives.
DIFFERENCE_STEP = 0.25
# Training stops at this fraction of the tolerance, since other paths then state the error and may
# read higher. Empirical.
TOLERANCE_MARGIN = 0.9
# The least error that is stated, over the field's size. Paths are followed in float32.
ROUNDING = 2e-7

# The `particles` solver

# The first estimate's paths from each point, and from all together. Fewer give too noisy a
# standard error to refine by.
MIN_PATHS = 256
MIN_TOTAL_PATHS = 2**15
# The paths from all points together that must agree, before kinked data count as constant.
RARE_EVENT_PATHS = 2**22
# The nominal work for each input that counts as one step of a particle in few dimensions.
WORK_PER_PARTICLE_STEP = 10
# The steps of the network that a nonlinear equation or a derivative needs. Empirical.
BRIEF_STEPS = 1500
# The fraction of a correction to it that is stated as error, where that is only approximate.
CORRECTION_ERROR = 0.25
# The most points at which `verify` and `evaluate` follow paths.
VERIFIED_POINTS = 32

# `compare`: the inputs, times and points that are timed, and the paths from each.
COMPARED_SHAPE = (16, 10, 64)
COMPARED_PATHS = 8
