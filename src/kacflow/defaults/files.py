"""Tuned constants of `kacflow.files` and `kacflow.problem`. All are empirical unless derived."""

# Checking the units that a file states.

# Factors by which a coordinate's range may be larger, and smaller, than the domain's before another
# unit is suspected. Hours and days differ by 24, so larger factors miss that. Smaller ones refuse
# more files that are right.
UNIT_MISMATCH_RATIOS = (20, 20)

# The same for seconds and metres, which are likelier to be the problem's own units. The factors
# stay below the 60 seconds of a minute, and the 1000 millimetres of a metre.
SI_UNIT_MISMATCH_RATIOS = (50, 500)

# Distance that points with a stated unit may lie outside the domain, as a fraction of its length.
# Less refuses coordinates that were rounded when they were saved.
RANGE_RTOL = 1e-4

# Fraction of an axis that a grid with a stated unit must span. The centres of two cells span a
# half, so more would refuse the coarsest grid.
MIN_COVERAGE = 0.45

# Numbers under a heading such as "date" that all exceed this are refused, since they may be a
# spreadsheet's count of days. Less refuses more genuine times.
MIN_DATE_CODE = 1e4

# Reading tables.

# Lines from which the separator and the header are found. Fewer miss a header below a long
# preamble, and more take longer, since each is parsed once for each separator.
LAYOUT_ROWS = 200

# Relative difference within which a last row that says "total" counts as the sum of the others.
# Less misses totals that were rounded.
TOTALS_RTOL = 1e-2

# Reading problems.

# Examples that a `samples` family needs. With fewer, too little is known of how they vary.
MIN_EXAMPLES = 8

# Jumps of a stepwise table, along one axis, that are reported to the solvers. Beyond that they are
# thinned evenly, and the rest are left to refinement. More cost time, one expression each.
MAX_LEVEL_SETS = 256
