"""What the author of an op writes with: `Op` and its defaults, `jax_step`, symbolic sizes and targets."""
