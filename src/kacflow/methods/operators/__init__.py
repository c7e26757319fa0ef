"""Methods that train an operator, from a family of inputs to their solutions."""
