"""The method `paths`, which learns a solution in many dimensions with no solver.

`features` finds the functions of position that the solution depends on. `ansatz` builds the
initial and boundary values into the network, through `smoothing` where they have kinks.
`initialise` scales it, and `method` trains it on `loss`.
"""
