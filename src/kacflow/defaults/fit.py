"""Fitting a trained operator to readings. `benchmarks/fit.py` measures the coverage."""

# The work of one evaluation, from XLA's counts. Fitted on parts, histories and small networks.
SECONDS_FOR_A_CALL = 1.5e-4
SECONDS_FOR_EACH = {"bytes accessed": 2e-11, "flops": 3e-11}

# The search. Draws of the family show where to start. More find narrower basins.
SURVEY_SECONDS = 0.3
SURVEY_DRAWS = (32, 512)
SEARCH_SECONDS = 0.8
STEPS_FROM_A_START = 20
MAX_STARTS = 12
SECOND_EFFORT = 3  # times as many, before it says that nothing fits
MAX_STEPS = 40
REFIT_STEPS = 12
# A descent ends when χ² falls by about this much, which is far less than a deviation.
COST_TOLERANCE = 0.02
# The first descents take the noise to be at least this share of how the family's readings vary.
LOOSE = 0.03
# Another start's fit replaces the first if the logarithm of its evidence is this much higher.
BETTER_EVIDENCE = 1.0

# The noise. An estimate needs about one reading more than the inputs absorb.
MIN_FREEDOM = 0.9
NOISE_ROUNDS = 6
NOISE_RTOL = 0.1
NOISE_FLOOR = 1e-7  # of how the readings vary, which finite differences still resolve

# The surrogate's error. A stated error is about this many times the run's root mean square.
STATED_OVER_TYPICAL = 2.0
FIRST_ERROR_SHARE = 0.2  # of it counts as noise, until its correlations are known
# It is stated for so many draws, which `predict` takes at once, and at so many times and points.
ERROR_DRAWS = 16
ERROR_TIMES = 64
ERROR_POINTS = 200
# A sensor's error is the stated one, times the deviations by which the solution there stands out.
MAX_PROMINENCE = 4.0
# The likely error is the stated one over its usual slack, which counts up to this. A few inputs
# with large errors set that average, so a higher one understates a typical input's.
MAX_SLACK = 1.75
# The shares of its square that vary smoothly, and that mimic the inputs.
SMOOTH_SHARE = 0.5
MIMICKING_SHARE = 0.5
UNCORRELATED_SHARE = 0.05  # of the smooth share, so that close sensors are not believed too far
# Two fits whose readings differ by under this many likely errors cannot be told apart. Their
# difference counts as an error of so many times its size, which leaves it no weight.
SPURIOUS_SIZE = 3.0
SPURIOUS_GAIN = 3.0
ERROR_LENGTH = 0.3  # of the domain, over which the smooth share changes
ERROR_LANDMARKS = 200  # the rank of its covariance

# The posterior. With 600 effective draws, an interval's ends are right to 0.1 deviations.
DRAWS = 1000
MIN_DRAWS = 100
EFFICIENCY = 0.6
SAMPLING_SECONDS = 2.5
MAX_TRIES = 4  # for each draw
BATCH_DRAWS = 32
# A direction that moves the misfit by fewer deviations than this is left as the family has it.
NEGLIGIBLE_SIZE = 0.03
# If Gaussian draws are this efficient, they need no root finder.
PILOT_DRAWS = 128
LINEAR_EFFICIENCY = 0.85
# The root finder, in deviations. It starts with no Jacobian if the Gaussian draw is nearly right.
ROOT_TOLERANCE = 0.05
ROOT_STEPS = 40
ROOT_REACH = 100.0
NEARLY_LINEAR = 30.0
STEPS_TO_A_ROOT = 8
# Weights cost a Jacobian. They are left out if so few draws would then be affordable.
MIN_WEIGHED_DRAWS = 200
# Weights are flattened until this many draws count. Under the second number, the result says so.
MIN_EFFECTIVE = 30
FEW_EFFECTIVE = 100
# A fit gets its own chart if no other reaches to within so many deviations of it, or if the
# posterior has turned by more than 70°. One with e⁻⁸ of the best's evidence is left out.
SAME_FIT = 1.0
MIN_COSINE = 0.34
NEGLIGIBLE_EVIDENCE = 8.0
EVEN_SHARE = 0.3  # of the draws go evenly to the charts, whose evidence is only approximate

# What is reported. An interval starts at the end of a range if it is then this much shorter.
ONE_SIDED_RATIO = 0.97
# Draws are separate modes if a gap of this share of their span has this share on each side.
MODE_GAP = 0.3
MIN_MODE_SHARE = 0.02
OUTPUT_TIMES = 41
TABLE_NODES = 101

# An input is inseparable if knowing the others would narrow it this many times, and this share of
# its variance is the family's. Its group has each input whose value would remove a tenth of that.
INSEPARABLE_RATIO = 3.0
FAMILY_SHARE = 0.3
LINKED_SHARE = 0.9
# The readings say nothing of an input whose variance and mean change by less than this.
UNMOVED_SHARE = 0.25

# Nothing fits if a test fails by this chance, and a misfit is also this many times too large.
FALSE_ALARMS = 3e-4
MAX_MISFIT_RATIO = 2.0
MIN_TRUSTED = 0.25
# An input presses on its range only if it is this share of the way from the centre to an end.
NEAR_EDGE = 0.9
RELEASED_PULL = 0.1  # in deviations for each half-width that it moves, once its range is lifted
