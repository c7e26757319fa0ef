"""Sobol indices: how much of each result's variance is due to each input."""
