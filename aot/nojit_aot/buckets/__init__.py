"""`nojit plan`: from logs of traffic to the buckets that pad it least."""
