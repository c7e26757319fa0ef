"""The verbs: check, sample, train, load, predict, simulate and compare."""
