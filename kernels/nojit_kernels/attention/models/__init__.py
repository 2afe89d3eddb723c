"""`nojit init`: from a model's configuration to the manifest of its attention."""
