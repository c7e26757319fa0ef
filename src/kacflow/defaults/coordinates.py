"""Writing a family's random functions as finite sums of modes."""

# The modes hold all but this fraction of a random function's standard deviation. A smooth family
# then needs tens of them, and what is left out is below a good surrogate's error.
MODES_RTOL = 1e-3
# A rough family would need a mode for each node. Each costs a derivative of the model.
MAX_MODES = 512
# The modes come from samples, which on a mesh take milliseconds each. The first few show how many
# modes there are. With 24 for each mode, the leading ones' sizes are right to a few percent.
FIRST_SAMPLES = 256
SAMPLES_PER_MODE = 24
MAX_SAMPLES = 8192
# Past this many nodes, there are no more samples than this, since their Gram matrix sets the time.
MANY_NODES = 1500
# The values in all the samples, which bounds the memory on a fine grid or mesh.
MAX_SAMPLED_VALUES = 2**25
