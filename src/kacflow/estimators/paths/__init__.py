"""Errors in many dimensions, from paths alone.

`samples` gives one path's estimate of an error, and `stencils` extends it to derivatives.
`measurement` averages them, with their noise and their step's bias. `error_model` states an error
for any query, and `estimator` runs all this for the job. `monte_carlo` solves by the same means.
"""
