"""The promise about error: measuring it, calibrating it, and noticing outsiders."""
