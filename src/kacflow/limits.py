"""Sizes past which input is refused. docs/problem-file.md lists them for users."""

# Files and memory.
PROBLEM_FILE_BYTES = 2**20
ARRAY_BYTES = 2**30  # of an array that is read whole
STREAMED_BYTES = 2**34  # of an array that is read in parts
TABLE_FILE_BYTES = 2**27
WORKBOOK_BYTES = 2**28  # unpacked
MESH_FILE_BYTES = 2**28  # 700,000 tetrahedra of order 2 take half of it as text
OUTPUT_BYTES = 2**32  # of a result that is held in memory
JACOBIAN_BYTES = 2**31
SOLVE_BYTES = 2**28
RUN_FILE_BYTES = 2**30

# Problems and their expressions.
FIELDS = 8
PARAMETERS = 200
EXPRESSION_CHARACTERS = 2000
EXPRESSION_NESTING = 40
EXPRESSION_NODES = 3000
DERIVATIVE_ORDER = 6

# Grids, meshes and shapes.
AXIS_POINTS = 2**14
TRAINING_GRID_POINTS = 2**18
GRID_POINTS = 2**22
ELEMENT_NODES = {1: 2**15 + 1, 2: 300_000, 3: 1_200_000}  # by the number of axes
EDGES = 2000
HOLES = 100

# Times.
TIMES = 10_000
HISTORY_SAMPLES = 200_000
HORIZONS = 1000  # the latest time that may be asked for, in spans of the problem's time

# Tables.
TABLE_COLUMNS = 10_000
TABLE_LINE_CHARACTERS = 2**20
TABLE_ROWS = 2**20
TABLE_CELLS = 2**22
TABULATED_VALUES = 2**20

# Counts of other things.
OBSERVATIONS = 20_000
JOINT_OBSERVATIONS = 100_000  # of all the experiments together
UNKNOWNS = 20
EXPERIMENTS = 20
EXPERIMENT_NAME = 40  # characters
OUTPUTS = 20
INPUTS = 10**6  # samples in one file or request
ARRAYS = 1000  # in one file
VTK_FILES = 10_000
DIMENSIONS = 256  # of a hypercube
CONSTRUCTED_WEIGHTS = 2e7  # nonzero weights in a network of `kacflow.constructive`

# Parts that are meshed from solids or from a CAD file.
SOLIDS = 40  # names under domain.solids
SOLID_COPIES = 500  # with every repeat, and with the holes
CAD_FACES = 5000
MESHED_CELLS = 300_000
MESHING_SECONDS = 180

# A model that its report evaluates. Past either, the page has no sliders.
PAGE_MODEL_BYTES = 10**7  # of its source and tables in the page, which can then still be emailed
PAGE_MODEL_OPERATIONS = 2e9  # loads and arithmetic for one answer: about a second in a browser
