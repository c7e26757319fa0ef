"""Tuned constants of the norms and the error estimators.

Those under "When a saved run predicts" are not stored in a run. Changing one changes the stated
errors or the `trusted` flags of runs that are already saved, which tests/test_released_runs.py
holds fixed. The others act during training or scoring, and a saved run keeps their effect.
"""

# ---- Norms (spaces/norms.py)

# The relative error at which an answer is of no use, and is reported as a failure. Empirical.
FAILURE_THRESHOLD = 0.2
# The least scale of one snapshot, as a fraction of the solution's variation. If it were smaller, a
# field that has flattened out would ask a solver for needless accuracy.
MIN_SNAPSHOT_SCALE = 0.01
# The least variation of a steady field, as a fraction of its rise above its surroundings or of how
# it differs between inputs. A good conductor is nearly uniform, and would otherwise always fail.
MIN_RISE_FRACTION = 0.01
# A field may be rightly zero if it is at most this many times its own error. Larger would hide a
# small field that is poorly resolved. Empirical.
ZERO_ERROR_RATIO = 10.0
# A component, or a pressure, must also be at most this fraction of its vector, or of the stress.
ZERO_FRACTION = 1e-3
# An output is noise if its relative error is this many times that of the worst field, or of 1.
# Smaller would hide a sensitive output that is really wrong. Empirical.
NOISE_ERROR_RATIO = 10.0
# An output of the size of the fields' rounding is noise if its relative error is above this.
# Below it, the output is taken to be small only through its units. Empirical.
NOISE_RTOL = 0.01

# ---- Operators. When a saved run predicts: a change alters the results of old runs.

# How fast the bound grows past the calibration samples, in e-foldings for each standard deviation.
# Smaller loses coverage at the edge of a Gaussian family. Empirical.
TAIL_GROWTH_RATE = 1.2
# A user's points count as close if no gap is wider than this many of the model's spacings. Then
# resampling gets only short waves wrong. Empirical.
CLOSE_SPACINGS = 4
# The fraction of such a short-wave error that is propagated. Only part of it aliases into waves
# that last, and the gain is already that of the worst pilot sample, with a margin. Empirical.
ALIASED_FRACTION = 0.33
# The slack on each bound of the detector, as a fraction of a channel's size. The stated error
# covers smaller departures. It acts in prediction as the floor of the smallness tail score.
OOD_TOLERANCE = 1e-3
# Gains from an error in the input to one in the solution. Above the high one an equation counts as
# unstable, and an input must match its family more closely, by its gain over the typical one.
# Empirical.
TYPICAL_GAIN = 10.0
HIGH_GAIN = 100.0

# The features of the error model. A run stores a weight for each by name, so a new value here needs
# new feature names too.
# The number of hat functions in √time. More would fit noise in as few as 50 samples. Empirical.
TIME_HATS = 7
# How long an event's effect lasts, as fractions of the time span: a sharp part and a slow part.
EVENT_WIDTHS = (0.002, 0.02)
# The number of stretches of time that may each have a quantile. Narrower ones hold too few samples.
TIME_GROUPS = 12
# Added before taking logarithms, in encoded units, so that a zero gives a finite feature.
LOG_AMPLITUDE_FLOOR = 1e-3
LOG_NORM_FLOOR = 1e-5
LOG_TIME_FLOOR = 1e-4

# The search for the nearest input of a family. Less effort turns more of its true inputs away, and
# more slows prediction. All are empirical.
# Random inputs of the family, from the nearest of which the search starts.
SEARCH_CANDIDATES = 512
# The most starts for one input. The k-th is the k²-th nearest candidate, so the last must exist.
SEARCH_RESTARTS = 12
# The most Levenberg-Marquardt iterations from one start.
SEARCH_ITERATIONS = 25
# The finite-difference step, as a fraction of a parameter's range.
SEARCH_DIFFERENCE_STEP = 2e-4
# The distance that counts as zero, as a fraction of how the family's functions vary.
SEARCH_RTOL = 1e-4
# True inputs on which the search is tried, and the multiple of its worst miss that is forgiven.
SEARCH_CONTROL_SAMPLES = 48
SEARCH_MISS_FACTOR = 1.5

# ---- Operators. When the error model is fitted.

# The fraction of (input, time) pairs whose error the bound aims to cover.
COVERAGE = 0.975
# The least ratio of the bound to the regression. Where errors hardly vary, inputs that were made on
# another grid still shift them. Empirical.
MIN_SAFETY_FACTOR = 1.7
# The fraction of a group of times that may lie above the bound before it gets its own quantile.
# Nearer to 1 - COVERAGE, chance alone would widen many groups. Empirical.
MAX_GROUP_MISCOVERAGE = 0.07
# Folds of the cross-validation. With fewer, each fit has fewer samples and the bound is looser.
CONFORMAL_FOLDS = 10
# The ridge penalty on standardised features. Smaller lets correlated ones take large weights that
# cancel, which extrapolate badly. Empirical.
RIDGE_PENALTY = 0.02
# The least standard deviation that a feature is divided by, so that one that varies only by
# rounding gets no weight.
MIN_FEATURE_STD = 0.05
# The fraction of the calibration samples that are not rare. Beyond it, TAIL_GROWTH_RATE applies.
TAIL_QUANTILE = 0.9
# Floors under the errors whose logarithms are fitted, so that a few exact zeros cannot steer the
# fit. All are empirical. For a field or an output, of its size: a hundredth of float32's rounding.
ERROR_FLOOR = 2e-9
# For a level set, of its mean error.
LEVEL_SET_ERROR_FLOOR = 1e-4
# For what its level sets leave of an output's error, which is mostly zero: of the mean of that.
UNEXPLAINED_ERROR_FLOOR = 0.03

# The POD modes in the detector's Mahalanobis distance. More need more samples. Empirical.
OOD_MODES = 32
# The detector is fitted on about this many nodal values, within these numbers of samples. Fewer
# give tighter bounds, which turn away more true inputs.
OOD_FIT_VALUES = 2**21
OOD_MIN_SAMPLES = 192
OOD_MAX_SAMPLES = 4096
# Each bound lies beyond the extreme sample by this fraction of its distance from the median.
# Smaller turns away true inputs, and larger trusts inputs unlike any in training. Empirical.
OOD_MARGIN = 0.5
# The least amplitude that is trusted, as a fraction of the least that was sampled. Empirical.
OOD_MIN_AMPLITUDE = 0.5
# The most fine detail that is trusted, in multiples of the most that was sampled. A user's grid may
# alias detail into a band. Empirical.
OOD_DETAIL_FACTOR = 2.5

# The perturbation that measures a gain, as a fraction of a channel's size. It must stand above the
# solver's noise. The small one is used if the response to the first saturates.
PERTURBATION = 1e-3
SMALL_PERTURBATION = 1e-7
# The largest response that is still in proportion to its cause, as a fraction of a field's size.
LINEAR_RESPONSE_LIMIT = 0.3
# The margin on a gain, which is measured on a few samples with one perturbation each. Empirical.
GAIN_SAFETY_FACTOR = 1.5
# The subgrid gain is for waves up to this many times finer than the model's grid. Finer ones would
# need finer solves than the pilot study has.
SUBGRID_REFINEMENT = 1.25

# ---- Operators. Comparing with classical solvers.

# Inputs on which errors are compared, with one axis and with more. More take longer.
BENCHMARK_SAMPLES_1D = 16
BENCHMARK_SAMPLES = 4
# The reference's error, as a fraction of the network's. Larger blurs the errors that are compared.
BENCHMARK_REFERENCE_FRACTION = 0.25
# Nominal seconds for the finest reference solve of all the samples, and for one timed batch.
BENCHMARK_REFERENCE_SECONDS = 10.0
BENCHMARK_BATCH_SECONDS = 4.0
# Seconds for which each timing is repeated. Shorter is noisier.
BENCHMARK_TIMING_SECONDS = 0.4
# The ratio between grids that a solver is tried on. Larger misses its cheapest, and so flatters the
# network.
BENCHMARK_GRID_RATIO = 1.2

# ---- One solution. Its error is stated once, in training.

# Nodes of the quadrature for an output's integrals and maxima. This one also acts when a saved run
# predicts: it changes the values of the outputs, by about their quadrature error.
OUTPUT_NODES = 3000
# The rules whose differences give that error, as fractions of the nodes. Across a jump or at a
# maximum, a single rule could agree by chance.
COARSE_RULES = (0.33,)
COARSE_RULES_AT_JUMPS = (0.33, 0.23, 0.57)
# Points at which an output that varies is measured: without a reduction, and with one, which costs
# a quadrature for each.
OUTPUT_POINTS = 4000
REDUCED_OUTPUT_POINTS = 12
# Errors of both signs may cancel in an integral, but the check knows each only roughly. So at least
# this fraction of their absolute sum is stated. Empirical, from fluxes and forces on a hole.
UNCANCELLED_FRACTION = 0.2
# The fraction of a field's variation that flips a switch at enough points to count. Empirical.
SWITCH_PERTURBATION = 0.02
# Random points for the norms over the domain. Their noise falls as the root of the number.
NORM_POINTS = 30_000
# A classical solve decides alone if its gap to the network is this many times its own error. The
# stated error may then be off by the reciprocal.
DECISIVE_RATIO = 3.0
# The defect correction counts as error between the classical snapshots only beyond this many times
# its size at them. Smaller would count ordinary variation in time twice. Empirical.
BETWEEN_SNAPSHOTS_RATIO = 2.0

# The distance from a jump in a prescribed velocity, as a fraction of the domain's size, within
# which the classical solve is no check: the pressure is infinite, and the elements smear the jump.
VELOCITY_JUMP_RADIUS = 0.02

# Snapshots of the classical solve. An error that is briefer than their spacing can hide from it.
CLASSICAL_SNAPSHOTS = 10
# The fraction of the work budget for its finest solve, and of the seconds after which it stops.
# Larger ones take time from training.
CLASSICAL_BUDGET_FRACTION = 0.012
CLASSICAL_DEADLINE_FRACTION = 0.1
# Tolerances of its step control and its refinement, as fractions of how the fields vary. The second
# is so small that the budget usually ends the refinement.
CLASSICAL_STEP_RTOL = 1e-4
CLASSICAL_REFINEMENT_RTOL = 1e-8
# The margin on the error that it states for its outputs. Empirical.
CLASSICAL_OUTPUT_SAFETY_FACTOR = 2.0

# One solution's field is rightly zero if it passes either test. Each gives its largest value as a
# fraction of its expected amplitude, and its root mean square in multiples of its error. Looser
# ones would hide a network that misses a small field. Empirical.
ZERO_TESTS = ((1e-3, ZERO_ERROR_RATIO), (0.02, 0.25))
# An output is zero, or constant, within this many times its error. Empirical.
ZERO_OUTPUT_RATIO = 2.0
# The error that fails even a field that is rightly constant, as a fraction of its amplitude.
GROSS_ERROR = 0.2

# Spline coefficients of the defect correction, by the number of coordinates, for one field at the
# nominal work budget. Fewer miss detail in the error; the banded solve limits more. Empirical.
CORRECTION_DOFS = {1: 400, 2: 16_000, 3: 6000, 4: 2400}
# That budget in seconds, and the range of multiples of the coefficients that other budgets get.
CORRECTION_NOMINAL_BUDGET = 100.0
CORRECTION_SIZE_RANGE = (0.15, 1.5)
# Each field's coefficients are divided by the number of fields to this power, since more fields
# also widen the band. Empirical.
CORRECTION_FIELD_EXPONENT = 1.3
# Coefficients of the coarse solve that starts Newton's method, for all fields. Empirical.
COARSE_CORRECTION_DOFS = 1500
# Spline degrees beyond the least that the equation needs, by the number of coordinates. They are
# cheap only in few.
EXTRA_SPLINE_DEGREES = {1: 4, 2: 1, 3: 0, 4: 0}
# Random points that tell where cells should crowd, with one coordinate and with more.
MESH_DENSITY_POINTS_1D = 100_000
MESH_DENSITY_POINTS = 20_000
# A round hole or outline gets graded cells if it is smaller than this fraction of the domain.
SMALL_CURVE_FRACTION = 0.02
# The weight of the conditions' rows against the equation's. Smaller lets the correction ignore
# them, and larger worsens the conditioning. Empirical.
CONDITION_WEIGHT = 30.0
# The most collocation points for one condition.
MAX_CONDITION_POINTS = 12_000
# A cell that is this many times narrower than the mean has its rows weighted down. Empirical.
TINY_CELL_RATIO = 10.0
# E-foldings of error growth in one solve, over more of which least squares drops the growing part;
# and in all, past which the error is unverified. Empirical.
LOG_GROWTH_PER_SOLVE = 4.0
MAX_LOG_GROWTH = 48.0
# Points in each interval of time at which the growth rate is found. Fewer may miss the fastest.
GROWTH_POINTS = 48

# The most Newton steps: on a single level of cells; on the coarse one; and on the fine one after
# that. With fewer, a network that is far off is reported as having no solution near it.
NEWTON_STEPS = 30
COARSE_NEWTON_STEPS = 10
FINE_NEWTON_STEPS = 3
# The most halvings of one step.
NEWTON_HALVINGS = 8
# Newton's method stops if the linear model predicts the change in the residuals to this fraction,
NEWTON_LINEARITY_RTOL = 0.1
# or if the step is this fraction of the correction. An error estimate needs no more digits.
NEWTON_STEP_RTOL = 0.2
# The fraction of the seconds after which no further Newton step starts. The rest is for saving.
NEWTON_DEADLINE_FRACTION = 0.95
# The correction is unreliable if the upper quartile of its residuals is above this fraction of the
# terms' size. Smaller fails sound problems with singular corners. Empirical.
MAX_RELATIVE_RESIDUAL = 0.03
# A peak is unresolved if its cell is this many half-widths across. It makes the correction
# unreliable if the residual there is this many times the mean. Empirical.
UNRESOLVED_PEAK_WIDTHS = 5.0
PEAK_RESIDUAL_RATIO = 30.0

# The prior's standard deviation of a latent value: a factor of 20,000, or ten guesses. It only
# keeps the intervals finite where the readings say nothing.
PRIOR_STD = 10.0
# The degrees of freedom that an unknown function takes from the noise estimate. Empirical.
FUNCTION_DEGREES_OF_FREEDOM = 8
# The quantile of Student's t at the ends of an interval, for 95% between them.
INTERVAL_QUANTILE = 0.975
# Points along each coordinate of an unknown function's band, by its number of coordinates.
BAND_POINTS = {1: 101, 2: 33}
# An unknown is undetermined if a unit change in its latent value moves the readings by less than
# this many standard deviations of the noise. Empirical.
MIN_SENSITIVITY = 0.1
# A combination of unknowns cannot be separated if its eigenvalue in their correlation matrix is
# below the first, or below the second while a latent value is uncertain by more than the third.
# Empirical.
SINGULAR_EIGENVALUE = 1e-6
COLLINEAR_EIGENVALUE = 1e-3
COLLINEAR_LATENT_STD = 0.1
# The least weight in that combination for which an unknown is named.
MIN_GROUP_WEIGHT = 0.05
# The chance with which experiments that agree are said not to.
DISAGREEMENT_PROBABILITY = 1e-3
# An experiment's misfit must also be this many times its given noise, which is seldom known better.
DISAGREEMENT_MISFIT_RATIO = 1.5
# The fewest degrees of freedom with which an experiment's own fit shows its noise.
MIN_NOISE_FREEDOM = 3
# Nominal seconds kept back for each experiment's classical solve and its panels.
EXPERIMENT_SECONDS = 1.0
