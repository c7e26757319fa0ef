"""Exported files."""

# Those of ONNX 1.13. It is the first opset in which a scatter can take a maximum.
ONNX_IR_VERSION, ONNX_OPSET = 8, 18

# Where a row needs an array of more entries than this, the file loops over parts of its batch, so
# that memory does not grow with the batch. A smaller model has no such loop, which more tools read.
SMALL_ROW = 2**11
# The entries of the largest array of such a part, which then stays in the cache.
PASS_ENTRIES = 2**19
# ONNX Runtime takes about a microsecond to start an operation. So a model of many small ones takes
# more rows, until the mean operation has this many entries, or the largest array has that many.
STEP_ENTRIES, MAX_PASS_ENTRIES = 2**13, 2**23
# The most entries that an array may get when a loop's passes are computed at once.
MAX_STACKED_ENTRIES = 2**19

ROOM_FOR_METADATA = 2**27  # bytes
