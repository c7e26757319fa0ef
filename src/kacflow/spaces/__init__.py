"""Function spaces on a problem's domain, and the evaluation of expressions in them.

Start with `discretisation` (a hierarchy of grids or meshes) and `field` (one level of it, and
functions on that level). `choice.discretise` picks one of the implementations in `fourier` and
`lagrange` for a problem.
"""
