"""The tuned constants, by the part of kacflow that uses them. Each has its reason beside it.

A constant belongs here if another value would also be right, and would change the accuracy, the
speed or the stated error. `benchmarks/constants.py` measures some of the special cases. Sizes that
are refused are in `kacflow.limits`. The coefficients of a formula, rounding tolerances and chunk
sizes stay beside their code.
"""
