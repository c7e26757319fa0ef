"""An operator's error: reference solves, a conformal error model, and out-of-distribution tests."""
