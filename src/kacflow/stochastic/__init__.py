"""Stochastic processes, their sample paths, and Monte Carlo estimates by the Feynman-Kac formula.

There is one `sampler.Sampler`. It is composed of a `process`, a source of `noise`, and the rules in
`boundaries` and `interfaces`, which measure a geometry through its signed `distance`. `equation`
builds these parts from a problem, and `monte_carlo` is the `particles` solver. `lattice` takes one
step with almost no noise, and `mirror` reflects such a step in any plane shape.

In many dimensions, `analysis` chooses how to step an equation's `diffusion`. `paths` follows it to
the end, and `leaps` takes one long step in a hypercube.
"""
