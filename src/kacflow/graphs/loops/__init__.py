"""Writing a graph as plain loops over flat arrays, in C or in JavaScript."""

from kacflow.graphs.loops.dialects import C, JavaScript
from kacflow.graphs.loops.program import Program, write_loops

__all__ = ["C", "JavaScript", "Program", "write_loops"]
