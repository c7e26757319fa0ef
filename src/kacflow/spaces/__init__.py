"""Grids, interpolation, bases, and drawing inputs from their families."""
