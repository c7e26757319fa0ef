"""The command line: a thin layer over `kacflow.api`."""
