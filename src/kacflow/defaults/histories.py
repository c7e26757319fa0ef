"""Inputs that are functions of time: solving under them, and trusting them. All are empirical."""

# The convolution that solves linear equations.

# The lowest shift times the time solved for, and the highest times the shortest time that matters.
LOWEST_SHIFT, HIGHEST_SHIFT = 4.0, 2.0
# The shortest time that matters, as a fraction of that solved for. Less would add shifts.
MIN_TIME_FRACTION = 1e-8
# The most that two shifts differ by. A larger ratio saves factorisations, and needs more solves.
SHIFT_RATIO = 40.0
# What one more solve for each load, at every shift, leaves of the error; and the fewest.
ERROR_PER_SOLVE, MIN_DEPTH = 1 / 16, 2
# The error aimed at, as a fraction of a time step's; and that aimed at if there is no such aim.
STEP_ERROR_FRACTION = 0.01
DEFAULT_RTOL = 1e-7
# The relative residual of a solve that iterates. The projection corrects what it leaves.
SOLVE_RTOL = 1e-6
# For the nominal cost: the factorisations; the time steps that cost as much as the solves with
# each, and more for each history; the seconds of Python for an input, and for each interval.
TYPICAL_SHIFTS, STEPS_PER_SHIFT, STEPS_PER_HISTORY = 3, 2, 2
INPUT_SECONDS, INTERVAL_SECONDS = 8e-3, 4e-6

# The most knots for which a network is the default. It sees only a few moments of the past.
MAX_NETWORK_KNOTS = 160

# A reduced basis on a history's own knots. Saved runs' answers or errors depend on this section.

# The most parts that an interval of a smooth history is cut into, past the span.
MAX_SMOOTH_PARTS = 4
# With more knots than this, float32 cannot place them, and `predict` works in float64.
MAX_FLOAT32_KNOTS = 4096
# The stated error of interpolating, over how far the answer moves under a centred stencil, and
# under straight lines between the roughest samples.
CENTRED_FACTOR, STRAIGHT_FACTOR = 2.0, 1.8
# The second falls with this power of the samples' roughness, which is 1 for white noise.
ROUGHNESS_POWER = 1.5
# The ratio of one band's time scale to the next's, and the differences that give its amplitude.
BAND_RATIO, BAND_WINDOWS = 4, 4
# The calibrated bound covers a band up to this many times its amplitude in the family.
COVERED_AMPLITUDE = 1.8
# What a history may add to the error and still be trusted, as a fraction of the answer's size.
MAX_ADDED_ERROR = 0.03

# Sweeps, which measure the error under histories unlike the family's.

# The values in each band, one time scale apart. They hold its neighbours' waves too, and a mean.
SWEEP_PATTERN = (1.0, 1.0, -1.0, 1.0, -1.0, -1.0, 1.0, 1.0)
# The bands below the spacing of the family's knots, and the time before the first, in spans.
FINER_BANDS, SWEEP_DELAY = 1, 0.25
# A sweep's amplitude in standard deviations, where the loads are linear in the histories and where
# they are not. The first hides the error that other loads cause.
LINEAR_SWEEP_AMPLITUDE, SWEEP_AMPLITUDE = 10.0, 2.0
# The stated error over that of the worst sweep. There are few, so they miss the worst numbers.
SWEEP_SAFETY_FACTOR = 2.0
# The fraction of the work budget for their solves, and the usual solves that one costs.
SWEEP_FRACTION, SWEEP_COST = 0.08, 2.5
STEPPED_SWEEP_COST = 60  # without decaying modes, where the model takes steps too
# The most intervals in a sweep under a formula of time, which limits how far answers reach.
MAX_SWEEP_INTERVALS = 2**13
# The time steps for each of its knots, where no convolution solves it.
SWEEP_REFINEMENT = 16
# The family's samples that give its amplitude in each band.
BAND_SAMPLES = 64
# The largest deviation that is trusted where a load is not linear in a history.
MAX_NONLINEAR_DEVIATION = 6.0
