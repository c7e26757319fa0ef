"""The work around training: the pilot study, calibration, validation, and the time left for it.

A relative error is a fraction of how the fields vary. A budget fraction is of the work budget,
in nominal seconds, unless it is called a deadline, which is a fraction of `--seconds` on the clock.
Every value is empirical.
"""

# The pilot study.

# The relative error that training reaches in `REFERENCE_SECONDS`, by the number of axes. The grid,
# the targets' solver and the POD rank are all chosen for it. If it is too small they waste the
# budget, and if it is too large they limit the accuracy.
LINEAR_SPECTRAL_RTOL = {1: 1e-5, 2: 1e-4, 3: 1e-3}
LINEAR_ELEMENT_RTOL = {1: 1e-4, 2: 3e-3, 3: 5e-3}
NONLINEAR_RTOL = {1: 3e-4, 2: 3e-3, 3: 1e-2}
NONLINEAR_STEADY_RTOL = {1: 1e-4, 2: 1e-2, 3: 2e-2}  # a solve gives only one snapshot
REDUCED_BASIS_RTOL = {1: 2e-5, 2: 1e-4, 3: 2e-4}  # its mesh's error, since it adds little to that
PLANE_SYSTEM_RTOL = {2: 1e-3}  # in time, where a smaller one only shortens the pilot's steps
REFERENCE_SECONDS = 60
# That error scales as 1/√budget, up to this factor, so that a tiny budget still gets a usable grid.
MAX_RTOL_FACTOR = 3

# The target error over the error allowed to each part. Larger values cost solves; smaller ones let
# that part dominate the surrogate's error.
INPUT_GRID_MARGIN = 10  # what the grid loses of the inputs
SOLUTION_GRID_MARGIN = 3  # what it loses of the solutions
PILOT_SOLVE_MARGIN = 5  # the pilot's finest solve

# The most points in a surrogate's grid, and nodes in its mesh, by the number of axes. Finite
# elements are dearer. More would leave too few solves and steps in a budget of a few minutes.
MAX_GRID_POINTS = {1: 1024, 2: 96**2, 3: 32**3}
MAX_MESH_NODES = {1: 513, 2: 1500}
# In 3D, and on a domain's own mesh, the surrogate gets the finest level on which the work budget
# buys so many solves, of so many steps.
SOLVES_FOR_A_NETWORK = 600
SOLVES_FOR_A_REDUCED_BASIS = 60
TYPICAL_STEPS = 48
# Fewer for a coupled system in time. Each order there gains more than further solves would.
PLANE_SOLVES_FOR_A_NETWORK = 200
SOLVES_FOR_A_SYSTEMS_BASIS = 30
# A neural field's mesh follows that rule in 2D too, since what moves needs fine cells all along.
# It needs so many for each input, by the number of axes; and more if each gives one snapshot.
FIELD_SOLVES_PER_INPUT = {1: 100, 2: 35, 3: 14}
MIN_COUNTED_INPUTS = 3
STEADY_FIELD_SOLVE_FACTOR = 4
# Nominal seconds beyond which those limits grow in proportion to the budget.
GRID_GROWTH_SECONDS = 240
# Inputs that are functions of time need many steps, which leaves this many times fewer nodes.
HISTORY_GRID_DIVISOR = 4

# Pilot samples. More would see more of the family, and leave less refinement for each.
SAMPLES_ON_A_LINE = 16
SAMPLES_ON_A_MESH = 4
SAMPLES_ON_A_GRID = 2
SAMPLES_WHEN_DEAR = 2
# Snapshots of each pilot or calibration sample. More cost memory; fewer miss transients.
SNAPSHOTS = 12
# The budget fraction for the pilot's finest solve; and the larger one that it gets if its relative
# error is still above `ROUGH_RTOL`, at which it could not rank cheaper solvers.
SOLVE_FRACTION = 0.02
MAX_SOLVE_FRACTION = 0.1
ROUGH_RTOL = 0.03
# That fraction where solves are dear. It buys one level more than the surrogate's, to measure it.
DEAR_SOLVE_FRACTION = 0.25
# The fraction that a reduced basis in time may spend on order 3, with `SAMPLES_WHEN_DEAR` samples
# and half the steps. Otherwise it starts from order 1, which is far less accurate than order 2.
FIRST_CHECK_FRACTION = 0.3
# The fraction for a neural field's first check, past which it has `SAMPLES_WHEN_DEAR` samples too.
FIELD_CHECK_FRACTION = 0.05
# The fraction of the time span in which a finite-element pilot may be less accurate. An initial
# value that disagrees with the boundary starts a layer of no thickness, which no mesh resolves.
INITIAL_LAYER_FRACTION = 0.05
# The stated error of the pilot's finest solve over its true one: what is stated is the error of a
# coarser solve. If this is too large, solvers are tuned to an accuracy that cannot be measured.
REFINEMENT_GAIN = 3
# On a domain's own mesh that gain is 1, since at a sharp edge the next order removes only about
# half of the error. And other samples may be this many times worse than the pilot's worst.
UNSEEN_SAMPLE_FACTOR = 1.2
# The part of a typical solution's mesh error that a flat one is still given. Saved runs use it.
MIN_VARIATION_FACTOR = 0.3
# The smallest errors that training, and tuning a solver, aim at, in errors of the pilot's solve.
TRAINING_ERROR_FLOOR = 2
TUNING_ERROR_FLOOR = 1.5
# A finer resolution is taken only if it brings the error below this fraction of what it was.
# Nearer 1, tuning pays for gains that are noise.
MIN_IMPROVEMENT = 0.85
# The relative error from which a resolution counts as unstable, and not merely coarse.
UNSTABLE_ERROR = 0.5

# Deadlines for refining the pilot, and for any solve before training. Loading and compiling take
# a fixed time, so each is also at least so many seconds. Later ones leave no time to train.
SOFT_DEADLINE, MIN_SOFT_SECONDS = 0.25, 10.0
HARD_DEADLINE, MIN_HARD_SECONDS = 0.8, 16.0
REDUCED_BASIS_HARD_DEADLINE = 1.0  # since nothing is trained
# Past the first deadline, a solver is refined only while so many of its solves cost no more than
# the pilot's finest did. Fewer would overrun the budget on a slow machine.
LATE_SOLVES = 200
# Seconds after which `check` gives up the solves that would say which network is chosen.
CHECK_SECONDS = 7.0

# Snapshot times and datasets.

# The most switches that get snapshots of their own, and the fewest snapshots between two. With
# more switches, each is left to the snapshots that happen to fall near it.
MAX_SWITCHES = 12
MIN_SNAPSHOTS_PER_SEGMENT = 7
# A sample this many times rougher than any of the pilot's is solved again with twice the steps,
# until its roughness changes by less than `ROUGHNESS_RTOL`, at most `STABILITY_ATTEMPTS` times in
# all. A smaller ratio solves sound samples twice, and a larger one keeps unstable ones.
MAX_ROUGHNESS_RATIO = 4.0
ROUGHNESS_RTOL = 0.1
STABILITY_ATTEMPTS = 3

# Of the user's own solutions: the fewest accepted, and the part held out for calibration.
MIN_USER_SAMPLES = 10
HELD_OUT_DIVISOR = 5
MAX_HELD_OUT = 200
# The median relative distance between their first snapshots and their inputs, above which the two
# files are taken to be in different orders. It leaves room for resampling.
INITIAL_MISMATCH_RTOL = 0.1

# Calibration and validation.

# Calibration samples. With fewer than the minimum, the error is reported as unverified. More than
# the maximum would hardly tighten it.
MIN_CALIBRATION_SAMPLES = 50
MAX_CALIBRATION_SAMPLES = 200
# Their budget fraction. With the pilot and the fit of the error model it makes about a fifth.
CALIBRATION_FRACTION = 0.12
CALIBRATION_DEADLINE = 0.3
MAX_CALIBRATION_BYTES = 600 * 2**20
# A reduced basis adds little to its mesh's error, so a loose bound on that little costs nothing.
# It takes as few dear samples as this, if the usual minimum is past the fraction or the deadline.
MIN_DEAR_CALIBRATION_SAMPLES = 10
DEAR_CALIBRATION_FRACTION = 0.35
DEAR_CALIBRATION_DEADLINE = 0.45
# The same for a neural field, whose solves need fine cells, and which needs time to train.
MIN_FIELD_CALIBRATION_SAMPLES = 16
FIELD_CALIBRATION_FRACTION = 0.22
# A mesh's error over what the level before loses, beyond which that loss is small by accident.
MAX_ERROR_OVER_DETAIL = 100
# The fraction of the samples that may have no finite answer. The fallback would answer those.
MAX_UNANSWERED = 0.2
# The target error over the reference solver's, whose own error is added to the stated one.
SPECTRAL_REFERENCE_MARGIN = 3
ELEMENT_REFERENCE_MARGIN = 5
# Further snapshots where inputs switch at times of their own, since the error peaks there; and the
# range of log10 of their distance from a switch, as a fraction of the time span.
EVENT_SNAPSHOTS = 16
EVENT_LOG_DISTANCES = (-4, -1.7)

# Samples that confirm a tolerance, and the fewest if the deadline passes. With fewer, training
# would more often stop at a model that calibration then finds to miss the tolerance.
VALIDATION_SAMPLES = 32
MIN_VALIDATION_SAMPLES = 8
VALIDATION_DEADLINE = 0.4
# Training stops at these fractions of the tolerance, since another measurement decides whether it
# was met: the first on the pilot or by the a posteriori estimate, the second on those samples.
STOPPING_MARGIN = 0.9
CONFIRMATION_MARGIN = 0.8
# The fraction of the time so far that one solution may spend on checks against its tolerance.
MAX_VALIDATION_FRACTION = 0.2

# Nominal seconds kept back for what follows training. If they are too few, the command overruns
# `--seconds`, and if too many it stops training early.

# An operator: drawing, saving and exiting, by the number of axes; and fitting the error model, in
# times the cost of validating on as many snapshots.
OPERATOR_SAVING_SECONDS = {1: 1.3, 2: 2.0, 3: 2.0}
ERROR_MODEL_COST = 1.6
# One solution: drawing and saving, and more for each field and each time window.
SOLUTION_SAVING_SECONDS = 1.8
FIELD_SECONDS = 0.3
WINDOW_SECONDS = 0.15
# Each integral or maximum in an output, by the number of coordinates.
OUTPUT_SECONDS = {1: 0.05, 2: 0.25, 3: 1.0, 4: 3.5}
# Budget fractions for the defect correction, and for solving again with the fitted unknowns. They
# stop growing at `MAX_CORRECTION_BUDGET` nominal seconds.
CORRECTION_FRACTION = 0.03
REFIT_FRACTION = 0.04
MAX_CORRECTION_BUDGET = 150
