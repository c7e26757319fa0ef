"""Fitting one solution to its residuals at scattered points."""
