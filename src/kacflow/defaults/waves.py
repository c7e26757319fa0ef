"""The reduced basis for linear waves. An error is a fraction of how the fields vary.

Every value is empirical.
"""

# The error that the mesh aims at, by the number of axes. Nothing smooths a wave, so it takes many
# more nodes and steps than diffusion does for the same error.
RTOL = {1: 2e-4, 2: 1e-3, 3: 3e-3}
# The mesh's error over that of the steps, in the solves that calibrate a model. The model has no
# error in time, so whatever their steps add is stated, and is not there. The fewest of those solves
# may take this fraction of the work budget.
STEP_MARGIN = 5
CALIBRATION_FRACTION = 0.2
# The change on halving the steps, over the error taken to be left. At fourth order it is 15.
STEP_GAIN = 4
# Fewer than for diffusion, since each takes many more steps.
PILOT_SAMPLES_ON_A_LINE = 8

# The snapshots of each solve, which are even so that its steps share one factorisation. Successive
# rounds take these counts in turn: a frequency that one of them aliases, the next does not.
SNAPSHOTS = (61, 67, 59, 71)
# The solves in a round, by the number of axes. On a line they are batched, and cost little.
SOLVES_PER_ROUND = {1: 6, 2: 4, 3: 2}
# A solve's work over its nominal cost, since most steps are halved; and the fraction of its error
# that a round must get below, for another to follow.
WORK_RATIO = 3
MIN_ROUND_GAIN = 0.8
# The error aimed at, over the smallest mode that is kept between rounds. A rate, or a slope, needs
# modes that add next to nothing to the field.
FLOOR_MARGIN = 300
# The error aimed at, over what the first basis that is tried loses of the snapshots.
TAIL_MARGIN = 2
# The factor between the ranks that are compared, and the inputs and times that they are tried on.
RANK_GROWTH = 1.25
TRIAL_INPUTS = 8
TRIAL_TIMES = 24
# A wave carries all of its initial value along, so that is held more closely than for diffusion.
INITIAL_SAMPLES = 1024
MAX_INITIAL_MODES = 256
MAX_INITIAL_VALUES = 2**25  # in those samples together
# The times that the span is halved to give the shortest step: at first, and at most. Each costs one
# product of matrices, and float32 holds no finer time.
MIN_DEPTH, MAX_DEPTH = 12, 24
# The fewest intervals where a load depends on time.
MIN_INTERVALS = 16

# A saved run's answers depend on this: the most that a short interval may magnify the rounding of a
# load in its derivatives. Higher derivatives are left out there.
MAX_DERIVATIVE_GAIN = 1e4
