"""The finite element solver."""
