"""The verbs: check, sample, train, load, predict and simulate."""
