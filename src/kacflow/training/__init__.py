"""The one training loop, and its optimiser. It knows stages, not PDEs."""
