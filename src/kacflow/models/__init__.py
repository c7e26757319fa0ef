"""A network with its scales and hops: the pure function in physical units."""
