"""The method `reduced-basis`: a few solves give a basis, and the equations are projected on it.

`snapshots` or `trajectories` makes a basis with more vectors than are needed, and `full_order`
projects the equations on it. That small system then answers hundreds of inputs, from which
`truncation` takes the fewest modes that will do.
"""
