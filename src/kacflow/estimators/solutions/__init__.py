"""One solution's error: a posteriori estimates, and intervals for fitted unknowns."""
