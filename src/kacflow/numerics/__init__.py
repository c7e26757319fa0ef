"""Numerical building blocks that know nothing of PDEs."""
