"""The budget, the training loop and the optimisers."""

# The seconds that `train` takes if no budget is given.
SECONDS = 60.0
# The same for each experiment of a joint fit, where that is more. Each has a network to train.
SECONDS_PER_EXPERIMENT = 15.0
# Seconds of a budget that go to imports and compiling, and so are not planned for. Empirical.
START_UP_SECONDS = 6.0
# The least work budget, in nominal seconds, under a budget of steps. With less, a run of a few
# steps would plan for hardly any data.
MIN_WORK_BUDGET = 10.0

# Validations in a run. More stop closer to a tolerance, and take time from training.
NUM_VALIDATIONS = 25
# A later model replaces the best one unless its error exceeds the least so far by this factor.
# A few validation samples cannot rank models that are closer than that. Empirical.
BEST_ERROR_MARGIN = 1.25

# The steps over which the learning rate rises from zero, while the second moments are still noisy.
WARM_UP_STEPS = 30
# The fraction of the budget after which it falls linearly to zero. Empirical.
PLATEAU_FRACTION = 0.2
# The longest window, in steps, of the weights' moving average. Longer removes more noise, and lags
# further behind. Early in training the window is about 1/AVERAGING_RAMP of the steps so far.
AVERAGED_STEPS = 50
AVERAGING_RAMP = 20

# SOAP's decay rates for each step: of the mean, and of the mean square and the Kronecker factors.
SOAP_MOMENTUM = 0.95
SOAP_DECAY = 0.99
# The steps between its eigendecompositions, which are costly; with more, the bases go stale. The
# period doubles after SOAP_SETTLING_PERIODS of them. Empirical.
SOAP_REFRESH_PERIOD = 32
SOAP_SETTLING_PERIODS = 8
# Further steps at which they are made, since the bases start as the identity. Empirical.
SOAP_EARLY_REFRESHES = (4, 12)

# Levenberg-Marquardt's first damping, beside JᵀJ for residuals of order one. It soon adapts.
INITIAL_DAMPING = 1e-2
# Its factor after a rejected step, and its divisors after a step that is accepted at the first
# attempt or at a later one. Faster changes waste factorisations; slower ones waste steps.
# Empirical.
DAMPING_INCREASE = 3
DAMPING_DECREASE = 2.5
DAMPING_DECREASE_AFTER_RETRY = 1.3
# Attempts with one Jacobian, each of which costs a factorisation.
MAX_DAMPING_ATTEMPTS = 8
# The finite difference for the geodesic acceleration, as a fraction of the step. Smaller amplifies
# rounding; larger measures more than the second derivative.
GEODESIC_DIFFERENCE_STEP = 0.1
# A step is rejected if its second-order term exceeds this fraction of its first-order term, since
# the expansion then cannot be trusted.
MAX_ACCELERATION_RATIO = 0.75

# Steps on one set of collocation points, for Levenberg-Marquardt and for the other minimisers.
# With more, the network fits those points and not the rest; resampling takes time. Empirical.
LEVENBERG_MARQUARDT_RESAMPLE_PERIOD = 8
FIRST_ORDER_RESAMPLE_PERIOD = 200
# The most halvings in a backtracking line search, after which the optimiser's state is reset.
MAX_HALVINGS = 20
# The pairs of differences that L-BFGS keeps. A step's cost is proportional to them.
LBFGS_MEMORY = 50
# For one solution: the learning rate of Adam and SOAP; and that of SGD, with its momentum and the
# norm to which it clips gradients. Larger rates diverge sooner. Empirical.
ADAPTIVE_LEARNING_RATE = 5e-3
SGD_LEARNING_RATE = 1e-2
SGD_MOMENTUM = 0.9
SGD_MAX_GRADIENT_NORM = 1.0

# The point of the schedule, from 0 to 1, at which more training of a finished run starts. Earlier,
# the high learning rate undoes what was learnt; later, little more is.
WARM_RESTART_PROGRESS = 0.5
# How many steps along a gradient cost as much as one of Levenberg-Marquardt.
GRADIENT_STEPS_PER_LM_STEP = 10
