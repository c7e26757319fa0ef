"""The training loop, its budget and its optimisers. They know nothing of PDEs."""
