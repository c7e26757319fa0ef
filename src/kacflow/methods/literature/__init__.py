"""Methods that reproduce a paper, for comparison. None is a default."""
