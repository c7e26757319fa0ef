"""The finite element solver: Lagrange elements in space, and an SDIRK method in time.

`scheme` is the way in. `terms`, `affine`, `dofs`, `scatter` and `assembly` turn the weak form into
a residual and its Jacobians. `linear` solves with those: by `sparse`, which factorises, or by
`krylov`, with `two_level` and `subspace`.

`steady` solves a steady problem, and `step_control` drives
`sdirk` through time. `switches`, `poles`, `degenerate`, `enthalpy`, `bands` and `growth` each deal
with one kind of nonlinearity on which a plain implicit solver fails.
"""
