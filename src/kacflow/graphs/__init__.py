"""Turning a JAX function into a program that runs without JAX. Nothing here knows of PDEs.

`lowering.py` makes a `Graph` of it, in the few operations that `graph.py` lists. A back end writes
that graph in another form.
"""
