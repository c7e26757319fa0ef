"""The reduced basis: how accurate it aims to be, and how many solves and modes it may take.

An error is a fraction of how the fields vary. Every value is empirical.
"""

# The error that the truncated basis aims at, against solves on its own mesh. It is the pilot
# study's over the margin, and at most these. A mode costs far less than a finer mesh would.
TRUNCATION_MARGIN = 4
LINEAR_RTOL = 3e-4
NONLINEAR_RTOL = 4e-4
CONSTRAINED_RTOL = 3e-3  # with a multiplier, whose supremizers make each mode cost three
# Float32 holds no less than the first. Above the second, fewer modes save next to nothing.
MIN_RTOL, MAX_RTOL = 3e-6, 1e-2
# A field's value at rest is its offset, unless it is this many standard deviations from its mean.
MAX_OFFSET = 8
# A user's tolerance over the error left to truncation. The rest is for the mesh.
TOLERANCE_MARGIN = 4
# The worst sample may have this many times the error aimed at.
WORST_SAMPLE_FACTOR = 5

# The degree at which a user's values of a smooth history are interpolated. With four values in each
# correlation length, it has a quarter of the cubic's error.
SMOOTH_HISTORY_DEGREE = 5

# The most products in one integrand. Past it, a product of sums is interpolated whole.
MAX_PRODUCTS = 256

# Snapshots.

# The random inputs among which the next solves are chosen.
CANDIDATES = 256
# Full solves are chosen among fewer, since each is answered: corners of the ranges, and draws.
MAX_CORNERS = 64
RANDOM_CANDIDATES = 32
# Steps are halved until this fraction of those has an answer; and this of the inputs in truncation.
MIN_ANSWERED_CANDIDATES = 0.75
MIN_ANSWERED = 0.99
# Solves that run at once. It is fixed, so that a seed gives the same basis on any machine.
FACTORISATIONS_PER_ROUND = 2
SOLVES_PER_ROUND = 4
DEAR_HISTORIES_PER_ROUND = 2
MAX_ROUNDS = 24
# The fraction of `--seconds` after which no round begins; and that of the work budget which full
# solves may take, if the fewest rounds leave any.
SOLVE_DEADLINE = 0.6
SOLVE_FRACTION = 0.3
MIN_ROUNDS = 2
# The error aimed at, over that of the worst new solve at which solving stops. A response to real
# shifts is smoother than one in time, so it must be matched more closely.
STEADY_MARGIN = 1
SHIFTED_MARGIN = 10
# Random dual vectors, whose products with a residual estimate the error within a factor of two.
DUAL_VECTORS = 6
# An estimate this many times below the aim needs no solve to confirm it.
INDICATOR_MARGIN = 100
# The most loads that share one factorisation.
MAX_LOADS = 12
# The range of the shifts, per span of time; and the derivatives along the shift at each.
SHIFT_RANGE = (0.3, 3e4)
SHIFT_MOMENTS = 2
# The lowest shift where the answers go on past the span.
LOWEST_LONG_SHIFT = 1e-3
# The snapshots of a full solve in time.
SNAPSHOTS = 32
# A derivative along an input is a difference over this fraction of its spread. It then stands in
# for solutions this fraction of the way to other inputs.
DIFFERENCE_STEP = 1e-6
TANGENT_REACH = 0.35
# The relative residual to which an iteration finds it.
TANGENT_RTOL = 1e-6
# The most vectors in the basis before it is truncated. Interpolated terms make each dearer.
MAX_LINEAR_VECTORS = 256
MAX_NONLINEAR_VECTORS = 64
# The error aimed at, over that to which full solves and initial values are held before truncation.
SNAPSHOT_MARGIN = 10
MAX_INITIAL_MODES = 64
# The part of a supremizer that the basis may lack. Stability needs its direction only roughly.
SUPREMIZER_FLOOR = 0.1

# Empirical interpolation.

# The points at which a coefficient is decomposed, and the most modes that it may take.
INTERPOLATION_CANDIDATES = 6000
MAX_INTERPOLATION_MODES = 96
# Points for each mode. A least-squares fit to more than one is far more stable.
OVERSAMPLING = 2
# The error aimed at, over a coefficient's.
INTERPOLATION_MARGIN = 8

# Truncation.

# The inputs that the whole basis answers, so that the modes suit the family and not the solves.
STEADY_SAMPLES = 512
MODAL_SAMPLES = 96
STEPPED_SAMPLES = 24
MAX_MODES = 128
# An encoded state past the span that is larger has grown without bound, and is not matched.
MAX_LATE_STATE = 1e9

# The small system. A saved run's answers depend on the first six.

# Newton's method stops at a correction this small, and then takes one more step.
NEWTON_RTOL = 1e-3
MAX_NEWTON_STEPS = 30
# Corrections in each stage of a nonlinear time step, and the largest that the last may be.
STAGE_ITERATIONS = 2
MAX_STAGE_CORRECTION = 0.03
# As fractions of the span of time: the step that solves for the algebraic fields at the start, and
# that of the difference which gives a prescribed flow's rate. Float32 allows no shorter one.
START_STEP, RATE_STEP = 1e-8, 3e-4
# The fewest time steps, and the most intervals. After a jump, so many steps grow from near zero.
MIN_STEPS = 16
MAX_INTERVALS = 2048
MAX_STEPS = 512
GRADED_STEPS = 12
# Where a history has more knots than that, the steps on which the modes are chosen.
ROUGH_TRIAL_STEPS = 192
# The values in one batch's matrices, which then stay in a core's cache.
BATCH_VALUES = 2**18
# The most, whatever that costs in speed. A long history takes as much memory as a batch.
MAX_BATCH_VALUES = 2**24
