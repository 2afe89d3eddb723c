"""`nojit plan`: choose the buckets that pad logged traffic least."""
