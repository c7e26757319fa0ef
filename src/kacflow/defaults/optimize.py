"""Constants of `optimize`. A goal's *spread* is its standard deviation over the samples."""

# Times

# The even intervals of a solve's times, if no goal looks over all of them. They serve the plots.
PLOTTED_INTERVALS = 20
# Those of the search, if one does. A solve has twice as many, and corrects what lies between.
TIME_INTERVALS = 100
# A history that is free has at least two between its knots, up to this many in all. A search would
# put its peaks between coarser ones.
MAX_TIME_INTERVALS = 512

# Effort

# A reading's nominal seconds are the bytes that XLA counts for it, over this. Measured on one core.
BYTES_PER_SECOND = 2e9
# XLA counts a loop once. So a network that makes the whole field takes this for each node and time.
NODE_SECONDS = 1e-6
# A surrogate that takes longer is dear: it has fewer samples and starts. One that takes so many
# times longer still has its times coarser by that factor.
CHEAP_SECONDS = 0.02
TIME_COARSENING = 4
# A search takes about a hundred gradients. One that is slower than this is refused.
MAX_GRADIENT_SECONDS = 5.0

# The search

# The evaluations from which the starts are chosen, as powers of 2 for Sobol's sequence.
SAMPLES = 256
DEAR_SAMPLES = 32
# The starts. In many coordinates each costs far more, and samples cannot tell the basins apart.
STARTS = 8
FEW_STARTS = 3
# Up to so many coordinates, differences cost as little as a derivative does, which takes seconds to
# compile.
MAX_DIFFERENCED_COORDINATES = 12
# Their step, in coordinates that run from -1 to 1. Across a threshold it must span several cells.
DIFFERENCE_STEP = 1e-6
THRESHOLD_STEP = 2e-2
# How much a spread of violation counts against one of the objective, in ranking samples. Empirical.
VIOLATION_WEIGHT = 5.0
# SLSQP's first step is the gradient itself. This factor on the objective keeps it in its basin.
OBJECTIVE_FACTOR = 0.1
# Its iterations, and its tolerance. A smooth goal needs far fewer, and one with a kink never ends.
ITERATIONS = 40
ITERATIONS_PER_COORDINATE = 3
SEARCH_TOLERANCE = 1e-10
# It also ends if so many change nothing, or this close to where another start ended.
STALLED_ITERATIONS = 5
SAME_OPTIMUM = 5e-3
# Those that bring an end just outside the limits back inside.
RESTORING_ITERATIONS = 10
# The violation, in spreads, that the search puts down to rounding.
FEASIBLE = 1e-8
# Optima whose objectives are this close, in spreads, are as good as each other.
TIE = 1e-6
# Starts agree within this, and so does a population that has converged.
AGREEMENT = 1e-4
# Differential evolution, for goals with thresholds. Each generation costs a population's
# evaluations. It cannot meet an equality exactly, so it is allowed so many spreads.
POPULATION = 24
GENERATIONS = 60
EVOLVED_EQUALITY = 1e-3
# A Gaussian function may be as unlikely as this quantile of its family. With each weight free to
# reach its own end, an optimum would be far outside all that the surrogate was trained on.
FUNCTION_QUANTILE = 0.99

# The verification

# Nominal seconds for one solve, past which it is not refined further, and its error says so.
SOLVE_SECONDS = 2.0
# The same for the rough solves that compare optima, and for a front's. One that takes over this
# share of the first limit, as the coarsest levels of a part may, would not be refined anyway.
ROUGH_SECONDS = 0.25
FINAL_SHARE = 0.25
# The first limit, if a rough solve is already as accurate as the surrogate. On a part, a nominal
# second takes about four, and a correction needs two solves.
MODEST_SECONDS = 1.0
# Its tightest relative tolerance. No decision on a design rests on further digits.
MIN_SOLVE_RTOL = 1e-6
# The corrections of one optimum, and the halvings of the way back to a design that holds.
MAX_CORRECTIONS = 8
MAX_BISECTIONS = 8
# The search keeps inside each limit by this many spreads, so that rounding cannot cross it; and by
# this share of the latest correction, which grows by this factor each time that it is too little.
MIN_MARGIN = 1e-7
MARGIN_SHARE = 0.05
MARGIN_GROWTH = 4.0
# Another solve is not worth less than this fraction of the objective's spread, or of its size if
# that is less. A point of a front matters less.
WORTHWHILE_GAIN = 2e-4
WORTHWHILE_GAIN_ON_FRONT = 5e-3
# Nor is it worth less than this share of the solve's own error, or, if nothing is feasible, of the
# violation.
RESOLVED_SHARE = 0.25
NEARER_SHARE = 0.02
# An equality holds within the solve's own error, or else within this many spreads.
EQUALITY_TOLERANCE = 1e-6
# A value that rests on its limit may pass it by this share of its size, a few of float32's
# roundings. Its spread, which may be nothing but rounding, is then at least so many such slacks.
ROUNDING = 5e-7
SLACK_SPREADS = 1e4
# Where the surrogate is off by this many spreads, and by more than its error and the solve's, the
# rough solver carries the search on. It has so many nominal seconds and iterations, and ends when
# they gain this share of the gap.
POOR_GAP = 5e-4
POLISH_SECONDS = 4.0
MAX_POLISH_ITERATIONS = 12
POLISH_TOLERANCE = 0.01
# If those seconds buy fewer gradients than this, it is not tried.
MIN_POLISH_GRADIENTS = 3
# The step of its differences, which must be far above the noise of adaptive time steps.
SOLVER_STEP = 5e-3
# A change of so many gaps is not the surrogate's error. An input that is so held at an end stays.
CLEAR_GAPS = 5.0
# How far the surrogate is followed after that, with the solver's slopes.
TRUST_RADIUS = 0.1
# The other optima that are verified too if the surrogate's error could put them first, and how far
# apart two must be in some coordinate.
MAX_RIVALS = 2
DISTINCT = 0.2
# That error is so many times the whole run's root mean square, or the gap to a solve if more.
TYPICAL_ERRORS = 2.0

# The report

# A constraint is active within so many spreads of its limit, or within the solve's own error.
ACTIVE = 2e-3
# An input does not matter if its whole range moves the objective by less than this many spreads,
# or than its stated error up to the second figure, and breaks no constraint.
INDIFFERENT = 1e-4
MAX_INDIFFERENT = 2e-3
PROFILE_POINTS = 33
DEAR_PROFILE_POINTS = 9

# The front

FRONT_POINTS = 21
# Points that are closer than this share of the front's length are one. A front that is shorter than
# so many spreads is one point.
FRONT_RESOLUTION = 1e-3
# The starts for each. The first is the point before, and the others find a front that jumps.
STARTS_ON_FRONT = 3
# An end gives up so many spreads of its own objective, if that gains so many of the other.
END_ALLOWANCE = 1e-5
END_GAIN = 2e-2
