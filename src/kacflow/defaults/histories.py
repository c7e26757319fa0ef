"""Inputs that are functions of time: solving under them, and trusting them. All are empirical."""

# The convolution that solves linear equations.

# The lowest shift times the time solved for, and the highest times the shortest time that matters.
LOWEST_SHIFT, HIGHEST_SHIFT = 4.0, 2.0
# The shortest time that matters, as a fraction of that solved for. Less would add shifts.
MIN_TIME_FRACTION = 1e-7
# The most that two shifts differ by. A larger ratio saves factorisations, and needs more solves.
SHIFT_RATIO = 30.0
# What one more solve for each load, at every shift, leaves of the error.
ERROR_PER_SOLVE = 0.25
# The error aimed at, as a fraction of a time step's; and that aimed at if there is no such aim.
STEP_ERROR_FRACTION = 0.01
DEFAULT_RTOL = 1e-7
# The relative residual of a solve that iterates. The projection corrects what it leaves.
SOLVE_RTOL = 1e-6
# For the nominal cost: the factorisations, and the time steps whose solves each is used for; the
# seconds of Python for an input, and of the convolution for each of its intervals.
TYPICAL_SHIFTS, STEPS_PER_SHIFT = 3, 4
INPUT_SECONDS, INTERVAL_SECONDS = 8e-3, 4e-6
