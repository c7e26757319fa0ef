"""The sliders of a report, whose page evaluates the model itself."""

# The fewest and the most gaps along each axis of a grid on which a field is drawn, by the number of
# axes. With fewer, its straight pieces show. More would be lost in the pixels, or slow to draw.
GRID_GAPS = {1: (300, 4096), 2: (96, 256), 3: (12, 36)}
# The most tetrahedra of a part, which is drawn again at each move of a slider.
MAX_TETRAHEDRA = 24_000
# The most nodes of a plane mesh that are all drawn. A finer one is drawn at its vertices.
MAX_PLANE_NODES = 20_000
# A normal input's slider reaches so many standard deviations. Further, it is rarely of use.
NORMAL_REACH = 3.0

# A table with fewer entries keeps every bit, since it takes little room and may hold a threshold
# or a small system of equations. A larger one is rounded to float32, as training stores them.
MAX_EXACT_ENTRIES = 4096
# Tables with so many entries are tried in 16 bits, scaled for each block of entries, if they have
# MIN_COARSE_TOTAL in all. That saves 1 MB of the page, and less is not worth the trials.
# The largest is first tried in 8 bits.
MIN_COARSE_ENTRIES = 40_000
MIN_COARSE_TOTAL = 400_000
MAX_COARSE_TABLES = 4
BLOCK_ENTRIES = 128
# They are kept so if no result then moves by this fraction of its stated error, at so many random
# inputs. It is small, since other inputs will fare worse. A result with no stated error, which is a
# place or is itself an error, counts as known to UNSTATED_RTOL.
ROUNDING_SHARE = 0.005
ROUNDING_TRIALS = 3
UNSTATED_RTOL = 0.05

# What making the sliders adds to the end of training. Empirical: benchmarks/sliders.py.
SLIDER_SECONDS = 0.8
