"""Check `nojit init` and `attach` on every family of decoders that transformers has."""
