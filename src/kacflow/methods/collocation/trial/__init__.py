"""Trial functions: the closed forms that are built in around a network."""
