"""Turn JAX functions into exported modules and serialized executables."""
