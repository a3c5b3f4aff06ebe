"""Split a model over ranks."""
