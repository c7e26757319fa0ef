"""Searching a surrogate for the best inputs, and verifying them by classical solves."""
