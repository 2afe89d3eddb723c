"""`nojit tune`: find each bucket's fastest knobs on a GPU."""
