"""The forms that solvers and methods need an equation in, each derived from its parsed tree."""
