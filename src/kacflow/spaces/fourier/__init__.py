"""Fourier modes on a periodic box."""
