"""The tuned constants of the finite element solver. The values are empirical unless stated.

A field's "variation" is how much it varies over the domain.
"""

# Newton's method

# The largest correction, over the field's variation, at which an iteration has converged. It must
# stay far below the discretisation error; a smaller one only costs iterations.
NEWTON_RTOL = 1e-9
# On a large mesh, where iterations are dear, it rises to this fraction of the error that is allowed
# in a time step, but no higher than the second value.
LARGE_NEWTON_FRACTION = 1e-3
MAX_LARGE_NEWTON_RTOL = 1e-6
# The first, for a steady problem with kinks, where convergence is no longer quadratic.
NONSMOOTH_NEWTON_RTOL = 1e-8
# A correction below this fraction of the variation is taken undamped, since rounding would then
# decide whether the next one is smaller.
UNDAMPED_CORRECTION = 1e-7
# The fraction of a field's magnitude that is added to its variation, so that a flat field has a
# scale. With less, rounding counts as error; with more, a small signal on a large offset is lost.
FLAT_FIELD_FRACTION = 1e-4
# Iterations in one stage of a time step. With fewer, steps are rejected that would have converged;
# with more, time goes on steps that should be shortened.
MAX_STAGE_ITERATIONS = 14
# The same where the equations have kinks, and each iteration may be cut short by a line search.
MAX_NONSMOOTH_STAGE_ITERATIONS = 56
# Iterations for a steady state, and for the second attempt with a line search. With fewer, a
# problem is said to have no steady state too soon; with more, that answer comes late.
MAX_STEADY_ITERATIONS = 100
MAX_NONSMOOTH_STEADY_ITERATIONS = 300
# Halvings of one steady correction, which shrink it by up to 1e-9.
MAX_HALVINGS = 30
# The Jacobian is factorised anew when a correction is more than this fraction of the last one.
# A smaller value costs factorisations, and a larger one iterations.
REFACTORISE_CONTRACTION = 0.1
# A system, or a large mesh, keeps a steady Jacobian once a correction is below this fraction of
# the variation. With a larger one, the test for a singular problem would use a poor Jacobian.
KEPT_JACOBIAN_CORRECTION = 1e-2
# Residual evaluations in one line search, after which the last trial is taken.
MAX_LINE_SEARCH_STEPS = 12
# A line search ends when the residual's component along the correction, over its first value,
# lies in this range. A narrower range costs evaluations, and a wider one lets iterations cycle.
LINE_SEARCH_ACCEPTANCE = (-0.3, 0.5)
# Each trial lies between these fractions of the bracket, so that regula falsi cannot stall.
LINE_SEARCH_SAFEGUARD = (0.15, 0.85)

# Steady states

# The uniform values that are tried as a first guess or an upper bound, in the field's own units.
# A solution far outside this range may not be found.
GUESS_RANGE = (1e-6, 1e9)
# The prescribed values are spread inwards for a first guess, unless they grow by more than this.
MAX_SPREAD_GROWTH = 1.5
# A state counts as unstable if its response to a positive load dips below minus this fraction of
# its peak. With less, an undershoot starts a needless second solve.
UNSTABLE_RESPONSE_FRACTION = 0.1

# Coupled systems

# What rounding leaves in a field, over the size of the other fields' terms in its equation. With
# less, Newton's method chases the noise in a field that is rightly zero.
COUPLED_ROUNDING = 1e-12
# Newton's iterations, and the halvings of one correction, after which continuation takes a shorter
# step instead. More let it wander to another branch.
MAX_CONTINUATION_ITERATIONS = 12
MAX_CONTINUATION_HALVINGS = 2
# The correction at which a state on the way is good enough to step from.
CONTINUATION_RTOL = 1e-2
# The factors on a step in the weight of the nonlinear terms, after a failure and after a success.
CONTINUATION_SHRINK = 0.25
CONTINUATION_GROWTH = 3
# Continuation has met a fold once its step is below this fraction of the weight. It also gives up
# after so many factorisations; a cavity at Rayleigh 1e6 takes about 40.
MIN_CONTINUATION_STEP = 1e-2
MAX_CONTINUATION_FACTORISATIONS = 150
# The implicit steps that make initial values consistent, as fractions of the span of time. The
# first must change nothing that is continuous. The second gives a multiplier, whose rounding grows
# as the step shrinks.
PROJECTION_STEP = 1e-10
MULTIPLIER_STEP = 1e-7
# The degrees between two normals past which a wall has a corner, and slip holds on both sides.
TIE_CORNER_ANGLE = 30
# The mean of a shape function over a facet below which it counts as zero, as at a quadratic
# triangle's corner. The least true one, up to order 4, is 1/45.
MIN_NODE_SHARE = 1e-2
# The net flow into a closed domain, over the gross flow, that is put down to quadrature.
NET_INFLOW_RTOL = 1e-3
# The points at which a system is tested for negative stiffness. Each needs a few eigenvalues.
MAX_SYMBOL_POINTS = 500

# Step control

# The factor on the step that the error estimate suggests. Nearer 1, more steps are rejected.
STEP_SAFETY = 0.8
# The range of factors by which a step grows. A new length needs a new factorisation, so a smaller
# gain is not taken; a larger one outruns the error estimate.
MIN_STEP_GROWTH = 1.25
MAX_STEP_GROWTH = 4
# The range of factors by which a rejected step shrinks.
STEP_SHRINK_RANGE = (0.1, 0.7)
# The error ratio given to a step on which Newton's method fails, or which passes a pole or skips
# a band. At fourth order, 16 halves the step before the safety factor.
FAILED_STEP_RATIO = 16.0
# The error ratio given to a step that overflows. It shrinks the step as far as is allowed.
OVERFLOW_STEP_RATIO = 1e4
# The shortest step, over the time itself. A solution that needs shorter steps has blown up. It is
# a few hundred rounding errors of the time, so it cannot be much smaller.
MIN_RELATIVE_STEP = 1e-13
# The fraction of the points that must cross a switch in one step for the rates to count as
# jumping. With less, a moving front forces short steps; with more, a jump is stepped over.
SWITCH_FRACTION = 0.1
# A change in the Dirichlet values above this fraction of the variation, within the first step
# below, is a jump.
DIRICHLET_JUMP_RTOL = 1e-6
# The first step over such a jump, as a fraction of the segment. Its error is not controlled, so it
# must be very short. Each further one is `JUMP_STEP_GROWTH` times as long.
JUMP_STEP_FRACTION = 1e-9
JUMP_STEP_GROWTH = 4
MAX_JUMP_STEPS = 8
# The error that a step may have in a hidden rate. It jumps where a wave has a kink, so it cannot be
# held as the fields are. But a fast wave that a long step would damp away shows only in the rate.
HIDDEN_STEP_RTOL = 1e-2
# The fraction of the span of time over which a difference gives the speed of a driven wall.
WALL_SPEED_STEP = 1e-8

# Growth of perturbations. Each is a growth rate over the largest that the step allows.

# Given to a growth that the resolvent test clears, so that the next step may be longer.
SAFE_GROWTH_RATIO = 0.4
# Given to a boundary feedback that fails that test. It must exceed 1, to reject the step.
UNSAFE_GROWTH_RATIO = 2
# The rate at which the resolvent is tested. A smaller one clears fewer steps.
RESOLVENT_GROWTH_RATIO = 0.5
# Eigenvalues are computed only where Gershgorin's bound exceeds this. Smaller is slower.
GERSHGORIN_GROWTH_RATIO = 0.3

# Degenerate coefficients and poles

# The largest root mean square of a coefficient's negative part, over that of the coefficient,
# that is put down to undershoot: in the projected initial value, and later. With less, sound
# problems with fronts are refused; with more, a negative diffusivity is clipped in silence.
MAX_INITIAL_UNDERSHOOT = 0.1
MAX_UNDERSHOOT = 0.01
# A coefficient whose minimum is below this fraction of its maximum is degenerate, and a failure
# of Newton's method then switches the line search on.
DEGENERATE_FRACTION = 1e-3
# A divisor starts on one side of zero if it reaches less than this fraction as far on the other.
# It is more than the projection of a jump overshoots by. With less, such a pole goes unguarded.
POLE_UNDERSHOOT = 0.4
# The smallest magnitude of a guarded divisor, over its magnitude at the start or where the fields
# are zero. A larger one refuses solutions that come close to the pole.
MIN_DIVISOR_RATIO = 1e-6

# Narrow bands of a field's values

# How many times more points may cross a band in one step than lie in it. With less, a moving
# front forces short steps; with more, a step may skip the band.
MAX_CROSSING_RATIO = 8
# Where a smooth peak or step is cut into pieces for quadrature, in widths from its middle.
PEAK_OFFSETS = (1.0, 2.2, 3.6, 6.0)
# A table's knots are thinned to at most this many breakpoints. Each costs a piece of quadrature.
MAX_KNOTS = 64
# Gauss points for the change in an enthalpy over a step, and for each piece between breakpoints.
# Halving a step does not shorten the pieces, so their rule must be all but exact.
ENTHALPY_POINTS = 3
PIECEWISE_ENTHALPY_POINTS = 8

# The stated error

# The factor from the change on a finer mesh to the stated error. At a corner, or at a jump that
# the cells cannot follow, the error may fall only like h.
SAFETY_FACTOR = 2.0
# The most snapshots that are checked for negative coefficients and unresolved bands. Each costs
# an evaluation at every quadrature point.
MAX_CHECKED_SNAPSHOTS = 16

# Assembly

# The most terms into which a product is multiplied out. Each may become a matrix to keep.
MAX_AFFINE_TERMS = 256
# The most conditions on position by which a function of them is split into cases. The cases may
# double with each.
MAX_AFFINE_CASES = 8
# The levels whose matrices are kept, and the most unknowns that they may have between them. An
# unknown takes up to 2 kB.
MAX_KEPT_LEVELS = 6
MAX_KEPT_UNKNOWNS = 600_000

# Linear algebra

# The half-bandwidth past which a general sparse factorisation is quicker than a banded one.
MAX_BANDWIDTH = 170
# The largest residual of a trial solve, over its right-hand side, at which a symmetric matrix
# needs no pivoting. A definite one leaves about 1e-15.
MAX_CHOLESKY_RESIDUAL = 1e-11
# The entries of a matrix past which NGSolve's own threads gain more than starting them costs.
MIN_THREADED_ENTRIES = 10**6
# The entries of a matrix past which its factors are freed after use, and not kept for the next.
MAX_SPARE_ENTRIES = 10**7

# Large meshes in 3D

# The unknowns up to which a mesh is small, and each matrix is simply factorised.
MAX_SMALL_UNKNOWNS = 4096
# The most entries in a matrix. With its copies and its preconditioner, it then takes under 8 GiB.
MAX_MATRIX_ENTRIES = 82_000_000
# The most entries in a factor, which take 8 bytes each; and the entries of a matrix past which its
# factor is taken to have more.
MAX_FILL = 2 * 10**8
MAX_FACTORISED_ENTRIES = 3 * 10**7
# The unknowns of order 1 past which a solve starts by iterating. To estimate the finer level's
# factors, the coarse level is factorised once more, and that is then too dear.
MAX_ESTIMATED_CORNERS = 12_000
# The same past which only the coarse matrix's symmetric part is factorised, since LU would not fit.
MAX_UNSYMMETRIC_CORNERS = 50_000
# The relative residuals at which an iteration stops. A steady linear problem gets one solve, so
# its residual must leave no visible error. A linear stage solves for its own increment only.
# Newton's method corrects what is left. The response to a load is compared only roughly, but must
# not miss a resonant mode that the load barely excites.
LINEAR_RTOL = 1e-9
STAGE_RTOL = 1e-7
NEWTON_STEP_RTOL = 1e-3
NEWTON_STAGE_RTOL = 1e-2
RESPONSE_RTOL = 1e-5
# The residual that rounding leaves, over the solution, with the matrix's diagonal scaled to 1.
RESIDUAL_ROUNDING = 1e-14
# An iteration aims at this fraction of the tolerance, so that the true residual meets it too. If
# that does not, it starts again from there, up to so many times.
KRYLOV_MARGIN = 0.8
MAX_KRYLOV_ROUNDS = 6
# The steps after which an iteration has failed: with an earlier matrix's factors, with two levels
# where factorising is possible, and where it is not. Two levels usually take 15 to 40.
MAX_REUSED_FACTOR_STEPS = 30
MAX_STEPS_IF_FACTORS_FIT = 150
MAX_STEPS = 600
# An earlier matrix's preconditioner is kept while the ratios of the diagonals are within this
# factor of each other. The iterations grow with its square root.
MAX_DIAGONAL_RATIO = 2.0
# The smoother's blocks join unknowns whose entry is above this fraction of the diagonal. Where a
# block would pass the size, the fraction grows by the factor. Smaller blocks cost iterations on
# flat cells, and larger ones memory.
STRONG_COUPLING = 0.2
STRONG_COUPLING_GROWTH = 1.1
MAX_BLOCK_SIZE = 160
# Smaller blocks are joined up to about this size, so that a sweep reads memory in order.
MIN_BLOCK_SIZE = 16
# The rows whose couplings are measured at once.
COUPLING_CHUNK_ROWS = 2**15
# The most earlier solutions that a guess is projected on, and the most values in them all.
MAX_RECYCLED_SOLUTIONS = 128
MAX_RECYCLED_VALUES = 2**25
# A guess is dropped if its residual is so many times that of zero. One that is better in energy
# may well have a larger residual.
MAX_GUESS_RESIDUAL = 100
# Nanoseconds, which choose between factorising and iterating. For each entry of a Cholesky factor:
# to make it, fixed and for each entry of the mean column; and to solve with it.
CHOLESKY_NS = 25
CHOLESKY_NS_PER_COLUMN = 0.06
SUBSTITUTION_NS = 2.7
# LU's time and memory, over those of Cholesky's method.
LU_FACTOR = 3
# The time with ordering the unknowns, over that with an ordering that is reused.
ORDERING_FACTOR = 3
# A step with two levels, for each entry of the matrix; and a steady solve's steps, with the set-up
# and the response to a load.
CYCLE_NS = 6.5
TYPICAL_CYCLES = 30

# Batches

# Nodes times samples in one batch, along one axis and along more. Larger batches spread Python's
# overhead, and need more memory.
BATCH_NODES_1D = 2**14
BATCH_NODES = 2**13
# Nodes times samples whose coefficients are checked at once. Each has up to 100 quadrature points.
CHECKED_NODES = 2**17
# The samples of a batch share their time steps, so the hardest one slows the rest.
MAX_BATCH_SIZE = 32
# On a large mesh, a steady linear problem's samples are solved in turn, and each builds on those
# before it. More gain more from that, and spread less evenly over the cores.
LARGE_BATCH_SIZE = 8
# Nodes times the square of the fields, past which one solve runs at a time. It then takes 1 GB.
MAX_CONCURRENT_UNKNOWNS = 300_000
# Training samples that share their scalar inputs, and so one factorisation: for at most
# `FEW_SCALAR_INPUTS` of those, and for more. Larger groups cover the scalars' range more thinly.
FEW_SCALAR_INPUTS = 2
GROUP_SIZE_FEW_SCALARS = 8
GROUP_SIZE_MANY_SCALARS = 4

# The cost model, in one CPU's nominal time. It chooses solvers and resolutions, and decides
# whether a budget is refused. It is counted and not timed, so that runs are reproducible.

# In 1D these match the clock. In 2D they are two to five times what is measured, and training's
# shares of its budget are tuned to that.

# Nanoseconds for each unknown in one solve: fixed, for each diagonal of the band, and for
# assembling a nonlinear residual (times the square of the number of axes).
SOLVE_NS = 45
SOLVE_NS_PER_DIAGONAL = 0.8
NONLINEAR_ASSEMBLY_NS = 25
# Nanoseconds for each unknown in one factorisation: times the square of the number of axes, and
# times the square of the bandwidth.
JACOBIAN_ASSEMBLY_NS = 100
FACTORISE_NS = 0.1
# A steady solve's set-up, in factorisations.
STEADY_FACTORISATIONS = 3
# For a nonlinear problem: iterations for a steady state, iterations in a stage, and
# factorisations in a segment.
TYPICAL_STEADY_ITERATIONS = 8
TYPICAL_STAGE_ITERATIONS = 3
TYPICAL_FACTORISATIONS = 4
# The first of those for a coupled system, which starts from a coarser level or a nearby input.
TYPICAL_WARM_ITERATIONS = 3
# In 3D, the entries in a row of the matrix, on tetrahedra of each order.
TETRAHEDRON_ROW_ENTRIES = (13, 25, 43, 68)
# The entries in the Cholesky factor of order 1, over the corners to the power 4/3. A part is
# usually thinner than a box.
BOX_FILL = 22
PART_FILL = 6
# Nanoseconds for each entry of the matrix: to factorise it or to make its preconditioner, and to
# solve with it.
PREPARE_NS = 70
SOLID_SOLVE_NS = 65
# The same for the rest of a steady solve, and for each stage of a time step; and the solves that a
# history takes before projection takes over. They go by whether the equations are linear, and
# whether some term needs quadrature in the cells.
STEADY_EXTRA_NS = {(True, False): 0, (True, True): 40, (False, False): 85, (False, True): 220}
STAGE_NS = {(True, False): 3.5, (True, True): 20, (False, False): 12, (False, True): 12}
UNPROJECTED_SOLVES = {(True, False): 7, (True, True): 7, (False, False): 22, (False, True): 50}
# What a linear stage adds under a load that moves, where projection never takes over.
MOVING_STAGE_NS = 22
# Those figures' factor at order 1, whose rows are short beside the work of each cell.
FIRST_ORDER_FACTOR = 2
# Each entry costs twice as much in a matrix with this many, and up to the factor in a larger one.
# It has outgrown the caches, takes more iterations, and is assembled for one solve alone.
CACHED_ENTRIES = 2 * 10**7
MAX_UNCACHED_FACTOR = 5
# Nanoseconds for each corner in a nonlinear steady solve, and in a stage that is nonlinear in the
# cells. Their quadrature follows the cells.
NEWTON_CORNER_NS = 25_000
STAGE_CORNER_NS = 3500
# Seconds of Python in each step of a whole batch.
LINEAR_STEP_OVERHEAD = 3e-4
NONLINEAR_STEP_OVERHEAD = 3e-3
# Work is counted in steps of a smooth nonlinear problem, which take so many residuals. In 3D
# they take fewer, since each stage is predicted and the tolerance is looser.
RESIDUALS_PER_STEP = {1: 24, 2: 24, 3: 12}
# The cost of a factorisation, and of a residual with an enthalpy, in plain residuals.
RESIDUALS_PER_FACTORISATION = 3
ENTHALPY_RESIDUAL_COST = 3
