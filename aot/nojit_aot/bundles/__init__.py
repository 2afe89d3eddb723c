"""Commands that read a finished bundle: `nojit inspect`, `nojit diff` and `nojit pack`."""
