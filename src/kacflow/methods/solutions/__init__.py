"""Methods that train one solution."""
