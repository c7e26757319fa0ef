"""Tuned constants of the methods that fit a network to residuals at points.

A "relative" residual is one over what a typical change in the fields does to it. A "span" is the
domain's extent along one coordinate.
"""

# Penalties on the conditions
# ---------------------------
# Each multiplies a mean square, beside 1 for the equations'. With a smaller one the conditions are
# met less well, and their error spreads inside; a larger one makes the problem stiffer. They differ
# because each method scales its residuals in its own way. All are empirical.

# On the relative residuals of boundary, initial, interface and gauge conditions.
CONDITION_PENALTY = 25.0
# On the misfit of the scaled field, beside (residual / dimensions)², in many dimensions.
HYPERCUBE_BOUNDARY_PENALTY = 10.0

# Measuring a problem
# -------------------

# Uniform points on which a problem is measured. With fewer, more narrow features are missed.
PROBE_POINTS = 4000
# The same for each part of the boundary, and for testing initial values against its conditions.
BOUNDARY_PROBE_POINTS = 1000
COMPATIBILITY_POINTS = 200
# Points that are sampled once on the boundary, on each interface and around each narrow patch.
# Training chooses among them, so with too few it would fit those points alone.
BOUNDARY_POOL_POINTS = 20_000
INTERFACE_POOL_POINTS = 2000
PATCH_POOL_POINTS = 500
# Half-widths of a narrow patch within which its outline is sought. The box must hold all of it.
PATCH_RADIUS = 3
# The least share of the domain for a region with values of its own. Of the thousand points that
# check a residual, about twenty then lie in it.
MIN_REGION_SHARE = 0.02
# Mesh nodes for an integral in a gauge or an observation. Each node costs a Jacobian row's work.
REDUCTION_NODES = 150
# Radians across a span for the smoothest field: a little under half a wave. Empirical.
LOWEST_WAVENUMBER = 2.5
# Typical jets, either side of the shifts, about which a nonlinear row is linearised to find its
# scale. At 0, the u_x in u·u_x would seem to have no effect. Empirical.
ROW_SCALE_OFFSET = 0.7
# Added to each row's scale, as a fraction of the median. Without it, a row whose coefficients
# vanish at its point would count without bound.
ROW_SCALE_FLOOR = 1e-3
# The kurtosis past which data are a few narrow features, and give no wavenumber. A sine has 1.5.
MAX_KURTOSIS = 8.0
# The quantile of the data's gradient that gives their wavenumber. A higher one would follow a few
# steep places. Empirical.
GRADIENT_QUANTILE = 0.75
# The quantile of the leading coefficient that stands for the poorest conductor, and the most by
# which that may raise an amplitude. Empirical.
CONTRAST_QUANTILE = 0.2
MAX_CONTRAST = 1e6
# The size, as a fraction of the domain's, under which a boundary sets its own length. Empirical.
SMALL_HOLE_SIZE = 0.02

# Removable singularities
# -----------------------

# The highest power of 1/x whose limit is taken. Each adds an order to the jets of every point.
MAX_POLE_ORDER = 2
# A pole counts as removable if its residue, over the span, is under this fraction of the finite
# part. A network's residue is never exactly zero; a larger value would hide true poles.
RESIDUE_RTOL = 0.01

# Narrow features
# ---------------

# The half-width, in spans, under which uniform points are not trusted to find a feature.
NARROW_FEATURE_WIDTH = 0.01
# The thickness, in spans, under which a layer between interfaces gets a ramp and its own points.
THIN_FILM_WIDTH = 0.005
# Points along each coordinate of the search grid, by their number. Features closer than a cell
# are found as one, and the cost is that of the whole grid.
FEATURE_GRID_SIZES = {1: 4097, 2: 129, 3: 33, 4: 13}
# About the most features that are kept for one function. Each gets points of its own.
MAX_FEATURES = 32
# An exp, tanh or the like whose argument never comes within this of zero is flat throughout.
MAX_FEATURE_ARGUMENT = 5

# Refusing problems with no solution, or many
# -------------------------------------------

# The net inflow that is refused: this fraction of all that flows in and out, plus this multiple of
# the difference between quadratures on meshes with these nodes. Smaller values would refuse sound
# problems for their quadrature error. Empirical.
INFLOW_RTOL = 1e-4
INFLOW_SAFETY_FACTOR = 5
INFLOW_NODES = (1100, 3000)
# Times at which the inflow is measured. An imbalance between them is missed.
INFLOW_TIMES = 13
# Smallest singular values, as relative residuals. Under the first a problem is singular. Under the
# second it is if the value is still falling on the finest basis. Over the third it is regular.
# Larger values refuse more problems that are merely ill conditioned. Empirical.
SINGULAR_VALUE = 1e-8
UNRESOLVED_VALUE = 1e-4
REGULAR_VALUE = 1e-2
# The factors by which the value must fall in one refinement: for the search to go on, and for an
# unresolved one to count. A regular problem's settles. Empirical.
REFINEMENT_DROP = 3
UNRESOLVED_DROP = 10
# The most by which a trained state's own residual may raise SINGULAR_VALUE. Empirical.
MAX_STATE_NOISE = 1e-5
# Splines along an axis of the first basis, by the number of axes; more for each radian of the
# equations' own waves; and the factor for each refinement. With too few, a mode is missed.
NULL_SPACE_SPLINES = {1: 40, 2: 14, 3: 7}
SPLINES_PER_RADIAN = 0.6
NULL_SPACE_REFINEMENT = {1: 3, 2: 1.6, 3: 1.6}
# Their degree, which is high so that a smooth mode is resolved to SINGULAR_VALUE.
NULL_SPACE_DEGREE = 10
# The most coefficients. The dense QR factorisation costs their cube.
NULL_SPACE_MAX_DOFS = 1400
# Steps of inverse iteration. A null vector takes one or two, and others need only be approached.
INVERSE_ITERATIONS = 8
# Under this singular value, the fields' scales are taken from a solution on splines. An amplitude
# is then this many of its standard deviations, if that is this many times the first estimate.
# Empirical.
NEARLY_SINGULAR_VALUE = 0.05
RESPONSE_DEVIATIONS = 3
MIN_RESPONSE_GAIN = 10

# Trial functions
# ---------------

# The most that a solution may turn, in radians, or grow, in e-foldings, within one time window.
# Longer windows are harder to fit, and shorter ones divide the budget further. Empirical.
LINEAR_RADIANS_PER_WINDOW = 20.0
NONLINEAR_RADIANS_PER_WINDOW = 6.0
GROWTH_PER_WINDOW = 1.4
MAX_WINDOWS = 16
# The rate at which a new window's network first changes in time, as a fraction of the last one's.
# At 1 it would extrapolate a whole window ahead. Empirical.
WARM_START_RATE = 0.3
# The first layer's weights for a coordinate are scaled to this multiple of the expected radians
# across half its span, and to at least this many. Too low, and waves are learnt slowly. Empirical.
FREQUENCY_MARGIN = 1.2
MIN_FREQUENCY = 1.5
# Harmonics of a periodic coordinate. Each adds two inputs to the network.
MAX_HARMONICS = 4
# The initialisation for an activation that the settings name. Glorot's and Kaiming's were derived
# for these. ReLU also needs its kinks spread over the domain: zero biases leave them central.
INITIALISATIONS = {"tanh": "glorot", "swish": "kaiming", "relu": "data-dependent"}
# The distance over which training averages a ReLU's slope, where a span is 2: for the strong
# residual, and for weak forms. With no averaging, four small problems had 3 to 220 times the error
# at 0.01. A travelling wave had a fifth of that error at 0.05. Ritz's energy exploits a wide
# average: over four seeds on a rod, its worst error was 5e-2 at 0.03, and 1.5e-3 at 0.01.
KINK_WIDTH = 0.05
WEAK_KINK_WIDTH = 0.01
# Points whose features a data-dependent initialisation centres its neurons on.
INITIALISATION_POINTS = 500
# The distance, as a fraction of the domain's size, over which a built-in flux condition changes the
# trial function. A shorter one makes the change steeper. Not tuned.
WALL_REACH = 0.5
# The least fraction of itself to which building a flux in may bring the network's factor. Near
# zero, the network could no longer move the field there.
MIN_FACTOR_RATIO = 0.05
# A layer gets features if this many of it fit across the domain. A network can form a thicker one.
THIN_LAYER_RATIO = 40
# Amplitudes above the shift at which a nonlinear equation's layer is measured. Empirical.
LAYER_STATE_OFFSET = 0.3
# The most initial layers of each kind, corners and holes that get features. Each adds inputs.
MAX_LAYERS = 8
MAX_CORNERS = 10
MAX_HOLES = 10
# Degrees through a 3D part, past which two facets make a re-entrant edge. Those that stand for a
# curved surface turn by less.
MIN_EDGE_ANGLE = 230
# Of the part's size. A shorter edge gets no features, since it may be one chord of a curve.
MIN_EDGE_LENGTH = 0.05
# A corner gets features if its exponent is under this. Near 1 the singularity is too weak to pay.
MAX_SINGULAR_EXPONENT = 0.9
# The largest exponent where a clamped side of a body meets a free one. At a right angle it is 0.76
# in plane stress and 0.71 in plane strain, for Poisson's ratio 0.3. Laplace's equation has 1 there.
CLAMPED_CORNER_EXPONENT = 0.75
# Prescribed values jump at a corner if they differ by this fraction of their range. They are
# compared a little way from it, so continuous ones differ slightly too.
MIN_RELATIVE_JUMP = 0.02
# A hole gets a logarithm if its radius is under this fraction of the domain's size. Empirical.
MAX_HOLE_RADIUS = 1 / 3
# The distance from a velocity jump, as a fraction of the domain's size, at which the pressure's
# factor has doubled. Empirical.
PRESSURE_PEAK_RADIUS = 0.25

# The size of a dense network
# ---------------------------

# Weights for one field in two coordinates, at the work budget (in seconds) of a one-minute run.
# A larger network could be more accurate, and gets fewer steps. Empirical, as are the factors for
# the number of fields (a power of it) and of coordinates.
REFERENCE_WEIGHTS = 700
REFERENCE_WORK_BUDGET = 54
WEIGHTS_FIELD_EXPONENT = 0.15
WEIGHTS_BY_DIMENSION = {1: 0.4, 2: 1, 3: 1.2, 4: 1.3}
# The most weights that a budget leads to. A step costs their cube.
MAX_WEIGHTS = 4000
# The fewest neurons in a layer, however small the budget. Empirical.
MIN_WIDTH = 8
# Radians across half a span, past which the first layer is of sines. Empirical.
OSCILLATORY_FREQUENCY = 7.0
# Hidden layers. Waves need width, and so does a network with fewer than SMALL_NETWORK_WEIGHTS;
# the fronts of nonlinear problems need depth. Empirical.
SHALLOW_DEPTH = 3
LINEAR_DEPTH = 4
NONLINEAR_DEPTH = 5
SMALL_NETWORK_WEIGHTS = 300

# Collocation points
# ------------------

# Interior points for each weight, divided by this power of the number of equations. With fewer the
# network fits the points and not the equation, and a step's cost grows with them. Empirical.
POINTS_PER_WEIGHT = 3.0
POINTS_EQUATION_EXPONENT = 0.7
MAX_POINTS = 20_000
# A condition gets this many times the points that the interior's spacing would give it, and at most
# this fraction of the interior's. With too few, the network strays between them. Empirical.
SURFACE_DENSITY = 10
MAX_SURFACE_FRACTION = 0.3
# Points for the ends of an interval: enough that random choices all but surely include both.
END_POINTS = 16
# Times at which a pressure's mean is set to zero. Each costs a whole integral.
GAUGE_TIMES = 12
# Candidates for each point, when points are resampled. More find narrower peaks of the residual.
OVERSAMPLING = 4
# The fraction of the points that is uniform; the rest follow the residual. With less, regions that
# are now well fitted are left bare. Empirical.
UNIFORM_FRACTION = 0.4
# The mass that is added where the solution will be steep, beside 1 for the others; and the fraction
# of a condition's candidates that is put there. Empirical.
STEEP_FRACTION = 0.2
STEEP_SURFACE_FRACTION = 0.25
# Interior points in a mini-batch, unless the settings say. Fewer give a noisier gradient.
BATCH_SIZE = 128
# The relative residual at which a window is done. Rounding allows little less.
CONVERGED_RESIDUAL = 2e-10

# Finding where a solution will be steep
# --------------------------------------

# Uniform points that are searched, and how many are kept for each cause of steepness. With fewer,
# small regions are missed or are represented by a few repeated points.
STEEP_CANDIDATES = 100_000
STEEP_POINTS = 3000
# Data are peaked if their largest departure from the median is this many times the mean. Empirical.
PEAK_TO_MEAN = 30
# Points for each thin film, and for all narrow peaks together; and the standard deviation of the
# latter in half-widths, which takes in a peak's flanks.
NARROW_FEATURE_POINTS = 1000
PEAK_SCATTER = 2
# The Metropolis walk towards steep features: the points that its starts are chosen from, and its
# steps. With fewer it does not reach the thinnest layers. Empirical.
METROPOLIS_CANDIDATES = 20_000
METROPOLIS_STEPS = 25
# A step is a span over (this + the steepness), so that it seldom leaves the domain.
METROPOLIS_DAMPING = 3
# The steepness, per span, that counts at most. A singularity would attract every point.
MAX_STEEPNESS = 3000.0

# Inverse problems
# ----------------

# How much more the equations weigh than the observations in the end, and the fraction of the budget
# over which they come to. With less weight the network fits the noise; with a quicker ramp a poor
# guess is not left behind. Empirical.
MAX_PHYSICS_WEIGHT = 1000.0
PHYSICS_RAMP_FRACTION = 0.6
# The most that this weight times the mean square residual may come to. Beside a jump in the data,
# a diffusivity was off by ten to thirty times that product, and with no limit it could collapse.
MAX_WEIGHTED_LOSS = 5e-5
# The fewest readings of one kind from which an experiment's own noise is estimated. With fewer, a
# lucky run would outweigh the others, so it shares theirs.
MIN_NOISE_READINGS = 10
# The prior on a network's weights, where only observations settle the solution. A smaller one
# gives a smoother continuation, which is more biased. Empirical.
WEIGHT_PRIOR_STD = 2.0
# The factor on a regulariser's ε in the second fit, whose distance from the first states the error.
# Nearer 1, the two share more of their bias; at 0, the error stated is that of no regularisation.
SECOND_FIT_REGULARISATION = 0.1
# The weight of an unknown function's squared second differences: at first, and at most. It starts
# high so that early, poor fits leave no wiggles. Empirical.
INITIAL_SMOOTHING = 1e3
MAX_SMOOTHING = 1e8
# Neurons of an unknown function that is a network, by its number of coordinates, and the range of
# their first slopes, per half span. Each weight adds a column to the Jacobian. The steepest neurons
# resolve about what a spline does, so that the band allows for as much detail.
COEFFICIENT_NEURONS = {1: 20, 2: 36}
COEFFICIENT_SLOPES = {1: (1.0, 6.0), 2: (1.0, 3.0)}
# The factor on its weights in the prior. With it, one smoothing lets it vary about as a spline may.
COEFFICIENT_PRIOR_SCALE = 0.05
# The least and the greatest factor by which one update changes it, since the fit is still moving.
SMOOTHING_STEP_FACTORS = (0.25, 2)
# A floor on MacKay's count of well-determined parameters, which keeps the update positive.
MIN_EFFECTIVE_PARAMETERS = 0.5

# Separable networks
# ------------------

# Points along each coordinate, by their number. A step evaluates the residual on the whole grid.
SEPARABLE_POINTS_PER_AXIS = {2: 96, 3: 32, 4: 14}
# Each factor's hidden layers, and the number of products in the sum. A solution far from separable
# needs a higher rank, and the cost on the grid grows with it. Empirical.
SEPARABLE_WIDTH = 32
SEPARABLE_DEPTH = 2
SEPARABLE_RANK = 16
# SOAP's peak rate. Empirical.
SEPARABLE_LEARNING_RATE = 3e-3
# Points over which each residual's one scale is taken, as a median.
SEPARABLE_SCALING_POINTS = 500

# Many dimensions
# ---------------

# The first layer has two neurons for each dimension, within these limits; later ones have at most
# this many. A narrower first layer would lose directions. Empirical.
HYPERCUBE_FIRST_WIDTHS = (48, 256)
HYPERCUBE_LATER_WIDTH = 48
HYPERCUBE_DEPTH = 2
# The scale of the first layer's weights, times the root of the dimensions. Empirical.
HYPERCUBE_FREQUENCY = 2
# Points in a step: inside, by whether there are HYPERCUBE_HIGH_DIMENSIONS or more, and on the
# boundary. In many dimensions every point is near the boundary, which then matters most. Empirical.
HYPERCUBE_HIGH_DIMENSIONS = 10
HYPERCUBE_INTERIOR_POINTS = {False: 128, True: 32}
HYPERCUBE_BOUNDARY_POINTS = 384
# Axes in each estimate of the Laplacian. More lower its variance; each costs a second-order jet.
HYPERCUBE_SAMPLED_AXES = 4
# SOAP's peak rate. Empirical.
HYPERCUBE_LEARNING_RATE = 3e-3

# The fraction of the work budget for the classical check on a 3D part, or by elements on a system.
# It is more than elsewhere, since even their coarsest meshes are costly, and no other check is
# sound beside a re-entrant edge, or as accurate for a force on a body.
COSTLY_CHECK_FRACTION = 0.05
