"""Quadratic Lagrange elements, on tensor-product meshes and on triangles."""
