"""A reduced basis for linear waves, which keeps their energy and is exact in time."""
