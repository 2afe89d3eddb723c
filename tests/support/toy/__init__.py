"""Tiny ops. Each test copies this package under a new name, and edits its copy."""
