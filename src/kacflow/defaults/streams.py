"""Histories that arrive a step at a time, as in a co-simulation. All are empirical."""

# A step is not cut this close to its ends, in spans of time, since rounding would leave slivers.
TIME_TOLERANCE = 1e-9
# The most times that an implicit step is halved when its stages do not converge.
MAX_HALVINGS = 20
# The points in each window of a band at which a history's integral is kept.
POINTS_PER_WINDOW = 2
# A held input jumps at every step, so it has time scales below any that a sweep measures. So many
# faster bands are added. Their gains go on rising as the fastest two measured do, by a ratio within
# these. A gain that has levelled off on the sweep's mesh may not have on the model's. With a higher
# ratio, shortening the steps of a smooth history would raise its stated error.
FASTER_BANDS, GAIN_RATIOS = 6, (1.5, 4.0)
# A network reads only the knots. What they miss of stairs keeps its sign, and so does about twice
# the harm of the wavering gap that its gain was measured for.
MISSED_FACTOR = 2.0
# The step that an FMU suggests, in knots' spacings. A model that takes only its family's histories
# does not trust the stairs of a whole spacing.
SUGGESTED_STEP = 0.1
# A knot this near the present, in spacings, is not used to continue a history.
MIN_KNOT_GAP = 1e-6
