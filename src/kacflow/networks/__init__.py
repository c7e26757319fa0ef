"""Network architectures, one in each file. They know nothing of equations or units.

Operator networks are Equinox modules that compute in the precision of their inputs. Those on a grid
take arrays (*grid, B, channels), where B is the batch, so that mixing channels is one matrix
product. Networks for one solution (`JetNetwork`) hold no weights, and propagate derivatives.
"""
