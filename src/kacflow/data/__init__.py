"""What solvers make for training: the pilot study, datasets, and the store that keeps them."""
