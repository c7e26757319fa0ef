"""Polynomial chaos: when it is chosen, how many solves it takes, and how it is fitted.

An error is a fraction of how the fields vary. Every value is empirical.
"""

# With more inputs than this, a few hundred solves hold little beyond the linear terms.
MAX_INPUTS = 16
# The error that the expansion aims at, against solves on its own mesh, is at most this. It is tight
# because stresses and forces are derivatives of the fields.
RTOL = 5e-5
# That error over what truncating the modes, and the terms, may each add.
TRUNCATION_MARGIN = 4
MAX_MODES = 192
# The most terms, from the lesser half, that measure how the error grows towards a corner. It is
# part of the run format.
TAIL_TERMS = 64

# A round has at least so many solves, and this fraction of those before it.
MIN_SOLVES_PER_ROUND = 4
GROWTH = 0.3
# The next solve is where the variance times this power of Π(1 − z²) is largest.
INTERIOR_POWER = 0.25
# The fraction of the work budget for the solves, and of `--seconds` after which none begins.
SOLVE_FRACTION = 0.6
SOLVE_DEADLINE = 0.8
# For each input: the solves that the mesh must leave time for, and the fewest whatever they cost.
SOLVES_PER_INPUT, MIN_SOLVES_PER_INPUT = 25, 3
# The most that a solve of the pilot study may cost, over one on the dearest such mesh.
PILOT_COST_RATIO = 4
# The cost of a derivative, and of a nonlinear solve from a good guess, over that of a bare solve.
DERIVATIVE_COST, WARM_START_COST = 0.15, 0.4
# The most labels, which are solves and their derivatives; and the most that refit the prior.
MAX_LABELS = 1600
MAX_PRIOR_LABELS = 600
# The most bytes that the labels may take.
MAX_BYTES = 2**30

# The terms from which the fit chooses: so many for each label, within these ends.
TERMS_PER_LABEL = 3
TERMS = (400, 3000)
MAX_DEGREE = 24
# The logarithm of a coefficient's prior variance starts at these values: its fall for an input's
# first degree and for each further one, and the noise. Each is then fitted within the ends below.
FIRST_FALL, FURTHER_FALL, NOISE = -2.0, -3.0, -20.0
STEEPEST_START = -8.0  # of a later fit
FALL_ENDS = (-30.0, -0.3)
NOISE_ENDS = (-27.0, 0.0)
PRIOR_ITERATIONS = 25
