"""The finite element solver: quadratic elements in space, and an SDIRK method in time.

`scheme` is the way in. `terms`, `dofs` and `assembly` turn the weak form into a residual and its
Jacobians, which `sparse` factorises. `steady` solves a steady problem, and `step_control` drives
`sdirk` through time. `switches`, `poles`, `degenerate`, `enthalpy`, `bands` and `growth` each deal
with one kind of nonlinearity on which a plain implicit solver fails.
"""
