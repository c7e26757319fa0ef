"""Stochastic processes, their sample paths, and Monte Carlo estimates by the Feynman-Kac formula."""
