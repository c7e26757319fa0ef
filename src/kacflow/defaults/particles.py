"""Constants of the particle sampler, and of the solver and the methods built on it."""

# The sampler

# The mean weight of a batch below which its paths end. It bounds the relative bias from ending
# them, and a smaller value keeps the whole batch stepping for its last few particles.
WEIGHT_CUTOFF = 1e-5
# How many pieces of boundary one step may meet. Three meet at the corner of a box. Each one costs
# another pass over all the pieces.
MAX_CONTACTS = 3
# How far one step may carry a particle, in standard deviations. An edge counts as this much longer
# at a convex corner, so that no particle slips out there.
STEP_RADIUS_SIGMAS = 3.0
# How far behind a piece of boundary a step may start and still meet it: this fraction of the
# step's radius, plus this fraction of the domain's size. With less, a particle that a curved
# boundary left just outside escapes. With more, it meets the far side of a thin hole. Empirical.
BEHIND_RADIUS_FRACTION = 1 / 6
BEHIND_SIZE_FRACTION = 1e-4
# The cosine between two normals above which their pieces count as one, and reflect a step only
# once. It keeps the edges of a polygon that stands for a curve from acting twice. Empirical.
SAME_PIECE_COSINE = 0.5

# The bounds on the width of a lattice of normal variables, in standard deviations. They leave out
# 5e-4 and 4e-5 of the variance.
LATTICE_WIDTHS = (8.4, 9.6)
# A lattice of jumps goes as far into their tail as it takes to fall by e to this power.
JUMP_TAIL_FOLDS = 16
# At alpha = 2 a jump's variance has no density. This changes a mode's rate by under 0.1%.
MAX_LATTICE_ALPHA = 1.9999
# A shape's nearest boundary point is tabulated with so many pixels along its longest side, and for
# this fraction of that side around it. A wrong pixel only gives a tangent from a little way along.
BOUNDARY_PIXELS = 192
BOUNDARY_MARGIN = 0.1

# The `particles` solver

# Particles for each point, and steps for each path, in the first estimate. Fewer give too noisy a
# standard error or bias to refine by. Empirical.
MIN_PARTICLES = 256
MIN_STEPS = 8
# A steady problem's paths are given this many times the time that it takes to diffuse across the
# domain. It is reached only if the boundary absorbs little, and bounds the work spent then.
MAX_CROSSINGS = 400
# The mean weight that may then be left, which bounds the relative bias. More is refused.
MAX_SURVIVING_WEIGHT = 100 * WEIGHT_CUTOFF
# The work of a round of refinement, in units of the finer estimate's nominal steps. A round also
# has an estimate with half the steps, and a steady path crosses the domain several times.
TRANSIENT_WORK_FACTOR = 1.5
STEADY_WORK_FACTOR = 12
# The stated error is so many standard errors, plus so many times the change on halving the step.
# For a first-order step that change equals the bias, and the rest is a margin.
STANDARD_ERRORS = 2
BIAS_SAFETY_FACTOR = 1.5
# The step is halved only if the bias exceeds so many standard errors. Below that it may be noise.
BIAS_SIGNIFICANCE = 4
# Particles are added until so many standard errors fit in the tolerance, leaving room for bias.
TARGET_STANDARD_ERRORS = 3
# The largest factor on the particles in one round, so that a bias shows before much is spent.
MAX_PARTICLE_GROWTH = 16

# The method `mcnp`, with lattices and strides

# Points in a lattice from each node, by the number of its variables. With these a smooth function's
# mean is right to about 1e-3 of its change in a step, and a boundary leaves about 1e-2.
LATTICE_PARTICLES = {1: 16, 2: 32, 3: 128}
# So many times more on a line with a symmetry or jumps, whose nodes are few.
LINE_PARTICLE_FACTOR = 2
# On a periodic box a lattice has a point for each wave along its axis, and so many more, which
# hold the normal density itself.
SPARE_PARTICLES = 12
# The points in the lattice of a jump's variance. Their noise is under 1e-4 of its effect from
# alpha = 0.5 to 1.5, and about 1e-2 towards 0 and 2.
JUMP_VARIANCES = 64
# The error allowed to the time step, over that which regression is expected to reach, and its
# least value, below which the lattice's noise hides it. Empirical.
STEP_RTOL_FACTOR = 2
MIN_STEP_RTOL = 2e-4
# Below this relative change, one that grows as the step is halved ends the halving. Above it, the
# results are still too rough to compare.
STALL_RTOL = 0.03
# The particles' steps in the span: the fewest, the most that are affordable by the number of axes,
# and the most that are tried to keep them from blowing up. Empirical.
MIN_SPAN_STEPS = 8
AFFORDABLE_STEPS = {1: 512, 2: 64, 3: 32}
AFFORDABLE_FOURIER_STEPS = {1: 1024, 2: 256, 3: 64}
MAX_SPAN_STEPS = 4096
# The work budget above which more steps are affordable on a mesh of several axes. Not tuned.
STEP_GROWTH_SECONDS = 25
# So many times the affordable steps are taken, if fewer leave the targets too wrong.
UNAFFORDABLE_STEP_FACTOR = 4
# The time step's relative error above which the user is told of it, unless it meets its aim.
NOTABLE_STEP_RTOL = 0.01
# Steps in a stride, and the bounds on the strides in a rollout step, which come first. More strides
# make cheaper targets, whose errors add up. A rollout's own steps are strides already. Empirical.
STEPS_PER_STRIDE = 4
MIN_STRIDES = 4
MIN_ROLLOUT_STRIDES = 2
MAX_STRIDES = 8
# The share of the targets that end a rollout step, whose errors are the ones that add up, and of
# those that end a span of only one step. Empirical.
WHOLE_STEP_SHARE = 0.4
WHOLE_SPAN_SHARE = 0.03
# Trajectories under way, for each sample of a batch. More are more varied, and renewed less often.
TRAJECTORIES_PER_SAMPLE = 32
# Added to a target's encoded norm, so that a field that has all but vanished is not chased.
TARGET_NORM_FLOOR = 0.02
# Grid points in a batch by the number of axes, and the samples in that of a dense network.
STRIDE_BATCH_POINTS = {1: 2**11, 2: 2**14, 3: 2**14}
DENSE_BATCH_SIZES = {1: 128, 2: 16, 3: 16}
# The groups of a batch that have their own particles, and so their own times and parameters: where
# a group's particles cost next to nothing, and otherwise by the number of axes. Empirical.
FOURIER_GROUPS = 16
GROUPS = {1: 4, 2: 1, 3: 1}
# The power that crowds the targets' times towards the start of a rollout step. Empirical.
STRIDE_TIME_GRADING = 2.0
# The samples of the particles' pilot, by the number of axes, and where they share their particles.
PILOT_SAMPLES = {1: 16, 2: 4, 3: 2}
PILOT_GROUP_SIZE = 16
# SOAP's peak learning rate, and that of a reduced network. Empirical.
STRIDE_LEARNING_RATE = 5e-3
STRIDE_LEARNING_RATES = {"reduced": 3e-3}
# The samples that are marched for a reduced network's basis, with steps so many times longer. A
# basis must hold the solutions' shapes, and need not have their sizes right. Empirical.
BASIS_SAMPLES = {1: 512, 2: 192, 3: 96}
BASIS_STEP_RATIO = 4
# On a mesh of several axes, marched samples are the targets too. They get this fraction of the
# budget, at so many nominal particles a second, and are at most so many batches. Empirical.
MARCH_FRACTION = 0.4
READS_PER_SECOND = 6e6
MAX_MARCHED_BATCHES = 128
# The relative error above which a basis's long steps are halved, as a stiff equation needs.
BASIS_RTOL = 0.5

# Algorithm 1, of `mcnp` and `pino`

# Particles from each grid point, by the number of axes. The target's noise falls as their square
# root, and a larger grid both averages more of it away and costs more. Empirical.
MCNP_PARTICLES = {1: 64, 2: 16, 3: 8}
# Points along an axis of the upsampled grid, by the number of axes. Reading the nearest point
# moves a particle by up to half a cell, and a finer grid costs time and memory. Empirical.
MCNP_UPSAMPLED_POINTS = {1: 2048, 2: 256, 3: 64}
# Time steps in a sub-interval, and in each rollout step that regression would take, whichever
# gives more. Longer steps have more bias, and shorter ones a weaker signal in the noise. Empirical.
STEPS_PER_INTERVAL = 25
STEPS_PER_ROLLOUT_STEP = 4
# Regression's rollout steps in one sub-interval, which has its own network. Empirical.
ROLLOUT_COARSENING = 8
# The power that crowds training times towards a sub-interval's start, where solutions change
# fastest. At 1 they are uniform. Empirical.
TIME_GRADING = 1.5
# The share of those times that are the sub-interval's very end. Empirical.
INTERVAL_END_SHARE = 0.1
# Grid points in one batch, and the bounds on its samples. A larger batch has less noise and takes
# fewer steps in the same time. Empirical.
BATCH_POINTS = 2**11
MIN_BATCH_SIZE = 2
MAX_BATCH_SIZE = 32
# The bound on a scaled field that one sub-interval hands to the next, which keeps an untrained
# chain of networks finite. Scaled fields are of order one.
MAX_SCALED_VALUE = 100
# SOAP's peak learning rate. Empirical.
LEARNING_RATE = 3e-3
