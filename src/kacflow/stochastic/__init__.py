"""Stochastic processes, their sample paths, and Monte Carlo estimates by the Feynman-Kac formula.

There is one `sampler.Sampler`. It is composed of a `process`, a source of `noise`, and the rules in
`boundaries` and `interfaces`, which measure a geometry through its signed `distance`. `equation`
builds these parts from a problem. `monte_carlo` is the `particles` solver, and `exits` follows
paths until they leave a box. `lattice` takes one step with almost no noise, and `walls` mirrors
such a step in any plane shape.
"""
