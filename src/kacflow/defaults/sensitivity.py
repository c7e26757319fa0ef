"""Estimating Sobol indices."""

# Independent scramblings of the Sobol sequence. Their spread is the sampling error, which a
# bootstrap over the points would overstate many times.
REPLICATES = 8
# In each of them, for the indices of a field. They differ between replicates, so the intervals
# include the choice of points.
POINTS = 48
# The control variate is fitted on this many draws, with at most half as many terms.
CONTROL_DRAWS = 512
CONTROL_DEGREE = 10
# Pairs of draws in each replicate's first round. Each later round doubles the total.
FIRST_DRAWS = 16
# Sampling stops at intervals of this half-width, or before a round that would pass the seconds.
HALF_WIDTH = 0.003
SECONDS = 8.0
# Intervals of a larger half-width may leave the ranking open, so they are worth a longer wait.
WIDE = 0.05
MAX_SECONDS = 20.0
# The intervals' level. It is that of the stated error, and of an inverse problem's intervals.
CONFIDENCE = 0.95
# A result whose standard deviation is below this fraction of its size varies by float32's rounding.
ROUNDING_RTOL = 2e-6
# A family's own draws fail its tests now and then. More than this share means that the held
# inputs are outside it.
MAX_UNTRUSTED = 0.1
# The most rows of the table, and the points of the page's scatter plots.
TABLE_CASES = 512
# An input with a total index below this is called negligible. Interactions above it are named.
NEGLIGIBLE = 0.01
STRONG_INTERACTION = 0.1
