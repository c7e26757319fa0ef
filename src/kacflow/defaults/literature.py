"""The tuned constants of the methods that reproduce a paper. The values are all empirical."""

# Dirichlet penalties, for a condition that is not built into the trial function. Each is the
# boundary's conductance over the interior's, conductivity / length scale.

# Deep Ritz, in equal parts of the budget. The boundary value is off by about the inverse of the
# penalty, and a large one from the start makes the first steps ill-conditioned.
RITZ_DIRICHLET_PENALTIES = (1e2, 1e3, 1e4, 1e4, 1e4)
# Galerkin networks, with the same trade. It is fixed, since all the networks share one energy.
GALERKIN_DIRICHLET_PENALTY = 3e3
# The variational and adversarial methods. Their test functions vanish on a Dirichlet boundary, so
# any penalty is consistent, and this one only balances the boundary against the interior.
DUAL_NORM_DIRICHLET_PENALTY = 30.0

# Networks' sizes, as fractions of a PINN's weights at the same budget. A larger network can be
# more accurate, and gets fewer steps.

RITZ_WEIGHT_FRACTION = 0.4
VARIATIONAL_WEIGHT_FRACTION = 0.5
ADVERSARIAL_WEIGHT_FRACTION = 0.35
# For each network of the basis.
GALERKIN_WEIGHT_FRACTION = 0.35
# For all the subdomains together.
XPINN_WEIGHT_FRACTION = 1.2

# Nominal seconds for one step, which turn a count of steps into a work budget.

SOLUTION_STEP_SECONDS = 0.1
TWO_STEP_STEP_SECONDS = 0.01

# Quadrature for the weak methods

# Quadrature points for each weight, by the number of axes. With fewer, the network misbehaves
# between the points; more make each step slower.
POINTS_PER_WEIGHT = {1: 8, 2: 12, 3: 20}
# Roughly how many quadrature points a mesh has for each node, by the number of axes.
POINTS_PER_NODE = {1: 1.5, 2: 3.0, 3: 2.8}
# The relative node counts of the meshes that are used in turn. Their points must differ.
MESH_FACTORS = (1.0, 1.3, 1.7)
# Steps on each mesh. With more, the network learns that mesh's points.
STEPS_PER_MESH = 3
# Nodes along an axis go with its length over the geometric mean of the lengths, within this
# range, so that a thin domain keeps some nodes across it.
ASPECT_RANGE = (0.4, 2.5)

# Energy minimisation

# The constant under the root that turns the energy's remainder into a square, as a multiple of
# that remainder. With less the root curves, and can turn imaginary; with more, digits are lost.
ROOT_OFFSET = 1e3
# Gauss points for the integral of a nonlinear sink over the field. Six are exact to degree 11.
POTENTIAL_POINTS = 6

# hp-VPINN

# The degree of the test polynomials, unless `training.degree` is set or there are three axes.
VARIATIONAL_DEGREE = 3
# Test functions for each quadrature point. With fewer, more of the residual goes unseen.
TESTS_PER_POINT = 0.25
# The ratio of node counts from each test mesh to the next, so that their points differ.
TEST_MESH_RATIO = 1.3
# The most test functions. Their Gram matrix is dense, and is factorised.
MAX_TESTS = 6000

# Weak adversarial networks

# The adversary's neurons for each weight of the solution. Below 1 they cannot fix the weights.
ADVERSARY_NEURONS_PER_WEIGHT = 1.5
# The first ascent step, over a hidden weight's typical size. It falls to zero with progress.
ASCENT_RATE = 0.02
# Eigenvalues of the test functions' Gram matrix below this fraction of the largest are dropped.
# With less, whitening amplifies rounding; with more, fewer test functions remain.
GRAM_EIGENVALUE_RTOL = 1e-11
# A neuron's steepness is the number of neurons along an axis over this, up to the maximum. Flatter
# neurons are nearly dependent, and steeper ones fall between the quadrature points.
NEURONS_PER_STEEPNESS = 2.5
MAX_NEURON_STEEPNESS = 20
# The weight of the trial function's extra features in a neuron's direction, against an axis's.
EXTRA_FEATURE_WEIGHT = 0.3

# Galerkin networks

# The networks, with the last that only estimates the error: along one axis, and along more. With
# more networks, each gets fewer steps.
GALERKIN_NETWORKS_1D = 4
GALERKIN_NETWORKS = 3
# How much shorter the last network's training is than each other's, as a fraction of that.
ESTIMATOR_TIME_SAVING = 0.4
# The ratio of each network's first frequencies to the last's, since the error grows rougher.
FREQUENCY_GROWTH = 1.6
# Ridges, as fractions of a Gram matrix's trace. The first keeps a new network's last layer small,
# though its neurons are nearly dependent. The second only keeps the Galerkin system regular.
LAST_LAYER_RIDGE = 1e-5
GALERKIN_RIDGE = 1e-13

# XPINN

# The most subdomains. They divide the weights among them.
MAX_SUBDOMAINS = 8
# Random points that find which subdomains exist. One that holds none of them gets no network.
SUBDOMAIN_SEARCH_POINTS = 50_000

# Physics-informed DeepONet

# The weights of the norms of the relative misfits, beside that of the residual's local means: at
# the start, on each piece of boundary, and against the user's own solutions.
INITIAL_PENALTY = 1.5
BOUNDARY_PENALTY = 1.5
DATA_PENALTY = 1.5
# Inputs in a step, and the points for all of them: inside, at the initial time, and on each piece
# of boundary. Fewer give a noisier gradient.
PHYSICS_INFORMED_BATCH_SIZE = 96
INTERIOR_POINTS = 256
INITIAL_POINTS = 96
BOUNDARY_POINTS = 32
# The sets of points in space, and how many steps' points each holds. With fewer in all, the trunk
# could bend between them. Each set takes an interpolation, and its size takes memory.
POINT_SETS = 32
STEPS_PER_POINT_SET = 2
# Times are uniform numbers to this power, which resolves a fast initial transient.
TIME_EXPONENT = 2.0
# Radians across a span for the long wave by whose effect a residual is divided.
LONG_WAVENUMBER = 3.0
# That effect is raised by this fraction of its mean, since it vanishes where a coefficient does.
RESPONSE_FLOOR = 0.1
# The radius of the residual's local means, as a fraction of each span; and the weight of the norm
# of the residual itself, which holds down the short waves that those means miss.
LOCAL_MEAN_RADIUS = 0.1
POINTWISE_WEIGHT = 0.1
# SOAP's peak rate.
PHYSICS_INFORMED_LEARNING_RATE = 1e-2

# Two-step DeepONet

# The fraction of the budget that trains the trunk. The branch gets the rest.
TRUNK_FRACTION = 0.5
# The peak learning rate of both steps.
TWO_STEP_LEARNING_RATE = 2e-3
# Solutions in each step, and points in space and time for the trunk's. The points must far
# outnumber the trunk's functions, or the least-squares fit is exact and teaches nothing.
TWO_STEP_BATCH_SIZE = 64
TRUNK_POINTS = 768
# The ridge of that fit, as a fraction of the Gram matrix's trace. It is solved in float32.
TRUNK_RIDGE = 1e-6
# Singular values of the trunk below this fraction of the largest are dropped. With less,
# orthonormalising amplifies the rounding of float32.
TRUNK_RANK_RTOL = 1e-5
