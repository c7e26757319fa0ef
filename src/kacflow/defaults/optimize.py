"""Constants of `optimize`. A goal's *spread* is its standard deviation over the samples."""

# Times

# The even times of a problem in time, if no goal looks over all of them. They serve the plots.
FEW_TIMES = 21
# The fewest and the most if one does. Between those there are two for each knot of a history, since
# a search would put its peaks between coarser ones. The verification takes twice as many.
MIN_TIMES = 101
MAX_TIMES = 513

# The search

# The evaluations from which the starts are chosen, as a power of 2 for Sobol's sequence.
SAMPLES = 256
# The starts. In many coordinates each costs far more, and samples cannot tell the basins apart.
STARTS = 8
STARTS_IN_MANY_COORDINATES = 3
# Up to so many coordinates, differences cost as little as a derivative does, which takes seconds to
# compile.
MAX_DIFFERENCED_COORDINATES = 12
# Their step, in coordinates that run from -1 to 1. Across a threshold it must span several cells.
DIFFERENCE_STEP = 1e-5
THRESHOLD_STEP = 2e-2
# How much a spread of violation counts against one of the objective, in ranking samples. Empirical.
VIOLATION_WEIGHT = 5.0
# SLSQP's first step is the gradient itself. This factor on the objective keeps it in its basin.
OBJECTIVE_FACTOR = 0.1
MAX_ITERATIONS = 150
SEARCH_TOLERANCE = 1e-11
# The violation, in spreads, that the search puts down to rounding.
FEASIBLE = 1e-8
# Optima whose objectives are this close, in spreads, are as good as each other.
TIE = 1e-6
# Differential evolution, for goals with thresholds. Each generation costs a population's
# evaluations. It cannot meet an equality exactly, so it is allowed so many spreads.
POPULATION = 32
GENERATIONS = 100
EVOLVED_EQUALITY = 1e-3
# A Gaussian function may be as unlikely as this quantile of its family. With each weight free to
# reach its own end, an optimum would be far outside all that the surrogate was trained on.
FUNCTION_QUANTILE = 0.99

# The verification

# Nominal seconds for one solve, past which it is not refined further, and its error says so.
SOLVE_SECONDS = 2.0
# Its tightest relative tolerance. No decision on a design rests on further digits.
MIN_SOLVE_RTOL = 1e-6
# The corrections of one optimum, and the halvings of the way back to a design that holds.
MAX_CORRECTIONS = 8
MAX_BISECTIONS = 8
# The search keeps inside each limit by this many spreads, so that rounding cannot cross it; and by
# this share of the latest correction, which grows by this factor each time that it is too little.
MIN_MARGIN = 1e-7
MARGIN_SHARE = 0.01
MARGIN_GROWTH = 4.0
# Another solve is not worth less than this fraction of the objective's spread, or of its size if
# that is less. A point of a front matters less.
WORTHWHILE_GAIN = 2e-4
WORTHWHILE_GAIN_ON_FRONT = 5e-3
# Nor is it worth less than this share of the solve's own error in the objective.
RESOLVED_GAIN = 0.05
# An equality holds within the solve's own error, or else within this many spreads.
EQUALITY_TOLERANCE = 1e-6
# A surrogate that is off by this many spreads has its slopes corrected too, by a further solve for
# each of up to so many coordinates, at this step. It is then followed this far at first.
POOR_GAP = 0.02
MAX_SLOPE_COORDINATES = 8
SLOPE_STEP = 0.02
TRUST_RADIUS = 0.5
# The other optima that are verified too if the surrogate's error could put them first, and how far
# apart two must be in some coordinate.
MAX_RIVALS = 2
DISTINCT = 0.2

# The report

# A constraint is active within so many spreads of its limit, or within the solve's own error.
ACTIVE = 2e-3
# An input does not matter if its whole range moves the objective by less than this many spreads,
# and breaks no constraint.
INDIFFERENT = 1e-3
PROFILE_POINTS = 33

# The front

FRONT_POINTS = 21
# The starts for each. The first is the point before, and the others find a front that jumps.
STARTS_ON_FRONT = 3
# An end gives up so many spreads of its own objective, if that gains so many of the other.
END_ALLOWANCE = 1e-5
END_GAIN = 2e-2
