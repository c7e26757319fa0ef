"""The equations projected on a reduced basis, as a pure function from inputs to its coefficients.

Everything here is as small as the basis. It runs in JAX to predict, and in NumPy while the basis is
chosen, which saves compiling for each size. The batch of inputs is the last axis of every array.
"""
