"""Shapes in space, behind one interface. Nothing here knows of equations or problem files."""
