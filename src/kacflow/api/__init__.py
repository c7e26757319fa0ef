"""The public verbs, and the models and results that they return.

The verbs are `check`, `sample`, `train`, `load`, `predict`, `simulate`, `evaluate`, `compare` and
`export`. The command line is a thin layer over them.
"""
