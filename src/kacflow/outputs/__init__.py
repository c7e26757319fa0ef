"""The quantities of interest in a problem's `[outputs]`, computed from its fields."""
