"""An operator's inputs: sampling them from their families, and resampling a user's arrays."""
