"""Finding the inputs of a trained operator from readings, as a posterior."""
