"""Solver-made training data: the pilot study, and stored datasets."""
