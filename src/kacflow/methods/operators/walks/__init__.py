"""The particles' side of `mcnp`: one step of a field on its grid or mesh, and a family's survey.

`processes` reads what moves each field. `fourier` and `confined` take the mean over the particles,
and `step` makes a time step of that. `survey` walks a few samples, in place of solving them.
"""
