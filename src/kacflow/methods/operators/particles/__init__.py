"""The particles' side of `mcnp`: one step of a field on its grid or mesh, and a pilot study.

`processes` reads what moves each field. `fourier` and `confined` take the mean over the particles,
and `step` makes a time step of that. `pilot` marches a few samples, in place of solving them.
"""
