"""Record the kernels that a program launches through Triton, and serve them from a bundle at the same call sites."""
