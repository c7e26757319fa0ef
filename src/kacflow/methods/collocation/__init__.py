"""Fitting one solution to its residuals at scattered points.

`problem` lists the residuals and samples points for them, and `scales` measures the fields.
`compiler` turns one residual into arrays, `residuals` gathers many into rows, and `least_squares`
puts a network under those rows. `trial` builds closed forms around the network, `plan` chooses the
sizes, and `trainer` takes the steps.

Throughout, "jets" are the fields' values and derivatives at points, shaped (points, orders,
fields). "Latent" values are an inverse problem's unknowns, as `UnknownsLayout` encodes them.
"""
