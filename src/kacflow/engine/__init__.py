"""The adapter to NGSolve and Netgen: CAD, meshing, refinement and sparse linear solvers.

No other package imports them, and this one does so only inside `load`. It takes and returns plain
arrays, so opening a run and predicting need neither.
"""
