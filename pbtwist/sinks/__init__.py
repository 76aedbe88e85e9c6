"""The destinations of the journal's batches, and the runner that drives each of them."""
