"""The expression language: its grammar, its functions, and its translation to SymPy."""
