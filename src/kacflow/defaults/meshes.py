"""Tolerances for the checks of a mesh file."""

# A cell's height over its width. Boundary layers reach 1e-5, and text files round at about 1e-9.
FLAT_RATIO = 1e-8
# Gaps below these shares of the mesh's size count as meant to be closed. Within one body it must
# only exceed the rounding of single precision. Separate bodies exchange nothing, however close.
GAP_WITHIN_BODY = 1e-5
GAP_BETWEEN_BODIES = 1e-3
# A gap that is wider than this share of the facets beside it was meshed on purpose.
GAP_OF_FACET = 0.02
