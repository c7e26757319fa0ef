"""Keeping a surrogate within its problem's physical limits.

Changing `OVERSHOOT`, `SIGN_RTOL` or `EARLY_SHIFT_PIECES` would change a saved run's answers.
"""

# How far a function may pass the extremes of its nodal values, as a fraction of their difference.
# A cubic through four even knots passes them by at most 0.32.
OVERSHOOT = 1 / 3
# A user's field that is negative by less than this fraction of its range is taken not to be. It
# allows for float32, and for resampling a smooth field.
SIGN_RTOL = 1e-5
# Made-up inputs on which to see whether any input could have a bound.
PROBES = 256
# A sum that is less than this, beside its terms, vanishes. It allows for sin(pi) and the like.
CANCELLATION_RTOL = 1e-10
# The shift that conserves one solution's integral is a polynomial of this degree in each half of a
# window. It is about as small as the network's error, and each coefficient costs a quadrature.
SHIFT_DEGREE = 8
# The first window is also cut at these fractions of it, since a network may have an initial layer.
EARLY_SHIFT_PIECES = (1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 1024)
# Newton's steps for that shift, where a bound is kept too. The integral is piecewise linear in it.
SHIFT_ITERATIONS = 6
